"""Tracks which token caches are in use and when each was last used, so that `ulysft cache` can remove the others."""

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

# A cache's last use is its folder's mtime, which a running job renews this often.
TOUCH_EVERY_SECONDS = 60.0
# Where the file system has no flock, only that time shows a running job. A cache counts as in use for this long.
_IN_USE_SECONDS = 5 * TOUCH_EVERY_SECONDS
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}(?P<unfinished>\.partial.*)?")
_TELLTALE_FILES = ("examples.bin", "tokens.bin", "drops.jsonl")


class CacheEntry(NamedTuple):
    """A token cache on disk, or what an unfinished build has left of one."""

    path: Path
    bytes: int
    last_use: float
    sources: list[str]
    unfinished: bool


def hold(folder: Path, holder: object) -> None:
    """Keep a token cache from being pruned for as long as the object `holder` lives."""
    with contextlib.suppress(OSError):  # The cache may be another user's, or on a read-only disk.
        os.utime(folder)
    stop_touching = locks.repeat_in_background(lambda: os.utime(folder), TOUCH_EVERY_SECONDS)
    weakref.finalize(holder, stop_touching.set)
    with contextlib.suppress(OSError):
        descriptor = os.open(folder / folders.META, os.O_RDONLY)
        weakref.finalize(holder, os.close, descriptor)
        locks.flock(descriptor, fcntl.LOCK_SH)


def list_caches(root: Path) -> list[CacheEntry]:
    """List the token caches in `root`, the most recently used first. Whatever else it holds is left out."""
    if not root.is_dir():
        return []
    caches = []
    for path in root.iterdir():
        name = _FOLDER_NAME.fullmatch(path.name)
        with contextlib.suppress(FileNotFoundError):  # Another job has just finished or removed it.
            if name and path.is_dir() and (name["unfinished"] or _is_token_cache(path)):
                size = sum(file.stat().st_size for file in path.rglob("*") if file.is_file())
                caches.append(CacheEntry(path, size, path.stat().st_mtime, _sources(path), bool(name["unfinished"])))
    return sorted(caches, key=lambda entry: -entry.last_use)


def prune(entry: CacheEntry) -> bool:
    """Remove a token cache. If a job is using it or building it, leave it and return False."""
    try:
        with locks.locked(entry.path.with_suffix(".lock")):
            return _remove_if_unused(entry)
    except locks.LockTaken:
        return False
    except FileNotFoundError:  # Another job has removed it.
        return True
    except OSError as error:
        raise UserError(
            f"Cannot remove {entry.path}: {error.strerror}.", "Check who owns that folder, and its permissions."
        ) from None


def _remove_if_unused(entry: CacheEntry) -> bool:
    """Remove a token cache whose build lock is held. `locks.LockTaken` means that a running job holds the cache."""
    path = entry.path
    if path.stat().st_mtime != entry.last_use:
        return False
    with contextlib.ExitStack() as open_files:  # They are closed before the removal, as NFS cannot remove an open file.
        if (path / folders.META).exists():
            # NFS grants an exclusive lock only on a file that is open for writing.
            meta_file = open_files.enter_context((path / folders.META).open("r+b"))
            has_flock = locks.flock(meta_file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
            if not has_flock and time.time() - entry.last_use < _IN_USE_SECONDS:
                return False
        if not entry.unfinished:
            path = path.rename(path.with_suffix(f".partial-removed-{os.getpid()}"))
    shutil.rmtree(path)
    return True


def _is_token_cache(path: Path) -> bool:
    return any((path / name).exists() for name in _TELLTALE_FILES)


def _sources(path: Path) -> list[str]:
    """Return the files that a token cache was built from, or none if its metadata cannot be read."""
    try:
        return checksummed_json.read(path / folders.META, folders.FORMAT).get("files", [])
    except (OSError, checksummed_json.Damaged, UserError):
        return []
