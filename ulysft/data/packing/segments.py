"""Lays a row out: turns its planned pieces into segments and targets.

Every row is a list of prefix trees. An example that shares nothing is a tree of one node, and so is a piece of a cut
document. A shared prefix with its branches is a tree of depth one. An offset counts tokens from the row's beginning.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from ulysft.data.cache.token_cache import NO_TURN, TokenCache, Tree
from ulysft.data.packing.order import Row
from ulysft.data.packing.rows import DOCUMENT_CUT, TREE_EXAMPLE
from ulysft.tasks import Task

Span = tuple[int, int]  # A start and a stop.


class CachedSegment(NamedTuple):
    """A segment, as the tokens `start` to `stop` of a cached example. They predict what follows in that example."""

    example: int
    start: int
    stop: int
    first_position: int
    parent: int | None  # The index of its parent among the row's segments.


class RowExample(NamedTuple):
    example: int  # Its index in the token cache.
    tokens: int  # Its length, including any shared prefix.
    end: int  # The offset after its last token.


class RowLayout(NamedTuple):
    """A row's layout. The last four fields are as in a `MicroBatch` that has only this row."""

    segments: list[CachedSegment]
    examples: list[RowExample]  # A chosen answer comes before its rejected ones.
    targets: np.ndarray
    target_examples: np.ndarray
    target_weights: np.ndarray
    example_targets: np.ndarray


@dataclass(eq=False, slots=True)
class _Node:
    """A node of a prefix tree, which becomes a segment: the tokens `start` to `stop` of all examples that pass it."""

    example: int  # One of those examples.
    start: int
    stop: int
    parent: _Node | None
    # `_place_tree` sets the other fields.
    children: list[_Node] = field(default_factory=list)
    subtree_tokens: int = 0
    segment_index: int = 0
    offset: int = 0
    chain_start: _Node | None = None  # From this ancestor, or itself, the path to the node is contiguous in the row.

    def offsets_of(self, start: int, stop: int) -> list[Span]:
        """Return the spans of the row that hold the tokens `start` to `stop` of the path to this node."""
        spans = []
        chain = self.chain_start
        while chain is not None and start < stop:
            start_in_chain = max(start, chain.start)
            if start_in_chain < stop:
                to_offset = chain.offset - chain.start
                spans.append((start_in_chain + to_offset, stop + to_offset))
                stop = start_in_chain
            chain = chain.parent.chain_start if chain.parent else None
        return spans[::-1]


@dataclass(eq=False, slots=True)
class _Piece:
    """One entry of `Row.pieces`, which is a span of one example, with what the layout finds out about it."""

    example: int
    start: int
    stop: int
    overlap: int
    targets: int
    kind: int
    index: int = -1  # Its index in `RowLayout.examples`. A piece without targets is not listed there.
    last_targets: _TargetGroup | None = None
    end: int = 0  # The offset after its last token.


@dataclass(eq=False, slots=True)
class _TargetGroup:
    """Targets that the same examples supervise. An example's targets are a chain of such groups."""

    spans: list[Span]  # Offsets, ascending.
    example_index: int  # One of those examples, as an index into `RowLayout.examples`.
    weight: int  # How often the targets count in the loss.
    previous: _TargetGroup | None = None
    # Where the targets of this group, and of all groups before it, are in `RowLayout.targets`.
    ranges: list[Span] = field(default_factory=list)


