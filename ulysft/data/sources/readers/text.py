"""`TextFile`, through which all text formats are read, and the reader of files that are one document each."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ulysft.data.sources import records
from ulysft.data.sources.byte_streams import BUFFER_BYTES, decompressed, open_bytes, open_raw
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.readers.encoding import UndecodableText, encoding_of
from ulysft.data.sources.records import BadRecord, Record, too_large
from ulysft.errors import UserError
from ulysft.migrations import Format1Decoder

# The first bytes of files that get mistaken for text, each with what the file is and what to do about it.
NOT_TEXT = {
    b"PK\x03\x04": ("a zip archive or an Excel workbook", "Unpack it, or save the sheet as CSV."),
    b"\xd0\xcf\x11\xe0": ("an Excel workbook", "Save the sheet as CSV."),
    b"%PDF-": ("a PDF", "Extract its text first."),
    b"PAR1\x15": ("a Parquet file", "Rename it to end in .parquet."),
    b"version https://git-lfs": ("a Git LFS pointer, not the data", "Run `git lfs pull`."),
}
_SKIP_BLOCK_CHARS = 2**20


class TextFile:
    """Reads a text file in raw pieces, and keeps the `line` and `offset` at which a stream can resume.

    The offset is the total length of the raw pieces so far. `decode` turns a raw piece into text, so bytes that do
    not decode spoil only their own record.

    In UTF-8 and cp1252, a raw piece has one character (Latin-1) for each byte. Offsets then count bytes, and resuming
    is a seek. Other encodings may use ASCII's bytes inside a character, so their raw pieces are decoded already.
    """

    def __init__(self, source: SourceFile, stream: Any) -> None:
        self.source = source
        self.name = source.name
        self.line = 1
        self.offset = 0

        first_bytes = stream.peek(BUFFER_BYTES)[:BUFFER_BYTES]
        for magic, (description, hint) in NOT_TEXT.items():
            if first_bytes.startswith(magic):
                raise UserError(f"{source.name} is {description}.", hint)
        self.encoding = encoding_of(source, first_bytes)
        self.counts_bytes = self.encoding in ("utf-8", "cp1252")
        self._format_1_decoder = Format1Decoder() if source.began_in_format_1 and not source.encoding else None

        bom = "\ufeff".encode("utf-8" if self.counts_bytes else self.encoding, "ignore")
        self.bom_bytes = len(bom) if first_bytes.startswith(bom) else 0
        stream.read(self.bom_bytes)
        raw_encoding = "latin-1" if self.counts_bytes else self.encoding
        self._stream = io.TextIOWrapper(stream, raw_encoding, "surrogateescape", newline="")

    def readline(self) -> str:
        """Return the next raw line with its line ending, or an empty string at the end of the file."""
        raw = self._stream.readline(records.MAX_RECORD_BYTES + 1)
        if len(raw) > records.MAX_RECORD_BYTES:
            raise too_large(f"{self.name}:{self.line}")
        self.offset += len(raw)
        self.line += 1
        return raw

    def read(self, count: int) -> str:
        """Return up to `count` raw characters. This does not advance `line`."""
        raw = self._stream.read(count)
        self.offset += len(raw)
        return raw

    def skip_to(self, line: int, offset: int) -> None:
        """Move forward to a position that an earlier reading of the file had."""
        if offset <= self.offset:
            return
        if self.counts_bytes and self._stream.seekable():
            self._stream.seek(self.bom_bytes + offset)
        else:
            self.read_up_to(offset)
        self.line = line
        self.offset = offset

    def read_up_to(self, offset: int) -> None:
        """Read and discard all that lies before `offset`."""
        while self.offset < offset:
            if not self.read(min(_SKIP_BLOCK_CHARS, offset - self.offset)):
                break

    def decode(self, raw: str) -> str:
        """Turn a raw piece into text, or raise `UndecodableText`."""
        if raw.isascii():
            return raw
        try:
            if not self.counts_bytes:
                return raw.encode().decode()  # This fails on the bytes that "surrogateescape" has let through.
            if self._format_1_decoder:
                return self._format_1_decoder.decode(raw.encode("latin-1"))
            return raw.encode("latin-1").decode(self.encoding)
        except (UnicodeDecodeError, UnicodeEncodeError) as error:
            raise UndecodableText(error, self.encoding) from None

    def decode_leniently(self, raw: str) -> str:
        """Turn a raw piece into text, replacing what does not decode. This is for text that is not trained on."""
        if raw.isascii() or not self.counts_bytes:
            return raw.encode(errors="replace").decode()
        return raw.encode("latin-1").decode(self.encoding, "replace")


@contextmanager
def open_text(source: SourceFile) -> Iterator[TextFile]:
    with open_bytes(source) as stream:
        yield TextFile(source, stream)


def bytes_before(source: SourceFile, offset: int) -> int:
    """Estimate how many stored bytes hold a file's text up to `offset`. The file may be compressed, or in UTF-16."""
    with open_raw(source) as raw_stream, decompressed(raw_stream) as stream:
        file = TextFile(source, stream)
        if stream is raw_stream and file.counts_bytes:
            return file.bom_bytes + offset
        file.read_up_to(offset)
        return raw_stream.tell()


def read(reading: Reading) -> Iterator[Record]:
    """Yield the entire file as one record with a `text` field."""
    field_name = reading.columns.renamed.get("text", "text")
    with open_text(reading.file) as file:
        line = 1
        data: dict[str, Any] | BadRecord
        try:
            data = {field_name: read_document(file)}
        except UndecodableText as error:
            data = error
            line += error.lines_before
        except BadRecord as error:
            data = error
        yield Record(reading.file_index, line, 0, file.offset, data)


def read_document(file: TextFile) -> str:
    """Return all of a file's text, with Unix line endings."""
    text = file.read(records.MAX_RECORD_BYTES + 1)
    if len(text) > records.MAX_RECORD_BYTES:
        raise too_large(file.name)
    text = file.decode(text).replace("\r\n", "\n").replace("\r", "\n")
    if "\0" in text:
        raise BadRecord(
            "broken text", "The file holds NUL bytes, so it is not a text file.", "Remove the file from the data."
        )
    return text.rstrip()  # Editors add a last newline.
