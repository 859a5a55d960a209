"""Tracks which fields of a record are used, so that none is dropped silently.

Code that reads a record, or an object inside one, pops each field that it uses from a dict. It hands the remaining
fields to `FieldUsage.mark_unused`, which keeps their names for a warning, or refuses the record if the example would
be wrong without one of them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ulysft.data.sources.records import BadRecord, plain_name, quote

Fields = dict[str, Any]

_MEDIA_FIELDS = frozenset(
    medium + suffix
    for medium in ("image", "img", "video", "audio")
    for suffix in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
) | {"pixel_values"}
_WEIGHT_FIELDS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "y", "on"), 1.0) | dict.fromkeys(("false", "no", "n", "off"), 0.0)


class FieldUsage:
    """What the user should hear about how one record was read: its unused fields, and notes on what was done to it.

    A field inside another is named by its path, such as `messages.name`.
    """

    def __init__(
        self,
        ignored: frozenset[str] = frozenset(),
        *,
        began_in_format_1: bool = False,
        allows_bad_answers: bool = False,
    ) -> None:
        self.ignored = ignored  # The names in data.ignore_fields, normalized by `plain_name`.
        # Such a run must resume with the records that it began with, some of which a new run refuses or reads anew.
        self.began_in_format_1 = began_in_format_1
        self.allows_bad_answers = allows_bad_answers  # A rollout's answer may be empty, or be labeled as bad.
        self.unused: set[str] = set()
        self.notes: dict[str, int] = defaultdict(int)  # formats/reading_notes.py turns these counts into warnings.

    def ignores(self, name: str, path: str = "") -> bool:
        """Return whether `data.ignore_fields` lists the field, by its name alone or with its path."""
        if not self.ignored:
            return False
        return plain_name(name) in self.ignored or plain_name(f"{path}.{name}") in self.ignored

    def mark_unused(self, fields: Fields, path: str = "") -> None:
        """Record that nothing has used these fields. Raise BadRecord if one of them holds media or a loss weight."""
        for name, value in fields.items():
            if is_blank(value) or self.ignores(name, path):
                continue
            full_name = f"{path}.{name}" if path else name
            if plain_name(name) in _MEDIA_FIELDS and value is not False:
                problem = (
                    f"The field {quote(full_name)} holds media (an image, audio or video), but ulysft trains only on "
                    "text."
                )
                raise self.field_error("media", problem, full_name)
            if plain_name(name) in _WEIGHT_FIELDS and not self.began_in_format_1:
                self._require_weight_of_one(full_name, value)
            self.unused.add(full_name)

    def _require_weight_of_one(self, name: str, value: Any) -> None:
        if parse_flag(value) not in (None, 1):
            problem = f"The field {quote(name)} is {quote(value)}, but ulysft trains on everything with weight 1."
            fix = "Remove the records or turns that should not be trained on (only entire sources can have weights)"
            raise self.field_error("weight", problem, name, fix)

    def field_error(
        self, reason: str, problem: str, name: str, fix: str = "Remove the records that have this value"
    ) -> BadRecord:
        """Return the error for a field that cannot be used, and without which the example would be wrong."""
        return BadRecord(reason, problem, f"{fix}. To ignore the field instead, set {self.setting_to_ignore([name])}.")

    def setting_to_ignore(self, names: Iterable[str]) -> str:
        """Return the override that ignores these fields, besides those that are ignored already."""
        return format_ignore_setting([*sorted(self.ignored), *names])


def format_ignore_setting(names: Iterable[str]) -> str:
    """Return the override of `data.ignore_fields` that lists these fields, quoted for a shell."""
    return f"'data.ignore_fields=[{','.join(map(as_yaml_string, names))}]'"


def as_yaml_string(name: str) -> str:
    """Write a name for YAML, escaping each character that a shell, a terminal or OmegaConf would interpret."""
    if name.isascii() and name.replace(".", "_").isidentifier():
        return name
    escaped = (char if char.isprintable() and char not in "\"'\\$" else f"\\U{ord(char):08x}" for char in name)
    return '"' + "".join(escaped) + '"'


def is_empty(value: Any) -> bool:
    """Return whether a value is None, "" or []. This is narrower and quicker than `is_blank`."""
    return value is None or (isinstance(value, str | list) and not value)


def is_blank(value: Any) -> bool:
    """Return whether nothing is lost by dropping a value.

    Besides empty values, that covers the text with which a table's cell spells an empty list or object, and the NaN
    that pandas writes for a missing value.
    """
    if value is None or isinstance(value, str):
        return value in (None, "", "[]", "{}")
    if isinstance(value, list | dict | np.ndarray):
        return not len(value)
    return value != value  # Only NaN differs from itself.


def parse_flag(value: Any) -> float | None:
    """Return a boolean or a weight as a number, however it is spelled, or None if the value is neither."""
    if isinstance(value, str) and value.strip().isalpha():
        return _BOOLEAN_WORDS.get(value.strip().lower())
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def normalize_keys(fields: Fields, path: str) -> Fields:
    """Return a copy of an object with its keys normalized by `plain_name`, and without its nulls.

    The nulls are dropped because Arrow gives each object of a list the keys of all the others.
    """
    normalized = {plain_name(key): value for key, value in fields.items() if value is not None}
    if len(normalized) < len(fields) and len(normalized) < sum(value is not None for value in fields.values()):
        problem = f"Two of the keys {quote(list(fields), 200)} in {path} differ only in case or spacing."
        raise BadRecord("no known shape", problem, "Remove one of the two keys.")
    return normalized


def pop_first(fields: Fields, *names: str) -> Any:
    """Pop and return the first of these fields that is not empty. Empty ones before it are popped too.

    If all that are present are empty, the result is the last of those. If none is present, it is None.
    """
    value = None
    for name in names:
        if name in fields:
            value = fields.pop(name)
            if not is_empty(value):
                break
    return value


def first_field_name(fields: Fields, names: Iterable[str]) -> str:
    """Return the first of these names whose field is not empty, or else the first that is present, or else ""."""
    present = [name for name in names if name in fields]
    if not present:
        return ""
    return next((name for name in present if not is_empty(fields[name])), present[0])
