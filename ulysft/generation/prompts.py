"""The prompts of the evaluation data. They are the cached tokens before each answer, exactly as in training."""

from collections.abc import Iterator
from functools import cmp_to_key
from typing import NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.prepared import PreparedSource
from ulysft.data.sources.records import EVAL
from ulysft.data.tokenization.labels import count_common_tokens


class Prompt(NamedTuple):
    """The first `length` tokens of an example, and the answer that is expected after them."""

    cache: TokenCache
    example: int
    turn: int  # Which of the example's answers this is.
    length: int
    answer: np.ndarray

    @property
    def ids(self) -> np.ndarray:
        """The tokens are read on every use, since the questions about a document would each hold a copy of it."""
        return self.cache.ids(self.example, 0, self.length)


def evaluation_prompts(prepared: PreparedSource, *, paired: bool) -> Iterator[Prompt]:
    """Yield a prompt for each answer, in the order of the files.

    A later turn of a conversation follows the data's own earlier turns. Of a pair, the chosen answer is expected.
    """
    cache = prepared.cache
    is_used = prepared.row_plan.splits == EVAL
    if paired:
        is_used &= cache.table["part"] == 0
    for example in np.flatnonzero(is_used).tolist():
        first_label = max(1, int(cache.table["first"][example]))  # Nothing predicts an example's first token.
        labels = cache.labels_of(example, first_label)
        answer_edges = np.flatnonzero(np.diff(labels != IGNORE, prepend=False, append=False))
        for turn, (start, stop) in enumerate(answer_edges.reshape(-1, 2).tolist()):
            yield Prompt(cache, example, turn, first_label + start, labels[start:stop].copy())


def order_by_tokens(prompts: list[Prompt]) -> list[int]:
    """Return the indexes of the prompts sorted by their tokens, so that those with a shared prefix are adjacent."""

    def compare(left: int, right: int) -> int:
        left_ids, right_ids = prompts[left].ids, prompts[right].ids
        shared = count_common_tokens(left_ids, right_ids)
        if shared == min(len(left_ids), len(right_ids)):
            return len(left_ids) - len(right_ids)
        return int(left_ids[shared]) - int(right_ids[shared])

    return sorted(range(len(prompts)), key=cmp_to_key(compare))
