"""A run's data: what it holds, how many steps it makes, and the rows of each step."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from ulysft.config import Config
from ulysft.config.validation import require_inputs
from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.evaluated import EvaluatedExamples, EvaluatedPrompts
from ulysft.data.cache.token_cache import TOO_LONG_REASON, UNIFORM_GROUP_REASON, TokenCache, describe_drops
from ulysft.data.evaluation_sets import EvaluationSets
from ulysft.data.packing.mixture import Mixture, empty_source_error
from ulysft.data.packing.order import Step, cached_steps, shuffled
from ulysft.data.prepared import ROW_SETTINGS, Label, PreparedSource, prepare
from ulysft.data.row_plan import RowPlan
from ulysft.data.sources.documents import join_repositories
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.find import are_same_files, find_files, hold_out_evaluated_files, list_remote
from ulysft.data.sources.records import EVAL, TRAIN
from ulysft.data.sources.remote import Listings
from ulysft.data.streaming.stream import Stream
from ulysft.data.streaming.windows import Window
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.errors import UserError
from ulysft.pretrained.model_config import Pretrained
from ulysft.steps import StepPlan

# With ROW_SETTINGS, these settings of `data` are in the fingerprint, so that a refusal to resume can name them.
_EXAMPLE_SETTINGS = (
    *("columns", "marker", "prompt_marker", "bad_records", "min_length"),
    *("share_context", "turns", "repeated_turns"),
)


def open_corpus(
    config: Config,
    *,
    progress: bool = False,
    pretrained: Pretrained | None = None,
    eval_only: bool = False,
    listings: Listings | None = None,
) -> Corpus:
    """Open a run's data, and build its token caches if they are missing. Any number of processes may ask at once.

    With `eval_only`, data.train is read only if the evaluation data is a part of it.
    """
    return Corpus(config, pretrained or Pretrained.read(config.model), progress, eval_only, listings)


class Corpus:
    """A run's training and evaluation data. Make one with `open_corpus`.

    The training data is in `training`, or under data.streaming in `stream`. If the evaluation data is a part of the
    training source, `evaluation` is the same object as `training`.
    """

    def __init__(
        self, config: Config, pretrained: Pretrained, progress: bool, eval_only: bool, listings: Listings | None
    ) -> None:
        require_inputs(config, eval_only=eval_only)
        config = _with_sharing_of_task(pretrained.with_head_settings(config))
        self.config = config
        self.pretrained = pretrained
        self.eval_only = eval_only
        self.listings = listings or list_remote(config, {}, eval_only=eval_only)
        self.stream: Stream | None = None
        self.training: PreparedSource | None = None
        self.evaluation: PreparedSource | None = None
        self.evaluation_sets: EvaluationSets | None = None
        self.mixture: Mixture | None = None
        self._fixed_epoch: np.ndarray | None = None  # The rows of every epoch, in a copy that `each_row_once` made.

        # Both splits are found before either is read, so a typo in data.eval does not wait for an hour of tokenizing.
        train_files: list[SourceFile] = []
        if not (eval_only and config.data.eval):
            train_files = find_files(config, pretrained, "train", self.listings)
        eval_files = find_files(config, pretrained, "eval", self.listings) if config.data.eval else []
        # Evaluating exactly the training source is a deliberate choice. Any other overlap is a leak.
        self._avoids_leaks = not config.began_in_format_1 and not are_same_files(train_files, eval_files)
        if train_files and eval_files and self._avoids_leaks:
            train_files = hold_out_evaluated_files(train_files, eval_files)
        if train_files and config.data.streaming:
            train_files, eval_files = self._divide_streamed_files(train_files, eval_files)
        train_files, eval_files = join_repositories(train_files), join_repositories(eval_files)

        self.vocabulary = Vocabulary(config.model, pretrained)
        if eval_files:
            self._open_evaluation_data(eval_files, progress)
        if train_files and config.data.streaming and not eval_only:
            self._open_stream(train_files)
        elif train_files:
            self._open_training_data(train_files, progress)
        if eval_only and self.evaluation is None:
            hint = (
                "Set data.eval to a file of evaluation records, or set data.eval_fraction to hold out a part of "
                "data.train."
            )
            raise UserError("There is no evaluation data.", hint)
        if self.evaluation is not None:
            self.evaluation_sets = EvaluationSets(self.evaluation, config)
        self.listings.keep_for_offline_use()
        # These are the task's settings that follow from the data, such as a classifier's classes.
        self.found_settings = config.get_task().settings_from_data(self)
        if self.found_settings:
            self.config = config.with_(**self.found_settings)
            require_inputs(self.config, eval_only=eval_only)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned DataLoader worker opens the token cache again, since pickling would copy all of it.
        return Corpus, (self.config, self.pretrained, False, self.eval_only, self.listings)

    @property
    def prepared(self) -> list[PreparedSource]:
        """The sources that have a token cache on disk, each once, with the training data first."""
        sources = [] if self.training is None else [self.training]
        if self.evaluation is not None and self.evaluation is not self.training:
            sources.append(self.evaluation)
        return sources

    @property
    def has_eval(self) -> bool:
        return self.evaluation is not None

    @property
    def seq_len(self) -> int:
        """The most tokens that a row of either split may have."""
        return self.config.data.seq_len or max(source.row_plan.seq_len for source in self.prepared)

    @property
    def rows(self) -> int | None:
        """The number of training rows in an epoch, or None for a stream of unknown length."""
        if self.stream is not None:
            return self.stream.rows
        if self.mixture is not None:
            return self.mixture.size
        return self.training.row_plan.train.size if self.training else 0

    @property
    def stop_token_ids(self) -> list[int]:
        """The stop tokens that the answers teach."""
        if self.stream is None:
            return sorted(self.prepared[0].meta["stops"])
        return sorted({token for window in self.stream.first_windows for token in window.stop_token_ids})

    @property
    def first_parts(self) -> Sequence[PreparedSource | Window]:
        """What a command can show without reading further: the first token cache, or a stream's first windows."""
        return self.stream.first_windows if self.stream else self.prepared[:1]

    @property
    def incomplete_columns(self) -> frozenset[str] | None:
        """The task's optional columns that some record lacks. For a stream, that is not known."""
        if self.stream is not None:
            return None
        return frozenset(name for source in self.prepared for name in source.meta.get("incomplete_columns", ()))

    @property
    def epochs_differ(self) -> bool:
        """Whether a later epoch of a stream has examples that the first one lacks."""
        return self.stream is not None and any(weight % 1 for weight in self.config.data.source_weights or ())

    @cached_property
    def fingerprint(self) -> dict[str, Any]:
        """Everything that decides the training rows and their order. It holds no path and no time.

        A run stores it, and refuses to resume if it has changed.
        """
        config = self.config
        names = (*_EXAMPLE_SETTINGS, *ROW_SETTINGS)
        settings = {f"data.{name}": getattr(config.data, name) for name in names}
        settings |= {"task": config.task, "train.seed": config.train.seed, "data.streaming": config.data.streaming}
        if self.mixture is not None:
            settings["data.weights"] = [[len(share.rows), share.rows_per_epoch] for share in self.mixture.shares]
        if self.stream is not None:
            return self.stream.fingerprint() | settings
        source = self.prepared[0]
        return {
            "content": source.meta["content"],
            "tokenizer": source.meta["tokenizer"],
            "examples": int((source.row_plan.splits == TRAIN).sum()),
            "rows": self.rows,
            **settings,
        }

    def plan(self, *, estimate: bool = False, **ranks: Any) -> StepPlan:
        """Count the run's steps. `ranks` are the keywords of `Config.plan` that describe the ranks.

        With `estimate`, the length of a stream that cannot be counted is estimated from its beginning.
        """
        train = self.config.train
        rows = self.evaluation.row_plan.eval.size if self.eval_only and self.evaluation else self.rows
        if self.stream and rows is None:
            for key in ("eval_every", "save_every"):
                if getattr(train, key) == "epoch":
                    problem = (
                        f"train.{key}=epoch needs the length of an epoch, but the length of the streamed data is not "
                        "known."
                    )
                    raise UserError(problem, f"Set train.{key} to a number of steps.")
            if not (train.max_steps or train.token_budget):
                if not estimate:
                    raise UserError(
                        "The length of the streamed data is not known, but the learning rate schedule needs the total "
                        "number of steps.",
                        "Set train.max_steps or train.token_budget. `ulysft steps` with the same settings estimates "
                        "the steps of one epoch.",
                    )
                rows = self.stream.estimate_rows()
        return self.config.plan(rows=rows, seq_len=self.seq_len, heads=self.pretrained.query_heads, **ranks)

    def steps(self, split: str, plan: StepPlan, position: dict[str, Any] | None) -> Iterator[Step]:
        """Return the steps of the split "train" or "eval" after `position`. They are the same on every rank."""
        steps_done = position["step"] if position else 0
        if split == "eval":
            return self.evaluation_sets.steps(plan.rows_per_step, steps_done) if self.evaluation_sets else iter(())
        if self.stream is not None:
            return self.stream.steps(plan.rows_per_step, plan.max_steps, position)
        if self.training is None or self.eval_only:
            raise UserError(
                "This corpus was opened for evaluation only, so it has no training rows.",
                "To train, open it without eval_only.",
            )
        steps = range(steps_done, plan.max_steps)
        return cached_steps(self.training.cache, self.training.row_plan.train, plan.rows_per_step, steps, self.epoch)

    def epoch(self, epoch: int) -> np.ndarray:
        """Return the indexes of an epoch's training rows, in their order. This is not for a stream."""
        if self._fixed_epoch is not None:
            return self._fixed_epoch
        if self.mixture is not None:
            return self.mixture.epoch(epoch)
        return shuffled(self.rows or 0, self.config.shuffle_seed, epoch)

    def each_row_once(self, plan: StepPlan) -> tuple[Corpus, int]:
        """Return a corpus whose first steps hold each row that the run takes once, and the number of those steps."""
        if self.epochs_differ:
            return self, plan.max_steps
        if self.mixture is None:
            return self, min(plan.max_steps, plan.steps_per_epoch or plan.max_steps)
        rows = self.mixture.distinct_rows(plan.max_steps, plan.rows_per_step)
        corpus = object.__new__(Corpus)  # `copy.copy` would go through `__reduce__`, and open the data again.
        vars(corpus).update(vars(self))
        corpus._fixed_epoch = rows
        return corpus, math.ceil(len(rows) / plan.rows_per_step)

    def labels(self, split: str, *, only_non_numeric: bool = False) -> Iterator[Label]:
        """Yield each label of the split "train" or "eval", for a task that has labels. A stream's are not known."""
        source, marked = (self.training, TRAIN) if split == "train" else (self.evaluation, EVAL)
        return source.labels(marked, only_non_numeric=only_non_numeric) if source else iter(())

    def caches(self) -> Iterator[tuple[TokenCache, RowPlan]]:
        """Yield all token caches with their row plans, training data first. A stream is read window by window."""
        if self.stream is not None:
            yield from self.stream.caches()
        for source in self.prepared:
            yield source.cache, source.row_plan

    def _divide_streamed_files(
        self, source_files: list[SourceFile], eval_files: list[SourceFile]
    ) -> tuple[list[SourceFile], list[SourceFile]]:
        """Return the training files and the evaluation files of a stream.

        A dataset's own evaluation files get a token cache, so that the stream need not read through them.
        """
        eval_files = eval_files or [file for file in source_files if file.split == EVAL]
        train_files = [file for file in source_files if file.split != EVAL]
        if not train_files and not self.eval_only:
            raise UserError(
                "Every file of data.train is evaluation data, so nothing is left to train on.",
                "Add training files to data.train.",
            )
        if self.eval_only and eval_files:
            return [], eval_files
        return train_files, eval_files

    def _open_evaluation_data(self, files: list[SourceFile], progress: bool) -> None:
        encoder = Encoder(self.config, self.vocabulary, self.pretrained, files, only_split=EVAL)
        self.evaluation = prepare(encoder, self.config, self.pretrained, EVAL, progress=progress)
        if not self.evaluation.row_plan.eval.size:
            raise _nothing_left_error(self.evaluation, "eval")

    def _open_stream(self, files: list[SourceFile]) -> None:
        evaluated, evaluated_prompts = None, None
        if self._avoids_leaks and self.evaluation is not None:
            eval_cache = self.evaluation.cache
            eval_examples = [(eval_cache, example) for example in range(len(eval_cache.table))]
            evaluated, evaluated_prompts = EvaluatedExamples(eval_examples), EvaluatedPrompts(eval_examples)
        encoder = Encoder(
            self.config,
            self.vocabulary,
            self.pretrained,
            files,
            only_split=TRAIN,
            copy_ids=True,
            evaluated=evaluated,
            evaluated_prompts=evaluated_prompts,
        )
        self.stream = Stream(encoder, self.config, self.pretrained)

    def _open_training_data(self, files: list[SourceFile], progress: bool) -> None:
        """Prepare the training source. Without separate evaluation files, its held-out part becomes the evaluation."""
        config, pretrained = self.config, self.pretrained
        encoder = Encoder(config, self.vocabulary, pretrained, files, only_split=TRAIN if self.evaluation else None)
        self.training = prepare(
            encoder,
            config,
            pretrained,
            TRAIN,
            progress=progress,
            avoids_leaks=self._avoids_leaks,
            evaluation=self.evaluation.cache if self.evaluation else None,
        )
        if self.evaluation is None and self.training.row_plan.eval.size:
            self.evaluation = self.training
        if self.eval_only:
            return
        if not self.training.row_plan.train.size:
            raise _nothing_left_error(self.training, "train")
        if config.data.source_weights:
            self.mixture = _make_mixture(self.training, config, config.data.source_weights)


