"""Recognizes a training example that would teach the answers of an evaluation example.

That is so if the two are the same, or if one conversation is the other with more turns.
"""

from collections.abc import Iterable

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.tokenization.labels import Example


class EvaluatedExamples:
    def __init__(self, examples: Iterable[tuple[TokenCache, int]]) -> None:
        self._whole: set[int] = set()
        self._up_to_any_answer: set[int] = set()
        for store, example in examples:
            hashes = _hashes_of_stored(store, example)
            self._whole.add(hashes[-1])
            self._up_to_any_answer.update(hashes)

    def overlaps(self, example: Example) -> bool:
        return self._overlaps(_hashes_up_to_answers(example.ids[: example.stop], example.labels))

    def overlaps_stored(self, store: TokenCache, example: int) -> bool:
        return self._overlaps(_hashes_of_stored(store, example))

    def _overlaps(self, hashes: list[int]) -> bool:
        return hashes[-1] in self._up_to_any_answer or not self._whole.isdisjoint(hashes)


def has_several_answers(table: np.ndarray) -> np.ndarray:
    """Whether each example has tokens that are not learned between its first and its last learned one."""
    return table["targets"] + 1 < table["stop"] - table["first"]


def _hashes_of_stored(store: TokenCache, example: int) -> list[int]:
    row = store.table[example]
    first, stop = int(row["first"]), int(row["stop"])
    labels = store.labels_of(example, first, stop) if has_several_answers(row) else None
    return _hashes_up_to_answers(store.ids(example, 0, stop), labels)


def _hashes_up_to_answers(ids: np.ndarray, labels: np.ndarray | None) -> list[int]:
    """Hash the tokens from the beginning to the end of each answer. `labels` are those of the last of the `ids`."""
    ends = [len(ids)]
    if labels is not None:
        is_learned = labels != IGNORE
        ends[:0] = (np.flatnonzero(is_learned[:-1] & ~is_learned[1:]) + 1 + len(ids) - len(labels)).tolist()
    running, hashes = xxhash.xxh3_64(), []
    for start, end in zip([0, *ends], ends, strict=False):
        running.update(np.ascontiguousarray(ids[start:end], np.int32).data)
        hashes.append(running.intdigest())
    return hashes
