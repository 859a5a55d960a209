"""Estimates what a run writes to its `output_dir`, and how long a checkpoint takes to write."""

import math
from typing import NamedTuple

from ulysft.config.schema import TrainSettings
from ulysft.planning.footprint import FP32_BYTES
from ulysft.planning.memory import MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.steps import StepPlan

# A save is assumed to take this long beside its writing, and to write at this speed.
SAVE_LATENCY_SECONDS = 5.0
_SAVE_BYTES_PER_SECOND = 200e6


class Storage(NamedTuple):
    checkpoint: int  # The bytes of one checkpoint.
    peak: int  # The most bytes that `output_dir` holds at any time.


def checkpoint_bytes(sizes: ParameterCounts) -> int:
    """Return the size of a checkpoint, which holds each trained weight and its two Adam moments in float32."""
    return 3 * FP32_BYTES * sizes.trained


def estimate_save_seconds(sizes: ParameterCounts) -> float:
    """Estimate how long a checkpoint takes to save, for a run that has not timed a save yet."""
    return SAVE_LATENCY_SECONDS + checkpoint_bytes(sizes) / _SAVE_BYTES_PER_SECOND


def estimate_storage(model: MemoryModel, plan: StepPlan | None, step_seconds: float | None) -> Storage:
    """Estimate the disk space of a run. Without a `plan`, the run is assumed to be long."""
    train, sizes = model.config.train, model.param_counts
    checkpoint = checkpoint_bytes(sizes)
    export = FP32_BYTES * sizes.trained if model.config.lora.r else sizes.total * model.dtype.itemsize
    saves = _count_saves(train, plan, step_seconds)

    retained = min(saves, train.keep_checkpoints) * checkpoint
    if train.keep_best:  # The best evaluation's checkpoint stays beside its export.
        retained += checkpoint + export
    # The oldest checkpoint is deleted only once a new one is complete. The final export comes after the last save.
    being_written = checkpoint if saves > train.keep_checkpoints else 0
    return Storage(checkpoint, retained + max(export, being_written))


def _count_saves(train: TrainSettings, plan: StepPlan | None, step_seconds: float | None) -> int:
    """Count a run's saves. Where their number is not known, return enough to make it delete an old checkpoint."""
    many = train.keep_checkpoints + 1
    if train.keep_best:  # Any evaluation may save.
        return many
    if train.save_every is None:  # Only the end of the run is saved.
        return 1
    if plan is None:
        return many
    steps_between_saves: float = train.steps_between("save_every", plan) or 1
    if train.seconds_between_saves and step_seconds:
        steps_between_saves = max(1, train.seconds_between_saves / step_seconds)
    saves = math.ceil(plan.max_steps / steps_between_saves)
    if train.eval_every is not None:  # The run also saves before its first evaluation.
        saves += 1
    return saves
