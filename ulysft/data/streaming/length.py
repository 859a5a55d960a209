"""How long a stream is, without reading it."""

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.formats.pairs import CONVERSATIONS
from ulysft.data.formats.prompts import Prompts
from ulysft.data.packing.documents import document_rows
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import naming_faults, open_index
from ulysft.data.sources.readers.text import bytes_before
from ulysft.data.sources.records import Columns, Record

_INDEXED = ("parquet", "arrow", "megatron", "mock")
_NOT_ONE_ROW = {"split", "qa", "qas", "rejected"}  # These fields can make a record no row, or several.
_WITH_TURNS = {*CONVERSATIONS, "history"}


def count_rows(first: TokenCache, config: Config, prompts: Prompts) -> int | None:
    """The rows of one pass, where the files' indexes decide them. `first` is the stream's first window."""
    data, files = config.data, first.files
    if data.bad_records == "skip" or any(file.format not in _INDEXED for file in files):
        return None
    whole_rows, cuts = all(file.format == "mock" for file in files), config.get_task().cuts_documents
    if cuts and not all(file.in_place or file.format == "megatron" for file in files):
        return None
    if not cuts and not whole_rows and (data.packing or data.share_context or data.overlong == "drop"):
        return None
    if not whole_rows and first.table["part"].any():  # the template makes several examples of a conversation
        return None
    records = 0
    for file in files:
        with naming_faults(file):
            count = (index := open_index(file, first.source_columns)).count()
            if count is None:
                return None
            fields = set() if whole_rows else first.source_columns.find(index.field_names()).keys()
        if fields & _NOT_ONE_ROW or (fields & _WITH_TURNS and _may_split_conversations(config, prompts)):
            return None
        records += count
    return _cut_rows(first, config) if cuts else records


def _may_split_conversations(config: Config, prompts: Prompts) -> bool:
    if config.began_in_format_1 or config.get_task().cuts_documents or not prompts.vocabulary.template:
        return False
    return prompts.chat.rewrites_earlier_turns()


def _cut_rows(first: TokenCache, config: Config) -> int | None:
    """An index does not say which documents lack BOS or EOS. If the first window's all agree, the rest are taken to."""
    seq_len, table = config.data.seq_len or 0, first.table
    stride = config.data.stride or seq_len
    if stride == 1:  # then a row whose one new token ends a document is left out
        return None
    added: set[int] = set()
    for number in np.unique(table["file"]).tolist():
        if (lengths := open_index(first.files[number], first.source_columns).token_counts()) is None:
            return None
        seen = table[table["file"] == number]
        added.update(np.unique(seen["length"] - lengths[seen["line"] - 1]).tolist())
    if len(added) != 1:
        return None
    tokens = rows = 0
    for file in first.files:
        if (lengths := open_index(file, first.source_columns).token_counts()) is None:
            return None
        lengths = lengths.astype(np.int64) + min(added)
        tokens, rows = tokens + int(lengths.sum()), rows + int(document_rows(lengths, seq_len, stride).sum())
    return int(document_rows(tokens, seq_len, stride)) if config.data.packing else rows


def share_of_source(files: list[SourceFile], columns: Columns, records: list[Record]) -> float:
    """About how much of the source's bytes lie up to the end of `records`, which are its first."""
    last = records[-1]
    file = files[last.file]
    read = float(sum(files[number].size for number in {record.file for record in records} - {last.file}))
    with naming_faults(file):
        if file.is_text:
            read += bytes_before(file, last.offset + last.size)
        elif file.format in _INDEXED and (count := open_index(file, columns).count()):
            read += file.size * last.line / count
        else:  # Arrow that cannot be mapped: a row takes about as many bytes there as here
            read += min(file.size, sum(record.size for record in records if record.file == last.file))
    return read / max(read, sum(one.size for one in files))
