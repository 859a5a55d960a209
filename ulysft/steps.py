"""Counts a run's optimizer steps, and gives each its learning rate. The trainer and `ulysft steps` both use this."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ulysft.errors import UserError
from ulysft.topology import choose_sequence_parallel
from ulysft.units import parse_count

_DEFAULT_MAX_GPUS_PER_NODE = 8


class BatchSizeError(UserError):
    """The batch sizes contradict each other on this number of ranks."""


class GradAccumError(BatchSizeError):
    """`grad_accum` is set, and is not the value that the global batch size calls for."""


@dataclass(frozen=True)
class StepPlan:
    """How many steps a run has, and how many rows go into each.

    `rows` and `steps_per_epoch` are None for a stream whose length is not known. `arithmetic` shows how the numbers
    were derived, in lines for the user.
    """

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

    `max_steps` overrides `token_budget`, which overrides `epochs`. `heads` is the model's number of query heads, and
    caps a `sequence_parallel` of auto or node. `resumed_rows_per_step` keeps a step at the size that it had on another
    number of ranks; the places that are left over in its micro-batches are filled with empty rows.
    """
    _require_counts(rows=rows, seq_len=seq_len, max_steps=max_steps, world_size=world_size, gpus_per_node=gpus_per_node)
    _require_counts(micro_batch_size=micro_batch_size, grad_accum=grad_accum, global_batch_size=global_batch_size)
    if not 0 < epochs < math.inf:
        raise UserError(f"epochs is {epochs}.", "Give a number above zero.")
    if tokens is not None and rows is not None:
        raise UserError("Both tokens and rows are given.", "Give one of them.")

    gpus_per_node = gpus_per_node or min(world_size, _DEFAULT_MAX_GPUS_PER_NODE)
    sp_size = choose_sequence_parallel(sequence_parallel, world_size, gpus_per_node, seq_len, heads)
    dp_size = world_size // sp_size
    arithmetic = [f"data parallel = {world_size} ranks / {sp_size} sequence parallel = {dp_size}"]
    if sequence_parallel == "auto" and seq_len is None and world_size > 1:
        arithmetic[0] += " (no row length is given, so rows are taken to be short)"

    rows_per_step = resumed_rows_per_step or _rows_per_step(micro_batch_size, grad_accum, dp_size, global_batch_size)
    grad_accum = _ceil_div(rows_per_step, micro_batch_size * dp_size)
    arithmetic.append(_explain_rows_per_step(rows_per_step, micro_batch_size, grad_accum, dp_size))

    if tokens is not None:
        rows = _tokens_to_rows(parse_count(tokens, "tokens"), seq_len, "rows", arithmetic)
    steps_per_epoch = None
    if rows is not None:
        steps_per_epoch = _ceil_div(rows, rows_per_step)
        arithmetic.append(f"steps per epoch = ceil({rows:,} rows / {rows_per_step:,}) = {steps_per_epoch:,}")

    if max_steps is not None:
        arithmetic.append(f"max_steps = {max_steps:,}, as set")
    elif token_budget is not None:
        budget_tokens = parse_count(token_budget, "token_budget")
        budget_rows = _tokens_to_rows(budget_tokens, seq_len, "rows in the budget", arithmetic)
        max_steps = _ceil_div(budget_rows, rows_per_step)
        arithmetic.append(f"max_steps = ceil({budget_rows:,} rows / {rows_per_step:,}) = {max_steps:,}")
    elif steps_per_epoch is not None:
        # The product is exact, since a float that is a little too large would round up to one more step.
        max_steps = math.ceil(Fraction(str(epochs)) * steps_per_epoch)
        arithmetic.append(f"max_steps = {steps_per_epoch:,} x {epochs:g} epochs = {max_steps:,}")
    else:
        hint = "Give tokens or rows, or set train.max_steps or train.token_budget."
        raise UserError("There is nothing to count.", hint)

    return StepPlan(
        max_steps=max_steps,
        steps_per_epoch=steps_per_epoch,
        rows=rows,
        rows_per_step=rows_per_step,
        tokens_per_step=rows_per_step * seq_len if seq_len else None,
        data_parallel=dp_size,
        sequence_parallel=sp_size,
        micro_batch_size=micro_batch_size,
        grad_accum=grad_accum,
        seq_len=seq_len,
        arithmetic=tuple(arithmetic),
    )


