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
from ulysft.checkpoint.log_probs import ENTRY, LogProbs
from ulysft.data.stream import RowStream
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.saved import Saved
from ulysft.training.run import Run
from ulysft.training.setup import RunSpec
from ulysft.units import format_duration

REPORT_EVERY = 10.0  # seconds

Split = Literal["train", "eval"]


class Reference:
    """The model that `dpo.reference` names, or else the run's own before its first update, with its adapter.

    Another model is loaded, scored and let go of before the run's own is, so that only one is ever in memory.
    """

    def __init__(self, run: Run, folder: Path | None) -> None:
        """The figures are saved in `folder`, and taken from there. `run` has not been loaded."""
        self.run, self.folder, spec = run, folder, run.spec
        self.name = run.config.dpo.reference or run.adapter or spec.pretrained.name
        self._other = run.ranks.together(lambda: spec.reference and _on_the_same_rows(spec, spec.reference))
        model, adapter = (self._other or spec).identity["model"], None if self._other else run.adapter
        self._model = model | {
            "adapter": adapter and Saved(run.config, spec.pretrained, adapter).digest(),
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
            entries, complete = ranks.on_first(lambda: log_probs.reopen(folder, self.name, self._model, self._data))
        run.reference = known = LogProbs(entries, folder if ranks.first else None)
        if complete:
            run.load()
            return None

        scorer = run
        if self._other and run.spec.reference:
            scorer = Run(self._other.config, ranks, self._other, adapter=run.spec.reference.adapter)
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
            ranks.on_first(lambda: log_probs.write_record(folder, self.name, self._model, self._data, len(whole)))
        if scorer is not run:
            del scorer
            gc.collect()
            torch.cuda.empty_cache()
            run.load()
        return None

    def _score(self, scorer: Run, known: LogProbs, stop: Callable[[float], str | None]) -> str | None:
        ranks, task, longest = scorer.ranks, scorer.spec.task, 0.0
        before = f"; {len(known):,} are saved already" if len(known) else ""
        logger.info(f"Reference: computing each answer's log-probability under {self.name}{before}.")
        scorer.engine.train(False)
        for batch, progress in self._batches():
            started = time.monotonic()
            if not any(ranks.gather(known.find(batch["digests"].numpy()) is None)):
                continue
            with torch.no_grad(), scorer.explaining_memory():
                _, *figures = scorer.engine(batch=batch, weight=1.0)
            values = task.log_probs(batch, [figure.tolist() for figure in figures])
            own = [] if scorer.spec.topology.sp_rank else [*zip(batch["digests"].tolist(), values, strict=True)]
            longest = max(longest, time.monotonic() - started)
            found, reasons = zip(*ranks.gather((own, stop(1.2 * longest))), strict=True)
            ranks.together(partial(known.add, [one for some in found for one in some]))
            progress.note(batch, time.monotonic() - started)
            if reason := next(filter(None, reasons), None):
                return reason
        scorer.engine.train(True)
        return None

    def _batches(self) -> Iterator[tuple[MicroBatch, "_Progress"]]:
        """Of as much of the first epoch as the run takes, and then of the evaluation data."""
        spec, ranks = self.run.spec, self.run.ranks
        plan, corpus, steps = spec.plan, spec.corpus, dict[Split, int]()
        if spec.trains:
            steps["train"] = min(plan.max_steps, (not corpus.stream and plan.steps_per_epoch) or plan.max_steps)
        if corpus.evaluation is not None:
            steps["eval"] = -(-corpus.evaluation.layout.eval.size // plan.rows_per_step)
        for split, count in steps.items():
            own, progress = replace(plan, max_steps=count), _Progress(split, count, plan.grad_accum)
            rows = RowStream(spec.config, rank=ranks.launch.rank, split=split, corpus=corpus, plan=own)
            batches = takewhile(lambda batch: not batch["step"].position.get("epoch"), rows)
            # A stream may meet a bad record here: all ranks learn of that before any computes.
            while (batch := ranks.together(partial(next, batches, None))) is not None:
                yield batch, progress


class _Progress:
    """As lines, which a job's log file shows too."""

    def __init__(self, split: Split, steps: int, batches_a_step: int) -> None:
        self.what = "training" if split == "train" else "evaluation"
        self.steps, self.batches_a_step = steps, batches_a_step
        self.seconds, self.batches, self.said_at = 0.0, 0, -REPORT_EVERY

    def note(self, batch: MicroBatch, seconds: float) -> None:
        self.seconds, self.batches, step = self.seconds + seconds, self.batches + 1, batch["step"].number
        if batch["ends_step"] and (step == self.steps or self.seconds - self.said_at >= REPORT_EVERY):
            left = self.seconds / self.batches * self.batches_a_step * (self.steps - step)
            logger.info(f"reference, {self.what} data: step {step}/{self.steps}  {format_duration(left)} left")
            self.said_at = self.seconds


def _data_identity(spec: RunSpec) -> dict[str, Any]:
    evaluation = spec.corpus.evaluation
    return {
        "train": spec.corpus.fingerprint,
        "rows": spec.plan.max_steps * spec.plan.rows_per_step,
        "eval": evaluation and evaluation.meta["content"],
    }


def _on_the_same_rows(spec: RunSpec, saved: Saved) -> RunSpec:
    """The run's rows and ranks, for the model that `dpo.reference` names."""
    model, own, setting = saved.pretrained, spec.pretrained, f"dpo.reference={spec.config.dpo.reference}"
    if model.max_positions < min(own.max_positions, spec.corpus.seq_len):
        problem = f"{setting} has {model.max_positions:,} positions, and a row has up to {spec.corpus.seq_len:,}."
        raise UserError(problem, "Lower data.seq_len, or set model.rope, which applies to both models.")
    if model.rope_switch not in (None, own.rope_switch):
        problem = f"{setting} changes its rotary frequencies at {model.rope_switch:,} tokens, and {own.name} does not."
        raise UserError(problem, "Name a model with the same RoPE.")
    if model.heads < spec.topology.sp:
        problem = f"{setting} has {model.heads} heads, too few for {spec.topology.sp} ranks on a row."
        raise UserError(problem, "Lower train.sequence_parallel.")
    return replace(spec, config=saved.config, pretrained=model, weights=spec.reference_weights, trains=False)
