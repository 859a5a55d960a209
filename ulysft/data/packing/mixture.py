"""The rows of an epoch under `data.weights`."""

from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np

from ulysft.data.packing.order import shuffled


class Share(NamedTuple):
    """One entry of `data.train`."""

    rows: range  # its own, among the training rows
    taken: int  # in each epoch


class Mixture(NamedTuple):
    """Each entry is an endless run of passes, and each epoch takes the next rows of it. So every epoch is as long, and
    a weight of 0.25 reaches every row in four.
    """

    shares: list[Share]
    seed: int | None  # None keeps the files' order

    @classmethod
    def of(cls, entries: np.ndarray, weights: list[float], seed: int | None) -> Self:
        """`entries` is each row's, ascending."""
        spans = [range(*ends) for ends in pairwise(entries.searchsorted(np.arange(len(weights) + 1)).tolist())]
        return cls([Share(rows, max(1, round(len(rows) * w))) for rows, w in zip(spans, weights, strict=True)], seed)

    @property
    def size(self) -> int:
        return sum(share.taken for share in self.shares)

    def epoch(self, number: int) -> np.ndarray:
        parts = []
        for entry, (rows, taken) in enumerate(self.shares):
            first, skipped = divmod(number * taken, len(rows))
            passes = range(first, first - (-(skipped + taken) // len(rows)))
            order = np.concatenate([shuffled(len(rows), self.seed, n, entry) for n in passes])
            parts.append(rows.start + order[skipped : skipped + taken])
        return np.concatenate(parts)[shuffled(self.size, self.seed, number)]

    def reached(self, steps: int, rows_per_step: int) -> np.ndarray:
        """The rows that so many steps take, each once."""
        epochs, left = divmod(steps, -(-self.size // rows_per_step))
        enough = max(-(-len(rows) // taken) for rows, taken in self.shares)
        whole = [np.unique(self.epoch(number)) for number in range(min(epochs, enough))]
        return np.unique(np.concatenate([*whole, self.epoch(epochs)[: left * rows_per_step]]))
