"""Finds pairs of records that share a passage, wherever in each record it lies.

Boilerplate that nearly all records have, such as a chat template or a system prompt, is removed first. Each record is
then represented by its anchors: the few n-grams with the lowest hashes, as in MinHash. Records that share an anchor
are compared token by token around it, so a pair is never reported by chance.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np
import xxhash

from ulysft.data.tokenization.labels import count_common_tokens

NGRAM_TOKENS = 8  # No shorter passage is found.
# A passage that is less than half of a record is reported only if it has at least this many tokens.
LONG_PASSAGE_TOKENS = 256
# If a passage is 90% of a record, the chance that none of the record's anchors is in it is 0.1 ** ANCHORS.
ANCHORS = 8
ANCHORS_OF_LONG_RECORDS = 32  # These records have room for several long passages.
# An n-gram is boilerplate if it occurs in this share of a sample of the records.
BOILERPLATE_SHARE = 0.95
BOILERPLATE_SAMPLE_RECORDS = 100
# Records that share an anchor are sorted by this many tokens from it on, which makes those of one document neighbors.
_CONTEXT_TOKENS = 64
# Only this many of the lowest hashes for each anchor are sorted. Sorting all of them would take most of the time.
_CANDIDATES_PER_ANCHOR = 64
# There is an odd multiplier for each token of an n-gram, and one more to mix the sum.
_HASH_MULTIPLIERS = np.random.RandomState(0).randint(2**63, size=NGRAM_TOKENS + 1, dtype=np.uint64) * np.uint64(2) + 1
_ANCHOR = np.dtype([("ngram_hash", "u8"), ("context_hash", "u8"), ("record", "i4"), ("position", "i4")])

TokenReader = Callable[[int], np.ndarray]


class Passage(NamedTuple):
    """Text that two records share. The records are indexes into the examples that were searched."""

    first_record: int
    second_record: int
    length: int
    is_most_of_record: bool  # Whether it is at least half of the shorter record.


def shared_passages(examples: np.ndarray, read_tokens: TokenReader) -> Iterator[Passage]:
    """Yield the passages that are long, or that make up most of a record. `read_tokens` gives an example's tokens.

    Not every such pair of records is yielded, but enough are to connect all that share a passage.
    """
    boilerplate = _find_boilerplate(examples[:BOILERPLATE_SAMPLE_RECORDS].tolist(), read_tokens)

    @lru_cache(maxsize=16)
    def distinctive_tokens(record: int) -> np.ndarray:
        return _remove_ngrams(read_tokens(int(examples[record])), boilerplate)

    anchors_by_record = (_find_anchors(distinctive_tokens(record), record) for record in range(len(examples)))
    anchors = np.fromiter(chain.from_iterable(anchors_by_record), _ANCHOR)
    anchors = anchors[np.lexsort((anchors["context_hash"], anchors["ngram_hash"]))]
    # Each match is an anchor that the next one repeats. Sorting them by their records lets the cache above work.
    matches = np.flatnonzero(anchors["ngram_hash"][:-1] == anchors["ngram_hash"][1:])
    matches = matches[np.lexsort((anchors["record"][matches + 1], anchors["record"][matches]))]

    settled_pair = None
    for match in matches.tolist():
        (_, _, first, first_position), (_, _, second, second_position) = anchors[match : match + 2].tolist()
        if (first, second) == settled_pair:
            continue
        first_tokens = distinctive_tokens(first)
        second_tokens = distinctive_tokens(second)
        common_after = count_common_tokens(first_tokens[first_position:], second_tokens[second_position:])
        common_before = count_common_tokens(first_tokens[:first_position][::-1], second_tokens[:second_position][::-1])
        length = common_before + common_after
        is_most_of_record = 2 * length >= min(len(first_tokens), len(second_tokens))
        if is_most_of_record:
            settled_pair = first, second
        if is_most_of_record or length >= LONG_PASSAGE_TOKENS:
            yield Passage(first, second, length, is_most_of_record)


def _hash_ngrams(tokens: np.ndarray) -> np.ndarray:
    """Return a hash of the n-gram that begins at each position."""
    ngram_count = max(0, len(tokens) - NGRAM_TOKENS + 1)
    nonzero_tokens = tokens.astype(np.uint64) + np.uint64(1)
    hashes = np.zeros(ngram_count, np.uint64)
    for offset in range(NGRAM_TOKENS):
        hashes += nonzero_tokens[offset : offset + ngram_count] * _HASH_MULTIPLIERS[offset]
    return (hashes ^ (hashes >> np.uint64(32))) * _HASH_MULTIPLIERS[NGRAM_TOKENS]


def _find_boilerplate(sample: list[int], read_tokens: TokenReader) -> np.ndarray:
    """Return the sorted hashes of the n-grams that nearly all examples of the sample have."""
    max_misses = int(len(sample) * (1 - BOILERPLATE_SHARE))
    # Such an n-gram must occur in one of the first records, which bounds the memory for documents of any length.
    first_examples = sample[: max_misses + 1]
    candidates = np.unique(np.concatenate([_hash_ngrams(read_tokens(example)) for example in first_examples]))
    misses = np.zeros(len(candidates), np.int64)
    for example in sample:
        misses += ~np.isin(candidates, _hash_ngrams(read_tokens(example)))
        is_still_candidate = misses <= max_misses
        candidates = candidates[is_still_candidate]
        misses = misses[is_still_candidate]
    return candidates


def _remove_ngrams(tokens: np.ndarray, sorted_hashes: np.ndarray) -> np.ndarray:
    """Remove each token that is in an n-gram with one of these hashes."""
    if len(sorted_hashes) == 0 or len(tokens) < NGRAM_TOKENS:
        return tokens
    hashes = _hash_ngrams(tokens)
    begins_ngram = sorted_hashes[np.minimum(sorted_hashes.searchsorted(hashes), len(sorted_hashes) - 1)] == hashes
    lies_in_ngram = np.convolve(begins_ngram, np.ones(NGRAM_TOKENS, bool))
    return tokens[~lies_in_ngram]


def _find_anchors(tokens: np.ndarray, record: int) -> list[tuple[int, int, int, int]]:
    """Return the first occurrence of each of a record's lowest n-gram hashes, as rows of `_ANCHOR`."""
    hashes = _hash_ngrams(tokens)
    anchor_count = ANCHORS_OF_LONG_RECORDS if len(tokens) > 2 * LONG_PASSAGE_TOKENS else ANCHORS
    candidate_count = _CANDIDATES_PER_ANCHOR * anchor_count
    if len(hashes) > candidate_count:
        threshold = np.partition(hashes, candidate_count)[candidate_count]
        candidate_positions = np.flatnonzero(hashes <= threshold)
    else:
        candidate_positions = np.arange(len(hashes))
    lowest_hashes, first_occurrences = np.unique(hashes[candidate_positions], return_index=True)
    positions = candidate_positions[first_occurrences[:anchor_count]]

    anchors = []
    for ngram_hash, position in zip(lowest_hashes[:anchor_count].tolist(), positions.tolist(), strict=True):
        context = tokens[position : position + _CONTEXT_TOKENS].astype("<i4")
        anchors.append((ngram_hash, xxhash.xxh3_64_intdigest(context.tobytes()), record, position))
    return anchors
