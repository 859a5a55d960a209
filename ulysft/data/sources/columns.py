"""Matches the keys of a record to the fields that ulysft reads, as `data.columns` and `data.ignore_fields` say."""

import copy
import re
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from ulysft.config.data_settings import RECORD_FIELDS
from ulysft.data.sources.records import BadRecord, parse_json, plain_name, quote

# The fields that hold the choices of a question: a list of them, or one of them, as `choice_a` and `option1` do.
CHOICE_FIELD = re.compile(r"choices|options|(choice|option|op)_?[a-j0-9]|[a-e]")
# The adapters in `formats/` read these fields, besides RECORD_FIELDS and the choices.
_ADAPTED_FIELDS = ("instructions", "preferred_output", "non_preferred_output", "events")


class Columns:
    """Finds ulysft's fields among a record's keys, in any case and spacing.

    `renamed` is `data.columns`, which maps a field to the key or the dotted path that holds it. `ignored` is
    `data.ignore_fields`. With `needs_all`, a reader has to read every column in full, as it has for a transform.
    """

    def __init__(
        self,
        renamed: dict[str, str],
        ignored: Iterable[str] = (),
        *,
        needs_all: bool = False,
        began_in_format_1: bool = False,
    ) -> None:
        self.renamed = renamed
        self.ignored = frozenset(map(plain_name, ignored))
        self.needs_all = needs_all
        self.dotted_paths = [key for key in renamed.values() if "." in key]
        self._began_in_format_1 = began_in_format_1
        self._renamed_items = tuple(renamed.items())
        self._further_names: frozenset[str] = frozenset()

    def also_needing(self, paths: Iterable[str]) -> Self:
        """Return a copy for which a reader also reads the columns of these dotted paths in full."""
        columns = copy.copy(self)
        columns._further_names = frozenset(plain_name(name) for path in paths for name in (path, path.split(".")[0]))
        return columns

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Map each field that is among `names` to the name that it has there. Do not modify the cached result."""
        return _match_fields(tuple(names), self._renamed_items, self.ignored)

    def needed(self, names: list[str]) -> list[str]:
        """Return those of a table's column names whose cells have to be read in full."""
        if self.needs_all:
            return list(dict.fromkeys(names))
        needed_names = list(self.find(names).values())
        needed_names += [name for name in names if plain_name(name) in self._further_names and names.count(name) == 1]
        if not self._began_in_format_1:  # The sizes of a stream's records, and so its windows, follow from this.
            outer_names = {plain_name(path.partition(".")[0]) for path in self.dotted_paths}
            for name in names:
                is_adapted = plain_name(name) in _ADAPTED_FIELDS or CHOICE_FIELD.fullmatch(plain_name(name))
                if plain_name(name) in outer_names or (is_adapted and plain_name(name) not in self.ignored):
                    needed_names.append(name)
        return list(dict.fromkeys(needed_names))

    def flatten(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the record with the value of each dotted path at its top level, under that path.

        With the path `info.answer`, {"info": {"answer": "A", "url": ""}} becomes {"info.answer": "A", "info.url": ""}.
        The url is then reported as unused, like any other field.
        """
        if not self.dotted_paths:
            return record
        record = dict(record)
        wanted_names = set(map(plain_name, self.renamed.values()))
        for path in self.dotted_paths:
            steps = path.split(".")
            for depth in range(1, len(steps)):
                key_by_name = {plain_name(key): key for key in record}
                if plain_name(path) in key_by_name:  # A key may itself have dots, as in a flattened table.
                    break
                outer_key = key_by_name.get(plain_name(".".join(steps[:depth])))
                inner_fields = inner_fields_of(record[outer_key], steps[depth]) if outer_key else {}
                if outer_key is None or plain_name(steps[depth]) not in map(plain_name, inner_fields):
                    continue
                record |= {f"{outer_key}.{key}": value for key, value in inner_fields.items()}
                if plain_name(outer_key) not in wanted_names:
                    del record[outer_key]
        return {
            key: value
            for key, value in record.items()
            if plain_name(key) in wanted_names or not self._is_inside_ignored_field(key)
        }

    def _is_inside_ignored_field(self, key: str) -> bool:
        return any(plain_name(key).startswith(f"{name}.") for name in self.ignored)

    def pick(self, record: dict[str, Any], names: dict[str, str] | None = None) -> dict[str, Any]:
        """Return the record's fields that hold a value. `names` is the result of `find`, if the caller has it."""
        fields = {}
        for field, key in (names or self.find(record)).items():
            value = record[key]
            is_nan = isinstance(value, float) and value != value  # This is how pandas writes a missing value.
            if value is not None and not is_nan:
                fields[field] = value
        return fields


def inner_fields_of(value: Any, wanted_key: str = "") -> dict[str, Any]:
    """Return the keys of an object or the indexes of a list, with their values. Either may be written as JSON text.

    If `wanted_key` is a negative index, the item that it stands for is given under that index.
    """
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(BadRecord):
            value = parse_json(value)
    if isinstance(value, dict):
        return value
    if not isinstance(value, list):
        return {}
    return {
        wanted_key if wanted_key == str(index - len(value)) else str(index): item for index, item in enumerate(value)
    }


@lru_cache(maxsize=256)
def _match_fields(
    names: tuple[str, ...], renamed: tuple[tuple[str, str], ...], ignored: frozenset[str]
) -> dict[str, str]:
    """Implement `Columns.find`. It is cached because most records of a source have the same keys."""
    # A key that data.columns gives to another field no longer stands for the field of its own name.
    reassigned = {plain_name(key) for _, key in renamed}
    expected_keys = {field: field for field in RECORD_FIELDS if field not in reassigned} | dict(renamed)
    plain_names = [(name, plain_name(name)) for name in names if plain_name(name) not in ignored]
    key_by_field = {}
    for field, expected_key in expected_keys.items():
        matches = [name for name, plain in plain_names if plain == plain_name(expected_key)]
        if expected_key in matches:  # The exact spelling is preferred.
            matches = [expected_key]
        if len(matches) > 1:
            problem = f"Both {quote(matches[0])} and {quote(matches[1])} could be the field {field}."
            raise BadRecord("no known shape", problem, f"Set data.columns.{field} to the one that you want to use.")
        if matches:
            key_by_field[field] = matches[0]
    return key_by_field
