"""Reward models: the Bradley-Terry loss on the scores of a chosen and a rejected answer."""

from collections.abc import Iterator
from typing import Any, ClassVar

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Result, TargetOutputs, sum_by_example
from ulysft.tasks.preference import Preference, negative_log_sigmoid


class Reward(Preference):
    title = "reward modeling"
    record_formats = "pairs"
    head = "score"
    learns_to_stop = False
    eval_metrics: ClassVar = {"pair_accuracy": "max"}

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        # The two scores of a pair may be on different ranks.
        scores = head.sum_by_example(head.gather(head.scores()))
        chosen, rejected = scores[head.pairs.T]
        return head.share(negative_log_sigmoid(chosen - rejected).sum())

    def results(self, batch: MicroBatch, outputs: TargetOutputs) -> Iterator[Result]:
        scores = batch["targets"].double().new_tensor(sum_by_example(batch, outputs["scores"]))
        chosen, rejected = scores[batch["pairs"].T]
        return self.pair_results(
            batch,
            loss=negative_log_sigmoid(chosen - rejected),
            chosen_score=chosen,
            rejected_score=rejected,
            correct=chosen > rejected,
        )
