"""A small client for each tracker. The tracker's usual environment variables say where to send, and as whom."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

MetricsLine = dict[str, Any]  # One line of metrics.jsonl, from `as_scalars`.

BEFORE_FIRST_LINE = -1  # The evaluation of train.eval_on_start has the position 0.

_DEFAULT_PROJECT = "ulysft"


def line_position(step: int, *, is_evaluation: bool) -> int:
    """Number the lines of metrics.jsonl so that each step's line comes just before its evaluation's.

    Unlike a line number, this position is the same after any resume.
    """
    return 2 * step if is_evaluation else 2 * step - 1


def position_of(line: MetricsLine) -> int:
    return line_position(line["step"], is_evaluation="eval_loss" in line)


class TrackerClient(Protocol):
    """A connection to one tracked run. Making a client resumes the run that has the given id, or else creates it."""

    def last_position(self, recorded_position: int) -> int:
        """Return the position of the last line that the tracker has.

        `recorded_position` is that of the last line that was handed to a client, for a tracker that cannot be asked.
        """

    def send(self, lines: list[MetricsLine]) -> None:
        """Log lines that come after all those that the tracker has."""

    def close(self, finished: bool) -> None:
        """Mark the tracked run as finished, or else as interrupted."""


class WandbClient:
    """Sends to Weights & Biases."""

    _INTERRUPTED_EXIT_CODE = 255

    def __init__(self, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        import wandb

        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="finish_previous",
            project=os.environ.get("WANDB_PROJECT", _DEFAULT_PROJECT),
            name=os.environ.get("WANDB_NAME", folder.resolve().name),
            dir=os.environ.get("WANDB_DIR", folder),
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="step")

    def last_position(self, recorded_position: int) -> int:
        return recorded_position if self._run.offline else self._run.step - 1

    def send(self, lines: list[MetricsLine]) -> None:
        # W&B takes nothing more for a step that it has committed. So its own step is the line's position, which differs
        # between a training step and its evaluation, and the charts use our "step" field.
        for line in lines:
            self._run.log(line, step=position_of(line), commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(0 if finished else self._INTERRUPTED_EXIT_CODE)


class MlflowClient:
    """Sends to MLflow."""

    _RUN_ID_TAG = "ulysft.run"
    _LOSS_KEYS = ("loss", "eval_loss")
    # One request may hold 1,000 metric values, or 100 parameters.
    _METRICS_PER_REQUEST = 1000
    _PARAMS_PER_REQUEST = 100
    _MAX_PARAM_LENGTH = 500

    def __init__(self, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        # MLflow's own retries would take minutes, before the user is told anything.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow

        self._client = mlflow.MlflowClient()
        run = self._find_or_create_run(run_id, folder)
        self._mlflow_run_id = run.info.run_id
        self._client.update_run(self._mlflow_run_id, "RUNNING")
        # MLflow lets no parameter change once it is logged.
        self._log_params({key: value for key, value in settings.items() if key not in run.data.params})

    def last_position(self, recorded_position: int) -> int:
        positions = [
            line_position(metric.step, is_evaluation=key == "eval_loss")
            for key in self._LOSS_KEYS
            for metric in self._client.get_metric_history(self._mlflow_run_id, key)
        ]
        return max(positions, default=BEFORE_FIRST_LINE)

    def send(self, lines: list[MetricsLine]) -> None:
        from mlflow.entities import Metric

        timestamp_ms = int(1000 * time.time())
        metrics = []
        for line in lines:
            # A line may be divided between two requests. The loss marks it as sent, so that comes last.
            keys = sorted(line.keys() - {"step"}, key=lambda key: key in self._LOSS_KEYS)
            metrics += [Metric(key, line[key], timestamp_ms, line["step"]) for key in keys]
        for start in range(0, len(metrics), self._METRICS_PER_REQUEST):
            batch = metrics[start : start + self._METRICS_PER_REQUEST]
            self._client.log_batch(self._mlflow_run_id, batch, synchronous=True)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._mlflow_run_id, "FINISHED" if finished else "KILLED")

    def _find_or_create_run(self, run_id: str, folder: Path) -> Any:
        """Return MLflow's run for our `run_id`.

        The server chooses its runs' ids, so ours is a tag. That finds a run again even if the response to creating it
        was lost.
        """
        experiment_id = self._find_or_create_experiment()
        if run_id == os.environ.get("MLFLOW_RUN_ID"):
            return self._client.get_run(run_id)
        if runs := self._client.search_runs([experiment_id], f"tags.`{self._RUN_ID_TAG}` = '{run_id}'"):
            return runs[0]
        return self._client.create_run(experiment_id, tags={self._RUN_ID_TAG: run_id}, run_name=folder.resolve().name)

    def _find_or_create_experiment(self) -> str:
        if experiment_id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
            return experiment_id
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME", _DEFAULT_PROJECT)
        experiment = self._client.get_experiment_by_name(name)
        return experiment.experiment_id if experiment else self._client.create_experiment(name)

    def _log_params(self, settings: dict[str, Any]) -> None:
        from mlflow.entities import Param

        params = []
        for key, value in settings.items():
            text = value if isinstance(value, str) else json.dumps(value)
            params.append(Param(key, text[: self._MAX_PARAM_LENGTH]))
        for start in range(0, len(params), self._PARAMS_PER_REQUEST):
            batch = params[start : start + self._PARAMS_PER_REQUEST]
            self._client.log_batch(self._mlflow_run_id, params=batch, synchronous=True)


# Each tracker's client, by its name in `train.report_to`. The arguments are the run's id, folder and settings.
CLIENTS: dict[str, Callable[[str, Path, dict[str, Any]], TrackerClient]] = {
    "wandb": WandbClient,
    "mlflow": MlflowClient,
}
