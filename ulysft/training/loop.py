"""A whole run: check, count, resume, step, log, evaluate, save, stop or export."""

import contextlib
import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ulysft.checkpoint import evaluations, metrics
from ulysft.checkpoint.format import Checkpoint, prune, save
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.config import Config
from ulysft.config.validation import check_settings
from ulysft.data import report
from ulysft.data.sources.dataset import save_dataset
from ulysft.distributed.ranks import Ranks
from ulysft.distributed.stop_requests import StopRequests
from ulysft.errors import UserError
from ulysft.export.model_files import model_files
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.training.best import BestSoFar
from ulysft.training.evaluation import evaluate, summarize
from ulysft.training.exact_start import restore_exact_weights
from ulysft.training.loggers import Logger, Record, catch_up, loggers_of
from ulysft.training.reference import Reference
from ulysft.training.resume import find_start, restore, run_record
from ulysft.training.run import Run, join_ranks
from ulysft.training.summary import summary, write_settings

# Until a save has been timed, it is taken to run at this many bytes a second, after this many seconds.
_SAVE_SPEED, _SAVE_LATENCY = 200e6, 5.0

OnRecord = Callable[[Record], object]


@dataclass(frozen=True)
class Outcome:
    step: int  # the last one that is done
    final: Path | None  # None if the run saved and stopped before its end; calling `train` again resumes it
    best: Path | None = None  # with train.keep_best, once there has been an evaluation


def train(
    config: Config,
    *,
    stops: StopRequests | None = None,
    on_record: OnRecord | None = None,
    data: Any = None,
    eval_data: Any = None,
) -> Outcome:
    """Train, or resume training, in this process. Under a launcher, every rank calls this.

    `on_record` is called on the first rank, with each line as it is added to metrics.jsonl. `data` and `eval_data` are
    each a `datasets.Dataset`, and take the place of `data.train` and `data.eval`.
    """
    if not isinstance(config, Config):
        raise UserError(f"config is of the type {type(config).__name__}.", "Make one with ulysft.load_config.")
    with contextlib.ExitStack() as stack:
        stops = stops or stack.enter_context(StopRequests())
        ranks = stack.enter_context(join_ranks(config))
        folder = stack.enter_context(OutputFolder(config, ranks))
        config = _with_datasets(config, ranks, data, eval_data)
        spec, checkpoint, finished_at = find_start(config, ranks, folder)
        best = ranks.run_on_rank0(lambda: folder.best_by(config.train.keep_best))
        if finished_at is not None:
            ranks.run_on_rank0(lambda: catch_up(spec, folder.path))
            logger.info(f"This run is finished already, and its model is in {folder.final}.")
            if config.train.patience and finished_at < spec.plan.max_steps:
                logger.info(f"It ended after step {finished_at}. If it ran out of train.patience, raise that to go on.")
            if config.train.keep_best and not best:
                logger.warning(f"It has kept no best model by {config.train.keep_best}, and evaluates nothing more.")
            return Outcome(finished_at, folder.final, best)

        run, stopped = Run(spec.config, ranks, spec), Outcome(checkpoint.step if checkpoint else 0, None, best)
        # Not on SIGUSR1: a job that requeues itself on that signal is to take at least one step each time.
        if {"Ctrl-C", "SIGTERM"} & set(ranks.gather(stops.reason(0))):
            logger.info("Stopped before the first step.")
            return stopped
        logger.info(summary(run))
        report.warn_of_reading(spec.corpus)
        stack.callback(run.close)
        if not spec.task.has_reference:
            run.load()
        elif reason := Reference(run, folder.path).load_run(stops.reason):
            logger.info(f"Stopped in the reference's pass ({reason}). The same command resumes from there.")
            return stopped
        if checkpoint is not None:
            restore(run, checkpoint)
        else:
            ranks.run_on_all_ranks(lambda: restore_exact_weights(run))

        record = run_record(run, checkpoint)
        ranks.run_on_rank0(lambda: folder.begin(record))
        loop = _Loop(config, run, folder, stops, checkpoint, record, on_record)
        stack.callback(loop.close_loggers)
        stops.training_begins()
        outcome = loop.run_to_the_end()
        # Together: a launcher ends the first rank when the others have gone.
        loop.write(partial(loop.close_loggers, finished=outcome.final is not None))
        return outcome


def _with_datasets(config: Config, ranks: Ranks, data: Any, eval_data: Any) -> Config:
    for key, argument, dataset in (("train", "data", data), ("eval", "eval_data", eval_data)):
        if dataset is not None:
            path = ranks.run_on_rank0(partial(save_dataset, dataset, argument, Path(config.output_dir, "data")))
            ranks.run_on_all_ranks(partial(check_settings, config := config.with_(data={key: path})))
    return config


