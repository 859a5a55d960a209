"""The reference pass, which runs the reference model or the teacher over the data before the first step."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import torch

from ulysft import migrations
from ulysft.batch import MicroBatch
from ulysft.config import Config
from ulysft.data.corpus import Corpus
from ulysft.data.row_plan import UNUSED
from ulysft.data.row_stream import RowStream
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel, reference_model
from ulysft.tasks.reference.entries import ReferenceRecord, ReferenceValues, read_reference_record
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

    def __init__(self, run: Run, values: ReferenceValues) -> None:
        """`values` says what to compute, and where that is saved and reused. `run` must not be loaded yet."""
        self._run, self._values = run, values
        spec = run.spec
        pretrained = (spec.reference or spec).pretrained
        source = pretrained.adapter.source if pretrained.adapter else pretrained.source
        self._name = str(Path(source).absolute()) if Path(source).is_dir() else source
        self._other_model = run.ranks.run_on_all_ranks(lambda: _spec_of_other_model(spec))

    def attach(self, should_stop: ShouldStop) -> str | None:
        """Compute the values that are missing, and have the run's micro-batches carry them all.

        If `should_stop` gives a reason on any rank, the pass ends there, and that reason is returned.
        """
        ranks, values = self._run.ranks, self._values
        model, data = self._model_identity() | values.further_identity(), self._data_identity()
        is_complete = False
        if values.folder is not None:
            entries, is_complete = ranks.run_on_rank0(lambda: values.reopen(self._name, model, data))
            values.use(entries)

        if not is_complete:
            stop_reason = self._load_and_score(should_stop)
            if stop_reason:
                return stop_reason
            values.merge_added()
            if values.folder is not None:
                record = ReferenceRecord(name=self._name, model=model, data=data, entries=len(values.entries))
                ranks.run_on_rank0(lambda: values.write_record(record))
            if self._other_model:  # Its memory is to be free before the run's own model loads.
                gc.collect()
                torch.cuda.empty_cache()
        self._run.batch_hooks.append(partial(_fill_in, values))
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
        values = identity.as_json()
        # These two are listed only where they change the outputs, so that the files of runs without them stay valid.
        if not identity.quantize_experts:
            values.pop("quantize_experts", None)
        if run.setup.memory.fp8:
            values["precision"] = "fp8"
        return values | {
            "adapter": digest_with_adapter,
            "seed": None if identity.weights else run.config.train.seed,
            "dtype": str(run.setup.dtype),  # A different dtype would give the same weights different outputs.
        }

    def _data_identity(self) -> dict[str, Any]:
        spec = self._run.spec
        rows = spec.plan.max_steps * spec.plan.rows_per_step
        identity = {"train": spec.corpus.fingerprint, "rows": rows, "eval": spec.eval_data_digest}
        sets = spec.corpus.evaluation_sets
        return identity | {"sets": [sets.digest(name) for name in sets.names]} if sets and sets.names else identity

    def _load_and_score(self, should_stop: ShouldStop) -> str | None:
        if self._other_model is None:
            return self._score(self._run, should_stop)
        with closing(Run(self._other_model.config, self._run.ranks, self._other_model)) as scorer:
            return self._score(scorer, should_stop)

    def _score(self, scorer: Run, should_stop: ShouldStop) -> str | None:
        """Add the values of every micro-batch that lacks some on any rank."""
        ranks, values, longest_seconds = scorer.ranks, self._values, 0.0
        scorer.load_model()
        reused = f" Reusing {format_count(len(values.entries), 'saved result')}." if len(values.entries) else ""
        logger.info(f"Computing {values.description} {self._name}.{reused}")
        scorer.engine.train(False)
        values.begin(scorer)
        for batch in self._micro_batches():
            if all(ranks.gather(values.is_known(batch))):
                continue
            started = time.monotonic()
            with torch.no_grad(), scorer.explaining_out_of_memory():
                local_entries = values.compute(scorer, batch)
            longest_seconds = max(longest_seconds, time.monotonic() - started)
            reports = ranks.gather((local_entries, should_stop(_SAFETY_FACTOR * longest_seconds)))
            new_entries = [entry for entries, _ in reports for entry in entries]
            ranks.run_on_all_ranks(partial(values.add, new_entries, saves=ranks.is_rank0))
            for _, stop_reason in reports:
                if stop_reason:
                    return stop_reason
        scorer.engine.train(True)
        return None

    @property
    def _epochs_differ(self) -> bool:
        """Whether a later epoch can need values that the first one does not."""
        corpus = self._run.spec.corpus
        return corpus.epochs_differ or (corpus.stream is not None and self._values.depends_on_rows)

    def _micro_batches(self) -> Iterator[MicroBatch]:
        """Yield each row that the run will train on once, and then the evaluation data."""
        spec, plan, corpus = self._run.spec, self._run.plan, self._run.spec.corpus
        if spec.trains:
            distinct_rows, steps = corpus.each_row_once(plan)
            # A stream may have more rows than were counted, and then its own end decides.
            max_steps = plan.max_steps if corpus.stream else steps
            if self._epochs_differ:
                steps = plan.max_steps
            yield from self._with_progress(distinct_rows, "train", max_steps, expected_steps=steps)
        if corpus.evaluation_sets is not None:
            steps = len(corpus.evaluation_sets.plan_steps(plan.rows_per_step))
            yield from self._with_progress(corpus, "eval", steps, expected_steps=steps)

    def _with_progress(
        self, corpus: Corpus, split: Literal["train", "eval"], max_steps: int, expected_steps: int
    ) -> Iterator[MicroBatch]:
        """Yield a split, without epochs that repeat it. Progress is logged in lines, which suit a job's log file."""
        run = self._run
        model = "teacher" if run.spec.task.has_teacher else "reference model"
        label = f"{model} on the {'training' if split == 'train' else 'evaluation'} data"
        plan = replace(run.plan, max_steps=max_steps)
        stream = RowStream(run.config, rank=run.ranks.launch.rank, split=split, corpus=corpus, plan=plan)
        batches = stream.micro_batches(empty=False)
        if not self._epochs_differ:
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