def lay_out(row: Row, task: Task) -> RowLayout:
    """Lay a row out. This reads no tokens, and labels only where they are stored apart from the tokens."""
    cache = row.cache
    pieces = [_Piece(*fields) for fields in row.pieces.tolist()]
    listed_pieces = [piece for piece in pieces if piece.targets]
    has_deep_trees = pieces[0].kind == TREE_EXAMPLE
    if has_deep_trees:  # These pieces are sorted by their tokens, which would part the answers of a pair.
        listed_pieces.sort(key=lambda piece: piece.example)
    for index, piece in enumerate(listed_pieces):
        piece.index = index

    # A label is predicted at the token before it, whereas a score is read at the token itself.
    label_shift = 0 if task.has_score_head else 1
    segments: list[CachedSegment] = []
    groups: list[_TargetGroup] = []
    offset = 0
    for tree_pieces in _split_into_trees(pieces):
        nodes, leaves = _build_tree(tree_pieces)
        offset = _place_tree(nodes, segments, offset, largest_first=has_deep_trees)
        for piece, leaf in leaves.items():
            ((_, piece.end),) = leaf.offsets_of(piece.stop - 1, piece.stop)
        if cache.tree is None:
            groups += _targets_by_example(cache, leaves, label_shift)
        else:
            groups += _targets_by_turn(cache.tree, leaves, label_shift, row.owners)

    targets, target_examples, target_weights = _merge_targets(groups)
    example_targets = _example_ranges(listed_pieces, groups, targets)
    examples = [
        RowExample(piece.example, piece.stop - piece.start if piece.kind == DOCUMENT_CUT else piece.stop, piece.end)
        for piece in listed_pieces
    ]
    return RowLayout(segments, examples, targets, target_examples, target_weights, example_targets)


def _split_into_trees(pieces: list[_Piece]) -> Iterator[list[_Piece]]:
    """Yield the pieces of each tree. A tree begins at a piece that shares nothing with the piece before it."""
    tree_pieces: list[_Piece] = []
    for piece in pieces:
        if tree_pieces and (piece.start == 0 or piece.kind == DOCUMENT_CUT):
            yield tree_pieces
            tree_pieces = []
        tree_pieces.append(piece)
    yield tree_pieces


def _build_tree(pieces: list[_Piece]) -> tuple[list[_Node], dict[_Piece, _Node]]:
    """Return the nodes of one tree, and for each piece a leaf on whose path its example lies."""
    nodes: list[_Node] = []
    leaves: dict[_Piece, _Node] = {}
    path: list[_Node] = []  # From the root to the leaf of the latest piece.
    for piece in pieces:
        if path and piece.start == path[-1].stop < piece.stop:
            # The piece continues the one before it. That is no fork, so the leaf just grows.
            path[-1].example = piece.example
            path[-1].stop = piece.stop
        elif piece.start < piece.stop:
            while path and path[-1].start >= piece.start:
                path.pop()
            if path and path[-1].stop > piece.start:
                # The fork lies inside a node, whose tokens before the fork become a new parent.
                forked = path.pop()
                forked.parent = _Node(forked.example, forked.start, piece.start, forked.parent)
                forked.start = piece.start
                nodes.append(forked.parent)
                path.append(forked.parent)
            leaf = _Node(piece.example, piece.start, piece.stop, path[-1] if path else None)
            nodes.append(leaf)
            path.append(leaf)
        leaves[piece] = path[-1]
    return nodes, leaves


def _place_tree(nodes: list[_Node], segments: list[CachedSegment], offset: int, *, largest_first: bool) -> int:
    """Append a tree's nodes to `segments`, depth first from `offset` on, and return the offset after them.

    Branches come in file order, or with `largest_first` by their size. A parent and the branch that follows it are one
    causal block, so with the largest there, any path of a deep tree consists of only a few contiguous spans.
    """
    children_first = sorted(nodes, key=lambda node: -node.stop)
    for node in children_first:
        node.subtree_tokens += node.stop - node.start
        if node.parent is not None:
            node.parent.subtree_tokens += node.subtree_tokens
            node.parent.children.append(node)

    root = children_first[-1]
    stack = [root]
    while stack:
        node = stack.pop()
        parent = node.parent
        node.segment_index = len(segments)
        node.offset = offset
        node.chain_start = node
        if parent is not None and parent.segment_index + 1 == node.segment_index:
            node.chain_start = parent.chain_start
        first_position = node.start - root.start  # The positions of a cut document start again from 0.
        parent_index = None if parent is None else parent.segment_index
        segments.append(CachedSegment(node.example, node.start, node.stop, first_position, parent_index))
        offset += node.stop - node.start
        if node.children:
            node.children.sort(key=lambda child: (-child.subtree_tokens if largest_first else 0, child.example))
            stack += reversed(node.children)
    return offset


