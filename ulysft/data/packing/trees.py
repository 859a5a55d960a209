"""Plans rows for data.share_context=tree, without reading a token.

In the order by tokens, a set of examples needs the sum of their lengths, less what each shares with the one before it.
So a row is planned as such a list, and `segments.py` makes its tree when the row is used.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from ulysft.data.cache.token_cache import NO_TURN, TokenCache, Tree
from ulysft.data.packing.bin_packing import pack_in_order, pack_tightly
from ulysft.data.packing.rows import BRANCH_ROOM, IN_TREE, PIECE, Pack, Rows
from ulysft.data.packing.sharing import worth_tying
from ulysft.tasks import Task

# With no data.seq_len, a row holds a whole tree if that is up to this many times as long as its longest example.
NATURAL_SIZE = 4


@dataclass(frozen=True)
class Forest:
    """Some of a store's examples. A unit is what no row's end may part: an example, or a pair."""

    store: TokenCache
    tree: Tree
    examples: np.ndarray  # in the order by tokens
    shared: np.ndarray  # the positions that each shares with the one before it
    units: np.ndarray  # [units, 1 or 2], as places in `examples`; the first column ascends
    sizes: np.ndarray  # of each unit alone
    depths: np.ndarray  # the positions that each unit shares with the one before it; 0 where a tree begins

    @classmethod
    def of(cls, store: TokenCache, tree: Tree, kept: np.ndarray, task: Task, rope_switch: int | None) -> Self:
        table, places = store.table, tree.links["place"]
        # Longrope turns all of a longer example by other frequencies, so no position serves both kinds.
        long = table["length"] > (rope_switch or 0)
        examples = kept[np.lexsort((places[kept], long[kept]))]
        lengths, by_place = table["length"][examples].astype(np.int64), np.empty(len(table), np.int64)
        by_place[places] = tree.links["common"]
        shared = _between(by_place, np.roll(places[examples], 1), places[examples])
        shared[np.diff(long[examples], prepend=~long[examples[:1]])] = 0
        if not task.has_score_head:  # the position before a fork has another label in each branch
            shared -= (shared > 0) & (shared < np.roll(lengths, 1))

        units, sizes = np.arange(len(examples))[:, None], lengths
        if task.paired:
            rank, parts = np.empty(len(table), np.int64), table["part"][examples]
            rank[examples] = units[:, 0]
            units = np.stack([rank[examples - parts], units[:, 0]], 1)[parts > 0]
            units = units[np.argsort(units[:, 0], kind="stable")]
            sizes = lengths[units].sum(1) - _between(shared, units.min(1), units.max(1))
        leads, before = units[:, 0], np.roll(units[:, 0], 1)
        depths = np.where(leads == before, lengths[leads], _between(shared, before, leads))
        depths *= worth_tying(depths, lengths[leads])
        depths[:1] = 0
        return cls(store, tree, examples, shared, units, sizes, depths)

    def natural_seq_len(self) -> int:
        starts = np.flatnonzero(self.depths == 0)
        whole, longest = np.add.reduceat(self.sizes - self.depths, starts), np.maximum.reduceat(self.sizes, starts)
        return int(np.minimum(whole, np.maximum(NATURAL_SIZE * longest, longest + BRANCH_ROOM)).max(initial=1))

    def rows(self, seq_len: int, *, packing: bool, mix: bool, owners: np.ndarray | None) -> Rows:
        """Without `mix`, rows are in the order of their first examples. With `owners`, a shared turn counts once."""
        pack, table = pack_tightly if mix else pack_in_order, self.store.table
        bundles, sizes = _Bundles(self.sizes, self.examples[self.units[:, -1]], seq_len, pack).join(self.depths)
        rows = (pack(sizes, seq_len) if packing else np.arange(len(sizes)))[bundles]
        count = max(1, len(self.examples))
        rows, members = np.divmod(np.unique(rows[:, None] * count + self.units), count)

        targets = table["targets"] if owners is None else owned_tokens(self.tree, owners)
        pieces, examples = np.zeros(len(members), PIECE), self.examples[members]
        pieces["example"], pieces["stop"], pieces["targets"] = examples, table["length"][examples], targets[examples]
        follows = np.diff(rows, prepend=-1) == 0
        pieces["start"], pieces["kind"] = _between(self.shared, np.roll(members, 1), members) * follows, IN_TREE
        return Rows.of(pieces, rows)._replace(owners=owners)


class _Bundles:
    """Joins units from the deepest fork up, so that a subtree that fits a row is never split.

    Where a fork overflows, its branches are packed into rows that repeat only what leads to it. The emptiest of those
    goes on to the fork above, and no other: that keeps a deep chain linear.
    """

    def __init__(self, sizes: np.ndarray, firsts: np.ndarray, seq_len: int, pack: Pack) -> None:
        """A bundle is named by its unit that is first in the files, which `firsts` tells."""
        self.sizes, self.firsts, self.seq_len, self.pack = sizes.tolist(), firsts.tolist(), seq_len, pack
        self.joined = list(range(len(sizes)))

    def join(self, depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each unit's bundle, numbered in the files' order, and each bundle's size."""
        forks: list[tuple[int, list[int]]] = []  # along the path: the depth, and the bundles of the branches so far
        for bundle, depth in enumerate(np.roll(depths, -1).tolist()):
            while forks and forks[-1][0] > depth:
                deeper, branches = forks.pop()
                bundle = self._fork(deeper, [*branches, bundle])
            if forks and forks[-1][0] == depth:
                forks[-1][1].append(bundle)
            elif depth:
                forks.append((depth, [bundle]))
        joined = np.array(self.joined, np.int64)
        while (joined != joined[joined]).any():
            joined = joined[joined]
        _, index, bundles = np.unique(np.array(self.firsts)[joined], return_index=True, return_inverse=True)
        return bundles, np.array(self.sizes, np.int64)[joined[index]]

    def _fork(self, depth: int, branches: list[int]) -> int:
        branches.sort(key=self.firsts.__getitem__)
        lengths, room = [self.sizes[branch] - depth for branch in branches], self.seq_len - depth
        rows = [0] * len(branches)
        if sum(lengths) > room:  # an example that ends at the fork goes with any other
            packed = iter(self.pack(np.array([length for length in lengths if length]), room).tolist())
            rows = [next(packed) if length else 0 for length in lengths]
        leads: dict[int, int] = {}
        for branch, length, row in zip(branches, lengths, rows, strict=True):
            if (lead := leads.setdefault(row, branch)) != branch:
                self.joined[branch] = lead
                self.sizes[lead] += length
        return min(leads.values(), key=self.sizes.__getitem__)


