"""How long a stream is, without reading it."""

from __future__ import annotations

from typing import Any

import numpy as np

from ulysft.config import Config
from ulysft.data.batching.rows import document_rows
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import naming_faults, reader_of
from ulysft.data.sources.readers.text import bytes_before
from ulysft.data.sources.records import Record
from ulysft.data.store.table import Store

_INDEXED = ("parquet", "arrow", "megatron", "mock")


def count_rows(first: Store, config: Config) -> int | None:
    """The rows of one pass, where the files' indexes decide them. `first` is the stream's first window."""
    data, files = config.data, first.files
    if data.bad_records == "skip" or any(file.format not in _INDEXED for file in files):
        return None
    if config.task == "pretrain" and not all(file.in_place or file.format == "megatron" for file in files):
        return None
    whole_rows = all(file.format == "mock" for file in files)
    if config.task != "pretrain" and not whole_rows and (data.packing or data.share_context or data.overlong == "drop"):
        return None
    records = 0
    for file in files:
        if (count := _ask(file, "count_records")) is None:
            return None
        # These fields can make a record no row, or several.
        if not whole_rows and first.columns.find(_ask(file, "field_names")).keys() & {"split", "qa", "rejected"}:
            return None
        records += count
    return _pretraining_rows(first, config) if config.task == "pretrain" else records


def _pretraining_rows(first: Store, config: Config) -> int | None:
    """An index does not say which documents lack BOS or EOS. If the first window's all agree, the rest are taken to."""
    seq_len, table = config.data.seq_len or 0, first.table
    stride = config.data.stride or seq_len
    if stride == 1:  # then a row whose one new token ends a document is left out
        return None
    added: set[int] = set()
    for number in np.unique(table["file"]).tolist():
        if (lengths := _ask(first.files[number], "token_counts", first.columns)) is None:
            return None
        seen = table[table["file"] == number]
        added.update(np.unique(seen["length"] - lengths[seen["line"] - 1]).tolist())
    if len(added) != 1:
        return None
    tokens = rows = 0
    for file in first.files:
        if (lengths := _ask(file, "token_counts", first.columns)) is None:
            return None
        lengths = lengths.astype(np.int64) + min(added)
        tokens, rows = tokens + int(lengths.sum()), rows + int(document_rows(lengths, seq_len, stride).sum())
    return int(document_rows(tokens, seq_len, stride)) if config.data.packing else rows


def share_of_source(files: list[SourceFile], records: list[Record]) -> float:
    """About how much of the source's bytes lie up to the end of `records`, which are its first."""
    last = records[-1]
    file = files[last.file]
    read = float(sum(files[number].size for number in {record.file for record in records} - {last.file}))
    if file.format in ("json", "csv", "text"):
        with naming_faults(file):
            read += bytes_before(file, last.offset + last.size)
    elif file.format in _INDEXED and (count := _ask(file, "count_records")):
        read += file.size * last.line / count
    else:  # Arrow that cannot be mapped: a row takes about as many bytes there as here
        read += min(file.size, sum(record.size for record in records if record.file == last.file))
    return read / max(read, sum(one.size for one in files))


def _ask(file: SourceFile, question: str, *arguments: Any) -> Any:
    with naming_faults(file):
        return getattr(reader_of(file), question)(file, *arguments)
