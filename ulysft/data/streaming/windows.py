"""Trains directly from a source: one window of records at a time is tokenized, packed and shuffled in memory.

Every rank reads the same windows, so the order is the same on any number of ranks, and no rank has to tell another.
"""

import math
from collections import Counter
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.cache.chunks import Chunk, join_chunks
from ulysft.data.cache.columns import ColumnDigest
from ulysft.data.cache.encoder import Encoder, batch_bytes, batch_records
from ulysft.data.cache.parallel import map_in_order
from ulysft.data.cache.token_cache import Drop, TokenCache, describe_drops
from ulysft.data.cache.tree import as_tree
from ulysft.data.chat.examples import SPLIT_CONVERSATIONS
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.packing import sharing
from ulysft.data.packing.documents import count_full_rows
from ulysft.data.packing.order import Row, Step, position_after, shuffled
from ulysft.data.prepared import possible_savings
from ulysft.data.row_plan import UNUSED, RowPlan, plan_rows
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import TRAIN, Record
from ulysft.data.streaming import length
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained

# A window ends when its records reach the larger of two sizes, or when it has WINDOW_RECORDS of them.
WINDOW_BYTES = 2**23
WINDOW_BYTES_A_TOKEN = 64 * 4  # For each token of data.seq_len. That is about 64 rows, at 4 bytes a token.
WINDOW_RECORDS = 2**16


class Cursor(NamedTuple):
    """Where a window begins. The names of these fields are keys of a stream's stored position."""

    epoch: int = 0
    window: int = 0
    file: int = 0  # An index into the epoch's order of files.
    line: int = 1
    offset: int = 0
    carried: int = 0  # The window opens with this many documents that the window before it has left unfinished.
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


