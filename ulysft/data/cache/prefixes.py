"""Sorts examples by their tokens. With what each has in common with the one before it, that gives their prefix tree."""

from itertools import groupby
from typing import NamedTuple

import numpy as np

from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.tokenization.labels import count_common_tokens

# Tokens are read a block at a time, and only for as long as examples agree. The blocks grow from one round to the next.
FIRST_BLOCK = 32
BLOCK_GROWTH = 8
MAX_TOKENS_IN_MEMORY = 2**24


class SortedExamples(NamedTuple):
    order: np.ndarray
    common: np.ndarray  # How many leading tokens each example in `order` has in common with the one before it.


class _Tie(NamedTuple):
    """The examples `order[start:stop]`, which agree in `known_prefix` tokens and have yet to be sorted by the rest."""

    start: int
    stop: int
    known_prefix: int
    block_size: int


def sort_by_tokens(cache: TokenCache, examples: np.ndarray, lengths: np.ndarray) -> SortedExamples:
    """Sort examples so that those with a common prefix are neighbors, and a prefix comes before what continues it.

    `lengths` says for each example of the cache how many of its tokens to compare.
    """
    result = SortedExamples(examples.copy(), np.zeros(len(examples), np.int64))
    ties = [_Tie(0, len(examples), 0, FIRST_BLOCK)] if len(examples) > 1 else []
    while ties:
        ties += _sort_by_next_block(cache, lengths, result, ties.pop())
    return result


def _sort_by_next_block(cache: TokenCache, lengths: np.ndarray, result: SortedExamples, tie: _Tie) -> list[_Tie]:
    """Sort the examples of a tie in place by their next block of tokens, and return the ties that remain."""
    members = result.order[tie.start : tie.stop]
    member_lengths = lengths[members]
    block_start = tie.known_prefix
    borrowed_starts = cache.table["borrowed_start"][members]
    if (borrowed_starts == borrowed_starts[0]).all():  # A document is not read again for each of its questions.
        borrowed_by_all = int(min(cache.table["borrowed"][members].min(), member_lengths.min()))
        block_start = max(block_start, borrowed_by_all)
    block_stop = block_start + tie.block_size
    blocks = [
        cache.ids(example, block_start, min(block_stop, length)).astype(np.int32, copy=False).tobytes()
        for example, length in zip(members.tolist(), member_lengths.tolist(), strict=True)
    ]
    ranking = sorted(range(len(blocks)), key=blocks.__getitem__)
    result.order[tie.start : tie.stop] = members[ranking]

    remaining_ties = []
    start = tie.start
    previous_tokens = None
    for block, equal_members in groupby(ranking, blocks.__getitem__):
        tokens = np.frombuffer(block, np.int32)
        count = len(list(equal_members))
        if previous_tokens is not None:
            result.common[start] = block_start + count_common_tokens(previous_tokens, tokens)
        if count > 1 and len(tokens) == tie.block_size:
            next_block_size = max(FIRST_BLOCK, min(BLOCK_GROWTH * tie.block_size, MAX_TOKENS_IN_MEMORY // count))
            remaining_ties.append(_Tie(start, start + count, block_stop, next_block_size))
        elif count > 1:  # These examples end inside the block, so they are equal.
            result.common[start + 1 : start + count] = block_start + len(tokens)
        start += count
        previous_tokens = tokens
    return remaining_ties
