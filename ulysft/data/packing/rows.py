"""Plans rows of uncut examples from the table of examples, without reading a token.

A group is the examples that share one prefix. A bundle is as much of a group as goes into one row: the prefix, once,
and the rest of each of its examples as a branch. Bundles are what is packed into rows.
"""

from typing import NamedTuple, Self

import numpy as np

from ulysft.data.packing.bin_packing import Packer, pack_in_order, pack_tightly

# A row is planned as a list of pieces. A piece stands for the tokens `start` to `stop` of an example.
PIECE = np.dtype(
    [
        ("example", "<i8"),
        ("start", "<i4"),
        ("stop", "<i4"),
        ("overlap", "<i4"),  # This many of its first tokens predict nothing here, as they did in the previous row.
        ("targets", "<i4"),
        ("kind", "u1"),
    ]
)
# The kind of a piece that is cut from a document. It does not see the document's earlier tokens.
DOCUMENT_CUT = 0
# The kind of a piece that completes an example. It shares its tokens before `start` with the piece before it.
WHOLE_EXAMPLE = 2
# The same in a tree of any depth. There the pieces are sorted by their tokens, and the shared tokens may be supervised.
TREE_EXAMPLE = 3

# With no data.seq_len, the room for further branches in a row is the larger of a number and a share of the prefix.
BRANCH_ROOM = 2048
BRANCH_ROOM_SHARE = 0.25


class Rows(NamedTuple):
    """The planned rows of a split. Row `r` consists of `pieces[starts[r] : starts[r + 1]]`."""

    pieces: np.ndarray
    starts: np.ndarray
    owners: np.ndarray | None = None  # For data.repeated_turns=once: the example that learns each turn, or -1.

    @classmethod
    def from_pieces(cls, pieces: np.ndarray, row_of_piece: np.ndarray) -> Self:
        """Make rows from pieces that are sorted by their row."""
        return cls(pieces, np.append(np.flatnonzero(_differs_from_previous(row_of_piece)), len(pieces)))

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        piece_counts = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        return cls(np.concatenate([part.pieces for part in parts]), piece_counts.cumsum())

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.starts) - 1

    @property
    def has_deep_trees(self) -> bool:
        """Whether the rows were planned as trees of any depth."""
        return bool((self.pieces["kind"][:1] == TREE_EXAMPLE).any())

    def row(self, index: int) -> np.ndarray:
        """Return the pieces of one row."""
        return self.pieces[self.starts[index] : self.starts[index + 1]]


class _GroupSplit(NamedTuple):
    """How a group that overflows a row is divided into bundles."""

    bundles: np.ndarray | list[int]  # The bundle of each branch, counted within the group.
    repeats: list[tuple[int, int]]  # A (branch, bundle) for each further bundle in which a branch is repeated.


