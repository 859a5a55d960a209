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

from ulysft.checkpoint.export_record import write_record
from ulysft.checkpoint.format import Checkpoint
from ulysft.errors import Failure, UserError
from ulysft.export.full_model import DROPPED, LAYOUT, UNTRAINED, FullModelExporter, finite
from ulysft.export.linked_base import link_base, needs_linked_base
from ulysft.export.model_card import write_model_card
from ulysft.export.model_files import base_name
from ulysft.export.state_dict_adapter import Tensors
from ulysft.export.transformers4 import make_portable
from ulysft.export.verification import verified_base_files
from ulysft.pretrained.adapter import BASE, CONFIG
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
    for_ulysft: bool = False,
) -> None:
    """`out` appears whole, read back and compared, or not at all. `base` is where the pretrained model has moved to.

    An adapter that is only `for_ulysft` to read gets no linked base, and its base is verified when it is loaded.
    """
    files = checkpoint.path / "model"
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty.", "Name a new folder, or remove that one.")
    lora = (files / "adapter_config.json").is_file()
    if merge and not lora:
        raise UserError(f"{checkpoint.path} holds a whole model and no adapter.", "Leave out --merge.")

    is_adapter, named_base = lora and not merge, base_name(base) if base else checkpoint.base
    # An adapter is of no use without its base. One on the hub cannot have changed, since the run names its commit.
    if base or (is_adapter and not for_ulysft and Path(named_base).is_dir()):
        verified_base_files(checkpoint, named_base)

    out = out.resolve()
    folder = disk.temporary_path(out)
    try:
        with disk.writing(out):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(files, folder)
            make_portable(folder, named_base)
            facts: dict[str, Any] = {"base": hub.split(named_base)[0], "last": last, **({"best": best} if best else {})}
            if is_adapter:
                facts |= _write_adapter(checkpoint, folder, named_base, may_link=not for_ulysft)
            else:
                _write_whole(checkpoint, folder, base, merge)
            for name in (LAYOUT, UNTRAINED, DROPPED):
                (folder / name).unlink(missing_ok=True)
            write_model_card(folder, checkpoint, named_base, has_linked_base="linked_base" in facts)
            write_record(folder, checkpoint, facts)
            disk.commit(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_adapter(checkpoint: Checkpoint, folder: Path, base: str, *, may_link: bool) -> dict[str, str]:
    """Returns what the export's record says about the adapter's linked base, if it needs one."""
    run = checkpoint.run
    tensors = {name: finite(name, checkpoint.tensor(name)) for name in checkpoint.shapes}
    buffers = load_file(folder / UNTRAINED) if (folder / UNTRAINED).is_file() else {}
    _write_shard(tensors | buffers, folder / "adapter_model.safetensors")
    if size := run.get("base_vocab_size"):  # This config loads the base, which grows afterwards.
        config = json.loads((folder / "config.json").read_bytes())
        config.get("text_config", config)["vocab_size"] = size
        disk.write_json(folder / "config.json", config)

    changes_config = run["extends_rope"] or run.get("changes_config")
    linked = None
    if may_link and (changes_config or needs_linked_base(folder, base)):
        linked = str(link_base(checkpoint, folder, base))
    name, revision = hub.split(base)
    settings = json.loads((folder / CONFIG).read_bytes())
    disk.write_json(folder / CONFIG, settings | {BASE: linked or name, "revision": revision})
    # Transformers takes a folder with a config.json for a whole model, and fails for lack of weights. So the file stays
    # only where the run changed it: for those who load the base themselves, and for the next stage.
    if not changes_config:
        (folder / "config.json").unlink()
    return {"linked_base": linked} if linked else {}


def _write_whole(checkpoint: Checkpoint, folder: Path, base: str | None, merge: bool) -> None:
    whole = FullModelExporter(checkpoint, base, merge=merge)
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
