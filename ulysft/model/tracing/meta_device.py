"""Runs a model at its true size on the meta device, where tensors have shapes but no values."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_map_only

aten: Any = torch.ops.aten


class MetaDeviceMode(TorchDispatchMode):
    """Supplies the operations that the meta device lacks, and lets a subclass observe every operation."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = _tensors_in([*args, *kwargs.values()])
        result: Any
        if _reads_meta_value(function, inputs):
            result = False if inputs[0].dtype == torch.bool else 0
        elif function is aten._grouped_mm.default:  # PyTorch's own meta function for it takes only bf16.
            left, right, offsets = inputs[:3]
            groups = [len(offsets)] if right.dim() == 2 else []
            result = left.new_empty(*groups, len(left), right.shape[-1])
        elif function is aten.histc.default:
            bins = args[1]
            result = inputs[0].new_empty(bins)
        elif torch.Tag.pointwise in function.tags and inputs[0].is_meta and "out" not in kwargs:
            result = _call_cached(function, args, kwargs)
            if function._schema.is_mutable:  # An in-place operation returns its first argument.
                result = args[0]
        else:
            result = function(*args, **kwargs)
        self.on_operation(function, inputs, _tensors_in(result))
        return result

    def on_operation(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        """Observe an operation that has just run. This does nothing unless a subclass overrides it."""


class Dataflow(MetaDeviceMode):
    """Tracks which named tensors each later tensor was computed from. A view counts as the tensor that it views."""

    def __init__(self) -> None:
        super().__init__()
        self._sources_by_storage: dict[Any, frozenset[str]] = {}
        self._names_by_storage: dict[Any, set[str]] = {}
        self.overwritten: set[str] = set()  # The named tensors that an in-place operation has changed.
        self.shapes: set[torch.Size] = set()  # The shapes of all results.
        self.reads_values = False  # Whether any value was read back to the host, as by `.item()`.

    def name_tensor(self, tensor: Tensor, name: str) -> None:
        """From now on, count `name` among the sources of this tensor and of all that is computed from it."""
        storage = tensor.untyped_storage()
        self._sources_by_storage[storage] = self.sources([tensor]) | {name}
        self._names_by_storage.setdefault(storage, set()).add(name)

    def sources(self, tensors: Iterable[Tensor]) -> frozenset[str]:
        """Return the names of the tensors that any of these was computed from."""
        names: frozenset[str] = frozenset()
        for tensor in tensors:
            names = names.union(self._sources_by_storage.get(tensor.untyped_storage(), ()))
        return names

    def on_operation(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if _reads_meta_value(function, inputs):
            self.reads_values = True
        input_sources = self.sources(inputs)
        for tensor in outputs:
            storage = tensor.untyped_storage()
            self._sources_by_storage[storage] = input_sources | self.sources([tensor])
            self.shapes.add(tensor.shape)
            if function._schema.is_mutable:
                self.overwritten |= self._names_by_storage.get(storage, set())


def as_one_operation(function: Callable[..., Any], *args: Any) -> Any:
    """Call a function that a real run would compile. `MetaDeviceMode` sees only its inputs and outputs."""
    mode = _get_current_dispatch_mode()
    with _disable_current_modes():
        result = _call_cached(function, args, {})
    if isinstance(mode, MetaDeviceMode):
        mode.on_operation(function, _tensors_in(args), _tensors_in(result))
    return result


def _reads_meta_value(function: Any, inputs: list[Tensor]) -> bool:
    return function is aten._local_scalar_dense.default and inputs[0].is_meta


def _tensors_in(value: Any) -> list[Tensor]:
    """Return the tensors in a value that may be a tensor, or nested lists and tuples."""
    if isinstance(value, Tensor):
        return [value]
    tensors = []
    if isinstance(value, list | tuple):
        for item in value:
            tensors += _tensors_in(item)
    return tensors


_cached_results: dict[Any, Any] = {}


def _call_cached(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return new tensors like the function's results, and call it only once for each layout of its arguments.

    PyTorch works out the shapes of element-wise results in Python, which would take most of a trace's time.
    """
    positional_keys = [_cache_key(value) for value in args]
    keyword_keys = [(name, _cache_key(value)) for name, value in kwargs.items()]
    key = (function, *positional_keys, *keyword_keys)
    if key not in _cached_results:
        # The cache holds a copy, because a memory trace counts the result until it is freed.
        _cached_results[key] = _empty_copies(function(*args, **kwargs))
    return _empty_copies(_cached_results[key])


def _empty_copies(result: Any) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.new_empty_strided(tensor.shape, tensor.stride()), result)


def _cache_key(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    return type(argument), argument
