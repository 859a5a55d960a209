"""Gathers a micro-batch's attention blocks into kernel calls that are large enough to keep a GPU busy."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import Block, Mask, QuerySpan, plan_blocks, split_range
from ulysft.mixers.attention.buckets import split_at_buckets, splits_window
from ulysft.mixers.attention.calls import Kernel, KernelCall, RepeatedQueries

# Flash attention starts one thread block for each head and each tile of this many queries, whatever the keys.
_QUERIES_PER_THREAD_BLOCK = 128
_THREAD_BLOCKS_TO_FILL_GPU = 256
# Keys are not split more finely than this: merging a block's result costs as much as attending to a few hundred keys.
_MIN_KEYS_PER_BLOCK = 1024
# Triangles up to this long share a call, whose tokens may have to be copied together. A longer one is read in place.
_MAX_BATCHED_TRIANGLE = 4096


def plan_calls(
    kernel: Kernel,
    segments: Sequence[Segment],
    spans: Sequence[QuerySpan],
    window: int | None,
    *,
    heads: int,
    longest: int,
    device: torch.device,
    softcap: float | None = None,
) -> list[KernelCall]:
    """Return the kernel calls that compute attention for the spans' tokens.

    No call has more than `longest` queries or keys. `heads` is the number of query heads that each will be given. All
    indexes are on the device when this returns, so the layers never wait for the host.
    """
    assert kernel.caps_scores or not softcap, f"{kernel.title} would ignore the soft cap."
    shortest_bucket = kernel.buckets_from
    window_in_buckets = window is not None and shortest_bucket is not None and splits_window(window, shortest_bucket)
    native_window = kernel.batches and not window_in_buckets
    blocks = plan_blocks(segments, spans, window, longest=longest, native_window=native_window)
    if kernel.batches:
        bucket_blocks: list[Block] = []
        if shortest_bucket is not None:
            bucket_blocks, blocks = split_at_buckets(blocks, shortest_bucket)
        # A call's copy of its rows must not be larger than the tensor that they come from.
        max_batch_rows = min(longest, segments[-1].stop) if segments else 0
        batches = [[block] for block in bucket_blocks] + _batch_small_blocks(blocks, heads, max_batch_rows)
    else:
        batches = [[block] for block in sorted(blocks, key=lambda block: block.queries.start)]
    if kernel.only_allocates:
        batches = list(_without_repeated_sizes(batches))
    return [_make_call(batch, softcap, device, with_cu_seqlens=kernel.batches) for batch in batches]


def _without_repeated_sizes(batches: Sequence[list[Block]]) -> Iterator[list[Block]]:
    """Leave out the calls that cannot raise the peak memory, such as those of a long row's hundreds of equal chunks.

    Two calls of each size stay, because the results of one are still held while the next runs.
    """
    counts: Counter[tuple[int, int, Mask]] = Counter()
    for batch in batches:
        queries, keys, mask, _ = batch[0]
        size = (len(queries), len(keys), mask)
        counts[size] += 1
        has_index_tensors = len(batch) > 1 or mask == "reversed"  # Those of all calls are in memory together.
        if has_index_tensors or counts[size] <= 2:
            yield batch


def _batch_small_blocks(blocks: Sequence[Block], heads: int, max_rows: int) -> list[list[Block]]:
    """Return the blocks of each call. A large block gets a call, and small ones with the same mask share one."""
    queries_to_fill_gpu = _QUERIES_PER_THREAD_BLOCK * _THREAD_BLOCKS_TO_FILL_GPU // heads
    batches = []
    small_blocks: dict[tuple[Mask, int | None], list[Block]] = defaultdict(list)
    for block in blocks:
        if block.mask == "full":
            is_small = len(block.queries) < queries_to_fill_gpu
        else:
            is_small = len(block.queries) <= _MAX_BATCHED_TRIANGLE
        if is_small:
            small_blocks[block.mask, block.window].append(block)
        else:
            batches.append([block])
    for (mask, _), similar_blocks in small_blocks.items():
        if mask == "full":
            batches += _fill_batches(_split_keys(similar_blocks, queries_to_fill_gpu), max_rows)
        else:
            batches += _fill_batches(similar_blocks, max_rows)
    return batches


def _split_keys(rectangles: Sequence[Block], queries_to_fill_gpu: int) -> list[Block]:
    """Split rectangles along their keys, until together they have enough queries to fill the GPU.

    Few queries on many keys would leave it idle. After the split, the same queries are in many blocks.
    """
    pairs = 0
    for block in rectangles:
        thread_blocks = math.ceil(len(block.queries) / _QUERIES_PER_THREAD_BLOCK)
        pairs += thread_blocks * _QUERIES_PER_THREAD_BLOCK * len(block.keys)
    max_keys = max(_MIN_KEYS_PER_BLOCK, pairs // queries_to_fill_gpu)
    return [Block(block.queries, keys, "full") for block in rectangles for keys in split_range(block.keys, max_keys)]


def _fill_batches(blocks: Sequence[Block], max_rows: int) -> Iterator[list[Block]]:
    """Yield batches of at most `max_rows` queries and keys. Sorting by key lets adjacent keys be read in place."""
    batch: list[Block] = []
    query_count = key_count = 0
    for block in sorted(blocks, key=lambda block: block.keys.start):
        if batch and max(query_count + len(block.queries), key_count + len(block.keys)) > max_rows:
            yield batch
            batch = []
            query_count = key_count = 0
        batch.append(block)
        query_count += len(block.queries)
        key_count += len(block.keys)
    yield batch


def _make_call(
    blocks: list[Block], softcap: float | None, device: torch.device, *, with_cu_seqlens: bool
) -> KernelCall:
    """Make the call for blocks that all have the same mask and window, with its indexes on the device."""
    mask = blocks[0].mask
    # A reversed triangle becomes a causal one when its queries and keys are both read backwards.
    step = -1 if mask == "reversed" else 1
    query_ranges = [block.queries[::step] for block in blocks]
    key_ranges = [block.keys[::step] for block in blocks]
    queries, keys = _index_of(query_ranges), _index_of(key_ranges)
    repeats = _find_repeats(queries, device) if isinstance(queries, Tensor) else None
    return KernelCall(
        queries=queries.to(device) if isinstance(queries, Tensor) else queries,
        keys=keys.to(device) if isinstance(keys, Tensor) else keys,
        causal=mask != "full",
        window=blocks[0].window,
        blocks=len(blocks),
        cu_seqlens_q=_cu_seqlens(query_ranges, device) if with_cu_seqlens else None,
        cu_seqlens_k=_cu_seqlens(key_ranges, device) if with_cu_seqlens else None,
        max_seqlen_q=max(map(len, query_ranges)),
        max_seqlen_k=max(map(len, key_ranges)),
        repeats=repeats,
        softcap=softcap,
    )


def _index_of(ranges: list[range]) -> slice | Tensor:
    """Return an index for these ranges end to end: a slice if they are ascending and adjacent, else a host tensor."""
    if ranges[0].step == 1 and all(left.stop == right.start for left, right in pairwise(ranges)):
        return slice(ranges[0].start, ranges[-1].stop)
    return torch.cat([torch.arange(rows.start, rows.stop, rows.step) for rows in ranges])


def _find_repeats(queries: Tensor, device: torch.device) -> RepeatedQueries | None:
    distinct, inverse = queries.unique(return_inverse=True)
    if len(distinct) == len(queries):
        return None
    return RepeatedQueries(distinct.to(device), inverse.to(device))


def _cu_seqlens(ranges: list[range], device: torch.device) -> Tensor:
    return torch.tensor([0, *accumulate(map(len, ranges))], dtype=torch.int32).to(device)
