"""Text in whichever encoding it was saved, and the reader of files that are one document each."""

from __future__ import annotations

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading, SourceFile, open_bytes, open_raw, unpacked
from ulysft.data.sources.records import BadRecord, Record, too_large
from ulysft.errors import UserError

_HEAD = 2**16
_WIDE = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_NOT_TEXT = {
    b"PK\x03\x04": "is a zip archive or an Excel workbook. Unpack it, or save the sheet as CSV",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook. Save the sheet as CSV",
    b"%PDF-": "is a PDF. Extract its text first",
    b"PAR1\x15": "is Parquet. Rename it to end in .parquet",
    b"version https://git-lfs": "is a Git LFS pointer, not the data. Run `git lfs pull`",
}
_UTF8_CHARACTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}")
# What Western text does not hold: whole words of accented letters, as Cyrillic or CJK code pages would give; a sign
# inside a word, as Mac Roman and the DOS pages would; or the first bytes of a UTF-8 character that was cut.
_NOT_WESTERN = re.compile(rb"[\xc0-\xff]{4}|[\x80-\xff]{6}|[a-z][\x82-\x8c\x8e\x9f]+[a-z]|\xe2\x80|[a-z][\xc2\xc3]")


class TextFile:
    """Gives raw pieces of a file, whose lengths add up to offsets that `skip_to` takes. `decode` makes text of them.

    Raw pieces of a UTF-8 file are its bytes as Latin-1, so that an offset can be sought without reading up to it.
    """

    def __init__(self, file: SourceFile, stream: Any) -> None:
        self.name, self.offset, self.line = file.name, 0, 1
        head = stream.peek(_HEAD)[:_HEAD]
        for magic, fault in _NOT_TEXT.items():
            if head.startswith(magic):
                raise UserError(f"{file.name} {fault}.")
        self.wide = _wide_encoding(head)
        self.start = len(codecs.BOM_UTF8) * head.startswith(codecs.BOM_UTF8)
        text = head.decode(errors="replace")
        self.is_utf8 = len(_UTF8_CHARACTER.findall(head)) > text.count("\ufffd")
        stream.read(self.start)
        self.stream = io.TextIOWrapper(stream, self.wide or "latin-1", newline="")

    def readline(self) -> str:
        raw = self.stream.readline(records.MAX_RECORD_BYTES + 1)
        if len(raw) > records.MAX_RECORD_BYTES:
            raise too_large(f"{self.name}:{self.line}")
        self.offset, self.line = self.offset + len(raw), self.line + 1
        return raw

    def read(self, count: int) -> str:
        raw = self.stream.read(count)
        self.offset += len(raw)
        return raw

    def skip_to(self, line: int, offset: int) -> None:
        if offset <= self.offset:
            return
        if self.wide or not self.stream.seekable():
            while self.offset < offset and self.read(min(2**20, offset - self.offset)):
                pass
        else:
            self.stream.seek(self.start + offset)
        self.line, self.offset = line, offset

    def decode(self, raw: str) -> str:
        if self.wide or raw.isascii():
            return raw
        data = raw.encode("latin-1")
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            near = data[max(0, error.start - 20) : error.start + 10]
        mixed = self.is_utf8 or len(_UTF8_CHARACTER.findall(data)) > data.decode(errors="replace").count("\ufffd") / 4
        if not mixed and not _NOT_WESTERN.search(data):
            try:
                return data.decode("cp1252")
            except UnicodeDecodeError:
                pass
        cause = "is partly UTF-8 and partly not" if mixed else "is neither UTF-8 nor Windows-1252"
        raise BadRecord("broken text", f"The text {cause}, near {near!r}. Save the file as UTF-8.")


@contextmanager
def open_text(file: SourceFile) -> Iterator[TextFile]:
    with open_bytes(file) as stream:
        yield TextFile(file, stream)


def bytes_before(file: SourceFile, offset: int) -> int:
    """About how many of the file's own bytes, compressed or wide, hold its text up to `offset`."""
    with open_raw(file) as raw, unpacked(raw) as stream:
        text = TextFile(file, stream)
        if stream is raw and not text.wide:
            return text.start + offset
        while text.offset < offset and text.read(min(2**20, offset - text.offset)):
            pass
        return raw.tell()


def _wide_encoding(head: bytes) -> str | None:
    for mark, encoding in _WIDE.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[:400:2].count(0), head[1:400:2].count(0)
    if max(even, odd) > max(len(head[:400]) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    return None


def read(reading: Reading) -> Iterator[Record]:
    with open_text(reading.file) as file:
        pieces = []
        while piece := file.read(2**24):
            if file.offset > records.MAX_RECORD_BYTES:
                raise too_large(file.name)
            pieces.append(piece)
        data: dict[str, Any] | BadRecord
        try:
            text = file.decode("".join(pieces)).replace("\r\n", "\n").replace("\r", "\n")
            if "\0" in text:
                raise BadRecord("broken text", "The file holds NUL bytes, so it is not text. Leave it out.")
            data = {reading.columns.renamed.get("text", "text"): text.rstrip()}  # editors add a last newline
        except BadRecord as fault:
            data = fault
        yield Record(reading.number, 1, 0, file.offset, data)
