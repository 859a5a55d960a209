"""The kernels of indexed attention in plain PyTorch. They are the kernels for CPUs, and the fallback on a GPU.

Both work through their input in tiles, so that their temporary tensors have a fixed size. All arithmetic is in at least
float32.
"""

import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.base import accum_dtype
from ulysft.mixers.sparse.kernels.base import NO_KEY, ScoreKernel, SparseKernel
from ulysft.mixers.sparse.kernels.views import is_start_of

# The elements of a tile's largest temporary tensor. On a CPU, they stay in the cache from one operation to the next.
# On a GPU, each operation must take longer than its launch.
CPU_TILE_ELEMENTS = 2**19
GPU_TILE_ELEMENTS = 2**25
# A tile of an indexer's scores has at least this many queries, so that its matrix product reuses the keys.
_MIN_SCORED_QUERIES = 64


class TilingMixin:
    """How a kernel divides its work. The traced kernels override both methods."""

    def tile_elements(self, like: Tensor) -> int:
        return GPU_TILE_ELEMENTS if like.is_cuda else CPU_TILE_ELEMENTS

    def slices(self, length: int, step: int) -> Iterable[slice]:
        return [slice(start, start + step) for start in range(0, length, step)]


class _Gathered(NamedTuple):
    """A tile of queries with the keys in their lists, for one key/value head."""

    kv_head: int
    rows: Tensor  # The lists, one after the other. Key 0 stands in for `NO_KEY`.
    scaled_queries: Tensor  # [queries, heads, key dim]
    keys: Tensor  # [queries, keys per query, key dim]
    values: Tensor  # [queries, keys per query, value dim]
    scores: Tensor  # [queries, heads, keys per query], with minus infinity for `NO_KEY`.


