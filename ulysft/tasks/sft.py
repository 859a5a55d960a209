"""Supervised fine-tuning: cross-entropy on the tokens of the answers."""

from typing import Any

from ulysft.batch import MicroBatch
from ulysft.tasks.base import Head, Task


class Sft(Task):
    title = "supervised fine-tuning"
    cross_entropy_key = "loss"

    def loss(self, head: Head, batch: MicroBatch, scale: float) -> Any:
        return head.cross_entropy(scale)
