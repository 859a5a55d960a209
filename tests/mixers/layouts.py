"""Random micro-batches, for property-based tests."""

from hypothesis import settings
from hypothesis import strategies as st

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import all_token_spans, target_spans

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@st.composite
def layouts(draw, longest=12):
    """Segments in trees of any depth, the spans that are queries, and the token of each query."""
    segments, path = [], []
    for length in draw(st.lists(st.integers(1, longest), min_size=1, max_size=12)):
        del path[max(0, len(path) - draw(st.sampled_from([0, 0, 1, 1, 2, 12]))) :]
        segments.append(Segment(segments[-1].stop if segments else 0, length, path[-1] if path else None))
        path.append(len(segments) - 1)
    targets = draw(st.none() | st.sets(st.integers(0, segments[-1].stop - 1), min_size=1))
    spans = all_token_spans(segments) if targets is None else target_spans(segments, sorted(targets), bridge=2)
    rows = [token for span in spans for token in span.tokens]
    assert set(targets or ()) <= set(rows)
    return segments, spans, rows
