"""All that differs between tasks. Settings, data and model ask a task, and never which one it is.

They all import it, so it imports none of them, and not torch either: a loss is written with a tensor's own methods.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

from ulysft.batch import MicroBatch, StepInfo

if TYPE_CHECKING:
    from torch import Tensor

Loss = tuple["Tensor", ...]
Result = dict[str, Any]  # of one example or pair: a line of an evaluation file
TEXTS = ("expected", "predicted")  # in a result these are token ids, and in the file text


class Head(Protocol):
    """The model's head, at this rank's targets of a micro-batch. All ranks must make the same calls."""

    pairs: Tensor  # these two are the batch's, on the device
    reference: Tensor
    labels: Tensor

    def cross_entropy(self, weight: float) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sum of the losses, times `weight`; each target's loss; the model's first choice there."""

    def token_losses(self) -> tuple[Tensor, Tensor]:
        """The last two, with losses that a loss may be any function of. The backward pass makes the logits again."""

    def scores(self) -> Tensor: ...

    def gather(self, own: Tensor) -> Tensor:
        """The values of the targets of all ranks that share the micro-batch. Gradients reach this rank's own."""

    def by_example(self, gathered: Tensor, examples: int) -> Tensor:
        """The sum over each example's targets, in float64."""

    def share(self, loss: Tensor) -> Tensor:
        """This rank's share of a loss that each has computed whole, from gathered values."""


class Task(ABC):
    title: str  # what a model card calls it
    shapes: str  # the records that it takes: a key of SHAPES in data/examples/shapes.py
    paired = False  # a record is a chosen example and rejected ones, and each pair lies in one row
    cuts_documents = False  # examples are cut into rows of data.seq_len, and none is too long
    learns_to_stop = False  # an answer's last token is to end generation
    head: Literal["lm_head", "score"] = "lm_head"
    unit = "example"  # what steps and evaluations count
    shown: tuple[str, ...] = ()  # the evaluation figures that are shown beside the loss
    logged: tuple[str, ...] = ()  # those that each training step logs too
    has_reference = False  # the loss compares with a reference model's log-probabilities
    lr_scale = 1.0  # on the rate that train.lr=auto stands for

    def configured(self, config: Any) -> Self:
        """With its own section of the settings, which only the loss and its figures need."""
        return self

    @property
    def scored(self) -> bool:
        """An example has no labels: its one target is its last token, where the score is read."""
        return self.head == "score"

    def count(self, examples: int, records: int) -> int:
        """The units in so many examples of so many records."""
        return examples - records if self.paired else examples

    def describe_data(self, examples: int, records: int) -> tuple[int, str]:
        return self.count(examples, records), self.unit

    @abstractmethod
    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        """What follows an example's source in `ulysft inspect`."""

    @abstractmethod
    def mock_record(self, ids: Any, answer: int) -> dict[str, Any]:
        """A record for `mock:N`, from an array of random ids, with answers of `answer` tokens."""

    def supervised_share(self, marker: str | None) -> float:
        """The share of a row's tokens that are targets, for a plan that has no data."""
        return 1 / 256

    @abstractmethod
    def denominator(self, step: StepInfo) -> int:
        """What the loss, summed over the whole step, is divided by."""

    @abstractmethod
    def loss(self, head: Head, batch: MicroBatch, weight: float) -> Loss:
        """This rank's share of the summed loss, times `weight`; then figures of each of its targets, for `results`.

        `batch` is on the host. Read no value from `head`'s tensors: the memory plan runs this on the meta device.
        """

    @abstractmethod
    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        """From the figures that `loss` gave, now for all the micro-batch's targets."""

    def log_probs(self, batch: MicroBatch, figures: list[list[float]]) -> list[float]:
        """Of each example, from the same figures. Only a task that `has_reference` is asked."""
        raise NotImplementedError

    @abstractmethod
    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        """The evaluation figures: `loss` and those that are `shown`."""


def sums_by_example(batch: MicroBatch, values: Sequence[float]) -> list[float]:
    """As `Head.by_example`, on the host."""
    before, sums = [0.0, *accumulate(values)], [0.0] * len(batch["examples"])
    for example, start, stop in batch["example_targets"].tolist():
        sums[example] += before[stop] - before[start]
    return sums


def tokens_by_example(batch: MicroBatch, ids: Sequence[float]) -> list[list[int]]:
    """From a token for each target."""
    found: list[list[int]] = [[] for _ in batch["examples"]]
    for example, start, stop in sorted(batch["example_targets"].tolist()):
        found[example] += map(int, ids[start:stop])
    return found


def count_by_example(batch: MicroBatch) -> list[int]:
    """How many targets each example has."""
    return [round(count) for count in sums_by_example(batch, [1] * len(batch["targets"]))]
