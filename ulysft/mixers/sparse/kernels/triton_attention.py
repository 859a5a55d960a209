"""The Triton programs of indexed attention. Importing this module imports Triton.

No two queries share a list, so a program takes one query, and the heads that share a key/value head form the other side
of its matrix products. The keys are the rows of those products and the heads the columns, because tensor cores need
many rows but only a few columns.

A tile's sides must be powers of two. Latent attention's keys of 576 elements are therefore read in two parts: the 512
that are also the values, and an *extra* part of 64. Other keys have no extra part.

Each tensor of [tokens, heads, dim] is passed as (pointer, token stride, head stride).
"""

# Triton reads a parameter's annotation as its type on the GPU, so only the constants have one.
# mypy: disable-error-code="no-untyped-def"

import triton
import triton.language as tl

# The length of the lists varies from call to call, and with it their strides and alignment. No value of these arguments
# may cause a new compilation.
_jit_for_any_lists = triton.jit(do_not_specialize=["indexes", "query_stride", "list_stride", "list_length"])


@triton.jit
def _addresses(tensor, tokens, heads, START: tl.constexpr, DIM: tl.constexpr):
    """Return the addresses of `DIM` elements from `START` on, for one token and several heads or the other way round.

    They are padded to a tile's width, and the mask that is returned with them is false on the padding.
    """
    pointer, token_stride, head_stride = tensor
    elements = tl.arange(0, _tile_width(DIM))[None, :]
    starts = tokens.to(tl.int64) * token_stride + heads.to(tl.int64) * head_stride
    return pointer + starts[:, None] + START + elements, elements < DIM


@triton.constexpr_function
def _tile_width(dim):
    return max(16, triton.next_power_of_2(dim))


@triton.jit
def _load(tensor, tokens, heads, is_row, START: tl.constexpr, DIM: tl.constexpr):
    addresses, is_element = _addresses(tensor, tokens, heads, START, DIM)
    return tl.load(addresses, is_row[:, None] & is_element, other=0.0)


@triton.jit
def _store(tensor, tokens, heads, is_row, START: tl.constexpr, DIM: tl.constexpr, tile):
    addresses, is_element = _addresses(tensor, tokens, heads, START, DIM)
    tl.store(addresses, tile, is_row[:, None] & is_element)


@triton.jit
def _add(tensor, tokens, heads, is_row, START: tl.constexpr, DIM: tl.constexpr, tile):
    addresses, is_element = _addresses(tensor, tokens, heads, START, DIM)
    tl.atomic_add(addresses, tile, is_row[:, None] & is_element, sem="relaxed")


@triton.jit
def _head_tile(kv_head, start, HEADS_PER_KV: tl.constexpr, TILE_HEADS: tl.constexpr):
    """Return a tile of the heads that share `kv_head`, and a mask that is false past the last of them."""
    in_group = start + tl.arange(0, TILE_HEADS)
    return kv_head * HEADS_PER_KV + in_group, in_group < HEADS_PER_KV


@triton.jit
def _key_tile(key_list, start, list_length, TILE_KEYS: tl.constexpr):
    """Return a tile of a list's keys, and a mask that is false for `NO_KEY` and past the list's end."""
    places = start + tl.arange(0, TILE_KEYS)
    keys = tl.load(key_list + places, places < list_length, other=-1)
    return keys, keys >= 0


@triton.jit
def _dot(left, right, total=None):
    return tl.dot(left, right, total, input_precision="ieee")  # The precision matters only for float32.


