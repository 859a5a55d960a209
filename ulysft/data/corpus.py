"""A run's data: what it holds, how many steps it makes, and the rows of each."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from ulysft.config import Config
from ulysft.config.validation import require_inputs
from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.evaluated import EvaluatedExamples
from ulysft.data.cache.token_cache import TokenCache, describe_drops
from ulysft.data.packing.mixture import Mixture
from ulysft.data.packing.order import Step, shuffled, stored_steps
from ulysft.data.prepared import EXAMPLE_SETTINGS, ROW_SETTINGS, Prepared, prepare
from ulysft.data.row_plan import RowPlan
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.find import are_same_files, find_files, hold_out_evaluated_files, list_remote
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.data.sources.remote import Listings
from ulysft.data.streaming.windows import Stream
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.redaction import public_url
from ulysft.steps import StepPlan


def open_corpus(
    config: Config,
    *,
    progress: bool = False,
    pretrained: Pretrained | None = None,
    eval_only: bool = False,
    listings: Listings | None = None,
) -> Corpus:
    """Open the data's store, building it if it is missing. Any number of processes may ask at once.

    With `eval_only`, data.train is read only if the evaluation data is a part of it.
    """
    return Corpus(config, pretrained or Pretrained.read(config.model), progress, eval_only, listings)


class Corpus:
    def __init__(
        self, config: Config, pretrained: Pretrained, progress: bool, eval_only: bool, listings: Listings | None
    ) -> None:
        data = config.data
        require_inputs(config, eval_only=eval_only)
        self.config, self.pretrained, self.eval_only = config, pretrained, eval_only
        self.listings = listings = listings or list_remote(config, {}, eval_only=eval_only)
        # Both are looked for before either is read: a typo in data.eval should not wait for an hour of tokenizing.
        train_files = None if eval_only and data.eval else find_files(config, pretrained, "train", listings)
        eval_files = find_files(config, pretrained, "eval", listings) if data.eval else None
        # Evaluating exactly the training source is a deliberate choice. Any other overlap is a leak.
        self._avoids_leaks = not config.began_in_format_1 and not are_same_files(train_files or [], eval_files or [])
        if train_files and eval_files and self._avoids_leaks:
            train_files = hold_out_evaluated_files(train_files, eval_files)
        if train_files and data.streaming:
            # A set's own evaluation files are stored; the stream need not read through them.
            eval_files = eval_files or [file for file in train_files if file.split == EVAL]
            trained = [file for file in train_files if file.split != EVAL]
            if not trained and not eval_only:
                raise UserError("Every file of data.train is evaluation data.", "Give data.train other files.")
            train_files = [] if eval_only and eval_files else trained
        self.vocabulary = Vocabulary(config.model, pretrained)
        self.stream: Stream | None = None
        self.training: Prepared | None = None
        self.evaluation: Prepared | None = None
        self.mixture: Mixture | None = None
        self._only: np.ndarray | None = None  # the rows of every epoch, in a copy made by `each_row_once`

        if eval_files:
            encoder = Encoder(config, self.vocabulary, pretrained, eval_files, only_split=EVAL)
            self.evaluation = prepare(encoder, config, pretrained, EVAL, progress=progress)
            if not self.evaluation.layout.eval.size:
                raise _nothing_left(self.evaluation, "eval")
        if train_files:
            self._open_training_data(train_files, progress)
        if eval_only and self.evaluation is None:
            hint = "Set data.eval or data.eval_fraction, or add a split field."
            raise UserError("There is no evaluation data.", hint)
        listings.keep_for_offline_use()

    def _open_training_data(self, files: list[SourceFile], progress: bool) -> None:
        config, pretrained = self.config, self.pretrained
        evaluation = self.evaluation.store if self.evaluation else None
        if config.data.streaming and not self.eval_only:
            known = None
            if self._avoids_leaks and evaluation is not None:
                known = EvaluatedExamples((evaluation, example) for example in range(len(evaluation.table)))
            encoder = Encoder(
                config, self.vocabulary, pretrained, files, only_split=TRAIN, copy_ids=True, evaluated=known
            )
            self.stream = Stream(encoder, config, pretrained)
            return
        encoder = Encoder(config, self.vocabulary, pretrained, files, only_split=TRAIN if self.evaluation else None)
        self.training = prepare(
            encoder,
            config,
            pretrained,
            TRAIN,
            progress=progress,
            avoids_leaks=self._avoids_leaks,
            evaluation=evaluation,
        )
        if self.evaluation is None and self.training.layout.eval.size:
            self.evaluation = self.training
        if not (self.training.layout.train.size or self.eval_only):
            raise _nothing_left(self.training, "train")
        if config.data.weights and not self.eval_only:
            self.mixture = _mixture(self.training, config, config.data.weights)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned DataLoader worker opens the store again; pickling would copy all of it.
        return Corpus, (self.config, self.pretrained, False, self.eval_only, self.listings)

    @property
    def prepared(self) -> list[Prepared]:
        both = [self.training, None if self.evaluation is self.training else self.evaluation]
        return [one for one in both if one is not None]

    @property
    def seq_len(self) -> int:
        """The most tokens that a row of either split may have."""
        return self.config.data.seq_len or max(one.layout.seq_len for one in self.prepared)

    @property
    def rows(self) -> int | None:
        """Training rows in an epoch. None for a stream of unknown length."""
        if self.stream is not None:
            return self.stream.rows
        if self.mixture is not None:
            return self.mixture.size
        return self.training.layout.train.size if self.training else 0

    def epoch(self, number: int) -> np.ndarray:
        """Its stored rows, in their order."""
        if self._only is not None:
            return self._only
        return (
            self.mixture.epoch(number) if self.mixture else shuffled(self.rows or 0, self.config.shuffle_seed, number)
        )

    def each_row_once(self, plan: StepPlan) -> tuple[Corpus, int]:
        """A corpus whose first steps hold all the rows that the run takes, and how many steps that is."""
        if self.mixture is None:
            return self, min(plan.max_steps, plan.steps_per_epoch or plan.max_steps)
        once = object.__new__(Corpus)
        vars(once).update(vars(self), _only=(rows := self.mixture.reached(plan.max_steps, plan.rows_per_step)))
        return once, -(-len(rows) // plan.rows_per_step)

    @property
    def has_eval(self) -> bool:
        return self.evaluation is not None

    @property
    def stop_token_ids(self) -> list[int]:
        """The stop tokens that the answers teach."""
        return sorted(self.stream.first.stop_token_ids if self.stream else self.prepared[0].meta["stops"])

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """What decides the training rows and their order. It holds no path and no time."""
        config = self.config
        names = (*EXAMPLE_SETTINGS, "turns", "repeated_turns", *ROW_SETTINGS)
        settings = {f"data.{name}": getattr(config.data, name) for name in names}
        settings |= {"task": config.task, "train.seed": config.train.seed, "data.streaming": config.data.streaming}
        if self.mixture is not None:
            settings["data.weights"] = [[len(rows), taken] for rows, taken in self.mixture.shares]
        if self.stream is not None:
            return self.stream.fingerprint() | settings
        first = self.prepared[0]
        counts = {"examples": int((first.layout.sides == TRAIN).sum()), "rows": self.rows}
        return {"content": first.meta["content"], "tokenizer": first.meta["tokenizer"], **counts, **settings}

    def plan(self, *, estimate: bool = False, **layout: Any) -> StepPlan:
        """`layout` is the ranks, as `plan_steps` takes them. With `estimate`, a stream's beginning gives its length."""
        rows, train = self.rows, self.config.train
        if self.eval_only and self.evaluation:
            rows = self.evaluation.layout.eval.size
        for key in ("eval_every", "save_every"):
            if rows is None and getattr(train, key) == "epoch":
                raise UserError(
                    f"train.{key} is epoch, but the stream's length is not known.", "Give a number of steps."
                )
        if self.stream and rows is None and not (train.max_steps or train.token_budget):
            if not estimate:
                raise UserError(
                    "The stream's length is not known, and the learning rate's schedule needs it.",
                    "Set train.token_budget or train.max_steps; `ulysft steps` with these settings estimates one pass.",
                )
            rows = self.stream.estimate_rows()
        return self.config.plan(rows=rows, seq_len=self.seq_len, heads=self.pretrained.heads, **layout)

    def steps(self, split: str, plan: StepPlan, position: dict[str, Any] | None) -> Iterator[Step]:
        """The rows of each step after `position`. They are the same on every rank."""
        done, size = position["step"] if position else 0, plan.rows_per_step
        if split == "eval":
            if self.evaluation is None:
                return iter(())
            rows = self.evaluation.layout.eval
            steps = range(done, -(-rows.size // size))
            return stored_steps(self.evaluation.store, rows, size, steps, partial(shuffled, rows.size, None))
        if self.stream is not None:
            return self.stream.steps(size, plan.max_steps, position)
        if self.training is None or self.eval_only:
            raise UserError("This corpus was opened for evaluation only.", "Open it again to train.")
        return stored_steps(
            self.training.store, self.training.layout.train, size, range(done, plan.max_steps), self.epoch
        )

    def stores(self) -> Iterator[tuple[TokenCache, RowPlan]]:
        """All examples in file order, training data first. A stream is read as this goes."""
        if self.stream is not None:
            yield from self.stream.caches()
        yield from ((one.store, one.layout) for one in self.prepared)


def _mixture(prepared: Prepared, config: Config, weights: list[float]) -> Mixture:
    rows = prepared.layout.train
    entries = prepared.store.source_indexes(rows.pieces["example"][rows.starts[:-1]])
    mixture = Mixture.of(entries, weights, config.shuffle_seed)
    for name, share in zip(config.data.sources("train"), mixture.shares, strict=True):
        if not share.rows:
            problem = f"data.weights has a weight for {public_url(name)}, which has no example to train on."
            raise UserError(problem, "Remove it from data.train, with its weight.")
    return mixture


def _nothing_left(prepared: Prepared, key: str) -> UserError:
    counts, held_out = dict(prepared.drop_counts()), int((prepared.layout.sides == EVAL).sum())
    counts |= {"marked for evaluation": held_out} if held_out else {}
    hint = "Raise data.seq_len." if "too long" in counts else "Check data.eval and the records' split field."
    return UserError(f"data.{key} has no example left to use: {describe_drops(counts)}.", hint)
