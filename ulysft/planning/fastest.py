"""Searches for the fastest settings that fit, among those that change neither the steps nor the result."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.advice import Change, apply_changes
from ulysft.planning.duration import NOTICEABLE_SPEED_UP
from ulysft.planning.memory import MemoryModel
from ulysft.steps import StepPlan

# A function that estimates the seconds of a step.
StepTimer = Callable[[MemoryModel, MemoryConfig], float]

_SHIPPED_JSONS = ("zero3_ulysses", "zero3_no_offload", "zero2")
# With these values, the `memory` settings cost time only where the run would not fit otherwise.
_MEMORY_DEFAULTS = {
    "keep_activations": "auto",
    "keep_attention": True,
    "split_heads": True,
    "recompute_layers": "auto",
    "offload_activations": "auto",
    "fuse": "auto",
}


class TimedChanges(NamedTuple):
    """Overrides with which a run fits, and the seconds of a step under them."""

    changes: list[Change]
    seconds: float


def find_fastest(model: MemoryModel, steps: StepPlan, timer: StepTimer) -> TimedChanges | None:
    """Return the fastest combination of a DeepSpeed JSON, an `sp` and memory settings, or None if none fits."""
    resets = [
        Change(f"memory.{key}", default)
        for key, default in _MEMORY_DEFAULTS.items()
        if getattr(model.config.memory, key) != default
    ]

    def promise(changes: list[Change]) -> float:
        """Each change must pay for itself, so that the shorter of two equally fast lists is tried first."""
        return _time_with_ample_memory(model, changes + resets, timer) * NOTICEABLE_SPEED_UP ** len(changes)

    candidates = [json + layout for json, layout in product(_json_changes(model), _layout_changes(model, steps))]
    best = _time_if_fits(model, [], timer)
    for candidate in sorted(candidates, key=promise):
        changes = candidate + resets
        if best and not _is_faster(_time_with_ample_memory(model, changes, timer), best.seconds):
            continue
        timed = _time_if_fits(model, changes, timer)
        if timed and (best is None or _is_faster(timed.seconds, best.seconds)):
            best = timed
    return _without_idle_resets(model, best, resets, timer) if best else None


def _is_faster(seconds: float, other_seconds: float) -> bool:
    return seconds * NOTICEABLE_SPEED_UP < other_seconds


def _time_if_fits(model: MemoryModel, changes: list[Change], timer: StepTimer) -> TimedChanges | None:
    changed_model = apply_changes(model, changes)
    footprint = changed_model.footprint_if_fits()
    return TimedChanges(changes, timer(changed_model, footprint.memory)) if footprint else None


def _time_with_ample_memory(model: MemoryModel, changes: list[Change], timer: StepTimer) -> float:
    """Return the seconds of a step in which nothing is offloaded or recomputed. This lower bound needs no trace."""
    changed_model = apply_changes(model, changes)
    memory = replace(changed_model.memory_config(), keep_activations=len(changed_model.trained_layers))
    return timer(changed_model, memory)


def _without_idle_resets(
    model: MemoryModel, best: TimedChanges, resets: list[Change], timer: StepTimer
) -> TimedChanges:
    """Drop each reset that gains no noticeable time, so that its setting stays as the user gave it."""
    for reset in resets:
        if reset not in best.changes:
            continue
        without_reset = _time_if_fits(model, [change for change in best.changes if change != reset], timer)
        if without_reset and without_reset.seconds < best.seconds * NOTICEABLE_SPEED_UP:
            best = without_reset
    return best


def _json_changes(model: MemoryModel) -> Iterator[list[Change]]:
    """Yield no change, and then a change to each other shipped DeepSpeed JSON."""
    yield []
    current = model.config.deepspeed
    if any(current.literals()):  # Swapping this JSON would lose settings of the run, such as the learning rate.
        return
    for name in _SHIPPED_JSONS:
        if not (current.is_shipped and current.path.stem == name):
            yield [Change("ds_config", name)]


def _layout_changes(model: MemoryModel, steps: StepPlan) -> Iterator[list[Change]]:
    """Yield no change, and then a change to each other `sp` with which a step can keep its number of rows."""
    yield []
    train = model.config.train
    keep_rows_per_step = []
    if train.global_batch_size is None:
        keep_rows_per_step.append(Change("train.global_batch_size", steps.rows_per_step))
    if train.grad_accum is not None:
        keep_rows_per_step.append(Change("train.grad_accum", None))
    for sp in range(1, steps.world_size + 1):
        if sp == model.sp or steps.world_size % sp:
            continue
        rows_at_once = steps.world_size // sp * train.micro_batch_size
        if steps.rows_per_step % rows_at_once == 0:
            yield [Change("train.sequence_parallel", sp), *keep_rows_per_step]
