"""Lays a micro-batch's rows end to end, and cuts out one rank's slice."""

import numpy as np
import torch

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.order import Row
from ulysft.data.packing.segments import RowLayout, lay_out
from ulysft.tasks import Task
from ulysft.topology import Topology


def slice_rows(
    rows: list[Row], task: Task, topology: Topology, step: StepInfo, chosen_tokens: int, ends_step: bool
) -> MicroBatch:
    """Make this rank's part of the micro-batch that holds `rows`. Only the tokens of its own slice are read."""
    total_tokens = sum(row.tokens for row in rows)
    slice_length = max(1, (total_tokens + topology.sp - 1) // topology.sp)
    builder = _MicroBatchBuilder(task, slice_start=topology.sp_rank * slice_length, slice_length=slice_length)
    for row in rows:
        builder.add_row(row)
    return builder.finish(step, chosen_tokens, ends_step)


class _MicroBatchBuilder:
    """Collects the fields of a `MicroBatch`, row by row. An offset counts from the micro-batch's beginning."""

    def __init__(self, task: Task, slice_start: int, slice_length: int) -> None:
        self._task = task
        self._slice_start = slice_start
        self._slice_stop = slice_start + slice_length
        self._input_ids = np.zeros(slice_length, np.int64)
        self._position_ids = np.zeros(slice_length, np.int64)
        self._shift_labels = np.full(slice_length, IGNORE, np.int64)
        self._segments: list[Segment] = []
        self._examples: list[ExampleInfo] = []
        self._example_ends: list[int] = []
        self._cache_indexes: list[int] = []
        self._digests: list[int] = []
        self._pairs: list[tuple[int, int]] = []
        self._target_count = 0
        # Each of these lists opens with an empty array, so that a micro-batch without rows gets the right types.
        self._targets = [np.empty(0, np.int64)]
        self._target_examples = [np.empty(0, np.int64)]
        self._target_weights = [np.empty(0, np.int64)]
        self._example_targets = [np.empty((0, 3), np.int64)]
        self._columns = {column.name: [np.empty(0, np.float64)] for column in task.columns}

    def add_row(self, row: Row) -> None:
        layout = lay_out(row, self._task)
        row_start = self._segments[-1].stop if self._segments else 0
        targets = row_start + layout.targets
        examples_before, targets_before = len(self._examples), self._target_count
        self._targets.append(targets)
        self._target_examples.append(examples_before + layout.target_examples)
        self._target_weights.append(layout.target_weights)
        shift = np.array([examples_before, targets_before, targets_before])
        self._example_targets.append(layout.example_targets + shift)
        self._target_count += len(targets)
        self._add_segments(row.cache, layout, row_start, targets)
        self._add_examples(row.cache, layout)
        self._example_ends += [row_start + example.end for example in layout.examples]

    def finish(self, step: StepInfo, chosen_tokens: int, ends_step: bool) -> MicroBatch:
        return MicroBatch(
            input_ids=torch.from_numpy(self._input_ids)[None],
            position_ids=torch.from_numpy(self._position_ids)[None],
            shift_labels=torch.from_numpy(self._shift_labels)[None],
            segments=tuple(self._segments),
            targets=_concatenate(self._targets),
            target_examples=_concatenate(self._target_examples),
            target_weights=_concatenate(self._target_weights),
            examples=tuple(self._examples),
            example_ends=torch.tensor(self._example_ends, dtype=torch.int64),
            cache_indexes=torch.tensor(self._cache_indexes, dtype=torch.int64),
            example_targets=_concatenate(self._example_targets),
            digests=torch.from_numpy(np.array(self._digests, np.uint64).view(np.int64)),
            reference=torch.zeros(len(self._examples), dtype=torch.float64),
            columns={name: _concatenate(values) for name, values in self._columns.items()},
            pairs=torch.tensor(self._pairs, dtype=torch.int64).reshape(-1, 2),
            step=step,
            teacher=None,
            step_chosen_tokens=chosen_tokens,
            ends_step=ends_step,
        )

    def _add_segments(self, cache: TokenCache, layout: RowLayout, row_start: int, targets: np.ndarray) -> None:
        """Add a row's segments, and read the tokens and the labels of whatever part of them is in this slice."""
        segments_before = len(self._segments)
        offset = row_start
        for example, start, stop, first_position, parent in layout.segments:
            self._segments.append(Segment(offset, stop - start, None if parent is None else segments_before + parent))
            overlap_start = max(offset, self._slice_start)
            overlap_stop = min(offset + stop - start, self._slice_stop)
            if overlap_start < overlap_stop:
                in_slice = slice(overlap_start - self._slice_start, overlap_stop - self._slice_start)
                # Adding these to an offset gives the token's index in its example, and its position.
                to_token, to_position = start - offset, first_position - offset
                self._input_ids[in_slice] = cache.ids(example, overlap_start + to_token, overlap_stop + to_token)
                self._position_ids[in_slice] = np.arange(overlap_start + to_position, overlap_stop + to_position)
                if not self._task.has_score_head:
                    first_target, stop_target = targets.searchsorted((overlap_start, overlap_stop))
                    self._read_labels(cache, example, targets[first_target:stop_target], to_token)
            offset += stop - start

    def _read_labels(self, cache: TokenCache, example: int, targets: np.ndarray, to_token: int) -> None:
        """Fill in the labels at the `targets` of one segment.

        Labels are shifted on the whole example, since the label of a slice's last token is in the next slice.
        """
        if not len(targets):
            return
        first_label, last_label = targets[0] + to_token + 1, targets[-1] + to_token + 1
        labels = cache.possible_labels(example, first_label, last_label + 1)
        self._shift_labels[targets - self._slice_start] = labels[targets - targets[0]]

    def _add_examples(self, cache: TokenCache, layout: RowLayout) -> None:
        chosen_index = 0
        for example, tokens, _ in layout.examples:
            entry = cache.table[example]
            part = int(entry["part"])
            if part == 0:
                chosen_index = len(self._examples)
            elif self._task.paired:
                self._pairs.append((chosen_index, len(self._examples)))
            self._examples.append(ExampleInfo(cache.source(example), tokens, part))
            self._cache_indexes.append(example)
            self._digests.append(entry["digest"])
            for column in self._task.columns:
                self._columns[column.name].append(cache.column_values(column, example))


def _concatenate(arrays: list[np.ndarray]) -> torch.Tensor:
    return torch.from_numpy(np.concatenate(arrays))
