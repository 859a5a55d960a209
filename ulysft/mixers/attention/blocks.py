"""Turns a micro-batch's segments into blocks: rectangles and triangles of (query, key) pairs that need no mask tensor.

Together the blocks cover each pair that attention should see exactly once. No block has a query that sees no key.

Keys are numbered by their token's position in the micro-batch. Queries are numbered by their row in the tensor of
queries, which is different wherever only some tokens are queries, as in the last layer.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ulysft.batch import Segment

Mask = Literal["full", "causal", "reversed"]


class Block(NamedTuple):
    """A range of queries, a range of keys, and the mask that says which of those keys each query sees.

    - `full`: every query sees every key.
    - `causal`: a square in which query i sees the keys up to i, or only the last `window` of them if that is set.
    - `reversed`: a square in which query i sees the keys from i on. This is the far edge of a sliding window.

    Triangles are always square, because kernels disagree on how to align any other.
    """

    queries: range
    keys: range
    mask: Mask
    window: int | None = None


class QuerySpan(NamedTuple):
    """Consecutive tokens of one segment whose attention output is needed."""

    segment: int  # An index into the micro-batch's segments.
    tokens: range
    first_row: int  # The row of the first token in the tensor of queries.

    @property
    def rows(self) -> range:
        """The rows of these tokens in the tensor of queries."""
        return range(self.first_row, self.first_row + len(self.tokens))


def all_token_spans(segments: Sequence[Segment]) -> list[QuerySpan]:
    """Return the spans that make every token a query, at the row of its own position."""
    return [
        QuerySpan(index, range(segment.start, segment.stop), segment.start) for index, segment in enumerate(segments)
    ]


def target_spans(segments: Sequence[Segment], targets: Sequence[int], bridge: int = 16) -> list[QuerySpan]:
    """Return spans that cover the ascending `targets`, with their queries laid end to end.

    A gap of up to `bridge` tokens between two targets is computed too, since that costs less than two more blocks.
    """
    # This loop runs once for each target, so it extends a plain list of stops and makes the spans afterwards.
    span_segments: list[int] = []
    starts: list[int] = []
    stops: list[int] = []
    segment = 0
    for target in targets:
        while target >= segments[segment].stop:
            segment += 1
        if stops and span_segments[-1] == segment and target - stops[-1] <= bridge:
            stops[-1] = target + 1
        else:
            span_segments.append(segment)
            starts.append(target)
            stops.append(target + 1)

    spans = []
    first_row = 0
    for segment, start, stop in zip(span_segments, starts, stops, strict=True):
        spans.append(QuerySpan(segment, range(start, stop), first_row))
        first_row += stop - start
    return spans


def tokens_from_root(segments: Sequence[Segment], index: int | None) -> list[int]:
    """Return the token positions of segment `index` and all its ancestors, root first. None gives an empty list."""
    chain = []
    while index is not None:
        chain.append(segments[index])
        index = segments[index].trunk
    return [token for segment in reversed(chain) for token in range(segment.start, segment.stop)]


def split_range(values: range, max_length: int) -> Iterator[range]:
    """Split a range into consecutive parts of `max_length`. The last may be shorter."""
    return (values[start : start + max_length] for start in range(0, len(values), max_length))


class _Queries(NamedTuple):
    """Consecutive queries of one path: their rows in the tensor of queries, and their tokens."""

    rows: range
    tokens: range


@dataclass(eq=False)
class _Path:
    """Adjacent segments of which each is the parent of the next.

    Their tokens attend like one causal sequence, however many branches fork from them.
    """

    start: int  # The position of its first token.
    parent: "_Path | None"
    fork: int  # The path sees the parent path's tokens before this position.
    queries: list[_Queries] = field(default_factory=list)


class _Step(NamedTuple):
    """One step of a staircase: these queries see all keys from the staircase's start up to `key_stop`."""

    queries: range
    key_stop: int


