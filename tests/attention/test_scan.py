import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.attention.layouts import SEEDED
from tests.attention.scans import SHAPE, assert_exact, by_transformers, made_up, scanned
from ulysft.attention.delta_rule import TorchRule
from ulysft.attention.heads import share_heads
from ulysft.attention.scan import Scan
from ulysft.batch import Segment


class ShortChunks(TorchRule):
    chunk = 4


@st.composite
def forests(draw):
    """Trees of any depth, with parents first and padding here and there."""
    segments = []
    for number in range(draw(st.integers(1, 8))):
        start = (segments[-1].stop if segments else 0) + draw(st.sampled_from([0, 0, 0, 2]))
        length = draw(st.integers(1, 3) | st.integers(1, 20))
        segments.append(Segment(start, length, draw(st.sampled_from([*reversed(range(number)), None]))))
    return segments


@settings(SEEDED, max_examples=60)
@given(forests(), st.sampled_from([16, 2, 7, 40]), st.sampled_from([4, 1, 2, 5]), st.integers(1, 2))
def test_any_forest_gives_what_transformers_gives_on_each_example(segments, piece, taps, groups):
    problem = made_up(segments, tokens := segments[-1].stop + 1, taps=taps)
    found, kept = scanned(problem, ShortChunks(), piece, groups=groups)
    assert_exact(found, by_transformers(problem))
    turns = share_heads(SHAPE.heads, SHAPE.heads, 1, groups)
    assert sum(one.nbytes for one in kept) <= Scan.kept_bytes(SHAPE, turns, 0, tokens, piece, torch.float32)