class _Loop:
    def __init__(
        self,
        given: Config,
        run: Run,
        folder: OutputFolder,
        stops: StopRequests,
        saved: Checkpoint | None,
        record: dict[str, Any],
        on_record: OnRecord | None,
    ) -> None:
        self.run, self.folder, self.stops, self.saved, spec = run, folder, stops, saved, run.spec
        self.given, self.record, self.on_record, self.settings = given, record, on_record, run.config.train
        # Now, and not at the first save, which may be against a time limit: some come from the hub.
        model, dtype = run.engine.model.model, run.setup.dtype
        files = partial(model_files, run.config, spec.pretrained, model, dtype, spec.corpus.stop_token_ids)
        self.model_files = self.write(files) or {}
        self.saved_at = time.monotonic()
        self.save_seconds = _SAVE_LATENCY + 12 * run.setup.sizes.trained / _SAVE_SPEED
        self.step_seconds = self.eval_seconds = 0.0
        self.loggers: list[Logger] = []
        self.evaluated: int | None = None
        self.best = BestSoFar(run, folder)

    def run_to_the_end(self) -> Outcome:
        run, best = self.run, self.best
        earlier = run.ranks.gather(self.write(self.start_loggers))[0]
        self.evaluated = max((record["step"] for record in earlier), default=None)
        best.resume([record for record in earlier if record["step"] >= self.record["evaluation"]["since"]])
        if run.step and self.is_due("eval_every"):  # the run was stopped between this step's save and its evaluation
            self.evaluate()
        if not best.out_of_patience and (reason := self.take_steps()):
            logger.info(f"Stopped after step {run.step} ({reason}). The same command resumes from there.")
            return Outcome(run.step, None, best.path)

        if run.step < run.plan.max_steps:
            why = f"The {best.figure} has not improved within train.patience={self.settings.patience}, so the run ends"
            why = why if best.out_of_patience else "The stream ended"
            logger.info(f"{why} after {run.step} of {run.plan.max_steps} steps.")
        last = self.save()  # first: an evaluation can be long, or run out of memory
        self.evaluate()
        run.ranks.run_on_rank0(lambda: self.folder.export(last))
        if self.settings.save_every is None and not run.config.lora.r:  # an adapter is merged from its checkpoint
            run.ranks.run_on_rank0(lambda: prune(self.folder.checkpoints, 0))
        kept = f" The best, of {best.describe(*best.kept)}, is in {best.path}." if best.kept else ""
        logger.info(f"Done. The {'adapter' if run.config.lora.r else 'model'} is in {self.folder.final}.{kept}")
        return Outcome(run.step, self.folder.final, best.path)

    def take_steps(self) -> str | None:
        """Gives the reason, if the run is to stop unfinished."""
        run = self.run
        for record in run.steps():
            self.log(record)
            # The next chance to stop is after one more step, which may be as long as the longest so far.
            self.step_seconds = max(self.step_seconds, record["seconds"])
            needed = 1.2 * (self.step_seconds + self.eval_seconds + self.save_seconds)
            needed += sum(one.closing_seconds for one in self.loggers)
            reasons, due = zip(*run.ranks.gather((self.stops.reason(needed), self.save_is_due())), strict=True)
            reason = next(filter(None, reasons), None)
            if reason or due[0]:
                self.save()
            if reason and (run.step < run.plan.max_steps or run.spec.corpus.has_eval):
                return reason
            if run.step < run.plan.max_steps and self.is_due("eval_every"):
                self.evaluate()
            if self.best.out_of_patience:
                break
        return None

    def write(self, work: Callable[[], Any]) -> Any:
        """Only the first rank writes, but a full disk is to stop them all."""
        ranks = self.run.ranks
        return ranks.run_on_all_ranks(disk.writing(self.folder.path)(work) if ranks.is_rank0 else lambda: None)

    def start_loggers(self) -> list[Record]:
        """Gives the evaluations so far."""
        path, saved = self.folder.path, self.saved
        if saved and "metrics" in saved.manifest and self.folder.holds(saved):
            metrics.check(path, saved.manifest["metrics"])
        earlier = [record for record in metrics.records(path) if record["step"] <= self.run.step]
        write_settings(self.given, self.run, path)
        for one in loggers_of(self.run.spec, path):
            one.start(earlier)
            self.loggers.append(one)
        return [record for record in earlier if "eval_loss" in record]

    def log(self, record: Record) -> None:
        self.write(lambda: [one.log(record) for one in self.loggers])
        # Apart from `write`, which would take the program's own OSError for a full disk.
        tell = self.on_record if self.run.ranks.is_rank0 else None
        self.run.ranks.run_on_all_ranks(lambda: tell and tell(copy.deepcopy(record)))

    def close_loggers(self, finished: bool = False) -> None:
        with disk.writing(self.folder.path):
            while self.loggers:
                one = self.loggers.pop()
                one.finished = finished
                one.close()

    def evaluate(self) -> None:
        run, started = self.run, time.monotonic()
        if run.spec.corpus.has_eval and self.evaluated != run.step:
            results = evaluate(run)
            self.write(lambda: evaluations.write(self.folder.path, run.step, results))
            figures = summarize(run.spec.task.summarize, results)
            self.log(record := {"step": run.step} | {f"eval_{name}": value for name, value in figures.items()})
            self.best.keep(record, self.save)
            run.ranks.run_on_rank0(self.folder.prune)
            self.evaluated, self.eval_seconds = run.step, time.monotonic() - started

    def is_due(self, key: str) -> bool:
        every = self.settings.steps_between(key, self.run.plan)
        return every is not None and self.run.step % every == 0

    def save_is_due(self) -> bool:
        evaluates = self.run.spec.corpus.has_eval and self.is_due("eval_every")
        if self.settings.save_every is not None and evaluates and not self.eval_seconds:
            return True  # nobody knows yet how long an evaluation takes
        if seconds := self.settings.seconds_between_saves:
            return time.monotonic() - self.saved_at >= seconds
        return self.is_due("save_every")

    def save(self) -> Checkpoint:
        run, started = self.run, time.monotonic()
        if self.saved is None or self.saved.step != run.step:
            manifest = {"step": run.step, "shapes": run.engine.shapes, "run": self.record | {"position": run.position}}
            manifest["metrics"] = self.write(lambda: metrics.describe(self.folder.path))  # the first rank's is saved
            path = self.folder.checkpoints / f"step-{run.step}"
            self.saved = save(path, run.ranks, run.engine.param_shards(), manifest, self.model_files)
            run.ranks.run_on_rank0(self.folder.prune)
            self.saved_at, self.save_seconds = time.monotonic(), _SAVE_LATENCY + time.monotonic() - started
            logger.info(f"Saved {path}.")
        return self.saved
