"""Writes a store again as a tree, with each shared run of tokens and each shared turn once."""

from array import array
from bisect import bisect_left
from dataclasses import replace
from io import BytesIO
from typing import BinaryIO

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import IN_PLACE, LABELS_ARE_IDS, LINK, NO_TURN, TURN, TokenCache, Tree
from ulysft.data.tokenization.labels import common_prefix

_WIDE_TURN = [(name, "<i8") for name in TURN.names or ()]


def write_tree(store: TokenCache, tokens: BinaryIO, labels: BinaryIO) -> Tree:
    """Points the store's table at the two new files."""
    table, shareable = store.table, _shareable(store)
    order, common = sort_by_tokens(store, np.arange(len(table)), shareable)
    links, turns = np.zeros(len(table), LINK), array("q")
    # Along the example before: from which depth on each example holds the tokens, and the turns with their numbers.
    depths, holders, earlier, numbers = list[int](), list[int](), np.empty((0, 2), np.int64), list[int]()
    for place, (example, head) in enumerate(zip(order.tolist(), common.tolist(), strict=True)):
        row, held = table[example], bisect_left(depths, head)
        base = holders[held - 1] if held else -1
        depths[held:], holders[held:] = [head], [example]

        own = _turns(store, example)
        del numbers[min(common_prefix(own.ravel(), earlier.ravel()) // 2, int(np.sum(own[:, 1] <= head))) :]
        for start, stop in own[len(numbers) :].tolist():
            turns.extend((start, stop, numbers[-1] if numbers else NO_TURN, holders[bisect_left(depths, stop) - 1]))
            numbers.append(len(turns) // len(_WIDE_TURN) - 1)
        links[example], earlier = (place, head, base, numbers[-1]), own

        labels_at = LABELS_ARE_IDS
        if shareable[example] < row["length"]:
            labels_at = labels.tell() // 4
            labels.write(store.labels_of(example, int(row["first"]), int(row["stop"])).astype(np.int32).data)
        row["labels_start"] = labels_at
        if row["tokens_start"] != IN_PLACE:
            tail = store.ids(example, head)
            row["borrowed"], row["borrowed_start"], row["tokens_start"] = head, 0, tokens.tell() // 4
            tokens.write(tail.data)
    return Tree(links, np.frombuffer(turns, _WIDE_TURN).astype(TURN))


def as_tree(store: TokenCache) -> TokenCache:
    """For a store in memory."""
    files = BytesIO(), BytesIO()
    tree = write_tree(store, *files)
    tokens, labels = (np.frombuffer(file.getvalue(), np.int32) for file in files)
    return replace(store, tokens=tokens, labels=labels, tree=tree)


def _shareable(store: TokenCache) -> np.ndarray:
    """Each example's tokens before the first whose label is another token: from there on it cannot share a position."""
    table = store.table
    lengths = table["length"].astype(np.int64)
    for example in np.flatnonzero(table["labels_start"] != LABELS_ARE_IDS).tolist():
        first, stop = table[["first", "stop"]][example].item()
        labels = store.labels_of(example, first, stop)
        if (other := (labels != IGNORE) & (labels != store.ids(example, first, stop))).any():
            lengths[example] = first + other.argmax()
    return lengths


def _turns(store: TokenCache, example: int) -> np.ndarray:
    """The start and stop of each run of supervised tokens."""
    row = store.table[example]
    first, stop = int(row["first"]), int(row["stop"])
    if row["labels_start"] == LABELS_ARE_IDS:
        return np.array([(first, stop)])
    supervised = store.labels_of(example, first, stop) != IGNORE
    return first + np.flatnonzero(np.diff(supervised, prepend=False, append=False)).reshape(-1, 2)
