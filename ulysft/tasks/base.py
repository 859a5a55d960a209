"""The `Task` class. The settings, the data and the model ask a task what to do, and never which task it is.

They all import this module, so it imports none of them. It does not import torch either, since settings load without.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import accumulate
from operator import eq
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, Self

import xxhash

from ulysft.batch import IGNORE, MicroBatch, StepInfo
from ulysft.errors import UserError

if TYPE_CHECKING:
    import numpy as np
    from torch import Tensor

# What the head has computed for each target of a micro-batch: `losses`, `predictions` and `labels`, or else `scores`,
# or else a list of `logits`.
TargetOutputs = Mapping[str, Sequence[Any]]
# The evaluation of one example or pair, which becomes a line of an evaluation file.
Result = dict[str, Any]
# These keys of a result hold token ids, which are decoded to text for the file.
TOKEN_ID_KEYS = ("expected", "predicted")
# The share of a long row that a short answer takes up.
TYPICAL_ANSWER_SHARE = 1 / 256


@dataclass(frozen=True)
class Column:
    """A numeric field of the records that a task's loss needs. The loss finds it in `head.columns[name]`.

    With `per="example"` the field is one number, which every example of the record gets. With `per="token"` it is a
    list with a number for each supervised token of the record. A record without the field gets `default`, or is an
    error if there is no default. An `optional` column is NaN for such a record.
    """

    name: str
    per: Literal["example", "token"] = "example"
    default: float | None = None
    _: KW_ONLY
    optional: bool = False
    # The other kinds serve built-in tasks. A "number or list" may give one number for all of its tokens. A "name" is
    # any text or number, and a "prompt" is the record's text before its first answer. Those two are stored as hashes,
    # and so is a "label". A "numeric label" is the label itself if that is a number, and otherwise NaN.
    kind: Literal["number", "number or list", "name", "prompt", "label", "numeric label"] = "number"


# A task that compares the records of a group has both of these columns. By default, a record's group is its prompt.
GROUP = Column("group", optional=True, kind="name")
PROMPT = Column("prompt_hash", kind="prompt")
# A task that predicts a label has both of these columns.
LABEL = Column("label", kind="label")
LABEL_NUMBER = Column("label_number", kind="numeric label")


class ScoreHead(NamedTuple):
    """What the config of a saved sequence classifier, such as a reward model, says of its head."""

    labels: tuple[str, ...]  # The name of each output. There are none for an adapter that was saved without a config.
    problem_type: str | None  # Transformers' name for what the head was trained on, such as "regression".

    @property
    def predicts_labels(self) -> bool:
        return len(self.labels) > 1 or self.problem_type == "regression"

    @property
    def description(self) -> str:
        if self.problem_type == "regression":
            return "a regression model"
        return "a classifier" if self.predicts_labels else "a reward model"


class RolloutSpec(NamedTuple):
    """The number and the length of the rollouts that an online task samples for each prompt."""

    rollouts: int
    max_new_tokens: int
    is_in_job: bool  # The run's own ranks sample, and not a server.
    keeps_starting_weights: bool  # The run also scores each rollout with the weights that it began with.

    @property
    def room_after_prompt(self) -> int:
        """The tokens that a cached prompt grows by. It is stored with a stop token, which the sampled ones replace."""
        return self.max_new_tokens - 1

    def row_length(self, prompt_tokens: Any, rollouts: Any) -> Any:
        """Return the tokens of a tree with this many of the longest rollouts. Each repeats the prompt's last token."""
        return prompt_tokens - 1 + rollouts * (1 + self.max_new_tokens)


