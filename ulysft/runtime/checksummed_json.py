"""JSON files that carry their own checksum. Those of release 0.1.0 have none, and are taken as they are."""

import json
import zlib
from pathlib import Path
from typing import Any

from ulysft.errors import UserError

KEY = "crc32"


class Damaged(Exception):
    """The file is cut, or not as it was written."""


def dumps(values: dict[str, Any], indent: int | None = 2) -> str:
    values = json.loads(json.dumps(values))
    return json.dumps(values | {KEY: _checksum(values)}, indent=indent) + "\n"


def read(path: Path, version: int) -> dict[str, Any]:
    """Read a record whose format is `version` or older.

    The checksum is compared first, so that a changed bit in `format` counts as damage and not as a later release.
    """
    try:
        values = json.loads(path.read_bytes())
    except ValueError:
        raise Damaged from None
    if not isinstance(values, dict) or not isinstance(values.get("format"), int):
        raise Damaged
    if (KEY in values and values.pop(KEY) != _checksum(values)) or values["format"] < 1:
        raise Damaged
    if values["format"] > version:
        problem = f"{path} has format {values['format']}, and this ulysft reads format {version}."
        raise UserError(problem, "Upgrade ulysft.")
    return values


def _checksum(values: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(values, sort_keys=True).encode())
