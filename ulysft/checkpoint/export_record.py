"""Reads and writes an export's ulysft.json, and checks the export's weights against it."""

from pathlib import Path

from ulysft import __version__
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, describe_files, read_record_in
from ulysft.checkpoint.records import FORMAT, BestMetric, ExportRecord, record_text
from ulysft.errors import UserError
from ulysft.pretrained.adapter import ADAPTER_CONFIG_FILE, EXPORT_RECORD_FILE
from ulysft.pretrained.weights import require_complete_file, weight_files
from ulysft.runtime import checksummed_json, disk
from ulysft.runtime.checksums import checksums_of_files

_WEIGHT_SUFFIXES = (".safetensors", ".safetensors.index.json")


def write_export_record(
    folder: Path, checkpoint: Checkpoint, *, base: str, last: bool, best: BestMetric | None, linked_base: str | None
) -> None:
    """Write the record of the export in `folder`, whose other files must be complete."""
    record = ExportRecord(
        ulysft=__version__,
        step=checkpoint.step,
        base=base,
        last=last,
        run=checkpoint.run.for_export(),
        files=describe_files(folder),
    )
    optional = {"best": best, "linked_base": linked_base}
    record = record.model_copy(update={name: value for name, value in optional.items() if value})
    (folder / EXPORT_RECORD_FILE).write_text(record_text(record), encoding="utf-8")


def read_export_record(folder: Path) -> ExportRecord:
    return read_record_in(folder, EXPORT_RECORD_FILE, ExportRecord)


def export_record_or_none(folder: Path) -> ExportRecord | None:
    """Return the record of an export, or None if `folder` has none that is undamaged."""
    try:
        return read_export_record(folder)
    except DamagedCheckpoint:
        return None


def mark_as_last(folder: Path, last: bool) -> None:
    """Record whether the run has ended at this export's step. The record stays in the format that it has."""
    if bool(read_export_record(folder).last) != last:
        with disk.writing(folder):
            values = checksummed_json.read(folder / EXPORT_RECORD_FILE, FORMAT)
            disk.write_text(folder / EXPORT_RECORD_FILE, checksummed_json.dumps(values | {"last": last}))


def verify_weights(folder: Path, record: ExportRecord, rank: int = 0, world_size: int = 1) -> None:
    """Check this rank's share of the weights. The user may edit the other files, as long as a config is there."""
    is_adapter = (folder / ADAPTER_CONFIG_FILE).is_file()
    if not is_adapter and not (folder / "config.json").is_file():
        raise DamagedCheckpoint(f"{folder} is damaged: it has neither config.json nor {ADAPTER_CONFIG_FILE}.")
    if record.files is None:
        _require_complete_weights(folder, is_adapter)
        return
    names = [name for name in record.files if name.endswith(_WEIGHT_SUFFIXES)][rank::world_size]
    for name in names:
        if not (folder / name).exists():
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.")
    for name, checksums in zip(names, checksums_of_files([folder / name for name in names]), strict=True):
        if checksums.crc32 != record.files[name].crc32:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.")


def _require_complete_weights(folder: Path, is_adapter: bool) -> None:
    """Check what can be checked without checksums: that each file is there, and as long as its header says."""
    try:
        if is_adapter:
            require_complete_file(folder / "adapter_model.safetensors", str(folder))
        else:
            weight_files(str(folder))
    except UserError:
        raise DamagedCheckpoint(f"{folder} is damaged: its weight files are missing or truncated.") from None
