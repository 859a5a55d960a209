"""How much work a step holds, from a sample of the rows whose size does not grow with the data or the batch."""

from dataclasses import replace
from itertools import compress
from typing import NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.corpus import Corpus
from ulysft.data.packing.order import Row, assign_rows, shuffled
from ulysft.data.packing.segments import lay_out
from ulysft.steps import StepPlan

_SAMPLE = 1024  # rows


class Work(NamedTuple):
    """Of the mean step. Groups wait for each other, so a micro-batch counts as the costliest of its round."""

    micro_batches: float
    tokens: float  # of one micro-batch, as are the next two
    attended: float  # (query, key) pairs
    targets: float
    supervised: float  # tokens, in the whole step
    step_tokens: float  # in the whole step, on all groups


def step_work(corpus: Corpus | None, plan: StepPlan, supervised: float) -> Work:
    """Without a store to look in, each row is taken to be one full document, of which that share is `supervised`."""
    size, dp = min(plan.rows_per_step, plan.rows or plan.rows_per_step), plan.data_parallel
    rounds = -(-size // (plan.micro_batch_size * dp))
    if corpus is None or corpus.training is None:
        length = plan.seq_len or 0
        each = np.array([length, length * (length + 1) / 2, max(1, length * supervised)])
    else:
        store, stored = corpus.training.store, corpus.training.layout.train
        epoch = np.sort(corpus.epoch(0))
        places = epoch[np.linspace(0, len(epoch) - 1, min(len(epoch), _SAMPLE)).round().astype(int)]
        rows = [Row.of(store, stored, number) for number in places[shuffled(len(places), 0)].tolist()]
        if size <= len(rows):
            whole = len(rows) == len(epoch)  # then its last step is short, as an epoch's is
            starts = range(0, len(rows) if whole else len(rows) - size + 1, size)
            return _of_steps([rows[start : start + size] for start in starts], plan)
        each = _totals(rows) / len(rows)
    tokens, attended, targets = (each * max(1, size / (rounds * dp))).tolist()
    return Work(rounds, tokens, attended, targets, size * float(each[2]), size * float(each[0]))


def supervised_share(config: Config, corpus: Corpus | None, plan: StepPlan | None) -> float:
    """As in the first step's first rows, where there is a store to look in. Otherwise as the task expects."""
    task = config.get_task()
    if corpus and plan and not config.data.streaming and not corpus.eval_only:
        first = next(corpus.steps("train", replace(plan, rows_per_step=min(plan.rows_per_step, _SAMPLE)), None))
        return sum(len(lay_out(row, task).targets) for row in first.rows) / first.info(task).tokens
    return task.supervised_share(config.data.marker)


def _of_steps(steps: list[list[Row]], plan: StepPlan) -> Work:
    dp, size, costliest = plan.data_parallel, plan.micro_batch_size, []
    for rows in steps:
        for groups in assign_rows(rows, dp, size, -(-len(rows) // (dp * size))):
            costliest.append(max(map(_totals, compress(groups, groups)), key=lambda totals: totals[1]))
    tokens, attended, targets = np.mean(costliest, 0).tolist()
    step_tokens, _, supervised = np.mean([_totals(rows) for rows in steps], 0).tolist()
    return Work(len(costliest) / len(steps), tokens, attended, min(targets, tokens), supervised, step_tokens)


def _totals(rows: list[Row]) -> np.ndarray:
    """Tokens, attended pairs and supervised tokens."""
    pieces = np.concatenate([row.pieces for row in rows])
    tokens, attended = np.sum(pieces["stop"] - pieces["start"]), sum(row.attended for row in rows)
    return np.array([tokens, attended, pieces["targets"].sum()], dtype=float)
