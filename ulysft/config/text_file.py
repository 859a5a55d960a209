"""Reads the text of a YAML or JSON settings file, in whichever Unicode encoding an editor saved it."""

import json
from pathlib import Path

from ulysft.errors import UserError, suggest_path

MAX_BYTES = 2**20


def read_settings_file(path: Path) -> str:
    """Return the file's text. The size limit catches a data file that was given in place of the settings."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = suggest_path(path).lstrip() or "Check the path."
        raise UserError(f"Cannot read {path}: {error.strerror}.", hint) from None
    if len(content) > MAX_BYTES:
        hint = f"If the file holds training data, pass it as data.train={path}."
        raise UserError(f"{path} is over 1 MiB, which is too large for a settings file.", hint)
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}:{line} is not UTF-8 text.", "Save the file as UTF-8.") from None
