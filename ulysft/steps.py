"""Counts a run's optimizer steps, and gives each its learning rate. The trainer and `ulysft steps` both use this."""

import math
from dataclasses import dataclass
from fractions import Fraction

from ulysft.errors import UserError
from ulysft.topology import choose_sequence_parallel
from ulysft.units import format_count, parse_count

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
        raise UserError(f"epochs is {epochs}.", "Expected a number above zero.")
    if tokens is not None and rows is not None:
        raise UserError("The size of the data is given both in tokens and in rows.", "Pass only one of the two.")

    gpus_per_node = gpus_per_node or min(world_size, _DEFAULT_MAX_GPUS_PER_NODE)
    sp_size = choose_sequence_parallel(sequence_parallel, world_size, gpus_per_node, seq_len, heads)
    dp_size = world_size // sp_size
    arithmetic = [f"data-parallel size = world size {world_size} / sequence-parallel size {sp_size} = {dp_size}"]
    if sequence_parallel == "auto" and seq_len is None and world_size > 1:
        arithmetic[0] += " (assuming short rows, because no row length is set)"

    rows_per_step = resumed_rows_per_step or _rows_per_step(micro_batch_size, grad_accum, dp_size, global_batch_size)
    grad_accum = _ceil_div(rows_per_step, micro_batch_size * dp_size)
    arithmetic.append(_explain_rows_per_step(rows_per_step, micro_batch_size, grad_accum, dp_size))

    if tokens is not None:
        rows = _tokens_to_rows(parse_count(tokens, "tokens"), seq_len, "rows per epoch", arithmetic)
    steps_per_epoch = None
    if rows is not None:
        steps_per_epoch = _ceil_div(rows, rows_per_step)
        arithmetic.append(f"steps per epoch = {_explain_division(rows, 'row', rows_per_step, 'step')}")

    if max_steps is not None:
        arithmetic.append(f"total steps = {max_steps:,} (set by train.max_steps)")
    elif token_budget is not None:
        budget_tokens = parse_count(token_budget, "token_budget")
        budget_rows = _tokens_to_rows(budget_tokens, seq_len, "rows in the token budget", arithmetic)
        max_steps = _ceil_div(budget_rows, rows_per_step)
        arithmetic.append(f"total steps = {_explain_division(budget_rows, 'row', rows_per_step, 'step')}")
    elif steps_per_epoch is not None:
        # The product is exact, since a float that is a little too large would round up to one more step.
        max_steps = math.ceil(Fraction(str(epochs)) * steps_per_epoch)
        epoch_count = "1 epoch" if epochs == 1 else f"{epochs:g} epochs"
        formula = f"{format_count(steps_per_epoch, 'step')} per epoch x {epoch_count}"
        arithmetic.append(f"total steps = {formula} = {max_steps:,}")
    else:
        hint = "Pass the size in tokens or rows, or set train.max_steps or train.token_budget."
        raise UserError("There is nothing to count, because the size of the data is not known.", hint)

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
            raise UserError(f"{name} is {value!r}.", "Expected a whole number above zero.")


def _tokens_to_rows(tokens: int, seq_len: int | None, label: str, arithmetic: list[str]) -> int:
    """Return the number of full rows that hold the tokens, and add a line that begins with `label` to `arithmetic`."""
    if seq_len is None:
        problem = "The row length is not set, so a number of tokens cannot be converted to rows."
        raise UserError(problem, "Set data.seq_len, or pass --seq-len to `ulysft steps`.")
    arithmetic.append(f"{label} = {_explain_division(tokens, 'token', seq_len, 'row')}")
    return _ceil_div(tokens, seq_len)


def _explain_division(count: int, unit: str, group_size: int, group: str) -> str:
    """Return a division that rounds up, as in "ceil(100 rows / 8 rows per step) = 13"."""
    division = f"{format_count(count, unit)} / {format_count(group_size, unit)} per {group}"
    return f"ceil({division}) = {_ceil_div(count, group_size):,}"


def _rows_per_step(micro_batch_size: int, grad_accum: int | None, dp_size: int, global_batch_size: int | None) -> int:
    """Return the global batch size in rows. If it is given, check it against the other batch sizes."""
    rows_per_micro_step = micro_batch_size * dp_size
    if global_batch_size is None:
        return rows_per_micro_step * (grad_accum or 1)
    if grad_accum is not None and rows_per_micro_step * grad_accum != global_batch_size:
        raise GradAccumError(
            f"train.global_batch_size={global_batch_size} contradicts the other batch sizes: train.micro_batch_size "
            f"({micro_batch_size}) x train.grad_accum ({grad_accum}) x the data-parallel size ({dp_size}) = "
            f"{rows_per_micro_step * grad_accum}.",
            "Leave train.grad_accum unset, so that it is derived from the global batch size.",
        )
    if global_batch_size % rows_per_micro_step:
        next_multiple = _ceil_div(global_batch_size, rows_per_micro_step) * rows_per_micro_step
        raise BatchSizeError(
            f"train.global_batch_size={global_batch_size} is not a multiple of {rows_per_micro_step}, which is "
            f"train.micro_batch_size ({micro_batch_size}) x the data-parallel size ({dp_size}).",
            f"Set train.global_batch_size={next_multiple}.",
        )
    return global_batch_size


def _explain_rows_per_step(rows_per_step: int, micro_batch_size: int, grad_accum: int, dp_size: int) -> str:
    formula = f"micro-batch size {micro_batch_size} x gradient accumulation {grad_accum} x data-parallel size {dp_size}"
    empty_rows = micro_batch_size * grad_accum * dp_size - rows_per_step
    if empty_rows:
        formula += f" - {format_count(empty_rows, 'empty row')}"
    return f"rows per step = {formula} = {rows_per_step:,}"
