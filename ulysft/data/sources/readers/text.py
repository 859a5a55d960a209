"""Text in whichever encoding it was saved, and the reader of files that are one document each."""

import io
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading, SourceFile, open_bytes, open_raw, unpacked
from ulysft.data.sources.records import BadRecord, Record, too_large
from ulysft.errors import UserError
from ulysft.text import LEGACY, detect_encoding, is_utf8, legacy_warning

_HEAD = 2**16
_NOT_TEXT = {
    b"PK\x03\x04": ("a zip archive or an Excel workbook", "Unpack it, or save the sheet as CSV."),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "Save the sheet as CSV."),
    b"%PDF-": ("a PDF", "Extract its text first."),
    b"PAR1\x15": ("Parquet", "Rename it to end in .parquet."),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
}
# No Unicode encoding is cut inside a character by ending on two ASCII bytes at a multiple of four.
_WHOLE_CHARACTERS = re.compile(rb"(?:....)*..[\0-\x7f]{2}|.{0,2}", re.DOTALL)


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
        self.head = head if len(head) < 2**10 else next(_WHOLE_CHARACTERS.finditer(head))[0]
        found = file.encoding or detect_encoding(self.head)
        if file.encoding and not file.encoding.startswith("utf") and not self.head.isascii() and is_utf8(self.head):
            said = f"{file.name} looks like UTF-8, but is read as data.encoding={found}. Save all files alike."
            self.warn("looks like UTF-8", lambda: said)
        self.as_bytes = found in (None, "utf-8", LEGACY)
        # Where the beginning does not show Unicode, the first record that is not ASCII decides.
        self.encoding = file.encoding or (None if self.as_bytes and (self.head.isascii() or found == LEGACY) else found)
        mark = "\ufeff".encode("utf-8" if self.as_bytes else str(found), "ignore")
        self.start = len(stream.read(len(mark) * head.startswith(mark)))
        self.stream = io.TextIOWrapper(stream, "latin-1" if self.as_bytes else found, "surrogateescape", newline="")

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
            self.encoding = self.encoding or detect_encoding(data, self.head)
            guessed = self.encoding == LEGACY and not self.file.encoding
            # Files that were joined may continue in UTF-8.
            text = data.decode("utf-8" if guessed and is_utf8(data) else self.encoding or "utf-8")
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            near = error.object[max(0, error.start - 20) : error.start + 10]
            problem = f"The text is not {self.encoding or f'utf-8 or {LEGACY}'}, near {near!r}."
            raise BadRecord("broken text", problem, "Save the whole file as UTF-8, or set data.encoding.") from None
        if guessed:
            self.warn("is not Unicode", lambda: legacy_warning(self.name, text, "data.encoding"))
        return text

    def glance(self, raw: str) -> str:
        """Text that is not trained on, which may neither fail nor decide the encoding of the rest."""
        if raw.isascii() or not self.as_bytes:
            return raw.encode(errors="replace").decode()
        data = raw.encode("latin-1")
        return data.decode(self.file.encoding or ("utf-8" if is_utf8(data) else LEGACY), "replace")

    def warn(self, topic: str, text: Callable[[], str]) -> None:
        """Once for each `topic`, which is words of the text."""
        if not any(topic in warning for warning in self.file.warnings):
            self.file.warn(text())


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
        pieces = []
        while piece := file.read(2**24):
            if file.offset > records.MAX_RECORD_BYTES:
                raise too_large(file.name)
            pieces.append(piece)
        data: dict[str, Any] | BadRecord
        try:
            text = file.decode("".join(pieces)).replace("\r\n", "\n").replace("\r", "\n")
            if "\0" in text:
                raise BadRecord("broken text", "The file holds NUL bytes, so it is not text.", "Leave it out.")
            data = {reading.columns.renamed.get("text", "text"): text.rstrip()}  # editors add a last newline
        except BadRecord as fault:
            data = fault
        yield Record(reading.number, 1, 0, file.offset, data)
