"""The fastest settings that fit, among those that change neither the steps nor the result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.advice import Change, changed
from ulysft.planning.duration import NOTICEABLE_SPEED_UP
from ulysft.planning.memory import MemoryModel
from ulysft.steps import StepPlan

Timing = Callable[[MemoryModel, MemoryConfig], float]  # the seconds of a step

_ZERO = ("zero3_ulysses", "zero3_no_offload", "zero2")
_FREE = {
    "keep_activations": "auto",
    "keep_attention": True,
    "split_heads": True,
    "recompute_layers": "auto",
    "offload_activations": "auto",
    "fuse": "auto",
}


class Fastest(NamedTuple):
    changes: list[Change]
    seconds: float


def fastest(model: MemoryModel, steps: StepPlan, timing: Timing) -> Fastest | None:
    """None if no such settings fit."""

    def tried(changes: list[Change]) -> Fastest | None:
        footprint = (other := changed(model, changes)).fitting()
        return Fastest(changes, timing(other, footprint.memory)) if footprint else None

    def at_best(changes: list[Change]) -> float:
        """With nothing offloaded or recomputed. This needs no trace."""
        other = changed(model, changes)
        return timing(other, replace(other.memory_config(), keep_activations=len(other.trained_layers)))

    freed = [
        Change(f"memory.{key}", value) for key, value in _FREE.items() if getattr(model.config.memory, key) != value
    ]
    options = [[*zero, *layout, *freed] for zero, layout in product(_zero_settings(model), _layouts(model, steps))]
    bounds = [
        at_best(changes) * NOTICEABLE_SPEED_UP ** len(changes[: len(changes) - len(freed)]) for changes in options
    ]
    best = tried([])
    for _, changes in sorted(zip(bounds, options, strict=True), key=lambda option: option[0]):
        if best is None or at_best(changes) * NOTICEABLE_SPEED_UP < best.seconds:
            found = tried(changes)
            best = found if found and (best is None or found.seconds * NOTICEABLE_SPEED_UP < best.seconds) else best
    for change in freed:  # those that made no difference stay as they were set
        if best and change in best.changes:
            fewer = tried([one for one in best.changes if one != change])
            best = fewer if fewer and fewer.seconds < best.seconds * NOTICEABLE_SPEED_UP else best
    return best


def _zero_settings(model: MemoryModel) -> Iterator[list[Change]]:
    """A JSON that holds settings of the run, such as its rate, cannot just be swapped for another."""
    yield []
    zero = model.config.deepspeed
    if not any(zero.literals()):
        yield from ([Change("ds_config", name)] for name in _ZERO if not (zero.is_shipped and zero.path.stem == name))


def _layouts(model: MemoryModel, steps: StepPlan) -> Iterator[list[Change]]:
    """Each other `sp` on which a step can have the rows that it has now."""
    yield []
    train, world, rows = model.config.train, steps.world_size, steps.rows_per_step
    same_rows = [Change("train.global_batch_size", rows)] * (train.global_batch_size is None)
    same_rows += [Change("train.grad_accum", None)] * (train.grad_accum is not None)
    for sp in range(1, world + 1):
        if sp != model.sp and world % sp == 0 and rows % (world // sp * train.micro_batch_size) == 0:
            yield [Change("train.sequence_parallel", sp), *same_rows]
