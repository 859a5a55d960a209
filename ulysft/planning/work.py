"""Counts the work in a step, from a sample of the rows whose size does not grow with the data or the batch."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ulysft.config import Config
from ulysft.data.corpus import Corpus
from ulysft.data.packing.order import Row, assign_rows, shuffled
from ulysft.data.packing.segments import lay_out
from ulysft.data.row_plan import UNUSED
from ulysft.steps import StepPlan
from ulysft.tasks.base import RolloutSpec

_SAMPLE_ROWS = 1024


class Work(NamedTuple):
    """The work of the mean step.

    The data-parallel groups wait for each other, so a micro-batch counts as the costliest of those that run together.
    """

    micro_batches: float  # The micro-batches that each group runs in the step.
    tokens: float  # The tokens of one micro-batch.
    attended_pairs: float  # The (query, key) pairs of one micro-batch.
    targets: float  # The targets of one micro-batch.
    step_supervised_tokens: float  # The supervised tokens of the whole step.
    step_tokens: float  # The tokens of the whole step, on all groups.


class _Totals(NamedTuple):
    """What some rows hold."""

    tokens: float
    attended: float
    targets: float


def step_work(config: Config, corpus: Corpus | None, plan: StepPlan, supervised: float) -> Work:
    """Estimate the work of a step.

    Without a token cache to sample, each row is assumed to be one full document, of which the share `supervised`
    has labels.
    """
    rows_per_step = min(plan.rows_per_step, plan.rows or plan.rows_per_step)
    if sampling := config.get_task().sampling:
        return _work_of_sampled_groups(sampling, _prompt_lengths(sampling, corpus, plan.seq_len or 0).mean(), plan)
    if corpus is None or corpus.training is None:
        length = plan.seq_len or 0
        full_row = _Totals(float(length), length * (length + 1) / 2, max(1.0, length * supervised))
        return _work_of_equal_rows(full_row, rows_per_step, plan)

    epoch = np.sort(corpus.epoch(0))
    rows = [Row.from_rows(corpus.training.cache, corpus.training.row_plan.train, number) for number in _sample(epoch)]
    if rows_per_step > len(rows):
        mean_row = _Totals(*(total / len(rows) for total in _sum_rows(rows)))
        return _work_of_equal_rows(mean_row, rows_per_step, plan)
    # A short last step is real only if the sample is the whole epoch.
    usable_rows = len(rows) if len(rows) == len(epoch) else len(rows) - len(rows) % rows_per_step
    steps = [rows[start : start + rows_per_step] for start in range(0, usable_rows, rows_per_step)]
    return _work_of_steps(steps, plan)


def supervised_share(config: Config, corpus: Corpus | None, plan: StepPlan | None) -> float:
    """Return the share of tokens that are targets in the first step. Without a token cache, the task estimates it."""
    task = config.get_task()
    if task.sampling:  # A row of the shortest prompts has the most targets.
        seq_len = corpus.seq_len if corpus else config.data.seq_len or 0
        row = _row_of_rollouts(task.sampling, _prompt_lengths(task.sampling, corpus, seq_len).min(), seq_len)
        return row.targets / row.tokens
    if corpus is None or plan is None or config.data.streaming or corpus.eval_only:
        return task.supervised_share(config.data.marker)
    sample_plan = replace(plan, rows_per_step=min(plan.rows_per_step, _SAMPLE_ROWS))
    first_step = next(corpus.steps("train", sample_plan, None))
    targets = sum(len(lay_out(row, task).targets) for row in first_step.rows)
    return targets / first_step.info(task).tokens


def _prompt_lengths(sampling: RolloutSpec, corpus: Corpus | None, seq_len: int) -> np.ndarray:
    """Return the lengths of the prompts. Without data, a prompt is assumed to fill a row with its group of rollouts."""
    if corpus is None:
        return np.array([max(1, seq_len - sampling.row_length(0, sampling.rollouts))])
    source = corpus.prepared[0]
    return source.cache.table["first"][source.row_plan.splits != UNUSED]


def _row_of_rollouts(sampling: RolloutSpec, prompt_tokens: float, seq_len: int) -> _Totals:
    """Return a row that has one prompt, and as many of its rollouts as fit if all are as long as they may be."""
    branch = sampling.max_new_tokens + 1
    rollouts = min(sampling.rollouts, max(1, (seq_len - prompt_tokens + 1) // branch))
    attended = prompt_tokens**2 / 2 + rollouts * branch * (prompt_tokens + branch / 2)
    tokens = sampling.row_length(prompt_tokens, rollouts)
    return _Totals(float(tokens), float(attended), float(rollouts * sampling.max_new_tokens))


def _work_of_sampled_groups(sampling: RolloutSpec, prompt_tokens: float, plan: StepPlan) -> Work:
    row = _row_of_rollouts(sampling, prompt_tokens, plan.seq_len or 0)
    rows_per_prompt = math.ceil(sampling.rollouts * sampling.max_new_tokens / row.targets)
    return _work_of_equal_rows(row, plan.rows_per_step * rows_per_prompt, plan)


def _sample(row_numbers: np.ndarray) -> list[int]:
    """Pick evenly spaced rows, and return them in a fixed random order."""
    count = min(len(row_numbers), _SAMPLE_ROWS)
    picked = row_numbers[np.linspace(0, len(row_numbers) - 1, count).round().astype(int)]
    return picked[shuffled(count, 0)].tolist()


def _count_micro_batches(rows: int, plan: StepPlan) -> int:
    """Return the number of micro-batches that each data-parallel group runs for a step with this many rows."""
    return -(-rows // (plan.micro_batch_size * plan.data_parallel))


def _work_of_equal_rows(row: _Totals, rows_per_step: int, plan: StepPlan) -> Work:
    micro_batches = _count_micro_batches(rows_per_step, plan)
    rows_per_micro_batch = max(1, rows_per_step / (micro_batches * plan.data_parallel))
    return Work(
        micro_batches=micro_batches,
        tokens=row.tokens * rows_per_micro_batch,
        attended_pairs=row.attended * rows_per_micro_batch,
        targets=row.targets * rows_per_micro_batch,
        step_supervised_tokens=row.targets * rows_per_step,
        step_tokens=row.tokens * rows_per_step,
    )


def _work_of_steps(steps: list[list[Row]], plan: StepPlan) -> Work:
    """Average the work of these steps, with their rows dealt out to the groups as in training."""
    costliest = []
    for rows in steps:
        micro_batches = _count_micro_batches(len(rows), plan)
        for rows_by_group in assign_rows(rows, plan.data_parallel, plan.micro_batch_size, micro_batches):
            group_totals = [_sum_rows(group_rows) for group_rows in rows_by_group if group_rows]
            costliest.append(max(group_totals, key=lambda totals: totals.attended))
    micro_batch = _mean(costliest)
    step = _mean([_sum_rows(rows) for rows in steps])
    return Work(
        micro_batches=len(costliest) / len(steps),
        tokens=micro_batch.tokens,
        attended_pairs=micro_batch.attended,
        targets=min(micro_batch.targets, micro_batch.tokens),
        step_supervised_tokens=step.targets,
        step_tokens=step.tokens,
    )


def _sum_rows(rows: list[Row]) -> _Totals:
    pieces = np.concatenate([row.pieces for row in rows])
    return _Totals(
        tokens=float(np.sum(pieces["stop"] - pieces["start"])),
        attended=float(sum(row.attended for row in rows)),
        targets=float(pieces["targets"].sum()),
    )


def _mean(totals: list[_Totals]) -> _Totals:
    return _Totals(*np.mean(totals, axis=0).tolist())
