"""What a run writes to its `output_dir`."""

from typing import NamedTuple

from ulysft.planning.memory import MemoryModel
from ulysft.steps import StepPlan


class Storage(NamedTuple):
    checkpoint: int
    peak: int


def storage(model: MemoryModel, plan: StepPlan | None, step_seconds: float | None) -> Storage:
    """A checkpoint has each trained weight and its two moments in float32. The oldest goes once a new one is whole."""
    train, sizes = model.config.train, model.sizes
    checkpoint = 12 * sizes.trained
    export = 4 * sizes.trained if model.config.lora.r else sizes.total * model.dtype.itemsize
    saves = 1 if train.save_every is None else train.keep_checkpoints + 1
    if plan and train.save_every is not None:
        every: float = train.steps_between("save_every", plan) or 1
        if (seconds := train.seconds_between_saves) and step_seconds:
            every = max(1, seconds / step_seconds)
        saves = -int(-plan.max_steps // every)
    saves += train.save_every is not None and train.eval_every is not None  # before the first evaluation
    best = 0
    if train.keep_best:  # any evaluation may save, and the best one's checkpoint stays beside its export
        saves, best = train.keep_checkpoints + 1, checkpoint + export
    kept = min(saves, train.keep_checkpoints) * checkpoint + best
    return Storage(checkpoint, kept + max(export, checkpoint * (saves > train.keep_checkpoints)))
