"""Writes and reads JSON files that carry their own checksum and a format number.

The files of release 0.1.0 have no checksum, and are accepted as they are.
"""

import json
import zlib
from pathlib import Path
from typing import Any

from ulysft.errors import UserError

CHECKSUM_KEY = "crc32"


class Damaged(Exception):
    """The file is truncated, or has changed since it was written."""


def dumps(values: dict[str, Any], indent: int | None = 2) -> str:
    """Return `values` as JSON text, with their checksum added."""
    as_read_back = json.loads(json.dumps(values))  # The checksum must hold after JSON has made all keys strings.
    return json.dumps(as_read_back | {CHECKSUM_KEY: _checksum(as_read_back)}, indent=indent) + "\n"


def read(path: Path, version: int) -> dict[str, Any]:
    """Read a file whose format is `version` or older, and return its values without the checksum.

    The checksum is compared first, so that a changed bit in `format` counts as damage and not as a later release.
    """
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        raise Damaged from None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int) or values["format"] < 1:
        raise Damaged
    if CHECKSUM_KEY in values:
        stored_checksum = values.pop(CHECKSUM_KEY)
        if stored_checksum != _checksum(values):
            raise Damaged
    if values["format"] > version:
        problem = (
            f"{path} was written by a newer version of ulysft. "
            f"It has format {values['format']}, but this version reads only up to format {version}."
        )
        raise UserError(problem, "Upgrade ulysft.")
    return values


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