def plan_blocks(
    segments: Sequence[Segment], spans: Sequence[QuerySpan], window: int | None, *, longest: int, native_window: bool
) -> list[Block]:
    """Return blocks, of at most `longest` tokens a side, that cover exactly what the spans' tokens attend to.

    `native_window` says that the kernel can apply a sliding window itself. Otherwise a window becomes a chain of
    triangles, at a cost in proportion to the window.
    """
    longest_triangle = longest if window is None or native_window else min(longest, window)
    paths = _join_into_paths(segments, spans)
    diagonal: list[Block] = []  # From each range of queries to its own tokens.
    off_diagonal: list[Block] = []  # From each range of queries to the tokens before it.
    if window is None:
        off_diagonal += _blocks_to_ancestors(paths)
    for path in paths:
        parts = _split_queries(path.queries, longest_triangle)
        for rows, tokens in parts:
            window_cuts_triangle = window and window < len(tokens)
            diagonal.append(Block(rows, tokens, "causal", window if window_cuts_triangle else None))
        if window is None:
            off_diagonal += _staircase_blocks([_Step(rows, tokens.start) for rows, tokens in parts], path.start)
        else:
            for rows, tokens in parts:
                off_diagonal += _window_blocks(rows, path, tokens.start, window)

    reversed_triangles = [block for block in off_diagonal if block.mask == "reversed"]
    rectangles = _merge_rectangles([block for block in off_diagonal if block.mask == "full"])
    return [*diagonal, *reversed_triangles, *_split_rectangles(rectangles, longest)]


def _join_into_paths(segments: Sequence[Segment], spans: Sequence[QuerySpan]) -> list[_Path]:
    """Join the segments into paths, in depth-first order, and give each path its queries.

    Only a segment that has children is joined to its parent. A leaf is usually short, and is better off sharing its
    kernel calls with the other leaves.
    """
    parents = {segment.trunk for segment in segments}
    path_of_segment: list[_Path] = []
    for index, segment in enumerate(segments):
        parent = segment.trunk
        if parent is None:
            path = _Path(segment.start, parent=None, fork=0)
        elif index in parents and segments[parent].stop == segment.start:
            path = path_of_segment[parent]
        else:
            path = _Path(segment.start, parent=path_of_segment[parent], fork=segments[parent].stop)
        path_of_segment.append(path)

    for span in spans:
        queries = path_of_segment[span.segment].queries
        if queries and queries[-1].tokens.stop == span.tokens.start:
            queries[-1] = _Queries(_hull(queries[-1].rows, span.rows), _hull(queries[-1].tokens, span.tokens))
        else:
            queries.append(_Queries(span.rows, span.tokens))
    return list(dict.fromkeys(path_of_segment))


def _split_queries(queries: Sequence[_Queries], max_length: int) -> list[_Queries]:
    parts: list[_Queries] = []
    for rows, tokens in queries:
        parts += map(_Queries, split_range(rows, max_length), split_range(tokens, max_length))
    return parts


def _blocks_to_ancestors(paths: Sequence[_Path]) -> Iterator[Block]:
    """Yield the rectangles from the queries of each path to the tokens of its ancestor paths.

    Trees are laid out depth first. So the queries of all that descends from one fork are a single range of rows, and
    that range is adjacent to the range of the path's next fork. In segments that are cut into chunks, the trees of
    later chunks may lie within that range, and their rows are left out again.
    """
    tree_rows = _rows_of_trees(paths)
    # For each path and each position at which it forks, this holds the rows of all queries that descend from there.
    rows_by_fork: dict[_Path | None, dict[int, range]] = defaultdict(dict)
    for path in reversed(paths):  # Children come before their parents.
        descendants = rows_by_fork.pop(path, {})
        steps = [_Step(descendants[fork], fork) for fork in sorted(descendants)]
        for block in _staircase_blocks(steps, path.start):
            for rows in _overlaps(block.queries, tree_rows[path]):
                yield block._replace(queries=rows)

        subtree_rows = [queries.rows for queries in path.queries] + list(descendants.values())
        if subtree_rows:
            parent_forks = rows_by_fork[path.parent]
            if path.fork in parent_forks:  # A sibling leaves the parent at the same position.
                subtree_rows.append(parent_forks[path.fork])
            parent_forks[path.fork] = _hull(*subtree_rows)


