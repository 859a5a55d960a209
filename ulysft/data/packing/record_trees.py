"""Finds the prefix tree of each record's own examples, for data.share_context=auto.

The token cache already says how many tokens each example has in common with the last example of its record. In a chat
whose template rewrites earlier turns, each example leaves that last one at a later turn, so those counts give the tree
without a token being read.
"""

from typing import NamedTuple

import numpy as np

from ulysft.data.cache.prefixes import sort_by_tokens
from ulysft.data.cache.token_cache import LINK, TokenCache
from ulysft.data.packing.rows import first_of_record

# A record needs a tree if sharing only the prefix of all its examples would compute this many times the tree's tokens.
MIN_GAIN = 1.05
# Examples that leave the last one at the same token are compared with each other if that could save this many tokens.
MIN_TOKENS_TO_COMPARE = 1024


class RecordTrees(NamedTuple):
    links: np.ndarray  # A LINK for each example, of which `place` and `common` are set.
    needs_tree: np.ndarray  # Whether each example's record gains from being computed as a tree.


def find_record_trees(cache: TokenCache) -> RecordTrees | None:
    """Return the trees of the cache's records, or None if one shared prefix for each record saves about as much."""
    table = cache.table
    if not table["part"].any():
        return None
    records = first_of_record(table)
    order = np.lexsort((table["length"], table["borrowed"], records))  # Every example stays within its record's range.
    opens_record = table["part"] == 0
    common = np.where(opens_record, 0, np.roll(table["borrowed"][order], 1))
    _sort_ties(cache, order, common, opens_record)

    lengths = table["length"].astype(np.int64)
    tokens_with_one_prefix = np.bincount(records, lengths - np.where(opens_record, 0, table["record_prefix"]))
    # The token before a fork is not shared, as it has another label in each branch.
    tokens_as_tree = np.bincount(records, lengths[order] - np.maximum(0, common - 1))
    needs_tree = (tokens_with_one_prefix > MIN_GAIN * tokens_as_tree)[records]
    if not needs_tree.any():
        return None
    links = np.zeros(len(table), LINK)
    links["place"][order] = np.arange(len(table))
    links["common"][order] = common
    return RecordTrees(links, needs_tree)


def _sort_ties(cache: TokenCache, order: np.ndarray, common: np.ndarray, opens_record: np.ndarray) -> None:
    """Sort the examples that leave their record's last example at the same token, and update `common`, in place."""
    borrowed = cache.table["borrowed"][order]
    tails = (cache.table["length"][order] - borrowed).astype(np.int64)
    starts = np.flatnonzero(opens_record | (borrowed != np.roll(borrowed, 1)))
    stops = np.append(starts[1:], len(order))
    is_worthwhile = np.add.reduceat(tails, starts) - np.maximum.reduceat(tails, starts) >= MIN_TOKENS_TO_COMPARE
    for start, stop in zip(starts[is_worthwhile].tolist(), stops[is_worthwhile].tolist(), strict=True):
        tie = sort_by_tokens(cache, order[start:stop], cache.table["length"])
        order[start:stop] = tie.order
        common[start + 1 : stop] = tie.common[1:]
