"""What the trainer knows of its run, what callbacks ask of it, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from ulysft.checkpoint.format import Checkpoint
from ulysft.checkpoint.metrics_file import Metrics
from ulysft.checkpoint.records import EvaluationData, RunRecord
from ulysft.training.metrics.text import describe_metric


@dataclass(frozen=True)
class Outcome:
    """How a call of `train` has ended."""

    step: int  # The last step that is done.
    final: Path | None  # None if the run saved and stopped before its end. Training again resumes it.
    best: Path | None = None  # With train.keep_best, this is set once there has been an evaluation.


class MetricAtStep(NamedTuple):
    """The value of one evaluation metric at one step."""

    name: str
    step: int
    value: float

    def __str__(self) -> str:
        return f"step {self.step} ({describe_metric(self.name, self.value)})"


@dataclass
class TrainerState:
    """What a run has saved and evaluated so far. Only the durations differ between the ranks."""

    record: RunRecord
    checkpoint: Checkpoint | None = None  # The newest one that this job has saved or resumed from.
    evaluations: list[Metrics] = field(default_factory=list)  # All so far, those of earlier jobs included.
    exported_step: int | None = None  # The step in final/, if the run is being extended past it.
    best: MetricAtStep | None = None  # What best/ holds.
    save_seconds: float | None = None  # How long the last save of this job took.
    evaluation_seconds: float | None = None

    @property
    def last_evaluated_step(self) -> int | None:
        return max((metrics["step"] for metrics in self.evaluations), default=None)

    def evaluation_data(self, set_name: str | None) -> EvaluationData:
        """Return what the run records of one named set, or without a name of all its evaluation data."""
        return self.record.evaluation.of_set(set_name) if self.record.evaluation else EvaluationData(data=None, since=0)

    def baseline(self, set_name: str | None) -> Metrics | None:
        """Return the evaluation before the first step, if there was one and the set has not changed since."""
        if self.evaluation_data(set_name).since > 0:
            return None
        return next((metrics for metrics in self.evaluations if metrics["step"] == 0), None)

    def comparable_evaluations(self, set_name: str | None) -> list[Metrics]:
        """Return the evaluations of trained weights since the set last changed."""
        since = self.evaluation_data(set_name).since
        return [metrics for metrics in self.evaluations if metrics["step"] >= max(1, since)]


@dataclass
class Requests:
    """What the callbacks have asked for since the trainer last looked."""

    save: bool = False
    evaluate: bool = False
    stop_reason: str | None = None  # Save, and stop unfinished.
    is_stop_urgent: bool = False  # There is no time to evaluate before the stop.
    finish_reason: str | None = None  # End the run here, and export it as if this were its last step.

    @classmethod
    def combine(cls, requests: Sequence["Requests"]) -> "Requests":
        """Return everything that any of `requests` asks for, with the first reason that is given."""
        return cls(
            save=any(request.save for request in requests),
            evaluate=any(request.evaluate for request in requests),
            stop_reason=next((request.stop_reason for request in requests if request.stop_reason), None),
            is_stop_urgent=any(request.is_stop_urgent for request in requests),
            finish_reason=next((request.finish_reason for request in requests if request.finish_reason), None),
        )
