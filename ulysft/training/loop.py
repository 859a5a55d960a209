"""A whole run: check, count, resume, step, log, evaluate, save, stop or export."""

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.checkpoint import evaluations, metrics
from ulysft.checkpoint.folder import RunFolder, differences
from ulysft.checkpoint.format import Checkpoint, prune, save
from ulysft.checkpoint.model_files import export_record, model_files
from ulysft.config import Config
from ulysft.data import report
from ulysft.data.sources import versions
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.runtime.ranks import Ranks
from ulysft.runtime.stopping import StopRequests
from ulysft.training.evaluation import evaluate, summarize
from ulysft.training.loggers import LOGGERS, Logger, Record
from ulysft.training.reference import Reference
from ulysft.training.run import Run, join_ranks
from ulysft.training.setup import RunSpec
from ulysft.training.summary import summary, write_settings
from ulysft.units import parse_duration

# Until a save has been timed, it is taken to run at this many bytes a second, after this many seconds.
_SAVE_SPEED, _SAVE_LATENCY = 200e6, 5.0


@dataclass(frozen=True)
class Outcome:
    step: int  # the last one that is done
    final: Path | None  # None if the run saved and stopped before its end; calling `train` again resumes it


def train(config: Config, *, stops: StopRequests | None = None) -> Outcome:
    """Train, or resume training, in this process. Under a launcher, every rank calls this."""
    with contextlib.ExitStack() as stack:
        stops = stops or stack.enter_context(StopRequests())
        ranks = stack.enter_context(join_ranks(config))
        folder = stack.enter_context(RunFolder(config, ranks))
        if finished := folder.finished():
            steps = _count_again(config, ranks, finished, f"The run in {folder.path} is finished").plan.max_steps
            logger.info(f"This run is finished already, and its model is in {folder.final}.")
            return Outcome(steps, folder.final)

        checkpoint = folder.last_checkpoint()
        if checkpoint is None:
            spec = RunSpec.count(config, ranks)
        else:
            spec = _count_again(config, ranks, checkpoint.run, f"Cannot resume from {checkpoint.path}")
        run = Run(spec.config, ranks, spec)
        # Not on SIGUSR1: a job that requeues itself on that signal is to take at least one step each time.
        if {"Ctrl-C", "SIGTERM"} & set(ranks.gather(stops.reason(0))):
            logger.info("Stopped before the first step.")
            return Outcome(checkpoint.step if checkpoint else 0, None)
        logger.info(summary(run))
        report.warn_of_reading(spec.corpus)
        stack.callback(run.close)
        if not spec.task.has_reference:
            run.load()
        elif reason := Reference(run, folder.path).load_run(stops.reason):
            logger.info(f"Stopped in the reference's pass ({reason}). The same command resumes from there.")
            return Outcome(checkpoint.step if checkpoint else 0, None)
        if checkpoint is not None:
            _restore(run, checkpoint)

        ranks.on_first(lambda: folder.begin(_record(run)))
        loop = _Loop(run, folder, stops, checkpoint)
        stack.callback(loop.close_loggers)
        return loop.run_to_the_end()


