"""Supervised fine-tuning: cross-entropy on the answers' tokens."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ulysft.batch import IGNORE, MicroBatch, StepInfo
from ulysft.tasks.base import Head, Loss, Result, Task, count_by_example, sums_by_example


class Sft(Task):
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
        return head.cross_entropy(weight)

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        losses, hits = (sums_by_example(batch, values) for values in figures)
        for example, count, loss, correct in zip(batch["examples"], count_by_example(batch), losses, hits, strict=True):
            yield example._asdict() | {
                "supervised_tokens": count,
                "loss": loss / count,
                "token_accuracy": correct / count,
                # Each token is the first choice after those before it, so greedy decoding would write them all.
                "exact_match": correct == count,
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        tokens = [result["supervised_tokens"] for result in results]
        by_token = {key: fmean([result[key] for result in results], tokens) for key in ("loss", "token_accuracy")}
        return by_token | {"exact_match": fmean(result["exact_match"] for result in results)}
