"""Plans rows whose examples share prefixes to any depth, without reading a token.

Sort some examples by their tokens. Their tree then has as many tokens as they have together, minus the prefix that each
shares with the one before it. So a row is planned as such a sorted list, and `segments.py` makes its tree when the row
is used.
"""

from typing import NamedTuple

import numpy as np

from ulysft.data.cache.token_cache import NO_TURN, Tree
from ulysft.data.packing.bin_packing import Packer, pack_in_order, pack_tightly
from ulysft.data.packing.rows import BRANCH_ROOM, PIECE, TREE_EXAMPLE, Rows
from ulysft.data.packing.sharing import is_worth_sharing
from ulysft.tasks import Task

# With no data.seq_len, a row holds a full tree if that is up to this many times as long as its longest example.
DEFAULT_TREE_FACTOR = 4
NO_OWNER = -1


class Forest:
    """The prefix trees of some of a cache's examples, to be divided into rows.

    A unit is what must be in one row: an example, or a pair. A bundle is the units of one tree that go into one row.
    `links` has a LINK for each example of the table. With `within_records`, they never link two separate records.
    """

    def __init__(
        self,
        table: np.ndarray,
        links: np.ndarray,
        examples: np.ndarray,
        task: Task,
        rope_switch: int | None,
        *,
        within_records: bool,
    ) -> None:
        self._table = table
        self._links = links
        self._within_records = within_records
        # Longrope rotates all tokens of a longer example by other frequencies, so no position can serve both kinds.
        is_long = table["length"] > (rope_switch or 0)
        self._examples = examples[np.lexsort((links["place"][examples], is_long[examples]))]
        self._lengths = table["length"][self._examples].astype(np.int64)
        self._shared = self._shared_with_previous(is_long[self._examples], task.has_score_head)

        # A unit is one index into `_examples`, or for a pair two. The units are sorted by their first index.
        if task.paired:
            self._units = self._pairs()
            shared_in_pair = _common_between(self._shared, self._units.min(1), self._units.max(1))
            self._unit_lengths = self._lengths[self._units].sum(1) - shared_in_pair
        else:
            self._units = np.arange(len(examples))[:, None]
            self._unit_lengths = self._lengths
        self._fork_depths = self._unit_fork_depths()

    def default_seq_len(self) -> int:
        """Return the row length for an unset data.seq_len: the largest tree, within a limit by its longest unit."""
        tree_starts = np.flatnonzero(self._fork_depths == 0)
        tree_lengths = np.add.reduceat(self._unit_lengths - self._fork_depths, tree_starts)
        longest_units = np.maximum.reduceat(self._unit_lengths, tree_starts)
        limits = np.maximum(DEFAULT_TREE_FACTOR * longest_units, longest_units + BRANCH_ROOM)
        return int(np.minimum(tree_lengths, limits).max(initial=1))

    def plan_rows(self, seq_len: int, *, packing: bool, mix: bool) -> Rows:
        """Plan the rows. Without `mix`, they are in the order of their first examples."""
        pack = pack_tightly if mix else pack_in_order
        file_order = self._examples[self._units[:, -1]]
        bundler = _Bundler(self._unit_lengths, file_order, seq_len, pack)
        bundle_of_unit, bundle_lengths = bundler.make_bundles(self._fork_depths)
        row_of_bundle = pack(bundle_lengths, seq_len) if packing else np.arange(len(bundle_lengths))

        # Sort the (row, example) pairs, each as one number. A chosen answer is needed only once in a row.
        example_count = max(1, len(self._examples))
        keys = np.unique(row_of_bundle[bundle_of_unit][:, None] * example_count + self._units)
        rows, indexes = np.divmod(keys, example_count)

        examples = self._examples[indexes]
        opens_row = np.diff(rows, prepend=-1) != 0
        pieces = np.zeros(len(examples), PIECE)
        pieces["example"] = examples
        pieces["start"] = np.where(opens_row, 0, _common_between(self._shared, np.roll(indexes, 1), indexes))
        pieces["stop"] = self._lengths[indexes]
        pieces["targets"] = self._table["targets"][examples]
        pieces["kind"] = TREE_EXAMPLE
        return Rows.from_pieces(pieces, rows)

    def _shared_with_previous(self, is_long: np.ndarray, has_score_head: bool) -> np.ndarray:
        """Return the number of positions that each example can share with the one before it."""
        links = self._links
        common_by_place = np.empty(len(links), np.int64)
        common_by_place[links["place"]] = links["common"]
        places = links["place"][self._examples]
        shared = _common_between(common_by_place, np.roll(places, 1), places)
        shared[is_long != np.roll(is_long, 1)] = 0
        shared[:1] = 0
        if not has_score_head:  # The position before a fork has another label in each branch.
            # No position in a record's own shared prefix has a label, so a fork there costs nothing.
            unlabeled_prefixes = self._table["record_prefix"][self._examples] if self._within_records else 0
            is_fork = (shared > unlabeled_prefixes) & (shared < np.roll(self._lengths, 1))
            shared[is_fork] -= 1
        return shared

    def _pairs(self) -> np.ndarray:
        """Return the (chosen, rejected) indexes of each pair, sorted by the chosen one."""
        indexes = np.arange(len(self._examples))
        index_of_example = np.empty(len(self._table), np.int64)
        index_of_example[self._examples] = indexes
        parts = self._table["part"][self._examples]
        pairs = np.stack([index_of_example[self._examples - parts], indexes], 1)[parts > 0]
        return pairs[np.argsort(pairs[:, 0], kind="stable")]

    def _unit_fork_depths(self) -> np.ndarray:
        """Return the number of positions that each unit shares with the one before it. It is 0 where a tree begins."""
        leaders = self._units[:, 0]
        previous_leaders = np.roll(leaders, 1)
        depths = np.where(
            leaders == previous_leaders,  # Two pairs have the same chosen answer.
            self._lengths[leaders],
            _common_between(self._shared, previous_leaders, leaders),
        )
        depths[~is_worth_sharing(depths, self._lengths[leaders])] = 0
        depths[:1] = 0
        return depths