class _Loop:
    def __init__(self, run: Run, folder: RunFolder, stops: StopRequests, saved: Checkpoint | None) -> None:
        self.run, self.folder, self.stops, self.saved, spec = run, folder, stops, saved, run.spec
        # Now, and not at the first save, which may be against a time limit: some come from the hub.
        model, dtype = run.engine.model.model, run.setup.dtype
        files = partial(model_files, run.config, spec.pretrained, model, dtype, spec.corpus.stop_token_ids)
        self.model_files = self.write(files) or {}
        self.saved_at = time.monotonic()
        self.save_seconds = _SAVE_LATENCY + 12 * run.setup.sizes.trained / _SAVE_SPEED
        self.step_seconds = self.eval_seconds = 0.0
        self.loggers: list[Logger] = []
        self.evaluated: int | None = None

    def run_to_the_end(self) -> Outcome:
        run, ranks, settings = self.run, self.run.ranks, self.run.config.train
        self.evaluated = ranks.gather(self.write(self.start_loggers))[0]
        if run.step and self.evaluation_is_due():  # the run was stopped between this step's save and its evaluation
            self.evaluate()
        for record in run.steps():
            self.log(record)
            # The next chance to stop is after one more step, which may be as long as the longest so far.
            self.step_seconds = max(self.step_seconds, record["seconds"])
            needed = 1.2 * (self.step_seconds + self.eval_seconds + self.save_seconds)
            reasons, due = zip(*ranks.gather((self.stops.reason(needed), self.save_is_due())), strict=True)
            reason = next(filter(None, reasons), None)
            if reason or due[0]:
                self.save()
            if reason and (run.step < run.plan.max_steps or run.spec.corpus.has_eval):
                logger.info(f"Stopped after step {run.step} ({reason}). The same command resumes from there.")
                return Outcome(run.step, None)
            if run.step < run.plan.max_steps and self.evaluation_is_due():
                self.evaluate()

        if run.step < run.plan.max_steps:
            logger.info(f"The stream ended after {run.step} of {run.plan.max_steps} steps.")
        last = self.save()  # first: an evaluation can be long, or run out of memory
        self.evaluate()
        ranks.on_first(lambda: self.folder.export(last))
        if settings.save_every is None and not run.config.lora.r:  # an adapter is merged from its checkpoint
            ranks.on_first(lambda: prune(self.folder.checkpoints, 0))
        logger.info(f"Done. The {'adapter' if run.config.lora.r else 'model'} is in {self.folder.final}.")
        return Outcome(run.step, self.folder.final)

    def write(self, work: Callable[[], Any]) -> Any:
        """Only the first rank writes, but a full disk is to stop them all."""
        ranks = self.run.ranks
        return ranks.together(disk.writing(self.folder.path)(work) if ranks.first else lambda: None)

    def start_loggers(self) -> int | None:
        """Gives the last step that has been evaluated."""
        path, saved = self.folder.path, self.saved
        if saved and "metrics" in saved.manifest and saved.path.parent.resolve() == self.folder.checkpoints.resolve():
            metrics.check(path, saved.manifest["metrics"])
        earlier = [record for record in metrics.records(path) if record["step"] <= self.run.step]
        write_settings(self.run, self.folder.path)
        for kind in LOGGERS:
            (one := kind(self.run, self.folder.path)).start(earlier)
            self.loggers.append(one)
        return max((record["step"] for record in earlier if "eval_loss" in record), default=None)

    def log(self, record: Record) -> None:
        self.write(lambda: [one.log(record) for one in self.loggers])

    def close_loggers(self) -> None:
        with disk.writing(self.folder.path):
            for one in self.loggers:
                one.close()

    def evaluate(self) -> None:
        run, started = self.run, time.monotonic()
        if run.spec.corpus.has_eval and self.evaluated != run.step:
            results = evaluate(run)
            self.write(lambda: evaluations.write(self.folder.path, run.step, results))
            figures = summarize(run.spec.task, results)
            self.log({"step": run.step} | {f"eval_{name}": value for name, value in figures.items()})
            self.evaluated, self.eval_seconds = run.step, time.monotonic() - started

    def evaluation_is_due(self) -> bool:
        every = self.run.config.train.eval_every
        return every is not None and self.run.step % every == 0 and self.run.spec.corpus.has_eval

    def save_is_due(self) -> bool:
        every = self.run.config.train.save_every
        if every is not None and self.evaluation_is_due() and not self.eval_seconds:
            return True  # nobody knows yet how long an evaluation takes
        if isinstance(every, str):
            return time.monotonic() - self.saved_at >= parse_duration(every, "train.save_every")
        return every is not None and self.run.step % every == 0

    def save(self) -> Checkpoint:
        run, started = self.run, time.monotonic()
        if self.saved is None or self.saved.step != run.step:
            state = {"position": run.position}
            manifest = {"step": run.step, "shapes": run.engine.shapes, "run": _record(run) | state}
            manifest["metrics"] = self.write(lambda: metrics.describe(self.folder.path))  # the first rank's is saved
            path = self.folder.checkpoints / f"step-{run.step}"
            self.saved = save(path, run.ranks, run.engine.fragments(), manifest, self.model_files)
            run.ranks.on_first(lambda: prune(path.parent, run.config.train.keep_checkpoints))
            self.saved_at, self.save_seconds = time.monotonic(), _SAVE_LATENCY + time.monotonic() - started
            logger.info(f"Saved {path}.")
        return self.saved


def _record(run: Run) -> dict[str, Any]:
    """What the run's folder and each checkpoint say about the run."""
    return {
        "identity": run.spec.identity,
        "resume": run.config.train.resume,
        "commits": run.spec.commits,
        "streamed_files": run.spec.streamed_files,
        "batch_settings": _batch_settings(run.config),
        "layout": [run.plan.data_parallel, run.plan.sequence_parallel],
        **export_record(run.config, run.spec.pretrained, run.setup.dtype),
    }


def _batch_settings(config: Config) -> list[int | None]:
    return [config.train.grad_accum, config.train.global_batch_size]


def _count_again(config: Config, ranks: Ranks, before: dict[str, Any], problem: str) -> RunSpec:
    """Count the run with the rows of a step as they were, and refuse it if it is no longer the same run."""
    rows = before["identity"]["schedule"]["rows_per_step"]
    # The same batch settings on other ranks mean the same steps. Others must come to the same steps by themselves.
    unchanged = before["batch_settings"] == _batch_settings(config) or config.train.global_batch_size == rows
    data = before["identity"]["data"]
    if "turns" not in config.data.model_fields_set:  # a run that does not name the setting is from before it
        config = config.with_(data={"turns": data.get("data.turns", "whole")})
    spec = RunSpec.count(
        config, ranks, resumed_rows_per_step=rows if unchanged else None, commits=before.get("commits")
    )
    if (stream := spec.corpus.stream) and len(earlier := before.get("streamed_files", [])) == len(stream.files):
        ranks.on_first(lambda: versions.require_unchanged(stream.files, earlier, spec.streamed_files, problem))
    if changes := differences(before["identity"], spec.identity):
        listed, hint = "".join(f"\n  {change}" for change in changes), "Undo that, or set another output_dir."
        if "data.turns" not in data and any(change.startswith("data: content") for change in changes):
            hint += (
                " If the data is unchanged, this release has corrected how it is read: the run began without some "
                "field, row or flag. Name such a field in data.ignore_fields, or take the model with `ulysft export`."
            )
        raise ranks.agreed(UserError(f"{problem}, and this is another run:{listed}\n", hint))
    return spec


def _restore(run: Run, checkpoint: Checkpoint) -> None:
    run.engine.restore(checkpoint.step, checkpoint.fill)
    run.step, run.position = checkpoint.step, checkpoint.run["position"]
    dp, sp = checkpoint.run["layout"]
    moved = "" if [dp, sp] == _record(run)["layout"] else f", which was saved at {dp} data x {sp} sequence parallel"
    logger.info(f"Resuming from {checkpoint.path}{moved}.")
