"""The pass that gives each example its log-probability under the reference model, before the first step."""

import gc
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from ulysft.batch import MicroBatch
from ulysft.checkpoint import log_probs
from ulysft.checkpoint.format_1 import digest_for_identity
from ulysft.checkpoint.log_probs import ENTRY, LogProbs
from ulysft.data.corpus import Corpus
from ulysft.data.row_stream import RowStream
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.hf.frozen_model import FrozenModel
from ulysft.tasks.base import sum_by_example
from ulysft.training.identity import run_identity
from ulysft.training.run import Run
from ulysft.training.setup import RunSpec
from ulysft.units import format_duration

REPORT_EVERY = 10.0  # seconds


class Reference:
    """The model that `dpo.reference` names, or else the run's own before its first update, with its adapter.

    Another model is loaded, scored and let go of before the run's own is, so that only one is ever in memory.
    """

    def __init__(self, run: Run, folder: Path | None) -> None:
        """The figures are saved in `folder`, and taken from there. `run` has not been loaded."""
        self.run, self.folder, spec = run, folder, run.spec
        start = (spec.reference or spec).pretrained
        name = start.adapter.source if start.adapter else start.source
        self.name = str(Path(name).absolute()) if Path(name).is_dir() else name
        self._other = run.ranks.run_on_all_ranks(lambda: spec.reference and _on_the_same_rows(spec, spec.reference))
        model = run_identity(self._other or spec)["model"]
        with_adapter = None
        if start.adapter and not self._other:
            with_adapter = run.ranks.run_on_rank0(
                lambda: digest_for_identity(FrozenModel(run.config, start).files(), run.config)
            )
        self._model = model | {
            "adapter": with_adapter,
            "seed": None if model["weights"] else run.config.train.seed,
            "dtype": str(run.setup.dtype),  # rounded otherwise, the reference would differ from a model that equals it
        }
        self._data = _data_identity(spec)

    def load_run(self, stop: Callable[[float], str | None] = lambda seconds: None) -> str | None:
        """Load the run's model, and give it the figures. `stop` is asked with the seconds until its next turn.

        If it gives a reason on any rank, the pass ends there and that is returned.
        """
        run, ranks, folder = self.run, self.run.ranks, self.folder
        entries, complete = np.empty(0, ENTRY), False
        if folder is not None:
            entries, complete = ranks.run_on_rank0(lambda: log_probs.reopen(folder, self.name, self._model, self._data))
        run.reference = known = LogProbs(entries, folder if ranks.is_rank0 else None)
        if complete:
            run.load()
            return None

        scorer = run
        if self._other:
            scorer = Run(self._other.config, ranks, self._other)
        scorer.load()
        try:
            reason = self._score(scorer, known, stop)
        finally:
            if scorer is not run:
                scorer.close()
        if reason:
            return reason
        run.reference = whole = known.merged()
        if folder is not None:
            ranks.run_on_rank0(lambda: log_probs.write_record(folder, self.name, self._model, self._data, len(whole)))
        if scorer is not run:
            del scorer
            gc.collect()
            torch.cuda.empty_cache()
            run.load()
        return None

    def _score(self, scorer: Run, known: LogProbs, stop: Callable[[float], str | None]) -> str | None:
        ranks, longest = scorer.ranks, 0.0
        before = f"; {len(known):,} are saved already" if len(known) else ""
        logger.info(f"Reference: computing each answer's log-probability under {self.name}{before}.")
        scorer.engine.train(False)
        for batch in self._batches():
            if any(ranks.gather(known.find(batch["digests"].numpy()) is None)):
                started = time.monotonic()
                with torch.no_grad(), scorer.explaining_memory():
                    _, figures = scorer.engine(batch=batch, scale=1.0)
                values = [-loss for loss in sum_by_example(batch, figures["losses"].tolist())]
                own = [] if scorer.spec.topology.sp_rank else [*zip(batch["digests"].tolist(), values, strict=True)]
                longest = max(longest, time.monotonic() - started)
                found, reasons = zip(*ranks.gather((own, stop(1.2 * longest))), strict=True)
                ranks.run_on_all_ranks(partial(known.add, [one for some in found for one in some]))
                if reason := next(filter(None, reasons), None):
                    return reason
        scorer.engine.train(True)
        return None

    def _batches(self) -> Iterator[MicroBatch]:
        """Of the rows that the run takes, and then of the evaluation data."""
        spec, plan, corpus = self.run.spec, self.run.plan, self.run.spec.corpus
        if spec.trains:
            once, steps = corpus.each_row_once(plan)
            # A stream may have more rows than were counted, and then its own end decides.
            yield from self._with_progress(once, "train", plan.max_steps if corpus.stream else steps, steps)
        if corpus.evaluation is not None:
            steps = -(-corpus.evaluation.layout.eval.size // plan.rows_per_step)
            yield from self._with_progress(corpus, "eval", steps, steps)

    def _with_progress(
        self, corpus: Corpus, split: Literal["train", "eval"], most: int, expected: int
    ) -> Iterator[MicroBatch]:
        """It is told in lines, which a job's log file shows too."""
        run, what = self.run, f"reference, {'training' if split == 'train' else 'evaluation'} data"
        plan, rank = replace(run.plan, max_steps=most), run.ranks.launch.rank
        rows = RowStream(run.config, rank=rank, split=split, corpus=corpus, plan=plan)
        batches = takewhile(lambda batch: not batch["step"].position.get("epoch"), rows.micro_batches(empty=False))
        began = said_at = time.monotonic()
        step = said = 0
        # As in `Run.rows`, all ranks learn what reading has met before any computes.
        while (batch := run.ranks.run_on_all_ranks(partial(next, batches, None))) is not None:
            yield batch
            step, now = batch["step"].number, time.monotonic()
            if batch["ends_step"] and now - said_at >= REPORT_EVERY and step < expected:
                left = (now - said_at) / (step - said) * (expected - step)
                logger.info(f"{what}: step {step}/{expected}  {format_duration(left)} left")
                said, said_at = step, now
        logger.info(f"{what}: step {step}/{step}  done in {format_duration(time.monotonic() - began)}")


def _data_identity(spec: RunSpec) -> dict[str, Any]:
    return {
        "train": spec.corpus.fingerprint,
        "rows": spec.plan.max_steps * spec.plan.rows_per_step,
        "eval": spec.eval_content,
    }


def _on_the_same_rows(spec: RunSpec, saved: FrozenModel) -> RunSpec:
    """The run's rows and ranks, for the model that `dpo.reference` names."""
    model, own, setting = saved.pretrained, spec.pretrained, f"dpo.reference={spec.config.dpo.reference}"
    if model.max_positions < min(own.max_positions, spec.corpus.seq_len):
        problem = f"{setting} has {model.max_positions:,} positions, and a row has up to {spec.corpus.seq_len:,}."
        raise UserError(problem, "Lower data.seq_len, or set model.rope, which applies to both models.")
    if model.rope_switch not in (None, own.rope_switch):
        problem = f"{setting} changes its rotary frequencies at {model.rope_switch:,} tokens, and {own.name} does not."
        raise UserError(problem, "Name a model with the same RoPE.")
    return replace(spec, config=saved.config, pretrained=model, weights=spec.reference_weights, trains=False)