def record_of_its_run(path: Path, name: str) -> ReferenceRecord | None:
    """Return the record `name` of the reference pass of the run in whose folder the model at `path` is, if any."""
    resolved = path.resolve()
    run_folder = resolved.parents[1] if resolved.parent.name == "checkpoints" else resolved.parent
    return read_reference_record(resolved, name) or read_reference_record(run_folder, name)


def with_reference_of_its_run(config: Config, setting: str, path: Path, name: str) -> Config:
    """Set the reference to the one that `record_of_its_run` names, if its weights are unchanged."""
    record = record_of_its_run(path, name)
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


def _fill_in(values: ReferenceValues, batch: MicroBatch) -> None:
    try:
        values.fill_in(batch)
    except KeyError:
        problem = (
            f"The reference model has not scored an example in the same micro-batch as {batch['examples'][0].source}, "
            "so the data must have changed since the run began."
        )
        raise UserError(problem, "Undo the change to the data, or set a different output_dir.") from None


def _longest_example(corpus: Corpus) -> int:
    if corpus.stream is not None:
        return corpus.seq_len
    lengths = (source.cache.table["length"][source.row_plan.splits != UNUSED] for source in corpus.prepared)
    return max(int(source_lengths.max(initial=0)) for source_lengths in lengths)


def _spec_of_other_model(spec: RunSpec) -> RunSpec | None:
    """Plan the run's rows and ranks for the reference model, or return None if that is the run's own model."""
    if spec.reference is None:
        return None
    reference, trained = spec.reference.pretrained, spec.pretrained
    setting = f"{spec.task.reference_setting}={spec.task.reference_name}"
    longest = _longest_example(spec.corpus)
    if reference.max_positions < min(trained.max_positions, longest):
        problem = (
            f"{setting} has only {reference.max_positions:,} positions, but an example has up to {longest:,} tokens."
        )
        if spec.task.has_teacher:
            raise UserError(
                problem, f"Lower data.seq_len, or extend the teacher with {spec.task.reference_setting}_rope."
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
