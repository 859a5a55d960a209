"""The files of a Hugging Face folder other than its weights. Each checkpoint carries them, and so exports alone."""

from __future__ import annotations

import copy
from pathlib import Path

from ulysft.checkpoint.tokenizer_files import PROCESSOR_FILES, Files, fetch, tokenizer_files, write_files
from ulysft.errors import UserError
from ulysft.model.loading import model_config
from ulysft.pretrained import load_tokenizer
from ulysft.training.run import Run
from ulysft.training.setup import generation_config, stop_tokens


class ModelFiles:
    def __init__(self, run: Run) -> None:
        self._run = run
        # Now, and not at the first save, which may be against a time limit: these can come from the hub.
        self._carried = run.ranks.together(lambda: _carried_files(run) if run.ranks.first else {})

    def __call__(self, folder: Path) -> None:
        run, counted = self._run, self._run.counted
        config = model_config(run.config, counted.pretrained)
        config.architectures = [type(run.engine.model.parts.top).__name__]
        config.dtype = config.get_text_config().dtype = run.checked.dtype
        if run.config.task != "reward":
            generation = generation_config(counted.pretrained)
            stops = list(dict.fromkeys([*stop_tokens(generation), *counted.corpus.stop_token_ids]))
            generation.eos_token_id = stops[0] if len(stops) == 1 else stops or None
            generation.to_json_file(folder / "generation_config.json")  # save_pretrained refuses some published ones
        config.save_pretrained(folder)
        write_files(folder, self._carried)
        if run.config.lora.r:
            adapter = copy.copy(run.engine.model.model.peft_config["default"])
            adapter.base_model_name_or_path, adapter.inference_mode = base_name(counted.pretrained.name), True
            adapter.save_pretrained(str(folder))


def _carried_files(run: Run) -> Files:
    settings, multimodal = run.config.model, hasattr(model_config(run.config, run.counted.pretrained), "vision_config")
    found = fetch(run.counted.pretrained.name, PROCESSOR_FILES) if multimodal else {}
    try:
        tokenizer = load_tokenizer(settings)
    except UserError:
        return found  # pretokenized data needs none
    return found | tokenizer_files(tokenizer, settings.tokenizer or settings.name)


def base_name(name: str) -> str:
    """A hub id as it is, and a folder by a path that holds from anywhere."""
    return str(Path(name).resolve()) if Path(name).is_dir() else name
