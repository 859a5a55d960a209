"""Reads some files of a stream: one window of records at a time is tokenized, packed and shuffled in memory."""

import math
from collections import Counter
from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.cache.chunks import Chunk, join_chunks
from ulysft.data.cache.encoder import Encoder, batch_bytes, batch_records
from ulysft.data.cache.parallel import map_in_order
from ulysft.data.cache.token_cache import Drop, TokenCache
from ulysft.data.cache.tree import as_tree
from ulysft.data.packing import sharing
from ulysft.data.packing.documents import count_full_rows
from ulysft.data.packing.order import Row, shuffled
from ulysft.data.row_plan import UNUSED, RowPlan, plan_rows
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import TRAIN, Record
from ulysft.data.streaming import length
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained

# A window ends when its records reach the larger of two sizes, or when it has WINDOW_RECORDS of them.
WINDOW_BYTES = 2**23
WINDOW_BYTES_A_TOKEN = 64 * 4  # For each token of data.seq_len. That is about 64 rows, at 4 bytes a token.
WINDOW_RECORDS = 2**16


# A place in a stream, from which reading can resume. It is a part of the position that a checkpoint stores.
Place = dict[str, Any]


class Cursor(NamedTuple):
    """Where a window begins. The names of these fields are keys of a stream's stored position."""

    epoch: int = 0  # The number of finished passes over the files.
    window: int = 0
    file: int = 0  # An index into this pass's order of files.
    line: int = 1
    offset: int = 0
    carried: int = 0  # The window opens with this many records that the window before it has left unfinished.
    begin: int | None = None  # The token of those at which the next row begins. None until a row has been cut.


class Window(NamedTuple):
    """Consecutive records of a stream, as a token cache in memory with the plan of its rows."""

    cursor: Cursor
    cache: TokenCache
    row_plan: RowPlan
    stop_token_ids: set[int]
    drops: list[Drop]
    used_tokenizer: bool
    records: list[Record]  # Their data is removed, so they only give places and sizes.
    is_last: bool
    unused: Counter[str]  # This and `notes` are as in a `Chunk`.
    notes: Counter[str]

    @property
    def digest(self) -> str:
        """A hash of the window's examples."""
        return xxhash.xxh3_64_hexdigest(self.cache.table["digest"].tobytes())


def start_of_pass(passes_done: int) -> Place:
    return Cursor(passes_done)._asdict() | {"row": 0}


