"""The base class of the tasks that compare a chosen answer with a rejected one."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ulysft.batch import MicroBatch, StepInfo
from ulysft.tasks.base import TYPICAL_ANSWER_SHARE, Result, Task


class Preference(Task):
    paired = True
    unit = "pair"

    def denominator(self, step: StepInfo) -> int:
        return step.examples

    def pair_results(self, batch: MicroBatch, **metrics: Any) -> Iterator[Result]:
        """Yield a result for each pair. Each of `metrics` is a tensor with one value for each pair."""
        examples = batch["examples"]
        values = {name: tensor.tolist() for name, tensor in metrics.items()}
        for pair, (chosen, rejected) in enumerate(batch["pairs"].tolist()):
            tokens = max(examples[chosen].tokens, examples[rejected].tokens)
            yield examples[rejected]._asdict() | {"tokens": tokens} | {name: values[name][pair] for name in values}

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return {
            "loss": fmean(result["loss"] for result in results),
            "pair_accuracy": fmean(result["correct"] for result in results),
        }

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f", {'rejected' if part else 'chosen'}: {tokens:,} tokens"

    def mock_record(self, ids: Any, answer_tokens: int) -> dict[str, Any]:
        prompt, answers = ids[: -2 * answer_tokens], ids[-2 * answer_tokens :]
        return {"prompt": prompt, "chosen": answers[:answer_tokens], "rejected": answers[answer_tokens:]}

    def supervised_share(self, marker: str | None) -> float:
        return TYPICAL_ANSWER_SHARE


def negative_log_sigmoid(margins: Any) -> Any:
    return (-margins).logaddexp(margins.new_zeros(()))
