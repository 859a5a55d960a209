"""What an export says of itself in `ulysft.json`, and whether its files are as they were written."""

from pathlib import Path
from typing import Any

from ulysft import __version__
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, describe_files, read_sealed, verify_files
from ulysft.errors import UserError
from ulysft.model.weights import weight_files, whole_file
from ulysft.runtime import disk, sealed

FORMAT = 1
RECORD = "ulysft.json"


def write_record(folder: Path, checkpoint: Checkpoint, base: str, *, last: bool, best: dict[str, Any] | None) -> None:
    """`last` says that the run ended with this step, perhaps early. `best` is the figure that it is kept for."""
    made = {"format": FORMAT, "ulysft": __version__, "step": checkpoint.step, "base": base, "last": last}
    made |= {"best": best} if best else {}
    run = {key: checkpoint.run[key] for key in ("identity", "batch_settings", "warmup_ratio") if key in checkpoint.run}
    (folder / RECORD).write_text(sealed.dumps(made | {"run": run, "files": describe_files(folder)}), encoding="utf-8")


def mark(folder: Path, *, last: bool) -> None:
    if (record := read_record(folder)).get("last", False) != last:
        with disk.writing(folder):
            disk.write_text(folder / RECORD, sealed.dumps(record | {"last": last}))


def read_record(folder: Path) -> dict[str, Any]:
    record = read_sealed(folder, RECORD, FORMAT)
    if not isinstance(record.get("step"), int):
        raise DamagedCheckpoint(f"{folder} is damaged: {RECORD} names no step.")
    return record


def verify(folder: Path, record: dict[str, Any], rank: int, world_size: int) -> None:
    """Check this rank's share of the files. Of release 0.1.0's, only that the weights are there and not cut."""
    if "files" in record:
        return verify_files(folder, record["files"], rank, world_size)
    lora = (folder / "adapter_config.json").is_file()
    if not lora and not (folder / "config.json").is_file():
        raise DamagedCheckpoint(f"{folder} is damaged: its config is missing.")
    try:
        whole_file(folder / "adapter_model.safetensors", str(folder)) if lora else weight_files(str(folder))
    except UserError:
        raise DamagedCheckpoint(f"{folder} is damaged: its weights are missing or cut short.") from None
