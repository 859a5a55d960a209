"""A whole model's tensors, under the keys of the files that the run began from."""

import json
import math
from collections.abc import Collection
from functools import cached_property
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from ulysft.checkpoint.format import Checkpoint
from ulysft.errors import Failure, UserError
from ulysft.export.base_weights import BaseWeights, Entry, entry_of
from ulysft.export.merge import Adapter
from ulysft.export.state_dict_adapter import Group, StateDictAdapter, Tensors, saved_form
from ulysft.export.tokenizer_files import Files
from ulysft.export.verification import verified_base_files
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files

# In a checkpoint's model/, so that it exports without its base. Those of release 0.1.0 have neither.
LAYOUT, UNTRAINED = "layout.json", "untrained.safetensors"
UNTRAINED_BYTES = 2**28
DROPPED = "dropped.json"  # The base's keys that `model.config` has left out of the model.
_SCORE = "score.weight"


class Plan:
    """What each key of the export holds. `trained` has the model's names of the parameters that have changed."""

    def __init__(self, config: Any, entries: dict[str, Entry], trained: Collection[str], *, copies: bool) -> None:
        """With `copies`, a tied parameter was trained apart from its twin, as PEFT trains `modules_to_save`."""
        model = _model(config, trained)
        self.layout = StateDictAdapter(model, entries)
        self.same: dict[str, str] = {}  # a name -> the trained parameter that it is tied to
        self.added: dict[str, str] = {}  # a name that the base lacks -> its own or its twin's, if the base has that
        self.unties = False
        stored = {name for group in self.layout.groups for name in group.shapes}
        for names in _twins(model):
            own, known = [name for name in names if name in trained], [name for name in names if name in stored]
            if own and not known and own != [_SCORE]:
                hint = "Check that its config.json belongs to its weights."
                raise UserError(f"No tensor of the pretrained model stands for {own[0]}, which is trained.", hint)
            if own and (copies or own[1:] or not known):
                self.unties |= bool(names[1:])
                self.added |= {name: (known or own)[0] for name in names if name not in stored}
            elif own:
                self.same |= dict.fromkeys(names, own[0])
        if unknown := set(trained) - dict(model.named_parameters(remove_duplicate=False)).keys():
            hint = "Export with the versions of Transformers and PEFT that trained it."
            raise UserError(f"{min(unknown)} is trained, and a {type(model).__name__} has no such weight.", hint)
        self.changed = [one for one in self.layout.groups if any(n in trained or n in self.same for n in one.shapes)]
        for group in self.changed:
            self.layout.check(group)
        gone = _keys(self.changed)
        if _SCORE in trained:
            gone |= _keys(StateDictAdapter(_model(config, ()), entries).groups) - _keys(
                self.layout.groups
            )  # the output head
        self.kept = [key for key in entries if key not in gone]


class FullModelExporter:
    """`base` is where the pretrained model has moved to."""

    def __init__(self, checkpoint: Checkpoint, base: str | None, *, merge: bool) -> None:
        from transformers import AutoConfig

        folder = checkpoint.path / "model"
        self._checkpoint, self._folder, self._base_name = checkpoint, folder, base or checkpoint.base
        self._dtype, config = getattr(torch, checkpoint.run["dtype"]), AutoConfig.from_pretrained(folder)
        self._config = config
        self._whole, self._adapter = {name: name for name in checkpoint.shapes}, None
        if merge:
            names = [name.removeprefix("base_model.model.") for name in checkpoint.shapes]
            self._adapter = Adapter(checkpoint, folder, _model(config, names))
            self._whole = self._adapter.whole
        trained = {*self._whole, *(self._adapter.adapted if self._adapter else ())}
        if (folder / LAYOUT).is_file():
            entries = {key: Entry(*entry) for key, entry in json.loads((folder / LAYOUT).read_bytes()).items()}
        elif merge or config.get_text_config() is not config:
            entries = self._base.entries
        else:
            entries = _new_entries(_model(config, trained), self._dtype)
        if (folder / DROPPED).is_file():
            dropped = set(json.loads((folder / DROPPED).read_bytes()))
            entries = {key: entry for key, entry in entries.items() if key not in dropped}
        self.plan = Plan(config, entries, trained, copies=bool(self._adapter and not self._adapter.rows))
        self._most = max(entries.values(), key=lambda entry: math.prod(entry.shape)).dtype

    def tensors(self) -> Tensors:
        plan, layout = self.plan, self.plan.layout
        parameters = dict(layout.model.named_parameters(remove_duplicate=False))
        frozen = _keys([group for group in layout.groups if group.name in parameters])
        for key in plan.kept:  # first: a base that is out of reach is to fail at once
            tensor = self._untrained.tensor(key)
            yield self._prefix + key, tensor.to(self._dtype_of(key)) if key in frozen else tensor
        for group in plan.changed:
            dtype = self._dtype_of(group.all_keys[0])
            tensors = {name: self._tensor(name).to(dtype) for name in group.shapes}
            yield from ((self._prefix + key, finite(key, tensor)) for key, tensor in layout.store(group, tensors))
        for name, twin in plan.added.items():
            tensor = self._tensor(name) if name in self._whole else self._pretrained(twin).clone()
            yield self._new_key(name), finite(name, tensor.to(self._dtype))

    def _tensor(self, name: str) -> Tensor:
        if key := self._whole.get(trained := self.plan.same.get(name, name)):
            tensor, wanted = self._checkpoint.tensor(key), self.plan.layout.model.get_parameter(name).shape
            if tensor.shape != wanted:
                hint = "Export with the version of Transformers that trained it."
                raise UserError(f"{key} has the shape {list(tensor.shape)}, and the model {list(wanted)}.", hint)
            return tensor
        tensor = self._pretrained(name)
        return self._adapter.merged(trained, tensor) if self._adapter and trained in self._adapter.adapted else tensor

    def _pretrained(self, name: str) -> Tensor:
        group = next(group for group in self.plan.layout.groups if name in group.shapes)
        return self.plan.layout.load(group, self._base.tensor)[name]

    def _dtype_of(self, key: str) -> torch.dtype:
        """A few that the base keeps in float32 beside narrower ones, such as a state's decay, stay so."""
        return torch.float32 if self.plan.layout.entries[key].dtype == "float32" != self._most else self._dtype

    @cached_property
    def _prefix(self) -> str:
        """Transformers 4 reads no head from files that have the keys of a bare decoder, as GPT-2's do."""
        prefix, groups = f"{self.plan.layout.model.base_model_prefix}.", self.plan.layout.groups
        bare = all(group.name == prefix + group.all_keys[0] for group in groups if group.converter is None)
        return prefix if self.plan.added and bare else ""

    def _new_key(self, name: str) -> str:
        """As Transformers would save it, if the base's keys are also those that it would save."""
        model, entries = self.plan.layout.model, self.plan.layout.entries
        first = dict([next(model.named_parameters())])
        usual = saved_form(model, first).keys() <= entries.keys()
        return next(iter(saved_form(model, {name: model.get_parameter(name)}))) if usual else name

    @cached_property
    def _untrained(self) -> BaseWeights:
        path = self._folder / UNTRAINED
        return BaseWeights([path], self._config, self._dtype) if path.is_file() and not self._adapter else self._base

    @cached_property
    def _base(self) -> BaseWeights:
        files = verified_base_files(self._checkpoint, self._base_name)
        return BaseWeights(files, self._config, self._dtype, self._checkpoint.run.get("base_vocab_size"))


