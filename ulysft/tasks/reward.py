"""Reward models: the Bradley-Terry loss on the scores of a chosen and a rejected answer."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from ulysft.batch import MicroBatch, StepInfo
from ulysft.tasks.base import Head, Loss, Result, Task


class Reward(Task):
    shapes = "pairs"
    paired = True
    head = "score"
    unit = "pair"
    accuracies = ("pair_accuracy",)

    def describe_example(self, part: int, tokens: int, targets: int) -> str:
        return f", {'rejected' if part else 'chosen'}: {tokens:,} tokens"

    def mock_record(self, ids: Any, answer: int) -> dict[str, Any]:
        return {"prompt": ids[: -2 * answer], "chosen": ids[-2 * answer : -answer], "rejected": ids[-answer:]}

    def denominator(self, step: StepInfo) -> int:
        return step.examples

    def loss(self, head: Head, batch: MicroBatch, weight: float) -> Loss:
        own = head.scores()
        chosen, rejected = head.gather(own)[head.pairs.T]  # a pair's scores may lie on different ranks
        losses = (rejected - chosen).logaddexp(chosen.new_zeros(()))  # -log sigmoid(chosen - rejected)
        return head.share(losses.sum() * weight), own

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        (scores,), examples = figures, [batch["examples"][owner] for owner in batch["target_examples"].tolist()]
        for chosen, rejected in batch["pairs"].tolist():
            margin = scores[chosen] - scores[rejected]
            yield examples[rejected]._asdict() | {
                "tokens": max(examples[chosen].tokens, examples[rejected].tokens),
                "loss": max(-margin, 0) + math.log1p(math.exp(-abs(margin))),
                "chosen_score": scores[chosen],
                "rejected_score": scores[rejected],
                "correct": margin > 0,
            }

    def summarize(self, results: Sequence[Result]) -> dict[str, float]:
        return {
            "loss": fmean(result["loss"] for result in results),
            "pair_accuracy": fmean(result["correct"] for result in results),
        }
