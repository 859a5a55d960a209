"""Reads files as documents whatever their extensions, as `data.documents` asks: each by itself, or joined."""

import json
import posixpath
import re
from collections.abc import Iterator

from ulysft.data.sources import records
from ulysft.data.sources.byte_streams import BUFFER_BYTES, open_bytes, open_raw
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.readers import reporting_read_errors
from ulysft.data.sources.readers.text import NOT_TEXT, TextFile, read_document
from ulysft.data.sources.records import BINARY_FILE_REASON, EMPTY_FILE_REASON, BadRecord, Record, too_large

_ENCODINGS_WITH_BOM = ("utf-16", "utf-32")  # Their text has NUL bytes, which otherwise show that a file is binary.
_JSON_LINES = re.compile(r'\{ ?"[^\n]*\}\n\{ ?"')


def read(reading: Reading) -> Iterator[Record]:
    """Yield a file's document, or the reason why it has none.

    For a repository, there is first a record for each file that is left out, and then the document of all the others.
    """
    file = reading.file
    if not file.members:
        yield _make_record(reading, 1, file.path_in_repository, _read_text_or_drop_reason(file))
        return

    sections = []
    characters = 0
    for number, member in enumerate(file.members, 1):
        text = _read_text_or_drop_reason(member)
        if isinstance(text, str):
            sections.append(f"File: {member.path_in_repository}\n{text}")
            characters += len(text)
        elif number >= reading.line:
            yield _make_record(reading, number, member.path_in_repository, text)
        if characters > records.MAX_RECORD_BYTES:
            raise too_large(file.name)
    if sections:
        yield _make_record(reading, len(file.members) + 1, posixpath.basename(file.url), "\n\n".join(sections))


def _make_record(reading: Reading, line: int, path: str, text: str | BadRecord) -> Record:
    if isinstance(text, BadRecord):
        return Record(reading.file_index, line, 0, 0, text)
    if reading.file.options.transform:
        fields = {"text": text, "path": path}
    else:
        fields = {reading.columns.renamed.get("text", "text"): text}
    return Record(reading.file_index, line, 0, len(text), fields)


def _read_text_or_drop_reason(file: SourceFile) -> str | BadRecord:
    """Return a file's text, or the reason for leaving it out."""
    # Only a name such as notes.txt.gz asks for unpacking. Any other archive is just a binary file.
    open_file = open_bytes if file.compressed else open_raw
    with reporting_read_errors(file), open_file(file) as stream:
        first_bytes = stream.peek(BUFFER_BYTES)[:BUFFER_BYTES]  # type: ignore[attr-defined]
        if _is_binary(first_bytes, file):
            return BadRecord(BINARY_FILE_REASON, "The file does not hold text.", "")
        try:
            text = read_document(TextFile(file, stream))
        except BadRecord as fault:
            return fault
        except UnicodeError:  # Its first bytes only looked like the byte-order mark of UTF-16 or UTF-32.
            return BadRecord(BINARY_FILE_REASON, "The file does not hold text.", "")
    if not text:
        return BadRecord(EMPTY_FILE_REASON, "The file is empty.", "")
    if file.options.data.documents == "auto" and _JSON_LINES.match(text):
        hint = "If it holds records, rename it to end in .jsonl. To train on it as it is, set data.documents=files."
        return BadRecord("no known shape", "The file looks like JSON Lines, and not like a document.", hint)
    return text


def _is_binary(first_bytes: bytes, file: SourceFile) -> bool:
    """Tell a binary file as Git does, by a NUL byte near its beginning, or else by a signature such as a PDF's."""
    is_wide_text = json.detect_encoding(first_bytes) in _ENCODINGS_WITH_BOM
    if is_wide_text or (file.encoding or "").startswith(_ENCODINGS_WITH_BOM):
        return False
    return b"\0" in first_bytes or first_bytes.startswith(tuple(NOT_TEXT))
