"""A reader for each format. All give records, and can begin again at any record that they gave."""

from __future__ import annotations

import lzma
import zlib
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, Protocol

import numpy as np
from zstandard import ZstdError

from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import Columns, Record
from ulysft.errors import UserError

_MODULES = {
    "json": "json_records",
    "csv": "tables",
    "text": "text",
    "parquet": "arrow",
    "arrow": "arrow",
    "feather": "arrow",
    "megatron": "megatron",
    "mock": "mock",
}
# A damaged length in a file asks for more memory than there is.
_FAULTS = (OSError, EOFError, ValueError, MemoryError, NotImplementedError, zlib.error, lzma.LZMAError, ZstdError)


class TokenFile(Protocol):
    def ids(self, row: int) -> np.ndarray: ...


def read_records(
    files: list[SourceFile], columns: Columns, order: list[int] | None = None, line: int = 1, offset: int = 0
) -> Generator[Record, None, None]:
    """The records of the files numbered `order`, by default all. The first file is read from `line` and `offset`."""
    for number in range(len(files)) if order is None else order:
        with naming_faults(files[number]):
            yield from reader_of(files[number]).read(Reading(files[number], number, columns, line, offset))
        line, offset = 1, 0


def open_tokens(file: SourceFile, columns: Columns) -> TokenFile:
    """The ids of a file that is read in place."""
    with naming_faults(file):
        return reader_of(file).open_tokens(file, columns)


def reader_of(file: SourceFile) -> Any:
    # On demand: a process that only tokenizes should not wait for pyarrow.
    return import_module(f"{__name__}.{_MODULES[file.format]}")


@contextmanager
def naming_faults(file: SourceFile) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except _FAULTS as error:
        if isinstance(error, OSError) and error.strerror:
            raise UserError(
                f"Cannot read {file.name}: {error.strerror}. Check the file and your access to it."
            ) from None
        reason = ascii(" ".join(str(error).split())[:200].rstrip("."))[1:-1]
        raise UserError(
            f"{file.name} is damaged, cut short or not what its name says: {reason}. Copy or save it again."
        ) from None
