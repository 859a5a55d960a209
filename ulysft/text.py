"""Which encoding a text file is in, where the user has not said."""

import codecs
import math
import re

from charset_normalizer import from_bytes

LEGACY = "cp1252"  # the one encoding outside Unicode that is read unasked


def is_utf8(data: bytes) -> bool:
    return len(data.decode(errors="ignore").encode()) == len(data)


def detect_encoding(data: bytes, before: bytes = b"") -> str | None:
    """UTF-8, UTF-16, UTF-32 or `LEGACY`; None for anything else. `before` is the file's beginning, if `data` is not."""
    big, little = data[::2].count(0), data[1::2].count(0)
    wide = not before and 8 * max(big, little) > len(data)
    # The library goes by what looks like language. It would take valid UTF-8 such as {"text": "€2"} for cp1252, and
    # UTF-16 for Chinese in the other byte order. At its usual threshold, it refuses some plain French.
    if not wide and is_utf8(data):
        return "utf-8"
    unmarked, threshold = ("utf_16_be" if big > little else "utf_16_le", math.inf) if wide else (LEGACY, 0.5)
    choices = ["utf_16", "utf_32", unmarked]
    match = from_bytes(before + data, threshold=threshold, cp_isolation=choices, preemptive_behaviour=False).best()
    return codecs.lookup(match.encoding).name if match else None


def legacy_warning(name: str, text: str, setting: str) -> str:
    """Other code pages pass for this one, and only a reader of the language can tell."""
    words = re.findall(r"[^\W\d_]{0,20}[^\0-\x7f][^\s,;\"]{0,20}", text)
    shown = ", ".join(map(repr, list(dict.fromkeys(words))[:5]))
    return f"{name} is not Unicode, and is read as {LEGACY}: {shown}. If that is wrong, set {setting} (to cp1250, say)."
