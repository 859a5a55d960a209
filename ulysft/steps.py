"""The step calculator. The training loop takes its length and its learning rates from here."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ulysft.errors import UserError
from ulysft.topology import choose_sequence_parallel
from ulysft.units import parse_count


class BatchSizeError(UserError):
    """The batch sizes contradict each other on so many ranks."""


class GradAccumError(BatchSizeError):
    """`grad_accum` is set, and is not the value that the global batch size calls for."""


@dataclass(frozen=True)
class StepPlan:
    """A counted run. `rows` and `steps_per_epoch` are None for a stream whose length is not known."""

    max_steps: int
    steps_per_epoch: int | None
    rows: int | None
    rows_per_step: int
    tokens_per_step: int | None
    data_parallel: int
    sequence_parallel: int
    micro_batch_size: int
    grad_accum: int
    seq_len: int | None
    arithmetic: tuple[str, ...]

    @property
    def world_size(self) -> int:
        return self.data_parallel * self.sequence_parallel


def plan_steps(
    *,
    tokens: int | str | None = None,
    rows: int | None = None,
    seq_len: int | None = None,
    micro_batch_size: int = 1,
    grad_accum: int | None = None,
    world_size: int = 1,
    gpus_per_node: int | None = None,
    sequence_parallel: int | str = "auto",
    epochs: float = 1,
    global_batch_size: int | None = None,
    max_steps: int | None = None,
    token_budget: int | str | None = None,
    heads: int | None = None,
    resumed_rows_per_step: int | None = None,
) -> StepPlan:
    """Count the optimizer steps for `tokens` or `rows` of data. The defaults are those of a run.

    `max_steps` wins over `token_budget`, which wins over `epochs`. `heads`, the model's query heads, caps a
    `sequence_parallel` of auto or node. `resumed_rows_per_step` holds a step at the size it had on another number of
    ranks; places left over in its micro-batches are filled with empty rows.
    """
    _require_counts(rows=rows, seq_len=seq_len, max_steps=max_steps, world_size=world_size, gpus_per_node=gpus_per_node)
    _require_counts(micro_batch_size=micro_batch_size, grad_accum=grad_accum, global_batch_size=global_batch_size)
    if not 0 < epochs < math.inf:
        raise UserError(f"epochs is {epochs}.", "Give a number above zero.")
    if tokens is not None and rows is not None:
        raise UserError("Both tokens and rows are given.", "Give one of them.")

    sp = choose_sequence_parallel(sequence_parallel, world_size, gpus_per_node or min(world_size, 8), seq_len, heads)
    dp = world_size // sp
    work = [f"data parallel = {world_size} ranks / {sp} sequence parallel = {dp}"]
    if sequence_parallel == "auto" and seq_len is None and world_size > 1:
        work[0] += " (no row length is given, so rows are taken to be short)"

    rows_per_step = resumed_rows_per_step or _rows_per_step(micro_batch_size, grad_accum, dp, global_batch_size)
    accum = _ceil_div(rows_per_step, micro_batch_size * dp)
    empty = micro_batch_size * accum * dp - rows_per_step
    work.append(
        f"rows per step = {micro_batch_size} micro-batch x {accum} accumulation x {dp} data parallel"
        f"{f' - {empty} empty' if empty else ''} = {rows_per_step:,}"
    )

    if tokens is not None:
        rows = _rows_holding(parse_count(tokens, "tokens"), seq_len, "rows", work)
    steps_per_epoch = None
    if rows is not None:
        steps_per_epoch = _ceil_div(rows, rows_per_step)
        work.append(f"steps per epoch = ceil({rows:,} rows / {rows_per_step:,}) = {steps_per_epoch:,}")

    if max_steps is not None:
        work.append(f"max_steps = {max_steps:,}, as set")
    elif token_budget is not None:
        budget_rows = _rows_holding(parse_count(token_budget, "token_budget"), seq_len, "rows in the budget", work)
        max_steps = _ceil_div(budget_rows, rows_per_step)
        work.append(f"max_steps = ceil({budget_rows:,} rows / {rows_per_step:,}) = {max_steps:,}")
    elif steps_per_epoch is not None:
        max_steps = math.ceil(Fraction(str(epochs)) * steps_per_epoch)  # in floats, 1.1 x 10 would round up to 12
        work.append(f"max_steps = {steps_per_epoch:,} x {epochs:g} epochs = {max_steps:,}")
    else:
        hint = "Give tokens or rows, or set train.max_steps or train.token_budget."
        raise UserError("There is nothing to count.", hint)

    return StepPlan(
        max_steps=max_steps,
        steps_per_epoch=steps_per_epoch,
        rows=rows,
        rows_per_step=rows_per_step,
        tokens_per_step=rows_per_step * seq_len if seq_len else None,
        data_parallel=dp,
        sequence_parallel=sp,
        micro_batch_size=micro_batch_size,
        grad_accum=accum,
        seq_len=seq_len,
        arithmetic=tuple(work),
    )


@dataclass(frozen=True)
class Schedule:
    """The learning rate as a function of the step alone, so it is one curve on any number of ranks."""

    peak: float
    max_steps: int
    warmup_steps: int = 0
    decay: str = "cosine"
    warmup_curve: str = "linear"
    min_ratio: float = 0.0

    @property
    def highest_rate(self) -> float:
        """It is below `peak` if the run ends before its warm-up does."""
        return self.rate(self.max_steps) if self.warmup_steps > self.max_steps else self.peak

    def rate(self, step: int) -> float:
        """The rate of `step`, counted from 1. Linear warm-up starts above zero: no step is spent on nothing."""
        if step < self.warmup_steps:
            if self.warmup_curve == "log":
                return self.peak * math.log(step) / math.log(self.warmup_steps)
            return self.peak * step / self.warmup_steps
        done = max(0, step - 1 - self.warmup_steps) / max(1, self.max_steps - self.warmup_steps)
        left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "constant": 1.0}[self.decay]
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * left)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _require_counts(**counts: int | None) -> None:
    for name, value in counts.items():
        if value is not None and (not isinstance(value, int) or isinstance(value, bool) or value < 1):
            raise UserError(f"{name} is {value!r}.", "Give a whole number above zero.")


def _rows_holding(tokens: int, seq_len: int | None, label: str, work: list[str]) -> int:
    if seq_len is None:
        raise UserError("Tokens cannot be turned into rows without a row length.", "Give --seq-len (data.seq_len).")
    rows = _ceil_div(tokens, seq_len)
    work.append(f"{label} = ceil({tokens:,} tokens / {seq_len:,} a row) = {rows:,}")
    return rows


def _rows_per_step(micro_batch_size: int, grad_accum: int | None, dp: int, global_batch_size: int | None) -> int:
    at_once = micro_batch_size * dp
    if global_batch_size is None:
        return at_once * (grad_accum or 1)
    if grad_accum is not None and at_once * grad_accum != global_batch_size:
        raise GradAccumError(
            f"train.global_batch_size={global_batch_size} contradicts micro_batch_size {micro_batch_size} x grad_accum "
            f"{grad_accum} x {dp} data-parallel groups = {at_once * grad_accum}.",
            "Leave train.grad_accum unset, and it is derived.",
        )
    if global_batch_size % at_once:
        nearest = _ceil_div(global_batch_size, at_once) * at_once
        raise BatchSizeError(
            f"train.global_batch_size={global_batch_size} is not a multiple of micro_batch_size {micro_batch_size} x "
            f"{dp} data-parallel groups.",
            f"Set it to {nearest}, or change train.micro_batch_size or train.sequence_parallel.",
        )
    return global_batch_size
