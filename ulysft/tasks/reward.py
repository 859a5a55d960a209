"""Reward models: the Bradley-Terry loss on the scores of a chosen and a rejected answer."""

from collections.abc import Iterator

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Loss, Result, sums_by_example
from ulysft.tasks.preference import Preference, sigmoid_loss


class Reward(Preference):
    title = "reward modelling"
    head = "score"
    shown = ("pair_accuracy",)

    def loss(self, head: Head, batch: MicroBatch, weight: float) -> Loss:
        own = head.scores()
        # A pair's scores may lie on different ranks.
        chosen, rejected = head.by_example(head.gather(own), len(batch["examples"]))[head.pairs.T]
        return head.share(sigmoid_loss(chosen - rejected).sum() * weight), own

    def results(self, batch: MicroBatch, figures: list[list[float]]) -> Iterator[Result]:
        scores = batch["targets"].double().new_tensor(sums_by_example(batch, figures[0]))
        chosen, rejected = scores[batch["pairs"].T]
        losses = sigmoid_loss(chosen - rejected)
        return self.by_pair(batch, loss=losses, chosen_score=chosen, rejected_score=rejected, correct=chosen > rejected)