class WindowReader:
    """Reads the encoder's files that have the given indexes. `first_window` is their first window that has a row."""

    def __init__(self, encoder: Encoder, config: Config, pretrained: Pretrained, file_indexes: list[int]) -> None:
        self.encoder = encoder
        self.config = config
        self.pretrained = pretrained
        self.file_indexes = file_indexes
        self.seq_len = config.data.seq_len or 0
        self.window_bytes = max(WINDOW_BYTES, WINDOW_BYTES_A_TOKEN * self.seq_len)
        self._stride = config.data.stride or self.seq_len
        self._joins_documents = encoder.task.cuts_documents and config.data.packing
        self._has_transform = any(encoder.files[index].options.transform for index in file_indexes)
        # Reading one window now shows a wrong marker or record format before the weights load.
        self.first_window = self._first_window_with_rows()

    @cached_property
    def rows(self) -> int | None:
        """The number of rows in a pass, if that can be told without reading all of the files."""
        if self.first_window.is_last and self.first_window.cursor.window == 0:
            return self.first_window.row_plan.train.size
        if self._has_transform:
            return None
        prompts = self.encoder.parsers[self.file_indexes[0]].record_parser.prompts
        return length.count_rows(self.first_window.cache, self._files, self.config, prompts)

    @cached_property
    def estimated_rows(self) -> int:
        """The number of rows in a pass, or else an estimate from the share of the files in the first window."""
        if self.rows is not None:
            return self.rows
        window = self.first_window
        rows = window.row_plan.train.size
        if self._joins_documents:
            rows = window.cache.table["length"].sum() / self._stride
        return math.ceil(rows / length.share_of_source(self._files, window.records))

    def rows_of_pass(self, place: Place, report: Callable[[Window], None]) -> Generator[tuple[Row, Place], None, None]:
        """Yield the rows from `place` to the end of its pass, each with the place at which to resume after it.

        `report` is called with each window before its first row is used.
        """
        cursor = Cursor(*(place[name] for name in Cursor._fields))
        rows_to_skip = place["row"]
        with closing(_read_ahead(self._windows(cursor, self._file_order(cursor.epoch)))) as windows:
            for window in windows:
                window_place: Place = window.cursor._asdict()
                if self._has_transform:
                    window_place["digest"] = window.digest
                if not rows_to_skip:
                    report(window)
                elif place.get("digest") != window_place.get("digest"):
                    raise self._changed_transform_error(window)
                rows = window.row_plan.train
                order = shuffled(rows.size, self.config.shuffle_seed, window.cursor.epoch, window.cursor.window)
                for rows_done, index in enumerate(order[rows_to_skip:].tolist(), rows_to_skip + 1):
                    yield Row.from_rows(window.cache, rows, index), window_place | {"row": rows_done}
                rows_to_skip = 0

    def windows_in_file_order(self) -> Generator[Window, None, None]:
        """Yield windows in which every example appears once."""
        return self._windows(Cursor(), self.file_indexes, carry=False)

    @property
    def _files(self) -> dict[int, SourceFile]:
        return {index: self.encoder.files[index] for index in self.file_indexes}

    def _file_order(self, passes_done: int) -> list[int]:
        order = shuffled(len(self.file_indexes), self.config.shuffle_seed, passes_done)
        return [self.file_indexes[index] for index in order.tolist()]

    def _first_window_with_rows(self) -> Window:
        drops: list[Drop] = []
        with closing(self._windows(Cursor(), self._file_order(0))) as windows:
            for window in windows:
                if window.row_plan.train.size:
                    return window
                drops += window.drops
        drop_counts = Counter(drop.reason for drop in drops)
        raise self.encoder.no_examples_error(list(self._files.values()), drop_counts, drops[0] if drops else None)

    def _changed_transform_error(self, window: Window) -> UserError:
        """Refuse an edit to a transform that changes the unfinished window. Any other edit is allowed."""
        first_record = window.records[0]
        where = self.encoder.files[first_record.file].record_location(first_record.line)
        return UserError(
            f"The records from {where} on now give other examples than when the run was saved, so it cannot tell "
            "which of them it has trained on.",
            "Undo the change to the transform, or set a different output_dir to start a new run.",
        )

    def _windows(self, cursor: Cursor, file_order: list[int], *, carry: bool = True) -> Generator[Window, None, None]:
        """Yield the windows from `cursor` to the end of the files.

        With `carry`, where documents are joined, those that do not fill a window's last row open the next window.
        """
        carry = carry and self._joins_documents
        remaining_files = file_order[cursor.file :]
        source = read_records(self.encoder.files, remaining_files, cursor.line, cursor.offset)
        with closing(source):
            records: list[Record] = []
            next_record = next(source, None)
            while next_record is not None:
                # Carried records do not count toward the limits. After a resume, they are read here like the others.
                new_bytes = 0
                max_records = cursor.carried + WINDOW_RECORDS
                while next_record is not None and new_bytes < self.window_bytes and len(records) < max_records:
                    if len(records) >= cursor.carried:
                        new_bytes += next_record.size
                    records.append(next_record)
                    next_record = next(source, None)
                window = self._make_window(cursor, records, carry=carry, is_last=next_record is None)
                yield window
                if next_record is None:
                    return
                records, begin = self._unfinished_documents(window, records) if carry else ([], None)
                opening = records[0] if records else next_record
                cursor = Cursor(
                    epoch=cursor.epoch,
                    window=cursor.window + 1,
                    file=file_order.index(opening.file),
                    line=opening.line,
                    offset=opening.offset,
                    carried=len(records),
                    begin=begin,
                )

    def _make_window(self, cursor: Cursor, records: list[Record], *, carry: bool, is_last: bool) -> Window:
        # The carried records are a separate batch, so that what the last window said of them is not repeated.
        batches = [records[: cursor.carried], *batch_records(records[cursor.carried :])]
        carried, *chunks = (chunk for _, chunk in map_in_order(self.encoder, batches, batch_bytes, processes=False))
        joined = join_chunks([carried._replace(drops=[], unused_fields=Counter(), notes=Counter()), *chunks])
        cache = cache_in_memory(joined, self.encoder)
        row_plan = plan_rows(
            cache, self.config, self.pretrained, TRAIN, first_row_start=cursor.begin, more_follow=carry and not is_last
        )
        return Window(
            cursor=cursor,
            cache=cache,
            row_plan=row_plan,
            stop_token_ids=joined.stop_token_ids,
            drops=[*joined.drops, *cache.too_long_drops(row_plan.splits == UNUSED)],
            used_tokenizer=joined.used_tokenizer,
            records=[record._replace(data="") for record in records],
            is_last=is_last,
            unused=joined.unused_fields,
            notes=joined.notes,
        )

    def _unfinished_documents(self, window: Window, records: list[Record]) -> tuple[list[Record], int | None]:
        """Return the records that the window's rows have not used up, and the next window's `Cursor.begin`."""
        table = window.cache.table
        first_row_start = window.cursor.begin or 0
        full_rows = int(count_full_rows(table["length"].sum() - first_row_start, self.seq_len, self._stride))
        next_row_start = first_row_start + full_rows * self._stride
        document_ends = np.cumsum(table["length"], dtype=np.int64)
        document = int(np.searchsorted(document_ends, next_row_start, side="right"))
        if document == len(table):
            return [], None
        origins = table[["file", "line", "offset"]]
        # A transform can make several documents of one record, and the next window will have all of them again.
        document = int(np.argmax(origins == origins[document]))
        places = [(record.file, record.line, record.offset) for record in records]
        unfinished = records[places.index(origins[document].item()) :]
        if full_rows == 0 and window.cursor.begin is None:
            return unfinished, None
        document_start = int(document_ends[document] - table["length"][document])
        return unfinished, next_row_start - document_start


def cache_in_memory(chunk: Chunk, encoder: Encoder) -> TokenCache:
    """Make a token cache of a joined chunk, with the prefix sharing that data.share_context asks for."""
    cache = TokenCache(
        table=chunk.table,
        tokens=chunk.tokens,
        labels=chunk.labels,
        files=encoder.files,
        bos_id=encoder.vocabulary.bos_id,
        eos_id=encoder.vocabulary.eos_id,
        task_columns=chunk.task_columns,
    )
    if encoder.makes_tree:
        return as_tree(cache)
    if encoder.data.shares_between_records and len(cache.table):
        sharing.join_groups(cache.table, sharing.find_groups(cache, every_record=True))
    return cache


def _read_ahead(windows: Generator[Window, None, None]) -> Generator[Window, None, None]:
    """Make the next window in a thread while this one trains.

    An error in that window is raised only when the window is needed, so all ranks meet it at the same step.
    """
    with closing(windows), ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, windows, None)
        while (window := upcoming.result()) is not None:
            upcoming = thread.submit(next, windows, None)
            yield window
