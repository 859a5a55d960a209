"""From a checkpoint to a Hugging Face folder, a tensor at a time, in one process and without DeepSpeed."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ulysft.checkpoint.final import write_record
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.layout import Tensors
from ulysft.checkpoint.portable import make_portable
from ulysft.checkpoint.whole import LAYOUT, UNTRAINED, Whole, finite
from ulysft.errors import Failure, UserError
from ulysft.remote import hub
from ulysft.runtime import disk

SHARD_BYTES = 2 * 10**9


def export(
    checkpoint: Checkpoint,
    out: Path,
    *,
    merge: bool = False,
    base: str | None = None,
    last: bool = False,
    best: dict[str, Any] | None = None,
) -> None:
    """`out` appears whole, read back and compared, or not at all. `base` is where the pretrained model has moved to."""
    run, files = checkpoint.run, checkpoint.path / "model"
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty.", "Name a new folder, or remove that one.")
    lora = (files / "adapter_config.json").is_file()
    if merge and not lora:
        raise UserError(f"{checkpoint.path} holds a whole model and no adapter.", "Leave out --merge.")

    out = out.resolve()
    folder = disk.aside(out)
    try:
        with disk.writing(out):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(files, folder)
            make_portable(folder, base or checkpoint.base, adapter=lora and not merge)
            if lora and not merge:
                _write_adapter(checkpoint, folder, base)
            else:
                _write_whole(checkpoint, folder, base, merge)
            for name in (LAYOUT, UNTRAINED):
                (folder / name).unlink(missing_ok=True)
            write_record(folder, checkpoint, base or run["base"], last=last, best=best)
            disk.commit(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_adapter(checkpoint: Checkpoint, folder: Path, base: str | None) -> None:
    tensors = {name: finite(name, checkpoint.tensor(name)) for name in checkpoint.shapes}
    buffers = load_file(folder / UNTRAINED) if (folder / UNTRAINED).is_file() else {}
    _write_shard(tensors | buffers, folder / "adapter_model.safetensors")
    if base:
        path = folder / "adapter_config.json"
        named = dict(zip(("base_model_name_or_path", "revision"), hub.split(base), strict=True))
        disk.write_json(path, json.loads(path.read_text()) | named)
    # Transformers takes a folder with a config.json for a whole model. Where the config is the base's own, leave it
    # out, and the folder loads by name. Where the run changed it, loading without it would be silently wrong.
    if not checkpoint.run["extends_rope"] and not checkpoint.run.get("changes_config"):
        (folder / "config.json").unlink()
    elif size := checkpoint.run.get("base_vocab_size"):  # it is to load the base, which grows afterwards
        config = json.loads((folder / "config.json").read_bytes())
        config.get("text_config", config)["vocab_size"] = size
        disk.write_json(folder / "config.json", config)


def _write_whole(checkpoint: Checkpoint, folder: Path, base: str | None, merge: bool) -> None:
    whole = Whole(checkpoint, base, merge=merge)
    tensors = whole.tensors()
    if not checkpoint.run.get("exports_base_keys"):
        tensors = ((_as_released(key), tensor) for key, tensor in tensors)
    _write_model(tensors, folder)
    (folder / "adapter_config.json").unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
        if whole.plan.unties:
            section["tie_word_embeddings"] = False
    disk.write_json(folder / "config.json", config)


def _as_released(key: str) -> str:
    """Release 0.1.0 gave Gemma 3's tower its published name, which a base that Transformers 5 saved may lack."""
    return re.sub(r"^(model\.)?vision_tower\.(?!vision_model\.)", "vision_tower.vision_model.", key)


def _write_model(tensors: Tensors, folder: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = size = 0

    def flush() -> None:
        _write_shard(held, folder / f"shard-{len(shards)}")
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and size + tensor.nbytes > SHARD_BYTES:
            flush()
            size = 0
        held[key], total, size = tensor.contiguous(), total + tensor.nbytes, size + tensor.nbytes
    flush()
    names = [f"model-{n:05}-of-{len(shards):05}.safetensors" for n in range(1, len(shards) + 1)]
    for number, name in enumerate(names):
        (folder / f"shard-{number}").rename(folder / (name if names[1:] else "model.safetensors"))
    if names[1:]:
        places = {key: name for name, keys in zip(names, shards, strict=True) for key in keys}
        index = {"metadata": {"total_size": total}, "weight_map": places}
        disk.write_json(folder / "model.safetensors.index.json", index)


def _write_shard(tensors: dict[str, Tensor], path: Path) -> None:
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors makes files that only their owner can read
    with safe_open(path, "pt") as written:
        for key, tensor in tensors.items():
            if not torch.equal(*(one.reshape(-1).view(torch.uint8) for one in (written.get_tensor(key), tensor))):
                raise Failure(f"{key} did not read back as it was written.", f"Check the disk under {path.parent}.")
