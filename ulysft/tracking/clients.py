"""Each tracker's own calls. Where to send, and as whom, is in the tracker's usual environment variables."""

import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

Line = dict[str, Any]  # the numbers of a line of metrics.jsonl
PROJECT = "ulysft"


def place_of(line: Line) -> int:
    """A step's line comes before its evaluation's. Unlike a line's number, this is the same after any resume."""
    return 2 * line["step"] - ("eval_loss" not in line)


class Client(Protocol):
    """Making one opens the tracked run that has this id, or begins it."""

    def last_place(self, noted: int) -> int:
        """Of the lines that the tracker has. `noted` is that of the last one that was handed to a client."""

    def send(self, lines: list[Line]) -> None: ...

    def close(self, finished: bool) -> None: ...


class WeightsAndBiases:
    def __init__(self, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        import wandb

        env = os.environ
        self._run = wandb.init(
            id=run_id,
            resume="allow",
            reinit="finish_previous",
            project=env.get("WANDB_PROJECT", PROJECT),
            name=env.get("WANDB_NAME", folder.resolve().name),
            dir=env.get("WANDB_DIR", folder),
            config=settings,
            allow_val_change=True,
            settings=wandb.Settings(console="off", quiet=True),
        )
        self._run.define_metric("*", step_metric="step")

    def last_place(self, noted: int) -> int:
        return noted if self._run.offline else self._run.step - 1

    def send(self, lines: list[Line]) -> None:
        for line in lines:  # W&B takes nothing more for a step of its own, so an evaluation gets another
            self._run.log(line, step=place_of(line), commit=True)

    def close(self, finished: bool) -> None:
        self._run.finish(0 if finished else 255)


class MLflow:
    TAG = "ulysft.run"
    LINES_AT_ONCE, SETTINGS_AT_ONCE = 32, 100  # a request takes 1,000 values, and 100 parameters

    def __init__(self, run_id: str, folder: Path, settings: dict[str, Any]) -> None:
        env = os.environ
        env.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")  # its own take minutes, before anyone is told
        env.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
        import mlflow
        from mlflow.entities import Param

        self._client = client = mlflow.MlflowClient()
        if not (experiment := env.get("MLFLOW_EXPERIMENT_ID")):
            found = client.get_experiment_by_name(name := env.get("MLFLOW_EXPERIMENT_NAME", PROJECT))
            experiment = found.experiment_id if found else client.create_experiment(name)
        # The server names its runs. By a tag, one is found again even if its name never came back.
        if run_id == env.get("MLFLOW_RUN_ID"):
            run = client.get_run(run_id)
        elif runs := client.search_runs([experiment], f"tags.`{self.TAG}` = '{run_id}'"):
            run = runs[0]
        else:
            run = client.create_run(experiment, tags={self.TAG: run_id}, run_name=folder.resolve().name)
        self._id = run.info.run_id
        client.update_run(self._id, "RUNNING")
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in settings.items()}
        new = [Param(key, text[:500]) for key, text in texts.items() if key not in run.data.params]  # none may change
        for start in range(0, len(new), self.SETTINGS_AT_ONCE):
            client.log_batch(self._id, params=new[start : start + self.SETTINGS_AT_ONCE], synchronous=True)

    def last_place(self, noted: int) -> int:
        found = (one for key in ("loss", "eval_loss") for one in self._client.get_metric_history(self._id, key))
        return max((place_of({"step": one.step, one.key: one.value}) for one in found), default=0)

    def send(self, lines: list[Line]) -> None:
        from mlflow.entities import Metric

        for start in range(0, len(lines), self.LINES_AT_ONCE):
            now, some = int(1000 * time.time()), lines[start : start + self.LINES_AT_ONCE]
            values = [Metric(key, line[key], now, line["step"]) for line in some for key in line if key != "step"]
            self._client.log_batch(self._id, values, synchronous=True)

    def close(self, finished: bool) -> None:
        self._client.set_terminated(self._id, "FINISHED" if finished else "KILLED")


CLIENTS: dict[str, Callable[[str, Path, dict[str, Any]], Client]] = {"wandb": WeightsAndBiases, "mlflow": MLflow}
