"""What the tasks on a chosen and a rejected answer have in common."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ulysft.batch import MicroBatch, StepInfo
from ulysft.tasks.base import Result, Task


class Preference(Task):
    shapes = "pairs"
    paired = True
    unit = "pair"

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f", {'rejected' if part else 'chosen'}: {tokens:,} tokens"

    def mock_record(self, ids: Any, answer: int) -> dict[str, Any]:
        return {"prompt": ids[: -2 * answer], "chosen": ids[-2 * answer : -answer], "rejected": ids[-answer:]}

    def denominator(self, step: StepInfo) -> int:
        return step.examples

    def by_pair(self, batch: MicroBatch, **figures: Any) -> Iterator[Result]:
        """Each of `figures` is a tensor with a value for each pair."""
        examples, columns = batch["examples"], (values.tolist() for values in figures.values())
        for (chosen, rejected), *values in zip(batch["pairs"].tolist(), *columns, strict=True):
            tokens = max(examples[chosen].tokens, examples[rejected].tokens)
            yield examples[rejected]._asdict() | {"tokens": tokens} | dict(zip(figures, values, strict=True))

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return {
            "loss": fmean(result["loss"] for result in results),
            "pair_accuracy": fmean(result["correct"] for result in results),
        }


def sigmoid_loss(margins: Any) -> Any:
    """-log sigmoid, of a tensor."""
    return (-margins).logaddexp(margins.new_zeros(()))