class Head(Protocol):
    """The model's output head at the targets of a micro-batch. A target is a position that has a label or a score.

    Under sequence parallelism each rank holds only some of the targets, so all ranks must make the same calls.
    """

    labels: Tensor  # The token that each of this rank's targets should predict.
    columns: Mapping[str, Tensor]  # The task's columns for the whole micro-batch, in float64.
    pairs: Tensor  # The (chosen, rejected) example indexes of a paired task, [pairs, 2].
    reference: Tensor  # Each example's log-probability under the reference model, for a task that has one.

    def cross_entropy(self) -> Tensor:
        """Return this rank's share of the step's mean cross-entropy. This computes the logits only once."""

    def token_losses(self) -> Tensor:
        """Return the cross-entropy of each of this rank's targets. The loss may be any function of these."""

    def divergence_from_teacher(self, *, reverse: bool) -> Tensor:
        """Return this rank's share of the step's mean KL divergence, for a task that has a teacher."""

    def scores(self) -> Tensor:
        """Return the output of a score head for each of this rank's targets."""

    def logits(self) -> Tensor:
        """Return all outputs of a score head for each of this rank's targets, as [targets, outputs]."""

    def gather(self, local_values: Tensor) -> Tensor:
        """Join a value or a row for each target from all ranks that share the micro-batch. Gradients flow through."""

    def sum_by_example(self, gathered: Tensor) -> Tensor:
        """Sum gathered values over the targets of each example, in float64."""

    def by_example_token(self, gathered: Tensor) -> Tensor:
        """Arrange gathered values like a per-token column: example by example, one for each supervised token.

        A target that several examples of a tree share appears once for each of them.
        """

    def share(self, loss: Tensor) -> Tensor:
        """Turn the micro-batch's summed loss, computed from gathered values, into this rank's share of the step's loss.

        This divides by `Task.denominator`, so the gradient does not depend on the number of ranks or micro-batches.
        """


