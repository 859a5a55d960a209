"""Finds characters that look like a space but are text to YAML. They come with text pasted from a web page."""

import contextlib
import re
import unicodedata
from pathlib import Path

import yaml

from ulysft.errors import UserError

_UNUSUAL = "[\u00a0\u1680\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]"
# Inside a value such a character may be meant, as in a file's name. At its ends, and as indentation, it is not.
_AT_AN_EDGE = re.compile(rf"(?:^|(?<=[\s:,\[{{-]))({_UNUSUAL})|({_UNUSUAL})(?=[\s:,\]}}]|$)")


def refuse_unusual_spaces(text: str, path: Path) -> None:
    """Quoted text, blocks of text and comments may hold any character."""
    quoted: list[range] = []
    with contextlib.suppress(yaml.YAMLError):  # The character itself may be what stops the scanner.
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and not token.plain:
                quoted.append(range(token.start_mark.index, token.end_mark.index))
    for found in _AT_AN_EDGE.finditer(text):
        before = text[text.rfind("\n", 0, found.start()) + 1 : found.start()]
        if re.search(r"(^|[ \t])#", before) or any(found.start() in span for span in quoted):
            continue
        line = text.count("\n", 0, found.start()) + 1
        character = f"{unicodedata.name(found[0]).lower()} (U+{ord(found[0]):04X})"
        problem = f"{path}:{line}: Column {len(before) + 1} holds a {character}, which YAML does not read as a space."
        raise UserError(problem, "Replace it with an ordinary space. If it belongs to a value, put that in quotes.")
