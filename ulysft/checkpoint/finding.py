"""The checkpoint that a path on the command line stands for."""

from pathlib import Path

from ulysft.checkpoint import best, final
from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, committed, step_of
from ulysft.errors import UserError


def find_checkpoint(path: Path) -> Checkpoint | None:
    """A checkpoint, the newest of a run's folder, or that of its final or best. Every file is checked."""
    try:
        found = [path] if (path / MANIFEST).exists() else committed(path / "checkpoints") or committed(path)
        if path.name in ("final", best.NAME) and path.is_dir() and not found:
            found = committed(path.parent / "checkpoints")
            if path.name == best.NAME:
                found = [one for one in found if step_of(one) == final.read_record(path)["step"]]
        if not found:
            return None
        (checkpoint := Checkpoint.read(found[0])).verify()
    except DamagedCheckpoint as damage:
        raise UserError(damage.problem, "Restore that file, or name an earlier checkpoint.") from None
    return checkpoint
