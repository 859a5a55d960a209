"""A record as a reader yields it, and strict JSON parsing."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ulysft.errors import UserError

# Ten million tokens are about 50 MB as text, and 140 MB as `input_ids` with `labels`.
MAX_RECORD_BYTES = 512 * 2**20
MAX_NESTING = 100
BYTES_PER_TOKEN = 4  # What a token id adds to `Record.size` in a binary format.

# The split of a record or a file. Unmarked ones go wherever the settings send them.
UNMARKED, TRAIN, EVAL = 0, 1, 2
SPLITS = {"train": TRAIN, "evaluation": EVAL, "validation": EVAL, "eval": EVAL, "test": EVAL}

# Records are left out for these reasons as a matter of course, so they are counted, and are never an error.
FILTERED_REASON = "filtered by the transform"
BINARY_FILE_REASON = "binary file"
EMPTY_FILE_REASON = "empty file"
TOO_SHORT_REASON = "shorter than data.min_length"
CUT_OFF_ANSWER_REASON = "generated answer was cut off"
EMPTY_GENERATION_REASON = "generated answer is empty"
EXPECTED_DROP_REASONS = (
    *(FILTERED_REASON, BINARY_FILE_REASON, EMPTY_FILE_REASON, TOO_SHORT_REASON),
    *(CUT_OFF_ANSWER_REASON, EMPTY_GENERATION_REASON),
)


class BadRecord(Exception):
    """A problem with one record, which `data.bad_records=skip` may skip. Skipped records are counted by `reason`."""

    def __init__(self, reason: str, problem: str, hint: str) -> None:
        super().__init__(reason, problem, hint)
        self.reason = reason
        self.problem = problem
        self.hint = hint
        self.message = f"{problem} {hint}".rstrip()

    def to_user_error(self, location: str, extra_hint: str = "") -> UserError:
        """Return the error that stops a command because of this record, which lies at `location`."""
        return UserError(f"{location}: {self.problem}", self.hint + extra_hint)


class Record(NamedTuple):
    """One record of a file. Its `line` and `offset` take a reader back to it."""

    file: int  # An index into the list of files.
    line: int  # If records share their lines, this is minus the record's number.
    offset: int
    size: int  # Roughly in bytes. It decides where batches and a stream's windows end.
    data: dict[str, Any] | str | BadRecord  # JSON is left as text, so that any process can parse it.


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def _dict_with_unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and refuse a repeated key. By default the last value would be used silently."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen_keys = set()
        for key, _ in pairs:
            if key in seen_keys:
                raise BadRecord("broken JSON", f"The key {quote(key)} occurs twice.", "Remove one of the two.")
            seen_keys.add(key)
    return fields


_DECODER = json.JSONDecoder(parse_float=WrittenFloat.parse, object_pairs_hook=_dict_with_unique_keys)


def parse_json(text: str) -> Any:
    """Parse a record or a cell. Invalid JSON, a repeated key and excessive nesting each raise `BadRecord`."""
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        excerpt = quote(text[max(0, error.pos - 20) : error.pos + 20])
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}, near {excerpt}"
        raise BadRecord("broken JSON", f"This is not valid JSON: {problem}.", "Correct the JSON.") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:  # Python limits the number of digits in an integer.
        raise BadRecord(
            "broken JSON", "A number has thousands of digits, which is too many to parse.", "Put the number in quotes."
        ) from None
    # Counting brackets is cheap, and spares most records the walk through their values.
    if text.count("[") + text.count("{") > MAX_NESTING and _is_nested_too_deeply(value):
        raise too_deep()
    return value


def _is_nested_too_deeply(value: Any) -> bool:
    containers = [value] if isinstance(value, dict | list) else []
    for _ in range(MAX_NESTING):
        inner_containers = []
        for container in containers:
            items = container.values() if isinstance(container, dict) else container
            inner_containers += [item for item in items if isinstance(item, dict | list)]
        containers = inner_containers
    return bool(containers)


def too_deep() -> BadRecord:
    """Return the error for a record that exceeds `MAX_NESTING`."""
    return BadRecord(
        "nested too deeply", f"The record is nested more than {MAX_NESTING} levels deep.", "Flatten its structure."
    )


def too_large(location: str) -> UserError:
    """Return the error for a record that exceeds `MAX_RECORD_BYTES`. Such a record cannot be skipped."""
    return UserError(
        f"{location}: The record is over the limit of {MAX_RECORD_BYTES // 2**20} MiB for one record.",
        "Split it into several records.",
    )


def quote(value: Any, width: int = 60) -> str:
    """Format a user's value for a message: short, on one line, and with no character that a terminal would obey."""
    text = repr(value[:width] if isinstance(value, str | list) else value)
    return text if len(text) <= width else text[: width - 3] + "..."


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    """Normalize the case and the word separators of a key, so that "Input IDs" matches `input_ids`."""
    return re.sub(r"[\s_-]+", "_", name.strip().lower())
