"""Breaks an evaluation's metrics down by length, by position, and by fields of the records."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ulysft.batch import MicroBatch, position_offsets
from ulysft.tasks.base import Result

Summarize = Callable[[Sequence[Result]], dict[str, float]]

_POSITION_BUCKETS = 32  # Bucket n holds the positions up to 2**n.


def summarize_by_length(summarize: Summarize, results: Sequence[Result]) -> dict[str, Any]:
    """Return the metrics of all results, and under `by_length` those of the examples up to each power of two."""
    buckets: dict[int, list[Result]] = defaultdict(list)
    for result in results:
        next_power_of_two = 2 ** (result["tokens"] - 1).bit_length()
        buckets[next_power_of_two].append(result)
    by_length = [
        {"up_to": length, "examples": len(bucket), **summarize(bucket)} for length, bucket in sorted(buckets.items())
    ]
    return {"examples": len(results), **summarize(results), "by_length": by_length}


def summarize_by_group(summarize: Summarize, results: Sequence[Result], field: str) -> list[dict[str, Any]]:
    """Return the metrics for each value of a field. The results whose record lacks the field come last."""
    groups: dict[str | None, list[Result]] = defaultdict(list)
    for result in results:
        groups[result["groups"][field]].append(result)
    return [
        {"value": value, "examples": len(groups[value]), **summarize(groups[value])}
        for value in sorted(groups, key=_group_order)
    ]


def _group_order(value: str | None) -> tuple[int, float, str]:
    """Sort numbers by their size, and before any other text."""
    if value is None:
        return 2, 0, ""
    if value.removeprefix("-").replace(".", "", 1).isdecimal():
        return 0, float(value), value
    return 1, 0, value


class LossByPosition:
    """Sums the loss of the supervised tokens by their position, which is the number of tokens before each."""

    def __init__(self) -> None:
        self._sums = np.zeros((3, _POSITION_BUCKETS))  # The rows count the tokens, their loss, and the correct ones.

    def add(self, batch: MicroBatch, outputs: Mapping[str, Tensor]) -> None:
        """Count a micro-batch, given the language-model head's outputs at all of its targets."""
        buckets = np.searchsorted(2 ** np.arange(_POSITION_BUCKETS), _context_lengths(batch))
        weights = batch["target_weights"].numpy()  # In a tree, a target counts for each example that has it.
        losses = outputs["losses"].cpu().double().numpy()
        is_correct = (outputs["predictions"] == outputs["labels"]).cpu().numpy()
        for sums, values in zip(self._sums, (weights, weights * losses, weights * is_correct), strict=True):
            sums += np.bincount(buckets, values, minlength=_POSITION_BUCKETS)

    @classmethod
    def combine(cls, parts: Iterable["LossByPosition"]) -> "LossByPosition":
        total = cls()
        for part in parts:
            total._sums += part._sums
        return total

    def summarize(self, loss_name: str) -> list[dict[str, Any]]:
        return [
            {"up_to": 2**bucket, "tokens": round(tokens), loss_name: loss / tokens, "token_accuracy": correct / tokens}
            for bucket, (tokens, loss, correct) in enumerate(self._sums.T.tolist())
            if tokens
        ]


def _context_lengths(batch: MicroBatch) -> np.ndarray:
    """Return the number of tokens that each target sees: itself, and all before it in its example."""
    segments, targets = batch["segments"], batch["targets"].numpy()
    starts = np.array([segment.start for segment in segments], np.int64)
    segment_of_target = np.searchsorted(starts, targets, side="right") - 1
    return targets + 1 + np.array(position_offsets(segments), np.int64)[segment_of_target]
