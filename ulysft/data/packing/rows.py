"""Plans rows of whole examples from the table of examples, without reading a token."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from ulysft.data.packing.bin_packing import pack_in_order, pack_tightly

PLAIN, TRUNK, BRANCH, IN_TREE = 0, 1, 2, 3
# One segment of a row: tokens `start` to `stop` of an example. Positions before `start + seen` predict nothing.
# A piece IN_TREE is a whole example, whose tokens before `start` are those of the piece before it.
PIECE = np.dtype(
    [("example", "<i8"), ("start", "<i4"), ("stop", "<i4"), ("seen", "<i4"), ("targets", "<i4"), ("kind", "u1")]
)
# With no data.seq_len, a row has this much room for further branches: tokens, or a share of the trunk if that is more.
BRANCH_ROOM, BRANCH_ROOM_SHARE = 2048, 0.25

Pack = Callable[[np.ndarray, int], np.ndarray]


class Rows(NamedTuple):
    pieces: np.ndarray
    starts: np.ndarray  # row r is pieces[starts[r] : starts[r + 1]]
    owners: np.ndarray | None = None  # for data.repeated_turns=once: the example that learns each turn, or -1

    @classmethod
    def of(cls, pieces: np.ndarray, rows: np.ndarray) -> Self:
        """`rows` is each piece's row, ascending."""
        return cls(pieces, np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows)))

    @classmethod
    def joined(cls, parts: list[Self]) -> Self:
        lengths = np.concatenate([[0], *(np.diff(part.starts) for part in parts)])
        return cls(np.concatenate([part.pieces for part in parts]), lengths.cumsum(), parts[0].owners)

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def row(self, number: int) -> np.ndarray:
        return self.pieces[self.starts[number] : self.starts[number + 1]]


