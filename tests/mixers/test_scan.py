from collections import Counter
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mixers.layouts import SEEDED
from tests.mixers.scans import (
    ALONE,
    DELTA_NET,
    FOREST,
    KDA,
    MAMBA2,
    SHAPES,
    assert_exact,
    by_transformers,
    end_to_end,
    errors,
    made_up,
    scanned,
    title,
)
from tests.support.ranks import Job
from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.recurrent.scan import ScanPlan, default_piece_tokens, saved_state_bytes
from ulysft.mixers.recurrent.torch_rule import TorchRule
from ulysft.mixers.recurrent.traced_scan import TracedRule, TracedScanPlan
from ulysft.planning.trace import MemoryMeter

META = torch.device("meta")
QWEN = replace(DELTA_NET, heads=4, key_heads=2, key_dim=128, value_dim=128)
KIMI = replace(KDA, heads=4, key_heads=4, key_dim=128, value_dim=128)
NEMOTRON = replace(MAMBA2, heads=8, key_heads=1, key_dim=128, value_dim=64)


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


def planned(segments, tokens, rule, piece, shape=DELTA_NET, peers=ALONE, kind=ScanPlan):
    turns = assign_head_groups(shape.heads, shape.key_heads, peers.size, 1)
    return kind.for_segments(rule, segments, peers, turns, tokens // peers.size, shape, piece, META)


def peak(scan, dtype):
    """Of both passes on the meta device, where reading any value fails."""
    weights = [one.to(META, dtype) for one in made_up([], 1, scan.shape).weights]
    with MemoryMeter() as meter:
        outs, kept = scan.forward(scan.input_buffers(weights[0]), weights, 1.0)
        buffers = scan.output_buffers(weights[0]), scan.input_buffers(weights[0])
        scan.backward(*buffers, outs, kept, weights, 1.0, lambda: None)
    return meter.peak


@pytest.mark.parametrize("shape", SHAPES, ids=title)
@settings(SEEDED, max_examples=20)
@given(forests(), st.sampled_from([60, 2, 7, 16, 200]), st.sampled_from([4, 1, 2, 5]), st.sampled_from([1, 2, 4]))
def test_any_forest_gives_what_transformers_gives_on_each_example(shape, segments, piece, taps, groups):
    problem = made_up(segments, segments[-1].stop + 1, replace(shape, conv_size=taps))
    assert_exact(scanned(problem, ShortChunks(), piece, groups=groups)[0], by_transformers(problem))


@pytest.mark.parametrize("shape", SHAPES, ids=title)
def test_at_the_sizes_of_a_run(shape):
    problem = made_up(FOREST, FOREST[-1].stop + 3, shape)
    expected = by_transformers(problem)
    for piece in (100, 512):
        assert_exact(scanned(problem, TorchRule(), piece)[0], expected)


def test_a_chain_of_trunks_whose_states_were_not_kept():
    segments = end_to_end((3, None), *[(2, trunk) for trunk in range(6)], (5, 2))
    problem = made_up(segments, segments[-1].stop)
    assert_exact(scanned(problem, ShortChunks(), 512)[0], by_transformers(problem))


@pytest.mark.parametrize("shape", [DELTA_NET, MAMBA2], ids=title)
def test_in_bf16_it_is_within_twice_the_error_of_transformers(shape):
    """A trunk's last inputs and its state get a gradient from each of many branches, in calls of their own.

    The errors are summed over several inputs, because one rounding error can be twice another by chance.
    """
    segments = end_to_end((5, None), *[(2, 0)] * 60)
    ours, theirs = Counter(), Counter()
    for seed in range(4):
        problem = made_up(segments, segments[-1].stop, shape, dtype=torch.bfloat16, seed=seed)
        wide = {name: [tensor.float() for tensor in getattr(problem, name)] for name in ("inputs", "weights")}
        exact = by_transformers(problem._replace(**wide, dout=problem.dout.float()))
        results = scanned(problem, ShortChunks(), 8)[0]
        dtypes = [tensor.dtype for tensor in (problem.dout, *problem.inputs)] + [torch.float32] * len(problem.weights)
        assert [tensor.dtype for tensor in results] == dtypes
        ours.update(errors(results, exact))
        theirs.update(errors(by_transformers(problem), exact))
    assert not [name for name in ours if not ours[name] <= 2 * theirs[name]]


def test_a_micro_batch_of_padding_gives_zeros():
    problem = made_up([], 2)
    found, _ = scanned(problem, TorchRule(), 512)
    assert [one.shape for one in found] == [one.shape for one in (problem.dout, *problem.inputs, *problem.weights)]
    assert not any(one.any() for one in found)


def _compare_on_ranks():
    dist.init_process_group("gloo")
    peers = SequenceParallelGroup(dist.get_world_size(), dist.get_rank(), dist.group.WORLD)
    segments = end_to_end((37, None), (90, None), (20, 1), (1, 1), (1, 3), (21, 4))
    width = -(-segments[-1].stop // peers.size)
    # With two heads, the last rank has none. With one key head, all ranks get it, and keep it for several rounds.
    for shape in (*SHAPES, replace(DELTA_NET, heads=2, key_heads=2), replace(MAMBA2, heads=7, key_heads=1)):
        problem = made_up(segments, width * peers.size, shape)
        found, expected = scanned(problem, TorchRule(), 64, peers, groups=2)[0], by_transformers(problem)
        count = 1 + len(problem.inputs)
        own = [tensor.split(width)[peers.rank] for tensor in expected[:count]]
        assert_exact([*found[:count], *map(peers.sum, found[count:])], [*own, *expected[count:]])
    dist.destroy_process_group()


def test_ranks_with_uneven_shares_of_the_heads_or_none():
    Job(3, _compare_on_ranks).wait().expect()


LAYOUTS = {
    "a document": lambda tokens: [Segment(0, tokens)],
    "short examples": lambda tokens: end_to_end(*[(64, None)] * (tokens // 64)),
    "short branches": lambda tokens: end_to_end((64, None), *[(64, 0)] * (tokens // 64 - 1)),
    "short trunks": lambda tokens: end_to_end(*[(64, n - 1 if n % 2 else None) for n in range(tokens // 64)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_what_is_kept_is_known_from_the_number_of_tokens(layout):
    _, kept = scanned(made_up(LAYOUTS[layout](640), 640), TorchRule(), 300, groups=2)
    bound = saved_state_bytes(DELTA_NET, assign_head_groups(DELTA_NET.heads, DELTA_NET.key_heads, 1, 2), 0, 640, 300)
    three_states = 3 * DELTA_NET.heads * DELTA_NET.key_dim * DELTA_NET.value_dim * 4
    assert len(kept) > 1 and sum(one.nbytes for one in kept) <= bound <= three_states


@pytest.mark.parametrize("layout", LAYOUTS)
def test_no_layout_needs_more_memory_than_the_traced_document(layout):
    tokens, piece, rule = 2**15, 2**13, TracedRule(gpu=True)
    traced = peak(planned([Segment(0, tokens)], tokens, rule, piece, QWEN, kind=TracedScanPlan), torch.bfloat16)
    assert peak(planned(LAYOUTS[layout](tokens), tokens, rule, piece, QWEN), torch.bfloat16) <= 1.001 * traced


SMALL = [replace(shape, key_dim=32, value_dim=32) for shape in (QWEN, KIMI, NEMOTRON)]


@pytest.mark.parametrize("shape", [QWEN, KIMI, NEMOTRON, *SMALL], ids=title)
def test_the_traced_rule_allocates_what_the_pytorch_rule_does(shape):
    document, piece = [Segment(0, 1536)], default_piece_tokens(shape, shape.heads, gpu=False)
    real = peak(planned(document, 1536, TorchRule(), piece, shape), torch.float32)
    traced = peak(planned(document, 1536, TracedRule(gpu=False), piece, shape, kind=TracedScanPlan), torch.float32)
    assert real <= traced <= 1.1 * real


class Counting(TracedRule):
    calls = 0

    def __call__(self, *inputs):
        self.calls += 1
        return super().__call__(*inputs)


@pytest.mark.parametrize(
    ("kind", "segments", "calls"),
    [
        (ScanPlan, [Segment(0, 5 * 2**15)], 2 * 5),  # each piece runs once each way
        (ScanPlan, LAYOUTS["short examples"](64_000), 2 * 6),
        (ScanPlan, LAYOUTS["short branches"](64_000), 2 * 7),
        (TracedScanPlan, [Segment(0, 2**22)], 2 * 2),
    ],
)
def test_the_rule_is_called_a_few_times(kind, segments, calls):
    rule = Counting(gpu=True)
    peak(planned(segments, segments[-1].stop, rule, 2**15, QWEN, kind=kind), torch.bfloat16)
    assert rule.calls == calls
