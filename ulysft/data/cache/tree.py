"""Rewrites a token cache as a prefix tree, in which each shared span of tokens and each shared turn is stored once."""

from array import array
from bisect import bisect_left
from dataclasses import replace
from io import BytesIO
from typing import BinaryIO

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import IN_PLACE, LABELS_ARE_IDS, LINK, NO_TURN, TOKEN_DTYPE, TURN, TokenCache, Tree

_NO_EXAMPLE = -1
# Turns are collected in an array of int64, which takes far less memory than a list of tuples.
_TURN_AS_INT64 = [(name, "<i8") for name in TURN.names or ()]


def write_tree(cache: TokenCache, tokens_file: BinaryIO, labels_file: BinaryIO) -> Tree:
    """Write the tokens and the labels to two new files, point the cache's table at those, and return the tree."""
    table = cache.table
    shareable_lengths = _shareable_lengths(cache)
    order, common = sort_by_tokens(cache, np.arange(len(table)), shareable_lengths)
    builder = _TreeBuilder(len(table))
    for place, (example, borrowed) in enumerate(zip(order.tolist(), common.tolist(), strict=True)):
        builder.add_example(example, place, borrowed, cache.supervised_spans(example))

        # The turns say which tokens are supervised, so labels are only stored where some label is another token.
        entry = table[example]
        labels_start = LABELS_ARE_IDS
        if shareable_lengths[example] < entry["length"]:
            labels_start = labels_file.tell() // TOKEN_DTYPE.itemsize
            labels_file.write(cache.labels_of(example, int(entry["first"]), int(entry["stop"])).astype(np.int32).data)
        entry["labels_start"] = labels_start

        if entry["tokens_start"] != IN_PLACE:
            new_ids = cache.ids(example, borrowed)
            entry["borrowed"] = borrowed
            entry["borrowed_start"] = 0
            entry["tokens_start"] = tokens_file.tell() // TOKEN_DTYPE.itemsize
            tokens_file.write(new_ids.data)
    return builder.finish()


def as_tree(cache: TokenCache) -> TokenCache:
    """Rewrite a token cache that is held in memory. The given cache cannot be read afterwards."""
    tokens_file, labels_file = BytesIO(), BytesIO()
    tree = write_tree(cache, tokens_file, labels_file)
    tokens = np.frombuffer(tokens_file.getvalue(), TOKEN_DTYPE)
    labels = np.frombuffer(labels_file.getvalue(), TOKEN_DTYPE)
    return replace(cache, tokens=tokens, labels=labels, tree=tree)


class _TreeBuilder:
    """Makes the links and the turns of a `Tree` from examples that come sorted by their tokens."""

    def __init__(self, example_count: int) -> None:
        self._links = np.zeros(example_count, LINK)
        self._turns = array("q")
        # These describe the latest example. Its tokens from `_holder_depths[i]` on are stored by `_holders[i]`.
        self._holder_depths: list[int] = []
        self._holders: list[int] = []
        self._spans: list[list[int]] = []  # Its supervised spans.
        self._span_turns: list[int] = []  # The index of the turn that stands for each of those.

    def add_example(self, example: int, place: int, common: int, spans: list[list[int]]) -> None:
        """Add an example that has `common` leading tokens in common with the latest, and these supervised spans."""
        lenders = bisect_left(self._holder_depths, common)
        lender = self._holders[lenders - 1] if lenders else _NO_EXAMPLE
        self._holder_depths[lenders:] = [common]
        self._holders[lenders:] = [example]

        shared_turns = 0
        for span, latest_span in zip(spans, self._spans, strict=False):
            if span != latest_span or span[1] > common:
                break
            shared_turns += 1
        del self._span_turns[shared_turns:]
        for start, stop in spans[shared_turns:]:
            previous = self._span_turns[-1] if self._span_turns else NO_TURN
            holder = self._holders[bisect_left(self._holder_depths, stop) - 1]
            self._span_turns.append(len(self._turns) // len(_TURN_AS_INT64))
            self._turns.extend((start, stop, previous, holder))
        self._spans = spans
        self._links[example] = (place, common, lender, self._span_turns[-1])

    def finish(self) -> Tree:
        return Tree(self._links, np.frombuffer(self._turns, _TURN_AS_INT64).astype(TURN))


def _shareable_lengths(cache: TokenCache) -> np.ndarray:
    """Return how many leading tokens each example can share: those before the first whose label is another token."""
    table = cache.table
    lengths = table["length"].astype(np.int64)
    for example in np.flatnonzero(table["labels_start"] != LABELS_ARE_IDS).tolist():
        first, stop = table[["first", "stop"]][example].item()
        labels = cache.labels_of(example, first, stop)
        is_another_token = (labels != IGNORE) & (labels != cache.ids(example, first, stop))
        if is_another_token.any():
            lengths[example] = first + is_another_token.argmax()
    return lengths
