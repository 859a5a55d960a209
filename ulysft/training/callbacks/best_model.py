"""The callbacks of `train.keep_best` and `train.patience`.

Both go by the evaluations in metrics.jsonl, so a resumed run decides as an uninterrupted one would.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ulysft.checkpoint.export_record import export_record_or_none
from ulysft.checkpoint.finding import find_checkpoint
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.metrics_file import Metrics
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.checkpoint.records import BestMetric
from ulysft.errors import UserError
from ulysft.export.best import reopen_best, replace_best
from ulysft.log import logger
from ulysft.tasks import Task
from ulysft.training.callbacks.base import Callback
from ulysft.training.state import MetricAtStep, Outcome
from ulysft.units import format_count

if TYPE_CHECKING:
    from ulysft.training.trainer import Trainer


def is_better(task: Task, candidate: MetricAtStep, best: MetricAtStep | None) -> bool:
    """Tell whether `candidate` improves on `best`. A value that is not finite never does."""
    if not math.isfinite(candidate.value):
        return False
    if best is None:
        return True
    return candidate.value < best.value if task.is_lower_better(candidate.name) else candidate.value > best.value


def best_evaluation(task: Task, evaluations: Sequence[Metrics], metric: str) -> MetricAtStep | None:
    """Return the best value of a metric. Of equal values, the first is the best."""
    best = None
    for metrics in evaluations:
        candidate = MetricAtStep(metric, metrics["step"], metrics[f"eval_{metric}"])
        if is_better(task, candidate, best):
            best = candidate
    return best


def _watched_set(trainer: Trainer) -> str | None:
    """Return the evaluation set whose metric `train.keep_best` names, or None for all the data."""
    config, task = trainer.run.config, trainer.run.spec.task
    sets = {f"{name}_{metric}": name for name in config.data.eval_set_names for metric in ("loss", *task.eval_metrics)}
    return sets.get(config.train.keep_best or "loss")


class Patience(Callback):
    """Finishes the run once `train.patience` evaluations in a row have not improved on the best."""

    def on_train_begin(self, trainer: Trainer) -> None:
        if not trainer.requests.evaluate:
            self._check(trainer)

    def on_evaluate(self, trainer: Trainer, metrics: Metrics) -> None:
        self._check(trainer)

    def _check(self, trainer: Trainer) -> None:
        settings = trainer.run.config.train
        if settings.patience is None:
            return
        metric = settings.keep_best or "loss"
        evaluations = trainer.state.comparable_evaluations(_watched_set(trainer))
        best = best_evaluation(trainer.run.spec.task, evaluations, metric)
        since_best = [metrics for metrics in evaluations if best is None or metrics["step"] > best.step]
        if len(since_best) >= settings.patience:
            limit = f"{format_count(settings.patience, 'evaluation')} (train.patience)"
            trainer.requests.finish_reason = f"The evaluation {metric} has not improved for {limit}, so the run ends"


class KeepBestModel(Callback):
    """Keeps an export of the best evaluation in `output_dir/best`.

    After a resume, that folder may hold a later step than the run is at, or lack an earlier one. It is only ever
    replaced by something better.
    """

    def on_train_begin(self, trainer: Trainer) -> None:
        state, folder, ranks = trainer.state, trainer.folder, trainer.run.ranks
        metric = trainer.run.config.train.keep_best
        if not metric:
            if export_record_or_none(folder.best):
                logger.warning(f"train.keep_best is not set, so this run will not update the model in {folder.best}.")
            return
        eval_data = state.evaluation_data(_watched_set(trainer)).data
        record = ranks.run_on_rank0(lambda: reopen_best(folder.best, state.record.identity, metric, eval_data))
        if record and record.best:
            state.best = MetricAtStep(metric, record.step, record.best.value)
        # An earlier job may have been killed between an evaluation and its export.
        best = best_evaluation(trainer.run.spec.task, state.comparable_evaluations(_watched_set(trainer)), metric)
        if best and is_better(trainer.run.spec.task, best, state.best):
            checkpoint = ranks.run_on_rank0(lambda: _checkpoint_of(best, folder))
            if checkpoint:
                self._export(trainer, checkpoint, best)

    def on_evaluate(self, trainer: Trainer, metrics: Metrics) -> None:
        metric = trainer.run.config.train.keep_best
        if not metric or not trainer.step:
            return
        candidate = MetricAtStep(metric, trainer.step, metrics[f"eval_{metric}"])
        if is_better(trainer.run.spec.task, candidate, trainer.state.best):
            self._export(trainer, trainer.save_checkpoint(), candidate)

    def on_train_end(self, trainer: Trainer, outcome: Outcome) -> None:
        state, task = trainer.state, trainer.run.spec.task
        first_evaluation = state.baseline(_watched_set(trainer))
        if outcome.final is None or state.best is None or first_evaluation is None:
            return
        baseline = best_evaluation(task, [first_evaluation], state.best.name)
        if baseline and not is_better(task, state.best, baseline):
            logger.warning(
                f"Training has not improved on the starting model. The best evaluation is at {state.best}, "
                f"and the baseline at {baseline}."
            )

    def _export(self, trainer: Trainer, checkpoint: Checkpoint, best: MetricAtStep) -> None:
        folder, ranks = trainer.folder, trainer.run.ranks
        eval_data = trainer.state.evaluation_data(_watched_set(trainer)).data
        reason = BestMetric(figure=best.name, data=eval_data, value=best.value)
        ranks.run_on_rank0(lambda: replace_best(folder.best, checkpoint, reason, trainer.state.exported_step))
        ranks.run_on_rank0(folder.prune)  # The checkpoint of the previous best is no longer spared.
        trainer.state.best = best
        logger.info(f"Exported the best model so far, from {best}, to {folder.best}.")


def _checkpoint_of(best: MetricAtStep, folder: OutputFolder) -> Checkpoint | None:
    try:
        checkpoint = find_checkpoint(folder.checkpoints / f"step-{best.step}")
    except UserError as error:
        logger.warning(error.problem)
        checkpoint = None
    if checkpoint is None:
        logger.warning(
            f"The best evaluation was at {best}, but the checkpoint of that step is missing or damaged. "
            f"{folder.best} will hold the best model among the steps that can still be exported."
        )
    return checkpoint
