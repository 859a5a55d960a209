"""Reads Megatron-LM's `.bin` and `.idx` files.

A record is a document, whose sequences (sentences) are joined. Its `line` is the document's number, from 1.

The index holds a header, each sequence's length (int32), each sequence's byte offset in the `.bin` (int64), and the
number of the sequence at which each document begins (int64).
"""

import struct
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from ulysft.data.sources import records
from ulysft.data.sources.byte_streams import open_bytes
from ulysft.data.sources.files import Reading, SourceFile
from ulysft.data.sources.records import BYTES_PER_TOKEN, BadRecord, Record, too_large
from ulysft.errors import UserError

# The header holds the magic, the version, the type code, and the numbers of sequences and of document boundaries.
_HEADER = struct.Struct("<9sQBQQ")
_MAGIC = b"MMIDIDX\x00\x00"
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Index:
    """Checks a `.idx` file, and locates documents with it. A local index is mapped, and not copied into memory."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._index_name = file.megatron_index.name
        raw = _load_bytes(file.megatron_index)
        self.dtype, sequence_count, boundary_count = self._parse_header(raw)

        offsets_start = _HEADER.size + 4 * sequence_count
        boundaries_start = offsets_start + 8 * sequence_count
        extra_bytes = len(raw) - (boundaries_start + 8 * boundary_count)
        if extra_bytes:
            # A multimodal index ends with one more byte for each sequence.
            raise self._damaged(
                "holds multimodal data" if extra_bytes == sequence_count else "is incomplete or damaged"
            )
        self._lengths = np.frombuffer(raw, "<i4", sequence_count, _HEADER.size)
        self._offsets = np.frombuffer(raw, "<i8", sequence_count, offsets_start)
        self._boundaries = np.frombuffer(raw, "<i8", boundary_count, boundaries_start)
        if boundary_count < 2:  # The index was written without documents, so each sequence is one.
            self._boundaries = np.arange(sequence_count + 1)
        elif self._boundaries[-1] < sequence_count:  # The last document was never ended.
            self._boundaries = np.append(self._boundaries, sequence_count)
        if self._boundaries[0] != 0 or self._boundaries[-1] != sequence_count:
            raise self._damaged("is damaged")

        bin_size = int(self._offsets[-1]) + int(self._lengths[-1]) * self.dtype.itemsize if sequence_count else 0
        if bin_size != file.size:
            raise self._damaged(f"describes {bin_size:,} bytes, but {file.name} has {file.size:,}")

    def count(self) -> int:
        return len(self._boundaries) - 1

    def field_names(self) -> list[str]:
        return ["token_ids"]

    def token_counts(self) -> np.ndarray:
        document_offsets = np.append(self._offsets, self._file.size)[self._boundaries]
        return np.diff(document_offsets) // self.dtype.itemsize

    def ids(self, row: int) -> np.ndarray:
        start, stop = self.byte_range(row)
        return self._mapped_bin[start:stop].view(self.dtype)

    def byte_range(self, document: int) -> tuple[int, int]:
        """Return where a document starts and stops in the `.bin`, after checking that against its lengths."""
        first_sequence, stop_sequence = self._boundaries[document : document + 2].tolist()
        if not 0 <= first_sequence <= stop_sequence <= len(self._offsets):
            raise self._damaged(f"is damaged at document {document + 1:,}")
        start = self._offset_of(first_sequence)
        stop = self._offset_of(stop_sequence)
        if stop_sequence == first_sequence + 1:  # This is the usual case, and indexing is much faster than a sum.
            token_count = int(self._lengths[first_sequence])
        else:
            token_count = int(self._lengths[first_sequence:stop_sequence].sum(dtype=np.int64))
        if not 0 <= start <= stop <= self._file.size or stop - start != token_count * self.dtype.itemsize:
            raise self._damaged(f"is damaged at document {document + 1:,}")
        return start, stop

    def _offset_of(self, sequence: int) -> int:
        return int(self._offsets[sequence]) if sequence < len(self._offsets) else self._file.size

    @cached_property
    def _mapped_bin(self) -> np.ndarray:
        return np.asarray(np.memmap(self._file.url, np.uint8, "r"))

    def _parse_header(self, raw: np.ndarray) -> tuple[np.dtype, int, int]:
        """Return the tokens' dtype, the number of sequences and the number of document boundaries."""
        header = raw[: _HEADER.size].tobytes()
        if len(header) < _HEADER.size or not header.startswith(_MAGIC):
            hint = "Write it with Megatron-LM's preprocess_data.py."
            raise UserError(f"{self._index_name} is not a Megatron index.", hint)
        _, version, type_code, sequence_count, boundary_count = _HEADER.unpack(header)
        if version != 1 or type_code not in _DTYPE_BY_CODE:
            raise UserError(
                f"{self._index_name} has version {version} and type code {type_code}, but ulysft reads only version 1 "
                "with integer token ids.",
                "Write it again with Megatron-LM's preprocess_data.py.",
            )
        return np.dtype(_DTYPE_BY_CODE[type_code]), sequence_count, boundary_count

    def _damaged(self, problem: str) -> UserError:
        hint = "Copy both the .bin and the .idx file again, or regenerate them from text-only data."
        return UserError(f"{self._index_name} {problem}.", hint)


def _load_bytes(file: SourceFile) -> np.ndarray:
    """Map a local file, or download a remote one."""
    with open_bytes(file) as stream:
        if file.is_local and stream.read(1):  # An empty file cannot be mapped.
            return np.asarray(np.memmap(file.url, np.uint8, "r"))
        return np.frombuffer(stream.read(), np.uint8)


def read(reading: Reading) -> Iterator[Record]:
    """Yield a record with a `token_ids` field for each document."""
    index = Index(reading.file)
    field_name = reading.columns.renamed.get("token_ids", "token_ids")
    with open_bytes(reading.file) as stream:
        for document in range(reading.line - 1, index.count()):
            start, stop = index.byte_range(document)
            if stop - start > records.MAX_RECORD_BYTES:
                raise too_large(f"{reading.file.name}:{document + 1}")
            stream.seek(start)
            ids = np.frombuffer(stream.read(stop - start), index.dtype)
            data: dict[str, np.ndarray] | BadRecord = {field_name: ids}
            if len(ids) == 0:
                data = BadRecord("empty answer", "The document has no tokens.", "Remove the document.")
            yield Record(reading.file_index, document + 1, 0, BYTES_PER_TOKEN * len(ids), data)
