"""Applies `torch.compile` to the small pure functions of the fused operations, and falls back if that fails."""

import socket
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ulysft.errors import describe_error
from ulysft.log import ANY_RANK, logger
from ulysft.model.tracing.meta_device import as_one_operation
from ulysft.topology import Launch

_operations_warned_about: set[str] = set()


class Compiled:
    """A decorator that compiles a function on its first call, for any number of tokens.

    The tokens must be the first dimension of each tensor that has several dimensions. Only that one is dynamic, so the
    function is compiled once for each width and dtype, whatever the tile sizes. The inputs are detached, since the
    caller is an `autograd.Function` with its own backward pass.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.uncompiled = function
        self.failure = ""  # If compiling has failed, this says why, and the function runs uncompiled from then on.

    def __call__(self, *args: Any) -> Any:
        args = tuple(arg.detach() if isinstance(arg, Tensor) else arg for arg in args)
        if args[0].is_meta:
            # The memory plan should count only the outputs, because the compiled kernel has no temporaries.
            return as_one_operation(self.uncompiled, *args)
        # torch would compile the function again for a length of 0 or 1.
        if len(args[0]) < 2 or self.failure:
            return self.uncompiled(*args)
        for arg in args:
            if isinstance(arg, Tensor) and arg.dim() > 1:
                torch._dynamo.maybe_mark_dynamic(arg, 0)
        try:
            with torch.no_grad():
                return self._compiled(*args)
        except torch._dynamo.exc.TorchDynamoException as error:
            self.failure = describe_error(getattr(error, "inner_exception", error)).rstrip(".")
            warn_unfused(f"torch.compile failed ({self.failure})", "Every element-wise operation")
            return self.uncompiled(*args)

    @cached_property
    def _compiled(self) -> Callable[..., Any]:
        # A pool of compiler processes on every rank would take gigabytes of host memory, for a handful of kernels.
        return torch.compile(self.uncompiled, dynamic=False, options={"compile_threads": 1})


def warn_unfused(problem: str, operation: str) -> None:
    """Warn that an operation runs unfused. Each node warns once, since one may lack a compiler that the others have."""
    if operation in _operations_warned_about or Launch.from_environment().local_rank != 0:
        return
    _operations_warned_about.add(operation)
    effect = f"{operation} runs unfused on {socket.gethostname()}, which is slower but just as accurate"
    logger.warning(f"{problem}. {effect}. To turn off fusion and this warning, set memory.fuse=false.", extra=ANY_RANK)
