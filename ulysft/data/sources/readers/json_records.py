"""Reads JSON Lines, a JSON array, or indented objects one after another. The content tells which, not the name.

Each record is yielded as text, and is parsed later by whichever process tokenizes it. A file that is an
agent's log is a single record, whose field `events` lists the file's values.
"""

import json
import re
from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from typing import Any

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.event_logs import begins_as_log, is_message
from ulysft.data.sources.readers.text import TextFile, open_text
from ulysft.data.sources.records import BadRecord, Record, parse_json, quote, too_deep, too_large
from ulysft.errors import UserError

_OPENING_CHARS = 4096
_MIN_READ_CHARS = 2**16
_MAX_EVENTS_BEFORE_MESSAGE = 200
_KEYS_OF_A_TURN = ("role", "from", "content", "human")
# A syntax error this close to the end of the buffer may only be a token that continues beyond it.
_MAX_CUT_TOKEN_CHARS = 16
# How a file that is not JSON Lines begins: with an array of objects or of lists of them, with an empty array, or with
# an indented object.
_MULTILINE_OPENING = re.compile(r"\s*(\[\s*(?:\{|\[\s*\{|\]\s*$)|\{[ \t]*[\r\n])")
_WHITESPACE = re.compile(r"[ \t\r\n]*")
# This decoder only finds where a value ends. It does not convert numbers, which the later, strict parse does.
_END_FINDER = json.JSONDecoder(parse_int=len, parse_float=len)


def read(reading: Reading) -> Iterator[Record]:
    """Yield a record for each JSON value in the file, or one for all of them if the file is a log."""
    with closing(_read_each_value(reading)) as values:
        first_records: list[Record] = []

        def parse_first_values() -> Iterator[Any]:
            for record in islice(values, _MAX_EVENTS_BEFORE_MESSAGE):
                first_records.append(record)
                yield parse_json(record.data) if isinstance(record.data, str) else None

        is_log = False
        if reading.offset == 0:
            with suppress(BadRecord):  # The record is reported when it is tokenized.
                is_log = begins_as_log(parse_first_values(), reading.columns)
        if is_log:
            yield _join_events(chain(first_records, values), reading)
        else:
            yield from chain(first_records, values)


def _join_events(events: Iterator[Record], reading: Reading) -> Record:
    """Return a log as one record. If one of its lines is broken, the record is that line's error."""
    parsed_events = []
    size = 0
    for event in events:
        size += event.size
        if size > records.MAX_RECORD_BYTES:
            raise too_large(reading.file.name)
        try:
            if isinstance(event.data, BadRecord):
                raise event.data
            parsed_events.append(parse_json(str(event.data)))
        except BadRecord as fault:
            return Record(reading.file_index, event.line, 0, size, fault)
    return Record(reading.file_index, 1, 0, size, {"events": parsed_events})


def _read_each_value(reading: Reading) -> Generator[Record, None, None]:
    with open_text(reading.file) as file:
        opening = _MULTILINE_OPENING.match(file.read(_OPENING_CHARS))
    if opening and opening[1].replace(" ", "") == "[{" and _has_conversation_on_each_line(reading):
        opening = None
    with open_text(reading.file) as file:
        file.skip_to(max(1, reading.line), reading.offset)
        if opening:
            yield from _read_values(file, reading, in_array=opening[1].startswith("["))
        else:
            yield from _read_lines(file, reading)


def _has_conversation_on_each_line(reading: Reading) -> bool:
    """Tell JSON Lines whose records are lists of messages from a JSON array, since both begin with `[{`."""
    with open_text(reading.file) as file:
        scanner = _Scanner(file)
        scanner.expect("[")
        first_item = _END_FINDER.decode(scanner.read_value())
    if first_item.keys().isdisjoint(_KEYS_OF_A_TURN) or reading.columns.find(first_item):
        return False
    with open_text(reading.file) as file:
        lines = filter(None, map(str.strip, iter(file.readline, "")))
        # A second list shows that this is no array, even if the first turn is incomplete.
        return next(lines).endswith("]") and (is_message(first_item) or next(lines, "").startswith("["))


def _read_lines(file: TextFile, reading: Reading) -> Iterator[Record]:
    """Yield a record for each line that is not blank."""
    while raw := file.readline():
        data = _decode_or_error(file, raw)
        if isinstance(data, str):
            # Files that were joined with `cat` keep their byte-order marks, and old tools end a file with Ctrl-Z.
            data = data.lstrip("\ufeff").strip().removesuffix("\x1a")
            if not data:
                continue
        yield Record(reading.file_index, file.line - 1, file.offset - len(raw), len(raw), data)


