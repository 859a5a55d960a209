"""What a run writes to its `output_dir`."""

from typing import NamedTuple

from ulysft.planning.memory import MemoryModel
from ulysft.units import parse_duration


class Storage(NamedTuple):
    checkpoint: int
    peak: int


def storage(model: MemoryModel, steps: int | None, step_seconds: float | None) -> Storage:
    """A checkpoint has each trained weight and its two moments in float32. The oldest goes once a new one is whole."""
    train, sizes = model.config.train, model.sizes
    checkpoint = 12 * sizes.trained
    export = 4 * sizes.trained if model.config.lora.r else sizes.total * model.dtype.itemsize
    every: float | None = None  # steps
    if isinstance(train.save_every, str):
        every = max(1, parse_duration(train.save_every, "train.save_every") / step_seconds) if step_seconds else 1
    elif train.save_every is not None:
        every = train.save_every
    saves = 1 if every is None else train.keep_checkpoints + 1 if steps is None else -int(-steps // every)
    saves += isinstance(train.save_every, str) and train.eval_every is not None  # before the first evaluation
    kept = min(saves, train.keep_checkpoints) * checkpoint
    return Storage(checkpoint, kept + max(export, checkpoint * (saves > train.keep_checkpoints)))
