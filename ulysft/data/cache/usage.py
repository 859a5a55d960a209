"""Which stores are in use, when each was last, and removing the others."""

import contextlib
import fcntl
import os
import re
import shutil
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from ulysft.data.cache import folders
from ulysft.errors import UserError
from ulysft.runtime import checksummed_json, locks

# A store's last use is its folder's time, which a run renews this often. Without flock, that is all that shows the run.
TOUCH_EVERY = 60.0
_NAME = re.compile(r"[0-9a-f]{32}(\.partial.*)?")


class Entry(NamedTuple):
    path: Path
    bytes: int
    last_use: float
    sources: list[str]
    unfinished: bool


def hold(folder: Path, holder: object) -> None:
    """Keeps the store from being pruned for as long as `holder` lives."""
    with contextlib.suppress(OSError):  # another user's, or a read-only disk
        os.utime(folder)
    weakref.finalize(holder, locks.repeat(lambda: os.utime(folder), TOUCH_EVERY).set)
    with contextlib.suppress(OSError):
        weakref.finalize(holder, os.close, descriptor := os.open(folder / folders.META, os.O_RDONLY))
        locks.flock(descriptor, fcntl.LOCK_SH)


def entries(root: Path) -> list[Entry]:
    """The last used first. Whatever else the folder holds is not ours."""
    found = []
    for path in root.iterdir() if root.is_dir() else ():
        with contextlib.suppress(FileNotFoundError):  # another job has just finished or removed it
            if (name := _NAME.fullmatch(path.name)) and path.is_dir() and (name[1] or _is_store(path)):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                found.append(Entry(path, size, path.stat().st_mtime, _sources(path), bool(name[1])))
    return sorted(found, key=lambda entry: -entry.last_use)


def prune(entry: Entry) -> bool:
    """False if a job is using it or building it."""
    path = entry.path
    try:
        with locks.locked(path.with_suffix(".lock")), contextlib.ExitStack() as stack:
            if path.stat().st_mtime != entry.last_use:
                return False
            if (path / folders.META).exists():
                meta = stack.enter_context((path / folders.META).open("r+b"))  # NFS locks a file only for its writers
                sure = locks.flock(meta.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not sure and time.time() - entry.last_use < 5 * TOUCH_EVERY:
                    return False
            if not entry.unfinished:
                path = path.rename(path.with_suffix(f".partial-removed-{os.getpid()}"))
            stack.close()  # NFS cannot remove a file that is open
            shutil.rmtree(path)
    except locks.Taken:
        return False
    except FileNotFoundError:
        pass
    except OSError as error:
        raise UserError(f"Cannot remove {entry.path}: {error.strerror}.", "Check whose it is.") from None
    return True


def _is_store(path: Path) -> bool:
    return any((path / name).exists() for name in ("examples.bin", "tokens.bin", "drops.jsonl"))


def _sources(path: Path) -> list[str]:
    try:
        return checksummed_json.read(path / folders.META, folders.FORMAT).get("files", [])
    except (OSError, checksummed_json.Damaged, UserError):
        return []
