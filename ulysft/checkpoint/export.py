"""From a checkpoint to a Hugging Face folder, a tensor at a time, in one process and without DeepSpeed."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ulysft import __version__
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.portable import make_portable
from ulysft.errors import Failure, UserError
from ulysft.model.weights import is_vision, published_name, text_name, weight_files, weights_digest
from ulysft.runtime import disk

FORMAT = 1
SHARD_BYTES = 2 * 10**9

Tensors = Iterator[tuple[str, Tensor]]


def export(checkpoint: Checkpoint, out: Path, *, merge: bool = False, base: str | None = None) -> None:
    """`out` appears whole, read back and compared, or not at all. `base` is where the pretrained model has moved to."""
    run, files = checkpoint.run, checkpoint.path / "model"
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(f"{out} exists and is not empty.", "Name a new folder, or remove that one.")
    lora, dtype = (files / "adapter_config.json").is_file(), getattr(torch, run["dtype"])
    if merge and not lora:
        raise UserError(f"{checkpoint.path} holds a whole model and no adapter.", "Leave out --merge.")

    out = out.resolve()
    folder = disk.aside(out)
    try:
        with disk.writing(out):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(files, folder)
            make_portable(folder, base or run["base"], adapter=lora and not merge)
            if lora and not merge:
                _write_adapter(checkpoint, folder, base)
            else:
                tensors = _merged(checkpoint, folder, base) if merge else _whole(checkpoint, folder, base)
                _write_model(((published_name(key), tensor.to(dtype)) for key, tensor in tensors), folder)
            made = {"format": FORMAT, "ulysft": __version__, "step": checkpoint.step, "base": base or run["base"]}
            disk.write_json(folder / "ulysft.json", made)
            disk.commit(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_adapter(checkpoint: Checkpoint, folder: Path, base: str | None) -> None:
    _write_shard({name: checkpoint.tensor(name) for name in checkpoint.shapes}, folder / "adapter_model.safetensors")
    if base:
        path = folder / "adapter_config.json"
        disk.write_json(path, json.loads(path.read_text()) | {"base_model_name_or_path": base})
    # Transformers takes a folder with a config.json for a whole model. Where the config is the base's own, leave it
    # out, and the folder loads by name. Where RoPE was extended, loading without it would be silently wrong.
    if not checkpoint.run["extends_rope"]:
        (folder / "config.json").unlink()


def _whole(checkpoint: Checkpoint, folder: Path, base: str | None) -> Tensors:
    yield from ((name, checkpoint.tensor(name)) for name in checkpoint.shapes)
    if "vision_config" in json.loads((folder / "config.json").read_text()):
        yield from _base_tensors(checkpoint, base, is_vision)


def _merged(checkpoint: Checkpoint, folder: Path, base: str | None) -> Tensors:
    adapter, config = (json.loads((folder / name).read_text()) for name in ("adapter_config.json", "config.json"))
    (folder / "adapter_config.json").unlink()
    scale = adapter["lora_alpha"] / adapter["r"]
    prefix = "model.language_model." if "vision_config" in config else "model."
    trained = {text_name(name) or name: name for name in checkpoint.shapes}
    has_score_head = "score.weight" in trained
    tied = checkpoint.run["identity"]["model"]["tie_word_embeddings"] and not has_score_head
    untie = tied and bool({"embed_tokens.weight", "lm_head.weight"} & trained.keys())  # PEFT trained a copy

    def full(name: str) -> str:
        return name if name in ("lm_head.weight", "score.weight") else prefix + name

    for key, tensor in _base_tensors(checkpoint, base, lambda key: True):
        name = text_name(key)
        if name is None:
            yield from [(key, tensor)] if is_vision(key) else []
            continue
        if name == "embed_tokens.weight" and untie and "lm_head.weight" not in trained:
            yield "lm_head.weight", tensor.clone()
        if name in trained or (name == "lm_head.weight" and (tied or has_score_head)):
            continue
        a, b = (trained.get(name.removesuffix("weight") + f"lora_{part}.weight") for part in "AB")
        if a and b and name.endswith("weight"):
            tensor = torch.addmm(tensor.float(), checkpoint.tensor(b), checkpoint.tensor(a), alpha=scale)
        yield full(name), tensor
    yield from ((full(name), checkpoint.tensor(key)) for name, key in trained.items() if ".lora_" not in name)
    if untie:
        for section in (config, config.get("text_config", {})):
            section["tie_word_embeddings"] = False
        disk.write_json(folder / "config.json", config)


def _base_tensors(checkpoint: Checkpoint, base: str | None, wanted: Callable[[str], bool]) -> Tensors:
    name = base or checkpoint.run["base"]
    try:
        files = weight_files(name)
    except UserError as error:
        hint = "If it has moved, give --base."
        raise UserError(f"The export needs the pretrained model. {error.problem}", hint) from None
    if weights_digest(files) != checkpoint.run["identity"]["model"]["weights"]:
        raise UserError(f"The weights of {name} are not those that the run began with.", "Name those with --base.")
    for file in files:
        if file.suffix == ".bin":
            tensors = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            yield from ((key, tensor.clone()) for key, tensor in tensors.items() if wanted(key))
            continue
        with safe_open(file, "pt") as opened:
            yield from ((key, opened.get_tensor(key)) for key in opened.offset_keys() if wanted(key))


def _write_model(tensors: Tensors, folder: Path) -> None:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        _write_shard(held, folder / f"shard-{len(shards)}")
        shards.append(list(held))
        held.clear()

    for key, tensor in tensors:
        if held and sum(one.nbytes for one in held.values()) + tensor.nbytes > SHARD_BYTES:
            flush()
        held[key], total = tensor, total + tensor.nbytes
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
            if not tensor.numel() or not tensor.isfinite().all():
                hint = "Export an earlier checkpoint."
                raise Failure(f"{key} is empty or not finite, so nothing was exported.", hint)
            if not torch.equal(written.get_tensor(key), tensor):
                raise Failure(f"{key} did not read back as it was written.", f"Check the disk under {path.parent}.")
