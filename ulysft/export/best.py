"""Maintains `output_dir/best`, the export of a run's best evaluation so far. Only rank 0 calls these functions."""

import shutil
from pathlib import Path

from ulysft.checkpoint.export_record import export_record_or_none, read_export_record, verify_weights
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, verify_files
from ulysft.checkpoint.records import BestMetric, ExportRecord, RunIdentity
from ulysft.export.exporter import export
from ulysft.log import logger
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE
from ulysft.runtime import disk


def reopen_best(path: Path, identity: RunIdentity, metric: str, eval_data: str | None) -> ExportRecord | None:
    """Return the record of the best export, if there is one that later evaluations can be compared with.

    An export is renamed if it is damaged, is from a different run, or was chosen by a different metric or data.
    """
    for leftover in _temporary_paths(path):
        shutil.rmtree(leftover, ignore_errors=True)
    if not path.exists():
        return None
    try:
        record = read_export_record(path)
        verify_weights(path, record)
    except DamagedCheckpoint as damage:
        problem = damage.problem
    else:
        if record.best and (record.best.figure, record.best.data) == (metric, eval_data) and record.is_of_run(identity):
            return record
        problem = f"{path} comes from a different run, or was chosen by a different metric or on different data."
    logger.warning(f"{problem} That folder is kept as {disk.set_aside(path, 'earlier')}.")
    return None


def replace_best(path: Path, checkpoint: Checkpoint, reason: BestMetric, finished_at: int | None) -> None:
    """Export `checkpoint` to `path`. The new export is complete before the old one is deleted.

    After a kill between the two renames, the next job exports the checkpoint again. If the run had `finished_at` some
    step and was then extended, its best of that time is kept, since others may have built on it.
    """
    new, old = _temporary_paths(path)
    export(checkpoint, new, best=reason)
    with disk.writing(path):
        if path.exists():
            record = export_record_or_none(path)
            if record is None or not _is_unchanged(path, record):
                logger.warning(
                    f"{path} has added or changed files, so it is kept as {disk.set_aside(path, 'earlier')}."
                )
            elif finished_at is not None and record.step <= finished_at:
                new_name = disk.set_aside(path, "earlier")
                logger.info(f"The best model from before the run was extended is kept as {new_name}.")
            else:
                path.rename(old)
        new.rename(path)
        disk.sync(path.parent)
    shutil.rmtree(old, ignore_errors=True)


def _temporary_paths(path: Path) -> tuple[Path, Path]:
    return path.with_name(f".{path.name}.new"), path.with_name(f".{path.name}.old")


def _is_unchanged(path: Path, record: ExportRecord) -> bool:
    """Tell whether the folder holds exactly what was exported."""
    exported = record.files or {}
    try:
        verify_files(path, exported)
    except DamagedCheckpoint:
        return False
    present = {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()}
    return present <= {*exported, EXPORT_RECORD_FILE}