class Grouping:
    """Which examples belong in one row. Here each may stand alone."""

    def needs(self, table: np.ndarray) -> np.ndarray:
        """The shortest row for each example."""
        return table["length"].astype(np.int64)

    def usable(self, table: np.ndarray, fits: np.ndarray) -> np.ndarray:
        return fits

    def groups(self, table: np.ndarray, kept: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """The group and the trunk of each example in `kept`."""
        return table["group"][kept], table["group_prefix"][kept].astype(np.int64)

    def split(self, branches: np.ndarray, parts: np.ndarray, room: int, pack: Pack) -> tuple[Any, list[Any]]:
        """For a group that overflows a row: each branch's bundle, and (branch, bundle) for those to repeat."""
        return pack(branches, room), []


class PairGrouping(Grouping):
    """A rejected answer needs its chosen one beside it, and a chosen one some rejected answer."""

    def needs(self, table: np.ndarray) -> np.ndarray:
        lengths = super().needs(table)
        chosen = lengths[np.arange(len(table)) - table["part"]]
        return np.where(table["part"] > 0, lengths + chosen - table["trunk"], lengths)

    def usable(self, table: np.ndarray, fits: np.ndarray) -> np.ndarray:
        chosen = np.arange(len(table)) - table["part"]
        paired = fits & fits[chosen] & (table["part"] > 0)
        return paired | (np.bincount(chosen, paired, len(table)) > 0)

    def groups(self, table: np.ndarray, kept: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        # A trunk shared with other records can be shorter than a pair's own, and the pair then too long for a row.
        groups, trunks = super().groups(table, kept, seq_len)
        records, own = kept - table["part"][kept], table["trunk"][kept]
        needs = self.needs(table)[kept] + np.where(table["part"][kept] > 0, own - trunks, 0)
        apart = np.isin(records, records[needs > seq_len])
        return np.where(apart, 2 * records + 1, 2 * groups), np.where(apart, own, trunks)

    def split(self, branches: np.ndarray, parts: np.ndarray, room: int, pack: Pack) -> tuple[Any, list[Any]]:
        lengths, bundles, repeats = branches.tolist(), [], []
        bundle, left, chosen = 0, room, 0
        for at, part in enumerate(parts.tolist()):
            chosen = chosen if part else at
            if lengths[at] + (0 if part else lengths[at + 1]) > left:
                bundle, left = bundle + 1, room
                if part:
                    repeats.append((chosen, bundle))
                    left -= lengths[chosen]
            left -= lengths[at]
            bundles.append(bundle)
        return bundles, repeats


def natural_seq_len(table: np.ndarray, kept: np.ndarray, grouping: Grouping) -> int:
    """What the longest example needs, and room for the branches that share its trunk."""
    needs, trunks = grouping.needs(table)[kept], table["group_prefix"][kept].astype(np.int64)
    groups = table["group"][kept]
    whole = trunks + np.bincount(groups, table["length"][kept] - trunks).astype(np.int64)[groups]
    room = np.maximum(BRANCH_ROOM, (trunks * BRANCH_ROOM_SHARE).astype(np.int64))
    return int(np.minimum(whole, needs + room).max(initial=1))


def plan_examples(
    table: np.ndarray, kept: np.ndarray, grouping: Grouping, seq_len: int, *, packing: bool, mix: bool
) -> Rows:
    """Rows of whole examples. `kept` are the examples to place, ascending. Without `mix` they stay in that order."""
    pack = pack_tightly if mix else pack_in_order
    members, bundles, trunks = _bundles(table, kept, grouping, seq_len, pack)
    sizes = np.bincount(bundles, minlength=len(trunks))
    trunks[sizes == 1] = 0
    lengths = trunks + np.bincount(bundles, table["length"][members] - trunks[bundles], len(trunks)).astype(np.int64)
    rows = (pack(lengths, seq_len) if packing else np.arange(len(lengths)))[bundles]
    order = np.lexsort((bundles, rows))
    members, bundles, rows = members[order], bundles[order], rows[order]

    pieces = np.zeros(len(members), PIECE)
    pieces["example"], pieces["start"], pieces["stop"] = members, trunks[bundles], table["length"][members]
    pieces["targets"], pieces["kind"] = table["targets"][members], np.where(trunks[bundles] > 0, BRANCH, PLAIN)
    opening = np.flatnonzero((np.diff(bundles, prepend=-1) != 0) & (trunks[bundles] > 0))
    shared = np.zeros(len(opening), PIECE)
    shared["example"], shared["stop"], shared["kind"] = members[opening], trunks[bundles[opening]], TRUNK
    return Rows.of(np.insert(pieces, opening, shared), np.insert(rows, opening, rows[opening]))


def _bundles(
    table: np.ndarray, kept: np.ndarray, grouping: Grouping, seq_len: int, pack: Pack
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each group into bundles that fit a row. Returns examples, the bundle of each, and each bundle's trunk."""
    groups, trunks = grouping.groups(table, kept, seq_len)
    order = np.argsort(groups, kind="stable")
    members, groups, trunks = kept[order], groups[order], trunks[order]
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    sizes = np.diff(starts, append=len(members))
    bundles = np.repeat(np.arange(len(starts)), sizes)
    branches = table["length"][members] - trunks
    whole = trunks[starts] + np.bincount(bundles, branches, len(starts))

    within = np.zeros(len(members), np.int64)
    repeats: list[tuple[int, int]] = []
    for group in np.flatnonzero(whole > seq_len).tolist():
        span = slice(start := int(starts[group]), start + sizes[group])
        room = seq_len - int(trunks[start])
        within[span], again = grouping.split(branches[span], table["part"][members[span]], room, pack)
        repeats += [(start + branch, bundle) for branch, bundle in again]
    copies, into = np.array(repeats, np.int64).reshape(-1, 2).T
    index, within = np.concatenate([np.arange(len(members)), copies]), np.concatenate([within, into])
    order = np.lexsort((index, within, bundles[index]))
    index, within = index[order], within[order]
    opens = (np.diff(bundles[index], prepend=-1) != 0) | (np.diff(within, prepend=-1) != 0)
    return members[index], np.cumsum(opens) - 1, trunks[index][opens]
