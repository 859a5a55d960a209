"""Decides which rows make each step, and which data-parallel group takes each row."""

import heapq
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from ulysft.batch import StepInfo
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.rows import DOCUMENT_CUT, Rows
from ulysft.errors import UserError
from ulysft.tasks import Task
from ulysft.units import format_count

POSITION_FORMAT = 1


class Row(NamedTuple):
    """One planned row, with the token cache that its pieces refer to."""

    cache: TokenCache
    pieces: np.ndarray
    owners: np.ndarray | None = None  # This is `Rows.owners`.

    @classmethod
    def from_rows(cls, cache: TokenCache, rows: Rows, index: int) -> Self:
        """Take one row out of `rows`."""
        return cls(cache, rows.row(index), rows.owners)

    @property
    def tokens(self) -> int:
        """The number of tokens that are computed. A shared prefix counts once."""
        return int(np.sum(self.pieces["stop"] - self.pieces["start"], dtype=np.int64))

    @property
    def attended(self) -> int:
        """The number of (query, key) pairs of causal attention: within each piece, and towards its shared prefix."""
        pieces = self.pieces
        lengths = (pieces["stop"] - pieces["start"]).astype(np.int64)
        prefixes = np.where(pieces["kind"] == DOCUMENT_CUT, 0, pieces["start"])
        return int(np.sum(lengths * (lengths + 1) // 2 + lengths * prefixes))

    @property
    def examples(self) -> np.ndarray:
        """The examples that have a target in this row."""
        return self.pieces["example"][self.pieces["targets"] > 0]


class Step(NamedTuple):
    """The rows of one optimizer step on all ranks, and the position from which a run resumes after it."""

    rows: list[Row]
    position: dict[str, Any]

    def info(self, task: Task) -> StepInfo:
        """Count what the step holds."""
        parts = np.concatenate([row.cache.table["part"][row.examples] for row in self.rows])
        return StepInfo(
            number=self.position["step"],
            examples=task.count(len(parts), int(np.count_nonzero(parts == 0))),
            tokens=sum(row.tokens for row in self.rows),
            supervised_tokens=sum(int(row.pieces["targets"].sum(dtype=np.int64)) for row in self.rows),
            attended=sum(row.attended for row in self.rows),
            position=self.position,
        )

    def chosen_tokens(self) -> int:
        """Count the supervised tokens of the chosen answers, once for each pair that an answer is in."""
        total = 0
        for row in self.rows:
            table, examples = row.cache.table, row.examples
            parts = table["part"][examples]
            chosen_of_pair = (examples - parts)[parts > 0]
            total += int(table["targets"][chosen_of_pair].sum())
        return total


def shuffled(count: int, seed: int | None, *subseeds: int) -> np.ndarray:
    """Return a permutation of `range(count)` that depends only on the seeds. With no seed, nothing is shuffled."""
    if seed is None:
        return np.arange(count)
    # NumPy promises the same numbers in every release for RandomState only, and a resumed run needs the same order.
    return np.random.RandomState((seed, *subseeds)).permutation(count)


def position_after(step: int, rows_per_step: int, **place_in_stream: Any) -> dict[str, Any]:
    """Make the position that a checkpoint stores when `step` steps are done."""
    return {"format": POSITION_FORMAT, "step": step, "rows_per_step": rows_per_step, **place_in_stream}


def check_position(position: dict[str, Any], rows_per_step: int, streaming: bool) -> None:
    """Refuse a position that comes from another kind of data, or from steps of another size."""
    is_from_stream = "epoch" in position
    if position.get("format") != POSITION_FORMAT or is_from_stream != streaming:
        raise foreign_position_error(position)
    if position["rows_per_step"] != rows_per_step:
        problem = (
            f"The position was saved with {format_count(position['rows_per_step'], 'row')} per step, but a step now "
            f"has {rows_per_step:,}."
        )
        raise UserError(problem, f"Set train.global_batch_size={position['rows_per_step']}.")


def foreign_position_error(position: dict[str, Any]) -> UserError:
    return UserError(f"{position} is not a position in this data.", "Pass the `position` of a step of the same run.")


def cached_steps(
    cache: TokenCache, rows: Rows, rows_per_step: int, steps: range, epoch_order: Callable[[int], np.ndarray]
) -> Iterator[Step]:
    """Yield the given steps of cached data. They count from 0, and an epoch begins on a new step.

    `epoch_order` returns the rows of an epoch in their order. Every epoch must have as many.
    """
    current_epoch = 0
    order = epoch_order(current_epoch)
    steps_per_epoch = math.ceil(len(order) / rows_per_step)
    for step in steps:
        epoch, step_in_epoch = divmod(step, steps_per_epoch)
        if epoch != current_epoch:
            current_epoch = epoch
            order = epoch_order(epoch)
        start = step_in_epoch * rows_per_step
        step_rows = [Row.from_rows(cache, rows, index) for index in order[start : start + rows_per_step].tolist()]
        yield Step(step_rows, position_after(step + 1, rows_per_step))


def assign_rows(rows: list[Row], groups: int, micro_batch_size: int, grad_accum: int) -> list[list[list[Row]]]:
    """Deal a step's rows to the data-parallel groups. The result is indexed by micro-batch, and then by group.

    Under ZeRO-3 all groups meet at every layer, so each round of micro-batches lasts as long as its costliest. Rows of
    similar cost therefore go in one round.
    """
    costs = [row.attended for row in rows]
    order = list(range(len(rows)))
    if groups > 1:
        order.sort(key=lambda index: -costs[index])
    rows_per_round = groups * micro_batch_size
    rounds = []
    for start in range(0, grad_accum * rows_per_round, rows_per_round):
        micro_batches = []
        for indexes in _balance(order[start : start + rows_per_round], costs, groups, micro_batch_size):
            micro_batches.append([rows[index] for index in sorted(indexes)])
        rounds.append(micro_batches)
    return rounds


def _balance(row_indexes: list[int], costs: list[int], groups: int, micro_batch_size: int) -> list[list[int]]:
    """Give each row in turn to the group that has least to do and still has room. Return each group's rows."""
    assigned: list[list[int]] = [[] for _ in range(groups)]
    loads = [(0, group) for group in range(groups)]
    for index in row_indexes:
        load, group = heapq.heappop(loads)
        assigned[group].append(index)
        if len(assigned[group]) < micro_batch_size:
            heapq.heappush(loads, (load + costs[index], group))
    return assigned
