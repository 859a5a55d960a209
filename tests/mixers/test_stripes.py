"""Ranks that share a head divide its queries."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.mixers.layouts import SEEDED, layouts
from ulysft.batch import Segment, position_offsets
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.blocks import all_token_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import attend, attend_backward
from ulysft.mixers.attention.kernel_check import attention_mask, masked_attention
from ulysft.mixers.attention.stripes import attended_pairs, divide_queries, plan_stripe_exchange
from ulysft.mixers.attention.torch_kernels import CpuKernel

CPU = torch.device("cpu")


@SEEDED
@given(layouts(longest=20), st.none() | st.integers(1, 15), st.integers(2, 5))
def test_the_ranks_stripes_together_are_the_whole_attention(layout, window, team):
    segments, spans, rows = layout
    torch.manual_seed(0)
    dout, q = torch.randn(2, len(rows), 2, 4, dtype=torch.float64)
    k, v = torch.randn(2, segments[-1].stop, 1, 4, dtype=torch.float64)
    found, mask = [torch.zeros_like(one) for one in (q, q, k, v)], attention_mask(segments, window, rows)
    shares = divide_queries(segments, spans, window, team)
    for rank, share in enumerate(shares):
        own = [row for span in share for row in span.rows]
        assert sum(attended_pairs(span, position_offsets(segments), window) for span in share) == mask[own].sum()
        stripes, laid = plan_stripe_exchange(
            shares, SequenceParallelGroup(team, rank), [len(rows)] + [0] * (team - 1), CPU
        )
        assert rank or stripes.order.split(stripes.sent)[0].tolist() == own
        calls = plan_calls(CpuKernel(), segments, laid, window, heads=2, longest=7, device=CPU)
        out, lse = attend(CpuKernel(), calls, q[own], k, v, 0.4)
        parts = [out, *attend_backward(CpuKernel(), calls, dout[own], q[own], k, v, out, lse, 0.4)]
        for total, index, part in zip(found, (own, own, slice(None), slice(None)), parts, strict=True):
            total[index] += part
    torch.testing.assert_close(found, masked_attention(dout, q, k, v, mask, 0.4))


@pytest.mark.parametrize("team", [2, 3, 4, 8])
@pytest.mark.parametrize("window", [None, 4096, 50_000])
@pytest.mark.parametrize(
    "segments",
    [
        [Segment(0, 131_072)],
        [Segment(0, 10_000), *(Segment(10_000 + 100 * n, 100) for n in range(999))],
        [Segment(0, 100_000), *(Segment(100_000 + 400 * n, 400, 0) for n in range(9))],
    ],
    ids=["a document", "packed", "questions"],
)
def test_each_rank_gets_as_many_pairs_and_about_as_many_queries(segments, window, team):
    shares, before = divide_queries(segments, all_token_spans(segments), window, team), position_offsets(segments)
    pairs = [sum(attended_pairs(span, before, window) for span in own) for own in shares]
    queries = [sum(len(span.tokens) for span in own) for own in shares]
    assert max(pairs) * team <= 1.01 * sum(pairs) and max(queries) * team <= 1.1 * segments[-1].stop


def test_many_like_examples_are_not_cut():
    spans = all_token_spans(segments := [Segment(1000 * n, 1000) for n in range(64)])
    assert sorted(span for own in divide_queries(segments, spans, None, 4) for span in own) == spans
