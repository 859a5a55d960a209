"""The kernels of indexed attention for GPUs, which launch the Triton programs. Triton is imported when one is made.

The tile sizes are fixed, so nothing is tuned at start-up. They are chosen so that the released models' sizes need at
most 99 KiB of shared memory, which every NVIDIA GPU since Ampere has, and spill next to no registers.
"""

import math
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.sparse.kernels.base import ScoreKernel, SparseKernel
from ulysft.mixers.sparse.kernels.views import is_start_of

# In float32, the tiles would not fit, and tensor cores would round to TF32.
TRITON_DTYPES = (torch.bfloat16, torch.float16)

_MIN_TILE = 16  # The shortest side of a matrix product in Triton.
_BLOCKS_PER_PROGRAM = 32


class _Tiles(NamedTuple):
    """What one program of attention works on at a time."""

    heads: int
    keys: int
    warps: int
    stages: int  # The depth of the pipeline that loads the next tiles while one is computed.

    def options(self) -> dict[str, int]:
        return {"TILE_HEADS": self.heads, "TILE_KEYS": self.keys, "num_warps": self.warps, "num_stages": self.stages}


class _AttentionTiles(NamedTuple):
    forward: _Tiles
    dq: _Tiles
    dk_dv: _Tiles


def _attention_tiles(head_dim: int) -> _AttentionTiles:
    if head_dim <= 128:
        return _AttentionTiles(_Tiles(16, 64, 4, 3), _Tiles(16, 64, 4, 3), _Tiles(16, 32, 4, 2))
    if head_dim <= 256:
        return _AttentionTiles(_Tiles(16, 32, 4, 3), _Tiles(16, 32, 4, 3), _Tiles(16, 32, 4, 2))
    return _AttentionTiles(_Tiles(32, 32, 8, 3), _Tiles(16, 32, 8, 3), _Tiles(32, 16, 8, 2))


class TritonSparseKernel(SparseKernel):
    """Reads each key straight from its place, so it needs no temporary copy of the keys."""

    title = "Triton"

    def __init__(self) -> None:
        self._programs = import_module("ulysft.mixers.sparse.kernels.triton_attention")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:2], v.shape[-1])
        lse = q.new_empty(q.shape[:2], dtype=torch.float32)
        tiles = _attention_tiles(k.shape[-1]).forward
        self._programs.indexed_attention_forward[_grid_over_heads(q, k, tiles)](
            *_with_strides(q, k, v, out), lse, **_shared_arguments(q, k, v, indexes, scale), **tiles.options()
        )
        return out, lse

    def backward(
        self,
        dout: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        indexes: Tensor,
        out: Tensor,
        lse: Tensor,
        scale: float,
        dk: Tensor,
        dv: Tensor,
    ) -> Tensor:
        dq = q.new_empty(q.shape)
        # A new tensor is aligned, so the programs are not compiled again for a chunk that starts at an odd query.
        lse = lse.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        delta = torch.empty_like(lse)
        tiles = _attention_tiles(k.shape[-1])
        arguments = _shared_arguments(q, k, v, indexes, scale)
        self._programs.indexed_attention_dq[_grid_over_heads(q, k, tiles.dq)](
            *_with_strides(q, k, v, out, dout, dq), lse, delta, **arguments, **tiles.dq.options()
        )
        key_tiles = math.ceil(indexes.shape[-1] / tiles.dk_dv.keys)
        self._programs.indexed_attention_dk_dv[len(q) * key_tiles, k.shape[1]](
            *_with_strides(q, k, v, dout, dk, dv), lse, delta, **arguments, **tiles.dk_dv.options()
        )
        return dq


def _grid_over_heads(q: Tensor, k: Tensor, tiles: _Tiles) -> tuple[int, int]:
    """Return a grid with a program for each query, key/value head, and tile of the heads that share it."""
    kv_heads = k.shape[1]
    return len(q) * math.ceil(q.shape[1] // kv_heads / tiles.heads), kv_heads


def _with_strides(*tensors: Tensor) -> list[tuple[Tensor, int, int]]:
    return [(tensor, tensor.stride(0), tensor.stride(1) if tensor.shape[1] > 1 else 0) for tensor in tensors]


def _shared_arguments(q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> dict[str, Any]:
    """Return the arguments that all three programs of attention take."""
    values_in_keys = is_start_of(v, k)
    key_dim = v.shape[-1] if values_in_keys else k.shape[-1]
    return {
        "indexes": indexes,
        "query_stride": indexes.stride(0),
        "list_stride": indexes.stride(1) if indexes.shape[1] > 1 else 0,
        "list_length": indexes.shape[2],
        "scale": float(scale),
        "KV_HEADS": k.shape[1],
        "HEADS_PER_KV": q.shape[1] // k.shape[1],
        "KEY_DIM": key_dim,
        "EXTRA_DIM": k.shape[-1] - key_dim,
        "VALUE_DIM": v.shape[-1],
        "VALUES_IN_KEYS": values_in_keys,
    }


class TritonScoreKernel(ScoreKernel):
    """Reduces the heads' products in registers, so only the result is written to memory."""

    title = "Triton"

    def __init__(self) -> None:
        self._programs = import_module("ulysft.mixers.sparse.kernels.triton_scores")

    def relu_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        q, keys = _contiguous_in_one_dtype(q, keys)
        query_count, heads, dim = q.shape
        scores = q.new_empty(query_count, len(keys), dtype=torch.float32)
        tile_queries, tile_keys = _score_tiles(q)
        self._programs.indexer_relu_scores[math.ceil(len(keys) / tile_keys), math.ceil(query_count / tile_queries)](
            *(q, weights.contiguous(), keys, scores, query_count, len(keys)),
            HEADS=heads,
            DIM=dim,
            TILE_DIM=_tile_side(dim),
            TILE_QUERIES=tile_queries,
            TILE_KEYS=tile_keys,
            num_warps=4,
            num_stages=2,
        )
        return scores

    def block_scores(self, q: Tensor, blocks: Tensor) -> Tensor:
        q, blocks = _contiguous_in_one_dtype(q, blocks)
        block_count, block_size, dim = blocks.shape
        row_count = q.shape[0] * q.shape[1]
        scores = q.new_empty(*q.shape[:2], block_count, dtype=torch.float32)
        tile_rows, tile_keys = _score_tiles(q)
        grid = math.ceil(block_count / _BLOCKS_PER_PROGRAM), math.ceil(row_count / tile_rows)
        self._programs.indexer_block_scores[grid](
            *(q, blocks, scores, row_count, block_count),
            BLOCK_SIZE=block_size,
            DIM=dim,
            TILE_DIM=_tile_side(dim),
            TILE_ROWS=tile_rows,
            TILE_KEYS=min(tile_keys, _tile_side(block_size)),
            TILE_BLOCKS=_BLOCKS_PER_PROGRAM,
            num_warps=4,
            num_stages=2,
        )
        return scores


def _contiguous_in_one_dtype(q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(q.dtype, keys.dtype)
    return q.to(dtype).contiguous(), keys.to(dtype).contiguous()


def _score_tiles(q: Tensor) -> tuple[int, int]:
    """Return the queries and the keys in a tile of scores."""
    row_bytes = q.shape[-1] * q.itemsize
    if row_bytes <= 256:
        return 64, 128
    return (64, 64) if row_bytes <= 512 else (32, 32)


def _tile_side(length: int) -> int:
    """Return the shortest side of a tile that holds `length` elements. It is a power of two."""
    return max(_MIN_TILE, 1 << (length - 1).bit_length())
