"""Writes the metrics of each step and each evaluation to metrics.jsonl, the console and the trackers."""

from __future__ import annotations

import copy
import json
import os
import socket
import statistics
import subprocess
import sys
import textwrap
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ulysft.checkpoint.metrics_file import METRICS_FILE, Metrics, is_evaluation, read_metrics_up_to, warn_if_changed
from ulysft.checkpoint.output_folder import TENSORBOARD_EVENT_FILES
from ulysft.data import report
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.tracking import sender
from ulysft.tracking.scalars import as_scalars
from ulysft.training.callbacks.base import Callback
from ulysft.training.metrics.text import describe_metric, describe_metrics, without_prefix
from ulysft.training.setup import RunSpec
from ulysft.training.state import Outcome
from ulysft.training.summary import write_settings
from ulysft.units import format_duration

if TYPE_CHECKING:
    from ulysft.training.trainer import Trainer


class Logger(ABC):
    """One destination of the metrics. Loggers exist only on rank 0. To add one, list its class in `LOGGERS`."""

    name: str | None = None  # Its name in train.report_to. Every run has the loggers without a name.
    closing_seconds = 0.0  # The longest that `close` takes when the run stops unfinished.

    def __init__(self, spec: RunSpec, folder: Path) -> None:
        self.spec = spec
        self.folder = folder

    def start(self, earlier: list[Metrics]) -> None:  # noqa: B027
        """Begin with the lines up to the checkpoint that the run resumes from. Any later ones will be logged again."""

    @abstractmethod
    def log(self, metrics: Metrics) -> None:
        """Log the line of a step or an evaluation."""

    def close(self, finished: bool) -> None:  # noqa: B027
        """End the log. The run is `finished` unless it has stopped or failed."""


class MetricsFile(Logger):
    def start(self, earlier: list[Metrics]) -> None:
        disk.write_text(self.folder / METRICS_FILE, "".join(json.dumps(metrics) + "\n" for metrics in earlier))

    def log(self, metrics: Metrics) -> None:
        with (self.folder / METRICS_FILE).open("a", encoding="utf-8") as file:
            file.write(json.dumps(metrics) + "\n")
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of its metrics.


