"""Which rows make each step, and which group of ranks takes each row."""

import heapq
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import numpy as np

from ulysft.batch import StepInfo
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.packing.rows import TRUNK, Rows
from ulysft.errors import UserError
from ulysft.tasks import Task

POSITION_FORMAT = 1

Order = Callable[[int], np.ndarray]  # an epoch -> its rows, of which each has as many


class Row(NamedTuple):
    store: TokenCache
    pieces: np.ndarray
    owners: np.ndarray | None = None  # those of `Rows`

    @classmethod
    def of(cls, store: TokenCache, rows: Rows, number: int) -> Self:
        return cls(store, rows.row(number), rows.owners)

    @property
    def tokens(self) -> int:
        return int(np.sum(self.pieces["stop"] - self.pieces["start"]))

    @property
    def attended(self) -> int:
        """(query, key) pairs. A branch's queries also see the `start` tokens of its trunk."""
        pieces = self.pieces
        lengths = (pieces["stop"] - pieces["start"]).astype(np.int64)
        return int(np.sum(lengths * (lengths + 1) // 2 + lengths * pieces["start"] * (pieces["kind"] > TRUNK)))


class Step(NamedTuple):
    rows: list[Row]
    position: dict[str, Any]

    def info(self, task: Task) -> StepInfo:
        pieces = np.concatenate([row.pieces for row in self.rows])
        parts = np.concatenate([row.store.table["part"][row.pieces["example"]] for row in self.rows])
        parts = parts[pieces["targets"] > 0]
        return StepInfo(
            number=self.position["step"],
            examples=task.count(len(parts), int(np.count_nonzero(parts == 0))),
            tokens=int(np.sum(pieces["stop"] - pieces["start"], dtype=np.int64)),
            supervised_tokens=int(np.sum(pieces["targets"], dtype=np.int64)),
            attended=sum(row.attended for row in self.rows),
            position=self.position,
        )

    def chosen_tokens(self) -> int:
        """The supervised tokens of each pair's chosen answer."""
        total = 0
        for table, examples in (
            (row.store.table, row.pieces["example"][row.pieces["targets"] > 0]) for row in self.rows
        ):
            parts = table["part"][examples]
            total += int(table["targets"][(examples - parts)[parts > 0]].sum())
        return total


def shuffled(count: int, seed: int | None, *place: int) -> np.ndarray:
    """With no seed, in order."""
    # NumPy promises the same numbers in every release for RandomState only, and a resumed run needs the same order.
    return np.arange(count) if seed is None else np.random.RandomState((seed, *place)).permutation(count)


def position_after(step: int, rows_per_step: int, **more: Any) -> dict[str, Any]:
    return {"format": POSITION_FORMAT, "step": step, "rows_per_step": rows_per_step, **more}


def check_position(position: dict[str, Any], rows_per_step: int, streaming: bool) -> None:
    if position.get("format") != POSITION_FORMAT or ("window" in position) != streaming:
        raise UserError(f"{position} is not a position in this data.", "Give the `position` of a step of the same run.")
    if position["rows_per_step"] != rows_per_step:
        problem = f"The position counts steps of {position['rows_per_step']} rows, but a step now has {rows_per_step}."
        raise UserError(problem, f"Set train.global_batch_size={position['rows_per_step']}.")


def stored_steps(store: TokenCache, rows: Rows, rows_per_step: int, steps: range, order_of: Order) -> Iterator[Step]:
    """The steps numbered `steps`, from 0. An epoch begins on a new step."""
    order, ordered_epoch = order_of(0), 0
    steps_per_epoch = -(-len(order) // rows_per_step)
    for step in steps:
        epoch, nth = divmod(step, steps_per_epoch)
        if epoch != ordered_epoch:
            order, ordered_epoch = order_of(epoch), epoch
        numbers = order[nth * rows_per_step : (nth + 1) * rows_per_step].tolist()
        yield Step([Row.of(store, rows, number) for number in numbers], position_after(step + 1, rows_per_step))


def assign_rows(rows: list[Row], groups: int, micro_batch_size: int, grad_accum: int) -> list[list[list[Row]]]:
    """The rows of each micro-batch of each data-parallel group, as [micro-batch][group].

    Under ZeRO-3 all groups meet at every layer, so each round of micro-batches lasts as long as its costliest. Rows of
    like cost therefore go in one round, where the costliest left goes to the group with least to do.
    """
    costs = [row.attended for row in rows]
    order = sorted(range(len(rows)), key=lambda row: -costs[row]) if groups > 1 else list(range(len(rows)))
    at_once, rounds = groups * micro_batch_size, []
    for start in range(0, grad_accum * at_once, at_once):
        assigned: list[list[int]] = [[] for _ in range(groups)]
        loads = [(0, group) for group in range(groups)]
        for row in order[start : start + at_once]:
            load, group = heapq.heappop(loads)
            assigned[group].append(row)
            if len(assigned[group]) < micro_batch_size:
                heapq.heappush(loads, (load + costs[row], group))
        rounds.append([[rows[row] for row in sorted(own)] for own in assigned])
    return rounds