@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule. It depends on the step alone, so it is the same curve on any number of ranks."""

    peak: float  # The learning rate at the end of the warm-up.
    max_steps: int
    warmup_steps: int = 0
    decay: str = "cosine"
    warmup_curve: str = "linear"
    min_ratio: float = 0.0  # The decay ends at this share of `peak`.

    @property
    def highest_learning_rate(self) -> float:
        """The highest learning rate that the run reaches. It is below `peak` if the run ends during its warm-up."""
        return self.rate(self.max_steps) if self.warmup_steps > self.max_steps else self.peak

    def rate(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1. A linear warm-up starts above zero, to waste no step."""
        if step < self.warmup_steps:
            if self.warmup_curve == "log":
                return self.peak * math.log(step) / math.log(self.warmup_steps)
            return self.peak * step / self.warmup_steps
        progress = max(0, step - 1 - self.warmup_steps) / max(1, self.max_steps - self.warmup_steps)
        decay_factors = {"cosine": (1 + math.cos(math.pi * progress)) / 2, "linear": 1 - progress, "constant": 1.0}
        return self.peak * (self.min_ratio + (1 - self.min_ratio) * decay_factors[self.decay])


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _require_counts(**counts: int | None) -> None:
    """Require each keyword's value to be a whole number above zero, or None."""
    for name, value in counts.items():
        if value is None:
            continue
        if not isinstance(value, int) or isinstance(value, bool) or value < 1:
            raise UserError(f"{name} is {value!r}.", "Give a whole number above zero.")


def _tokens_to_rows(tokens: int, seq_len: int | None, label: str, arithmetic: list[str]) -> int:
    """Return the number of full rows that hold the tokens, and add a line that begins with `label` to `arithmetic`."""
    if seq_len is None:
        raise UserError("Tokens cannot be turned into rows without a row length.", "Give --seq-len (data.seq_len).")
    rows = _ceil_div(tokens, seq_len)
    arithmetic.append(f"{label} = ceil({tokens:,} tokens / {seq_len:,} a row) = {rows:,}")
    return rows


def _rows_per_step(micro_batch_size: int, grad_accum: int | None, dp_size: int, global_batch_size: int | None) -> int:
    """Return the global batch size in rows. If it is given, check it against the other batch sizes."""
    rows_per_micro_step = micro_batch_size * dp_size
    if global_batch_size is None:
        return rows_per_micro_step * (grad_accum or 1)
    if grad_accum is not None and rows_per_micro_step * grad_accum != global_batch_size:
        raise GradAccumError(
            f"train.global_batch_size={global_batch_size} contradicts micro_batch_size {micro_batch_size} x grad_accum "
            f"{grad_accum} x {dp_size} data-parallel groups = {rows_per_micro_step * grad_accum}.",
            "Leave train.grad_accum unset, and it is derived.",
        )
    if global_batch_size % rows_per_micro_step:
        next_multiple = _ceil_div(global_batch_size, rows_per_micro_step) * rows_per_micro_step
        raise BatchSizeError(
            f"train.global_batch_size={global_batch_size} is not a multiple of micro_batch_size {micro_batch_size} x "
            f"{dp_size} data-parallel groups.",
            f"Set it to {next_multiple}, or change train.micro_batch_size or train.sequence_parallel.",
        )
    return global_batch_size


def _explain_rows_per_step(rows_per_step: int, micro_batch_size: int, grad_accum: int, dp_size: int) -> str:
    formula = f"{micro_batch_size} micro-batch x {grad_accum} accumulation x {dp_size} data parallel"
    empty_rows = micro_batch_size * grad_accum * dp_size - rows_per_step
    if empty_rows:
        formula += f" - {empty_rows} empty"
    return f"rows per step = {formula} = {rows_per_step:,}"
