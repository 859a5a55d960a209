"""Recognizes a training example that would teach the answers of an evaluation example.

That is so if the two are the same, or if one conversation is the other with more turns. It is also so for a
generated answer to an evaluated prompt, since `ulysft generate` answers the evaluation data by default.
"""

from collections.abc import Iterable

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.tokenization.labels import Example


class EvaluatedPrompts:
    """The hashes of the tokens before each answer of some evaluation examples."""

    def __init__(self, examples: Iterable[tuple[TokenCache, int]]) -> None:
        self._hashes: set[int] = set()
        for cache, example in examples:
            first, stop = cache.table[["first", "stop"]][example].item()
            is_supervised = cache.labels_of(example, first, stop) != IGNORE
            later_starts = first + 1 + np.flatnonzero(~is_supervised[:-1] & is_supervised[1:])
            ids = cache.ids(example, 0, stop)
            self._hashes.update(_hash_ids(ids[:start]) for start in [first, *later_starts.tolist()])

    def __contains__(self, prompt_ids: np.ndarray) -> bool:
        return _hash_ids(prompt_ids) in self._hashes


def _hash_ids(ids: np.ndarray) -> int:
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(ids, np.int32).data)


class EvaluatedExamples:
    """The hashes of some evaluation examples, each of which is given by its token cache and its index there."""

    def __init__(self, examples: Iterable[tuple[TokenCache, int]]) -> None:
        self._up_to_last_answer: set[int] = set()
        self._up_to_any_answer: set[int] = set()
        for cache, example in examples:
            hashes = _hashes_of_cached(cache, example)
            self._up_to_last_answer.add(hashes[-1])
            self._up_to_any_answer.update(hashes)

    def overlaps(self, example: Example) -> bool:
        """Whether a newly tokenized example overlaps any of the evaluation examples."""
        return self._overlaps(_hashes_up_to_answers(example.ids[: example.stop], example.labels))

    def overlaps_cached(self, cache: TokenCache, example: int) -> bool:
        """Whether an example of a token cache overlaps any of the evaluation examples."""
        return self._overlaps(_hashes_of_cached(cache, example))

    def _overlaps(self, hashes: list[int]) -> bool:
        begins_an_evaluated_example = hashes[-1] in self._up_to_any_answer
        return begins_an_evaluated_example or not self._up_to_last_answer.isdisjoint(hashes)


def has_several_answers(table: np.ndarray) -> np.ndarray:
    """Whether each example has unsupervised tokens between its first and its last supervised one."""
    return table["targets"] + 1 < table["stop"] - table["first"]


def _hashes_of_cached(cache: TokenCache, example: int) -> list[int]:
    entry = cache.table[example]
    first, stop = int(entry["first"]), int(entry["stop"])
    labels = cache.labels_of(example, first, stop) if has_several_answers(entry) else None
    return _hashes_up_to_answers(cache.ids(example, 0, stop), labels)


def _hashes_up_to_answers(ids: np.ndarray, labels: np.ndarray | None) -> list[int]:
    """Hash the tokens from the beginning to the end of each answer. The last answer ends with the `ids`.

    `labels` are those of the last `len(labels)` tokens, or None if there is only one answer.
    """
    earlier_answer_stops = []
    if labels is not None:
        is_supervised = labels != IGNORE
        last_tokens = np.flatnonzero(is_supervised[:-1] & ~is_supervised[1:])
        earlier_answer_stops = (len(ids) - len(labels) + last_tokens + 1).tolist()
    running_hash = xxhash.xxh3_64()
    hashes = []
    start = 0
    for stop in [*earlier_answer_stops, len(ids)]:
        running_hash.update(np.ascontiguousarray(ids[start:stop], np.int32).data)
        hashes.append(running_hash.intdigest())
        start = stop
    return hashes
