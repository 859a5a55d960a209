"""The calls that a GPU kernel gets: that they are exact, and that their shapes suit it."""

import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.mixers.layouts import SEEDED, layouts
from ulysft.batch import Segment
from ulysft.mixers.attention import call_planning
from ulysft.mixers.attention.blocks import all_token_spans, target_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import attend, attend_backward
from ulysft.mixers.attention.kernel_check import attention_mask, masked_attention
from ulysft.mixers.attention.torch_kernels import CudnnKernel, TorchFlashKernel

CPU = torch.device("cpu")
H100_PROCESSORS = 132


def planned(kernel, segments, targets=None, heads=2, window=None):
    spans = all_token_spans(segments) if targets is None else target_spans(segments, targets)
    return plan_calls(kernel, segments, spans, window, heads=heads, longest=2**20, device=CPU)


def thread_blocks(call, heads):
    """Flash attention's grid: a thread block for each head and each 128 queries of each block."""
    return int((-(-call.cu_seqlens_q.diff() // 128)).sum()) * heads


def pairs(call):
    return int((call.cu_seqlens_q.diff().long() * call.cu_seqlens_k.diff()).sum()) // (2 if call.causal else 1)


def assert_exact(kernel, segments, spans, rows, window, longest):
    torch.manual_seed(0)
    dout, q = torch.randn(2, len(rows), 4, 8)
    k, v = torch.randn(2, segments[-1].stop, 2, 8)
    calls = plan_calls(kernel, segments, spans, window, heads=4, longest=longest, device=CPU)
    assert all(max(call.cu_seqlens_q[-1], call.cu_seqlens_k[-1]) <= longest for call in calls)
    out, lse = attend(kernel, calls, q, k, v, 0.4)
    found = [out, *attend_backward(kernel, calls, dout, q, k, v, out, lse, 0.4)]
    torch.testing.assert_close(found, masked_attention(dout, q, k, v, attention_mask(segments, window, rows), 0.4))


@settings(SEEDED, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(layouts(30), st.none() | st.integers(1, 15), st.integers(3, 200))
def test_calls_with_split_keys_equal_masked_attention(by_contract, monkeypatch, layout, window, longest):
    monkeypatch.setattr(call_planning, "_MIN_KEYS_PER_BLOCK", 3)
    assert_exact(TorchFlashKernel(), *layout, window, longest)


@pytest.mark.parametrize(
    ("trunk", "branch", "longest", "window"),
    [
        (448, 193, 1000, None),
        (256, 128, 1000, None),
        (700, 300, 300, None),
        (900, 300, 2000, 430),
        (600, 200, 150, 513),
    ],
)
def test_blocks_that_are_split_at_buckets_equal_masked_attention(by_contract, trunk, branch, longest, window):
    segments = [Segment(0, trunk), Segment(trunk, branch, 0)]
    assert_exact(CudnnKernel(shortest=128), segments, all_token_spans(segments), range(trunk + branch), window, longest)
    assert {causal for _, _, causal in by_contract.cudnn_plans} == {True, False}


def test_a_thousand_questions_on_a_document_take_three_calls():
    segments = [Segment(0, 50_000), *(Segment(50_000 + 20 * n, 20, 0) for n in range(1000))]
    assert len(planned(TorchFlashKernel(), segments)) == 3


@pytest.mark.parametrize("heads", [1, 2, 8])
def test_a_short_question_on_a_long_document_fills_the_gpu(heads):
    segments = [Segment(0, 131_072), Segment(131_072, 400, 0)]
    (call,) = (one for one in planned(TorchFlashKernel(), segments, heads=heads) if not one.causal)
    assert thread_blocks(call, heads) >= H100_PROCESSORS and pairs(call) == 400 * 131_072
    assert call.keys == slice(0, 131_072)  # the document is read in place


@pytest.mark.parametrize(("turns", "answer"), [(100, 200), (1000, 20)])
def test_the_last_layer_of_a_long_chat_takes_a_few_full_calls(turns, answer):
    each = 130_000 // turns
    targets = [stop - n for stop in range(each, 130_001, each) for n in range(answer, 0, -1)]
    calls = planned(TorchFlashKernel(), [Segment(0, 130_000)], targets)
    assert len(calls) <= 8
    assert sum(map(pairs, calls)) == pytest.approx(sum(targets), rel=1e-3)
    in_full_grids = sum(pairs(call) for call in calls if thread_blocks(call, 2) >= H100_PROCESSORS / 2)
    assert in_full_grids > 0.9 * sum(targets)


def cudnn_share_and_plans(calls):
    own = list(filter(CudnnKernel().takes, calls))
    assert all(call.max_seqlen_k % 128 == 0 for call in own)
    plans = {(call.max_seqlen_q, call.max_seqlen_k, call.causal) for call in own}
    return sum(map(pairs, own)) / sum(map(pairs, calls)), plans


def test_cudnn_gets_nearly_all_of_a_document_of_any_length_with_a_bounded_number_of_plans():
    rng, all_plans = random.Random(0), set()
    for length in (20_000, 50_000, 131_071, *(round(2 ** rng.uniform(13, 17)) for _ in range(1000))):
        share, plans = cudnn_share_and_plans(planned(CudnnKernel(), [Segment(0, length)]))
        assert share > 0.969, length
        all_plans |= plans
    assert len(all_plans) <= 4 * 64


def test_cudnn_gets_most_of_long_branches_with_a_bounded_number_of_plans():
    rng, rectangles = random.Random(0), set()
    for _ in range(300):
        trunk, branch = rng.randrange(65_536, 131_072), rng.randrange(16_384, 32_768)
        share, plans = cudnn_share_and_plans(planned(CudnnKernel(), [Segment(0, trunk), Segment(trunk, branch, 0)]))
        assert share > 0.92
        rectangles |= {plan for plan in plans if not plan[2]}
    assert len(rectangles) <= 8 * 5


def test_cudnn_gets_a_long_window_and_flash_attention_takes_a_short_one_in_one_call():
    row = [Segment(0, 131_071)]
    assert cudnn_share_and_plans(planned(CudnnKernel(), row, window=32_768))[0] > 0.97
    assert [call.window for call in planned(CudnnKernel(), row, window=4096)] == [4096]
