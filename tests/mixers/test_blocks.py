"""Blocks and calls against the mask that they stand for."""

import itertools
import math
from fractions import Fraction

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mixers.layouts import SEEDED, layouts
from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import all_token_spans, plan_blocks
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import attend, attend_backward
from ulysft.mixers.attention.kernel_check import attention_mask, masked_attention
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.mixers.head_groups import assign_head_groups

CPU = torch.device("cpu")


@SEEDED
@given(layouts(), st.none() | st.integers(1, 15), st.integers(1, 40), st.booleans())
def test_blocks_cover_each_visible_pair_once(layout, window, longest, native):
    segments, spans, rows = layout
    covered = torch.zeros(len(rows), segments[-1].stop, dtype=torch.int)
    for block in plan_blocks(segments, spans, window, longest=longest, native_window=native):
        seen = torch.ones(len(block.queries), len(block.keys), dtype=torch.int)
        if block.mask != "full":
            assert len(block.queries) == len(block.keys)
            seen = seen.triu() if block.mask == "reversed" else seen.tril().triu(1 - (block.window or len(seen)))
        assert seen.any(1).all() and max(seen.shape) <= longest and (native or block.window is None)
        covered[block.queries.start : block.queries.stop, block.keys.start : block.keys.stop] += seen
    assert torch.equal(covered, attention_mask(segments, window, rows).int())


@settings(SEEDED, max_examples=40)
@given(layouts(), st.none() | st.integers(1, 15), st.integers(3, 40))
def test_merged_calls_equal_masked_attention(layout, window, longest):
    segments, spans, rows = layout
    torch.manual_seed(0)
    dout, q = torch.randn(2, len(rows), 4, 8, dtype=torch.float64)
    k, v = torch.randn(2, segments[-1].stop, 2, 8, dtype=torch.float64)
    calls = plan_calls(CpuKernel(), segments, spans, window, heads=4, longest=longest, device=CPU)
    out, lse = attend(CpuKernel(), calls, q, k, v, 0.4)
    found = [out, *attend_backward(CpuKernel(), calls, dout, q, k, v, out, lse, 0.4)]
    torch.testing.assert_close(found, masked_attention(dout, q, k, v, attention_mask(segments, window, rows), 0.4))


def test_a_window_costs_in_proportion_to_itself():
    segments = [Segment(0, 100_000)]
    blocks = plan_blocks(segments, all_token_spans(segments), 512, longest=10**6, native_window=False)
    assert sum(len(block.queries) * len(block.keys) for block in blocks) <= 2 * 512 * 100_000


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 2), (12, 3), (32, 8), (7, 7), (14, 2), (4, 1), (28, 4)])
def test_any_head_count_is_shared_out(heads, kv_heads):
    per_kv = heads // kv_heads
    for ranks in range(1, 2 * heads + 2):
        for groups, split in itertools.product((1, 2, 3, heads), (False, True)):
            by_rank = list(zip(*assign_head_groups(heads, kv_heads, ranks, groups, split), strict=True))
            shares = [[(head, Fraction(1, group.team_size)) for group in own for head in group.q] for own in by_rank]
            assert all(sum(part for own in shares for head, part in own if head == n) == 1 for n in range(heads))
            assert not split or {sum(part for _, part in own) for own in shares} == {Fraction(heads, ranks)}
            for own in by_rank:
                needed = sorted({head // per_kv for group in own for head in group.q})
                opened, held = sorted(kv for group in own if group.opens_kv for kv in group.kv), None
                assert opened == sorted(kv for group in own if group.closes_kv for kv in group.kv)
                # One that serves both a rank's own heads and its team's may come a second time.
                assert sorted(set(opened)) == needed and len(opened) <= len(needed) + split
                for group in filter(lambda group: group.q, own):
                    assert held == (None if group.opens_kv else group.kv)
                    held = None if group.closes_kv else group.kv
                    each = len(group.q) // len(group.kv)
                    assert [head // per_kv for head in group.q] == [kv for kv in group.kv for _ in range(each)]
                    assert len(group.q) <= math.ceil(math.ceil(heads / ranks) / groups)
