"""Supervised fine-tuning: cross-entropy on the answers' tokens."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from statistics import fmean
from typing import Any

from ulysft.batch import IGNORE, MicroBatch, StepInfo
from ulysft.tasks.base import Head, Loss, Result, Task


class Sft(Task):
    shapes = "answers"
    learns_to_stop = True
    accuracies = ("token_accuracy", "exact_match")

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f"{f', question {part + 1}' if part else ''}: {tokens:,} tokens, {targets:,} supervised"

    def mock_record(self, ids: Any, answer: int) -> dict[str, Any]:
        labels = ids.copy()
        labels[:-answer] = IGNORE
        return {"input_ids": ids, "labels": labels}

    def supervised_share(self, marker: str | None) -> float:
        return 1.0 if marker is None else super().supervised_share(marker)

    def denominator(self, step: StepInfo) -> int:
        return step.supervised_tokens

    def loss(self, head: Head, batch: MicroBatch, weight: float) -> Loss:
        return head.cross_entropy(weight)

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        targets = zip(batch["target_examples"].tolist(), *figures, strict=True)
        for example, own in groupby(targets, lambda target: target[0]):
            _, losses, correct = zip(*own, strict=True)
            yield batch["examples"][example]._asdict() | {
                "supervised_tokens": len(losses),
                "loss": fmean(losses),
                "token_accuracy": fmean(correct),
                # Each token is the first choice after those before it, so greedy decoding would write them all.
                "exact_match": all(correct),
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        tokens = [result["supervised_tokens"] for result in results]
        by_token = {key: fmean([result[key] for result in results], tokens) for key in ("loss", "token_accuracy")}
        return by_token | {"exact_match": fmean(result["exact_match"] for result in results)}