def _with_sharing_of_task(config: Config) -> Config:
    """Resolve data.share_context for a task that shares more than others by default, or whose data holds prompts."""
    task = config.get_task()
    if task.samples_rollouts:  # Prompts share nothing. The setting is for the rollouts, which are packed in each step.
        return config.with_(data={"share_context": "auto"})
    if task.shares_as_tree and config.data.share_context == "auto":
        return config.with_(data={"share_context": "tree"})
    return config


def _make_mixture(training: PreparedSource, config: Config, weights: list[float]) -> Mixture:
    """Weight the sources of the training rows. A source that has no row is an error."""
    rows = training.row_plan.train
    first_example_of_row = rows.pieces["example"][rows.starts[:-1]]
    mixture = Mixture.from_weights(training.cache.source_indexes(first_example_of_row), weights, config.shuffle_seed)
    for name, share in zip(config.data.paths("train"), mixture.shares, strict=True):
        if not share.rows:
            raise empty_source_error(name)
    return mixture


def _nothing_left_error(source: PreparedSource, split: str) -> UserError:
    """Return the error for a split all of whose examples were left out."""
    counts = dict(source.drop_counts())
    held_out = int((source.row_plan.splits == EVAL).sum())
    if held_out:
        counts["marked for evaluation"] = held_out
    hint = "Check data.eval, and the field split of the records."
    if TOO_LONG_REASON in counts:
        hint = "Increase data.seq_len."
    elif UNIFORM_GROUP_REASON in counts:
        hint = "Each group needs several rollouts that scored differently. Check the field group, or the prompts."
    return UserError(f"data.{split} has no example left to use. Left out: {describe_drops(counts)}.", hint)
