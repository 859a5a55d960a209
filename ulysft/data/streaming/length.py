"""Counts or estimates the length of a stream without reading it through.

Throughout, `files` are the files that are counted, by the indexes that their records have.
"""

import numpy as np

from ulysft.config import Config
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.formats.field_names import CONVERSATION_FIELDS
from ulysft.data.formats.prompts import PromptBuilder
from ulysft.data.packing.documents import count_document_rows
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import open_index, reporting_read_errors
from ulysft.data.sources.readers.text import bytes_before
from ulysft.data.sources.records import Record

_FORMATS_WITH_INDEX = ("parquet", "arrow", "megatron", "mock")
# A record with one of these fields can make no row, or several.
_FIELDS_THAT_CHANGE_THE_COUNT = {"split", "qa", "qas", "rejected"}
_FIELDS_WITH_TURNS = {*CONVERSATION_FIELDS, "history"}


def count_rows(
    first_window: TokenCache, files: dict[int, SourceFile], config: Config, prompts: PromptBuilder
) -> int | None:
    """Count the rows of one pass from the files' indexes. Return None if those do not decide it."""
    data = config.data
    may_leave_out_records = data.bad_records == "skip" or data.min_length
    if may_leave_out_records or any(file.format not in _FORMATS_WITH_INDEX for file in files.values()):
        return None
    if config.get_task().cuts_documents:
        has_token_counts = all(file.in_place or file.format == "megatron" for file in files.values())
        if not has_token_counts or _count_records(first_window, files, config, prompts) is None:
            return None
        return _count_rows_of_cut_documents(first_window, files, config)
    # Unless each record fills a row, the rows depend on the tokens under these settings.
    if not _is_mock(files) and (data.packing or data.shares_between_records or data.overlong == "drop"):
        return None
    return _count_records(first_window, files, config, prompts)


def _is_mock(files: dict[int, SourceFile]) -> bool:
    """Whether all files are `mock:N`, each of whose records fills exactly one row."""
    return all(file.format == "mock" for file in files.values())


def _count_records(
    first_window: TokenCache, files: dict[int, SourceFile], config: Config, prompts: PromptBuilder
) -> int | None:
    """Count the stream's records. Return None if an index cannot tell, or if a record might not be one example."""
    is_mock = _is_mock(files)
    if not is_mock and first_window.table["part"].any():  # The template makes several examples of a conversation.
        return None
    total = 0
    for file in files.values():
        with reporting_read_errors(file):
            index = open_index(file)
            records = index.count()
            if records is None:
                return None
            names = [] if is_mock else index.field_names()
            fields = set(file.columns.find(names))
        is_log = "events" in names  # A log may hold several conversations.
        if fields & _FIELDS_THAT_CHANGE_THE_COUNT or is_log or file.columns.dotted_paths:
            return None
        if fields & _FIELDS_WITH_TURNS and _may_split_conversations(config, prompts):
            return None
        total += records
    return total


def _may_split_conversations(config: Config, prompts: PromptBuilder) -> bool:
    """Whether the chat template can make several examples of one conversation."""
    if config.began_in_format_1 or config.get_task().cuts_documents or not prompts.vocabulary.template_source:
        return False
    return prompts.chat.rewrites_earlier_turns()


def _count_rows_of_cut_documents(first_window: TokenCache, files: dict[int, SourceFile], config: Config) -> int | None:
    seq_len = config.data.seq_len or 0
    stride = config.data.stride or seq_len
    if stride == 1:  # Then a row whose one new token ends a document is left out.
        return None
    added_tokens = _tokens_added_to_each_document(first_window)
    if added_tokens is None:
        return None
    total_tokens = 0
    unpacked_rows = 0
    for file in files.values():
        token_counts = open_index(file).token_counts()
        if token_counts is None:
            return None
        lengths = token_counts.astype(np.int64) + added_tokens
        total_tokens += int(lengths.sum())
        unpacked_rows += int(count_document_rows(lengths, seq_len, stride).sum())
    return int(count_document_rows(total_tokens, seq_len, stride)) if config.data.packing else unpacked_rows


def _tokens_added_to_each_document(first_window: TokenCache) -> int | None:
    """Return how many of BOS and EOS each document of the first window lacked, or None if they do not all agree.

    An index does not say which documents lack them, so the later documents are taken to be like these.
    """
    table = first_window.table
    added_counts: set[int] = set()
    for file_index in np.unique(table["file"]).tolist():
        token_counts = open_index(first_window.files[file_index]).token_counts()
        if token_counts is None:
            return None
        entries = table[table["file"] == file_index]
        added_counts.update(np.unique(entries["length"] - token_counts[entries["line"] - 1]).tolist())
    return added_counts.pop() if len(added_counts) == 1 else None


def share_of_source(files: dict[int, SourceFile], first_records: list[Record]) -> float:
    """Estimate the share of the source's bytes that lie up to the end of its `first_records`."""
    last_record = first_records[-1]
    last_file = files[last_record.file]
    finished_files = {record.file for record in first_records} - {last_record.file}
    bytes_read = float(sum(files[file_index].size for file_index in finished_files))
    with reporting_read_errors(last_file):
        record_count = open_index(last_file).count() if last_file.format in _FORMATS_WITH_INDEX else None
        if last_file.is_document:
            bytes_read += last_file.size
        elif last_file.is_text:
            bytes_read += bytes_before(last_file, last_record.offset + last_record.size)
        elif record_count:
            bytes_read += last_file.size * last_record.line / record_count
        else:  # This is Arrow that cannot be mapped. A record takes about as many bytes in the file as in memory.
            record_bytes = sum(record.size for record in first_records if record.file == last_record.file)
            bytes_read += min(last_file.size, record_bytes)
    return bytes_read / max(bytes_read, sum(file.size for file in files.values()))
