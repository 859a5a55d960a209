"""A reader for each format. Its `read` gives records, and can begin again at any record that it gave.

Where a file can say more without being read through, the reader has an `Index(file, columns)` too, with `count()`,
`field_names()`, `token_counts()` and, for a file that is read in place, `ids(row)`. What it cannot say is None.
"""

import lzma
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any

from ulysft.data.sources.files import Reading, SourceFile, zstd
from ulysft.data.sources.records import Columns, Record
from ulysft.errors import UserError

# A format's reader is the module of its name, but for these.
_MODULES = {"json": "json_records", "csv": "tables", "parquet": "arrow", "feather": "arrow"}
# A damaged length in a file asks for more memory than there is.
_FAULTS = (OSError, EOFError, ValueError, MemoryError, NotImplementedError, zlib.error, lzma.LZMAError, zstd.ZstdError)


def read_records(
    files: list[SourceFile], columns: Columns, order: list[int] | None = None, line: int = 1, offset: int = 0
) -> Generator[Record, None, None]:
    """The records of the files numbered `order`, by default all. The first file is read from `line` and `offset`."""
    for number in range(len(files)) if order is None else order:
        with naming_faults(files[number]):
            yield from reader_of(files[number]).read(Reading(files[number], number, columns, line, offset))
        line, offset = 1, 0


def open_index(file: SourceFile, columns: Columns) -> Any:
    with naming_faults(file):
        return reader_of(file).Index(file, columns)


def reader_of(file: SourceFile) -> Any:
    # On demand: a process that only tokenizes should not wait for pyarrow.
    return import_module(f"{__name__}.{_MODULES.get(file.format, file.format)}")


@contextmanager
def naming_faults(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _FAULTS as error:
        if isinstance(error, OSError) and error.strerror:
            hint = "Check the file and your access to it."
            raise UserError(f"Cannot read {file.name}: {error.strerror}.", hint) from None
        reason = ascii(" ".join(str(error).split())[:200].rstrip("."))[1:-1]
        hint = "Copy or save it again."
        raise UserError(f"{file.name} is damaged, cut short or not what its name says: {reason}.", hint) from None