class TorchSparseKernel(TilingMixin, SparseKernel):
    """Copies the keys of a few queries next to each other, and attends to them with batched matrix products."""

    title = "plain PyTorch"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out = q.new_zeros(*q.shape[:2], v.shape[-1])
        lse = q.new_full(q.shape[:2], -torch.inf, dtype=accum_dtype(q.dtype))
        for tile, kv_head, lists in self._tiles(q, k, v, indexes):
            out[tile], lse[tile] = _attend(_gather(q[tile], k, v, kv_head, lists, scale))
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
        dq = q.new_zeros(q.shape)
        separate_dv = None if is_start_of(v, k) else dv
        for tile, kv_head, lists in self._tiles(q, k, v, indexes):
            dq[tile] = scale * _attend_backward(
                _gather(q[tile], k, v, kv_head, lists, scale), dout[tile], out[tile], lse[tile], dk, separate_dv
            )
        return dq

    def _tiles(
        self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor
    ) -> Iterable[tuple[tuple[slice, slice], int, Tensor]]:
        """Yield each tile's (queries, heads), its key/value head, and its lists as [queries, keys per query]."""
        if indexes.numel() == 0 or len(k) == 0:
            return
        kv_heads = k.shape[1]
        group_size = q.shape[1] // kv_heads
        elements_per_query = indexes.shape[-1] * max(k.shape[-1], v.shape[-1], group_size)
        tile_queries = max(1, self.tile_elements(q) // elements_per_query)
        indexes = indexes.expand(-1, kv_heads, -1)
        for heads, queries in itertools.product(self.slices(q.shape[1], group_size), self.slices(len(q), tile_queries)):
            kv_head = heads.start // group_size
            yield (queries, heads), kv_head, indexes[queries, kv_head]


def _gather(q: Tensor, k: Tensor, v: Tensor, kv_head: int, lists: Tensor, scale: float) -> _Gathered:
    dtype = accum_dtype(q.dtype)
    rows = lists.clamp(min=0).flatten()
    keys = k[:, kv_head].index_select(0, rows).unflatten(0, lists.shape).to(dtype)
    if is_start_of(v, k):
        values = keys[..., : v.shape[-1]]
    else:
        values = v[:, kv_head].index_select(0, rows).unflatten(0, lists.shape).to(dtype)
    scaled_queries = q.to(dtype) * scale
    scores = torch.bmm(scaled_queries, keys.mT)
    scores += torch.where(lists == NO_KEY, -torch.inf, 0.0)[:, None]
    return _Gathered(kv_head, rows, scaled_queries, keys, values, scores)


def _attend(gathered: _Gathered) -> tuple[Tensor, Tensor]:
    """Return a tile's output and log-sum-exp. This overwrites its scores."""
    max_scores = _finite(gathered.scores.amax(-1, keepdim=True))
    weights = gathered.scores.sub_(max_scores).exp_()
    totals = weights.sum(-1, keepdim=True)
    # The largest weight is 1, so only a query without keys has a total below 1.
    out = torch.bmm(weights, gathered.values).div_(totals.clamp(min=1))
    return out, totals.log_().add_(max_scores).squeeze(-1)


def _attend_backward(
    gathered: _Gathered, dout: Tensor, out: Tensor, lse: Tensor, dk: Tensor, dv: Tensor | None
) -> Tensor:
    """Return the gradient of a tile's scaled queries, and add to `dk` and `dv`. This overwrites what was gathered.

    Without `dv`, the values are the start of the keys, and their gradient is added to `dk`.
    """
    kv_head, rows, scaled_queries, keys, values, scores = gathered
    dout = dout.to(scores.dtype)
    weights = scores.sub_(_finite(lse)[..., None]).exp_()
    dscores = torch.bmm(dout, values.mT).sub_((dout * out).sum(-1, keepdim=True)).mul_(weights)
    dqueries = torch.bmm(dscores, keys)

    # The gradients take the place of the gathered keys and values, which is already in the cache.
    dkeys = torch.bmm(dscores.mT, scaled_queries, out=keys)
    if dv is None:
        dkeys[..., : dout.shape[-1]].baddbmm_(weights.mT, dout)
    else:
        _add_to_rows(dv, kv_head, rows, torch.bmm(weights.mT, dout, out=values))
    _add_to_rows(dk, kv_head, rows, dkeys)
    return dqueries


def _add_to_rows(total: Tensor, kv_head: int, rows: Tensor, gradients: Tensor) -> None:
    """Add the gradients of what `_gather` has copied to the places that it was copied from."""
    gradients = gradients.flatten(0, 1).to(total.dtype)
    target = total[:, kv_head]
    length, dim = target.shape
    if target.stride(0) % dim == 0:
        # On a CPU, `index_add_` is several times as fast with a contiguous target and int64 indexes. So the memory
        # between this head's rows, which holds other heads or the values, is viewed as more rows.
        row_step = target.stride(0) // dim
        target = target.as_strided(((length - 1) * row_step + 1, dim), (dim, 1))
        rows = rows.long() * row_step
    target.index_add_(0, rows, gradients)


def _finite(scores: Tensor) -> Tensor:
    """Replace the minus infinity of a query without keys, which would give NaN when subtracted from its scores."""
    return scores.clamp(min=torch.finfo(scores.dtype).min)


class TorchScoreKernel(TilingMixin, ScoreKernel):
    """Computes every head's score for a tile of queries and keys, and reduces them before it goes to the next tile."""

    title = "plain PyTorch"

    def relu_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        scores = q.new_empty(len(q), len(keys), dtype=torch.float32)
        for queries, columns in self._tiles(q, len(keys), keys_per_column=1):
            scores[queries, None, columns] = weights[queries, None].bmm(_products(q[queries], keys[columns]).relu_())
        return scores

    def block_scores(self, q: Tensor, blocks: Tensor) -> Tensor:
        block_count, block_size, _ = blocks.shape
        scores = q.new_empty(*q.shape[:2], block_count, dtype=torch.float32)
        for queries, columns in self._tiles(q, block_count, keys_per_column=block_size):
            keys = blocks[columns].flatten(0, 1)
            scores[queries, :, columns] = _products(q[queries], keys).unflatten(-1, (-1, block_size)).amax(-1)
        return scores

    def _tiles(self, q: Tensor, columns: int, keys_per_column: int) -> Iterable[tuple[slice, slice]]:
        """Return the queries and the columns of the result that each tile computes."""
        _, heads, dim = q.shape
        elements = self.tile_elements(q)
        max_keys = elements // max(_MIN_SCORED_QUERIES * heads, dim)
        tile_columns = max(1, min(columns, max_keys // keys_per_column))
        tile_queries = max(1, elements // (heads * max(tile_columns * keys_per_column, dim)))
        return itertools.product(self.slices(len(q), tile_queries), self.slices(columns, tile_columns))


def _products(q: Tensor, keys: Tensor) -> Tensor:
    """Return each `q . key` in float32, as [queries, heads, keys]."""
    return torch.mm(q.float().flatten(0, 1), keys.float().T).unflatten(0, q.shape[:2])
