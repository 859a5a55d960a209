"""Runs a model at its true size on the meta device, where tensors have shapes and no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

aten: Any = torch.ops.aten


class OnMeta(TorchDispatchMode):
    """Supplies the operations that the meta device lacks, and shows each one to `saw`."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _tensors([*args, *(kwargs or {}).values()])
        result: Any
        if function is aten._local_scalar_dense.default and given[0].is_meta:
            result = False if given[0].dtype == torch.bool else 0
        elif function is aten._grouped_mm.default:  # its own meta form takes only bf16
            left, right, offsets = given[:3]
            result = left.new_empty(*[len(offsets)] * (right.dim() == 2), len(left), right.shape[-1])
        elif function is aten.histc.default:
            result = given[0].new_empty(args[1])
        elif torch.Tag.pointwise in function.tags and given[0].is_meta and "out" not in (kwargs or {}):
            result = _remembered(function, args, kwargs or {})
            result = args[0] if function._schema.is_mutable else result
        else:
            result = function(*args, **kwargs or {})
        self.saw(function, given, _tensors(result))
        return result

    def saw(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        pass


def as_one_operation(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that would be compiled: its inputs and outputs are seen, and nothing in between."""
    mode = _get_current_dispatch_mode()
    with _disable_current_modes():
        result = _remembered(function, args, {})
    if isinstance(mode, OnMeta):
        mode.saw(function, _tensors(args), _tensors(result))
    return result


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for one in value for tensor in _tensors(one)]
    return [value] if isinstance(value, Tensor) else []


_results: dict[Any, Any] = {}


def _remembered(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Torch works out the shapes of element-wise results in Python, which would take most of a trace's time."""
    key = function, *map(_described, args), *((name, _described(one)) for name, one in kwargs.items())
    if key not in _results:
        _results[key] = _alike(function(*args, **kwargs))  # a copy, since the meter waits for the result to be freed
    return _alike(_results[key])


def _alike(result: Any) -> Any:
    return tree_map_only(Tensor, lambda one: one.new_empty_strided(one.shape, one.stride()), result)


def _described(one: Any) -> Any:
    return (one.shape, one.stride(), one.dtype) if isinstance(one, Tensor) else (type(one), one)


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
