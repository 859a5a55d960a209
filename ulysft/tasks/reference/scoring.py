"""The reference pass, which gives each example its log-probability under the reference model before the first step."""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ulysft import migrations
from ulysft.batch import MicroBatch
from ulysft.config import Config
from ulysft.data.corpus import Corpus
from ulysft.data.row_stream import RowStream
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel, reference_model
from ulysft.tasks.base import sum_by_example
from ulysft.tasks.reference.log_probs import (
    ENTRY,
    LogProbs,
    ReferenceRecord,
    read_reference_record,
    reopen_entries,
    write_reference_record,
)
from ulysft.training.run import Run
from ulysft.training.run_record import model_identity
from ulysft.training.setup import RunSpec
from ulysft.units import format_count, format_duration

REPORT_EVERY_SECONDS = 10.0
_SAFETY_FACTOR = 1.2  # A micro-batch may take this much longer than the longest so far.

ShouldStop = Callable[[float], str | None]


class ReferencePass:
    """Scores a run's data with the model that its task names, or else with the run's own model before any update.

    A separate reference model is loaded, used and released first, so that only one model is ever in memory.
    """

    def __init__(self, run: Run, folder: Path | None) -> None:
        """The log-probabilities are saved in `folder`, and reused from there. `run` must not be loaded yet."""
        self._run, self._folder = run, folder
        spec = run.spec
        pretrained = (spec.reference or spec).pretrained
        source = pretrained.adapter.source if pretrained.adapter else pretrained.source
        self._name = str(Path(source).absolute()) if Path(source).is_dir() else source
        self._other_model = run.ranks.run_on_all_ranks(lambda: _spec_of_other_model(spec))

    def attach(self, should_stop: ShouldStop) -> str | None:
        """Compute the log-probabilities that are missing, and have the run's micro-batches carry them all.

        If `should_stop` gives a reason on any rank, the pass ends there, and that reason is returned.
        """
        ranks, folder = self._run.ranks, self._folder
        model, data = self._model_identity(), self._data_identity()
        entries, is_complete = np.empty(0, ENTRY), False
        if folder is not None:
            entries, is_complete = ranks.run_on_rank0(lambda: reopen_entries(folder, self._name, model, data))
        log_probs = LogProbs(entries, folder if ranks.is_rank0 else None)

        if not is_complete:
            stop_reason = self._load_and_score(log_probs, should_stop)
            if stop_reason:
                return stop_reason
            log_probs = log_probs.merged()
            if folder is not None:
                record = ReferenceRecord(name=self._name, model=model, data=data, entries=len(log_probs))
                ranks.run_on_rank0(lambda: write_reference_record(folder, record))
            if self._other_model:  # Its memory is to be free before the run's own model loads.
                gc.collect()
                torch.cuda.empty_cache()
        self._run.batch_hooks.append(partial(_fill_in_reference, log_probs))
        return None

    def _model_identity(self) -> dict[str, Any]:
        """Collect everything that decides the reference model's output."""
        run, spec = self._run, self._run.spec
        identity = model_identity(self._other_model or spec)
        digest_with_adapter = None
        if spec.pretrained.adapter and not self._other_model:
            frozen = FrozenModel(run.config, spec.pretrained)
            digest_with_adapter = run.ranks.run_on_rank0(
                lambda: migrations.digest_for_identity(frozen.files(), run.config)
            )
        return identity.as_json() | {
            "adapter": digest_with_adapter,
            "seed": None if identity.weights else run.config.train.seed,
            "dtype": str(run.setup.dtype),  # A different dtype would give the same weights different outputs.
        }

    def _data_identity(self) -> dict[str, Any]:
        spec = self._run.spec
        rows = spec.plan.max_steps * spec.plan.rows_per_step
        return {"train": spec.corpus.fingerprint, "rows": rows, "eval": spec.eval_data_digest}

    def _load_and_score(self, log_probs: LogProbs, should_stop: ShouldStop) -> str | None:
        if self._other_model is None:
            return self._score(self._run, log_probs, should_stop)
        with closing(Run(self._other_model.config, self._run.ranks, self._other_model)) as scorer:
            return self._score(scorer, log_probs, should_stop)

    def _score(self, scorer: Run, log_probs: LogProbs, should_stop: ShouldStop) -> str | None:
        """Add the log-probabilities of every micro-batch that lacks some on any rank."""
        ranks, longest_seconds = scorer.ranks, 0.0
        scorer.load_model()
        reused = f" Reusing {format_count(len(log_probs), 'saved result')}." if len(log_probs) else ""
        logger.info(f"Computing each answer's log-probability under the reference model {self._name}.{reused}")
        scorer.engine.train(False)
        for batch in self._micro_batches():
            is_known = log_probs.find(batch["digests"].numpy()) is not None
            if all(ranks.gather(is_known)):
                continue
            started = time.monotonic()
            local_entries = _score_micro_batch(scorer, batch)
            longest_seconds = max(longest_seconds, time.monotonic() - started)
            reports = ranks.gather((local_entries, should_stop(_SAFETY_FACTOR * longest_seconds)))
            new_entries = [entry for entries, _ in reports for entry in entries]
            ranks.run_on_all_ranks(partial(log_probs.add, new_entries))
            for _, stop_reason in reports:
                if stop_reason:
                    return stop_reason
        scorer.engine.train(True)
        return None

    def _micro_batches(self) -> Iterator[MicroBatch]:
        """Yield each row that the run will train on once, and then the evaluation data."""
        spec, plan, corpus = self._run.spec, self._run.plan, self._run.spec.corpus
        if spec.trains:
            distinct_rows, steps = corpus.each_row_once(plan)
            # A stream may have more rows than were counted, and then its own end decides.
            max_steps = plan.max_steps if corpus.stream else steps
            yield from self._with_progress(distinct_rows, "train", max_steps, expected_steps=steps)
        if corpus.evaluation is not None:
            steps = math.ceil(corpus.evaluation.row_plan.eval.size / plan.rows_per_step)
            yield from self._with_progress(corpus, "eval", steps, expected_steps=steps)

    def _with_progress(
        self, corpus: Corpus, split: Literal["train", "eval"], max_steps: int, expected_steps: int
    ) -> Iterator[MicroBatch]:
        """Yield a split, without epochs that repeat it. Progress is logged in lines, which suit a job's log file."""
        run = self._run
        label = f"reference model on the {'training' if split == 'train' else 'evaluation'} data"
        plan = replace(run.plan, max_steps=max_steps)
        stream = RowStream(run.config, rank=run.ranks.launch.rank, split=split, corpus=corpus, plan=plan)
        batches = stream.micro_batches(empty=False)
        if not corpus.epochs_differ:
            batches = takewhile(lambda batch: not batch["step"].position.get("epoch"), batches)
        started = reported_at = time.monotonic()
        step = reported_step = 0
        # As in `Run.micro_batches`, all ranks learn what reading has met before any of them computes.
        for batch in iter(lambda: run.ranks.run_on_all_ranks(lambda: next(batches, None)), None):
            yield batch
            step, now = batch["step"].number, time.monotonic()
            if batch["ends_step"] and now - reported_at >= REPORT_EVERY_SECONDS and step < expected_steps:
                seconds_left = (now - reported_at) / (step - reported_step) * (expected_steps - step)
                logger.info(f"{label}: step {step}/{expected_steps}  {format_duration(seconds_left)} left")
                reported_step, reported_at = step, now
        logger.info(f"{label}: step {step}/{step}  done in {format_duration(time.monotonic() - started)}")


