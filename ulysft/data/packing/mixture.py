"""Chooses the rows of each epoch when the training sources have weights."""

import math
from typing import NamedTuple, Self

import numpy as np

from ulysft.data.packing.order import shuffled
from ulysft.errors import UserError
from ulysft.redaction import public_url


def weighted_row_count(rows: int, weight: float) -> int:
    """Return how many rows a source of this size and weight adds to an epoch."""
    return max(1, round(rows * weight))


def empty_source_error(path: str) -> UserError:
    """Return the error for a weighted source that has no row."""
    problem = f"The sources of data.train have weights, but {public_url(path)} has no example to train on."
    return UserError(problem, "Remove that source from data.train, along with its weight.")


class Share(NamedTuple):
    """The part that one source of `data.train` has in the mixture."""

    rows: range  # The source's rows, among all training rows.
    rows_per_epoch: int


class Mixture(NamedTuple):
    """Weighted sources. Each is an endless sequence of shuffled passes, from which every epoch takes the next rows.

    So all epochs are equally long, and a source with a weight of 0.25 has all its rows used in four of them.
    """

    shares: list[Share]
    seed: int | None  # None keeps the order of the files.

    @classmethod
    def from_weights(cls, source_of_row: np.ndarray, weights: list[float], seed: int | None) -> Self:
        """Make the mixture of training rows that are sorted by their source."""
        shares = []
        for source, weight in enumerate(weights):
            start, stop = source_of_row.searchsorted([source, source + 1]).tolist()
            shares.append(Share(range(start, stop), weighted_row_count(stop - start, weight)))
        return cls(shares, seed)

    @property
    def size(self) -> int:
        """The number of rows in an epoch."""
        return sum(share.rows_per_epoch for share in self.shares)

    def epoch(self, epoch: int) -> np.ndarray:
        """Return the rows of an epoch, in their order."""
        rows_by_source = []
        for source, (rows, rows_per_epoch) in enumerate(self.shares):
            first_pass, start = divmod(epoch * rows_per_epoch, len(rows))
            stop = start + rows_per_epoch
            passes = range(first_pass, first_pass + math.ceil(stop / len(rows)))
            order = np.concatenate([shuffled(len(rows), self.seed, index, source) for index in passes])
            rows_by_source.append(rows.start + order[start:stop])
        return np.concatenate(rows_by_source)[shuffled(self.size, self.seed, epoch)]

    def distinct_rows(self, steps: int, rows_per_step: int) -> np.ndarray:
        """Return the rows that a run of `steps` steps takes, ascending and each once."""
        steps_per_epoch = math.ceil(self.size / rows_per_step)
        full_epochs, steps_left = divmod(steps, steps_per_epoch)
        epochs_to_reach_all = max(math.ceil(len(share.rows) / share.rows_per_epoch) for share in self.shares)
        rows = [np.unique(self.epoch(epoch)) for epoch in range(min(full_epochs, epochs_to_reach_all))]
        rows.append(self.epoch(full_epochs)[: steps_left * rows_per_step])
        return np.unique(np.concatenate(rows))
