"""`torch.compile` for small pure functions whose tensors have any number of rows."""

import socket
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ulysft.errors import brief
from ulysft.log import ANY_RANK, logger
from ulysft.model.tracing.meta_device import as_one_operation
from ulysft.topology import Launch


class Compiled:
    """The tokens are the first dimension of each tensor that has several. Only that one is dynamic, so a function is
    compiled once for each width and type, whatever the tiles. It gets no gradient: its caller has a backward pass.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.plain, self.failure = function, ""

    def __call__(self, *args: Any) -> Any:
        args = tuple(one.detach() if isinstance(one, Tensor) else one for one in args)
        if args[0].is_meta:
            return as_one_operation(self.plain, *args)
        if len(args[0]) < 2 or self.failure:  # torch would compile those lengths apart
            return self.plain(*args)
        for one in args:
            if isinstance(one, Tensor) and one.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(one, 0)
        try:
            with torch.no_grad():
                return self._compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.failure = brief(getattr(error, "inner_exception", error)).rstrip(".")
            warn_once(f"torch.compile failed ({self.failure})", "Element-wise work")
            return self.plain(*args)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # A pool of compiling processes on every rank would take gigabytes of the host, for a handful of kernels.
        return torch.compile(self.plain, dynamic=False, options={"compile_threads": 1})


_warned: set[str] = set()


def warn_once(problem: str, what: str) -> None:
    """On each node, since one may lack the compiler that the others have."""
    if what not in _warned and Launch.from_environment().local_rank == 0:
        _warned.add(what)
        effect = f"{what} runs unfused on {socket.gethostname()}, which is slower and as exact"
        logger.warning(f"{problem}. {effect}. Set memory.fuse=false not to try.", extra=ANY_RANK)
