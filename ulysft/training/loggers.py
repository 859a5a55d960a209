"""Where a run's records go: a line for each step and each evaluation. Only the first rank has loggers."""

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
from pathlib import Path
from typing import Any

from ulysft.checkpoint import metrics
from ulysft.checkpoint.output_folder import EVENT_FILES
from ulysft.data import report
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.tracking import sender
from ulysft.training.evaluation import describe, describe_figure
from ulysft.training.setup import RunSpec
from ulysft.units import format_duration

Record = dict[str, Any]


class Logger(ABC):
    """A new logger is a subclass, and an entry in `LOGGERS`."""

    name: str | None = None  # in train.report_to; with none, every run has it
    closing_seconds = 0.0  # the most that `close` takes, when the run stops unfinished
    finished = False  # set before `close`

    def __init__(self, spec: RunSpec, folder: Path) -> None:
        self.spec, self.folder = spec, folder

    def start(self, earlier: list[Record]) -> None:  # noqa: B027
        """`earlier` are the records up to the checkpoint that is resumed. Any that were logged after it come again."""

    @abstractmethod
    def log(self, record: Record) -> None: ...

    def close(self) -> None: ...  # noqa: B027


class MetricsFile(Logger):
    def start(self, earlier: list[Record]) -> None:
        disk.write_text(self.folder / metrics.NAME, "".join(json.dumps(record) + "\n" for record in earlier))

    def log(self, record: Record) -> None:
        with (self.folder / metrics.NAME).open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())  # no checkpoint is to be ahead of its metrics


class TensorBoard(Logger):
    """Not through `SummaryWriter`, whose thread meets a full disk with a traceback."""

    name = "tensorboard"

    def start(self, earlier: list[Record]) -> None:
        from torch.utils.tensorboard import summary

        (folder := self.folder / "tensorboard").mkdir(exist_ok=True)
        for old in folder.glob(EVENT_FILES):
            old.unlink()
        self._path = folder / EVENT_FILES.replace("*", f"{int(time.time())}.{socket.gethostname()}.{os.getpid()}")
        # Indented, it is a block of code, and TensorBoard does not read the user's text as Markdown.
        sample = summary.text("sample", textwrap.indent(report.sample(self.spec.corpus), "    "))
        self._append([{"file_version": "brain.Event:2"}, {"summary": sample}])
        for record in earlier:
            self.log(record)

    def log(self, record: Record) -> None:
        from torch.utils.tensorboard import summary

        numbers = {name: value for name, value in record.items() if name != "step" and isinstance(value, int | float)}
        self._append([{"step": record["step"], "summary": summary.scalar(*one)} for one in numbers.items()])

    def _append(self, events: list[dict[str, Any]]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        with self._path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(Event(wall_time=time.time(), **event).SerializeToString())


class Console(Logger):
    def start(self, earlier: list[Record]) -> None:
        self._seconds: deque[float] = deque(maxlen=20)

    def log(self, record: Record) -> None:
        step, last = record["step"], self.spec.plan.max_steps
        if "eval_loss" in record:
            figures = {name.removeprefix("eval_"): value for name, value in record.items()}
            logger.info(f"evaluation at step {step}: {describe(self.spec.task, figures)}")
            return
        self._seconds.append(record["seconds"])
        left, flops = format_duration(statistics.fmean(self._seconds) * (last - step)), record["flops_per_second"]
        speed = f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:,.1f} GFLOP/s"
        load = f"expert load {record['expert_load']:.1f}x  " if "expert_load" in record else ""
        own = "".join(f"{describe_figure(name, record[name])}  " for name in self.spec.task.step_metrics)
        logger.info(
            f"step {step:>{len(str(last))}}/{last}  loss {record['loss']:.4f}  {own}"
            f"grad norm {record['grad_norm']:.3g}  lr {record['lr']:.2e}  {record['tokens_per_second']:,.0f} tokens/s  "
            f"{speed}  {load}{left} left"
        )


class Tracker(Logger):
    """A process that follows metrics.jsonl does the sending, so nothing here waits for a server."""

    name: str
    closing_seconds = sender.GRACE[False]

    def start(self, earlier: list[Record]) -> None:
        command = [sys.executable, "-m", sender.__name__, self.name, str(self.folder), str(self.folder / metrics.NAME)]
        # It is to find the packages that this process does, and no others. In its own session, Ctrl-C passes it by.
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=2, env=env, start_new_session=True)

    def log(self, record: Record) -> None: ...

    def close(self) -> None:
        try:
            self._process.communicate(sender.FINISHED if self.finished else b"stopped", sender.GRACE[self.finished] + 5)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


class WeightsAndBiases(Tracker):
    name = "wandb"


class MLflow(Tracker):
    name = "mlflow"


LOGGERS: list[type[Logger]] = [MetricsFile, TensorBoard, Console, WeightsAndBiases, MLflow]


def loggers_of(spec: RunSpec, folder: Path) -> list[Logger]:
    return [kind(spec, folder) for kind in LOGGERS if kind.name in (None, *spec.config.train.report_to)]


def catch_up(spec: RunSpec, folder: Path) -> None:
    """Send a finished run to the trackers that lack some of it."""
    for one in loggers_of(spec, folder):
        if isinstance(one, Tracker) and not sender.read_state(folder, one.name)["finished"]:
            logger.info(f"Sending the run to {one.name}.")
            one.start([])
            one.finished = True
            one.close()
