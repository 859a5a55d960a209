"""`metrics.jsonl`, as a resumed run finds it."""

import contextlib
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

from ulysft.log import logger
from ulysft.runtime import disk

NAME = "metrics.jsonl"


def records(folder: Path) -> list[dict[str, Any]]:
    """A kill can leave half a line, always past the last checkpoint. `check` tells of any other that is passed over."""
    path, found = folder / NAME, []
    for line in path.read_bytes().split(b"\n")[:-1] if path.exists() else []:
        with contextlib.suppress(ValueError):
            found.append(json.loads(line))
    return [record for record in found if isinstance(record, dict) and isinstance(record.get("step"), int)]


def describe(folder: Path) -> list[int]:
    """For a checkpoint: the file's length so far, and its CRC-32."""
    content = (folder / NAME).read_bytes()
    return [len(content), zlib.crc32(content)]


def check(folder: Path, described: list[int]) -> None:
    path, (length, checksum) = folder / NAME, described
    if path.exists() and zlib.crc32(path.read_bytes()[:length]) != checksum:
        kept = shutil.copy(path, disk.unused_path(path.with_name(f"{NAME}.damaged")))
        logger.warning(f"{path} is not as the run wrote it, so earlier figures may be wrong. It is kept as {kept}.")
