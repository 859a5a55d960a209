"""Draws the trees of shared prefixes as text, with a line for each segment that a row computes."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import NamedTuple

import numpy as np

from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.corpus import Corpus
from ulysft.data.packing.order import Row
from ulysft.data.packing.rows import Rows
from ulysft.data.packing.segments import RowLayout, lay_out
from ulysft.data.report.example_text import Highlighter, render_tokens
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.units import format_count

MAX_LINES = 40
MAX_INDENT = 48  # This many characters hold 16 levels. Deeper ones push the outermost off the line.
EDGE_TOKENS = 8  # This many tokens are shown at each end of a long segment.


class _PendingLine(NamedTuple):
    segment_index: int
    prefix: str  # What stands before the segment's own line.
    branch_indent: str  # What stands before the lines of its branches.


def draw_trees(corpus: Corpus, highlight: Highlighter, *, full: bool) -> Iterator[list[str]]:
    """Yield the lines of each tree that has several examples. Of a stream, only the first windows' trees are drawn.

    Unless `full` is set, a tree is cut off after `MAX_LINES`.
    """
    for part in corpus.first_parts:
        rows = part.row_plan.train if part.row_plan.train.size else part.row_plan.eval
        if rows.has_deep_trees:
            yield from _draw_trees_of_rows(rows, part.cache, corpus, highlight, full)


def _draw_trees_of_rows(
    rows: Rows, cache: TokenCache, corpus: Corpus, highlight: Highlighter, full: bool
) -> Iterator[list[str]]:
    for row_index in range(rows.size):
        row_pieces = rows.row(row_index)
        tree_starts = np.flatnonzero(row_pieces["start"] == 0)  # A tree's first example shares no earlier tokens.
        for pieces in np.split(row_pieces, tree_starts[1:]):
            if len(pieces) <= 1:
                continue
            tree = lay_out(Row(cache, pieces, rows.owners), corpus.config.get_task())
            lines = list(islice(_draw_segments(tree, cache, corpus, highlight), None if full else MAX_LINES))
            hidden_count = len(tree.segments) - len(lines)
            if hidden_count:
                lines.append(f"... and {format_count(hidden_count, 'more segment')} (pass --full to show all)")
            computed = (pieces["stop"] - pieces["start"]).sum()
            total = pieces["stop"].sum()
            title = (
                f"--- A tree of {len(pieces):,} examples: {total:,} tokens in total, {computed:,} after prefix sharing"
            )
            yield [title, *lines]


def _draw_segments(tree: RowLayout, cache: TokenCache, corpus: Corpus, highlight: Highlighter) -> Iterator[str]:
    """Yield a line for each segment, depth first."""
    segment_starts = [0, *accumulate(segment.stop - segment.start for segment in tree.segments)]
    # A position's weight is the number of examples that supervise it. A score head supervises no token.
    weights = np.zeros(segment_starts[-1], np.int64)
    if not corpus.config.get_task().has_score_head:
        weights[tree.targets] = tree.target_weights
    branches_of = defaultdict(list)
    for index, segment in enumerate(tree.segments):
        branches_of[segment.parent].append(index)

    stack = [_PendingLine(0, "", "")]
    while stack:
        index, prefix, indent = stack.pop()
        segment = tree.segments[index]
        segment_weights = weights[segment_starts[index] : segment_starts[index + 1]]
        description = _describe_weights(segment_weights)
        if not branches_of[index]:
            description += f", {cache.source(segment.example)}"
        # A position is shown by the token that it predicts, so that branches begin where their texts differ.
        ids = cache.ids(segment.example, segment.start, segment.stop + 1)
        text = _segment_text(ids, segment_weights, segment.start == 0, corpus.vocabulary, highlight)
        yield f"{prefix}{description}: {text}"

        indent = indent[-MAX_INDENT:]
        for number, branch in enumerate(branches_of[index]):
            if number == 0:  # The first branch is the largest, and leaves the stack last.
                stack.append(_PendingLine(branch, f"{indent}`- ", f"{indent}   "))
            else:
                stack.append(_PendingLine(branch, f"{indent}|- ", f"{indent}|  "))


def _describe_weights(weights: np.ndarray) -> str:
    """Describe a segment's size and targets, as in "12 tokens, 5 supervised (counted 2 to 3 times)"."""
    description = format_count(len(weights), "token")
    target_weights = weights[weights > 0]
    if len(target_weights) == 0:
        return description
    description += f", {len(target_weights):,} supervised"
    min_weight = int(target_weights.min())
    max_weight = int(target_weights.max())
    if min_weight < max_weight:
        return f"{description} (counted {min_weight} to {max_weight} times)"
    return f"{description} (counted {max_weight} times)" if max_weight > 1 else description


def _segment_text(
    ids: np.ndarray, weights: np.ndarray, is_root: bool, vocabulary: Vocabulary, highlight: Highlighter
) -> str:
    """Return a segment's text on one line. `ids` are its tokens, and then the one that its last position predicts."""
    is_supervised = np.append(False, weights > 0)[: len(ids)]
    # A branch's first token is the last that its parent's line shows.
    start = 0 if is_root or len(ids) <= 1 else 1
    if len(ids) <= 2 * EDGE_TOKENS:
        shown_spans = [slice(start, None)]
    else:
        shown_spans = [slice(start, EDGE_TOKENS), slice(-EDGE_TOKENS, None)]
    texts = [render_tokens(ids[span], is_supervised[span], vocabulary, highlight, None) for span in shown_spans]
    return " ... ".join(texts).replace("\n", "\\n")
