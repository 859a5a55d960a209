"""Writes a checkpoint as a Hugging Face folder, a few tensors at a time, in one process and without DeepSpeed."""

import json
import shutil
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from ulysft import migrations
from ulysft.checkpoint.export_record import write_export_record
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.records import BestMetric
from ulysft.errors import Failure, UserError
from ulysft.export.base_layout import DROPPED_FILE, LAYOUT_FILE, UNTRAINED_FILE
from ulysft.export.full_model import FullModelExporter, require_finite
from ulysft.export.linked_base import link_base, needs_linked_base
from ulysft.export.model_card import write_model_card
from ulysft.export.model_files import absolute_model_name
from ulysft.export.transformers4 import has_score_head, make_portable
from ulysft.export.verification import verified_base_files
from ulysft.model.hf.state_dict_adapter import KeyedTensors
from ulysft.model.lora.adapter_weights import keys_for_peft
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE, BASE_MODEL_KEY, HEAD_CONFIG_FILE, HEAD_CONFIG_KEYS
from ulysft.remote import hub
from ulysft.runtime import disk

# A shard is held in memory until it is written, so this also bounds the export's memory.
SHARD_BYTES = 2 * 10**9


def export(
    checkpoint: Checkpoint,
    out: Path,
    *,
    merge: bool = False,
    base: str | None = None,
    last: bool = False,
    best: BestMetric | None = None,
    for_ulysft: bool = False,
) -> None:
    """Write `checkpoint` to the new folder `out`, which appears complete, with its weights read back, or not at all.

    A LoRA run gives an adapter, unless `merge` folds that into the base. `base` is where the pretrained model has moved
    to. `last` and `best` go into the export's record: whether this is the run's last step, and why it is the best one.
    An adapter that is only `for_ulysft` to read gets no linked base, and its base is verified when it is loaded.
    """
    model_folder = checkpoint.path / "model"
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise UserError(
            f"{out} already exists and is not empty.", "Export to a new folder, or delete the existing one."
        )
    has_adapter = (model_folder / ADAPTER_CONFIG_FILE).is_file()
    if merge and not has_adapter:
        problem = f"{checkpoint.path} holds a full model, so there is no LoRA adapter to merge."
        raise UserError(problem, "Remove --merge.")

    exports_adapter = has_adapter and not merge
    base_name = absolute_model_name(base) if base else checkpoint.base
    # An adapter is of no use without its base. One on the hub cannot have changed, since the run names its commit.
    if base or (exports_adapter and not for_ulysft and Path(base_name).is_dir()):
        verified_base_files(checkpoint, base_name)

    linked_base = None
    out = out.resolve()
    folder = disk.temporary_path(out)
    try:
        with disk.writing(out):
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(model_folder, folder)
            make_portable(folder, base_name)
            if exports_adapter:
                _write_adapter_weights(checkpoint, folder)
                linked_base = _write_adapter_configs(checkpoint, folder, base_name, may_link=not for_ulysft)
            else:
                _write_full_model(checkpoint, folder, base, merge)
            for name in (LAYOUT_FILE, UNTRAINED_FILE, DROPPED_FILE):
                (folder / name).unlink(missing_ok=True)
            write_model_card(folder, checkpoint, base_name, has_linked_base=linked_base is not None)
            base_without_commit = hub.split_revision(base_name)[0]
            write_export_record(
                folder, checkpoint, base=base_without_commit, last=last, best=best, linked_base=linked_base
            )
            disk.commit(out)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _write_adapter_weights(checkpoint: Checkpoint, folder: Path) -> None:
    tensors = {name: require_finite(name, checkpoint.tensor(name)) for name in checkpoint.shapes}
    if (folder / UNTRAINED_FILE).is_file():  # It has the buffers of `lora.modules_to_save`.
        tensors |= load_file(folder / UNTRAINED_FILE)
    model_type = json.loads((checkpoint.path / "model" / "config.json").read_bytes())["model_type"]
    _write_safetensors(keys_for_peft(tensors, model_type), folder / "adapter_model.safetensors")


