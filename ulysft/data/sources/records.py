"""A record as a reader finds it, and its fields under our names."""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple, Self

from ulysft.config.schema import FIELDS
from ulysft.errors import UserError

# Ten million tokens are about 50 MB as text, and 140 MB as `input_ids` with `labels`.
MAX_RECORD_BYTES = 512 * 2**20
MAX_NESTING = 100


UNMARKED, TRAIN, EVAL = 0, 1, 2
SPLITS = {"train": TRAIN, "evaluation": EVAL, "validation": EVAL, "eval": EVAL, "test": EVAL}


class BadRecord(Exception):
    """A fault of one record, which `data.bad_records=skip` may pass over. `reason` is what drops are counted by."""

    def __init__(self, reason: str, problem: str, hint: str) -> None:
        super().__init__(reason, problem, hint)
        self.reason, self.problem, self.hint, self.message = reason, problem, hint, f"{problem} {hint}"

    def at(self, where: str, more: str = "") -> UserError:
        """The error that stops a command."""
        return UserError(f"{where}: {self.problem}", self.hint + more)


class Record(NamedTuple):
    """`line` and `offset` take a reader back to this record. JSON is left as text, to be parsed on any core.

    Where records share their lines, `line` is minus the record's number.
    """

    file: int
    line: int
    offset: int
    size: int
    data: dict[str, Any] | str | BadRecord


class WrittenFloat(float):
    """A JSON number that remembers its spelling, so that the answer 1.50 does not become 1.5."""

    text: str

    @classmethod
    def parse(cls, text: str) -> Self:
        number = cls(text)
        number.text = text
        return number


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        key = next(key for key, value in pairs if fields.pop(key, fields) is fields)
        raise BadRecord("broken JSON", f"The key {quote(key)} occurs twice.", "Keep one.")
    return fields


_DECODER = json.JSONDecoder(parse_float=WrittenFloat.parse, object_pairs_hook=_without_repeats)


def too_deep() -> BadRecord:
    return BadRecord("nested too deeply", f"The record is nested more than {MAX_NESTING} levels deep.", "Flatten it.")


def parse_json(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        near = quote(text[max(0, error.pos - 20) : error.pos + 20])
        problem = f"{error.msg.removesuffix(' at')} at column {error.colno}, near {near}"
        raise BadRecord("broken JSON", f"This is not valid JSON: {problem}.", "Fix it.") from None
    except RecursionError:
        raise too_deep() from None
    except ValueError:  # Python's own limit on the digits of an integer
        raise BadRecord("broken JSON", "A number has thousands of digits.", "Put it in quotes.") from None
    if text.count("[") + text.count("{") > MAX_NESTING:
        level = [value]
        for _ in range(MAX_NESTING):
            inside = (item.values() if isinstance(item, dict) else item for item in level if _nests(item))
            level = [item for items in inside for item in items if _nests(item)]
        if level:
            raise too_deep()
    return value


def _nests(value: Any) -> bool:
    return isinstance(value, dict | list)


def too_large(where: str) -> UserError:
    return UserError(f"{where}: The record is over the limit of {MAX_RECORD_BYTES // 2**20} MiB.", "Split it.")


def quote(value: Any, width: int = 60) -> str:
    """A user's value for a message: short, on one line, and with no character that a terminal would obey."""
    text = repr(value[:width] if isinstance(value, str | list) else value)
    return text if len(text) <= width else text[: width - 3] + "..."


@lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


class Columns:
    """Finds our fields among a record's, in any case and spacing, after `data.columns` and `data.ignore_fields`."""

    def __init__(self, renamed: dict[str, str], ignored: Iterable[str] = ()) -> None:
        self.renamed, self.ignored = renamed, frozenset(map(plain_name, ignored))
        self._key = tuple(renamed.items())

    def find(self, names: Iterable[str]) -> dict[str, str]:
        """Our field -> the record's."""
        return _match(tuple(names), self._key, self.ignored)

    def pick(self, record: dict[str, Any], names: dict[str, str] | None = None) -> dict[str, Any]:
        """The fields that we know and that hold a value. NaN is how pandas writes a missing one."""
        return {
            ours: value
            for ours, theirs in (names or self.find(record)).items()
            if (value := record[theirs]) is not None and not (isinstance(value, float) and value != value)
        }


@lru_cache(maxsize=256)
def _match(names: tuple[str, ...], renamed: tuple[tuple[str, str], ...], ignored: frozenset[str]) -> dict[str, str]:
    taken = {plain_name(theirs) for _, theirs in renamed}
    wanted = {ours: ours for ours in FIELDS if ours not in taken} | dict(renamed)
    plain = [(name, plain_name(name)) for name in names if plain_name(name) not in ignored]
    found = {}
    for ours, theirs in wanted.items():
        near = [name for name, same in plain if same == plain_name(theirs)]
        near = [theirs] if theirs in near else near
        if len(near) > 1:
            problem = f"Both {quote(near[0])} and {quote(near[1])} could be the field {ours}."
            raise BadRecord("no known shape", problem, f"Set data.columns.{ours}.")
        if near:
            found[ours] = near[0]
    return found
