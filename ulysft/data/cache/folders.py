"""Cache folders that are built once, by whichever job asks first.

A folder is built under a temporary name and then renamed, so it is either complete or absent. One that is found to be
damaged is built again.
"""

import contextlib
import errno
import json
import os
import shutil
import socket
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from ulysft.data.cache.checked_array import CHECKSUMS_SUFFIX, DAMAGE_MARKER_SUFFIX
from ulysft.errors import UserError
from ulysft.log import ANY_RANK, logger
from ulysft.runtime import checksummed_json, disk, locks

# Raise this with any change to the layout of the token cache's files.
FORMAT = 1
META = "meta.json"
# NFS may keep denying that a file exists for a minute, though listing its folder usually ends that immediately.
NFS_PATIENCE_SECONDS = 65.0
_POLL_SECONDS = 0.2
# The errors of a build that another node has finished first. It has taken the name, or removed the temporary folder.
_NAME_TAKEN = (errno.ENOTEMPTY, errno.EEXIST)
_TEMPORARY_FOLDER_REMOVED = (errno.ENOENT, errno.ESTALE)

# Writes files into the given folder, and returns the metadata to keep with them.
Build = Callable[[Path], dict[str, Any]]


class _DamagedFolder(Exception):
    """Its message says which file is missing or changed."""


def cache_key(*identity: Any) -> str:
    """Hash everything that a folder's content depends on into a name for the folder."""
    return xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, identity], sort_keys=True, default=str).encode())


def ensure_built(folder: Path, build: Build) -> dict[str, Any]:
    """Build `folder` unless it exists undamaged, and return the metadata that `build` gave, now or earlier."""
    with contextlib.suppress(OSError, _DamagedFolder):
        return _read_verified(folder)
    with _build_lock(folder) as temporary:
        try:
            if meta := _read_if_present(folder):  # Another job has built it while this one waited for the lock.
                return meta
        except _DamagedFolder as damage:
            logger.warning(f"The token cache {folder} is damaged: {damage}. Building it again.", extra=ANY_RANK)
            _remove(folder)
        meta = _build_and_rename(folder, temporary, build)
        for leftover in folder.parent.glob(f"{folder.name}.partial*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return meta


def _remove(folder: Path) -> None:
    """Remove a folder whose lock is held. It is renamed first, so that a killed job leaves no half of it in use."""
    renamed = folder.rename(disk.unused_path(folder.with_suffix(".partial-removed")))
    shutil.rmtree(renamed, ignore_errors=True)


@contextlib.contextmanager
def _build_lock(folder: Path) -> Iterator[Path]:
    """Hold the folder's lock, and yield the temporary path at which this node builds it."""
    node = xxhash.xxh32_hexdigest(socket.gethostname().encode())
    temporary = folder.with_suffix(f".partial-{node}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locks.locked(
            folder.with_suffix(".lock"), f"Waiting for another job that is building the token cache {folder}"
        ):
            try:
                shutil.rmtree(temporary, ignore_errors=True)
                yield temporary
            finally:
                shutil.rmtree(temporary, ignore_errors=True)
    except OSError as error:
        hint = "Set data.cache_dir to a writable folder that has enough free space."
        raise UserError(f"Cannot write the token cache {folder}: {error.strerror or error}.", hint) from None
    except _DamagedFolder as damage:
        raise UserError(
            f"The token cache {folder} is damaged: {damage}.", "Run the same command again to rebuild it."
        ) from None


def _build_and_rename(folder: Path, temporary: Path, build: Build) -> dict[str, Any]:
    try:
        meta = _write_folder(temporary, build)
        temporary.rename(folder)
    except OSError as error:
        # Where a lock does not reach the other nodes, one of them may have been quicker.
        if error.errno not in (*_NAME_TAKEN, *_TEMPORARY_FOLDER_REMOVED):
            raise
        other_nodes_meta = _read_if_present(folder, known_to_exist=error.errno in _NAME_TAKEN)
        if other_nodes_meta is None:
            raise
        return other_nodes_meta
    return meta


def _write_folder(folder: Path, build: Build) -> dict[str, Any]:
    """Let `build` fill a new folder, and record the size and the checksum of each file in its metadata."""
    folder.mkdir()
    meta = {"format": FORMAT, **build(folder)}
    meta["sizes"] = {path.name: path.stat().st_size for path in folder.iterdir()}
    meta["checksums"] = {name: disk.checksum(folder / name) for name in meta["sizes"]}
    (folder / META).write_text(checksummed_json.dumps(meta, indent=1))
    for path in folder.iterdir():  # After a power cut, a rename can be on the disk when the data is not.
        disk.sync(path)
    return meta


def _read_if_present(folder: Path, *, known_to_exist: bool = False) -> dict[str, Any] | None:
    """Return the metadata of a verified folder, or None if the folder is absent.

    A file counts as lost only if a listing of the folder lacks it, since a look-up may be answered from NFS's cache.
    """
    if folder.name not in os.listdir(folder.parent) and not known_to_exist:
        return None
    deadline = time.monotonic() + NFS_PATIENCE_SECONDS
    while True:
        listing = None
        try:
            listing = os.listdir(folder)
            return _read_verified(folder)
        except FileNotFoundError as error:
            name = Path(error.filename).name
            if listing is not None and name not in listing:
                raise _DamagedFolder(f"{name} is missing") from None  # Scratch file systems purge old files.
            if time.monotonic() > deadline:
                raise
            time.sleep(_POLL_SECONDS)


def _read_verified(folder: Path) -> dict[str, Any]:
    """Verify a folder's files, and return its metadata.

    A file that has a checksum for each block is only checked for its size here. `CheckedArray` verifies it as it is
    read, and leaves a marker if it is damaged.
    """
    try:
        meta = checksummed_json.read(folder / META, FORMAT)
        sizes, checksums = meta["sizes"], meta["checksums"]
    except (checksummed_json.Damaged, KeyError):
        raise _DamagedFolder(f"{META} has changed since it was written") from None
    listing = os.listdir(folder)
    for name, size in sizes.items():
        path = folder / name
        if name + DAMAGE_MARKER_SUFFIX in listing or path.stat().st_size != size:
            raise _DamagedFolder(f"{name} has changed since it was written")
        has_block_checksums = path.with_suffix(CHECKSUMS_SUFFIX).name in sizes
        if not has_block_checksums and disk.checksum(path) != checksums[name]:
            raise _DamagedFolder(f"{name} has changed since it was written")
    return meta
