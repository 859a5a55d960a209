"""Cuts attention blocks into a limited set of sizes, the buckets, for a kernel that plans each new size afresh.

cuDNN takes up to a second to build such an execution plan. Every bucket is a multiple of 128, because on Hopper, key
lengths of 64 modulo 128 give NaN in dq once a row's log-sum-exp is below -88.7.
"""

from collections.abc import Iterable

from ulysft.mixers.attention.blocks import Block

# A shorter block does not fill a GPU, and is better off in one call with many others.
SHORTEST_BUCKET = 4096
_BUCKET_MULTIPLE = 128


def bucket_sides(queries: int, keys: int, *, triangle: bool) -> tuple[int, int]:
    """Return the numbers of queries and keys of the largest bucket that fits into a block of these sides.

    A triangle's sizes are close together, so that it leaves at most 3% of its pairs from 8,192 tokens on. A rectangle
    has two sides to combine, so its sizes are further apart, and it is covered by several of them.
    """
    if triangle:
        side = _round_down(queries, sizes_per_doubling=64)
        return side, side
    return _round_down(queries, sizes_per_doubling=8), _round_down(keys, sizes_per_doubling=1)


def splits_window(window: int, shortest: int) -> bool:
    """Whether a window is so long that the two triangles which it consists of are both worth a separate call."""
    return window >= 2 * shortest


def split_at_buckets(blocks: Iterable[Block], shortest: int) -> tuple[list[Block], list[Block]]:
    """Cut the blocks, and return the parts that are buckets with sides of at least `shortest`, and the leftovers."""
    buckets: list[Block] = []
    leftovers: list[Block] = []
    for block in blocks:
        query_count, key_count = bucket_sides(len(block.queries), len(block.keys), triangle=block.mask != "full")
        if min(query_count, key_count) < shortest or block.window is not None:
            leftovers.append(block)
            continue
        corner, remaining = _cut_corner(block, query_count, key_count)
        more_buckets, more_leftovers = split_at_buckets(remaining, shortest)
        buckets += [corner, *more_buckets]
        leftovers += more_leftovers
    return buckets, leftovers


def _cut_corner(block: Block, query_count: int, key_count: int) -> tuple[Block, list[Block]]:
    """Return the block's corner of this size, and the blocks that cover the rest of it."""
    # A reversed triangle is a causal one read backwards, so its corner is at the end.
    split = _split_from_end if block.mask == "reversed" else _split_from_start
    queries, other_queries = split(block.queries, query_count)
    keys, other_keys = split(block.keys, key_count)
    if block.mask == "full":
        remaining = [Block(queries, other_keys, "full"), Block(other_queries, block.keys, "full")]
    else:
        remaining = [Block(other_queries, keys, "full"), Block(other_queries, other_keys, block.mask)]
    return Block(queries, keys, block.mask), [part for part in remaining if part.queries and part.keys]


def _round_down(length: int, sizes_per_doubling: int) -> int:
    """Round down to one of a few evenly spaced sizes between each power of two and the next."""
    power_of_two_below = 2 ** length.bit_length() // 2
    step = max(_BUCKET_MULTIPLE, power_of_two_below // sizes_per_doubling)
    return length - length % step


def _split_from_start(tokens: range, count: int) -> tuple[range, range]:
    return tokens[:count], tokens[count:]


def _split_from_end(tokens: range, count: int) -> tuple[range, range]:
    return tokens[-count:], tokens[:-count]
