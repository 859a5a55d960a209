"""Writes files and folders so that a kill or a full disk leaves either the old content or the new.

To write `path` in that way, write to `temporary_path(path)`, and then call `commit(path)`.
"""

import contextlib
import json
import os
import tempfile
import zlib
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from ulysft.errors import Failure
from ulysft.runtime.stalls import expecting_to_block

# A flush counts as a stall only once it has taken longer than it would at this speed.
_SLOWEST_BYTES_PER_SECOND = 5e6
_CHUNK_BYTES = 2**24
_GROUP_AND_OTHER_PERMISSIONS = 0o077


def temporary_path(path: Path) -> Path:
    """Return the hidden path at which `path` is written, before `commit` renames it."""
    return path.with_name(f".{path.name}.partial")


def commit(path: Path) -> None:
    """Flush the file or folder at `temporary_path(path)` to disk, and rename it to `path`."""
    temporary = temporary_path(path)
    if temporary.is_dir():
        for child in list(temporary.rglob("*")):
            sync(child)
    sync(temporary)
    temporary.replace(path)
    sync(path.parent)


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with expecting_to_block(os.fstat(descriptor).st_size / _SLOWEST_BYTES_PER_SECOND):
            os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some network file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    """Write or replace a text file atomically."""
    temporary_path(path).write_text(text, encoding="utf-8")
    commit(path)


def write_private_text(path: Path, text: str) -> bool:
    """Write a file that only its owner can read. Where file modes have no effect, write nothing and return False."""
    descriptor, private_path = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            if os.fstat(descriptor).st_mode & _GROUP_AND_OTHER_PERMISSIONS:
                return False
            file.write(os.fsencode(text))
        os.replace(private_path, temporary_path(path))
    finally:
        Path(private_path).unlink(missing_ok=True)
    commit(path)
    return True


def write_json(path: Path, values: dict[str, Any]) -> None:
    """Write a JSON file in place. This is not atomic, so use it inside a folder that is committed afterwards."""
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def unused_path(path: Path) -> Path:
    """Return the first of `path-1`, `path-2` and so on that does not exist."""
    candidates = (path.with_name(f"{path.name}-{number}") for number in count(1))
    return next(candidate for candidate in candidates if not os.path.lexists(candidate))


def set_aside(path: Path, label: str) -> str:
    """Rename `path` to `path.label-N` instead of deleting it, and return the new name."""
    with writing(path):
        new_path = unused_path(path.with_name(f"{path.name}.{label}"))
        path.rename(new_path)
    return new_path.name


def checksum(path: Path) -> int:
    """Return the CRC-32 of a file."""
    crc32 = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            crc32 = zlib.crc32(chunk, crc32)
    return crc32


@contextlib.contextmanager
def writing(target: object, then: str = "") -> Iterator[None]:
    """Turn a failed write inside the block into a `Failure` that names `target`. `then` is appended to its hint."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        hint = (
            f"Check that the disk has free space and that the folder is writable, and then run the command again.{then}"
        )
        raise Failure(f"Cannot write {target}: {reason}.", hint) from None
