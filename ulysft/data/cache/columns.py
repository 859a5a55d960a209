"""Reads the numeric fields that a task declares as its `columns`, without knowing what they mean."""

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.config.data_settings import DataSettings
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.files import SourceOptions
from ulysft.data.sources.records import BadRecord, parse_json, quote
from ulysft.data.sources.values import require_unicode
from ulysft.data.tokenization.labels import Example
from ulysft.errors import UserError
from ulysft.tasks.base import GROUP, LABEL_NUMBER, PROMPT, Column, Task, hash_as_float, hash_label
from ulysft.units import format_count

COLUMN_DTYPE = np.dtype("<f8")
# The value that `mock:N` gives to a column that has no default.
MOCK_VALUE = 1.0
_NUMBER = re.compile(r"[+-]?[0-9.]+(e[+-]?[0-9]+)?", re.IGNORECASE)  # `float` would also take "1_0".
_BOOLEAN_WORDS = {"true": 1.0, "false": 0.0}

# A record's value for each column. A number for a per-token column stands for that number at every token.
RecordValues = dict[str, float | np.ndarray]
# The values of each column, by its name: one for each example, or one for each supervised token of each example.
ColumnArrays = dict[str, np.ndarray]


class ColumnReader:
    """Takes a task's columns out of records, and divides their values among each record's examples."""

    def __init__(self, task: Task, config: Config, options: SourceOptions) -> None:
        self.columns = tuple(task.columns)
        _require_usable(task, config)
        self._task = task
        self._options = options
        self._renamed = options.data.columns
        self._field_names = {column.name: self._renamed.get(column.name, column.name) for column in self.columns}

    def settings_for_formats(self) -> DataSettings:
        """Return the source's settings without the task's `data.columns` entries, which the formats never see."""
        renamed = {name: field for name, field in self._renamed.items() if name not in self._field_names}
        return self._options.data.model_copy(update={"columns": renamed})

    def take(self, fields: dict[str, Any], *, is_mock: bool) -> tuple[dict[str, Any], RecordValues]:
        """Return a record's other fields, and its value for each column. `fields` itself is not changed."""
        field_names = self._options.columns.find(fields)
        values: RecordValues = {}
        for column in self.columns:
            if column.kind in ("prompt", "numeric label"):  # These follow from the record's other values.
                continue
            field_name = field_names.get(column.name)
            if field_name is None and column.name in self._renamed and not is_mock:
                # A default would hide a misspelled data.columns entry.
                problem = f"The record has no field {quote(self._field_names[column.name])}."
                hint = f"Correct data.columns.{column.name}, or add that field to the record (it may be null)."
                raise BadRecord("missing column", problem, hint)
            value = None if field_name is None else fields[field_name]
            if field_name is None or value is None or (isinstance(value, str) and not value.strip()):
                values[column.name] = self._default(column, is_mock)
            elif column.kind == "label":
                name = label_name(value, field_name)
                number = _as_finite_number(name) if _NUMBER.fullmatch(name) else None
                values[column.name] = hash_label(name)
                values[LABEL_NUMBER.name] = math.nan if number is None else number
            elif column.kind == "name":
                values[column.name] = _hash_name(value, field_name)
            elif column.per == "token" and not (column.kind == "number or list" and _is_single_value(value)):
                values[column.name] = _parse_list(value, field_name)
            else:
                values[column.name] = _parse_number(value, field_name)
        try:
            self._task.check_record(values)
        except UserError as error:
            raise BadRecord("unusable values", error.problem, error.hint) from None
        taken = {field_names.get(column.name) for column in self.columns} | set(self._task.ignored_fields)
        return {name: value for name, value in fields.items() if name not in taken}, values

    def add_prompt(self, values: RecordValues, first_example: RawExample) -> None:
        """If the task compares groups, add the hash of a record's prompt. That is its group unless it names one."""
        if PROMPT in self.columns:
            values[PROMPT.name] = _hash_prompt(first_example)
            if math.isnan(values[GROUP.name]):
                values[GROUP.name] = values[PROMPT.name]

    def divide(self, values: RecordValues, examples: Sequence[Example]) -> list[ColumnArrays]:
        """Return the values of each of a record's examples."""
        by_example: list[ColumnArrays] = [{} for _ in examples]
        for column in self.columns:
            value = values[column.name]
            counts = [example.target_count if column.per == "token" else 1 for example in examples]
            if not isinstance(value, np.ndarray):
                value = np.full(sum(counts), value, COLUMN_DTYPE)
            if len(value) != sum(counts):
                raise BadRecord(
                    "lengths differ",
                    f"The field {quote(self._field_names[column.name])} has {format_count(len(value), 'number')}, but "
                    f"the record has {format_count(sum(counts), 'supervised token')}.",
                    "Provide one number for each supervised token. The first token of an example is never supervised.",
                )
            start = 0
            for arrays, count in zip(by_example, counts, strict=True):
                arrays[column.name] = value[start : start + count]
                start += count
        return by_example

    def _default(self, column: Column, is_mock: bool) -> float:
        if column.default is not None:
            return float(column.default)
        if column.optional:
            return math.nan
        if is_mock:
            return MOCK_VALUE
        raise BadRecord(
            "missing column",
            f"The record has no value for the field {quote(self._field_names[column.name])}, which the task needs.",
            f"Add the field, or set data.columns.{column.name}=FIELD if the value is in a different field.",
        )