@_jit_for_any_lists
def indexed_attention_forward(
    q, k, v, out, lse, indexes, query_stride, list_stride, list_length, scale,
    KV_HEADS: tl.constexpr, HEADS_PER_KV: tl.constexpr, KEY_DIM: tl.constexpr, EXTRA_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUES_IN_KEYS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Attend with one query and a tile of its heads, with an online softmax over the tiles of its list."""
    head_tiles = tl.cdiv(HEADS_PER_KV, TILE_HEADS)
    query, kv_head = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(1).to(tl.int64)
    heads, is_head = _head_tile(kv_head, tl.program_id(0) % head_tiles * TILE_HEADS, HEADS_PER_KV, TILE_HEADS)
    key_list = indexes + query * query_stride + kv_head * list_stride
    q_tile = _load(q, query, heads, is_head, 0, KEY_DIM)
    if EXTRA_DIM:
        q_extra = _load(q, query, heads, is_head, KEY_DIM, EXTRA_DIM)

    # The maximum starts finite, so that a tile without keys gets weights of zero, and not NaN.
    max_scores = tl.full([TILE_HEADS], -1e30, tl.float32)
    totals = tl.zeros([TILE_HEADS], tl.float32)
    out_sum = tl.zeros([_tile_width(VALUE_DIM), TILE_HEADS], tl.float32)
    for start in range(0, list_length, TILE_KEYS):
        keys, is_key = _key_tile(key_list, start, list_length, TILE_KEYS)
        k_tile = _load(k, keys, kv_head, is_key, 0, KEY_DIM)
        v_tile = k_tile if VALUES_IN_KEYS else _load(v, keys, kv_head, is_key, 0, VALUE_DIM)
        scores = _dot(k_tile, q_tile.T)
        if EXTRA_DIM:
            scores = _dot(_load(k, keys, kv_head, is_key, KEY_DIM, EXTRA_DIM), q_extra.T, scores)
        scores = tl.where(is_key[:, None], scores * scale, float("-inf"))

        new_max_scores = tl.maximum(max_scores, tl.max(scores, 0))
        rescale = tl.exp(max_scores - new_max_scores)
        weights = tl.exp(scores - new_max_scores[None, :])
        totals = totals * rescale + tl.sum(weights, 0)
        out_sum = _dot(v_tile.T, weights.to(v_tile.dtype), out_sum * rescale[None, :])
        max_scores = new_max_scores

    has_keys = totals > 0
    totals = tl.where(has_keys, totals, 1.0)
    _store(out, query, heads, is_head, 0, VALUE_DIM, (out_sum / totals[None, :]).T)
    lse_tile = tl.where(has_keys, max_scores + tl.log(totals), float("-inf"))
    tl.store(lse + query * (KV_HEADS * HEADS_PER_KV) + heads, lse_tile, is_head)


@triton.jit
def _weights_and_dscores(scores, v_tile, dout_tile, lse_tile, delta_tile, is_key, scale):
    """Return the attention weights, and the gradient of the unscaled `scores`. Both are [keys, heads]."""
    weights = tl.exp(tl.where(is_key[:, None], scores * scale - lse_tile[None, :], float("-inf")))
    dscores = weights * (_dot(v_tile, dout_tile.T) - delta_tile[None, :]) * scale
    return weights.to(v_tile.dtype), dscores.to(v_tile.dtype)


@_jit_for_any_lists
def indexed_attention_dq(
    q, k, v, out, dout, dq, lse, delta, indexes, query_stride, list_stride, list_length, scale,
    KV_HEADS: tl.constexpr, HEADS_PER_KV: tl.constexpr, KEY_DIM: tl.constexpr, EXTRA_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUES_IN_KEYS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Compute dq for one query and a tile of its heads. Also store `delta`, the sum of `out * dout` for each head."""
    head_tiles = tl.cdiv(HEADS_PER_KV, TILE_HEADS)
    query, kv_head = (tl.program_id(0) // head_tiles).to(tl.int64), tl.program_id(1).to(tl.int64)
    heads, is_head = _head_tile(kv_head, tl.program_id(0) % head_tiles * TILE_HEADS, HEADS_PER_KV, TILE_HEADS)
    key_list = indexes + query * query_stride + kv_head * list_stride
    q_tile = _load(q, query, heads, is_head, 0, KEY_DIM)
    dout_tile = _load(dout, query, heads, is_head, 0, VALUE_DIM)
    delta_tile = tl.sum(_load(out, query, heads, is_head, 0, VALUE_DIM).to(tl.float32) * dout_tile.to(tl.float32), 1)
    head_offsets = query * (KV_HEADS * HEADS_PER_KV) + heads
    tl.store(delta + head_offsets, delta_tile, is_head)
    lse_tile = tl.load(lse + head_offsets, is_head, other=0.0)

    dq_sum = tl.zeros([_tile_width(KEY_DIM), TILE_HEADS], tl.float32)
    if EXTRA_DIM:
        q_extra = _load(q, query, heads, is_head, KEY_DIM, EXTRA_DIM)
        dq_extra_sum = tl.zeros([_tile_width(EXTRA_DIM), TILE_HEADS], tl.float32)
    for start in range(0, list_length, TILE_KEYS):
        keys, is_key = _key_tile(key_list, start, list_length, TILE_KEYS)
        k_tile = _load(k, keys, kv_head, is_key, 0, KEY_DIM)
        v_tile = k_tile if VALUES_IN_KEYS else _load(v, keys, kv_head, is_key, 0, VALUE_DIM)
        scores = _dot(k_tile, q_tile.T)
        if EXTRA_DIM:
            k_extra = _load(k, keys, kv_head, is_key, KEY_DIM, EXTRA_DIM)
            scores = _dot(k_extra, q_extra.T, scores)
        _, dscores = _weights_and_dscores(scores, v_tile, dout_tile, lse_tile, delta_tile, is_key, scale)
        dq_sum = _dot(k_tile.T, dscores, dq_sum)
        if EXTRA_DIM:
            dq_extra_sum = _dot(k_extra.T, dscores, dq_extra_sum)

    _store(dq, query, heads, is_head, 0, KEY_DIM, dq_sum.T)
    if EXTRA_DIM:
        _store(dq, query, heads, is_head, KEY_DIM, EXTRA_DIM, dq_extra_sum.T)


@_jit_for_any_lists
def indexed_attention_dk_dv(
    q, k, v, dout, dk, dv, lse, delta, indexes, query_stride, list_stride, list_length, scale,
    KV_HEADS: tl.constexpr, HEADS_PER_KV: tl.constexpr, KEY_DIM: tl.constexpr, EXTRA_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr, VALUES_IN_KEYS: tl.constexpr, TILE_HEADS: tl.constexpr, TILE_KEYS: tl.constexpr,
):  # fmt: skip
    """Add one query's share to the gradients of a tile of its keys and values.

    Other queries add to the same keys, so the additions are atomic. They are the costly part, which is why this program
    first sums over all heads, and is not part of the one for dq.
    """
    key_tiles = tl.cdiv(list_length, TILE_KEYS)
    query, kv_head = (tl.program_id(0) // key_tiles).to(tl.int64), tl.program_id(1).to(tl.int64)
    key_list = indexes + query * query_stride + kv_head * list_stride
    keys, is_key = _key_tile(key_list, tl.program_id(0) % key_tiles * TILE_KEYS, list_length, TILE_KEYS)
    if tl.max(keys) < 0:
        return
    k_tile = _load(k, keys, kv_head, is_key, 0, KEY_DIM)
    v_tile = k_tile if VALUES_IN_KEYS else _load(v, keys, kv_head, is_key, 0, VALUE_DIM)

    dk_sum = tl.zeros([_tile_width(KEY_DIM), TILE_KEYS], tl.float32)
    if EXTRA_DIM:
        k_extra = _load(k, keys, kv_head, is_key, KEY_DIM, EXTRA_DIM)
        dk_extra_sum = tl.zeros([_tile_width(EXTRA_DIM), TILE_KEYS], tl.float32)
    if not VALUES_IN_KEYS:
        dv_sum = tl.zeros([_tile_width(VALUE_DIM), TILE_KEYS], tl.float32)
    for start in range(0, HEADS_PER_KV, TILE_HEADS):
        heads, is_head = _head_tile(kv_head, start, HEADS_PER_KV, TILE_HEADS)
        q_tile = _load(q, query, heads, is_head, 0, KEY_DIM)
        dout_tile = _load(dout, query, heads, is_head, 0, VALUE_DIM)
        head_offsets = query * (KV_HEADS * HEADS_PER_KV) + heads
        lse_tile = tl.load(lse + head_offsets, is_head, other=0.0)
        delta_tile = tl.load(delta + head_offsets, is_head, other=0.0)
        scores = _dot(k_tile, q_tile.T)
        if EXTRA_DIM:
            q_extra = _load(q, query, heads, is_head, KEY_DIM, EXTRA_DIM)
            scores = _dot(k_extra, q_extra.T, scores)
        weights, dscores = _weights_and_dscores(scores, v_tile, dout_tile, lse_tile, delta_tile, is_key, scale)
        dk_sum = _dot(q_tile.T, dscores.T, dk_sum)
        if EXTRA_DIM:
            dk_extra_sum = _dot(q_extra.T, dscores.T, dk_extra_sum)
        if VALUES_IN_KEYS:
            dk_sum = _dot(dout_tile.T, weights.T, dk_sum)
        else:
            dv_sum = _dot(dout_tile.T, weights.T, dv_sum)

    _add(dk, keys, kv_head, is_key, 0, KEY_DIM, dk_sum.T)
    if EXTRA_DIM:
        _add(dk, keys, kv_head, is_key, KEY_DIM, EXTRA_DIM, dk_extra_sum.T)
    if not VALUES_IN_KEYS:
        _add(dv, keys, kv_head, is_key, 0, VALUE_DIM, dv_sum.T)
