"""Turns segments into blocks that a kernel can compute without a mask. No block holds a query that sees no key."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ulysft.batch import Segment

Shape = Literal["full", "causal", "reversed"]


class Block(NamedTuple):
    """`full`: every query sees every key. `causal`: a square in which query i sees keys up to i, and only the last
    `window` of them if that is set. `reversed`: a square in which query i sees keys from i on.

    Triangles are always square, because kernels disagree on how to align any other.
    """

    queries: range
    keys: range
    shape: Shape
    window: int | None = None


class QuerySpan(NamedTuple):
    """Consecutive tokens of one segment whose attention is wanted. `at` is the first one's row among the queries."""

    segment: int
    tokens: range
    at: int


def whole_spans(segments: Sequence[Segment]) -> list[QuerySpan]:
    return [QuerySpan(index, range(one.start, one.stop), one.start) for index, one in enumerate(segments)]


def target_spans(segments: Sequence[Segment], targets: Sequence[int], bridge: int = 16) -> list[QuerySpan]:
    """Spans that cover the ascending `targets`, with their queries laid end to end.

    A gap of up to `bridge` tokens is computed too: that costs less than two more blocks.
    """
    found: list[list[int]] = []
    segment = 0
    for target in targets:
        while target >= segments[segment].stop:
            segment += 1
        if found and found[-1][0] == segment and target - found[-1][2] <= bridge:
            found[-1][2] = target + 1
        else:
            found.append([segment, target, target + 1])
    spans, at = [], 0
    for segment, start, stop in found:
        spans.append(QuerySpan(segment, range(start, stop), at))
        at += stop - start
    return spans


def lineage(segments: Sequence[Segment], index: int | None) -> list[int]:
    """The tokens from the root of a segment's tree to its own last."""
    chain = []
    while index is not None:
        chain.append(segments[index])
        index = segments[index].trunk
    return [token for one in reversed(chain) for token in range(one.start, one.stop)]


def plan_blocks(
    segments: Sequence[Segment], spans: Sequence[QuerySpan], window: int | None, *, longest: int, native_window: bool
) -> list[Block]:
    """Blocks, of at most `longest` tokens a side, that cover exactly what each span's tokens attend to.

    For a kernel without `native_window`, a window becomes a chain of triangles, at a cost in proportion to it.
    """
    step = longest if window is None or native_window else min(longest, window)
    paths = _paths(segments, spans)
    triangles: list[Block] = []
    earlier = list(_to_ancestors(paths)) if window is None else []
    for path in paths:
        pieces = [
            piece for rows, tokens in path.spans for piece in zip(cut(rows, step), cut(tokens, step), strict=True)
        ]
        if window is None:
            earlier += _by_halves([(queries, tokens.start) for queries, tokens in pieces], path.start)
        for queries, tokens in pieces:
            triangles.append(Block(queries, tokens, "causal", window if window and window < len(tokens) else None))
            if window is not None:
                earlier += _within_window(queries, path, tokens.start, window)

    rectangles: dict[range, list[range]] = {}  # keys -> the queries that see all of them
    for block in earlier:
        if block.shape == "reversed":
            triangles.append(block)
            continue
        seeing = rectangles.setdefault(block.keys, [])
        if seeing and seeing[-1].stop == block.queries.start:
            seeing[-1] = range(seeing[-1].start, block.queries.stop)
        else:
            seeing.append(block.queries)
    return triangles + [
        Block(queries, some_keys, "full")
        for keys, seeing in rectangles.items()
        for all_queries in seeing
        for queries in cut(all_queries, longest)
        for some_keys in cut(keys, longest)
    ]


@dataclass(eq=False)
class _Path:
    """Adjacent segments, each the trunk of the next. They are one causal run, however many branches leave it."""

    start: int
    parent: "_Path | None"
    fork: int  # it sees the parent's tokens before this one
    spans: list[tuple[range, range]] = field(default_factory=list)  # its queries' rows, and their tokens


def _paths(segments: Sequence[Segment], spans: Sequence[QuerySpan]) -> list[_Path]:
    """Only trunks are joined: a leaf is most often short, and shares its calls with the other leaves."""
    trunks, owners = {one.trunk for one in segments}, list[_Path]()
    for index, one in enumerate(segments):
        if one.trunk is None:
            owners.append(_Path(one.start, None, 0))
        elif index in trunks and segments[one.trunk].stop == one.start:
            owners.append(owners[one.trunk])
        else:
            owners.append(_Path(one.start, owners[one.trunk], segments[one.trunk].stop))
    for segment, tokens, at in spans:
        own, rows = owners[segment].spans, range(at, at + len(tokens))
        if own and own[-1][1].stop == tokens.start:
            own[-1] = _hull(own[-1][0], rows), _hull(own[-1][1], tokens)
        else:
            own.append((rows, tokens))
    return list(dict.fromkeys(owners))


def _to_ancestors(paths: Sequence[_Path]) -> Iterator[Block]:
    """Depth first, all that descends from a fork is one run of queries, and lies beside that of the next fork."""
    forks: dict[_Path | None, dict[int, range]] = defaultdict(dict)
    for path in reversed(paths):
        below = forks.pop(path, {})
        yield from _by_halves([(below[fork], fork) for fork in sorted(below)], path.start)
        if queries := [*(rows for rows, _ in path.spans), *below.values()]:
            beside = forks[path.parent]
            beside[path.fork] = _hull(*queries, beside.get(path.fork, queries[0]))


def _by_halves(steps: Sequence[tuple[range, int]], start: int) -> Iterator[Block]:
    """The blocks from adjacent runs of queries to the keys between `start` and each one's ascending stop.

    The later half of the steps share one block, and so on in each half. A key is then in at most log2(steps) blocks,
    where a block for each answer of a long chat would read the whole history again for a handful of queries.
    """
    if steps:
        middle = len(steps) // 2
        queries, stop = steps[middle]
        yield from _by_halves(steps[:middle], start)
        if start < stop:
            yield Block(_hull(queries, steps[-1][0]), range(start, stop), "full")
        yield from _by_halves(steps[middle + 1 :], stop)


def _hull(*ranges: range) -> range:
    return range(min(one.start for one in ranges), max(one.stop for one in ranges))


def _within_window(queries: range, path: _Path | None, stop: int, window: int) -> Iterator[Block]:
    """The blocks towards the tokens before `stop` of the path, and on through its ancestors."""
    gap = 0
    while path is not None and gap < window - 1:
        yield from _earlier(queries, range(path.start, stop), gap, window)
        gap, stop, path = gap + stop - path.start, path.fork, path.parent


def _earlier(queries: range, keys: range, gap: int, window: int) -> Iterator[Block]:
    """The blocks towards keys that end `gap` positions before the first query."""
    reach = window - 1 - gap  # keys that the first query can see; each later one sees one fewer
    queries = queries[:reach]
    common = min(len(keys), reach - len(queries))
    side = min(len(keys) - common, len(queries))
    edge = keys[len(keys) - common - side : len(keys) - common]
    blocks = [
        Block(queries, keys[len(keys) - common :], "full"),
        Block(queries[: len(queries) - side], edge, "full"),
        Block(queries[len(queries) - side :], edge, "reversed"),
    ]
    return (block for block in blocks if block.queries and block.keys)


def cut(whole: range, most: int) -> Iterator[range]:
    return (whole[start : start + most] for start in range(0, len(whole), most))