class ColumnDigest:
    """Hashes the values of a task's columns for the data's fingerprint, in whatever batches they arrive."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._hashes = {column.name: xxhash.xxh3_128(f"{column.name} per {column.per}".encode()) for column in columns}

    def update(self, arrays: ColumnArrays) -> None:
        for name, values in arrays.items():
            self._hashes[name].update(values.tobytes())

    def digest(self) -> bytes:
        """Return no bytes at all for a task without columns, which leaves the fingerprint of its data unchanged."""
        return b"".join(self._hashes[name].digest() for name in sorted(self._hashes))


def _require_usable(task: Task, config: Config) -> None:
    """Refuse a column with an unusable default, or whose values could not be matched with the targets of a batch."""
    for column in task.columns:
        subject = f"The column {quote(column.name)} of task={config.task}"
        if column.default is not None and _as_finite_number(column.default) is None:
            raise UserError(
                f"{subject} has the default {quote(column.default)}.", "Set the default to a finite number, or to None."
            )
        if column.per == "token" and task.cuts_documents:
            problem = f"{subject} has a value for each token, but the task cuts documents into rows."
            raise UserError(
                problem, 'Declare the column with per="example", or set cuts_documents = False on the task.'
            )
        if column.per == "token" and task.has_score_head:
            problem = f"{subject} has a value for each supervised token, but a score head supervises no tokens."
            raise UserError(problem, 'Declare the column with per="example".')
        if config.data.repeated_turns == "once":
            problem = (
                f"{subject} cannot be used with data.repeated_turns=once, because records that share a turn may have "
                "different values for it."
            )
            raise UserError(problem, "Remove data.repeated_turns.")


def label_name(value: Any, field_name: str) -> str:
    """Return a label as text, so that 1 and "1" are the same, and so are a spreadsheet's TRUE and JSON's true."""
    if isinstance(value, list | dict | np.ndarray):
        problem = f"The field {quote(field_name)} is {quote(value)}, but a record must have exactly one label."
        raise BadRecord("wrong type", problem, "Set the field to a name, a number or a boolean.")
    if isinstance(value, float) and not math.isfinite(value):
        problem = f"The field {quote(field_name)} is {quote(value)}, which is not a label."
        raise BadRecord("not a number", problem, "Give the record a label, or remove it.")
    name = (str(float(value)) if isinstance(value, float) else str(value)).strip()
    require_unicode(name)
    return name.lower() if name.lower() in _BOOLEAN_WORDS else name


def _hash_name(value: Any, field_name: str) -> float:
    """Hash a name, so that 7, 7.0 and "7" are the same, as they are once a table has been saved in another format."""
    if isinstance(value, list | dict | np.ndarray) or value != value:
        problem = f"The field {quote(field_name)} is {quote(value)}, but the task needs text or a number."
        raise BadRecord("wrong type", problem, "Give the records that belong together the same text or number.")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return hash_as_float(f"name {value}".encode(errors="replace"))


def _hash_prompt(example: RawExample) -> float:
    """Hash what precedes the first answer. Text is hashed as text, since its last token can depend on the answer."""
    if isinstance(example, RawTextExample):
        return hash_as_float(example.text[: example.answers[0][0] if example.answers else 0].encode(errors="replace"))
    length = 0 if example.labels is None or not len(example.labels) else int(np.argmax(example.labels != IGNORE))
    return hash_as_float(example.ids[:length].astype("<i8").tobytes())


def _is_single_value(value: Any) -> bool:
    return not isinstance(value, list | np.ndarray) and not str(value).lstrip().startswith("[")


def _as_finite_number(value: Any) -> float | None:
    """Convert a number, a boolean, or either as text. Return None for anything else."""
    if isinstance(value, str):
        value = _BOOLEAN_WORDS.get(value.strip().lower(), value)
    if isinstance(value, np.ndarray):  # NumPy would convert an array that has one item.
        return None
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def _parse_number(value: Any, field_name: str) -> float:
    number = _as_finite_number(value)
    if number is None:
        problem = f"The field {quote(field_name)} is {quote(value)}, but the task needs a finite number."
        raise BadRecord("not a number", problem, "Set the field to a single number.")
    return number


def _parse_list(value: Any, field_name: str) -> np.ndarray:
    if isinstance(value, str):  # A cell of a CSV file spells its list as JSON.
        with suppress(BadRecord):
            value = parse_json(value)
    if not isinstance(value, list | np.ndarray):
        problem = f"The field {quote(field_name)} is {quote(value)}, but the task needs a list of numbers."
        raise BadRecord("not a number", problem, "Put one number in the list for each supervised token.")
    items = value.tolist() if isinstance(value, np.ndarray) else value
    numbers = [_as_finite_number(item) for item in items]
    if None in numbers:
        index = numbers.index(None)
        problem = f"Item {index + 1:,} of the field {quote(field_name)} is {quote(items[index])}."
        raise BadRecord("not a number", problem, "Every item must be a finite number.")
    return np.array(numbers, COLUMN_DTYPE)
