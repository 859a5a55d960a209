"""Copying heads into and out of the exchange's buffers."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.mixers.layouts import SEEDED
from ulysft.mixers.all_to_all import ExchangeBuffer, read_buffers, write_buffers
from ulysft.mixers.head_groups import assign_head_groups
from ulysft.mixers.head_patterns import head_patterns


@settings(SEEDED, max_examples=200)
@given(st.integers(1, 8), st.integers(1, 7), st.integers(1, 16), st.integers(1, 4), st.booleans())
def test_each_rank_gets_its_heads_and_shared_heads_are_summed(kv_heads, per_kv_head, ranks, groups, split):
    turns = assign_head_groups(kv_heads * per_kv_head, kv_heads, ranks, groups, split)
    heads_by_turn = [[group.kv if group.opens_kv else range(0) for group in turn] for turn in turns]
    values, tile = torch.arange(3.0 * kv_heads * 2).view(3, kv_heads, 2), slice(1, 4)
    buffers = [ExchangeBuffer.empty(values, heads, 5, 2) for heads in heads_by_turn]
    write_buffers(buffers, tile, values)

    holders = torch.zeros(kv_heads, 1)
    for heads, piece in (pair for buffer in buffers for pair in buffer.pieces()):
        assert torch.equal(piece[tile], values[:, heads])
        holders[heads] += 1
    assert torch.equal(read_buffers(buffers, tile), values * holders)


@pytest.mark.parametrize(("ranks", "groups"), [(8, 1), (8, 2), (8, 4), (2, 4), (32, 1)])
def test_one_copy_serves_all_ranks_for_the_heads_of_llama_8b(ranks, groups):
    for turn in assign_head_groups(32, 8, ranks, groups):
        assert len(head_patterns(tuple(group.q for group in turn))) == 1
        assert len(head_patterns(tuple(group.kv for group in turn))) == 1
