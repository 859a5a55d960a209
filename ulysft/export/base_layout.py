"""What a checkpoint records about its base's weight files, so that it can be exported without them.

These files are in the checkpoint's `model/` folder, and are left out of the export. Release 0.1.0 wrote none of them.
"""

import json
import math
from collections.abc import Collection
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ulysft.errors import UserError
from ulysft.export.key_plan import meta_model, names_by_parameter, plan_keys
from ulysft.export.tokenizer_files import Files
from ulysft.model.hf.base_weights import BaseWeights, TensorEntry
from ulysft.model.hf.state_dict_adapter import StateDictAdapter, as_saved_by_transformers, keys_of
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files

LAYOUT_FILE = "layout.json"  # The key, shape and dtype of each tensor of the base.
UNTRAINED_FILE = "untrained.safetensors"  # The tensors that the run does not train.
DROPPED_FILE = "dropped.json"  # The base's keys that `model.config` has left out of the model.
# Untrained tensors that take more than this are not copied into each checkpoint. The export reads them from the base.
MAX_UNTRAINED_BYTES = 2**28


def pretrained_layout_files(config: Any, base_weights: BaseWeights, trained_names: Collection[str]) -> Files:
    """Return the files for a full fine-tune. A model that could not be exported is refused here, before it trains."""
    entries = base_weights.entries
    state_dict_adapter = StateDictAdapter(meta_model(config, trained_names), entries)
    untrained_keys = plan_keys(config, state_dict_adapter, trained_names).unchanged_keys

    files = {LAYOUT_FILE: json.dumps(entries).encode()}
    untrained_bytes = sum(_estimate_bytes(entries[key]) for key in untrained_keys)
    if untrained_keys and untrained_bytes <= MAX_UNTRAINED_BYTES:
        untrained = {key: base_weights.tensor(key).clone() for key in untrained_keys}
        files[UNTRAINED_FILE] = safetensors.torch.save(untrained)
    return files


def new_model_layout_files(config: Any, model: Any, trained_names: Collection[str], dtype: torch.dtype) -> Files:
    """Return the files for a `model` that began with random weights. No base could supply its buffers later."""
    empty_model = meta_model(config, trained_names)
    entries = new_model_entries(empty_model, dtype)
    saved_state = skeleton(config, dtype).state_dict()  # This tells which buffers are saved, and in which dtype.
    buffers = {
        name: buffer.to("cpu", saved_state[name].dtype) for name, buffer in model.named_buffers() if name in saved_state
    }
    buffers_by_key = as_saved_by_transformers(empty_model, buffers)

    state_dict_adapter = StateDictAdapter(meta_model(config, trained_names), entries)
    untrained_keys = plan_keys(config, state_dict_adapter, trained_names).unchanged_keys
    if frozen_keys := set(untrained_keys) - buffers_by_key.keys():
        problem = f"{min(frozen_keys)} is not trained, and with model.init=random an untrained weight cannot be saved."
        raise UserError(problem, "Set model.init=pretrained.")

    files = {LAYOUT_FILE: json.dumps(entries).encode()}
    if untrained_keys:
        files[UNTRAINED_FILE] = safetensors.torch.save({key: buffers_by_key[key].clone() for key in untrained_keys})
    return files


def dropped_keys_files(pretrained: Pretrained, config: Any) -> Files:
    """Return a file of the keys that the base's own config loads and the run's `config` does not, if any."""
    entries = BaseWeights(weight_files(pretrained.source), config, torch.float32).entries
    loaded_by_base = keys_of(StateDictAdapter(meta_model(pretrained.stored_config), entries).groups)
    loaded_by_run = keys_of(StateDictAdapter(meta_model(config), entries).groups)
    dropped_keys = sorted(loaded_by_base - loaded_by_run)
    return {DROPPED_FILE: json.dumps(dropped_keys).encode()} if dropped_keys else {}


def read_layout(model_folder: Path) -> dict[str, TensorEntry] | None:
    """Return the base's entries as a checkpoint has recorded them, or None if it has not."""
    path = model_folder / LAYOUT_FILE
    if not path.is_file():
        return None
    return {key: TensorEntry(*entry) for key, entry in json.loads(path.read_bytes()).items()}


def read_dropped_keys(model_folder: Path) -> set[str]:
    path = model_folder / DROPPED_FILE
    return set(json.loads(path.read_bytes())) if path.is_file() else set()


def new_model_entries(model: Any, dtype: torch.dtype) -> dict[str, TensorEntry]:
    """Return the entries that `save_pretrained` would write for `model`. It stores a tied parameter only once."""
    tied_names = {name for names in names_by_parameter(model) for name in names[1:]}
    state_dict = {name: tensor.to(dtype) for name, tensor in model.state_dict().items() if name not in tied_names}
    return {key: TensorEntry.of(tensor) for key, tensor in as_saved_by_transformers(model, state_dict).items()}


def _estimate_bytes(entry: TensorEntry) -> int:
    element_bytes = 2 if "16" in entry.dtype else 4
    return math.prod(entry.shape) * element_bytes
