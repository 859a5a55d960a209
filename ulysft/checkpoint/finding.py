"""Finds the checkpoint that a path stands for: itself, the newest in a run's folder, or the one behind an export."""

from pathlib import Path

from ulysft.checkpoint.export_record import export_record_or_none
from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from ulysft.errors import UserError


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Return the checkpoint that `path` stands for, with every file verified, or None if there is none."""
    try:
        path = checkpoint_behind_export(path)
        if not (path / MANIFEST).exists():
            candidates = list_checkpoints(path / "checkpoints") or list_checkpoints(path)
            if not candidates:
                return None
            path = candidates[0]
        checkpoint = Checkpoint.read(path)
        checkpoint.verify()
    except DamagedCheckpoint as damage:
        raise UserError(damage.problem, "Restore that file, or use an earlier checkpoint.") from None
    return checkpoint


def checkpoint_behind_export(path: Path) -> Path:
    """For an export in a run's folder, return the checkpoint that it was made from. Return any other path as it is."""
    record = export_record_or_none(path)
    if record is None:
        is_damaged_final = path.name == "final" and path.is_dir()
        return path.parent if is_damaged_final else path  # The run's newest checkpoint makes that export again.
    source = path.parent / "checkpoints" / f"step-{record.step}"
    if source.is_dir() and record.is_of_run(Checkpoint.read(source).run.identity):
        return source
    problem = f"{path} is an export of step {record.step}, and the checkpoint of that step no longer exists."
    hint = (
        "You can still use the export as model.name or model.adapter. "
        "To merge an adapter without its checkpoint, use PEFT's `merge_and_unload`."
    )
    raise UserError(problem, hint)
