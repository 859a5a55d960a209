"""Builds the files of a Hugging Face folder other than its weights.

They are built when a run starts. Each checkpoint carries them in `model/`, so that it can be exported on its own.
"""

import contextlib
import copy
import json
import re
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.export import base_layout
from ulysft.export.config_keys import add_base_keys
from ulysft.export.tokenizer_files import (
    PROCESSOR_FILES,
    Files,
    fetch_files,
    saved_files,
    tokenizer_files,
    with_chat_template,
    with_end_of_turn,
)
from ulysft.model.hf.base_weights import BaseWeights, dtype_name
from ulysft.model.hf.loading import model_config
from ulysft.model.hf.stored_quantization import stored_quantization
from ulysft.model.submodules import Submodules
from ulysft.pretrained.model_config import Pretrained, get_eos_token_ids
from ulysft.pretrained.weights import weight_files

# This matches the keys of a model's config that only training reads.
_TRAINING_ONLY_KEY = re.compile("dropout|pdrop|layerdrop|jitter|output_router_logits")


def export_run_fields(config: Config, pretrained: Pretrained, dtype: torch.dtype) -> dict[str, Any]:
    """Return the fields of the run record that an export needs."""
    return {
        "base": absolute_model_name(pretrained.name),
        "base_revision": pretrained.revision,
        "dtype": dtype_name(dtype),
        "extends_rope": config.model.rope is not None,
        "changes_config": _changes_model_config(config, pretrained),
        "base_vocab_size": pretrained.stored_vocab_size,
        "exports_base_keys": True,
    }


def model_files(
    config: Config, pretrained: Pretrained, model: Any, dtype: torch.dtype, taught_stops: list[int]
) -> Files:
    """Return the files for a checkpoint's `model/` folder.

    `model` is the Transformers model that is trained, with PEFT around it if it has an adapter. `taught_stops` are the
    tokens with which the training data ends its answers.
    """
    hf_config = model_config(config, pretrained)
    submodules = Submodules.of(model)
    hf_config.architectures = [type(submodules.hf_model).__name__]
    hf_config.dtype = hf_config.get_text_config().dtype = dtype
    has_base = config.model.init == "pretrained"
    files = _config_files_with_base(config, pretrained, hf_config) if has_base else saved_files(hf_config)

    end_of_turn = None
    if submodules.has_logits:
        generation_config = pretrained.generation_config()
        if len(taught_stops) == 1 and taught_stops[0] not in get_eos_token_ids(generation_config):
            end_of_turn = taught_stops[0]
        _add_stop_tokens(generation_config, taught_stops)
        # Some published generation configs fail the validation in `save_pretrained`.
        files["generation_config.json"] = generation_config.to_json_string().encode()

    if hf_config.get_text_config() is not hf_config:
        files |= fetch_files(pretrained.source, PROCESSOR_FILES)
    with contextlib.suppress(UserError):  # A run on pretokenized data may have no tokenizer.
        tokenizer = pretrained.load_tokenizer(config.model)
        tokenizer_source = pretrained.tokenizer_source or pretrained.source
        files |= tokenizer_files(tokenizer, tokenizer_source, has_added_tokens=bool(config.model.add_tokens))
        if config.model.chat_template:
            files = with_chat_template(files, str(tokenizer.chat_template))
        if end_of_turn is not None:
            files = with_end_of_turn(files, tokenizer, end_of_turn)

    if config.lora.r:
        return files | _adapter_config_files(model, pretrained) | _adapter_buffer_files(model)
    trained_names = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    if not has_base:
        return files | base_layout.new_model_layout_files(hf_config, model, trained_names, dtype)
    base_weights = BaseWeights(weight_files(pretrained.source), hf_config, dtype, pretrained.stored_vocab_size)
    return files | base_layout.pretrained_layout_files(hf_config, base_weights, trained_names)


def absolute_model_name(name: str) -> str:
    """Return a hub id as it is, and a folder as an absolute path."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def _changes_model_config(config: Config, pretrained: Pretrained) -> bool:
    """Whether inference needs changes to the base's config, because of this run or the adapter that it continues."""
    if pretrained.adapter and pretrained.adapter.has_file("config.json"):
        return True
    return any(not _TRAINING_ONLY_KEY.search(key) for key in config.model.config)


def _config_files_with_base(config: Config, pretrained: Pretrained, hf_config: Any) -> Files:
    """Return the config's files for a run that began from pretrained weights. `hf_config` gains their quantization."""
    if quantization := stored_quantization(pretrained.config):  # Without this, the export could not read the base.
        hf_config.quantization_config = quantization
    files = saved_files(hf_config)
    if base_files := fetch_files(pretrained.source, ["config.json"]):
        config_json = json.loads(files["config.json"])
        add_base_keys(hf_config, config_json, json.loads(base_files["config.json"]))
        files["config.json"] = (json.dumps(config_json, indent=2, sort_keys=True) + "\n").encode()
    if _changes_model_config(config, pretrained):
        files |= base_layout.dropped_keys_files(pretrained, hf_config)
    return files


def _add_stop_tokens(generation_config: Any, token_ids: list[int]) -> None:
    all_stops = list(dict.fromkeys([*get_eos_token_ids(generation_config), *token_ids]))
    if len(all_stops) == 1:
        generation_config.eos_token_id = all_stops[0]
    else:
        generation_config.eos_token_id = all_stops or None


def _adapter_config_files(model: Any, pretrained: Pretrained) -> Files:
    adapter_config = copy.copy(model.peft_config["default"])
    adapter_config.base_model_name_or_path = absolute_model_name(pretrained.name)
    adapter_config.revision = pretrained.revision
    adapter_config.inference_mode = True
    return saved_files(adapter_config)


def _adapter_buffer_files(model: Any) -> Files:
    """Save the buffers of `modules_to_save`. PEFT loads each such module in full, so a router needs its stored bias."""
    peft_infix = ".modules_to_save.default."
    buffers = {name: buffer for name, buffer in model.named_buffers() if peft_infix in name}
    if not buffers:
        return {}
    state_dict = model.state_dict()
    persistent = {name.replace(peft_infix, "."): buffer.cpu() for name, buffer in buffers.items() if name in state_dict}
    return {base_layout.UNTRAINED_FILE: safetensors.torch.save(persistent)} if persistent else {}
