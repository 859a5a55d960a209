"""Gathers blocks into kernel calls that keep a GPU busy."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import Block, QuerySpan, cut, plan_blocks
from ulysft.mixers.attention.buckets import split_at_buckets, splits_window
from ulysft.mixers.attention.calls import Call, Kernel

# Flash attention starts one thread block for each head and each tile of queries, however many keys there are. It takes
# about this many of them to fill a GPU.
_TILE, _FULL_GRID = 128, 256
# Merging a block's result costs about as much as attending to a few hundred keys.
_FEWEST_KEYS = 1024
# Triangles up to this long share a call, whose tokens may have to be copied together. A longer one is read in place.
_SMALL = 4096


def plan_calls(
    kernel: Kernel,
    segments: Sequence[Segment],
    spans: Sequence[QuerySpan],
    window: int | None,
    *,
    heads: int,
    longest: int,
    device: torch.device,
) -> list[Call]:
    """Calls of at most `longest` tokens a side, for `heads` query heads, that cover what the spans attend to.

    All indexes are on the device when this returns, so the layers never wait for the host.
    """
    shortest = kernel.buckets_from
    window_in_buckets = window is not None and shortest is not None and splits_window(window, shortest)
    native_window = kernel.batches and not window_in_buckets
    blocks = plan_blocks(segments, spans, window, longest=longest, native_window=native_window)
    if not kernel.batches:
        return [_call([block], False, device) for block in sorted(blocks, key=lambda block: block.queries.start)]

    groups: list[list[Block]] = []
    if shortest is not None:
        parts = [split_at_buckets(block, shortest) for block in blocks]
        groups = [[block] for in_buckets, _ in parts for block in in_buckets]
        blocks = [block for _, left in parts for block in left]
    enough = _TILE * _FULL_GRID // heads  # queries
    small: dict[tuple[str, int | None], list[Block]] = {}
    for block in blocks:
        if len(block.queries) < enough if block.shape == "full" else len(block.queries) <= _SMALL:
            small.setdefault((block.shape, block.window), []).append(block)
        else:
            groups.append([block])
    most = min(longest, segments[-1].stop) if segments else 0  # no copy is larger than the tensor that it comes from
    for (shape, _), alike in small.items():
        groups += _batches(_split_keys(alike, enough) if shape == "full" else alike, most)
    return [_call(group, True, device) for group in groups]


def _split_keys(blocks: Sequence[Block], enough: int) -> list[Block]:
    """Few queries on many keys would leave the GPU idle. With the keys cut, the same queries are in many blocks."""
    pairs = sum(-(-len(block.queries) // _TILE) * _TILE * len(block.keys) for block in blocks)
    most = max(_FEWEST_KEYS, pairs // enough)
    return [Block(block.queries, keys, "full") for block in blocks for keys in cut(block.keys, most)]


def _batches(blocks: Sequence[Block], most: int) -> Iterator[list[Block]]:
    batch: list[Block] = []
    queries = keys = 0
    for block in sorted(blocks, key=lambda block: block.keys.start):
        if batch and max(queries + len(block.queries), keys + len(block.keys)) > most:
            yield batch
            batch, queries, keys = [], 0, 0
        batch.append(block)
        queries, keys = queries + len(block.queries), keys + len(block.keys)
    yield batch


def _call(blocks: list[Block], batches: bool, device: torch.device) -> Call:
    first = blocks[0]
    order = -1 if first.shape == "reversed" else 1  # read backwards, a reversed triangle is a causal one
    queries, keys = [block.queries[::order] for block in blocks], [block.keys[::order] for block in blocks]

    def starts(ranges: list[range]) -> Tensor | None:
        return torch.tensor([0, *accumulate(map(len, ranges))], dtype=torch.int32).to(device) if batches else None

    def index(ranges: list[range]) -> slice | Tensor:
        if order == 1 and all(a.stop == b.start for a, b in pairwise(ranges)):
            return slice(ranges[0].start, ranges[-1].stop)
        return torch.cat([torch.arange(one.start, one.stop, one.step) for one in ranges])

    rows, columns, repeats = index(queries), index(keys), None
    if isinstance(rows, Tensor):
        distinct, places = rows.unique(return_inverse=True)
        repeats = (distinct.to(device), places.to(device)) if len(distinct) < len(rows) else None
    return Call(
        queries=rows.to(device) if isinstance(rows, Tensor) else rows,
        keys=columns.to(device) if isinstance(columns, Tensor) else columns,
        causal=first.shape != "full",
        window=first.window,
        blocks=len(blocks),
        cu_seqlens_q=starts(queries),
        cu_seqlens_k=starts(keys),
        max_seqlen_q=max(map(len, queries)),
        max_seqlen_k=max(map(len, keys)),
        repeats=repeats,
    )
