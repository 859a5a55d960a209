"""Draws the trees of data.share_context=tree as text: a line for each segment that a row computes."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import accumulate, islice

import numpy as np

from ulysft.data import report
from ulysft.data.cache.token_cache import TokenCache
from ulysft.data.corpus import Corpus
from ulysft.data.packing.order import Row
from ulysft.data.packing.segments import LaidRow, lay_out

MOST_LINES, MOST_LEVELS = 40, 16
KEPT = 8  # tokens shown at each end of a segment


def draw_trees(corpus: Corpus, mark: Callable[[str], str], *, whole: bool) -> Iterator[list[str]]:
    """The lines of each tree that has several examples. Of a stream, only those of its first window."""
    first = corpus.stream.first if corpus.stream else corpus.prepared[0]
    store, rows = first.store, first.layout.train if first.layout.train.size else first.layout.eval
    for number in range(rows.size if store.tree else 0):
        pieces = rows.row(number)
        for own in np.split(pieces, np.flatnonzero(pieces["start"] == 0)[1:]):
            if len(own) > 1:
                laid = lay_out(Row(store, own, rows.owners), corpus.config.get_task())
                tokens, alone = (own["stop"] - own["start"]).sum(), own["stop"].sum()
                lines = list(islice(_lines(laid, store, corpus, mark), None if whole else MOST_LINES))
                if left := len(laid.segments) - len(lines):
                    lines.append(f"... and {left:,} more segments, which --full shows")
                yield [
                    f"--- A tree of {len(own):,} examples: {tokens:,} tokens are computed for their {alone:,}",
                    *lines,
                ]


def _lines(laid: LaidRow, store: TokenCache, corpus: Corpus, mark: Callable[[str], str]) -> Iterator[str]:
    places = [0, *accumulate(segment.stop - segment.start for segment in laid.segments)]
    weights = np.zeros(places[-1], np.int64)
    weights[laid.targets] = laid.target_weights * (not corpus.config.get_task().has_score_head)
    branches = defaultdict(list)
    for index, segment in enumerate(laid.segments):
        branches[segment.trunk].append(index)

    pending = [(0, "", "")]  # a segment, what stands before it, and what before its branches
    while pending:
        index, before, below = pending.pop()
        segment, own = laid.segments[index], weights[places[index] : places[index + 1]]
        # A position is shown by the token that it predicts, so that branches begin where their texts part.
        ids = store.ids(segment.example, segment.start, segment.stop + 1)
        learned, first = np.append(False, own > 0)[: len(ids)], int(segment.start > 0 and len(ids) > 1)
        ends = [slice(first, None)] if len(ids) <= 2 * KEPT else [slice(first, KEPT), slice(-KEPT, None)]
        text = " ... ".join(report.marked(ids[end], learned[end], corpus.vocabulary, mark, None) for end in ends)
        facts = [f"{len(own):,} token{'s' * (len(own) > 1)}"]
        if own.any():
            times = sorted({int(own[own > 0].min()), int(own.max())})
            facts.append(f"{np.count_nonzero(own):,} supervised" + f" x{'-'.join(map(str, times))}" * (times != [1]))
        facts += [] if branches[index] else [store.source(segment.example)]
        yield f"{before}{', '.join(facts)}: " + text.replace("\n", "\\n")
        below = below[-3 * MOST_LEVELS :]
        for nth, branch in enumerate(branches[index]):  # the largest is drawn last
            pending.append((branch, below + ("|- " if nth else "`- "), below + ("|  " if nth else "   ")))