class Stream:
    """The training data under data.streaming=true. `first_window` is its first window that has a row."""

    def __init__(self, encoder: Encoder, config: Config, pretrained: Pretrained) -> None:
        self.encoder = encoder
        self.config = config
        self.pretrained = pretrained
        self.files = encoder.files
        self.seq_len = config.data.seq_len or 0
        self._joins_documents = encoder.task.cuts_documents and config.data.packing
        # Reading one window now shows a wrong marker or record format before the weights load.
        self.first_window = self._first_window_with_rows()
        # The run's summary names the unused fields and the notes of the first window.
        self._reported = {*self.first_window.unused, *self.first_window.notes}

    @cached_property
    def rows(self) -> int | None:
        """The number of rows in a pass, if that can be told without reading the whole stream."""
        if self.first_window.is_last and self.first_window.cursor.window == 0:
            return self.first_window.row_plan.train.size
        return length.count_rows(self.first_window.cache, self.config, self.encoder.parser.prompts)

    @cached_property
    def possible_savings(self) -> dict[str, int]:
        """The tokens that other values of data.share_context would save in the first window."""
        cache = self.first_window.cache
        groups = [] if self.config.data.share_context else sharing.find_groups(cache, every_record=False)
        return possible_savings(cache, groups, self.encoder)

    def estimate_rows(self) -> int:
        """Estimate the number of rows in a pass, from the share of the source that the first window covers."""
        rows = self.first_window.row_plan.train.size
        if self._joins_documents:
            rows = self.first_window.cache.table["length"].sum() / self._stride
        return math.ceil(
            rows / length.share_of_source(self.files, self.encoder.source_columns, self.first_window.records)
        )

    def fingerprint(self) -> dict[str, Any]:
        """Identify the stream's content. It is not read through, so its first window and file sizes stand for it."""
        cache = self.first_window.cache
        content = xxhash.xxh3_128(cache.table["digest"].tobytes())
        content.update(np.array([file.size for file in self.files], "<i8").tobytes())
        column_digest = ColumnDigest(self.encoder.task.columns)
        column_digest.update({name: np.asarray(values) for name, values in cache.task_columns.items()})
        content.update(column_digest.digest())
        tokenizer = self.encoder.vocabulary.digest() if self.first_window.used_tokenizer else None
        return {"content": content.hexdigest(), "tokenizer": tokenizer, "window_bytes": self._window_bytes}

    def steps(self, rows_per_step: int, max_steps: int, position: dict[str, Any] | None) -> Iterator[Step]:
        """Yield the steps after `position`, up to `max_steps` or to the end of the last of `train.epochs` passes.

        A pass begins on a new step.
        """
        cursor = Cursor(*(position[name] for name in Cursor._fields)) if position else Cursor()
        step = position["step"] if position else 0
        rows_to_skip = position["row"] if position else 0
        for epoch in range(cursor.epoch, math.ceil(self.config.train.epochs)):
            if step >= max_steps:
                return
            step_rows: list[Row] = []
            with closing(self._rows_of_pass(cursor, rows_to_skip)) as rows:
                for row, place in rows:
                    step_rows.append(row)
                    if len(step_rows) == rows_per_step:
                        step += 1
                        yield Step(step_rows, position_after(step, rows_per_step, **place))
                        if step >= max_steps:
                            return
                        step_rows = []
            if step_rows:
                step += 1
                yield Step(step_rows, position_after(step, rows_per_step, **place))
            cursor = Cursor(epoch + 1)
            rows_to_skip = 0

    def caches(self) -> Iterator[tuple[TokenCache, RowPlan]]:
        """Yield the token cache and the row plan of each window, so that every example appears once, in file order."""
        for window in self._windows(Cursor(), list(range(len(self.files))), carry=False):
            self._report(window)
            yield window.cache, window.row_plan

    @property
    def _window_bytes(self) -> int:
        return max(WINDOW_BYTES, WINDOW_BYTES_A_TOKEN * self.seq_len)

    @property
    def _stride(self) -> int:
        return self.config.data.stride or self.seq_len

    def _file_order(self, epoch: int) -> list[int]:
        return shuffled(len(self.files), self.config.shuffle_seed, epoch).tolist()

    def _first_window_with_rows(self) -> Window:
        drops: list[Drop] = []
        with closing(self._windows(Cursor(), self._file_order(0))) as windows:
            for window in windows:
                if window.row_plan.train.size:
                    return window
                drops += window.drops
        raise self.encoder.no_examples_error(Counter(drop.reason for drop in drops), drops[0] if drops else None)

    def _rows_of_pass(self, cursor: Cursor, rows_to_skip: int) -> Generator[tuple[Row, dict[str, Any]], None, None]:
        """Yield the rows from `cursor` to the end of its pass, each with the place at which to resume after it."""
        with closing(_read_ahead(self._windows(cursor, self._file_order(cursor.epoch)))) as windows:
            for window in windows:
                if not rows_to_skip:
                    self._report(window)
                rows = window.row_plan.train
                order = shuffled(rows.size, self.config.shuffle_seed, window.cursor.epoch, window.cursor.window)
                for rows_done, index in enumerate(order[rows_to_skip:].tolist(), rows_to_skip + 1):
                    yield Row.from_rows(window.cache, rows, index), {**window.cursor._asdict(), "row": rows_done}
                rows_to_skip = 0

    def _windows(self, cursor: Cursor, file_order: list[int], *, carry: bool = True) -> Generator[Window, None, None]:
        """Yield the windows from `cursor` to the end of the files.

        With `carry`, where documents are joined, those that do not fill a window's last row open the next window.
        """
        carry = carry and self._joins_documents
        remaining_files = file_order[cursor.file :]
        source = read_records(self.files, self.encoder.source_columns, remaining_files, cursor.line, cursor.offset)
        with closing(source):
            records: list[Record] = []
            next_record = next(source, None)
            while next_record is not None:
                # Carried records do not count toward the limits. After a resume, they are read here like the others.
                new_bytes = 0
                max_records = cursor.carried + WINDOW_RECORDS
                while next_record is not None and new_bytes < self._window_bytes and len(records) < max_records:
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
        cache = self._make_cache(joined)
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

    def _make_cache(self, chunk: Chunk) -> TokenCache:
        """Make a token cache in memory, with the prefix sharing that data.share_context asks for."""
        encoder = self.encoder
        cache = TokenCache(
            table=chunk.table,
            tokens=chunk.tokens,
            labels=chunk.labels,
            files=self.files,
            source_columns=encoder.source_columns,
            bos_id=encoder.vocabulary.bos_id,
            eos_id=encoder.vocabulary.eos_id,
            task_columns=chunk.task_columns,
        )
        if encoder.makes_tree:
            return as_tree(cache)
        if self.config.data.share_context and len(cache.table):
            sharing.join_groups(cache.table, sharing.find_groups(cache, every_record=True))
        return cache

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
        places = [(record.file, record.line, record.offset) for record in records]
        unfinished = records[places.index(table[["file", "line", "offset"]][document].item()) :]
        if full_rows == 0 and window.cursor.begin is None:
            return unfinished, None
        document_start = int(document_ends[document] - table["length"][document])
        return unfinished, next_row_start - document_start

    def _report(self, window: Window) -> None:
        """Warn of what a window leaves out, and of unused fields and notes that no earlier window had."""
        if window.drops:
            first_drop = window.drops[0]
            counts = Counter(drop.reason for drop in window.drops)
            where = self.files[first_drop.file].record_location(first_drop.line)
            logger.warning(
                f"Left out of the stream: {describe_drops(counts)}. The first one is {where}: {first_drop.message}"
            )
        unused = {name: count for name, count in window.unused.items() if name not in self._reported}
        notes = {name: count for name, count in window.notes.items() if name not in self._reported}
        train = self.config.train
        steps_follow_row_count = self.rows is not None and not (train.max_steps or train.token_budget)
        if SPLIT_CONVERSATIONS in notes and steps_follow_row_count and not self.config.began_in_format_1:
            raise UserError(
                "The number of steps was computed from one row for each streamed record, but later conversations are "
                "split into several examples. The run would therefore end before the end of the data.",
                "Start a new run in a different output_dir, with train.max_steps set or with data.streaming=false.",
            )
        self._reported |= {*unused, *notes}
        for warning in describe_reading(unused, notes, self.config.data):
            logger.warning(f"Later in the stream: {warning}")


def _read_ahead(windows: Generator[Window, None, None]) -> Generator[Window, None, None]:
    """Make the next window in a thread while this one trains.

    An error in that window is raised only when the window is needed, so all ranks meet it at the same step.
    """
    with closing(windows), ThreadPoolExecutor(1) as thread:
        upcoming = thread.submit(next, windows, None)
        while (window := upcoming.result()) is not None:
            upcoming = thread.submit(next, windows, None)
            yield window
