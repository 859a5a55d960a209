"""The kernels of indexed attention in plain PyTorch. They are the kernels for CPUs, and the fallback on a GPU."""

import torch
from torch import Tensor

from ulysft.mixers.base import accum_dtype
from ulysft.mixers.sparse.kernels.base import NO_KEY, ScoreKernel, SparseKernel


class TorchSparseKernel(SparseKernel):
    title = "PyTorch's indexed attention"

    def _gather(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, ...]:
        dtype = accum_dtype(q.dtype)
        heads = torch.arange(k.shape[1], device=q.device)[:, None]
        keys, values = (tensor[indexes.clamp(min=0), heads].to(dtype) for tensor in (k, v))
        q = q.unflatten(1, (k.shape[1], -1)).to(dtype)
        scores = (q @ keys.mT * scale).masked_fill((indexes == NO_KEY)[:, :, None], -torch.inf)
        return q, keys, values, scores, heads

    def forward(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        _, _, values, scores, _ = self._gather(q, k, v, indexes, scale)
        out = scores.softmax(-1).nan_to_num() @ values
        return out.flatten(1, 2).to(q.dtype), scores.logsumexp(-1).flatten(1)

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
        queries, keys, values, scores, heads = self._gather(q, k, v, indexes, scale)
        dout, out, lse = (tensor.unflatten(1, (k.shape[1], -1)).to(dk.dtype) for tensor in (dout, out, lse))
        weights = (scores - lse[..., None]).exp().nan_to_num()
        dscores = weights * (dout @ values.mT - (dout * out).sum(-1, keepdim=True)) * scale
        dk.index_put_((indexes.clamp(min=0), heads), dscores.mT @ queries, accumulate=True)
        dv.index_put_((indexes.clamp(min=0), heads), weights.mT @ dout, accumulate=True)
        return (dscores @ keys).flatten(1, 2).to(q.dtype)


class TorchScoreKernel(ScoreKernel):
    title = "PyTorch's indexer"

    def relu_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        return (weights[:, None] @ (q.float() @ keys.float().T).relu())[:, 0]

    def block_scores(self, q: Tensor, blocks: Tensor) -> Tensor:
        return (q.float() @ blocks.flatten(0, 1).float().T).unflatten(-1, blocks.shape[:2]).amax(-1)
