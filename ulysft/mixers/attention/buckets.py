"""Cuts attention blocks into a limited set of sizes, for a kernel that builds an execution plan for each new size.

cuDNN takes up to a second for such a plan. Every size here is a multiple of 128, because on Hopper, key lengths of 64
modulo 128 give NaN in dq once a row's log-sum-exp is below -88.7.
"""

from ulysft.mixers.attention.blocks import Block

# A shorter block does not fill a GPU, and is better off in one call with many others.
SHORTEST_BUCKET = 4096
_TILE = 128


def bucket_sides(queries: int, keys: int, *, triangle: bool) -> tuple[int, int]:
    """Return the largest allowed sides that fit into a block of these sides.

    A triangle's sizes lie close together, so that it leaves at most 3% of its pairs from 8,192 tokens on. A rectangle
    has two sides to combine, so its sizes lie further apart, and it is covered by several of them.
    """
    if triangle:
        side = _round_down(queries, sizes_per_doubling=64)
        return side, side
    return _round_down(queries, sizes_per_doubling=8), _round_down(keys, sizes_per_doubling=1)


def splits_window(window: int, shortest: int) -> bool:
    """Whether a window is so long that the two triangles which it consists of are both worth a call of their own."""
    return window >= 2 * shortest


def split_at_buckets(block: Block, shortest: int) -> tuple[list[Block], list[Block]]:
    """Return the parts of the block that have allowed sides of at least `shortest`, and the parts that are left."""
    rows, columns = bucket_sides(len(block.queries), len(block.keys), triangle=block.shape != "full")
    if min(rows, columns) < shortest or block.window is not None:
        return [], [block]

    # A reversed triangle is a causal one read backwards, so its corner is at the end.
    split = _split_from_end if block.shape == "reversed" else _split_from_start
    (queries, other_queries), (keys, other_keys) = split(block.queries, rows), split(block.keys, columns)
    if block.shape == "full":
        others = [Block(queries, other_keys, "full"), Block(other_queries, block.keys, "full")]
    else:
        others = [Block(other_queries, keys, "full"), Block(other_queries, other_keys, block.shape)]

    in_buckets, left = [Block(queries, keys, block.shape)], list[Block]()
    for other in others:
        if other.queries and other.keys:
            more_in_buckets, more_left = split_at_buckets(other, shortest)
            in_buckets += more_in_buckets
            left += more_left
    return in_buckets, left


def _round_down(length: int, sizes_per_doubling: int) -> int:
    power_of_two_below = 2 ** length.bit_length() // 2
    step = max(_TILE, power_of_two_below // sizes_per_doubling)
    return length - length % step


def _split_from_start(tokens: range, count: int) -> tuple[range, range]:
    return tokens[:count], tokens[count:]


def _split_from_end(tokens: range, count: int) -> tuple[range, range]:
    return tokens[-count:], tokens[:-count]
