"""`output_dir/best`: the export of the best evaluation so far. Only the first rank calls these."""

import shutil
from pathlib import Path
from typing import Any

from ulysft.checkpoint import export_record
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, verify_files
from ulysft.checkpoint.identity import differences
from ulysft.export.exporter import export
from ulysft.log import logger
from ulysft.runtime import disk

NAME = "best"


def record_of(path: Path) -> dict[str, Any]:
    """Empty if there is none."""
    try:
        return export_record.read_record(path)
    except DamagedCheckpoint:
        return {}


def reopen(path: Path, identity: dict[str, Any], measure: dict[str, Any]) -> tuple[int, float] | None:
    """Its step and its figure. One that is damaged, another run's, or chosen by another `measure` is set aside."""
    for leftover in _passing(path):
        shutil.rmtree(leftover, ignore_errors=True)
    if not path.exists():
        return None
    try:
        record = export_record.read_record(path)
        export_record.verify_weights(path, record)
    except DamagedCheckpoint as damage:
        problem = damage.problem
    else:
        chosen, problem = record.get("best", {}), f"{path} is of another run, figure or evaluation data."
        if chosen.items() >= measure.items() and not differences(record["run"]["identity"], identity):
            return record["step"], chosen["value"]
    logger.warning(f"{problem} It is kept as {disk.set_aside(path, 'earlier')}.")
    return None


def replace(path: Path, checkpoint: Checkpoint, chosen: dict[str, Any], finished_at: int | None) -> None:
    """The new one is whole before the old one goes. After a kill in between, the checkpoint makes it again.

    If the run has `finished_at` some step before, its best of then is a result that others may build on.
    """
    new, old = _passing(path)
    export(checkpoint, new, best=chosen)
    with disk.writing(path):
        if path.exists() and not _as_written(path):
            logger.warning(f"{path} has files of your own, so it is kept as {disk.set_aside(path, 'earlier')}.")
        if path.exists() and record_of(path)["step"] <= (finished_at or 0):
            logger.info(f"The best of the run as it had finished is kept as {disk.set_aside(path, 'earlier')}.")
        if path.exists():
            path.rename(old)
        new.rename(path)
        disk.sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def _passing(path: Path) -> tuple[Path, Path]:
    return path.with_name(f".{NAME}.new"), path.with_name(f".{NAME}.old")


def _as_written(path: Path) -> bool:
    try:
        record = export_record.read_record(path)
        verify_files(path, record.get("files", {}), 0, 1)
    except DamagedCheckpoint:
        return False
    found = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    return found <= {*record.get("files", ()), export_record.RECORD}
