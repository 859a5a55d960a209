"""Converts a field's value to the text, list or token ids that a record format needs, or raises `BadRecord`.

Each `name` is the field's, and is used only in messages.
"""

import datetime
import re
from decimal import Decimal
from typing import Any

import numpy as np

from ulysft.data.sources.records import SPLITS, UNMARKED, BadRecord, WrittenFloat, parse_json, quote

_SURROGATE = re.compile("[\ud800-\udfff]")


def wrong_type(name: str, value: Any, wanted: str) -> BadRecord:
    """Return the error for a field that is missing, or is not what `wanted` describes."""
    description = "missing" if value is None else quote(value)
    return BadRecord("wrong type", f"The field {name} is {description}.", f"It must be {wanted}.")


def as_text(value: Any, name: str) -> str:
    """Return a value as text. Numbers, booleans and dates become the text that the file spells."""
    if isinstance(value, str):
        return value
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    raise wrong_type(name, value, "text")


def as_answer(value: Any, name: str, *, may_be_blank: bool = False) -> str:
    """Return a value as text to learn."""
    text = as_text(value, name)
    if not may_be_blank and (not text or text.isspace()):
        raise BadRecord(
            "empty answer",
            f"The {name} is empty, so there is nothing to train on.",
            "Fill it in, or remove the record.",
        )
    return text


def as_list(value: Any, name: str, wanted: str) -> list[Any]:
    """Return a value as a list that is not empty. A table's cell holds a list as JSON text."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = parse_json(value)
    if not isinstance(value, list) or not value:
        raise wrong_type(name, value, wanted)
    return value


def is_ids(value: Any) -> bool:
    """Whether a value is meant as token ids. Only its first item is looked at; `as_ids` checks them all."""
    if isinstance(value, list):
        return bool(value) and type(value[0]) is int
    return isinstance(value, np.ndarray)


def as_ids(value: Any, name: str) -> np.ndarray:
    """Return a value as a flat array of integers or booleans that is not empty."""
    wanted = "a list of integers"
    if not isinstance(value, np.ndarray):
        value = as_list(value, name, wanted)
        # One long string among the numbers would make NumPy allocate its length for every element.
        if not set(map(type, value)) <= {int, bool}:
            raise wrong_type(name, value, wanted)
        value = np.array(value)
    if value.dtype.kind not in "iub" or value.ndim != 1 or len(value) == 0:
        raise wrong_type(name, value[:20].tolist(), wanted)
    return value


def as_split(value: Any) -> int:
    """Return the split that a record's `split` field names: TRAIN, EVAL, or UNMARKED if it is empty."""
    if value is None or value == "":
        return UNMARKED
    split_name = as_text(value, "split").strip().lower()
    if split_name not in SPLITS:
        raise BadRecord(
            "unknown split", f"The field split is {quote(value)}.", f"It must be one of {', '.join(SPLITS)}."
        )
    return SPLITS[split_name]


def without_ending(text: str, ending: str) -> str:
    """Remove every stop token (`ending`) from the end of a text, so that the one which is added is the only one."""
    while text.rstrip().endswith(ending):
        text = text.rstrip().removesuffix(ending)
    return text


def require_unicode(text: str) -> None:
    """Refuse a lone surrogate, which a JSON escape can spell but no tokenizer accepts."""
    if text.isascii():
        return
    surrogate = _SURROGATE.search(text)
    if surrogate:
        hint = "Remove that character, or add the other half of the pair."
        raise BadRecord(
            "broken text",
            f"The text holds {quote(surrogate[0])}, which is only half of a Unicode surrogate pair.",
            hint,
        )
