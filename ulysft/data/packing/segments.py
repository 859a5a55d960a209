"""Turns a row's pieces into its segments and targets. Places count from the row's beginning."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.cache.token_cache import NO_TURN, Tree
from ulysft.data.packing.order import Row
from ulysft.data.packing.rows import BRANCH, TRUNK
from ulysft.tasks import Task


class StoredSegment(NamedTuple):
    """Tokens `start` to `stop` of an example. They predict what follows in that example."""

    example: int
    start: int
    stop: int
    position: int  # of the first
    trunk: int | None


class LaidRow(NamedTuple):
    """The last four are those of a `MicroBatch`."""

    segments: list[StoredSegment]
    examples: list[tuple[int, int]]  # each one's number in the store and its tokens; a chosen one before its rejected
    targets: np.ndarray
    target_examples: np.ndarray
    target_weights: np.ndarray
    example_targets: np.ndarray


def lay_out(row: Row, task: Task) -> LaidRow:
    return _one_level(row, task) if row.store.tree is None else _trees(row, row.store.tree, task)


def _one_level(row: Row, task: Task) -> LaidRow:
    store, segments, examples, targets = row.store, list[StoredSegment](), [], []
    at = trunk = 0
    for example, start, stop, seen, count, kind in row.pieces.tolist():
        trunk = len(segments) if kind == TRUNK else trunk
        position = start if kind == BRANCH else 0  # a document that is cut starts anew; a branch continues
        segments.append(StoredSegment(example, start, stop, position, trunk if kind == BRANCH else None))
        if count:
            examples.append((example, position + stop - start))
        if count and task.has_score_head:
            targets.append(np.array([at + stop - start - 1]))
        elif count:
            begin = max(start + seen, int(store.table["first"][example]) - 1)
            targets.append(np.flatnonzero(store.labels_of(example, begin + 1, stop + 1) != IGNORE) + at + begin - start)
        at += stop - start
    numbers, counts = np.arange(len(examples)), np.array([len(some) for some in targets])
    owners, runs = np.repeat(numbers, counts), np.stack([numbers, counts.cumsum() - counts, counts.cumsum()], 1)
    return LaidRow(segments, examples, np.concatenate(targets), owners, np.ones_like(owners), runs)


@dataclass(eq=False)
class _Node:
    """A segment: tokens `start` to `stop` of `example`, and of all others that pass through it."""

    example: int
    start: int
    stop: int
    parent: "_Node | None"
    children: list["_Node"] = field(default_factory=list)
    size: int = 0  # with its descendants
    number: int = 0
    place: int = 0
    top: "_Node | None" = None  # the first of the ancestors that lie right before it

    def places(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """Where the positions `start` to `stop` of the path to this node lie, from the last run of them back."""
        top = self.top
        while top is not None and start < stop:
            if (low := max(start, top.start)) < stop:
                yield top.place + low - top.start, top.place + stop - top.start
                stop = low
            top = top.parent and top.parent.top


@dataclass
class _Turn:
    before: "_Turn | None"
    places: list[tuple[int, int]]
    example: int  # one that has it
    weight: int = 0
    runs: tuple[tuple[int, int], ...] = ()  # of `targets`, with those of the turns before it


def _trees(row: Row, tree: Tree, task: Task) -> LaidRow:
    pieces = row.pieces
    examples = sorted(pieces[["example", "stop"]].tolist())
    numbers = {example: number for number, (example, _) in enumerate(examples)}
    segments, turns, lasts, tokens = list[StoredSegment](), list[_Turn](), dict[int, _Turn](), 0
    for low, high in pairwise([*np.flatnonzero(pieces["start"] == 0).tolist(), len(pieces)]):
        nodes, leaves = _nodes(pieces[low:high])
        tokens = _place(nodes, segments, tokens)
        found = _turns(tree, leaves, task, row.owners)
        turns += found.values()
        lasts |= {example: found[int(tree.links["last_turn"][example])] for example in leaves}

    changes, owners, covered = np.zeros(tokens + 1, np.int64), np.zeros(tokens, np.int64), 0
    for start, stop, weight, example in sorted((*run, one.weight, one.example) for one in turns for run in one.places):
        changes[start] += weight
        changes[stop] -= weight
        owners[max(start, covered) : stop], covered = numbers[example], max(stop, covered)
    weights = changes.cumsum()
    targets = np.flatnonzero(weights)
    for turn in turns:
        turn.runs = turn.before.runs if turn.before else ()
        for start, stop in targets.searchsorted(turn.places[::-1]).tolist():
            if turn.runs and turn.runs[-1][1] == start:
                turn.runs, start = turn.runs[:-1], turn.runs[-1][0]
            turn.runs += ((start, stop),) * (start < stop)
    runs = [(number, *run) for example, number in numbers.items() for run in lasts[example].runs]
    return LaidRow(
        segments, examples, targets, owners[targets], weights[targets], np.array(runs, np.int64).reshape(-1, 3)
    )


def _nodes(pieces: np.ndarray) -> tuple[list[_Node], dict[int, _Node]]:
    """One tree's nodes, and for each example a leaf on whose path it lies."""
    nodes, path, leaves = list[_Node](), list[_Node](), {}
    for example, shared, length in pieces[["example", "start", "stop"]].tolist():
        if path and shared == path[-1].stop < length:  # it continues the one before it, which is no fork
            path[-1].example, path[-1].stop = example, length
        elif shared < length:
            while path and path[-1].start >= shared:
                path.pop()
            if path and (lower := path[-1]).stop > shared:
                nodes.append(upper := _Node(lower.example, lower.start, shared, lower.parent))
                lower.start, lower.parent, path[-1] = shared, upper, upper
            nodes.append(_Node(example, shared, length, path[-1] if path else None))
            path.append(nodes[-1])
        leaves[example] = path[-1]
    return nodes, leaves


def _place(nodes: list[_Node], segments: list[StoredSegment], at: int) -> int:
    """Append the tree from place `at` on, depth first. Gives the place after it.

    The largest branch follows its trunk, which makes the two one causal block. Any path then has a few such runs only.
    """
    for node in sorted(nodes, key=lambda node: -node.stop):
        node.size += node.stop - node.start
        if node.parent is not None:
            node.parent.size += node.size
            node.parent.children.append(node)
    pending = [node]
    while pending:
        node = pending.pop()
        parent, node.number, node.place = node.parent, len(segments), at
        node.top = parent.top if parent and parent.number + 1 == node.number else node
        trunk = parent.number if parent else None
        segments.append(StoredSegment(node.example, node.start, node.stop, node.start, trunk))
        at += node.stop - node.start
        pending += sorted(node.children, key=lambda child: (child.size, -child.example))
    return at


def _turns(tree: Tree, leaves: dict[int, _Node], task: Task, owners: np.ndarray | None) -> dict[int, _Turn]:
    """The turns of one tree's examples, by their numbers in the store. Each comes after the one before it."""
    found: dict[int, _Turn] = {}
    shift = 0 if task.has_score_head else 1
    for example, leaf in leaves.items():
        new, last = [], int(tree.links["last_turn"][example])
        number = last
        while number != NO_TURN and number not in found:
            new.append(number)
            number = int(tree.turns["previous"][number])
        for number in reversed(new):
            start, stop, before, _ = tree.turns[number].item()
            found[number] = _Turn(found.get(before), [*leaf.places(max(0, start - shift), stop - shift)], example)
        found[last].weight += 1
    for number, turn in reversed(found.items()):
        if turn.before is not None:
            turn.before.weight += turn.weight
        if owners is not None:
            turn.weight = int(owners[number] in leaves)
    return found
