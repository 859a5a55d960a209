"""The files of a Hugging Face folder other than its weights. Each checkpoint carries them, and so exports alone."""

import contextlib
import copy
from pathlib import Path

from ulysft.checkpoint.tokenizer_files import PROCESSOR_FILES, Files, fetch, saved_files, tokenizer_files, with_template
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.model.decoder import LongModel
from ulysft.model.loading import model_config
from ulysft.pretrained import Pretrained, load_tokenizer, stop_tokens


def model_files(config: Config, pretrained: Pretrained, model: LongModel, taught_stops: list[int]) -> Files:
    described = model_config(config, pretrained)
    described.architectures = [type(model.parts.top).__name__]
    described.dtype = described.get_text_config().dtype = model.dtype
    files = saved_files(described)
    if model.parts.has_logits:
        generation = pretrained.generation_config()
        stops = list(dict.fromkeys([*stop_tokens(generation), *taught_stops]))
        generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
        files["generation_config.json"] = generation.to_json_string().encode()  # some published ones refuse to be saved
    if hasattr(described, "vision_config"):
        files |= fetch(pretrained.name, PROCESSOR_FILES)
    with contextlib.suppress(UserError):  # pretokenized data needs none
        tokenizer = load_tokenizer(config.model)
        files |= tokenizer_files(tokenizer, config.model.tokenizer or config.model.name)
        if config.model.chat_template:
            files = with_template(files, str(tokenizer.chat_template))
    if config.lora.r:
        adapter = copy.copy(model.model.peft_config["default"])
        adapter.base_model_name_or_path, adapter.inference_mode = base_name(pretrained.name), True
        files |= saved_files(adapter)
    return files


def base_name(name: str) -> str:
    """A hub id as it is, and a folder by a path that holds from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