class Grouping:
    """The rules for which examples belong in one row. Under these default rules, every example may stand alone."""

    def min_row_lengths(self, table: np.ndarray) -> np.ndarray:
        """Return the length of the shortest row in which each example can be used."""
        return table["length"].astype(np.int64)

    def usable(self, table: np.ndarray, available: np.ndarray) -> np.ndarray:
        """Return the mask of the examples that can be used if only those in the mask `available` are there."""
        return available

    def groups(self, table: np.ndarray, examples: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the group of each example, and the length of the prefix that it shares with that group."""
        return table["group"][examples], table["group_prefix"][examples].astype(np.int64)

    def split_group(self, branch_lengths: np.ndarray, parts: np.ndarray, room: int, pack: Packer) -> _GroupSplit:
        """Divide the branches of a group into bundles, each of which has `room` tokens after the prefix."""
        return _GroupSplit(pack(branch_lengths, room), [])


class PairGrouping(Grouping):
    """The rules for pairs: a rejected answer needs its chosen one in its row, and a chosen one some rejected answer."""

    def min_row_lengths(self, table: np.ndarray) -> np.ndarray:
        lengths = super().min_row_lengths(table)
        chosen_lengths = lengths[first_of_record(table)]
        return np.where(table["part"] > 0, lengths + chosen_lengths - table["record_prefix"], lengths)

    def usable(self, table: np.ndarray, available: np.ndarray) -> np.ndarray:
        chosen = first_of_record(table)
        is_usable_rejected = available & available[chosen] & (table["part"] > 0)
        is_usable_chosen = np.bincount(chosen, is_usable_rejected, len(table)) > 0
        return is_usable_rejected | is_usable_chosen

    def groups(self, table: np.ndarray, examples: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        # The prefix that a record shares with others can be shorter than that of its own pairs, which then take more
        # room. If that makes a pair too long for a row, its record becomes a separate group.
        groups, group_prefixes = super().groups(table, examples, seq_len)
        parts = table["part"][examples]
        records = examples - parts
        record_prefixes = table["record_prefix"][examples]
        lengths = self.min_row_lengths(table)[examples] + np.where(parts > 0, record_prefixes - group_prefixes, 0)
        stays_apart = np.isin(records, records[lengths > seq_len])
        # The new groups get odd numbers, so that they differ from the others and still sort in file order.
        groups = np.where(stays_apart, 2 * records + 1, 2 * groups)
        return groups, np.where(stays_apart, record_prefixes, group_prefixes)

    def split_group(self, branch_lengths: np.ndarray, parts: np.ndarray, room: int, pack: Packer) -> _GroupSplit:
        """Fill bundles in order. A record that continues in the next bundle repeats its chosen answer there."""
        lengths = branch_lengths.tolist()
        bundles, repeats = [], []
        bundle = 0
        room_left = room
        chosen = 0
        for branch, part in enumerate(parts.tolist()):
            needed = lengths[branch]
            if part == 0:
                chosen = branch
                needed += lengths[branch + 1]  # Its first rejected answer has to fit too.
            if needed > room_left:
                bundle += 1
                room_left = room
                if part > 0:
                    repeats.append((chosen, bundle))
                    room_left -= lengths[chosen]
            room_left -= lengths[branch]
            bundles.append(bundle)
        return _GroupSplit(bundles, repeats)


def first_of_record(table: np.ndarray) -> np.ndarray:
    """Return the first example of each example's record. In a paired task, that is the chosen answer."""
    return np.arange(len(table)) - table["part"]


def default_seq_len(table: np.ndarray, examples: np.ndarray, grouping: Grouping) -> int:
    """Return the row length for an unset data.seq_len: the longest example, with room for branches on its prefix."""
    groups = table["group"][examples]
    prefixes = table["group_prefix"][examples].astype(np.int64)
    branch_totals = np.bincount(groups, table["length"][examples] - prefixes).astype(np.int64)
    group_lengths = prefixes + branch_totals[groups]
    branch_room = np.maximum(BRANCH_ROOM, (prefixes * BRANCH_ROOM_SHARE).astype(np.int64))
    return int(np.minimum(group_lengths, grouping.min_row_lengths(table)[examples] + branch_room).max(initial=1))


def plan_examples(
    table: np.ndarray, examples: np.ndarray, grouping: Grouping, seq_len: int, *, packing: bool, mix: bool
) -> Rows:
    """Plan the rows of `examples`, which are ascending. Without `mix` they stay in that order."""
    pack = pack_tightly if mix else pack_in_order
    members, bundle_of_member, prefixes = _make_bundles(table, examples, grouping, seq_len, pack)
    branch_lengths = table["length"][members] - prefixes[bundle_of_member]
    bundle_lengths = prefixes + np.bincount(bundle_of_member, branch_lengths, len(prefixes)).astype(np.int64)
    row_of_bundle = pack(bundle_lengths, seq_len) if packing else np.arange(len(bundle_lengths))

    by_row = np.lexsort((bundle_of_member, row_of_bundle[bundle_of_member]))
    members = members[by_row]
    bundle_of_member = bundle_of_member[by_row]
    pieces = np.zeros(len(members), PIECE)
    pieces["example"] = members
    # The first example of a bundle brings the prefix, and the others share it.
    pieces["start"] = np.where(_differs_from_previous(bundle_of_member), 0, prefixes[bundle_of_member])
    pieces["stop"] = table["length"][members]
    pieces["targets"] = table["targets"][members]
    pieces["kind"] = WHOLE_EXAMPLE
    return Rows.from_pieces(pieces, row_of_bundle[bundle_of_member])


class _Bundles(NamedTuple):
    members: np.ndarray  # The examples, bundle by bundle. A chosen answer may be in several bundles.
    bundle_of_member: np.ndarray
    prefixes: np.ndarray  # The length of each bundle's shared prefix.


def _make_bundles(table: np.ndarray, examples: np.ndarray, grouping: Grouping, seq_len: int, pack: Packer) -> _Bundles:
    """Divide each group into bundles that fit a row. A group that fits is one bundle."""
    groups, prefixes = grouping.groups(table, examples, seq_len)
    by_group = np.argsort(groups, kind="stable")
    members = examples[by_group]
    prefixes = prefixes[by_group]
    group_starts = np.flatnonzero(_differs_from_previous(groups[by_group]))
    group_sizes = np.diff(group_starts, append=len(members))
    group_of_member = np.repeat(np.arange(len(group_starts)), group_sizes)
    branch_lengths = table["length"][members] - prefixes
    group_lengths = prefixes[group_starts] + np.bincount(group_of_member, branch_lengths, len(group_starts))

    bundle_in_group = np.zeros(len(members), np.int64)
    repeats: list[tuple[int, int]] = []
    for group in np.flatnonzero(group_lengths > seq_len).tolist():
        start = int(group_starts[group])
        span = slice(start, start + group_sizes[group])
        room = seq_len - int(prefixes[start])
        split = grouping.split_group(branch_lengths[span], table["part"][members[span]], room, pack)
        bundle_in_group[span] = split.bundles
        repeats += [(start + branch, bundle) for branch, bundle in split.repeats]

    # Add the repeats, and sort all by group, by bundle, and then in file order.
    repeated_indexes, repeated_bundles = np.array(repeats, np.int64).reshape(-1, 2).T
    indexes = np.concatenate([np.arange(len(members)), repeated_indexes])
    bundle_in_group = np.concatenate([bundle_in_group, repeated_bundles])
    order = np.lexsort((indexes, bundle_in_group, group_of_member[indexes]))
    indexes = indexes[order]
    opens_bundle = _differs_from_previous(group_of_member[indexes]) | _differs_from_previous(bundle_in_group[order])
    return _Bundles(members[indexes], np.cumsum(opens_bundle) - 1, prefixes[indexes][opens_bundle])


def _differs_from_previous(indexes: np.ndarray) -> np.ndarray:
    """Return a mask that is true at the first of each stretch of equal indexes."""
    return np.diff(indexes, prepend=-1) != 0
