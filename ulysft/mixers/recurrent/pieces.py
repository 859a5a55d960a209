"""Cuts a micro-batch's segments into pieces, and puts pieces that do not depend on each other into one call."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ulysft.batch import Segment

Index = slice | Tensor


@dataclass(frozen=True, eq=False)
class Piece:
    """Tokens that go on from the end of their parent, which is the piece before or a trunk's last."""

    start: int
    length: int
    parent: "Piece | None"

    def history(self, count: int) -> list[int]:
        """The `count` tokens before it in its example, with -1 for those before the example's start."""
        tokens, piece = list[int](), self.parent
        while piece is not None and len(tokens) < count:
            tokens[:0] = range(piece.start, piece.start + piece.length)[len(tokens) - count :]
            piece = piece.parent
        return [-1] * (count - len(tokens)) + tokens


class Sequences(NamedTuple):
    """Independent sequences, laid end to end."""

    lengths: Sequence[int]
    starts: Tensor  # int64 [sequences + 1]
    chunks: Tensor  # int64 [chunks, 2]: each one's sequence, and its number in that

    @classmethod
    def of(cls, lengths: Sequence[int], chunk: int, device: torch.device) -> Self:
        chunks = [(one, number) for one, length in enumerate(lengths) for number in range(-(-length // chunk))]
        return cls(lengths, _upload([0, *accumulate(lengths)], device), _upload(chunks, device))


class Link(NamedTuple):
    """The pieces of a call whose parents are in one earlier call."""

    call: int
    parents: Tensor  # places in the earlier call
    children: Tensor


@dataclass(frozen=True)
class ScanCall:
    """The convolution reads *rows*: for each piece its history, and then its own tokens."""

    sequences: Sequences
    links: Sequence[Link]
    tokens: Index  # in the micro-batch
    rows: Index  # the token of each row
    blank: Tensor  # the rows before an example's start; with any, `rows` is no slice, so they are zeroed in a copy
    own: Index  # the row at which each token's window begins
    firsts: Tensor  # [pieces, history]: each piece's first rows, which are its parent's last
    lasts: Tensor


def group_pieces(segments: Sequence[Segment], piece: int, chunk: int, state: int) -> list[list[Piece]]:
    """The pieces of each call, with parents in earlier calls. No call needs more memory than a full piece does.

    For that, a piece counts in whole chunks, and its states as `state` tokens more. Only neighbours share a call, so
    a state is not held for longer than its descendants take.
    """
    calls: list[list[Piece]] = []
    recent: dict[Piece | None, int] = {}  # the calls of the last `piece` tokens
    first = room = 0
    for one in _cut(segments, piece):
        size = -(-one.length // chunk) * chunk + state
        if size > room:
            recent, first, room = {}, len(calls), piece
        room -= size
        recent[one] = number = recent.get(one.parent, first - 1) + 1
        if number == len(calls):
            calls.append([])
        calls[number].append(one)
    return calls


def borders(groups: Sequence[Sequence[Piece]], room: int, piece: int) -> dict[int, slice]:
    """The calls whose last states are kept, and where among `room` states. Those dearest to recompute come first.

    A chain of short trunks adds up, so that a state is kept for each `piece` tokens along it too.
    """
    parents = {one.parent for group in groups for one in group}
    behind: dict[Piece | None, int] = {None: 0}  # the tokens since the last such state
    costs = {}
    for number, group in enumerate(groups):
        totals = {one: behind[one.parent] + one.length for one in group}
        behind |= {one: total if total < piece else 0 for one, total in totals.items()}
        if needed := [total for one, total in totals.items() if one in parents]:
            costs[number] = sum(needed) / len(needed)
    places, used = {}, 0
    for number in sorted(costs, key=lambda number: -min(piece, costs[number])):
        if (stop := used + len(groups[number])) <= room:
            places[number], used = slice(used, stop), stop
    return places


def index_calls(
    groups: dict[int, Sequence[Piece]], history: int, chunk: int, device: torch.device
) -> dict[int, ScanCall]:
    """A piece whose parent is in none of these groups starts from a state of zeros."""
    places = {piece: (number, place) for number, group in groups.items() for place, piece in enumerate(group)}
    calls = {}
    for number, group in groups.items():
        pairs = defaultdict(list)
        for child, piece in enumerate(group):
            if piece.parent in places:
                call, parent = places[piece.parent]
                pairs[call].append((parent, child))
        lengths = [piece.length for piece in group]
        tokens = [np.arange(piece.start, piece.start + piece.length) for piece in group]
        before = np.array([piece.history(history) for piece in group], dtype=np.int64)
        rows = np.concatenate([part for pair in zip(before, tokens, strict=True) for part in pair])
        starts = np.cumsum([0, *(history + length for length in lengths[:-1])])
        firsts = starts[:, None] + np.arange(history)
        calls[number] = ScanCall(
            sequences=Sequences.of(lengths, chunk, device),
            links=[Link(call, *_upload(np.transpose(both), device)) for call, both in pairs.items()],
            tokens=_index(np.concatenate(tokens), device),
            rows=_index(rows, device) if rows.min() >= 0 else _upload(rows.clip(0), device),
            blank=_upload(np.flatnonzero(rows < 0), device),
            own=_index(np.arange(sum(lengths)) + history * np.repeat(np.arange(len(group)), lengths), device),
            firsts=_upload(firsts, device),
            lasts=_upload(firsts + np.array(lengths)[:, None], device),
        )
    return calls


def _cut(segments: Sequence[Segment], most: int) -> Iterator[Piece]:
    lasts: dict[int | None, Piece | None] = {None: None}
    for index in _small_subtrees_first(segments):
        segment = segments[index]
        last = lasts[segment.trunk]
        for start in range(segment.start, segment.stop, most):
            yield (last := Piece(start, min(most, segment.stop - start), last))
        lasts[index] = last


def _small_subtrees_first(segments: Sequence[Segment]) -> Iterator[int]:
    """A fork's state is held until its last branch starts. With the largest last, at most log2(segments) are held."""
    sizes, branches = [1] * len(segments), defaultdict[int | None, list[int]](list)
    for index in reversed(range(len(segments))):
        branches[trunk := segments[index].trunk].append(index)
        if trunk is not None:
            sizes[trunk] += sizes[index]
    pending = branches[None]
    while pending:
        yield (index := pending.pop())
        pending += sorted(branches[index], key=lambda branch: -sizes[branch])


def _index(places: np.ndarray, device: torch.device) -> Index:
    return slice(int(places[0]), int(places[-1]) + 1) if (np.diff(places) == 1).all() else _upload(places, device)


def _upload(values: Sequence | np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.int64)).to(device, non_blocking=True)
