"""The encoding of a text file: Unicode, unless `data.encoding` names another. No code page is ever guessed."""

import codecs
import json
from functools import lru_cache, partial
from typing import Any

from ulysft.data.sources.byte_streams import BUFFER_BYTES, open_bytes
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import BadRecord
from ulysft.errors import UserError

# `json.detect_encoding` returns one of these for a file that begins with a byte-order mark.
_ENCODINGS_WITH_BOM = ("utf-8-sig", "utf-16", "utf-32")


class UndecodableText(BadRecord):
    """A record holds bytes that are not valid in the file's encoding."""

    def __init__(self, error: UnicodeDecodeError | UnicodeEncodeError, encoding: str) -> None:
        excerpt = error.object[max(0, error.start - 20) : error.start + 10]
        hint = "Save the file as UTF-8, or set data.encoding to its encoding, as in data.encoding=cp1252."
        super().__init__("broken text", f"The text is not valid {encoding}, near {excerpt!r}.", hint)
        valid_part = error.object[: error.start]
        self.lines_before = valid_part.count("\n") if isinstance(valid_part, str) else valid_part.count(b"\n")

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel to the tokenizing processes as a plain `BadRecord`, whose constructor takes `args`."""
        return BadRecord, self.args


def encoding_of(file: SourceFile, first_bytes: bytes) -> str:
    """Return the codec of a text file. A byte-order mark overrides a code page in `data.encoding`."""
    unicode_encoding = json.detect_encoding(first_bytes)
    if file.encoding and (file.encoding.startswith("utf") or file.began_in_format_1):
        return file.encoding
    if not file.encoding or unicode_encoding in _ENCODINGS_WITH_BOM:
        return unicode_encoding.removesuffix("-sig")
    _require_not_utf8(file)
    return file.encoding


@lru_cache(maxsize=1)  # A reader opens its file several times in a row.
def _require_not_utf8(file: SourceFile) -> None:
    """Refuse to read UTF-8 as a code page, which would decode without an error and garble the letters.

    A file that really is in a code page is read only up to its first accented letter.
    """
    is_ascii = True
    with open_bytes(file) as stream:
        blocks = iter(partial(stream.read, BUFFER_BYTES), b"")
        try:
            for text in codecs.iterdecode(blocks, "utf-8"):
                is_ascii &= text.isascii()
        except UnicodeDecodeError:
            return
    if not is_ascii:
        problem = f"{file.name} is valid UTF-8, so data.encoding={file.encoding} would garble its non-ASCII characters."
        raise UserError(problem, "Save all the files as UTF-8, and remove data.encoding.")