class _OpenFork(NamedTuple):
    """A fork on the path to the current unit, with a bundle for each of its branches so far."""

    depth: int
    bundles: list[int]


class _Bundler:
    """Merges units into bundles from the deepest fork up, so that a subtree that fits a row is never split.

    Where a fork overflows, its branches are packed into rows that repeat only what leads to it. Only the emptiest of
    those moves on to the fork above, which keeps the work on a deep chain linear. A bundle is identified by that one of
    its units which comes first in `file_order`.
    """

    def __init__(self, unit_lengths: np.ndarray, file_order: np.ndarray, seq_len: int, pack: Packer) -> None:
        self._lengths = unit_lengths.tolist()  # The length of each bundle, which starts as just its unit.
        self._file_order = file_order.tolist()
        self._seq_len = seq_len
        self._pack = pack
        self._merged_into = list(range(len(unit_lengths)))

    def make_bundles(self, fork_depths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the bundle of each unit and the length of each bundle. The bundles are numbered in file order."""
        forks: list[_OpenFork] = []
        for unit, next_depth in enumerate(np.roll(fork_depths, -1).tolist()):
            bundle = unit
            while forks and forks[-1].depth > next_depth:
                fork = forks.pop()
                bundle = self._merge_branches(fork.depth, [*fork.bundles, bundle])
            if forks and forks[-1].depth == next_depth:
                forks[-1].bundles.append(bundle)
            elif next_depth:
                forks.append(_OpenFork(next_depth, [bundle]))

        # Follow the merges to their ends. Each round doubles the distance that is covered.
        final_bundles = np.array(self._merged_into, np.int64)
        while (final_bundles != final_bundles[final_bundles]).any():
            final_bundles = final_bundles[final_bundles]
        file_order = np.array(self._file_order)[final_bundles]
        _, first_units, bundle_of_unit = np.unique(file_order, return_index=True, return_inverse=True)
        return bundle_of_unit, np.array(self._lengths, np.int64)[final_bundles[first_units]]

    def _merge_branches(self, depth: int, bundles: list[int]) -> int:
        """Merge the bundles at a fork into as few as fit a row, and return the shortest of those."""
        bundles.sort(key=self._file_order.__getitem__)
        branch_lengths = [self._lengths[bundle] - depth for bundle in bundles]
        room = self._seq_len - depth
        rows = [0] * len(bundles)
        if sum(branch_lengths) > room:
            # An example that ends at the fork takes no room, so it can go with any other.
            packed_rows = iter(self._pack(np.array([length for length in branch_lengths if length]), room).tolist())
            rows = [next(packed_rows) if length else 0 for length in branch_lengths]
        first_bundle_of_row: dict[int, int] = {}
        for bundle, length, row in zip(bundles, branch_lengths, rows, strict=True):
            first_bundle = first_bundle_of_row.setdefault(row, bundle)
            if first_bundle != bundle:
                self._merged_into[bundle] = first_bundle
                self._lengths[first_bundle] += length
        return min(first_bundle_of_row.values(), key=self._lengths.__getitem__)


def _common_between(common: np.ndarray, earlier: np.ndarray, later: np.ndarray) -> np.ndarray:
    """Return the length of the common prefix of pairs of sorted examples. It is 0 unless `earlier < later`.

    `common[i]` is what example `i` has in common with the one before it. So the answer for a pair is the minimum of
    `common[earlier + 1 : later + 1]`, which this takes from two overlapping windows whose width is a power of two.
    """
    prefixes = np.zeros(len(later), np.int64)
    distances = later - earlier
    window_minima = common  # `window_minima[i]` is the least of `width` values from `i` on.
    width = 1
    while (distances >= width).any():
        pairs = np.flatnonzero((distances >= width) & (distances < 2 * width))
        prefixes[pairs] = np.minimum(window_minima[earlier[pairs] + 1], window_minima[later[pairs] + 1 - width])
        window_minima = np.minimum(window_minima[:-width], window_minima[width:])
        width *= 2
    return prefixes


def turn_owners(tree: Tree, examples: np.ndarray) -> np.ndarray:
    """Return the example that learns each turn under data.repeated_turns=once: the first of `examples` that has it.

    A turn that none of them has gets NO_OWNER. So do all but one of the turns that have the same tokens and context,
    and are stored apart only because their examples supervise different tokens before them.
    """
    turns = tree.turns
    unowned = len(tree.links)  # This is larger than any example, so that every example wins a minimum against it.
    owners = np.full(len(turns), unowned, np.int64)
    np.minimum.at(owners, tree.links["last_turn"][examples], examples)
    # An example that has a turn also has the turn before it, which always has a lower index.
    owner_list = owners.tolist()
    for turn, previous in reversed(list(enumerate(turns["previous"].tolist()))):
        if previous != NO_TURN:
            owner_list[previous] = min(owner_list[previous], owner_list[turn])
    owners = np.array(owner_list, np.int64)

    identities = np.stack([turns[name] for name in ("start", "stop", "holder")])
    order = np.lexsort((owners, *identities))
    equals_previous = ~np.diff(identities[:, order]).any(0)
    owners[order[1:][equals_previous]] = unowned
    return np.where(owners == unowned, NO_OWNER, owners)


def owned_tokens(tree: Tree, owners: np.ndarray) -> np.ndarray:
    """Count the targets in the turns that each example of the cache owns."""
    is_owned = owners != NO_OWNER
    turns = tree.turns[is_owned]
    targets = turns["stop"] - np.maximum(1, turns["start"])  # Nothing predicts an example's first token.
    return np.bincount(owners[is_owned], targets, len(tree.links))