class Task(ABC):
    """What a run learns. A subclass must define `loss`. The other defaults suit a task that learns answers."""

    title = "a custom task"  # What the model card calls the training.
    record_formats = "answers"  # A key of RECORD_FORMATS in data/formats/registry.py.
    columns: Sequence[Column] = ()
    paired = False  # Each record has a chosen example and rejected ones, and each pair is in one row.
    cuts_documents = False  # Examples are cut into rows of data.seq_len, so that none is too long.
    learns_to_stop = True  # The last token of an answer should end generation.
    head: Literal["lm_head", "score"] = "lm_head"
    adds_eos = True  # A plain text gets EOS at its end. Otherwise it gets only what the tokenizer itself adds.
    unit = "example"  # What the steps and the evaluations count.
    lr_scale = 1.0  # Multiplies the learning rate that train.lr=auto stands for.
    temperature = 1.0  # The head divides the logits by this.
    shares_as_tree = False  # data.share_context=auto stands for tree.
    learns_from_bad_answers = False  # An answer may be empty or labeled as bad, since it is not simply imitated.
    ignored_fields: tuple[str, ...] = ()  # Fields that the task's data may have without a warning that they are unused.
    sampling: RolloutSpec | None = None  # With this, the data holds prompts, and `before_training` sets `run.rollouts`.
    reward_function: str | None = None  # The user's function that rates single answers, for `ulysft generate`.

    cross_entropy_key = "cross_entropy"  # The name of the mean token cross-entropy in the default results.
    # The metrics of `summarize` that are shown beside the loss and that train.keep_best may name. Each says whether its
    # highest ("max") or its lowest ("min") value is the best.
    eval_metrics: ClassVar[Mapping[str, str]] = {"cross_entropy": "min", "token_accuracy": "max", "exact_match": "max"}
    step_metrics: tuple[str, ...] = ()  # The metrics of `summarize` that every training step logs too.
    optional_metrics: tuple[str, ...] = ()  # Those of the step's metrics that some results cannot give.

    settings_section: str | None = None  # The section of the settings that belongs to this task.
    reference_setting: str | None = None  # The setting that names the reference model, if the loss needs one.
    reference_name: str | None = None  # That setting's value. None stands for the model that the run starts from.
    has_teacher = False  # The reference is a teacher: another model, whose hidden states and head the loss needs.
    teacher_rope: dict[str, Any] | None = None  # The teacher's RoPE parameters, in the form of `model.rope`.

    @classmethod
    def from_config(cls, config: Any) -> Self:
        """Create the task for a run's settings."""
        return cls()

    def check_settings(self, config: Any) -> None:
        """Raise `UserError` for settings that this task cannot be trained with."""
        return None

    def settings_for_identity(self, config: Any) -> dict[str, dict[str, Any]]:
        """Return the task's settings by section, as JSON values. A run resumes only while they are unchanged."""
        if self.settings_section is None:
            return {}
        return {self.settings_section: getattr(config, self.settings_section).model_dump(mode="json")}

    def settings_from_model(self, head: ScoreHead | None) -> dict[str, dict[str, Any]]:
        """Return the settings that follow from the score head that the model has already, by section.

        Raise `UserError` if this task cannot use that head.
        """
        if self.has_score_head and head and len(head.labels) > 1 and self.head_config().get("num_labels") == 1:
            problem = f"The model is a classifier with {len(head.labels):,} classes, but the task needs one output."
            raise UserError(problem, "Set task=classify, or set model.name to a different model.")
        return {}

    def settings_from_data(self, corpus: Any) -> dict[str, dict[str, Any]]:
        """Return the settings that follow from the data once it has been read, such as its classes, by section."""
        return {}

    def head_config(self) -> dict[str, Any]:
        """Return the values of the Transformers config that describe the task's score head."""
        return {"num_labels": 1}

    def check_record(self, values: Mapping[str, Any]) -> None:
        """Raise `UserError` if a record's values for the task's columns do not go together."""
        return None

    def compute_advantages(self, columns: Mapping[str, np.ndarray], table: np.ndarray) -> np.ndarray:
        """Fill in, in place, the column values that depend on a record's group. This is for a task with `GROUP`.

        `table` is the token cache's table of examples. Return a mask of the examples that have nothing to teach.
        """
        raise NotImplementedError

    def cache_key_settings(self) -> list[Any]:
        """Return the settings on which `compute_advantages` and `check_record` depend, for the token cache's key."""
        return []

    @abstractmethod
    def loss(self, head: Head, batch: MicroBatch) -> Tensor:
        """Return `head.share(the micro-batch's summed loss)`, or `head.cross_entropy()`, or a sum of such terms.

        `batch` is on the host. Do not read values from the head's tensors, as `.item()` or a boolean index would: the
        memory plan runs this method on the meta device, where tensors have no values.
        """

    def denominator(self, step: StepInfo) -> int:
        """Return the number by which the loss, summed over the whole step, is divided."""
        return step.supervised_tokens

    def before_training(self, run: Any, folder: Path | None, should_stop: Callable[[float], str | None]) -> str | None:
        """Do the work that the loss depends on, such as scoring the data with a reference model.

        Every rank calls this before the model is loaded; call `run.load_model()` if the work needs it. `folder` is
        where to keep results for a resumed run, or None for an evaluation. Long work should call
        `should_stop(seconds until the next call)`, and return the reason if any rank gets one.
        """
        return None

    def config_for_evaluation(self, config: Any, model_path: Path) -> Any:
        """Complete the settings of `ulysft eval` with what this task needs to know of how that model was trained."""
        return config

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        """Yield the evaluation result of each example of a micro-batch. It must have the fields of `ExampleInfo`."""
        losses = sum_by_example(batch, outputs["losses"])
        predictions = tokens_by_example(batch, outputs["predictions"])
        labels = tokens_by_example(batch, outputs["labels"])
        for example, loss, predicted, expected in zip(batch["examples"], losses, predictions, labels, strict=True):
            correct = sum(map(eq, predicted, expected))
            yield example._asdict() | {
                "supervised_tokens": len(expected),
                self.cross_entropy_key: loss / len(expected),
                "token_accuracy": correct / len(expected),
                # If each token is the first choice after those before it, greedy decoding would write them all.
                "exact_match": correct == len(expected),
                "expected": expected,
                "predicted": predicted,
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        """Reduce results to metrics. If they include no `loss`, the evaluation adds the mean of this task's loss."""
        tokens = [result["supervised_tokens"] for result in results]
        metrics = {
            key: fmean([result[key] for result in results], weights=tokens)
            for key in (self.cross_entropy_key, "token_accuracy")
        }
        return metrics | {"exact_match": fmean(result["exact_match"] for result in results)}

    def tabulate(self, results: Sequence[Result]) -> dict[str, Any]:
        """Return what an evaluation reports of these results besides numbers, such as a confusion matrix, as JSON."""
        return {}

    def is_lower_better(self, metric: str) -> bool:
        """`metric` may begin with the name of an evaluation set, as `long_loss` does."""
        directions = {"loss": "min", **self.eval_metrics}
        own_name = max((name for name in directions if f"_{metric}".endswith(f"_{name}")), key=len)
        return directions[own_name] == "min"

    @property
    def has_score_head(self) -> bool:
        """Whether examples have no labels. The one target of each is then its last token, where the score is read."""
        return self.head == "score"

    @property
    def reports_loss_by_position(self) -> bool:
        """Whether an evaluation breaks the tokens' loss down by position. That says nothing of answers that are bad."""
        return not (self.paired or self.learns_from_bad_answers)

    @property
    def has_reference(self) -> bool:
        return self.reference_setting is not None

    @property
    def samples_rollouts(self) -> bool:
        return self.sampling is not None

    @property
    def keeps_records(self) -> bool:
        """Whether the token cache keeps all fields of each record, and not only its annotations."""
        return self.samples_rollouts

    @property
    def batch_columns(self) -> Sequence[Column]:
        """The columns that the loss finds in a micro-batch, including any that `before_training` has added."""
        return self.columns

    def needs_reference_pass(self, incomplete_columns: frozenset[str] | None) -> bool:
        """Whether the reference model scores the data before the first step.

        `incomplete_columns` are the optional columns that some record lacks, or None if that is not known.
        """
        return self.has_reference

    def count(self, examples: int, records: int) -> int:
        """Return how many of the task's units there are for these numbers of examples and records."""
        return examples - records if self.paired else examples

    def describe_data(self, examples: int, records: int) -> tuple[int, str]:
        """Return the size of the data for a summary, as a count and its unit."""
        return self.count(examples, records), self.unit

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        """Return the text that follows an example's source in `ulysft inspect`."""
        question = f", question {part + 1}" if part else ""
        return f"{question}: {tokens:,} tokens, {targets:,} supervised"

    def inspected_values(self, columns: Mapping[str, list[float]]) -> Mapping[str, str | float | list[float]]:
        """Return what `ulysft inspect` shows of one example's values for the task's columns."""
        return {}

    def describe_settings(self) -> list[str]:
        """Return the lines that this task adds to the summary at the start of a run."""
        return []

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        """Build a record for the source `mock:N` from an array of random token ids."""
        labels = ids.copy()
        labels[:-answer_tokens] = IGNORE
        return {"input_ids": ids, "labels": labels}

    def supervised_share(self, marker: str | None) -> float:
        """Estimate the share of a row's tokens that are targets, for a plan that has no data."""
        return 1.0 if marker is None else TYPICAL_ANSWER_SHARE


def hash_as_float(content: bytes) -> float:
    """Return the hash under which a column stores a name, a prompt or a label."""
    return float(xxhash.xxh3_64_intdigest(content) >> 11)  # A float64 holds 53 bits exactly.


def hash_label(name: str) -> float:
    return hash_as_float(name.encode(errors="replace"))


def last_targets(batch: MicroBatch) -> list[int]:
    """Return the index of each example's last target, which under a score head is its only one."""
    targets = [0] * len(batch["examples"])
    for example, _, stop in sorted(batch["example_targets"].tolist()):
        targets[example] = stop - 1
    return targets


def sum_by_example(batch: MicroBatch, values: Sequence[float]) -> list[float]:
    """Sum a value for each target over the targets of each example. This is `Head.sum_by_example` on the host."""
    running_total = [0.0, *accumulate(values)]
    sums = [0.0] * len(batch["examples"])
    for example, start, stop in batch["example_targets"].tolist():
        sums[example] += running_total[stop] - running_total[start]
    return sums


def tokens_by_example(batch: MicroBatch, token_ids: Sequence[float]) -> list[list[int]]:
    """Turn a token id for each target into a list of token ids for each example."""
    tokens: list[list[int]] = [[] for _ in batch["examples"]]
    for example, start, stop in sorted(batch["example_targets"].tolist()):
        tokens[example] += map(int, token_ids[start:stop])
    return tokens


def count_by_example(batch: MicroBatch) -> list[int]:
    """Count the targets of each example."""
    return [round(count) for count in sum_by_example(batch, [1] * len(batch["targets"]))]
