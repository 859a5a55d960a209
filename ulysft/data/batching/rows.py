"""Plans rows from the table of examples, without reading a token."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from ulysft.data.batching.packing import pack_in_order, pack_tightly

PLAIN, TRUNK, BRANCH = 0, 1, 2
# One segment of a row: tokens `start` to `stop` of an example. Positions before `start + seen` predict nothing.
PIECE = np.dtype(
    [("example", "<i8"), ("start", "<i4"), ("stop", "<i4"), ("seen", "<i4"), ("targets", "<i4"), ("kind", "u1")]
)
# With no data.seq_len, a row has this much room for further branches: tokens, or a share of the trunk if that is more.
BRANCH_ROOM, BRANCH_ROOM_SHARE = 2048, 0.25

Packer = Callable[[np.ndarray, int], np.ndarray]


class Rows(NamedTuple):
    pieces: np.ndarray
    starts: np.ndarray  # row r is pieces[starts[r] : starts[r + 1]]

    @property
    def size(self) -> int:
        return len(self.starts) - 1

    def row(self, number: int) -> np.ndarray:
        return self.pieces[self.starts[number] : self.starts[number + 1]]


def row_needs(table: np.ndarray, task: str) -> np.ndarray:
    """The shortest row for each example. A rejected answer needs its chosen one beside it."""
    needs = table["length"].astype(np.int64)
    if task == "reward":
        chosen = needs[np.arange(len(table)) - table["part"]]
        return np.where(table["part"] > 0, needs + chosen - table["trunk"], needs)
    return needs


def natural_seq_len(table: np.ndarray, kept: np.ndarray, task: str) -> int:
    """What the longest example needs, and room for the branches that share its trunk."""
    needs, trunks = row_needs(table, task)[kept], table["group_trunk"][kept].astype(np.int64)
    groups = table["group"][kept]
    whole = trunks + np.bincount(groups, table["length"][kept] - trunks).astype(np.int64)[groups]
    room = np.maximum(BRANCH_ROOM, (trunks * BRANCH_ROOM_SHARE).astype(np.int64))
    return int(np.minimum(whole, needs + room).max(initial=1))


def plan_examples(table: np.ndarray, kept: np.ndarray, task: str, seq_len: int, *, packing: bool, mix: bool) -> Rows:
    """Rows of whole examples. `kept` are the examples to place, ascending. Without `mix` they stay in that order."""
    pack = pack_tightly if mix else pack_in_order
    members, bundles, trunks = _bundles(table, kept, task, seq_len, pack)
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
    return _rows(np.insert(pieces, opening, shared), np.insert(rows, opening, rows[opening]))


def _bundles(
    table: np.ndarray, kept: np.ndarray, task: str, seq_len: int, pack: Packer
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split each group into bundles that fit a row. Returns examples, the bundle of each, and each bundle's trunk."""
    groups, trunks = table["group"][kept], table["group_trunk"][kept].astype(np.int64)
    if task == "reward":
        # A trunk shared with other records can be shorter than a pair's own, and the pair then too long for a row.
        records, own = kept - table["part"][kept], table["trunk"][kept]
        needs = row_needs(table, task)[kept] + np.where(table["part"][kept] > 0, own - trunks, 0)
        apart = np.isin(records, records[needs > seq_len])
        groups, trunks = np.where(apart, 2 * records + 1, 2 * groups), np.where(apart, own, trunks)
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
        if task == "reward":
            within[span], again = _split_pairs(branches[span], table["part"][members[span]], room)
            repeats += [(start + chosen, bundle) for chosen, bundle in again]
        else:
            within[span] = pack(branches[span], room)
    copies, into = np.array(repeats, np.int64).reshape(-1, 2).T
    index, within = np.concatenate([np.arange(len(members)), copies]), np.concatenate([within, into])
    order = np.lexsort((index, within, bundles[index]))
    index, within = index[order], within[order]
    opens = (np.diff(bundles[index], prepend=-1) != 0) | (np.diff(within, prepend=-1) != 0)
    return members[index], np.cumsum(opens) - 1, trunks[index][opens]


def _split_pairs(branches: np.ndarray, parts: np.ndarray, capacity: int) -> tuple[list[int], list[tuple[int, int]]]:
    """Each branch's bundle, and the chosen answers to repeat in later bundles: a pair never spans rows."""
    lengths, bundles, repeats = branches.tolist(), [], []
    bundle, room, chosen = 0, capacity, 0
    for at, part in enumerate(parts.tolist()):
        chosen = chosen if part else at
        if lengths[at] + (0 if part else lengths[at + 1]) > room:
            bundle, room = bundle + 1, capacity
            if part:
                repeats.append((chosen, bundle))
                room -= lengths[chosen]
        room -= lengths[at]
        bundles.append(bundle)
    return bundles, repeats


def plan_documents(
    table: np.ndarray,
    kept: np.ndarray,
    seq_len: int,
    stride: int | None,
    *,
    packing: bool,
    begin: int | None = None,
    more: bool = False,
) -> Rows:
    """Join the documents, or without `packing` take each alone, and cut a row every `stride` tokens.

    A piece's last token predicts the next one of its document, though that lies in another row. Where rows overlap,
    the repeated tokens are only context. `begin` goes on from an earlier call, whose next row began at that token.
    With `more`, documents are yet to come, and a last row that is not full waits for them.
    """
    stride = stride or seq_len
    ends = np.cumsum(table["length"][kept], dtype=np.int64)
    starts = ends - table["length"][kept]
    run_starts, run_ends = (starts[:1].copy(), ends[-1:]) if packing else (starts, ends)
    if begin is not None:
        run_starts[:1] = begin
    counts = (whole_rows if more else document_rows)(run_ends - run_starts, seq_len, stride)
    runs, nth = _expand(counts)
    low = run_starts[runs] + nth * stride
    high = np.minimum(low + seq_len, run_ends[runs])
    fresh = np.where((nth > 0) | (begin is not None), low + seq_len - stride, low)

    first = np.searchsorted(ends, fresh, side="right")
    rows, nth = _expand(np.maximum(0, np.searchsorted(starts, high) - first))
    documents = first[rows] + nth
    start, stop = np.maximum(low[rows], starts[documents]), np.minimum(high[rows], ends[documents])
    new = np.maximum(fresh[rows], start)
    pieces = np.zeros(len(rows), PIECE)
    pieces["example"], pieces["seen"] = kept[documents], new - start
    pieces["start"], pieces["stop"] = start - starts[documents], stop - starts[documents]
    pieces["targets"] = np.minimum(stop, ends[documents] - 1) - new
    useful = np.bincount(rows, pieces["targets"])[rows] > 0
    return _rows(pieces[useful], rows[useful])


def document_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    """The last token predicts nothing, so it alone never makes a row."""
    return 1 + np.maximum(0, -(-(tokens - 1 - seq_len) // stride))


def whole_rows(tokens: Any, seq_len: int, stride: int) -> Any:
    return np.maximum(0, (tokens - seq_len) // stride + 1)


def _expand(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """[2, 3] -> [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]


def _rows(pieces: np.ndarray, rows: np.ndarray) -> Rows:
    return Rows(pieces, np.append(np.flatnonzero(np.diff(rows, prepend=-1)), len(rows)))
