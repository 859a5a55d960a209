"""Reads the records of source files. Each file format has a reader, which is a module of this package.

A reader's `read(reading)` yields records, and can begin again at any record that it has yielded.

If a format can tell more about a file without reading it through, its reader also has a class `Index(file)`,
with `count()`, `field_names()`, `token_counts()` and, for a file that is read in place, `ids(row)`. A method returns
None for what it cannot tell.
"""

import lzma
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ulysft.data.sources.byte_streams import zstd
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import Record
from ulysft.errors import UserError

# A format's reader is the module of the same name, unless it is listed here.
_READER_MODULES = {
    "json": "json_records",
    "csv": "tables",
    "parquet": "arrow",
    "feather": "arrow",
    "repository": "document",
}
# What the libraries raise for an unreadable or damaged file. A damaged length can ask for more memory than there is.
_READ_ERRORS = (
    OSError,
    EOFError,
    ValueError,
    MemoryError,
    NotImplementedError,
    zlib.error,
    lzma.LZMAError,
    zstd.ZstdError,
)
_MAX_REASON_CHARS = 200


def read_records(
    files: list[SourceFile], order: list[int] | None = None, line: int = 1, offset: int = 0
) -> Generator[Record, None, None]:
    """Yield the records of the files whose indexes are in `order`, which by default is all of them.

    The first of these files is read from the record at `line` and `offset`, and the others from their beginning.
    """
    for file_index in range(len(files)) if order is None else order:
        file = files[file_index]
        with reporting_read_errors(file):
            yield from _import_reader(file).read(Reading(file, file_index, line, offset))
        line = 1
        offset = 0


def open_index(file: SourceFile) -> Any:
    """Return the `Index` of a file whose format has one."""
    with reporting_read_errors(file):
        return _import_reader(file).Index(file)


@contextmanager
def reporting_read_errors(file: SourceFile) -> Iterator[None]:
    """Turn the errors of reading a file into a `UserError` that names it."""
    try:
        yield
    except UserError:
        raise
    except _READ_ERRORS as error:
        if isinstance(error, OSError) and error.strerror:
            hint = "Check that the file exists, and that you have permission to read it."
            raise UserError(f"Cannot read {file.name}: {error.strerror}.", hint) from None
        one_line = " ".join(str(error).split())[:_MAX_REASON_CHARS].rstrip(".")
        reason = ascii(one_line)[1:-1]  # The library's message may quote the file's bytes.
        hint = "Copy or save the file again."
        raise UserError(
            f"{file.name} is damaged, incomplete, or not in the format that its extension says: {reason}.", hint
        ) from None


def _import_reader(file: SourceFile) -> Any:
    """Import a reader only when it is needed, so that a process that only tokenizes does not wait for pyarrow."""
    return import_module(f"{__name__}.{_READER_MODULES.get(file.format, file.format)}")
