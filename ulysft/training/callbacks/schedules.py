"""The callbacks that decide when a run saves, evaluates, and stops unfinished."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from ulysft.checkpoint.metrics_file import Metrics
from ulysft.log import logger
from ulysft.planning.storage import SAVE_LATENCY_SECONDS, estimate_save_seconds
from ulysft.training.callbacks.base import Callback

if TYPE_CHECKING:
    from ulysft.training.trainer import Trainer

# A step, an evaluation or a save may take this much longer than it has so far.
_SAFETY_FACTOR = 1.2


class SaveSchedule(Callback):
    """Requests the saves of `train.save_every`, which is a number of steps, an epoch or a duration."""

    def on_train_begin(self, trainer: Trainer) -> None:
        self._last_save_time = trainer.clock()

    def on_save(self, trainer: Trainer, checkpoint: Path) -> None:
        self._last_save_time = trainer.clock()

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        settings = trainer.run.config.train
        if settings.save_every is None:
            return
        if settings.seconds_between_saves:
            is_due = trainer.is_rank0 and trainer.clock() - self._last_save_time >= settings.seconds_between_saves
        else:
            is_due = _is_multiple_of_interval(trainer, "save_every")
        # Nobody knows yet whether the job's first evaluation will outlast its time limit.
        precedes_first_evaluation = _evaluation_is_due(trainer) and trainer.state.evaluation_seconds is None
        if is_due or precedes_first_evaluation:
            trainer.request_save()


class EvaluationSchedule(Callback):
    """Requests the evaluations of `train.eval_on_start` and `train.eval_every`. The trainer evaluates the end."""

    def on_train_begin(self, trainer: Trainer) -> None:
        # An earlier job may have been stopped between this step's save and its evaluation.
        is_due = _evaluation_is_due(trainer) if trainer.step else trainer.run.config.train.eval_on_start
        if is_due and trainer.state.last_evaluated_step != trainer.step:
            trainer.request_evaluation()
        has_baseline = any(metrics["step"] == 0 for metrics in trainer.state.evaluations)
        if trainer.step and trainer.run.config.train.eval_on_start and not has_baseline:
            logger.warning(
                "train.eval_on_start has no effect, because this run began without it. "
                "To evaluate the starting model, run `ulysft eval` with the same settings."
            )

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        if _evaluation_is_due(trainer):
            trainer.request_evaluation()


class StopOnSignalOrTimeLimit(Callback):
    """Requests a stop after a signal, or when one more step might not end before SLURM's time limit."""

    def __init__(self, stop_reason: Callable[[float], str | None], closing_seconds: Callable[[], float]) -> None:
        """`stop_reason` takes the seconds until the next chance to stop. `closing_seconds` is what the loggers need."""
        self._stop_reason = stop_reason
        self._closing_seconds = closing_seconds
        self._longest_step_seconds = 0.0

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        self._longest_step_seconds = max(self._longest_step_seconds, metrics["seconds"])
        if trainer.state.save_seconds is None:
            save_seconds = estimate_save_seconds(trainer.run.setup.param_counts)
        else:
            save_seconds = SAVE_LATENCY_SECONDS + trainer.state.save_seconds
        evaluation_seconds = trainer.state.evaluation_seconds or 0.0
        work_seconds = self._longest_step_seconds + evaluation_seconds + save_seconds
        reason = self._stop_reason(_SAFETY_FACTOR * work_seconds + self._closing_seconds())
        if reason:
            trainer.request_stop(reason)
            trainer.requests.is_stop_urgent = True


def _evaluation_is_due(trainer: Trainer) -> bool:
    return trainer.run.spec.corpus.has_eval and _is_multiple_of_interval(trainer, "eval_every")


def _is_multiple_of_interval(trainer: Trainer, setting: str) -> bool:
    interval = trainer.run.config.train.steps_between(setting, trainer.run.plan)
    return interval is not None and trainer.step % interval == 0
