"""Turns segments into blocks that a kernel can compute without a mask. No block holds a query that sees no key."""

from collections.abc import Iterator, Sequence
from itertools import groupby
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


def plan_blocks(
    segments: Sequence[Segment], spans: Sequence[QuerySpan], window: int | None, *, longest: int, native_window: bool
) -> list[Block]:
    """Blocks, of at most `longest` tokens a side, that cover exactly what each span's tokens attend to.

    For a kernel without `native_window`, a window becomes a chain of triangles, at a cost in proportion to it.
    """
    step = longest if window is None or native_window else min(longest, window)
    triangles: list[Block] = []
    rectangles: dict[range, list[range]] = {}  # keys -> the queries that see all of them
    for segment, own_spans in groupby(spans, lambda span: span.segment):
        own, pieces = segments[segment], [piece for span in own_spans for piece in _pieces(span, step)]
        earlier = list(_by_halves(pieces, own.start)) if window is None else []
        for queries, tokens in pieces:
            triangles.append(Block(queries, tokens, "causal", window if window and window < len(tokens) else None))
            if window is not None:
                earlier += _earlier(queries, range(own.start, tokens.start), 0, window)
            if own.trunk is not None:
                trunk = segments[own.trunk]
                earlier += _earlier(queries, range(trunk.start, trunk.stop), tokens.start - own.start, window)
        for block in earlier:
            if block.shape == "reversed":
                triangles.append(block)
                continue
            seeing = rectangles.setdefault(block.keys, [])
            if seeing and seeing[-1].stop == block.queries.start:  # all branches meet their trunk in one block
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


def _pieces(span: QuerySpan, most: int) -> Iterator[tuple[range, range]]:
    """The span in pieces, each as its rows among the queries and its tokens."""
    return zip(cut(range(span.at, span.at + len(span.tokens)), most), cut(span.tokens, most), strict=True)


def _by_halves(pieces: Sequence[tuple[range, range]], start: int) -> Iterator[Block]:
    """The blocks from each piece to the keys between `start` and itself.

    The later half of the pieces share one block, and so on in each half. A key is then in at most log2(pieces) blocks,
    where a block for each answer of a long chat would read the whole history again for a handful of queries.
    """
    if pieces:
        middle = len(pieces) // 2
        queries, tokens = pieces[middle]
        yield from _by_halves(pieces[:middle], start)
        if start < tokens.start:
            yield Block(range(queries.start, pieces[-1][0].stop), range(start, tokens.start), "full")
        yield from _by_halves(pieces[middle + 1 :], tokens.start)


def _earlier(queries: range, keys: range, gap: int, window: int | None) -> Iterator[Block]:
    """The blocks towards keys that end `gap` positions before the first query."""
    if window is None:
        blocks = [Block(queries, keys, "full")]
    else:
        reach = max(0, window - 1 - gap)  # keys that the first query can see; each later one sees one fewer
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