def with_reference_of_its_run(config: Config, setting: str, path: Path) -> Config:
    """Set the reference to that of the run in whose folder the model at `path` is, if that is unchanged."""
    resolved = path.resolve()
    run_folder = resolved.parents[1] if resolved.parent.name == "checkpoints" else resolved.parent
    record = read_reference_record(resolved) or read_reference_record(run_folder)
    digest = (record.model["adapter"] or record.model["weights"]) if record else None
    problem = "is not known"
    if record and digest:
        section, key = setting.split(".")
        config = config.with_(**{section: {key: record.name}})
        if migrations.have_digest(reference_model(config).files(), digest):
            return config
        problem = f"was {record.name}, whose weights have changed since"
    raise UserError(
        f"Rewards are measured against a reference model, but the reference model of {path} {problem}.",
        f"Set {setting} to the reference model of the training run. That is usually the model that the run began with.",
    )


def _score_micro_batch(scorer: Run, batch: MicroBatch) -> list[tuple[int, float]]:
    """Return each example's digest and log-probability. Of the ranks that share the batch, only the first does."""
    with torch.no_grad(), scorer.explaining_out_of_memory():
        _, outputs = scorer.engine(batch=batch, scale=1.0)
    losses = sum_by_example(batch, outputs["losses"].tolist())
    if scorer.spec.topology.sp_rank > 0:
        return []
    return [(digest, -loss) for digest, loss in zip(batch["digests"].tolist(), losses, strict=True)]


def _fill_in_reference(log_probs: LogProbs, batch: MicroBatch) -> None:
    values = log_probs.find(batch["digests"].numpy())
    if values is None:
        problem = (
            f"The reference model has not scored an example in the same micro-batch as {batch['examples'][0].source}, "
            "so the data must have changed since the run began."
        )
        raise UserError(problem, "Undo the change to the data, or set a different output_dir.")
    batch["reference"] = torch.from_numpy(values)


def _spec_of_other_model(spec: RunSpec) -> RunSpec | None:
    """Plan the run's rows and ranks for the reference model, or return None if that is the run's own model."""
    if spec.reference is None:
        return None
    reference, trained = spec.reference.pretrained, spec.pretrained
    setting = f"{spec.task.reference_setting}={spec.task.reference_name}"
    if reference.max_positions < min(trained.max_positions, spec.corpus.seq_len):
        problem = (
            f"{setting} has only {reference.max_positions:,} positions, "
            f"but a row has up to {spec.corpus.seq_len:,} tokens."
        )
        raise UserError(problem, "Lower data.seq_len, or set model.rope, which applies to both models.")
    if reference.rope_switch not in (None, trained.rope_switch):
        change = f"changes its rotary frequencies at {reference.rope_switch:,} tokens"
        problem = f"{setting} {change}, but {trained.name} does not."
        raise UserError(problem, "Use a reference model with the same RoPE settings.")
    return replace(
        spec,
        config=spec.reference.config,
        pretrained=reference,
        base_weights_digest=spec.reference_weights_digest,
        trains=False,
    )
