"""Training straight off a source: a window of records at a time is tokenized, packed and shuffled in memory.

Every rank reads the same windows, so the order is the same on any number of ranks and none has to tell another.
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
from ulysft.data.cache.encoder import Encoder, batched
from ulysft.data.cache.parallel import map_in_order
from ulysft.data.cache.token_cache import Drop, TokenCache, describe_drops, joined
from ulysft.data.cache.tree import as_tree
from ulysft.data.chat.turns import SPLIT
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.packing import sharing
from ulysft.data.packing.documents import whole_rows
from ulysft.data.packing.order import Row, Step, position_after, shuffled
from ulysft.data.prepared import batch_size, could_save, no_examples
from ulysft.data.row_plan import UNUSED, RowPlan, plan_rows
from ulysft.data.sources.readers import read_records
from ulysft.data.sources.records import TRAIN, Record
from ulysft.data.streaming import length
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained

# A window takes records until they hold this many bytes, or enough for about 64 rows, or it has this many records.
WINDOW_BYTES, WINDOW_BYTES_A_TOKEN, WINDOW_RECORDS = 2**23, 64 * 4, 2**16


class Cursor(NamedTuple):
    """Where a window begins. It opens with the `carried` records that its predecessor left unfinished at `begin`."""

    epoch: int = 0
    window: int = 0
    file: int = 0  # counts in the epoch's order of files
    line: int = 1
    offset: int = 0
    carried: int = 0
    begin: int | None = None


class Window(NamedTuple):
    cursor: Cursor
    store: TokenCache
    layout: RowPlan
    stops: set[int]
    drops: list[Drop]
    tokenized: bool
    records: list[Record]  # without their data
    is_last: bool
    unused: Counter[str]
    notes: Counter[str]


class Stream:
    def __init__(self, encoder: Encoder, config: Config, pretrained: Pretrained) -> None:
        self.encoder, self.config, self.pretrained, self.files = encoder, config, pretrained, encoder.files
        self.seq_len = config.data.seq_len or 0
        self.joins_documents = encoder.task.cuts_documents and config.data.packing
        drops: list[Drop] = []
        # Reading one window now shows a wrong marker or shape before the weights load.
        with closing(self._windows(Cursor(), self._file_order(0))) as windows:
            for self.first in windows:
                if self.first.layout.train.size:
                    self._named = {*self.first.unused, *self.first.notes}
                    return
                drops += self.first.drops
        raise no_examples(encoder, Counter(drop.reason for drop in drops), next(iter(drops), None))

    @cached_property
    def rows(self) -> int | None:
        """Rows in a pass, where they can be counted without making it."""
        if self.first.is_last and not self.first.cursor.window:
            return self.first.layout.train.size
        return length.count_rows(self.first.store, self.config, self.encoder.shapes.prompts)

    @cached_property
    def could_save(self) -> dict[str, int]:
        """In the first window."""
        store = self.first.store
        groups = [] if self.config.data.share_context else sharing.find_groups(store, every_record=False)
        return could_save(store, groups, self.encoder)

    def estimate_rows(self) -> int:
        table = self.first.store.table
        rows = self.first.layout.train.size
        if self.joins_documents:
            rows = table["length"].sum() / (self.config.data.stride or self.seq_len)
        return math.ceil(rows / length.share_of_source(self.files, self.first.store.columns, self.first.records))

    def fingerprint(self) -> dict[str, Any]:
        """The source is not read, so the files' sizes and the first window stand for it."""
        content = xxhash.xxh3_128(np.ascontiguousarray(self.first.store.table["digest"]).tobytes())
        content.update(np.array([file.size for file in self.files], "<i8").tobytes())
        tokenizer = self.encoder.vocabulary.digest() if self.first.tokenized else None
        return {"content": content.hexdigest(), "tokenizer": tokenizer, "window_bytes": self._window_bytes}

    def steps(self, rows_per_step: int, max_steps: int, position: dict[str, Any] | None) -> Iterator[Step]:
        """Up to `max_steps`, or to the end of the last of `train.epochs` passes. A pass begins on a new step."""
        step, taken = (position["step"], position["row"]) if position else (0, 0)
        cursor = Cursor(*(position[name] for name in Cursor._fields)) if position else Cursor()
        for epoch in range(cursor.epoch, math.ceil(self.config.train.epochs)):
            if step >= max_steps:
                return
            rows: list[Row] = []
            with closing(_read_ahead(self._windows(cursor, self._file_order(epoch)))) as windows:
                for window in windows:
                    order = self._row_order(window)
                    if not taken:
                        self._warn_of(window)
                    for done, number in enumerate(order[taken:], taken + 1):
                        rows.append(Row.of(window.store, window.layout.train, number))
                        place = {**window.cursor._asdict(), "row": done}
                        if len(rows) == rows_per_step:
                            step += 1
                            yield Step(rows, position_after(step, rows_per_step, **place))
                            if step >= max_steps:
                                return
                            rows = []
                    taken = 0
            if rows:
                step += 1
                yield Step(rows, position_after(step, rows_per_step, **place))
            cursor = Cursor(epoch + 1)

    def stores(self) -> Iterator[tuple[TokenCache, RowPlan]]:
        """Each example once, in file order."""
        for window in self._windows(Cursor(), list(range(len(self.files))), carry=False):
            self._warn_of(window)
            yield window.store, window.layout

    @property
    def _window_bytes(self) -> int:
        return max(WINDOW_BYTES, WINDOW_BYTES_A_TOKEN * self.seq_len)

    def _file_order(self, epoch: int) -> list[int]:
        return shuffled(len(self.files), self.config.shuffle_seed, epoch).tolist()

    def _row_order(self, window: Window) -> list[int]:
        cursor = window.cursor
        return shuffled(window.layout.train.size, self.config.shuffle_seed, cursor.epoch, cursor.window).tolist()

    def _windows(self, cursor: Cursor, order: list[int], *, carry: bool = True) -> Generator[Window, None, None]:
        carry &= self.joins_documents
        source = read_records(self.files, self.encoder.shapes.columns, order[cursor.file :], cursor.line, cursor.offset)
        with closing(source):
            records: list[Record] = []
            following = next(source, None)
            while following is not None:
                size = 0
                while (
                    following is not None
                    and size < self._window_bytes
                    and len(records) < cursor.carried + WINDOW_RECORDS
                ):
                    size += following.size * (len(records) >= cursor.carried)
                    records.append(following)
                    following = next(source, None)
                window = self._window(cursor, records, carry and following is not None, following is None)
                yield window
                if following is not None:
                    records, begin = self._unfinished(window, records) if carry else ([], None)
                    at = records[0] if records else following
                    place = (order.index(at.file), at.line, at.offset)
                    cursor = Cursor(cursor.epoch, cursor.window + 1, *place, len(records), begin)

    def _window(self, cursor: Cursor, records: list[Record], more: bool, is_last: bool) -> Window:
        encoder, vocabulary = self.encoder, self.encoder.vocabulary
        # The carried records are a batch of their own, so that their drops are not counted twice.
        batches = [records[: cursor.carried], *batched(records[cursor.carried :])]
        chunks = [chunk for _, chunk in map_in_order(encoder, batches, batch_size, processes=False)]
        store = TokenCache(*joined(chunks), self.files, encoder.shapes.columns, vocabulary.bos_id, vocabulary.eos_id)
        if encoder.makes_tree:
            store = as_tree(store)
        elif self.config.data.share_context and len(store.table):
            sharing.join_groups(store.table, sharing.find_groups(store, every_record=True))
        layout = plan_rows(store, self.config, self.pretrained, TRAIN, cursor.begin, more)
        drops = [drop for chunk in chunks[1:] for drop in chunk.drops] + [*store.too_long(layout.sides == UNUSED)]
        stops, tokenized = set().union(*(chunk.stops for chunk in chunks)), any(chunk.tokenized for chunk in chunks)
        unused, notes = (
            sum((getattr(one, name) for one in chunks[1:]), Counter[str]()) for name in ("unused", "notes")
        )
        places = [record._replace(data="") for record in records]
        return Window(cursor, store, layout, stops, drops, tokenized, places, is_last, unused, notes)

    def _unfinished(self, window: Window, records: list[Record]) -> tuple[list[Record], int | None]:
        """The documents in which the next row begins, and at which of their tokens."""
        table, begin, stride = window.store.table, window.cursor.begin, self.config.data.stride or self.seq_len
        ends = np.cumsum(table["length"], dtype=np.int64)
        count = int(whole_rows(table["length"].sum() - (begin or 0), self.seq_len, stride))
        low = (begin or 0) + count * stride
        first = int(np.searchsorted(ends, low, side="right"))
        if first == len(table):
            return [], None
        kept = records[[record[:3] for record in records].index(table[["file", "line", "offset"]][first].item()) :]
        return kept, low - int(ends[first] - table["length"][first]) if count or begin is not None else None

    def _warn_of(self, window: Window) -> None:
        if window.drops:
            first, counts = window.drops[0], Counter(drop.reason for drop in window.drops)
            where = self.files[first.file].place(first.line)
            logger.warning(f"Left out of the stream: {describe_drops(counts)}. {where}: {first.message}")
        train = self.config.train
        is_counted = self.rows is not None and not (train.max_steps or train.token_budget)
        if SPLIT in window.notes.keys() - self._named and is_counted and not self.config.began_in_format_1:
            raise UserError(
                "The stream was counted at one row for each record, but later conversations make several examples, "
                "so the run would end before its data does.",
                "Set train.max_steps or data.streaming=false, with another output_dir.",
            )
        # What the first window holds, the run's summary has named.
        unused = {name: count for name, count in window.unused.items() if name not in self._named}
        notes = {name: count for name, count in window.notes.items() if name not in self._named}
        self._named |= {*unused, *notes}
        for warning in describe_reading(unused, notes, self.config.data):
            logger.warning(f"Later in the stream: {warning}")


def _read_ahead(windows: Generator[Window, None, None]) -> Generator[Window, None, None]:
    """Make the next window while this one trains. Its error waits its turn, so all ranks meet it at the same step."""
    with closing(windows), ThreadPoolExecutor(1) as thread:
        coming = thread.submit(next, windows, None)
        while (window := coming.result()) is not None:
            coming = thread.submit(next, windows, None)
            yield window
