"""Supervised fine-tuning: cross-entropy on the answers' tokens."""

from collections.abc import Iterator, Sequence
from operator import eq
from statistics import fmean
from typing import Any

from ulysft.batch import IGNORE, MicroBatch, StepInfo
from ulysft.tasks.base import Head, Loss, Result, Task, sums_by_example, tokens_by_example


class Sft(Task):
    title = "supervised fine-tuning"
    shapes = "answers"
    learns_to_stop = True
    shown = ("token_accuracy", "exact_match")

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
        return *head.cross_entropy(weight), head.labels

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        losses, texts = sums_by_example(batch, figures[0]), (tokens_by_example(batch, ids) for ids in figures[1:])
        for example, loss, predicted, expected in zip(batch["examples"], losses, *texts, strict=True):
            count, correct = len(expected), sum(map(eq, predicted, expected))
            yield example._asdict() | {
                "supervised_tokens": count,
                "loss": loss / count,
                "token_accuracy": correct / count,
                # Each token is the first choice after those before it, so greedy decoding would write them all.
                "exact_match": correct == count,
                "expected": expected,
                "predicted": predicted,
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        tokens = [result["supervised_tokens"] for result in results]
        by_token = {key: fmean([result[key] for result in results], tokens) for key in ("loss", "token_accuracy")}
        return by_token | {"exact_match": fmean(result["exact_match"] for result in results)}
