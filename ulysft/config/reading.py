"""Reads a settings file however an editor saved it."""

import json
from pathlib import Path

from ulysft.errors import UserError

MAX_BYTES = 2**20


def read_settings_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
        if len(raw) > MAX_BYTES:
            raise UserError(f"{path} is over 1 MiB, too large for a settings file.", "Data goes in data.train.")
        return raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line} is not UTF-8 text.", "Save the file as UTF-8.") from None
