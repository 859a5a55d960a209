"""Text files, which are Unicode unless `data.encoding` says otherwise, and the reader of one document in a file."""

import codecs
import io
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading, SourceFile, open_bytes, open_raw, unpacked
from ulysft.data.sources.records import BadRecord, Record, too_large
from ulysft.errors import UserError

_HEAD = 2**16
_NOT_TEXT = {
    b"PK\x03\x04": ("a zip archive or an Excel workbook", "Unpack it, or save the sheet as CSV."),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "Save the sheet as CSV."),
    b"%PDF-": ("a PDF", "Extract its text first."),
    b"PAR1\x15": ("Parquet", "Rename it to end in .parquet."),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
}
_MARKED = ("utf-8-sig", "utf-16", "utf-32")  # What `json.detect_encoding` calls a file with a byte-order mark.


class UndecodableText(BadRecord):
    def __init__(self, error: UnicodeDecodeError | UnicodeEncodeError, encoding: str) -> None:
        near = error.object[max(0, error.start - 20) : error.start + 10]
        hint = "Save the file as UTF-8, or name its encoding, as in data.encoding=cp1252 or data.encoding=cp1250."
        super().__init__("broken text", f"The text is not valid {encoding}, near {near!r}.", hint)
        before = error.object[: error.start]
        self.lines_before = before.count("\n") if isinstance(before, str) else before.count(b"\n")

    def __reduce__(self) -> tuple[Any, ...]:
        return BadRecord, self.args


class TextFile:
    """Gives raw pieces of a file, whose lengths add up to offsets that `skip_to` takes. `decode` makes text of them.

    In UTF-8 and cp1252, raw pieces are the file's bytes as Latin-1, so that an offset can be sought without reading up
    to it. Other encodings may use ASCII's bytes inside a character, so their pieces are text already.
    """

    def __init__(self, file: SourceFile, stream: Any) -> None:
        self.file, self.name, self.offset, self.line = file, file.name, 0, 1
        head = stream.peek(_HEAD)[:_HEAD]
        for magic, (kind, hint) in _NOT_TEXT.items():
            if head.startswith(magic):
                raise UserError(f"{file.name} is {kind}.", hint)
        self.encoding = _encoding_of(file, head)
        self.as_bytes = self.encoding in ("utf-8", "cp1252")
        self._may_be_cp1252 = file.began_in_format_1 and not file.encoding
        self._has_cp1252 = False
        mark = "\ufeff".encode("utf-8" if self.as_bytes else self.encoding, "ignore")
        self.start = len(stream.read(len(mark) * head.startswith(mark)))
        codec = "latin-1" if self.as_bytes else self.encoding
        self.stream = io.TextIOWrapper(stream, codec, "surrogateescape", newline="")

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
        if not self.as_bytes or not self.stream.seekable():
            while self.offset < offset and self.read(min(2**20, offset - self.offset)):
                pass
        else:
            self.stream.seek(self.start + offset)
        self.line, self.offset = line, offset

    def decode(self, raw: str) -> str:
        if raw.isascii():
            return raw
        try:
            if not self.as_bytes:
                return raw.encode().decode()  # fails on the bytes that the codec has escaped
            data = raw.encode("latin-1")
            return data.decode(self._encoding_in_format_1_run(data) if self._may_be_cp1252 else self.encoding)
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise UndecodableText(error, self.encoding) from None

    def _encoding_in_format_1_run(self, data: bytes) -> str:
        """A run of release 0.1.0 resumes on a file in cp1252, unless the file's first such text was UTF-8."""
        if data.decode(errors="ignore").encode() == data:
            self._may_be_cp1252 = self._has_cp1252
            return "utf-8"
        self._has_cp1252 = True
        return "cp1252"

    def glance(self, raw: str) -> str:
        """Decode text that is not trained on, and so must not fail."""
        if raw.isascii() or not self.as_bytes:
            return raw.encode(errors="replace").decode()
        return raw.encode("latin-1").decode(self.encoding, "replace")

    def warn(self, topic: str, text: Callable[[], str]) -> None:
        """Once for each `topic`, which is words of the text."""
        if not any(topic in warning for warning in self.file.warnings):
            self.file.warn(text())


def _encoding_of(file: SourceFile, head: bytes) -> str:
    """`data.encoding` is for the files that do not declare themselves as Unicode with a byte-order mark."""
    detected = json.detect_encoding(head)
    if file.encoding and (file.encoding.startswith("utf") or file.began_in_format_1):
        return file.encoding
    if not file.encoding or detected in _MARKED:
        return detected.removesuffix("-sig")
    if _is_utf8_beyond_ascii(file):
        problem = f"{file.name} is valid UTF-8, so data.encoding={file.encoding} would garble its letters."
        raise UserError(problem, "Save all the files as UTF-8, and remove data.encoding.")
    return file.encoding


@lru_cache(maxsize=1)  # A reader opens its file several times in a row.
def _is_utf8_beyond_ascii(file: SourceFile) -> bool:
    """A file in a code page is read only up to its first accented letter."""
    is_ascii = True
    with open_bytes(file) as stream:
        try:
            for text in codecs.iterdecode(iter(partial(stream.read, _HEAD), b""), "utf-8"):
                is_ascii &= text.isascii()
        except UnicodeDecodeError:
            return False
    return not is_ascii


@contextmanager
def open_text(file: SourceFile) -> Iterator[TextFile]:
    with open_bytes(file) as stream:
        yield TextFile(file, stream)


def bytes_before(file: SourceFile, offset: int) -> int:
    """About how many of the file's own bytes, compressed or wide, hold its text up to `offset`."""
    with open_raw(file) as raw, unpacked(raw) as stream:
        text = TextFile(file, stream)
        if stream is raw and text.as_bytes:
            return text.start + offset
        while text.offset < offset and text.read(min(2**20, offset - text.offset)):
            pass
        return raw.tell()


def read(reading: Reading) -> Iterator[Record]:
    with open_text(reading.file) as file:
        line = 1
        data: dict[str, Any] | BadRecord
        try:
            data = {reading.columns.renamed.get("text", "text"): _document(file)}
        except UndecodableText as fault:
            data, line = fault, 1 + fault.lines_before
        except BadRecord as fault:
            data = fault
        yield Record(reading.number, line, 0, file.offset, data)


def _document(file: TextFile) -> str:
    text = file.read(records.MAX_RECORD_BYTES + 1)
    if len(text) > records.MAX_RECORD_BYTES:
        raise too_large(file.name)
    text = file.decode(text).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise BadRecord("broken text", "The file holds NUL bytes, so it is not text.", "Leave it out.")
    return text.rstrip()  # Editors add a last newline.
