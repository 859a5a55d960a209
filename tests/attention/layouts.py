"""Random micro-batches, for property-based tests."""

from hypothesis import settings
from hypothesis import strategies as st

from ulysft.attention.blocks import target_spans, whole_spans
from ulysft.batch import Segment

SEEDED = settings(derandomize=True, deadline=None, max_examples=200, database=None)


@st.composite
def layouts(draw, longest=12):
    """Segments, the spans that are queries, and the token of each query."""
    segments = []
    for lengths in draw(st.lists(st.lists(st.integers(1, longest), min_size=1, max_size=4), min_size=1, max_size=3)):
        trunk = len(segments)
        for index, length in enumerate(lengths):
            segments.append(Segment(segments[-1].stop if segments else 0, length, trunk if index else None))
    targets = draw(st.none() | st.sets(st.integers(0, segments[-1].stop - 1), min_size=1))
    spans = whole_spans(segments) if targets is None else target_spans(segments, sorted(targets), bridge=2)
    rows = [token for span in spans for token in span.tokens]
    assert set(targets or ()) <= set(rows)
    return segments, spans, rows
