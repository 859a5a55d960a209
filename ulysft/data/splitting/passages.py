"""Finds pairs of records that share a passage, wherever in each record it lies.

Text that nearly all records have, such as a chat template or a system prompt, is removed first. Each record is then
represented by the few n-grams with the lowest hashes, as in MinHash. Records that share one are compared token by
token around it, so a pair is never reported by chance.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import xxhash

from ulysft.data.tokenization.labels import common_prefix

NGRAM = 8  # tokens; no shorter passage is found
# A passage that is less than half of a record is reported only from this many tokens up.
LONG_PASSAGE = 256
# If a passage is 90% of a record, the chance that none of the record's anchors lies in it is 0.1 ** ANCHORS.
# A record that has room for several long passages gets more anchors.
ANCHORS, ANCHORS_OF_LONG_RECORDS = 8, 32
# An n-gram is boilerplate if it occurs in this share of a sample of the records.
SAMPLE, BOILERPLATE_SHARE = 100, 0.95
# Records that share an anchor are sorted by this many tokens after it, which makes those of one document neighbours.
_SORTED_TOKENS = 64
_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=NGRAM + 1, dtype=np.uint64) * np.uint64(2) + 1
_ANCHOR = np.dtype([("ngram", "u8"), ("following", "u8"), ("record", "i4"), ("position", "i4")])

Reader = Callable[[int], np.ndarray]


class Passage(NamedTuple):
    first: int  # The two records, as indexes into the examples that were searched.
    second: int
    length: int
    is_most: bool  # Whether it is at least half of the shorter record.


def shared_passages(examples: np.ndarray, read: Reader) -> Iterator[Passage]:
    """Yield the passages that are long, or that make up most of a record.

    `read` gives an example's tokens. Not every such pair is yielded, but enough to connect all that share a passage.
    """
    boilerplate = _boilerplate([int(example) for example in examples[:SAMPLE]], read)

    @lru_cache(maxsize=16)
    def own_tokens(record: int) -> np.ndarray:
        return _without(read(int(examples[record])), boilerplate)

    anchors = np.fromiter(
        (anchor for record in range(len(examples)) for anchor in _anchors(own_tokens(record), record)), _ANCHOR
    )
    anchors = anchors[np.lexsort((anchors["following"], anchors["ngram"]))]
    neighbours = np.flatnonzero(anchors["ngram"][:-1] == anchors["ngram"][1:])
    neighbours = neighbours[np.lexsort((anchors["record"][neighbours + 1], anchors["record"][neighbours]))]

    reported = None
    for index in neighbours.tolist():
        (_, _, first, first_at), (_, _, second, second_at) = anchors[index : index + 2].tolist()
        if (first, second) == reported:
            continue
        a, b = own_tokens(first), own_tokens(second)
        length = common_prefix(a[first_at:], b[second_at:]) + common_prefix(a[:first_at][::-1], b[:second_at][::-1])
        is_most = 2 * length >= min(len(a), len(b))
        if is_most:
            reported = first, second
        if is_most or length >= LONG_PASSAGE:
            yield Passage(first, second, length, is_most)


class DisjointSets:
    def __init__(self, count: int) -> None:
        self._parents = list(range(count))

    def join(self, first: int, second: int) -> None:
        low, high = sorted((self._root(first), self._root(second)))
        self._parents[high] = low

    def roots(self) -> np.ndarray:
        """Return the lowest member of each member's set."""
        return np.array([self._root(member) for member in range(len(self._parents))])

    def _root(self, member: int) -> int:
        parents = self._parents
        while parents[member] != member:
            parents[member] = parents[parents[member]]
            member = parents[member]
        return member


def _ngram_hashes(tokens: np.ndarray) -> np.ndarray:
    count = max(0, len(tokens) - NGRAM + 1)
    hashes, wide = np.zeros(count, np.uint64), tokens.astype(np.uint64) + np.uint64(1)
    for offset in range(NGRAM):
        hashes += wide[offset : offset + count] * _MULTIPLIERS[offset]
    return (hashes ^ (hashes >> np.uint64(32))) * _MULTIPLIERS[NGRAM]


def _boilerplate(sample: list[int], read: Reader) -> np.ndarray:
    """Return the sorted hashes of the n-grams that nearly all of the sample has."""
    may_lack = int(len(sample) * (1 - BOILERPLATE_SHARE))
    # Such an n-gram must occur in one of the first records, which bounds the memory for documents of any length.
    candidates = np.unique(np.concatenate([_ngram_hashes(read(example)) for example in sample[: may_lack + 1]]))
    lacking = np.zeros(len(candidates), np.int64)
    for example in sample:
        lacking += ~np.isin(candidates, _ngram_hashes(read(example)))
        candidates, lacking = candidates[lacking <= may_lack], lacking[lacking <= may_lack]
    return candidates


def _without(tokens: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
    """Remove each token that lies in one of the sorted `ngrams`."""
    if not len(ngrams) or len(tokens) < NGRAM:
        return tokens
    hashes = _ngram_hashes(tokens)
    begins_one = ngrams[np.minimum(ngrams.searchsorted(hashes), len(ngrams) - 1)] == hashes
    return tokens[~np.convolve(begins_one, np.ones(NGRAM, bool))]


def _anchors(tokens: np.ndarray, record: int) -> list[tuple[int, int, int, int]]:
    hashes = _ngram_hashes(tokens)
    count = ANCHORS_OF_LONG_RECORDS if len(tokens) > 2 * LONG_PASSAGE else ANCHORS
    positions = np.arange(len(hashes))
    if len(hashes) > 64 * count:  # Sorting all of them would take most of the time.
        positions = np.flatnonzero(hashes <= np.partition(hashes, 64 * count)[64 * count])
    lowest, firsts = np.unique(hashes[positions], return_index=True)
    return [
        (ngram, xxhash.xxh3_64_intdigest(tokens[at : at + _SORTED_TOKENS].astype("<i4").tobytes()), record, at)
        for ngram, at in zip(lowest[:count].tolist(), positions[firsts[:count]].tolist(), strict=True)
    ]
