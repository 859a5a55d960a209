"""An attention kernel in plain PyTorch, for soft-capped scores, which neither PyTorch's kernels nor cuDNN compute.

Like flash attention, it holds only one tile of the scores at a time, and computes that tile again in the backward pass.
Inside this file, a tile of tokens is [key/value heads, tokens x the query heads of each, dim], in at least float32.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ulysft.mixers.attention.calls import Gradients, Kernel, KernelCall, OutputAndLse
from ulysft.mixers.base import accum_dtype

# The most scores in a tile, over all heads. A GPU needs enough work for each launch, and a CPU must stay in its cache.
GPU_TILE_ELEMENTS = 2**25
CPU_TILE_ELEMENTS = 2**18
_MIN_TILE_SIDE = 64


class TiledKernel(Kernel):
    """Takes one block in each call, and no sliding window. It runs on any device."""

    title = "tiled attention in plain PyTorch"
    names = ("torch",)
    caps_scores = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        kv_heads, side = k.shape[1], self._tile_side(q)
        out = q.new_empty(*q.shape[:2], v.shape[2])
        lse = q.new_empty(*q.shape[:2], 1, dtype=accum_dtype(q.dtype))
        for rows in self._tiles(len(q), side):
            q_tile = _read_tile(q[rows], kv_heads)
            out_tile = q_tile.new_zeros(*q_tile.shape[:2], v.shape[2])
            lse_tile = q_tile.new_full((*q_tile.shape[:2], 1), -torch.inf)
            for keys in self._tiles(rows.stop if call.causal else len(k), side):
                scores = _scores(q_tile, _read_tile(k[keys], kv_heads), scale, call.softcap)
                if call.causal and keys == rows:
                    _hide_later_keys(scores)
                # This is an online softmax: the output so far shrinks to its share of all the keys so far.
                max_score = torch.maximum(scores.amax(2, keepdim=True), lse_tile)
                weights = scores.sub_(max_score).exp_()
                earlier_weight = (lse_tile - max_score).exp_()
                total_weight = weights.sum(2, keepdim=True).add_(earlier_weight)
                out_tile.mul_(earlier_weight).baddbmm_(weights, _read_tile(v[keys], kv_heads)).div_(total_weight)
                lse_tile = max_score + total_weight.log_()
                del scores, weights  # Free them before the next tile is allocated.
            _write_tile(out[rows], out_tile)
            _write_tile(lse[rows], lse_tile)
        return out, lse.squeeze(2)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        kv_heads, side = k.shape[1], self._tile_side(q)
        dq = q.new_empty(q.shape)
        dk = k.new_zeros(k.shape, dtype=lse.dtype)
        dv = v.new_zeros(v.shape, dtype=lse.dtype)
        for rows in self._tiles(len(q), side):
            q_tile, dout_tile = _read_tile(q[rows], kv_heads), _read_tile(dout[rows], kv_heads)
            lse_tile = _read_tile(lse[rows].unsqueeze(2), kv_heads)
            # The softmax's backward pass subtracts this: the mean of the weights' gradients, over all of the keys.
            mean_dweight = (dout_tile * _read_tile(out[rows], kv_heads)).sum(2, keepdim=True)
            dq_tile = torch.zeros_like(q_tile)
            for keys in self._tiles(rows.stop if call.causal else len(k), side):
                k_tile, v_tile = _read_tile(k[keys], kv_heads), _read_tile(v[keys], kv_heads)
                scores = _scores(q_tile, k_tile, scale, call.softcap)
                weights = scores - lse_tile
                if call.causal and keys == rows:
                    _hide_later_keys(weights)
                weights.exp_()
                dscores = torch.bmm(dout_tile, v_tile.mT).sub_(mean_dweight).mul_(weights)
                if call.softcap:  # The derivative of tanh is 1 - tanh^2.
                    dscores.addcmul_(dscores, scores.square_(), value=-(call.softcap**-2))
                dq_tile.baddbmm_(dscores, k_tile, alpha=scale)
                dk[keys].add_(torch.bmm(dscores.mT, q_tile).transpose(0, 1), alpha=scale)
                dv[keys].add_(torch.bmm(weights.mT, dout_tile).transpose(0, 1))
                del scores, weights, dscores
            _write_tile(dq[rows], dq_tile)
        return dq, dk, dv

    def _tile_elements(self, q: Tensor) -> int:
        return CPU_TILE_ELEMENTS if q.is_cpu else GPU_TILE_ELEMENTS

    def _tile_side(self, q: Tensor) -> int:
        """Return the tokens on each side of a tile, which is a power of two."""
        longest = math.isqrt(self._tile_elements(q) // q.shape[1])
        return max(_MIN_TILE_SIDE, 2 ** longest.bit_length() // 2)

    def _tiles(self, tokens: int, side: int) -> Iterator[slice]:
        return (slice(start, min(start + side, tokens)) for start in range(0, tokens, side))


def _scores(q_tile: Tensor, k_tile: Tensor, scale: float, softcap: float | None) -> Tensor:
    products = torch.bmm(q_tile, k_tile.mT)
    if softcap:
        return products.mul_(scale / softcap).tanh_().mul_(softcap)
    return products.mul_(scale)


def _hide_later_keys(scores: Tensor) -> None:
    """Apply the causal mask in place, to a tile whose queries and keys are the same tokens."""
    tokens = scores.shape[2]
    is_later = torch.ones(tokens, tokens, dtype=torch.bool, device=scores.device).triu_(1)
    scores.unflatten(1, (tokens, -1)).masked_fill_(is_later.unsqueeze(1), -torch.inf)


def _read_tile(tensor: Tensor, kv_heads: int) -> Tensor:
    """Return [tokens, heads, dim] in the layout of a tile."""
    by_kv_head = tensor.unflatten(1, (kv_heads, -1)).transpose(0, 1)
    return by_kv_head.to(accum_dtype(tensor.dtype), memory_format=torch.contiguous_format).flatten(1, 2)


def _write_tile(target: Tensor, tile: Tensor) -> None:
    """Copy a tile into [tokens, heads, dim]."""
    target.unflatten(1, (len(tile), -1)).copy_(tile.unflatten(1, (len(target), -1)).transpose(0, 1))
