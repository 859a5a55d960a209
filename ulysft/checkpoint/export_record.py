"""What an export says of itself in `ulysft.json`, and whether its files are as they were written."""

from pathlib import Path
from typing import Any

from ulysft import __version__
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, describe_files, read_checksummed
from ulysft.errors import UserError
from ulysft.pretrained.adapter import CONFIG, RECORD
from ulysft.pretrained.weights import weight_files, whole_file
from ulysft.runtime import checksummed_json, disk
from ulysft.runtime.checksums import checksums_of_files

FORMAT = 2
_WEIGHTS = (".safetensors", ".safetensors.index.json")
_RUN_KEYS = ("identity", "batch_settings", "warmup_ratio", "first_format")


def write_record(folder: Path, checkpoint: Checkpoint, facts: dict[str, Any]) -> None:
    """`facts` are what only the export knows: its `base`, whether it is the run's `last`, and so on."""
    run = {key: checkpoint.run[key] for key in _RUN_KEYS if key in checkpoint.run}
    record = {"format": FORMAT, "ulysft": __version__, "step": checkpoint.step, **facts, "run": run}
    (folder / RECORD).write_text(checksummed_json.dumps(record | {"files": describe_files(folder)}), encoding="utf-8")


def mark(folder: Path, *, last: bool) -> None:
    if (record := read_record(folder)).get("last", False) != last:
        with disk.writing(folder):
            disk.write_text(folder / RECORD, checksummed_json.dumps(record | {"last": last}))


def read_record(folder: Path) -> dict[str, Any]:
    record = read_checksummed(folder, RECORD, FORMAT)
    if not isinstance(record.get("step"), int):
        raise DamagedCheckpoint(f"{folder} is damaged: {RECORD} names no step.")
    return record


def verify_weights(folder: Path, record: dict[str, Any], rank: int = 0, world_size: int = 1) -> None:
    """Check this rank's share of the weights. The other files are the user's to edit, as long as a config is there."""
    lora = (folder / CONFIG).is_file()
    if not lora and not (folder / "config.json").is_file():
        raise DamagedCheckpoint(f"{folder} is damaged: its config is missing.")
    if "files" not in record:  # The first release kept no checksums here.
        try:
            whole_file(folder / "adapter_model.safetensors", str(folder)) if lora else weight_files(str(folder))
        except UserError:
            raise DamagedCheckpoint(f"{folder} is damaged: its weights are missing or cut short.") from None
        return
    names = [name for name in record["files"] if name.endswith(_WEIGHTS)][rank::world_size]
    for name in names:
        if not (folder / name).exists():
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.")
    for name, checksums in zip(names, checksums_of_files([folder / name for name in names]), strict=True):
        if checksums.crc32 != record["files"][name]["crc32"]:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is changed.")
