"""Which tensors of a model's files become which of the loaded model, and the way back.

Transformers renames, fuses and splits weights as it loads them. The way back is found by sending the elements' numbers
through its own conversion: the reverse that it offers cuts unequal parts equally, and forgets some transposes.
"""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from ulysft.errors import UserError
from ulysft.export.base_weights import Entry

Tensors = Iterator[tuple[str, Tensor]]
Read = Callable[[str], Tensor]


@dataclass
class Group:
    """Stored tensors that are loaded together. Most are one tensor, which at most changes its name."""

    name: str
    converter: Any = None
    keys: dict[str | None, list[str]] = field(default_factory=dict)  # by the converter's pattern that they match
    shapes: dict[str, list[int]] = field(default_factory=dict)  # of what they become, by the model's names

    @property
    def all_keys(self) -> list[str]:
        return [key for keys in self.keys.values() for key in keys]

    def expert(self, n: int) -> Self:
        return replace(self, keys={pattern: keys[n : n + 1] for pattern, keys in self.keys.items()})


class StateDictAdapter:
    """`model` may be on the meta device. Keys that it does not load are in no group."""

    def __init__(self, model: Any, entries: dict[str, Entry]) -> None:
        from transformers import core_model_loading as loading
        from transformers.conversion_mapping import get_model_conversion_mapping

        self.model, self.entries = model, entries
        state, transforms = model.state_dict(), get_model_conversion_mapping(model)
        renamings = [one for one in transforms if isinstance(one, loading.WeightRenaming)]
        converters = [one for one in transforms if isinstance(one, loading.WeightConverter)]
        by_pattern = {pattern: one for one in converters for pattern in one.source_patterns}
        groups: dict[tuple[str, str], Group] = {}
        for key in sorted(entries, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(key, renamings, converters, model.base_model_prefix, state)
            if name not in state and key in state:
                name, pattern = key, None
            if name in state:
                group = groups.setdefault((name, "" if pattern else key), Group(name, by_pattern.get(pattern)))
                group.keys.setdefault(pattern, []).append(key)
        self.groups = list(groups.values())
        for group in self.groups:
            loaded = self.load(group, lambda key: torch.empty(entries[key].shape, device="meta"))
            group.shapes = {name: list(tensor.shape) for name, tensor in loaded.items()}

    def load(self, group: Group, read: Read) -> dict[str, Tensor]:
        if group.converter is None:
            return {group.name: read(*group.all_keys)}
        converter = copy.deepcopy(group.converter)
        for pattern, keys in group.keys.items():
            for key in keys:
                converter.add_tensor(group.name, key, pattern, partial(read, key))
        loaded = converter.convert(group.name, model=self.model, config=self.model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in loaded.items()}

    def store(self, group: Group, tensors: dict[str, Tensor]) -> Tensors:
        """The inverse of `load`."""
        from transformers.core_model_loading import MergeModulelist

        if group.converter is None:
            yield group.all_keys[0], tensors[group.name]
            return
        parts = [(group, tensors)]
        if isinstance(first := group.converter.operations[0], MergeModulelist) and first.dim == 0:
            # An expert at a time: the numbers of all their elements would fill the memory.
            parts = [(group.expert(n), {group.name: one[None]}) for n, one in enumerate(tensors[group.name])]
        places = self._places(*parts[0])
        for part, values in parts:
            flat = torch.cat([values[name].flatten() for name in group.shapes])
            if places is not None:
                flat = torch.full_like(flat, math.nan).scatter_(0, places, flat)
            yield from ((key, tensor.clone()) for key, tensor in self._cut(part, flat).items())

    def check(self, group: Group) -> None:
        """That `store` can give its keys their shapes."""
        stored = sum(math.prod(self.entries[key].shape) for key in group.all_keys)
        for name, shape in group.shapes.items():
            module, _, attribute = name.rpartition(".")
            wanted = list(getattr(self.model.get_submodule(module), attribute).shape)
            if shape != wanted or stored != sum(map(math.prod, group.shapes.values())):
                raise _irreversible(group)

    def _places(self, group: Group, tensors: dict[str, Tensor]) -> Tensor | None:
        """Where each loaded element is among the stored ones. None if they are in the same order."""
        numbers = torch.arange(sum(tensor.numel() for tensor in tensors.values()))
        loaded = self.load(group, self._cut(group, numbers).__getitem__)
        if any(one.shape != tensors[name].shape or one.is_floating_point() for name, one in loaded.items()):
            raise _irreversible(group)
        places = torch.cat([one.flatten() for one in loaded.values()])
        return None if torch.equal(places, numbers) else places

    def _cut(self, group: Group, flat: Tensor) -> dict[str, Tensor]:
        shapes = {key: self.entries[key].shape for key in group.all_keys}
        parts = flat.split([math.prod(shape) for shape in shapes.values()])
        return {key: part.view(shapes[key]) for key, part in zip(shapes, parts, strict=True)}


def saved_form(model: Any, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Some of a new model's tensors as `save_pretrained` writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, tensors)


def _irreversible(group: Group) -> UserError:
    return UserError(
        f"{group.name} cannot be written back as the pretrained model stores it, in {group.all_keys[0]}.",
        "Begin from a copy that Transformers has loaded unquantized, and saved with save_original_format=False.",
    )