def _rows_of_trees(paths: Sequence[_Path]) -> dict[_Path, list[range]]:
    """Return, for each path, the rows of all queries in its tree, as the fewest ascending ranges."""
    tree_rows: dict[_Path, list[range]] = {}
    for path in paths:
        row_ranges = [] if path.parent is None else tree_rows[path.parent]  # All paths of a tree share one list.
        tree_rows[path] = row_ranges
        for rows, _ in path.queries:
            if row_ranges and row_ranges[-1].stop == rows.start:
                row_ranges[-1] = _hull(row_ranges[-1], rows)
            else:
                row_ranges.append(rows)
    return tree_rows


def _overlaps(rows: range, ascending_ranges: Sequence[range]) -> list[range]:
    """Return the parts of `rows` that are in any of the ranges."""
    first = bisect_right(ascending_ranges, rows.start, key=lambda part: part.stop)
    stop = bisect_left(ascending_ranges, rows.stop, key=lambda part: part.start)
    return [range(max(part.start, rows.start), min(part.stop, rows.stop)) for part in ascending_ranges[first:stop]]


def _staircase_blocks(steps: Sequence[_Step], key_start: int) -> Iterator[Block]:
    """Cover a staircase with rectangles. The steps have adjacent queries, and are sorted by ascending `key_stop`.

    The later half of the steps share one rectangle, and the same is done again within each half. A key is then in at
    most log2(steps) blocks. One block for each step would be much slower in a long chat, since it would read the full
    history again for the few queries of each answer.
    """
    if not steps:
        return
    middle = len(steps) // 2
    queries, key_stop = steps[middle]
    yield from _staircase_blocks(steps[:middle], key_start)
    if key_start < key_stop:
        yield Block(_hull(queries, steps[-1].queries), range(key_start, key_stop), "full")
    yield from _staircase_blocks(steps[middle + 1 :], key_stop)


def _window_blocks(queries: range, path: _Path | None, key_stop: int, window: int) -> Iterator[Block]:
    """Yield the blocks from queries to the earlier keys in their window.

    Those keys are the path's tokens before `key_stop`, and then those of its ancestors, as far as the window reaches.
    """
    gap = 0  # The number of keys between the current path's keys and the first query.
    while path is not None and gap < window - 1:
        yield from _window_blocks_to_keys(queries, range(path.start, key_stop), gap, window)
        gap += key_stop - path.start
        key_stop = path.fork
        path = path.parent


def _window_blocks_to_keys(queries: range, keys: range, gap: int, window: int) -> list[Block]:
    """Return the blocks from queries to those of `keys` that are in their window.

    The keys end `gap` positions before the first query. The last keys are seen by all queries that reach them at all.
    Before those comes the window's edge, of which each later query sees one key fewer.
    """
    reach = window - 1 - gap  # The number of keys that the first query can see.
    queries = queries[:reach]
    common_count = min(len(keys), reach - len(queries))
    edge_count = min(len(keys) - common_count, len(queries))
    common_start = len(keys) - common_count
    edge_keys = keys[common_start - edge_count : common_start]
    # If the keys run out before the window does, the first queries see the full edge.
    triangle_start = len(queries) - edge_count
    blocks = [
        Block(queries, keys[common_start:], "full"),
        Block(queries[:triangle_start], edge_keys, "full"),
        Block(queries[triangle_start:], edge_keys, "reversed"),
    ]
    return [block for block in blocks if block.queries and block.keys]


def _merge_rectangles(rectangles: Sequence[Block]) -> Iterator[Block]:
    """Merge rectangles that have the same keys and adjacent queries."""
    queries_by_keys: dict[range, list[range]] = defaultdict(list)
    for block in rectangles:
        query_ranges = queries_by_keys[block.keys]
        if query_ranges and query_ranges[-1].stop == block.queries.start:
            query_ranges[-1] = range(query_ranges[-1].start, block.queries.stop)
        else:
            query_ranges.append(block.queries)
    for keys, query_ranges in queries_by_keys.items():
        for queries in query_ranges:
            yield Block(queries, keys, "full")


def _split_rectangles(rectangles: Iterator[Block], max_side: int) -> Iterator[Block]:
    for block in rectangles:
        for queries in split_range(block.queries, max_side):
            for keys in split_range(block.keys, max_side):
                yield Block(queries, keys, "full")


def _hull(*ranges: range) -> range:
    """Return the smallest range that contains all of these."""
    return range(min(part.start for part in ranges), max(part.stop for part in ranges))
