"""Runs a model at its true size on the meta device, where tensors have shapes and no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

aten: Any = torch.ops.aten


class OnMeta(TorchDispatchMode):
    """Supplies the operations that the meta device lacks, and shows each one to `saw`."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [one for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        result: Any
        if function is aten._local_scalar_dense.default and given[0].is_meta:
            result = False if given[0].dtype == torch.bool else 0
        elif function is aten._grouped_mm.default:  # its own meta form takes only bf16
            left, right, offsets = given[:3]
            result = left.new_empty(*[len(offsets)] * (right.dim() == 2), len(left), right.shape[-1])
        elif function is aten.histc.default:
            result = given[0].new_empty(args[1])
        else:
            result = function(*args, **kwargs or {})
        self.saw(function, given, [one for one in tree_leaves(result) if isinstance(one, Tensor)])
        return result

    def saw(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        pass


def as_one_operation(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that would be compiled: its inputs and outputs are seen, and nothing in between."""
    mode = _get_current_dispatch_mode()
    with _disable_current_modes():
        result = function(*args)
    if isinstance(mode, OnMeta):
        mode.saw(function, *([one for one in tree_leaves(some) if isinstance(one, Tensor)] for some in (args, result)))
    return result


class Dataflow(OnMeta):
    """Which named tensors each later one was computed from. Views count as the tensor that they are of."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[Any, frozenset[str]] = {}  # by storage
        self._names: dict[Any, set[str]] = {}
        self.overwritten: set[str] = set()
        self.shapes: set[torch.Size] = set()
        self.reads_values = False

    def name(self, tensor: Tensor, name: str) -> None:
        self._sources[tensor.untyped_storage()] = self.sources([tensor]) | {name}
        self._names.setdefault(tensor.untyped_storage(), set()).add(name)

    def sources(self, tensors: Any) -> frozenset[str]:
        return frozenset().union(*(self._sources.get(tensor.untyped_storage(), ()) for tensor in tensors))

    def saw(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.reads_values |= function is aten._local_scalar_dense.default and inputs[0].is_meta
        sources = self.sources(inputs)
        for tensor in outputs:
            self._sources[tensor.untyped_storage()] = sources | self.sources([tensor])
            self.shapes.add(tensor.shape)
            if function._schema.is_mutable:
                self.overwritten |= self._names.get(tensor.untyped_storage(), set())
