"""Plans the recurrent scan: it cuts segments into pieces, and puts pieces that are independent into one kernel call.

A piece starts from the last state of its parent piece, or from zeros if it has none. So nothing passes between packed
examples, and a branch continues its shared prefix.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import accumulate
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from ulysft.batch import Segment

# A slice is used wherever the positions are consecutive, because indexing with one does not copy.
Index = slice | Tensor
# In a piece's history, this marks a position before the start of the example. The convolution reads zeros there.
_BEFORE_START = -1


@dataclass(frozen=True, eq=False)
class Piece:
    """Consecutive tokens of one segment that are scanned together."""

    start: int
    length: int
    parent: "Piece | None"  # The previous piece of the segment, or else the last piece of the segment's parent.

    def history(self, count: int) -> list[int]:
        """Return the positions of the `count` tokens that precede this piece in its example, for the convolution."""
        tokens: list[int] = []
        ancestor = self.parent
        while ancestor is not None and len(tokens) < count:
            missing = count - len(tokens)
            tokens = [*range(ancestor.start, ancestor.start + ancestor.length)[-missing:], *tokens]
            ancestor = ancestor.parent
        return [_BEFORE_START] * (count - len(tokens)) + tokens


class Sequences(NamedTuple):
    """Describes independent sequences that are laid end to end, as flash-linear-attention takes them."""

    lengths: Sequence[int]
    starts: Tensor  # Its `cu_seqlens`, as int64 [sequences + 1].
    host_starts: Tensor  # Its `cu_seqlens_cpu`, which is the same on the host.
    chunks: Tensor  # Its `chunk_indices`, as int64 [chunks, 2]: each chunk's sequence, and its index within that.

    @classmethod
    def of(cls, lengths: Sequence[int], chunk_size: int, device: torch.device) -> Self:
        """Build the indexes on the host, and copy them to the device without waiting."""
        chunks = []
        for sequence, length in enumerate(lengths):
            chunks += [(sequence, chunk) for chunk in range(math.ceil(length / chunk_size))]
        starts = [0, *accumulate(lengths)]
        return cls(lengths, _upload(starts, device), _upload(starts, torch.device("cpu")), _upload(chunks, device))


class Link(NamedTuple):
    """Connects those pieces of a call whose parents are all in the same earlier call to these parents."""

    parent_call: int  # The index of the earlier call.
    parents: Tensor  # The parents' indexes among the pieces of the earlier call.
    children: Tensor  # The children's indexes among the pieces of their own call.


@dataclass(frozen=True)
class ScanCall:
    """The indexes for one call of the convolution and the rule, all on the device.

    The convolution reads a gathered copy of its input, whose entries are called rows here. For each piece, the rows
    are first its history, the `kernel size - 1` tokens before it, and then its own tokens.
    """

    sequences: Sequences  # The pieces, as the rule takes them.
    links: Sequence[Link]
    tokens: Index  # The positions of the pieces' tokens in the micro-batch.
    row_tokens: Index  # The position in the micro-batch of each row's token.
    # The rows before an example's start. If there are any, `row_tokens` is a tensor, so they are zeroed in a copy.
    zero_rows: Tensor
    window_starts: Index  # For each of `tokens`, the row at which its window of the convolution begins.
    history_rows: Tensor  # Each piece's first rows, as [pieces, history]. They repeat its parent's `last_rows`.
    last_rows: Tensor  # Each piece's last rows, as [pieces, history].

    @property
    def piece_count(self) -> int:
        return len(self.sequences.lengths)

    @property
    def history_length(self) -> int:
        return self.history_rows.shape[1]


def group_pieces(
    segments: Sequence[Segment], piece_length: int, chunk_size: int, state_tokens: int
) -> list[list[Piece]]:
    """Cut the segments into pieces of at most `piece_length` tokens, and return the pieces of each call.

    Every piece's parent is in an earlier call. No call needs more memory than one full piece does. To ensure that, a
    piece is counted in whole chunks, and its states as `state_tokens` more tokens. Only neighboring pieces share a
    call, so that a state is not held for longer than its descendants take.
    """
    calls: list[list[Piece]] = []
    # Pieces are taken in batches that fit the budget of one full piece. A batch has one call for each generation.
    call_in_batch: dict[Piece, int] = {}
    first_call_of_batch = 0
    budget = 0
    for piece in _cut_into_pieces(segments, piece_length):
        cost = math.ceil(piece.length / chunk_size) * chunk_size + state_tokens
        if cost > budget:
            call_in_batch = {}
            first_call_of_batch = len(calls)
            budget = piece_length
        budget -= cost
        call_index = call_in_batch[piece.parent] + 1 if piece.parent in call_in_batch else first_call_of_batch
        call_in_batch[piece] = call_index
        if call_index == len(calls):
            calls.append([])
        calls[call_index].append(piece)
    return calls


def choose_saved_states(groups: Sequence[Sequence[Piece]], capacity: int, piece_length: int) -> dict[int, slice]:
    """Choose the calls whose last states the forward pass saves. The backward pass recomputes the other states.

    `groups` has the pieces of each call, and there is room for `capacity` states. The calls that would be the most
    expensive to recompute are chosen first. The result maps each chosen call to its slots among the saved states.
    """
    costs = _recompute_costs(groups, piece_length)
    slots = {}
    used = 0
    for call_index in sorted(costs, key=lambda index: -min(piece_length, costs[index])):
        stop = used + len(groups[call_index])
        if stop <= capacity:
            slots[call_index] = slice(used, stop)
            used = stop
    return slots


def _recompute_costs(groups: Sequence[Sequence[Piece]], piece_length: int) -> dict[int, float]:
    """For each call whose last states are read, return the mean number of tokens that it takes to recompute one.

    The cost adds up along a chain of short pieces, and starts again from zero once it has reached `piece_length`. So a
    state is saved for about every `piece_length` tokens of such a chain too.
    """
    parents = {piece.parent for group in groups for piece in group}
    tokens_since_saved: dict[Piece | None, int] = {None: 0}
    costs = {}
    for call_index, group in enumerate(groups):
        parent_costs = []
        for piece in group:
            cost = tokens_since_saved[piece.parent] + piece.length
            tokens_since_saved[piece] = cost if cost < piece_length else 0
            if piece in parents:
                parent_costs.append(cost)
        if parent_costs:
            costs[call_index] = sum(parent_costs) / len(parent_costs)
    return costs


class _Location(NamedTuple):
    call: int
    index_in_call: int


def index_calls(
    groups: Mapping[int, Sequence[Piece]], history: int, chunk_size: int, device: torch.device
) -> dict[int, ScanCall]:
    """Build the `ScanCall` for each group of pieces. `history` is the convolution's kernel size minus one.

    A piece whose parent is in none of these groups starts from a state of zeros.
    """
    locations = {}
    for call_index, group in groups.items():
        for index, piece in enumerate(group):
            locations[piece] = _Location(call_index, index)
    # Calls with equal lengths share their tensors. flash-linear-attention remembers what it has derived from a tensor,
    # and waits for the GPU whenever it meets a new one.
    sequences_of = cache(partial(Sequences.of, chunk_size=chunk_size, device=device))
    return {
        index: _make_call(group, sequences_of(tuple(piece.length for piece in group)), locations, history, device)
        for index, group in groups.items()
    }


def _make_call(
    pieces: Sequence[Piece],
    sequences: Sequences,
    locations: Mapping[Piece, _Location],
    history: int,
    device: torch.device,
) -> ScanCall:
    lengths = sequences.lengths
    piece_tokens = [np.arange(piece.start, piece.start + piece.length) for piece in pieces]
    histories = np.array([piece.history(history) for piece in pieces], dtype=np.int64)
    row_tokens = np.concatenate([part for parts in zip(histories, piece_tokens, strict=True) for part in parts])
    zero_rows = np.flatnonzero(row_tokens == _BEFORE_START)

    first_rows = np.cumsum([0, *(history + length for length in lengths[:-1])])
    history_rows = first_rows[:, None] + np.arange(history)
    # A token's window begins at its own index in the call, shifted by the histories of the pieces before its own.
    piece_of_token = np.repeat(np.arange(len(pieces)), lengths)
    window_starts = np.arange(sum(lengths)) + history * piece_of_token
    return ScanCall(
        sequences=sequences,
        links=_links_to_parents(pieces, locations, device),
        tokens=_index(np.concatenate(piece_tokens), device),
        row_tokens=_upload(row_tokens.clip(0), device) if len(zero_rows) else _index(row_tokens, device),
        zero_rows=_upload(zero_rows, device),
        window_starts=_index(window_starts, device),
        history_rows=_upload(history_rows, device),
        last_rows=_upload(history_rows + np.array(lengths)[:, None], device),
    )


def _links_to_parents(
    pieces: Sequence[Piece], locations: Mapping[Piece, _Location], device: torch.device
) -> list[Link]:
    """Return one link for each earlier call that has a parent of these pieces."""
    pairs_by_call = defaultdict(list)
    for child_index, piece in enumerate(pieces):
        if piece.parent is not None and piece.parent in locations:
            parent = locations[piece.parent]
            pairs_by_call[parent.call].append((parent.index_in_call, child_index))
    links = []
    for parent_call, pairs in pairs_by_call.items():
        parents, children = _upload(np.transpose(pairs), device)
        links.append(Link(parent_call, parents, children))
    return links


def _cut_into_pieces(segments: Sequence[Segment], max_length: int) -> Iterator[Piece]:
    """Yield the pieces of all segments in the order in which they are scanned."""
    last_piece_of_segment: dict[int | None, Piece | None] = {None: None}
    for index in _small_subtrees_first(segments):
        segment = segments[index]
        previous = last_piece_of_segment[segment.trunk]
        for start in range(segment.start, segment.stop, max_length):
            piece = Piece(start, min(max_length, segment.stop - start), parent=previous)
            yield piece
            previous = piece
        last_piece_of_segment[index] = previous


def _small_subtrees_first(segments: Sequence[Segment]) -> Iterator[int]:
    """Yield the segments' indexes depth first, with the largest branch of each fork last.

    A fork's state is held until its last branch starts. In this order, at most log2(segments) states are held together.
    """
    subtree_sizes = [1] * len(segments)
    children: dict[int | None, list[int]] = defaultdict(list)
    for index in reversed(range(len(segments))):
        parent = segments[index].trunk
        children[parent].append(index)
        if parent is not None:
            subtree_sizes[parent] += subtree_sizes[index]
    stack = children[None]
    while stack:
        index = stack.pop()
        yield index
        stack += sorted(children[index], key=lambda child: -subtree_sizes[child])


def _index(positions: np.ndarray, device: torch.device) -> Index:
    """Return a slice if the positions are consecutive, and otherwise an index tensor on the device."""
    if (np.diff(positions) == 1).all():
        return slice(int(positions[0]), int(positions[-1]) + 1)
    return _upload(positions, device)


def _upload(values: Sequence | np.ndarray, device: torch.device) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, dtype=np.int64)).to(device, non_blocking=True)