def _read_values(file: TextFile, reading: Reading, in_array: bool) -> Iterator[Record]:
    """Yield a record for each item of an array, or for each of several JSON values that follow each other.

    If the first two records begin on one line, lines cannot tell records apart, so they are numbered instead.
    """
    scanner = _Scanner(file)
    is_first = reading.offset == 0
    if is_first and in_array:
        scanner.expect("[")
    record_number = -reading.line if reading.line < 0 else None
    while scanner.has_value():
        line = scanner.line
        offset = scanner.offset
        raw = scanner.read_value()
        if in_array and scanner.peek() != "]":
            scanner.expect(",")
        if is_first and scanner.has_value() and scanner.line == line:
            record_number = 1
        is_first = False
        if record_number is not None:
            line = -record_number
            record_number += 1
        yield Record(reading.file_index, line, offset, len(raw), _decode_or_error(file, raw))
    if in_array:
        scanner.expect("]")
    if scanner.peek():
        raise scanner.syntax_error("There is more text after the last record", scanner.position)


def _decode_or_error(file: TextFile, raw: str) -> str | BadRecord:
    try:
        return file.decode(raw)
    except BadRecord as error:
        return error


class _Scanner:
    """Cuts complete JSON values off the front of a file of any size.

    A syntax error stops the reading, because the beginning of the next value cannot be found after it.
    """

    def __init__(self, file: TextFile) -> None:
        self._file = file
        self._buffer = ""
        self.position = 0  # The index of the next character in the buffer.
        self.line = file.line

    @property
    def offset(self) -> int:
        """The offset of the next character in the file."""
        return self._file.offset - len(self._buffer) + self.position

    def peek(self) -> str:
        """Skip white space, and return the next character. It is empty at the end of the file."""
        while True:
            self._advance_to(_WHITESPACE.match(self._buffer, self.position).end())  # type: ignore[union-attr]
            if self.position < len(self._buffer) or not self._read_more():
                return self._buffer[self.position : self.position + 1]

    def has_value(self) -> bool:
        return self.peek() not in ("", "]")

    def expect(self, expected: str) -> None:
        """Consume the next character, which must be the `expected` one."""
        character = self.peek()
        if character != expected:
            problem = f"Expecting '{expected}'" if character else "The file ends before its closing ']'"
            raise self.syntax_error(problem, self.position)
        self.position += 1

    def read_value(self) -> str:
        """Consume the next value, and return its raw text."""
        while True:
            try:
                end = _END_FINDER.raw_decode(self._buffer, self.position)[1]
            except json.JSONDecodeError as error:
                is_near_end = error.pos > len(self._buffer) - _MAX_CUT_TOKEN_CHARS
                may_be_cut = is_near_end or error.msg.startswith("Unterminated")
                if may_be_cut and self._read_more():
                    continue
                raise self.syntax_error(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise too_deep().to_user_error(f"{self._file.name}:{self.line}") from None
            # A number that ends with the buffer may have more digits in the file.
            if end < len(self._buffer) or not self._read_more():
                raw = self._buffer[self.position : end]
                self._advance_to(end)
                return raw

    def syntax_error(self, problem: str, position: int) -> UserError:
        """Return the error for a problem at a `position` of the buffer."""
        line = self.line + self._buffer.count("\n", self.position, position)
        excerpt = quote(self._buffer[max(0, position - 20) : position + 20])
        return UserError(
            f"{self._file.name}:{line}: This is not valid JSON: {problem}, near {excerpt}.", "Correct the JSON."
        )

    def _advance_to(self, position: int) -> None:
        self.line += self._buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """Extend the buffer, and drop the part that was consumed. Return False at the end of the file."""
        unconsumed = len(self._buffer) - self.position
        if unconsumed > records.MAX_RECORD_BYTES:
            raise too_large(f"{self._file.name}:{self.line}")
        # Growing fourfold keeps the time linear, although each attempt parses the value from its start again.
        count = max(_MIN_READ_CHARS, 3 * unconsumed)
        new_text = self._file.read(min(count, records.MAX_RECORD_BYTES + 1 - unconsumed))
        if not new_text:
            return False
        self._buffer = self._buffer[self.position :] + new_text
        self.position = 0
        return True
