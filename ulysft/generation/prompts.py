"""The prompts of the evaluation data: the stored tokens before each answer, and so exactly those of training."""

from collections.abc import Iterator
from functools import cmp_to_key
from typing import NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.prepared import Prepared
from ulysft.data.sources.records import EVAL
from ulysft.data.tokenization.labels import common_prefix


class Prompt(NamedTuple):
    store: TokenCache
    example: int
    turn: int  # which of the example's answers follows it
    length: int
    answer: np.ndarray

    @property
    def ids(self) -> np.ndarray:
        """Read each time: the questions of a document would each hold a copy of it."""
        return self.store.ids(self.example, 0, self.length)


def prompts_of(prepared: Prepared, *, paired: bool) -> Iterator[Prompt]:
    """In file order. A later turn follows the data's own earlier ones, and of a pair the chosen answer is expected."""
    store, used = prepared.store, prepared.layout.sides == EVAL
    for example in np.flatnonzero(used & (store.table["part"] == 0) if paired else used).tolist():
        first = max(1, int(store.table["first"][example]))  # nothing predicts the first token
        labels = store.labels_of(example, first)
        edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
        for turn, (start, stop) in enumerate(edges.reshape(-1, 2).tolist()):
            yield Prompt(store, example, turn, first + start, labels[start:stop].copy())


def by_tokens(prompts: list[Prompt]) -> list[int]:
    """An order in which those that begin alike are neighbours."""

    def compare(one: int, other: int) -> int:
        a, b = prompts[one].ids, prompts[other].ids
        same = common_prefix(a, b)
        return len(a) - len(b) if same == min(len(a), len(b)) else int(a[same]) - int(b[same])

    return sorted(range(len(prompts)), key=cmp_to_key(compare))
