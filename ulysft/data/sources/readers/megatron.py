"""Megatron-LM's `.bin` and `.idx`. A record is a document, whose sentences are joined; its `line` counts from 1.

The index holds a header, each sequence's length (int32), each one's byte offset in the `.bin` (int64), and the
number of the sequence at which each document begins (int64).
"""

import struct
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ulysft.data.sources import records
from ulysft.data.sources.files import Reading, SourceFile, open_bytes
from ulysft.data.sources.records import BadRecord, Columns, Record, too_large
from ulysft.errors import UserError

_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type, sequences, document boundaries
_MAGIC = b"MMIDIDX\x00\x00"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Index:
    """Nothing here is as long as the index, but for what is mapped from the file."""

    def __init__(self, file: SourceFile, columns: Columns) -> None:
        self.file, self.name = file, file.index.name
        raw = self._bytes()
        if len(raw) < _HEADER.size or raw[:9].tobytes() != _MAGIC:
            raise UserError(f"{self.name} is not a Megatron index.", "Write it with Megatron-LM's preprocess_data.py.")
        _, version, code, sequences, boundaries = _HEADER.unpack(raw[: _HEADER.size].tobytes())
        if version != 1 or code not in _TYPES:
            problem = f"{self.name} has version {version} and type code {code}, not version 1 with whole numbers."
            raise UserError(problem, "Write it again with Megatron-LM's preprocess_data.py.")
        extra = len(raw) - (_HEADER.size + 12 * sequences + 8 * boundaries)
        if extra:
            raise self._damaged("holds multimodal data" if extra == sequences else "is cut short or damaged")
        self.dtype = np.dtype(_TYPES[code])
        self.lengths = np.frombuffer(raw, "<i4", sequences, _HEADER.size)
        self.offsets = np.frombuffer(raw, "<i8", sequences, _HEADER.size + 4 * sequences)
        self.starts = np.frombuffer(raw, "<i8", boundaries, _HEADER.size + 12 * sequences)
        if boundaries < 2:  # written without documents: each sequence is one
            self.starts = np.arange(sequences + 1)
        elif self.starts[-1] < sequences:  # the last document was never ended
            self.starts = np.append(self.starts, sequences)
        if self.starts[0] != 0 or self.starts[-1] != sequences:
            raise self._damaged("is damaged")
        size = int(self.offsets[-1]) + int(self.lengths[-1]) * self.dtype.itemsize if sequences else 0
        if size != file.size:
            raise self._damaged(f"describes {size:,} bytes, but {file.name} has {file.size:,}")

    def count(self) -> int:
        return len(self.starts) - 1

    def field_names(self) -> list[str]:
        return ["token_ids"]

    def token_counts(self) -> np.ndarray:
        return np.diff(np.append(self.offsets, self.file.size)[self.starts]) // self.dtype.itemsize

    def ids(self, row: int) -> np.ndarray:
        return self._mapped[slice(*self.span(row))].view(self.dtype)

    @cached_property
    def _mapped(self) -> np.ndarray:
        return np.asarray(np.memmap(self.file.url, np.uint8, "r"))

    def span(self, document: int) -> tuple[int, int]:
        """Its bytes in the `.bin`."""
        first, stop = self.starts[document : document + 2].tolist()
        if not 0 <= first <= stop <= len(self.offsets):
            raise self._damaged(f"is damaged at document {document + 1:,}")
        low, high = (int(self.offsets[at]) if at < len(self.offsets) else self.file.size for at in (first, stop))
        tokens = int(self.lengths[first]) if stop == first + 1 else int(self.lengths[first:stop].sum(dtype=np.int64))
        if not 0 <= low <= high <= self.file.size or high - low != tokens * self.dtype.itemsize:
            raise self._damaged(f"is damaged at document {document + 1:,}")
        return low, high

    def _bytes(self) -> np.ndarray:
        index = self.file.index
        with open_bytes(index) as stream:
            if index.is_local and stream.read(1):
                return np.asarray(np.memmap(index.url, np.uint8, "r"))
            return np.frombuffer(stream.read(), np.uint8)

    def _damaged(self, fault: str) -> UserError:
        return UserError(f"{self.name} {fault}.", "Copy or write both the .bin and the .idx again, from text alone.")


def read(reading: Reading) -> Iterator[Record]:
    index, name = Index(reading.file, reading.columns), reading.columns.renamed.get("token_ids", "token_ids")
    with open_bytes(reading.file) as stream:
        for document in range(reading.line - 1, index.count()):
            low, high = index.span(document)
            if high - low > records.MAX_RECORD_BYTES:
                raise too_large(f"{reading.file.name}:{document + 1}")
            stream.seek(low)
            ids = np.frombuffer(stream.read(high - low), index.dtype)
            data = {name: ids} if len(ids) else BadRecord("empty answer", "The document has no tokens.", "Remove it.")
            yield Record(reading.number, document + 1, 0, 4 * len(ids), data)
