"""Maps between the keys of a model's weight files and the names of the loaded model, in both directions.

Transformers renames, fuses and splits weights as it loads them. The reverse conversion that it offers cuts unequal
parts equally, and forgets some transposes. So we find the way back by sending the elements' indexes through its forward
conversion, and seeing where each one lands.
"""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ulysft.errors import UserError
from ulysft.model.hf.base_weights import TensorEntry

KeyedTensors = Iterator[tuple[str, Tensor]]


@dataclass
class WeightGroup:
    """Stored tensors that Transformers loads together. Most groups are one tensor, which is at most renamed."""

    name: str  # The model's name for the first tensor that the group becomes.
    converter: Any = None  # Transformers' `WeightConverter`, if the tensors are fused, split or transposed.
    keys_by_pattern: dict[str | None, list[str]] = field(default_factory=dict)  # By the converter's source patterns.
    shapes: dict[str, list[int]] = field(default_factory=dict)  # Of the loaded tensors, by the model's names.

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys_by_pattern.values() for key in keys]

    @property
    def joins_rows_of_experts(self) -> bool:
        """Whether the files hold separate matrices for each expert, which are only stacked and joined by rows."""
        if self.converter is None:
            return False
        steps = [(type(operation).__name__, getattr(operation, "dim", None)) for operation in self.converter.operations]
        return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])

    def select_expert(self, index: int) -> Self:
        """Narrow a group that stacks the tensors of many experts to those of a single expert."""
        expert_keys = {pattern: keys[index : index + 1] for pattern, keys in self.keys_by_pattern.items()}
        return replace(self, keys_by_pattern=expert_keys)


class StateDictAdapter:
    """Sorts the stored tensors into `groups`, and converts each group to the model's form or back.

    `model` may be on the meta device. A key that it does not load is in no group.
    """

    def __init__(self, model: Any, entries: dict[str, TensorEntry]) -> None:
        self.model = model
        self.entries = entries
        self.groups = _group_keys(model, entries)
        for group in self.groups:
            try:
                loaded = self.load(group, lambda key: torch.empty(entries[key].shape, device="meta"))
            except RuntimeError:  # Its tensors do not fit together, as when one expert lacks one. So it loads nothing.
                continue
            group.shapes = {name: list(tensor.shape) for name, tensor in loaded.items()}

    def load(self, group: WeightGroup, read_tensor: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """Read a group's stored tensors by their keys, and return them as the model has them, by its names."""
        if group.converter is None:
            (key,) = group.all_keys
            return {group.name: read_tensor(key)}
        converter = copy.deepcopy(group.converter)
        for pattern, keys in group.keys_by_pattern.items():
            for key in keys:
                converter.add_tensor(group.name, key, pattern, partial(read_tensor, key))
        loaded = converter.convert(group.name, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in loaded.items()}

    def to_stored(self, group: WeightGroup, tensors: dict[str, Tensor]) -> KeyedTensors:
        """Yield the model's `tensors` as the files store them, with their keys. This is the inverse of `load`."""
        if group.converter is None:
            yield group.all_keys[0], tensors[group.name]
            return
        parts = _split_by_expert(group, tensors)
        stored_indexes = self._find_stored_indexes(*parts[0])  # All experts are arranged alike.
        for part, part_tensors in parts:
            flat = torch.cat([part_tensors[name].flatten() for name in group.shapes])
            if stored_indexes is not None:
                # An element that nothing is written to stays NaN, which the export then refuses.
                flat = torch.full_like(flat, math.nan).scatter_(0, stored_indexes, flat)
            for key, tensor in self._unflatten(part, flat).items():
                yield key, tensor.clone()

    def check_reversible(self, group: WeightGroup) -> None:
        """Raise a `UserError` unless `to_stored` can give the group's keys their stored shapes."""
        stored_elements = sum(math.prod(self.entries[key].shape) for key in group.all_keys)
        loaded_elements = sum(math.prod(shape) for shape in group.shapes.values())
        for name, shape in group.shapes.items():
            module_name, _, attribute = name.rpartition(".")
            model_tensor = getattr(self.model.get_submodule(module_name), attribute)
            if shape != list(model_tensor.shape) or stored_elements != loaded_elements:
                raise _irreversible_error(group)

    def _find_stored_indexes(self, group: WeightGroup, tensors: dict[str, Tensor]) -> Tensor | None:
        """Return the index of each loaded element among the stored ones, or None if the order is the same."""
        indexes = torch.arange(sum(tensor.numel() for tensor in tensors.values()))
        loaded = self.load(group, self._unflatten(group, indexes).__getitem__)
        # A conversion that gives floats has computed new values, instead of just moving the indexes.
        if any(tensor.shape != tensors[name].shape or tensor.is_floating_point() for name, tensor in loaded.items()):
            raise _irreversible_error(group)
        stored_indexes = torch.cat([tensor.flatten() for tensor in loaded.values()])
        return None if torch.equal(stored_indexes, indexes) else stored_indexes

    def _unflatten(self, group: WeightGroup, flat: Tensor) -> dict[str, Tensor]:
        """Split a flat tensor into views that have the group's stored keys and shapes."""
        shapes = {key: self.entries[key].shape for key in group.all_keys}
        parts = flat.split([math.prod(shape) for shape in shapes.values()])
        return {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}


def keys_of(groups: Iterable[WeightGroup]) -> set[str]:
    return {key for group in groups for key in group.all_keys}


def as_saved_by_transformers(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return some of a new model's tensors as `save_pretrained` would write them, for when no files show how."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _group_keys(model: Any, keys: Iterable[str]) -> list[WeightGroup]:
    """Group the stored keys by the weight that they are loaded into, following Transformers' own rules."""
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    state_dict = model.state_dict()
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, loading.WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, loading.WeightConverter)]
    converter_by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    groups: dict[tuple[str, str], WeightGroup] = {}
    for key in sorted(keys, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state_dict)
        if name not in state_dict and key in state_dict:  # The file already has the model's name for it.
            name = key
            pattern = None
        if name not in state_dict:
            continue
        # The keys that a converter joins share a group. Any other key has its own, even if another has the same name.
        group_id = (name, "" if pattern else key)
        group = groups.setdefault(group_id, WeightGroup(name, converter_by_pattern.get(pattern)))
        group.keys_by_pattern.setdefault(pattern, []).append(key)
    return list(groups.values())


def _split_by_expert(group: WeightGroup, tensors: dict[str, Tensor]) -> list[tuple[WeightGroup, dict[str, Tensor]]]:
    """Split stacked experts into a group and its tensors for each expert. Any other group stays in one part.

    The indexes of all the experts' elements together would fill the memory.
    """
    from transformers.core_model_loading import MergeModulelist

    first_operation = group.converter.operations[0]
    if not (isinstance(first_operation, MergeModulelist) and first_operation.dim == 0):
        return [(group, tensors)]
    experts = tensors[group.name]
    return [(group.select_expert(index), {group.name: expert[None]}) for index, expert in enumerate(experts)]


def _irreversible_error(group: WeightGroup) -> UserError:
    return UserError(
        f"{group.name} cannot be exported in the form in which the pretrained model stores it ({group.all_keys[0]}).",
        "Load the model unquantized in Transformers, save it with save_original_format=False, and train that copy.",
    )
