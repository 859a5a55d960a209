"""Produces the tensors of a full model from a checkpoint, under the keys of the files that the run began from."""

import math
from collections.abc import Collection
from functools import cached_property

import torch
from torch import Tensor

from ulysft.checkpoint.format import Checkpoint
from ulysft.errors import Failure, UserError
from ulysft.export import base_layout
from ulysft.export.key_plan import meta_model, plan_keys
from ulysft.export.merge import LoraMerger
from ulysft.export.verification import verified_base_files
from ulysft.model.hf.base_weights import BaseWeights, TensorEntry
from ulysft.model.hf.state_dict_adapter import KeyedTensors, StateDictAdapter, as_saved_by_transformers, keys_of
from ulysft.model.lora.adapter_weights import PEFT_PREFIX
from ulysft.model.projections import float32_router_names


class FullModelExporter:
    """Yields the tensors of a full fine-tune, or with `merge`, those of a base that has an adapter folded into it.

    `base` is where the pretrained model has moved to, if it has. Its files are opened only if a tensor needs them.
    """

    def __init__(self, checkpoint: Checkpoint, base: str | None, *, merge: bool) -> None:
        from transformers import AutoConfig

        self._checkpoint = checkpoint
        self._model_folder = checkpoint.path / "model"
        self._base_name = base or checkpoint.base
        self._dtype = getattr(torch, checkpoint.run.dtype)
        self._config = AutoConfig.from_pretrained(self._model_folder, trust_remote_code=False)

        # For each parameter that the checkpoint holds in full, this maps the model's name to the checkpoint's.
        self._checkpoint_names = {name: name for name in checkpoint.shapes}
        self._merger: LoraMerger | None = None
        trained_names = set(checkpoint.shapes)
        trains_copies = False
        if merge:
            model = meta_model(self._config, [name.removeprefix(PEFT_PREFIX) for name in checkpoint.shapes])
            self._merger = LoraMerger(checkpoint, self._model_folder, model)
            self._checkpoint_names = self._merger.saved_in_full
            trained_names = {*self._checkpoint_names, *self._merger.adapted_names}
            # The trained rows of added tokens keep the embeddings and the head tied.
            trains_copies = not self._merger.token_rows

        self._entries = self._find_base_entries(trained_names)
        self._model = meta_model(self._config, trained_names)
        self._state_dict_adapter = StateDictAdapter(self._model, self._entries)
        self._plan = plan_keys(self._config, self._state_dict_adapter, trained_names, trains_copies=trains_copies)
        # The run has computed with these in float32, whatever its dtype.
        self._float32_routers = float32_router_names(self._model)
        largest_entry = max(self._entries.values(), key=lambda entry: math.prod(entry.shape))
        self._base_is_float32 = largest_entry.dtype == "float32"

    @property
    def unties_embeddings(self) -> bool:
        """Whether the base ties its embeddings to its head, and training has made them differ."""
        return self._plan.unties_embeddings

    def tensors(self) -> KeyedTensors:
        """Yield each key of the export with its tensor. Only a few tensors are in memory at a time."""
        yield from self._unchanged_tensors()  # These come first, so that a base that is missing fails immediately.
        yield from self._changed_tensors()
        yield from self._added_tensors()

    def _find_base_entries(self, trained_names: Collection[str]) -> dict[str, TensorEntry]:
        """Return the base's entries, without those that `model.config` has left out of the model."""
        entries = base_layout.read_layout(self._model_folder)
        if entries is None:  # The checkpoint is an adapter's, or release 0.1.0 wrote it.
            is_multimodal = self._config.get_text_config() is not self._config
            if self._merger or is_multimodal:
                entries = self._base_weights.entries
            else:
                entries = base_layout.new_model_entries(meta_model(self._config, trained_names), self._dtype)
        dropped_keys = base_layout.read_dropped_keys(self._model_folder)
        return {key: entry for key, entry in entries.items() if key not in dropped_keys}

    def _unchanged_tensors(self) -> KeyedTensors:
        """Frozen parameters get the export's dtype.

        Float32 routers, buffers, and tensors that the model does not load keep theirs.
        """
        parameters = dict(self._model.named_parameters(remove_duplicate=False))
        converted_names = parameters.keys() - self._float32_routers
        parameter_keys = keys_of(group for group in self._state_dict_adapter.groups if group.name in converted_names)
        for key in self._plan.unchanged_keys:
            tensor = self._untrained_weights.tensor(key)
            if key in parameter_keys:
                tensor = tensor.to(self._export_dtype(key))
            yield self._key_prefix + key, tensor

    def _changed_tensors(self) -> KeyedTensors:
        for group in self._plan.changed_groups:
            dtype = torch.float32 if group.name in self._float32_routers else self._export_dtype(group.all_keys[0])
            tensors = {name: self._final_tensor(name).to(dtype) for name in group.shapes}
            for key, tensor in self._state_dict_adapter.to_stored(group, tensors):
                yield self._key_prefix + key, require_finite(key, tensor)

    def _added_tensors(self) -> KeyedTensors:
        """Yield the tensors that the base has no key for: a score head, or one end of a pair that is no longer tied."""
        for name, tied_name in self._plan.added_names.items():
            is_trained = name in self._checkpoint_names
            tensor = self._final_tensor(name) if is_trained else self._pretrained_tensor(tied_name).clone()
            yield self._key_for_added(name), require_finite(name, tensor.to(self._dtype))

    def _final_tensor(self, name: str) -> Tensor:
        """Return the value that the model's tensor `name` has after training."""
        trained_name = self._plan.trained_as.get(name, name)
        if checkpoint_name := self._checkpoint_names.get(trained_name):
            tensor = self._checkpoint.tensor(checkpoint_name)
            model_shape = self._model.get_parameter(name).shape
            if tensor.shape != model_shape:
                problem = (
                    f"{checkpoint_name} has the shape {list(tensor.shape)} in the checkpoint, "
                    f"but the model expects {list(model_shape)}."
                )
                raise UserError(problem, "Export with the version of Transformers that the run used.")
            return tensor
        tensor = self._pretrained_tensor(name)
        if self._merger and trained_name in self._merger.adapted_names:
            return self._merger.merge(trained_name, tensor)
        return tensor

    def _pretrained_tensor(self, name: str) -> Tensor:
        group = next(group for group in self._state_dict_adapter.groups if name in group.shapes)
        return self._state_dict_adapter.load(group, self._base_weights.tensor)[name]

    def _export_dtype(self, key: str) -> torch.dtype:
        """Return the run's dtype, unless a narrower base keeps this tensor in float32, as it may a state's decay."""
        if self._entries[key].dtype == "float32" and not self._base_is_float32:
            return torch.float32
        return self._dtype

    @cached_property
    def _key_prefix(self) -> str:
        """The prefix for the base's keys, which is empty unless a head is added to a bare decoder.

        Transformers 4 reads no head from files that have the keys of a bare decoder, as GPT-2's do.
        """
        prefix = f"{self._model.base_model_prefix}."
        unconverted_groups = [group for group in self._state_dict_adapter.groups if group.converter is None]
        is_bare_decoder = all(group.name == prefix + group.all_keys[0] for group in unconverted_groups)
        return prefix if self._plan.added_names and is_bare_decoder else ""

    def _key_for_added(self, name: str) -> str:
        """Return the key that Transformers would save `name` under, if the base follows its keys, and else `name`."""
        first_name, first_parameter = next(self._model.named_parameters())
        usual_keys = as_saved_by_transformers(self._model, {first_name: first_parameter}).keys()
        if not usual_keys <= self._entries.keys():
            return name
        return next(iter(as_saved_by_transformers(self._model, {name: self._model.get_parameter(name)})))

    @cached_property
    def _untrained_weights(self) -> BaseWeights:
        """The checkpoint's own copy of the untrained tensors if it has one, and otherwise the base."""
        path = self._model_folder / base_layout.UNTRAINED_FILE
        if path.is_file() and not self._merger:  # An adapter's file has only the buffers of its saved modules.
            return BaseWeights([path], self._config, self._dtype)
        return self._base_weights

    @cached_property
    def _base_weights(self) -> BaseWeights:
        files = verified_base_files(self._checkpoint, self._base_name)
        return BaseWeights(files, self._config, self._dtype, self._checkpoint.run.base_vocab_size)


def require_finite(key: str, tensor: Tensor) -> Tensor:
    """Return `tensor`, or fail the export if it holds a NaN or an infinity."""
    if not tensor.isfinite().all():
        raise Failure(f"The weight {key} is not finite, so nothing was exported.", "Export an earlier checkpoint.")
    return tensor
