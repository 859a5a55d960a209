"""`train.keep_best` and `train.patience`. Both go by the evaluations in metrics.jsonl, and so outlast a resume."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ulysft.checkpoint.finding import find_checkpoint
from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.training import best_export
from ulysft.training.evaluation import describe_figure
from ulysft.training.identity import run_identity
from ulysft.training.run import Run


class BestSoFar:
    """The same on all ranks. Of equal figures the first is the best."""

    def __init__(self, run: Run, folder: OutputFolder) -> None:
        self.run, self.folder, self.settings = run, folder, run.config.train
        self.figure = self.settings.keep_best or "loss"
        self.step: int | None = None
        self.value = math.nan
        self.waited = 0  # evaluations since that one
        self.kept: tuple[int, float] | None = None  # the step and the figure in best/
        self._measure = {"figure": self.figure, "data": run.spec.eval_content}

    @property
    def path(self) -> Path | None:
        return self.folder.best if self.kept else None

    @property
    def out_of_patience(self) -> bool:
        return self.settings.patience is not None and self.waited >= self.settings.patience

    def see(self, record: dict[str, Any]) -> None:
        value, self.waited = record[f"eval_{self.figure}"], self.waited + 1
        if self._beats(value, self.value):
            self.step, self.value, self.waited = record["step"], value, 0

    def resume(self, evaluations: list[dict[str, Any]]) -> None:
        for record in evaluations:
            self.see(record)
        if self.settings.keep_best:
            ranks, identity = self.run.ranks, run_identity(self.run.spec)
            self.kept = ranks.run_on_rank0(lambda: best_export.reopen(self.folder.best, identity, self._measure))
            if self._is_ahead and (checkpoint := ranks.run_on_rank0(self._saved)):
                self._export(checkpoint)
        elif best_export.record_of(self.folder.best):
            logger.warning(f"Without train.keep_best, {self.folder.best} stays as it is.")

    def keep(self, record: dict[str, Any], save: Callable[[], Checkpoint]) -> None:
        """best/ may be of a later step than the run resumed from, or lack an earlier one. It only ever gets better."""
        self.see(record)
        value = record[f"eval_{self.figure}"]
        if self.settings.keep_best and self._beats(value, self.kept[1] if self.kept else math.nan):
            self._export(save(), value)

    def describe(self, step: int | None, value: float) -> str:
        return f"step {step}, with {describe_figure(self.figure, value)}"

    @property
    def _is_ahead(self) -> bool:
        return self._beats(self.value, self.kept[1] if self.kept else math.nan)

    def _beats(self, value: float, other: float) -> bool:
        better = value < other if self.figure == "loss" else value > other
        return math.isfinite(value) and (better or math.isnan(other))

    def _saved(self) -> Checkpoint | None:
        try:
            if found := find_checkpoint(self.folder.checkpoints / f"step-{self.step}"):
                return found
        except UserError as error:
            logger.warning(error.problem)
        logger.warning(
            f"The best evaluation was at {self.describe(self.step, self.value)}, but that checkpoint is gone. "
            f"{self.folder.best} will hold the best of those that can still be kept."
        )
        return None

    def _export(self, checkpoint: Checkpoint, value: float | None = None) -> None:
        kept = checkpoint.step, self.value if value is None else value
        chosen, folder = self._measure | {"value": kept[1]}, self.folder
        self.run.ranks.run_on_rank0(lambda: best_export.replace(folder.best, checkpoint, chosen, folder.exported))
        self.kept = kept
        logger.info(f"{self.folder.best} now holds {self.describe(*kept)}.")