def _write_adapter_configs(checkpoint: Checkpoint, folder: Path, base: str, *, may_link: bool) -> str | None:
    """Make the configs in `folder` load the adapter onto `base`. Return the path of its linked base, if any."""
    run = checkpoint.run
    config_path = folder / "config.json"
    if run.base_vocab_size:
        # This config loads the base, whose embeddings are resized for the added tokens only afterwards.
        config = json.loads(config_path.read_bytes())
        config.get("text_config", config)["vocab_size"] = run.base_vocab_size
        disk.write_json(config_path, config)

    changes_config = run.extends_rope or run.changes_config
    linked_base = None
    if may_link and (changes_config or needs_linked_base(folder, base)):
        linked_base = str(link_base(checkpoint, folder, base))
    base_name, revision = hub.split_revision(base)
    adapter_config = json.loads((folder / ADAPTER_CONFIG_FILE).read_bytes())
    disk.write_json(
        folder / ADAPTER_CONFIG_FILE, adapter_config | {BASE_MODEL_KEY: linked_base or base_name, "revision": revision}
    )

    # Transformers treats a folder with a config.json as a full model, and fails for lack of weights. So the file stays
    # only if the run changed it: for users who load the base themselves, and for the next stage of training.
    if not changes_config:
        config = json.loads(config_path.read_bytes())
        if has_score_head(config) and config.get("problem_type"):
            disk.write_json(folder / HEAD_CONFIG_FILE, {key: config[key] for key in HEAD_CONFIG_KEYS if key in config})
        config_path.unlink()
    return linked_base


def _write_full_model(checkpoint: Checkpoint, folder: Path, base: str | None, merge: bool) -> None:
    """Write the weights of a full model, and make the config in `folder` describe them."""
    model_exporter = FullModelExporter(checkpoint, base, merge=merge)
    tensors = model_exporter.tensors()
    if not checkpoint.run.exports_base_keys:
        tensors = ((migrations.early_export_key(key), tensor) for key, tensor in tensors)
    _write_shards(tensors, folder)

    (folder / ADAPTER_CONFIG_FILE).unlink(missing_ok=True)
    config = json.loads((folder / "config.json").read_bytes())
    for section in (config, config.get("text_config") or {}):
        section.pop("quantization_config", None)
        if model_exporter.unties_embeddings:
            section["tie_word_embeddings"] = False
    disk.write_json(folder / "config.json", config)


def _write_shards(tensors: KeyedTensors, folder: Path) -> None:
    """Write the tensors in files of at most `SHARD_BYTES`. A larger tensor gets a file of its own."""
    keys_by_shard: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    shard_bytes = 0
    total_bytes = 0

    def flush_shard() -> None:
        _write_safetensors(shard, _unnamed_shard_path(folder, len(keys_by_shard)))
        keys_by_shard.append(list(shard))
        shard.clear()

    for key, tensor in tensors:
        if shard and shard_bytes + tensor.nbytes > SHARD_BYTES:
            flush_shard()
            shard_bytes = 0
        shard[key] = tensor.contiguous()
        shard_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush_shard()
    _name_shards(folder, keys_by_shard, total_bytes)


def _name_shards(folder: Path, keys_by_shard: list[list[str]], total_bytes: int) -> None:
    """Give the shards their usual names, which include their count, and write an index if there are several."""
    shard_count = len(keys_by_shard)
    if shard_count == 1:
        _unnamed_shard_path(folder, 0).rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, keys in enumerate(keys_by_shard):
        file_name = f"model-{index + 1:05}-of-{shard_count:05}.safetensors"
        _unnamed_shard_path(folder, index).rename(folder / file_name)
        weight_map |= dict.fromkeys(keys, file_name)
    shard_index = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    disk.write_json(folder / "model.safetensors.index.json", shard_index)


def _unnamed_shard_path(folder: Path, index: int) -> Path:
    return folder / f"shard-{index}"


def _write_safetensors(tensors: dict[str, Tensor], path: Path) -> None:
    """Write one file, then read it back and compare each tensor's bytes."""
    save_file(tensors, path, metadata={"format": "pt"})
    # Safetensors makes files that only their owner can read. Give this one its folder's read and write permissions.
    path.chmod(path.parent.stat().st_mode & 0o666)
    with safe_open(path, "pt") as written:
        for key, tensor in tensors.items():
            if not torch.equal(_as_bytes(written.get_tensor(key)), _as_bytes(tensor)):
                problem = f"The tensor {key} had different values when it was read back from the export."
                raise Failure(problem, f"Check the disk that holds {path.parent}.")


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)
