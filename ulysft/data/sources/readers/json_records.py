"""JSON Lines, a JSON array, or indented objects one after another. The content tells which, not the name."""

import json
import re
from collections.abc import Iterator

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading
from ulysft.data.sources.readers.text import TextFile, open_text
from ulysft.data.sources.records import BadRecord, Record, quote, too_deep, too_large
from ulysft.errors import UserError

_BLOCK = 2**16
_OPENING = re.compile(r"\s*(\[\s*(?:\{|\]\s*$)|\{[ \t]*[\r\n])")
_SPACE = re.compile(r"[ \t\r\n]*")
# It only finds where a value ends. Numbers are left alone: the strict parse, on another core, reads them.
_FINDER = json.JSONDecoder(parse_int=len, parse_float=len)


def read(reading: Reading) -> Iterator[Record]:
    with open_text(reading.file) as file:
        opening = _OPENING.match(file.read(4096))
    with open_text(reading.file) as file:
        file.skip_to(max(1, reading.line), reading.offset)
        if opening:
            yield from _values(file, reading, in_array=opening[1].startswith("["))
            return
        while True:
            line, offset = file.line, file.offset
            if not (raw := file.readline()):
                return
            data = _decoded(file, raw)
            # Files that were joined with `cat` keep their byte-order marks, and old tools end a file with Ctrl-Z.
            if isinstance(data, BadRecord) or (data := data.lstrip("\ufeff").strip().removesuffix("\x1a")):
                yield Record(reading.number, line, offset, len(raw), data)


def _decoded(file: TextFile, raw: str) -> str | BadRecord:
    try:
        return file.decode(raw)
    except BadRecord as fault:
        return fault


def _values(file: TextFile, reading: Reading, in_array: bool) -> Iterator[Record]:
    scanner = _Scanner(file)
    if (first := not reading.offset) and in_array:
        scanner.expect("[")
    number = min(0, reading.line)  # minus the record's, where its line would not tell it from the others
    while scanner.peek() not in ("", "]"):
        line, offset = scanner.line, scanner.offset
        raw = scanner.value()
        if in_array and scanner.peek() != "]":
            scanner.expect(",")
        if first and scanner.peek() not in ("", "]") and scanner.line == line:
            number = -1
        yield Record(reading.number, number or line, offset, len(raw), _decoded(file, raw))
        first, number = False, number - bool(number)
    if in_array:
        scanner.expect("]")
    if scanner.peek():
        raise scanner.broken("There is more after the last record", scanner.at)


class _Scanner:
    """Cuts whole JSON values off the front of a file of any size. After a fault, the next value cannot be found."""

    def __init__(self, file: TextFile) -> None:
        self.file, self.text, self.at, self.line = file, "", 0, file.line

    @property
    def offset(self) -> int:
        return self.file.offset - len(self.text) + self.at

    def peek(self) -> str:
        while True:
            self._pass(_SPACE.match(self.text, self.at).end())  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._more():
                return self.text[self.at : self.at + 1]

    def expect(self, sign: str) -> None:
        if (found := self.peek()) != sign:
            raise self.broken(f"Expecting '{sign}'" if found else "The file ends before its closing ']'", self.at)
        self.at += 1

    def value(self) -> str:
        while True:
            try:
                end = _FINDER.raw_decode(self.text, self.at)[1]
            except json.JSONDecodeError as error:
                maybe_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if not (maybe_cut and self._more()):
                    raise self.broken(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise too_deep().at(f"{self.file.name}:{self.line}") from None
            else:
                if end < len(self.text) or not self._more():
                    raw = self.text[self.at : end]
                    self._pass(end)
                    return raw

    def broken(self, problem: str, at: int) -> UserError:
        line, near = self.line + self.text.count("\n", self.at, at), quote(self.text[max(0, at - 20) : at + 20])
        return UserError(f"{self.file.name}:{line}: This is not valid JSON: {problem}, near {near}.", "Fix it.")

    def _pass(self, end: int) -> None:
        self.line += self.text.count("\n", self.at, end)
        self.at = end

    def _more(self) -> bool:
        held = len(self.text) - self.at
        if held > records.MAX_RECORD_BYTES:
            raise too_large(f"{self.file.name}:{self.line}")
        # Growing fourfold keeps the time linear, though each try begins again at the value's start.
        if more := self.file.read(min(max(_BLOCK, 3 * held), records.MAX_RECORD_BYTES + 1 - held)):
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)