def _between(common: np.ndarray, before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """What two places have in common, from what neighbours have: the least between them. 0 unless `before` is less."""
    found, gaps, width = np.zeros(len(after), np.int64), after - before, 1
    while (gaps >= width).any():  # `common[n]` is now the least of `width` values from n on
        at = np.flatnonzero((gaps >= width) & (gaps < 2 * width))
        found[at] = np.minimum(common[before[at] + 1], common[after[at] + 1 - width])
        common, width = np.minimum(common[:-width], common[width:]), 2 * width
    return found


def turn_owners(tree: Tree, examples: np.ndarray) -> np.ndarray:
    """For each turn, the first of the examples that has it. It is -1 for all but one of the turns that are the same."""
    turns, nobody = tree.turns, len(tree.links)
    last = np.full(len(turns), nobody)
    np.minimum.at(last, tree.links["last_turn"][examples], examples)
    firsts = last.tolist()
    for turn, before in reversed(list(enumerate(turns["previous"].tolist()))):
        if before != NO_TURN:
            firsts[before] = min(firsts[before], firsts[turn])
    owners, keys = np.array(firsts, np.int64), np.stack([turns[name] for name in ("start", "stop", "holder")])
    order = np.lexsort((owners, *keys))
    owners[order[1:][~np.diff(keys[:, order]).any(0)]] = nobody
    return np.where(owners == nobody, -1, owners)


def owned_tokens(tree: Tree, owners: np.ndarray) -> np.ndarray:
    """The supervised tokens that are left to each example of the store."""
    turns = tree.turns[owners >= 0]
    return np.bincount(owners[owners >= 0], turns["stop"] - np.maximum(1, turns["start"]), len(tree.links))
