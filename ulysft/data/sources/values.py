"""A field's value as the text, list or token ids that a shape needs."""

import datetime
import re
from decimal import Decimal
from typing import Any

import numpy as np

from ulysft.data.sources.records import SPLITS, UNMARKED, BadRecord, WrittenFloat, parse_json, quote


def wrong_type(name: str, value: Any, wanted: str) -> BadRecord:
    found = "missing" if value is None else quote(value)
    return BadRecord("wrong type", f"The field {name} is {found}.", f"Make it {wanted}.")


def as_text(value: Any, name: str) -> str:
    """Numbers and dates become the text that the file spells."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    raise wrong_type(name, value, "text")


def as_answer(value: Any, name: str) -> str:
    text = as_text(value, name)
    if not text or text.isspace():
        raise BadRecord("empty answer", f"The {name} is empty, so there is nothing to learn.", "Fill it in.")
    return text


def as_list(value: Any, name: str, wanted: str) -> list[Any]:
    """A list, which a table's cell holds as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value)
    if not isinstance(value, list) or not value:
        raise wrong_type(name, value, wanted)
    return value


def is_ids(value: Any) -> bool:
    return isinstance(value, np.ndarray) or (isinstance(value, list) and bool(value) and type(value[0]) is int)


def as_ids(value: Any, name: str) -> np.ndarray:
    wanted = "a list of whole numbers"
    if not isinstance(value, np.ndarray):
        value = as_list(value, name, wanted)
        # One long string among the numbers would make numpy allocate its length for every element.
        if not set(map(type, value)) <= {int, bool}:
            raise wrong_type(name, value, wanted)
        value = np.array(value)
    if value.dtype.kind not in "iub" or value.ndim != 1 or not len(value):
        raise wrong_type(name, value[:20].tolist(), wanted)
    return value


def as_split(value: Any) -> int:
    if value is None or value == "":
        return UNMARKED
    if (split := SPLITS.get(as_text(value, "split").strip().lower())) is None:
        raise BadRecord("unknown split", f"The field split is {quote(value)}.", f"Make it one of {', '.join(SPLITS)}.")
    return split


def without_ending(text: str, ending: str) -> str:
    """The text less any stop tokens that close it, so that the one we add is the only one."""
    while (bare := text.rstrip()).endswith(ending):
        text = bare.removesuffix(ending)
    return text


def require_unicode(text: str) -> None:
    if not text.isascii() and (half := re.search("[\ud800-\udfff]", text)):
        hint = "Remove it, or add its other half."
        raise BadRecord("broken text", f"The text holds {quote(half[0])}, half of a surrogate pair.", hint)