def _targets_by_example(cache: TokenCache, leaves: dict[_Piece, _Node], label_shift: int) -> list[_TargetGroup]:
    """Make a group of each piece's targets, for a cache that stores the labels of each example by themselves."""
    groups = []
    for piece, leaf in leaves.items():
        if not piece.targets:
            continue
        first_target = piece.start + piece.overlap if piece.kind == DOCUMENT_CUT else 0
        spans = []
        for start, stop in cache.supervised_spans(piece.example):
            spans += leaf.offsets_of(max(start - label_shift, first_target), min(stop - label_shift, piece.stop))
        piece.last_targets = _TargetGroup(spans, piece.index, weight=1)
        groups.append(piece.last_targets)
    return groups


def _targets_by_turn(
    tree: Tree, leaves: dict[_Piece, _Node], label_shift: int, owners: np.ndarray | None
) -> list[_TargetGroup]:
    """Make a group of each turn that the examples of one tree have. A group comes after its `previous` one.

    A turn counts once for each example that has it. With `owners` it counts just once, in the tree of its owner.
    """
    groups: dict[int, _TargetGroup] = {}
    for piece, leaf in leaves.items():
        last_turn = int(tree.links["last_turn"][piece.example])
        new_turns = []
        turn = last_turn
        while turn != NO_TURN and turn not in groups:
            new_turns.append(turn)
            turn = int(tree.turns["previous"][turn])
        for turn in reversed(new_turns):
            start, stop, previous, _ = tree.turns[turn].item()
            spans = leaf.offsets_of(max(0, start - label_shift), stop - label_shift)
            groups[turn] = _TargetGroup(spans, piece.index, weight=0, previous=groups.get(previous))
        piece.last_targets = groups[last_turn]
        piece.last_targets.weight += 1

    if owners is None:
        for group in reversed(groups.values()):
            if group.previous is not None:
                group.previous.weight += group.weight
    else:
        examples = {piece.example for piece in leaves}
        for turn, group in groups.items():
            group.weight = 1 if owners[turn] in examples else 0
    return list(groups.values())


def _merge_targets(groups: list[_TargetGroup]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the offsets of the row's targets, an example that has each, and their weights.

    Spans overlap where turns begin alike, and there the weights add up. The work is done on the intervals between the
    spans' edges, so that its cost does not grow with the tokens that are not targets.
    """
    spans = [(start, stop, group.weight, group.example_index) for group in groups for start, stop in group.spans]
    starts, stops, weights, examples = np.array(sorted(spans), np.int64).reshape(-1, 4).T
    edges = np.union1d(starts, stops)
    weight_changes = np.zeros(len(edges), np.int64)
    np.add.at(weight_changes, edges.searchsorted(starts), weights)
    np.subtract.at(weight_changes, edges.searchsorted(stops), weights)
    interval_weights = weight_changes.cumsum()

    intervals = np.flatnonzero(interval_weights)
    interval_starts = edges[intervals]
    lengths = edges[intervals + 1] - interval_starts
    first_covering_span = np.maximum.accumulate(stops).searchsorted(interval_starts, side="right")
    targets_before = lengths.cumsum() - lengths
    targets = np.arange(lengths.sum()) + np.repeat(interval_starts - targets_before, lengths)
    return targets, np.repeat(examples[first_covering_span], lengths), np.repeat(interval_weights[intervals], lengths)


def _example_ranges(listed_pieces: list[_Piece], groups: list[_TargetGroup], targets: np.ndarray) -> np.ndarray:
    """Return an (example, start, stop) for each unbroken range of `targets` that an example has."""
    # Each span of offsets is a range of `targets`. Searching for all of them at once is far quicker than one by one.
    spans = [span for group in groups for span in group.spans]
    range_starts = targets.searchsorted([start for start, _ in spans]).tolist()
    range_stops = targets.searchsorted([stop for _, stop in spans]).tolist()
    span_ranges = zip(range_starts, range_stops, strict=True)
    for group in groups:
        if group.previous is not None:
            group.ranges = group.previous.ranges.copy()
        for _ in group.spans:
            start, stop = next(span_ranges)
            if group.ranges and group.ranges[-1][1] == start:
                start, _ = group.ranges.pop()
            if start < stop:
                group.ranges.append((start, stop))

    example_ranges = []
    for piece in listed_pieces:
        assert piece.last_targets is not None
        example_ranges += [(piece.index, start, stop) for start, stop in piece.last_targets.ranges]
    return np.array(example_ranges, np.int64).reshape(-1, 3)
