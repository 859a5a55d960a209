"""The Triton programs that compute an indexer's scores. Importing this module imports Triton.

They take contiguous tensors. The products of bf16 numbers are exact in float32, where they are summed, so the scores
are as exact as those of a float32 matrix product.
"""

# Triton reads a parameter's annotation as its type on the GPU, so only the constants have one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl


@triton.jit
def _load_rows(pointer, rows, is_row, DIM: tl.constexpr, TILE_DIM: tl.constexpr):
    """Load some rows of a matrix with `DIM` columns, and pad them with zeros to `TILE_DIM`."""
    elements = tl.arange(0, TILE_DIM)[None, :]
    return tl.load(pointer + rows[:, None] * DIM + elements, is_row[:, None] & (elements < DIM), other=0.0)


# The counts and the alignment of a chunk's weights vary from call to call. They must not cause a new compilation.
@triton.jit(do_not_specialize=["weights", "query_count", "key_count"])
def indexer_relu_scores(
    q, weights, keys, scores, query_count, key_count,
    HEADS: tl.constexpr, DIM: tl.constexpr, TILE_DIM: tl.constexpr, TILE_QUERIES: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Score a tile of keys for a tile of queries. The keys stay in shared memory while the heads pass by."""
    columns = tl.program_id(0).to(tl.int64) * TILE_KEYS + tl.arange(0, TILE_KEYS)
    queries = tl.program_id(1).to(tl.int64) * TILE_QUERIES + tl.arange(0, TILE_QUERIES)
    is_column, is_query = columns < key_count, queries < query_count
    key_tile = _load_rows(keys, columns, is_column, DIM, TILE_DIM)

    total = tl.zeros([TILE_QUERIES, TILE_KEYS], tl.float32)
    for head in range(HEADS):
        rows = queries * HEADS + head
        products = tl.dot(_load_rows(q, rows, is_query, DIM, TILE_DIM), key_tile.T, input_precision="ieee")
        total += tl.load(weights + rows, is_query, other=0.0)[:, None] * tl.maximum(products, 0.0)
    tl.store(scores + queries[:, None] * key_count + columns[None, :], total, is_query[:, None] & is_column[None, :])


@triton.jit(do_not_specialize=["row_count", "block_count"])
def indexer_block_scores(
    q, blocks, scores, row_count, block_count,
    BLOCK_SIZE: tl.constexpr, DIM: tl.constexpr, TILE_DIM: tl.constexpr, TILE_ROWS: tl.constexpr,
    TILE_KEYS: tl.constexpr, TILE_BLOCKS: tl.constexpr,
):  # fmt: skip
    """Score several blocks for a tile of rows, each of which is one head of one query."""
    first_block = tl.program_id(0).to(tl.int64) * TILE_BLOCKS
    rows = tl.program_id(1).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    is_row = rows < row_count
    q_tile = _load_rows(q, rows, is_row, DIM, TILE_DIM)

    for block in range(first_block, tl.minimum(first_block + TILE_BLOCKS, block_count)):
        largest = tl.full([TILE_ROWS], float("-inf"), tl.float32)
        for start in tl.static_range(0, BLOCK_SIZE, TILE_KEYS):
            places = start + tl.arange(0, TILE_KEYS)
            is_key = places < BLOCK_SIZE
            key_tile = _load_rows(blocks, block * BLOCK_SIZE + places.to(tl.int64), is_key, DIM, TILE_DIM)
            products = tl.dot(q_tile, key_tile.T, input_precision="ieee")
            largest = tl.maximum(largest, tl.max(tl.where(is_key[None, :], products, float("-inf")), 1))
        tl.store(scores + rows * block_count + block, largest, is_row)
