"""Trains directly from the sources, without a token cache.

Every rank reads the same windows of records. So the order is the same on any number of ranks, and the ranks exchange no
data.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import xxhash

from ulysft.config import Config
from ulysft.data.cache.annotations import without_annotations
from ulysft.data.cache.columns import ColumnDigest
from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.token_cache import TokenCache, describe_drops
from ulysft.data.chat.examples import SPLIT_CONVERSATIONS
from ulysft.data.formats.reading_notes import describe_reading
from ulysft.data.packing import sharing
from ulysft.data.packing.mixture import empty_source_error
from ulysft.data.packing.order import Row, Step, foreign_position_error, position_after
from ulysft.data.prepared import possible_savings
from ulysft.data.row_plan import RowPlan
from ulysft.data.sources.records import EXPECTED_DROP_REASONS
from ulysft.data.streaming.row_order import InFileOrder, Interleaved, StreamedSource
from ulysft.data.streaming.windows import Window, WindowReader
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained


class Stream:
    """The training data under data.streaming=true.

    If the sources have weights or settings of their own, each is read by itself, and their rows are interleaved. A
    list of plain paths is read as one source, since such a list often names the shards of one dataset.
    """

    def __init__(self, encoder: Encoder, config: Config, pretrained: Pretrained) -> None:
        self.encoder = encoder
        self.config = config
        self.files = encoder.files
        entries = config.data.train if isinstance(config.data.train, list) else []
        has_mappings = len(entries) > 1 and not all(isinstance(entry, str) for entry in entries)
        self.is_interleaved = has_mappings or config.data.source_weights is not None
        self._order: InFileOrder | Interleaved
        if self.is_interleaved:
            self.sources = self._open_each_source(pretrained)
            self._order = Interleaved(self.sources)
        else:
            self.sources = [StreamedSource(WindowReader(encoder, config, pretrained, list(range(len(self.files)))))]
            self._order = InFileOrder(self.sources[0].reader)
        self.first_windows = [source.reader.first_window for source in self.sources]
        # The run's summary names the unused fields and the notes of the first windows.
        self._reported = {name for window in self.first_windows for name in (*window.unused, *window.notes)}

    @cached_property
    def rows(self) -> int | None:
        """The number of rows in an epoch, if that can be told without reading the whole stream."""
        return None if any(source.reader.rows is None for source in self.sources) else self.estimate_rows()

    @cached_property
    def possible_savings(self) -> dict[str, int]:
        """The tokens that other values of data.share_context would save in the first windows."""
        savings = Counter[str]()
        is_shared = self.config.data.shares_between_records
        for window in self.first_windows:
            groups = [] if is_shared else sharing.find_groups(window.cache, every_record=False)
            savings.update(possible_savings(window.cache, groups, self.encoder))
        return savings

    def estimate_rows(self) -> int:
        """Estimate the number of rows in an epoch, from the share of each source that its first window covers."""
        return sum(source.rows_per_epoch() for source in self.sources)

    def fingerprint(self) -> dict[str, Any]:
        """Identify the stream's content. It is not read through, so its first windows and file sizes stand for it."""
        content = xxhash.xxh3_128()
        column_digest = ColumnDigest(self.encoder.task.columns)
        for window in self.first_windows:
            content.update(window.cache.table["digest"].tobytes())
            column_digest.update({name: np.asarray(values) for name, values in window.cache.task_columns.items()})
        content.update(np.array([file.size for file in self.files], "<i8").tobytes())
        content.update(column_digest.digest())
        used_tokenizer = any(window.used_tokenizer for window in self.first_windows)
        fingerprint = {
            "content": content.hexdigest(),
            "tokenizer": self.encoder.vocabulary.digest() if used_tokenizer else None,
            "window_bytes": self.sources[0].reader.window_bytes,
        }
        if self.is_interleaved:
            return fingerprint | {"data.weights": [source.weight for source in self.sources]}
        return fingerprint

    def steps(self, rows_per_step: int, max_steps: int, position: dict[str, Any] | None) -> Iterator[Step]:
        """Yield the steps after `position`, up to `max_steps` or to the end of the last of `train.epochs` epochs.

        An epoch begins on a new step.
        """
        if position and len(position.get("sources", ())) != (len(self.sources) if self.is_interleaved else 0):
            raise foreign_position_error(position)
        place = position or self._order.first_place()
        step = position["step"] if position else 0
        while step < max_steps and place["epoch"] < math.ceil(self.config.train.epochs):
            step_rows: list[Row] = []
            with closing(self._order.rows_of_epoch(place, self._report)) as rows:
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
            place = self._order.next_epoch(place)

    def caches(self) -> Iterator[tuple[TokenCache, RowPlan]]:
        """Yield the token cache and the row plan of each window, so that every example appears once, in file order."""
        for source in self.sources:
            for window in source.reader.windows_in_file_order():
                self._report(window)
                yield window.cache, window.row_plan

    def _open_each_source(self, pretrained: Pretrained) -> list[StreamedSource]:
        data = self.config.data
        file_indexes_by_entry = defaultdict(list)
        for file_index, file in enumerate(self.files):
            file_indexes_by_entry[file.entry].append(file_index)
        weights = data.source_weights
        sources = []
        for entry, path in enumerate(data.paths("train")):
            if file_indexes_by_entry[entry]:
                reader = WindowReader(self.encoder, self.config, pretrained, file_indexes_by_entry[entry])
                sources.append(StreamedSource(reader, float(weights[entry]) if weights else 1.0))
            elif weights:  # All of the source's files are evaluation data.
                raise empty_source_error(path)
        return sources

    def _report(self, window: Window) -> None:
        """Say what a window leaves out, and warn of unused fields and notes that no earlier window had."""
        if window.cursor.epoch == 0:  # Later passes leave out the same records.
            self._report_drops(window)
        unused = {name: count for name, count in window.unused.items() if name not in self._reported}
        unused = without_annotations(unused, self.config.train.eval_group_by)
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

    def _report_drops(self, window: Window) -> None:
        if not window.drops:
            return
        summary = f"Left out of the stream: {describe_drops(Counter(drop.reason for drop in window.drops))}."
        surprises = [drop for drop in window.drops if drop.reason not in EXPECTED_DROP_REASONS]
        if not surprises:
            logger.info(summary)
            return
        where = self.files[surprises[0].file].record_location(surprises[0].line)
        logger.warning(f"{summary} The first one is {where}: {surprises[0].message}")
