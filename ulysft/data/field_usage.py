"""Keeps account of a record's fields, at every level. A shape takes those that it uses, and the rest are reported."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np

from ulysft.data.sources.records import BadRecord, plain_name, quote

Fields = dict[str, Any]

MEDIA = frozenset(
    kind + ending
    for kind in ("image", "img", "video", "audio")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
) | {"pixel_values"}
_WEIGHTS = ("weight", "loss_weight", "loss_scale", "sample_weight")
_FLAGS = dict.fromkeys(("true", "yes", "y", "on"), 1.0) | dict.fromkeys(("false", "no", "n", "off"), 0.0)


class FieldUsage:
    """Of one record. A field inside another is named by its path, such as `messages.name`."""

    def __init__(self, ignored: frozenset[str], *, began_in_format_1: bool = False) -> None:
        """A run that `began_in_format_1` resumes with records that a new run refuses or reads differently."""
        self.ignored, self.began_in_format_1 = ignored, began_in_format_1
        self.unused: set[str] = set()
        self.notes: dict[str, int] = defaultdict(int)  # what was done to the record that its user should know

    def ignores(self, name: str, path: str = "") -> bool:
        """`data.ignore_fields` may give the name alone, or with its path."""
        return bool(self.ignored) and not self.ignored.isdisjoint((plain_name(name), plain_name(f"{path}.{name}")))

    def leave(self, fields: Fields, path: str = "") -> None:
        """No shape has taken these."""
        for name, value in fields.items():
            if not is_blank(value) and not self.ignores(name, path):
                named = f"{path}.{name}" if path else name
                if plain_name(name) in MEDIA and value is not False:
                    raise self.refusal("media", f"The field {quote(named)} holds media, and only text is read.", named)
                if plain_name(name) in _WEIGHTS and as_flag(value) not in (None, 1) and not self.began_in_format_1:
                    problem = f"The field {quote(named)} is {quote(value)}, but everything is learned with weight 1."
                    fix = "Remove what should not be learned; data.weights can weight whole sources"
                    raise self.refusal("weight", problem, named, fix)
                self.unused.add(named)

    def refusal(self, reason: str, problem: str, name: str, fix: str = "Remove such records") -> BadRecord:
        """For a field without which the example would be wrong."""
        return BadRecord(reason, problem, f"{fix}, or train without the field: {self.setting([name])}.")

    def setting(self, names: Iterable[str]) -> str:
        return ignore_setting([*sorted(self.ignored), *names])


def ignore_setting(names: Iterable[str]) -> str:
    """The override that ignores these fields, as a shell takes it."""
    listed = (name if name.replace(".", "_").isidentifier() and name.isascii() else _in_quotes(name) for name in names)
    return f"'data.ignore_fields=[{','.join(listed)}]'"


def _in_quotes(name: str) -> str:
    """As YAML reads it, with nothing in it that a shell, a terminal or OmegaConf would obey."""
    return '"' + "".join(c if c.isprintable() and c not in "\"'\\$" else f"\\U{ord(c):08x}" for c in name) + '"'


def is_blank(value: Any) -> bool:
    """Nothing is lost with it. A table's cell spells an empty list, and pandas writes NaN for a missing value."""
    if value is None or isinstance(value, str):
        return value in (None, "", "[]", "{}")
    if isinstance(value, list | dict | np.ndarray):
        return not len(value)
    return value != value


def as_flag(value: Any) -> float | None:
    """A flag or a weight, however it is spelt. None if it is neither."""
    try:
        return _FLAGS.get(value.strip().lower()) if isinstance(value, str) and value.strip().isalpha() else float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def plain_keys(value: Fields, path: str) -> Fields:
    """A copy whose keys are in lower case, less its nulls: Arrow gives each item of a list the keys of all."""
    found = {plain_name(key): item for key, item in value.items() if item is not None}
    if len(found) < len(value) and len(found) < sum(item is not None for item in value.values()):
        problem = f"Two of the keys {quote(list(value), 200)} in {path} differ only in case."
        raise BadRecord("no known shape", problem, "Keep one.")
    return found


def take(fields: Fields, *names: str) -> Any:
    """Remove and give the first of these that is not empty. If all that are there are empty, give one of those."""
    found = None
    for name in names:
        if name in fields:
            found = fields.pop(name)
            if not is_empty(found):
                break
    return found


def first_named(fields: Fields, names: Iterable[str]) -> str:
    """The name of the field that `take` would give, or an empty one."""
    there = [name for name in names if name in fields]
    return next((name for name in there if not is_empty(fields[name])), there[0]) if there else ""


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, str | list) and not value)
