"""The training loop, and the step that it repeats."""

import contextlib
import copy
import math
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import torch

from ulysft.batch import MicroBatch
from ulysft.checkpoint import evaluation_files, metrics_file
from ulysft.checkpoint.export_record import mark_as_last
from ulysft.checkpoint.format import Checkpoint, prune_checkpoints, save_checkpoint
from ulysft.checkpoint.metrics_file import Metrics
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.checkpoint.records import Manifest
from ulysft.config import Config
from ulysft.data import report
from ulysft.distributed.stop_requests import StopRequests
from ulysft.errors import Failure, UserError
from ulysft.export.exporter import export
from ulysft.export.model_files import model_files
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.training.callbacks import Callback, built_in_callbacks
from ulysft.training.callbacks.base import require_callback
from ulysft.training.callbacks.loggers import Logging, OnRecord, send_finished_run
from ulysft.training.evaluation import evaluate_run
from ulysft.training.exact_start import restore_exact_weights
from ulysft.training.inputs import require_config, with_datasets
from ulysft.training.resume import Start, find_start, restore_checkpoint
from ulysft.training.run import Run, StoppedWhileWaiting, join_ranks
from ulysft.training.run_record import run_record
from ulysft.training.state import Outcome, Requests, TrainerState
from ulysft.training.step_metrics import StepMeter
from ulysft.training.summary import summary
from ulysft.units import format_count


def train_step(run: Run, micro_batches: Iterator[MicroBatch]) -> Metrics | None:
    """Take one optimizer step on the next micro-batches. Return its metrics, or None if the data has ended."""
    engine, ranks = run.engine, run.ranks
    meter = StepMeter(run)
    batch = next(micro_batches, None)
    if batch is None:
        return None
    step = batch["step"]
    # DeepSpeed averages the gradients over all ranks. Scaling the loss by the world size turns that into a sum.
    scale = ranks.launch.world_size / max(1, run.spec.task.denominator(step))
    balance_scale = run.spec.router_aux_loss * ranks.launch.world_size / max(1, step.supervised_tokens)
    local_loss = torch.zeros((), dtype=torch.float64, device=ranks.device)

    with run.explaining_out_of_memory():
        for index in count():
            engine.begin_micro_batch(last=batch["ends_step"])
            dropout_seed = hash((run.config.train.seed, step.number, index, ranks.launch.rank))
            balance_loss = engine.model.make_balance_loss(batch, balance_scale) if balance_scale else None
            loss, outputs = engine(batch=batch, scale=scale, seed=dropout_seed, balance_loss=balance_loss)
            if balance_loss:
                meter.add_balance_loss(batch, balance_loss.finish())
            meter.add(batch, outputs)
            engine.backward(loss)
            local_loss += loss.detach()
            if batch["ends_step"]:
                break
            engine.accumulate()
            batch = next(micro_batches)

        mean_loss = sum(ranks.gather(local_loss.item())) / ranks.launch.world_size
        _require_finite(run, "loss", mean_loss)
        task_metrics = meter.task_metrics()
        if run.rollouts:
            run.rollouts.check_step(task_metrics)
        lr = run.spec.schedule.rate(step.number)
        grad_norm = engine.update(lr)
        _require_finite(run, "gradient", grad_norm)

    run.step, run.position = step.number, step.position
    if run.rollouts:
        task_metrics |= run.rollouts.end_step()
    return meter.metrics(step, task_metrics, loss=mean_loss, grad_norm=grad_norm, lr=lr)


def train_steps(run: Run) -> Iterator[Metrics]:
    """Take the remaining steps of a run without logging or saving, as the doctor and the benchmarks do."""
    return iter(partial(train_step, run, run.micro_batches("train")), None)


def _require_finite(run: Run, name: str, value: float) -> None:
    if not math.isfinite(value):
        problem = f"The {name} of step {run.step + 1} is not finite, so the run stopped before updating the weights."
        hint = "Lower train.lr. If that does not help, try train.precision=fp32, and check the starting model for NaNs."
        raise run.ranks.shared_failure(Failure(problem, hint))


