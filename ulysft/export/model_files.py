"""The files of a Hugging Face folder other than its weights. Each checkpoint carries them, and so exports alone."""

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
from ulysft.export.config_keys import add_base_keys
from ulysft.export.full_model import UNTRAINED, dropped_files, layout_files
from ulysft.export.tokenizer_files import (
    PROCESSOR_FILES,
    Files,
    fetch,
    saved_files,
    tokenizer_files,
    with_end_of_turn,
    with_template,
)
from ulysft.model.hf.dequantize import stored_quantization
from ulysft.model.hf.loading import model_config
from ulysft.model.submodules import Submodules
from ulysft.pretrained.model_config import Pretrained, stop_tokens

# The keys of a config that only training reads.
_TRAINING_ONLY = re.compile("dropout|pdrop|layerdrop|jitter|output_router_logits")


def export_record(config: Config, pretrained: Pretrained, dtype: torch.dtype) -> dict[str, Any]:
    """What an export needs to know of the run."""
    return {
        "base": base_name(pretrained.name),
        "base_revision": pretrained.revision,
        "dtype": str(dtype).removeprefix("torch."),
        "extends_rope": config.model.rope is not None,
        "changes_config": _changes_config(config, pretrained),
        "base_vocab_size": pretrained.stored_vocab_size,
        "exports_base_keys": True,
    }


def _changes_config(config: Config, pretrained: Pretrained) -> bool:
    inherited = bool(pretrained.adapter and pretrained.adapter.has("config.json"))
    return inherited or not all(map(_TRAINING_ONLY.search, config.model.config))


def model_files(
    config: Config, pretrained: Pretrained, model: Any, dtype: torch.dtype, taught_stops: list[int]
) -> Files:
    """`model` is the Transformers model that is trained, with PEFT around it if it has an adapter."""
    described, parts = model_config(config, pretrained), Submodules.of(model)
    described.architectures = [type(parts.top).__name__]
    described.dtype = described.get_text_config().dtype = dtype
    base = pretrained.source if config.model.init == "pretrained" else None
    if base and (quantization := stored_quantization(pretrained.config)):  # without it, the base could not be read
        described.quantization_config = quantization
    files = saved_files(described)
    if base and (own := fetch(base, ["config.json"])):
        add_base_keys(described, values := json.loads(files["config.json"]), json.loads(own["config.json"]))
        files["config.json"] = (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()
    if base and _changes_config(config, pretrained):
        files |= dropped_files(pretrained, described)
    if parts.has_logits:
        generation = pretrained.generation_config()
        own_stops = stop_tokens(generation)
        stops = list(dict.fromkeys([*own_stops, *taught_stops]))
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        files["generation_config.json"] = generation.to_json_string().encode()  # some published ones refuse to be saved
    if described.get_text_config() is not described:
        files |= fetch(pretrained.source, PROCESSOR_FILES)
    with contextlib.suppress(UserError):  # pretokenized data needs none
        tokenizer = pretrained.load_tokenizer(config.model)
        files |= tokenizer_files(tokenizer, pretrained.tokenizer or pretrained.source, bool(config.model.add_tokens))
        if config.model.chat_template:
            files = with_template(files, str(tokenizer.chat_template))
        if parts.has_logits and len(taught_stops) == 1 and taught_stops[0] not in own_stops:
            files = with_end_of_turn(files, tokenizer, taught_stops[0])
    if config.lora.r:
        adapter = copy.copy(model.peft_config["default"])
        adapter.base_model_name_or_path, adapter.inference_mode = base_name(pretrained.name), True
        adapter.revision = pretrained.revision
        return files | saved_files(adapter) | _adapter_buffers(model)
    trained = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    return files | layout_files(model, described, base, trained, dtype, pretrained.stored_vocab_size)


def _adapter_buffers(model: Any) -> Files:
    """PEFT loads each of `modules_to_save` whole, so a router needs its stored bias."""
    mark = ".modules_to_save.default."
    copied = {name: buffer for name, buffer in model.named_buffers() if mark in name}
    stored = model.state_dict() if copied else {}
    buffers = {name.replace(mark, "."): buffer.cpu() for name, buffer in copied.items() if name in stored}
    return {UNTRAINED: safetensors.torch.save(buffers)} if buffers else {}


def base_name(name: str) -> str:
    """A hub id as it is, and a folder by a path that holds from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
