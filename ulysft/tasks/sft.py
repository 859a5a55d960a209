"""Supervised fine-tuning: cross-entropy on the tokens of the answers."""

from typing import Any, ClassVar

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Task


class Sft(Task):
    title = "supervised fine-tuning"
    cross_entropy_key = "loss"
    eval_metrics: ClassVar = {"token_accuracy": "max", "exact_match": "max"}

    def loss(self, head: Head, batch: MicroBatch) -> Any:
        return head.cross_entropy()
