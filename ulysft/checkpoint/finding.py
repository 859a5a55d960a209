"""The checkpoint that a path stands for: itself, the newest of a run's folder, or the one behind an export."""

from pathlib import Path

from ulysft.checkpoint import export_record
from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints
from ulysft.checkpoint.identity import differences
from ulysft.errors import UserError


def find_checkpoint(path: Path) -> Checkpoint | None:
    """Every file is checked."""
    try:
        path = behind_export(path)
        if not (
            found := [path]
            if (path / MANIFEST).exists()
            else list_checkpoints(path / "checkpoints") or list_checkpoints(path)
        ):
            return None
        (checkpoint := Checkpoint.read(found[0])).verify()
    except DamagedCheckpoint as damage:
        raise UserError(damage.problem, "Restore that file, or name an earlier checkpoint.") from None
    return checkpoint


def behind_export(path: Path) -> Path:
    """Of an export in a run's folder, its checkpoint. Any other path stays as it is."""
    try:
        record = export_record.read_record(path)
    except DamagedCheckpoint:  # a damaged final is to be made again, from the newest
        return path.parent if path.name == "final" and path.is_dir() else path
    if (found := path.parent / "checkpoints" / f"step-{record['step']}").is_dir():
        run = Checkpoint.read(found).run
        if not differences(record.get("run", run)["identity"], run["identity"]):
            return found
    hint = "It still serves as model.name or model.adapter, and PEFT's `merge_and_unload` merges an adapter."
    raise UserError(
        f"{path} holds no checkpoint: it is an export of step {record['step']}, and that one is gone.", hint
    )