class Trainer:
    """Trains a model in this process, or resumes its training. Under a launcher, every rank creates one.

    The trainer takes the steps. When to save, evaluate and stop is decided by callbacks, which make requests of it. A
    request from any rank counts for all, and is carried out once every callback has seen the step.
    """

    # These exist from `on_train_begin` on.
    run: Run
    folder: OutputFolder
    state: TrainerState

    def __init__(
        self,
        config: Config,
        callbacks: Iterable[Callback] = (),
        *,
        data: Any = None,
        eval_data: Any = None,
        on_record: Callable[[Metrics], object] | None = None,
        batch_source: Callable[[Run], Iterable[MicroBatch]] | None = None,
        stops: StopRequests | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`data` and `eval_data` are each a `datasets.Dataset`, and take the place of `data.train` and `data.eval`.

        `on_record` is called on rank 0 with each line of metrics.jsonl. `batch_source` replaces the training data's
        micro-batches; each is drawn only when the step needs it. `stops` is given by a caller that already listens for
        signals. `clock` times the saves and the evaluations.
        """
        require_config(config)
        self.config = config
        self.clock = clock
        self._user_callbacks = list(callbacks)
        for callback in self._user_callbacks:
            require_callback(callback)
        self._datasets = {"data": data, "eval_data": eval_data}
        self._on_record = on_record
        self._batch_source = batch_source or (lambda run: run.micro_batches("train"))
        self._stops = stops
        self._built_in_callbacks: list[Callback] = []
        self.requests = Requests()

    # What a callback may read and ask for.

    @property
    def step(self) -> int:
        """The last step that is done."""
        return self.run.step

    @property
    def max_steps(self) -> int:
        return self.run.plan.max_steps

    @property
    def is_rank0(self) -> bool:
        return self.run.ranks.is_rank0

    @property
    def model(self) -> Any:
        """The Transformers or PEFT model. Under ZeRO-3 its parameters are partitioned: see `gather_parameter`."""
        return self.run.engine.model.model

    def gather_parameter(self, name: str) -> torch.Tensor:
        """Return a float32 copy of a trained parameter, by its name in `model`. Every rank must call this."""
        return self.run.gather_parameter(name)

    def request_save(self) -> None:
        self.requests.save = True

    def request_evaluation(self) -> None:
        if not self.run.spec.corpus.has_eval:
            problem = "A callback has requested an evaluation, but there is no evaluation data."
            raise UserError(problem, "Set data.eval or data.eval_fraction.")
        self.requests.evaluate = True

    def request_stop(self, reason: str | None = None) -> None:
        """Save and stop, as a signal does. Training the same settings again resumes from there."""
        self.requests.stop_reason = self.requests.stop_reason or reason or "a callback requested it"

    # The run.

    def train(self) -> Outcome:
        """Train until the run is finished or asked to stop."""
        self.requests = Requests()
        with contextlib.ExitStack() as stack:
            stops = self._stops or stack.enter_context(StopRequests())
            ranks = stack.enter_context(join_ranks(self.config))
            self.folder = stack.enter_context(OutputFolder(self.config, ranks))
            self.config = with_datasets(self.config, ranks, **self._datasets)
            start = find_start(self.config, ranks, self.folder)
            best = ranks.run_on_rank0(lambda: self.folder.best_chosen_by(self.config.train.keep_best))
            if start.finished_at is not None:
                ranks.run_on_rank0(lambda: send_finished_run(start.spec, self.folder.path))
                self._report_already_finished(start.finished_at, start.spec.plan.max_steps, best)
                return Outcome(start.finished_at, self.folder.final, best)

            self.run = stack.enter_context(contextlib.closing(Run(start.spec.config, ranks, start.spec)))
            if not self._load(start, stops):
                return Outcome(start.checkpoint.step if start.checkpoint else 0, None, best)
            self._begin(start)

            logging = stack.enter_context(contextlib.closing(Logging(self.folder.path)))
            on_record = [OnRecord(self._on_record)] if self._on_record else []
            self._built_in_callbacks = [logging, *on_record, *built_in_callbacks(stops, logging)]
            stops.training_begins()
            try:
                outcome = self._loop()
            except StoppedWhileWaiting as stop:
                outcome = self._report_stop(stop.problem)
            self._notify("on_train_end", outcome)
            return outcome

    def _loop(self) -> Outcome:
        self._notify("on_train_begin")
        requests = self._carry_out_requests()
        micro_batches = iter(self._batch_source(self.run))
        while not (requests.stop_reason or requests.finish_reason):
            metrics = train_step(self.run, micro_batches)
            if metrics is None:
                break
            self._notify("on_step_end", metrics)
            requests = self._carry_out_requests()

        has_work_left = self.step < self.max_steps or self.run.spec.corpus.has_eval
        if requests.stop_reason and has_work_left:
            return self._report_stop(requests.stop_reason)
        if self.step < self.max_steps:
            reason = requests.finish_reason or "The stream ended"
            logger.info(f"{reason} after {self.step:,} of {self.max_steps:,} steps.")
        return self._finish()

    def _report_stop(self, reason: str) -> Outcome:
        when = f"after step {self.step}" if self.step else "before the first step"
        logger.info(f"Stopped {when} ({reason}). Run the same command again to resume.")
        return Outcome(self.step, None, self._best_path)

    def _carry_out_requests(self) -> Requests:
        """Save and evaluate as the callbacks of any rank have asked. Return their requests."""
        requests = self._collect_requests()
        # The last step is evaluated by `_finish`, which saves it first.
        if requests.evaluate and not requests.is_stop_urgent and self.step < self.max_steps:
            if (requests.save or requests.stop_reason) and self.step:
                self.save_checkpoint()
            self._evaluate()
            requests = Requests.combine([requests, self._collect_requests()])
        if (requests.save or requests.stop_reason) and self.step:
            self.save_checkpoint()
        return requests

    def _collect_requests(self) -> Requests:
        requests = Requests.combine(self.run.ranks.gather(self.requests))
        self.requests = Requests()
        return requests

    def _notify(self, event: str, *arguments: Any) -> None:
        """Call the method `event` of every callback."""
        for callback in self._built_in_callbacks:
            getattr(callback, event)(self, *arguments)
        for callback in self._user_callbacks:
            if getattr(type(callback), event) is not getattr(Callback, event):
                self.run.engine.finish_deferred_update()  # An offloaded update would otherwise leave it stale weights.
                self.run.ranks.run_on_all_ranks(partial(getattr(callback, event), self, *copy.deepcopy(arguments)))

    def _load(self, start: Start, stops: StopRequests) -> bool:
        """Load the model and the state that the run starts from. Return False if the run was stopped meanwhile."""
        run, ranks = self.run, self.run.ranks
        # SIGUSR1 does not count here: a job that requeues itself on that signal is to take at least one step each time.
        if {"Ctrl-C", "SIGTERM"} & set(ranks.gather(stops.reason(0))):
            logger.info("Stopped before the first step.")
            return False
        logger.info(summary(run))
        report.log_reading_warnings(run.spec.corpus)
        stop_reason = run.spec.task.before_training(run, self.folder.path, stops.reason)
        if stop_reason:
            logger.info(f"Stopped while preparing to train ({stop_reason}). Run the same command again to resume.")
            return False
        run.load_model()
        if start.checkpoint:
            restore_checkpoint(run, start.checkpoint)
        else:
            ranks.run_on_all_ranks(lambda: restore_exact_weights(run))
        return True

    def _begin(self, start: Start) -> None:
        """Record the run in its folder, and read back what it had logged."""
        run, folder = self.run, self.folder
        record = run_record(run, start.checkpoint)
        run.ranks.run_on_rank0(lambda: folder.begin_run(record))
        if start.exported_step is not None:  # The run continues past that export.
            run.ranks.run_on_rank0(lambda: mark_as_last(folder.final, False))
        evaluations = run.ranks.run_on_rank0(lambda: metrics_file.read_evaluations(folder.path, run.step))
        self.state = TrainerState(record, start.checkpoint, evaluations, start.exported_step)
        # Some of these come from the hub. They are fetched now, since the first save may be against a time limit.
        spec = run.spec
        fetch = partial(
            model_files, run.config, spec.pretrained, self.model, run.setup.dtype, spec.corpus.stop_token_ids
        )
        self._model_files = folder.write_on_rank0(fetch) or {}
        run.export_weights = self._export_weights
        run.save_checkpoint = self.save_checkpoint

    def save_checkpoint(self) -> Checkpoint:
        """Save this step now, unless it is saved already. Every rank must call this."""
        run, folder, state = self.run, self.folder, self.state
        if state.checkpoint and state.checkpoint.step == self.step:
            return state.checkpoint
        started = self.clock()
        manifest = self._manifest(folder.write_on_rank0(lambda: metrics_file.length_and_checksum(folder.path)))
        path = folder.checkpoints / f"step-{self.step}"
        state.checkpoint = save_checkpoint(path, run.ranks, run.engine.param_shards(), manifest, self._model_files)
        run.ranks.run_on_rank0(folder.prune)
        state.save_seconds = self.clock() - started
        logger.info(f"Saved a checkpoint to {path}.")
        self._notify("on_save", path)
        return state.checkpoint

    def _manifest(self, logged_metrics: tuple[int, int] | None) -> Manifest:
        return Manifest(
            step=self.step,
            shapes={name: list(shape) for name, shape in self.run.engine.shapes.items()},
            run=self.state.record.model_copy(update={"position": self.run.position or {"step": 0}}),
            metrics=logged_metrics,
        )

    def _export_weights(self, out: Path) -> None:
        """Export the current weights, by way of a temporary checkpoint that has no optimizer state."""
        ranks, path = self.run.ranks, out.with_name(".weights")
        shards = (
            shard._replace(tensors={"weight": shard.tensors["weight"]}) for shard in self.run.engine.param_shards()
        )
        self.run.engine.finish_deferred_update()
        ranks.run_on_rank0(partial(shutil.rmtree, path, ignore_errors=True))  # A killed job may have left it.
        checkpoint = save_checkpoint(path, ranks, shards, self._manifest(None), self._model_files)
        ranks.run_on_rank0(partial(export, checkpoint, out, for_ulysft=True))
        ranks.run_on_rank0(partial(shutil.rmtree, path, ignore_errors=True))

    def _evaluate(self) -> None:
        """Evaluate this step, unless that is done already or there is no evaluation data."""
        if not self.run.spec.corpus.has_eval or self.state.last_evaluated_step == self.step:
            return
        started = self.clock()
        evaluation = evaluate_run(self.run)
        folder = self.folder
        folder.write_on_rank0(lambda: evaluation_files.write_step_results(folder.path, self.step, evaluation.results))
        metrics = {"step": self.step} | {f"eval_{name}": value for name, value in evaluation.metrics.items()}
        self.state.evaluations.append(metrics)
        self._notify("on_evaluate", metrics)
        self.state.evaluation_seconds = self.clock() - started

    def _finish(self) -> Outcome:
        """Save, evaluate and export the last step."""
        ranks, folder = self.run.ranks, self.folder
        checkpoint = self.save_checkpoint()  # This comes first, since an evaluation can be long or run out of memory.
        self._evaluate()
        ranks.run_on_rank0(lambda: self._export_final(checkpoint))
        is_lora = bool(self.run.config.lora.r)
        if self.run.config.train.save_every is None and not is_lora:  # Merging an adapter needs its checkpoint.
            ranks.run_on_rank0(lambda: prune_checkpoints(folder.checkpoints, keep=0))
        result = "LoRA adapter" if is_lora else "model"
        logger.info(f"Training finished after {format_count(self.step, 'step')}. The {result} is in {folder.final}.")
        if self.state.best:
            logger.info(f"The best {result}, from {self.state.best}, is in {folder.best}.")
        return Outcome(self.step, folder.final, self._best_path)

    @property
    def _best_path(self) -> Path | None:
        return self.folder.best if self.state.best else None

    def _export_final(self, checkpoint: Checkpoint) -> None:
        final = self.folder.final
        if self.state.exported_step == checkpoint.step:  # The run was extended, and has ended at the same step again.
            mark_as_last(final, True)
            return
        if final.exists():
            logger.warning(f"{final} already exists. Its contents are kept as {disk.set_aside(final, 'earlier')}.")
        export(checkpoint, final, last=True)

    def _report_already_finished(self, step: int, max_steps: int, best: Path | None) -> None:
        settings = self.config.train
        logger.info(f"This run is finished already, and its model is in {self.folder.final}.")
        if settings.patience and step < max_steps:
            logger.info(
                f"The run ended early, after step {step}. If train.patience ended it, raise that setting to continue."
            )
        if settings.keep_best and not best:
            logger.warning(
                f"train.keep_best={settings.keep_best} has no effect, because the run has already finished. "
                "To use it, train again with a different output_dir."
            )


def train(
    config: Config,
    *,
    stops: StopRequests | None = None,
    on_record: Callable[[Metrics], object] | None = None,
    data: Any = None,
    eval_data: Any = None,
) -> Outcome:
    """Train without callbacks of your own. This is short for `Trainer(config, ...).train()`."""
    return Trainer(config, stops=stops, on_record=on_record, data=data, eval_data=eval_data).train()