class TensorBoard(Logger):
    """Writes with TensorBoard's `RecordWriter`. `SummaryWriter` writes in a thread, which a full disk would crash."""

    name = "tensorboard"

    def start(self, earlier: list[Metrics]) -> None:
        from torch.utils.tensorboard import summary

        folder = self.folder / "tensorboard"
        folder.mkdir(exist_ok=True)
        for old_file in folder.glob(TENSORBOARD_EVENT_FILES):
            old_file.unlink()
        unique_name = f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._path = folder / TENSORBOARD_EVENT_FILES.replace("*", unique_name)
        # The indent makes it a block of code, so that TensorBoard does not read the user's text as Markdown.
        sample = summary.text("sample", textwrap.indent(report.render_first_example(self.spec.corpus), "    "))
        self._append([{"file_version": "brain.Event:2"}, {"summary": sample}])
        for metrics in earlier:
            self.log(metrics)

    def log(self, metrics: Metrics) -> None:
        from torch.utils.tensorboard import summary

        events = [
            {"step": metrics["step"], "summary": summary.scalar(name, value)}
            for name, value in as_scalars(metrics).items()
            if name != "step"
        ]
        self._append(events)

    def _append(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


class Console(Logger):
    def start(self, earlier: list[Metrics]) -> None:
        self._recent_step_seconds: deque[float] = deque(maxlen=20)

    def log(self, metrics: Metrics) -> None:
        if is_evaluation(metrics):
            task, pooled = self.spec.task, without_prefix(metrics, "eval")
            logger.info(f"evaluation at step {metrics['step']}: {describe_metrics(task, pooled)}")
            for name in pooled.get("sets", ()):
                logger.info(f"  {name}: {describe_metrics(task, without_prefix(pooled, name))}")
        else:
            self._recent_step_seconds.append(metrics["seconds"])
            logger.info(self._describe_step(metrics))

    def _describe_step(self, metrics: Metrics) -> str:
        step, max_steps, flops = metrics["step"], self.spec.plan.max_steps, metrics["flops_per_second"]
        parts = [f"step {step:>{len(str(max_steps))}}/{max_steps}", f"loss {metrics['loss']:.4f}"]
        parts += [describe_metric(name, metrics[name]) for name in self.spec.task.step_metrics if name in metrics]
        parts += [f"grad norm {metrics['grad_norm']:.3g}", f"lr {metrics['lr']:.2e}"]
        parts.append(f"{metrics['tokens_per_second']:,.0f} tokens/s")
        parts.append(f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:,.1f} GFLOP/s")
        if "router_aux_loss" in metrics:
            parts.append(f"router aux loss {metrics['router_aux_loss']:.3f}")
        if "expert_load" in metrics:
            parts.append(f"expert load {metrics['expert_load']:.1f}x")
        seconds_left = statistics.fmean(self._recent_step_seconds) * (max_steps - step)
        parts.append(f"{format_duration(seconds_left)} left")
        return "  ".join(parts)


class Tracker(Logger):
    """Starts a process that follows metrics.jsonl and sends it to a server, so that training never waits for that."""

    name: str
    closing_seconds = sender.GRACE_SECONDS[False]

    def start(self, earlier: list[Metrics]) -> None:
        command = [sys.executable, "-m", sender.__name__, self.name, str(self.folder), str(self.folder / METRICS_FILE)]
        # It must find exactly the packages that this process does. In a session of its own, it does not get Ctrl-C.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=env, start_new_session=True)

    def log(self, metrics: Metrics) -> None:
        """Do nothing, since the process reads the line from the file."""

    def close(self, finished: bool) -> None:
        try:
            self._process.communicate(sender.FINISHED if finished else b"stopped", sender.GRACE_SECONDS[finished] + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class WeightsAndBiases(Tracker):
    name = "wandb"


class MLflow(Tracker):
    name = "mlflow"


LOGGERS: list[type[Logger]] = [MetricsFile, TensorBoard, Console, WeightsAndBiases, MLflow]


def make_loggers(spec: RunSpec, folder: Path) -> list[Logger]:
    wanted = (None, *spec.config.train.report_to)
    return [logger_class(spec, folder) for logger_class in LOGGERS if logger_class.name in wanted]


def send_finished_run(spec: RunSpec, folder: Path) -> None:
    """Send a finished run to the trackers that lack some of it."""
    for tracker in make_loggers(spec, folder):
        if isinstance(tracker, Tracker) and not sender.read_state(folder, tracker.name)["finished"]:
            logger.info(f"Sending the run's remaining metrics to {tracker.name}.")
            tracker.start([])
            tracker.close(finished=True)


class Logging(Callback):
    """Saves the run's settings in its folder, and drives its loggers. A logger's `OSError` stops all ranks."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._loggers: list[Logger] = []

    @property
    def closing_seconds(self) -> float:
        return sum(destination.closing_seconds for destination in self._loggers)

    def on_train_begin(self, trainer: Trainer) -> None:
        trainer.folder.write_on_rank0(lambda: self._start(trainer))

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        trainer.folder.write_on_rank0(lambda: self._log(metrics))

    on_evaluate = on_step_end

    def on_train_end(self, trainer: Trainer, outcome: Outcome) -> None:
        # The other ranks wait for this, since a launcher ends rank 0 once they have gone.
        trainer.folder.write_on_rank0(lambda: self.close(finished=outcome.final is not None))

    def close(self, finished: bool = False) -> None:
        with disk.writing(self._folder):
            while self._loggers:
                self._loggers.pop().close(finished)

    def _start(self, trainer: Trainer) -> None:
        checkpoint = trainer.state.checkpoint
        if checkpoint and checkpoint.manifest.metrics and trainer.folder.holds(checkpoint):
            warn_if_changed(self._folder, *checkpoint.manifest.metrics)
        earlier = read_metrics_up_to(self._folder, trainer.step)
        write_settings(trainer.config, trainer.run, self._folder)
        for destination in make_loggers(trainer.run.spec, self._folder):
            destination.start(earlier)
            self._loggers.append(destination)

    def _log(self, metrics: Metrics) -> None:
        for destination in self._loggers:
            destination.log(metrics)


class OnRecord(Callback):
    """Calls the user's `on_record` function on rank 0. It is no logger, whose `OSError` would count as a full disk."""

    def __init__(self, on_record: Callable[[Metrics], object]) -> None:
        self._on_record = on_record

    def on_step_end(self, trainer: Trainer, metrics: Metrics) -> None:
        trainer.run.ranks.run_on_all_ranks(
            lambda: self._on_record(copy.deepcopy(metrics)) if trainer.is_rank0 else None
        )

    on_evaluate = on_step_end
