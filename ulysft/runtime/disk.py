"""Writing so that a kill or a full disk leaves either the old thing or the new one."""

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

_SLOWEST_DISK = 5e6  # bytes a second


def temporary_path(path: Path) -> Path:
    """Where `path` is made, before `commit` gives it its name."""
    return path.with_name(f".{path.name}.partial")


def unused_path(path: Path) -> Path:
    """`path` with the first number that is free."""
    return next(one for n in count(1) if not os.path.lexists(one := path.with_name(f"{path.name}-{n}")))


def set_aside(path: Path, why: str) -> str:
    """Gives its new name."""
    with writing(path):
        return path.rename(unused_path(path.with_name(f"{path.name}.{why}"))).name


def commit(path: Path) -> None:
    made = temporary_path(path)
    for one in (*(made.rglob("*") if made.is_dir() else ()), made):
        sync(one)
    made.replace(path)
    sync(path.parent)


def write_text(path: Path, text: str) -> None:
    temporary_path(path).write_text(text, encoding="utf-8")
    commit(path)


def write_private_text(path: Path, text: str) -> bool:
    """Write a file that only its owner can read. Returns False, and writes nothing, where file modes have no effect."""
    descriptor, temporary = tempfile.mkstemp(prefix=f".{path.name}.", dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            if os.fstat(descriptor).st_mode & 0o077:
                return False
            file.write(os.fsencode(text))
        os.replace(temporary, temporary_path(path))
    finally:
        Path(temporary).unlink(missing_ok=True)
    commit(path)
    return True


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        with expecting_to_block(os.fstat(descriptor).st_size / _SLOWEST_DISK):
            os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def checksum(path: Path) -> int:
    value = 0
    with path.open("rb") as file:
        while chunk := file.read(2**24):
            value = zlib.crc32(chunk, value)
    return value


@contextlib.contextmanager
def writing(what: object, then: str = "") -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        reason = getattr(error, "strerror", None) or error
        raise Failure(f"Cannot write {what}: {reason}.", f"Make room or fix the folder, and run again.{then}") from None


def write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")