def layout_files(
    model: Any, config: Any, base: str | None, trained: Collection[str], dtype: torch.dtype, vocab_size: int | None
) -> Files:
    """For the checkpoints of a full fine-tune. A model that could not be exported is refused here, before it trains."""
    if base is None:
        empty = _model(config, trained)
        entries, kinds = _new_entries(empty, dtype), skeleton(config, dtype).state_dict()
        buffers = {name: one.to("cpu", kinds[name].dtype) for name, one in model.named_buffers() if name in kinds}
        held = saved_form(empty, buffers)
        read, plan = held.__getitem__, Plan(config, entries, trained, copies=False)
        if frozen := set(plan.kept) - held.keys():
            raise UserError(f"{min(frozen)} is not trained, so it could not be saved.", "Set model.init=pretrained.")
    else:
        stored = BaseWeights(weight_files(base), config, dtype, vocab_size)
        read, entries, plan = stored.tensor, stored.entries, Plan(config, stored.entries, trained, copies=False)
    files = {LAYOUT: json.dumps(entries).encode()}
    size = sum(math.prod(shape) * (2 if "16" in kind else 4) for shape, kind in map(entries.__getitem__, plan.kept))
    if plan.kept and (base is None or size <= UNTRAINED_BYTES):
        files[UNTRAINED] = safetensors.torch.save({key: read(key).clone() for key in plan.kept})
    return files


def dropped_files(pretrained: Pretrained, config: Any) -> Files:
    """For a checkpoint: which of the base's keys its own config loads, and the run's `config` does not."""
    entries = BaseWeights(weight_files(pretrained.source), config, torch.float32).entries
    before, after = (StateDictAdapter(_model(one, ()), entries).groups for one in (pretrained.stored_config, config))
    dropped = sorted(_keys(before) - _keys(after))
    return {DROPPED: json.dumps(dropped).encode()} if dropped else {}


def _model(config: Any, trained: Collection[str]) -> Any:
    return skeleton(config, torch.float32, "score" if _SCORE in trained else "lm_head")


def _new_entries(model: Any, dtype: torch.dtype) -> dict[str, Entry]:
    tied = {name for names in _twins(model) for name in names[1:]}
    state = {name: tensor.to(dtype) for name, tensor in model.state_dict().items() if name not in tied}
    return {key: entry_of(tensor) for key, tensor in saved_form(model, state).items()}


def _twins(model: Any) -> list[list[str]]:
    """Each parameter's names."""
    found: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        found.setdefault(id(parameter), []).append(name)
    return list(found.values())


def _keys(groups: list[Group]) -> set[str]:
    return {key for group in groups for key in group.all_keys}


def finite(key: str, tensor: Tensor) -> Tensor:
    if not tensor.isfinite().all():
        raise Failure(f"{key} is not finite, so nothing was exported.", "Export an earlier checkpoint.")
    return tensor
