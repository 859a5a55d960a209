"""Folders that are built once, by whoever asks first, are whole or absent, and are built again if they are damaged."""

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

from ulysft.data.cache.checked_array import SUMS
from ulysft.errors import UserError
from ulysft.log import ANY_RANK, logger
from ulysft.runtime import checksummed_json, disk, locks

# Raise it with any change to the files' layout, or to the rows that the same examples give.
FORMAT = 1
META = "meta.json"
# NFS may go on denying a file for a minute, though listing its folder usually ends that at once.
NFS_PATIENCE = 65.0

Build = Callable[[Path], dict[str, Any]]


class _Damaged(Exception):
    """What was seen to be wrong."""


def key_of(*identity: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, identity], sort_keys=True, default=str).encode())


def built(folder: Path, build: Build, damaged: dict[str, Any] | None = None) -> dict[str, Any]:
    """What `build` returned when it filled `folder`, now or earlier. A folder that gives `damaged` is built again."""
    with contextlib.suppress(OSError, _Damaged):
        if (whole := _read(folder)) != damaged:
            return whole
    with _building(folder) as partial:
        try:
            if (meta := _look(folder)) and meta == damaged:
                raise _Damaged("its examples are changed")
            if meta:
                return meta
        except _Damaged as damage:
            logger.warning(f"The store {folder} is damaged: {damage}. Making it again.", extra=ANY_RANK)
            remove(folder)
        try:
            meta = _fill(partial, build)
            partial.rename(folder)
        except OSError as error:
            # Where a lock does not reach the other nodes, one of them may have been quicker.
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST, errno.ENOENT, errno.ESTALE):
                raise
            if not (meta := _look(folder, exists=error.errno in (errno.ENOTEMPTY, errno.EEXIST))):
                raise
        for leftover in folder.parent.glob(f"{folder.name}.partial*"):
            shutil.rmtree(leftover, ignore_errors=True)
        return meta


def repair(meta: dict[str, Any], build: Build, path: Path, still_damaged: Callable[[], bool]) -> None:
    """Make the store again, and put right what differs in place: other ranks and jobs have these files mapped."""
    folder = path.parent
    with _building(folder) as partial:
        if not still_damaged():
            return
        logger.warning(f"The store {folder} is damaged: {path.name} is changed. Making it again.", extra=ANY_RANK)
        if _fill(partial, build)["checksums"] != meta["checksums"]:
            problem = f"The store {folder} is damaged, and its source has changed since it was made."
            raise UserError(problem, "Undo that change, and run again.")
        for name in meta["checksums"]:
            with (partial / name).open("rb") as new, (folder / name).open("r+b") as old:
                while chunk := new.read(2**20):
                    if old.read(len(chunk)) != chunk:
                        old.seek(new.tell() - len(chunk))
                        old.write(chunk)
            disk.sync(folder / name)


def remove(folder: Path) -> None:
    """With its lock held. It loses its name first, so that a kill leaves no half of it."""
    shutil.rmtree(folder.rename(disk.unused_path(folder.with_suffix(".partial-removed"))), ignore_errors=True)


@contextlib.contextmanager
def _building(folder: Path) -> Iterator[Path]:
    """Holds the folder's lock, and gives the place to build in."""
    partial = folder.with_suffix(f".partial-{xxhash.xxh32_hexdigest(socket.gethostname().encode())}")
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with locks.locked(folder.with_suffix(".lock"), f"Waiting for another job that is preparing {folder}"):
            try:
                shutil.rmtree(partial, ignore_errors=True)
                yield partial
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        hint = "Set data.cache_dir to a folder with room that you can write to."
        raise UserError(f"Cannot write the store {folder}: {error.strerror or error}.", hint) from None
    except _Damaged as damage:
        raise UserError(f"The store {folder} is damaged: {damage}.", "Run again, which makes it anew.") from None


def _fill(folder: Path, build: Build) -> dict[str, Any]:
    folder.mkdir()
    meta = {"format": FORMAT, **build(folder), "sizes": {path.name: path.stat().st_size for path in folder.iterdir()}}
    meta["checksums"] = {name: disk.checksum(folder / name) for name in meta["sizes"]}
    (folder / META).write_text(checksummed_json.dumps(meta, indent=1))
    for path in folder.iterdir():  # after a power cut, a rename can be on the disk when the data is not
        disk.sync(path)
    return meta


def _look(folder: Path, *, exists: bool = False) -> dict[str, Any] | None:
    """None if it is absent. A file counts as lost only if a listing lacks it: a look-up may answer from NFS's cache."""
    if folder.name not in os.listdir(folder.parent) and not exists:
        return None
    deadline = time.monotonic() + NFS_PATIENCE
    while True:
        listed = None
        try:
            listed = os.listdir(folder)
            return _read(folder)
        except FileNotFoundError as error:
            if listed is not None and (name := Path(error.filename).name) not in listed:
                raise _Damaged(f"{name} is missing") from None  # scratch file systems purge old files
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)


def _read(folder: Path) -> dict[str, Any]:
    """Files with checksums by the block are checked as they are read. Release 0.1.0's have their sizes alone."""
    try:
        meta = checksummed_json.read(folder / META, FORMAT)
        sizes, checksums = meta["sizes"], meta.get("checksums", {})
    except (checksummed_json.Damaged, KeyError):
        raise _Damaged(f"{META} is changed") from None
    for name, size in sizes.items():
        now = name in checksums and Path(name).with_suffix(SUMS).name not in sizes
        if (folder / name).stat().st_size != size or (now and disk.checksum(folder / name) != checksums[name]):
            raise _Damaged(f"{name} is changed")
    return meta
