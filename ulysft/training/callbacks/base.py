"""The base class of callbacks."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ulysft.checkpoint.metrics_file import Metrics
from ulysft.errors import UserError, suggest
from ulysft.training.state import Outcome

if TYPE_CHECKING:
    from ulysft.training.trainer import Trainer


class Callback:
    """Watches a run, and may ask its trainer to save, evaluate or stop. Override the methods that you need.

    Every rank calls every method, in the order in which the callbacks were given. `trainer.is_rank0` tells which rank
    should write files.
    """

    def on_train_begin(self, trainer: Trainer) -> None:
        """The model is loaded. `trainer.step` is 0, or the step that the run resumes from."""

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        """A step is done. `metrics` is its line of metrics.jsonl."""

    def on_evaluate(self, trainer: Trainer, metrics: Metrics) -> None:
        """An evaluation is done. `metrics` is its line of metrics.jsonl, with `eval_loss` and the like."""

    def on_save(self, trainer: Trainer, checkpoint: Path) -> None:
        """A checkpoint is complete in the folder `checkpoint`."""

    def on_train_end(self, trainer: Trainer, outcome: Outcome) -> None:
        """The run has finished or stopped. This is not called after an error."""


def require_callback(callback: object) -> None:
    """Refuse what is not a callback, and a method that looks like an event's but would never be called."""
    if not isinstance(callback, Callback):
        hint = "Pass instances of subclasses of ulysft.Callback, as in callbacks=[MyCallback()]."
        raise UserError(f"The callbacks argument contains {callback!r}, which is not a callback.", hint)
    events = [name for name in vars(Callback) if name.startswith("on_")]
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in events:
            problem = f"{type(callback).__name__}.{name} would never be called.{suggest(name, events)}"
            raise UserError(problem, f"The methods that the trainer calls are {', '.join(events)}.")
