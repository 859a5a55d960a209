"""Stand-ins for the meta device, which allocate what the real kernels do and are quick to trace."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ulysft.mixers.sparse.kernels.torch_kernels import (
    CPU_TILE_ELEMENTS,
    GPU_TILE_ELEMENTS,
    TilingMixin,
    TorchScoreKernel,
    TorchSparseKernel,
)
from ulysft.mixers.sparse.kernels.triton_kernels import TRITON_DTYPES


class _TracedKernel(TilingMixin):
    """Runs only the first tile of a PyTorch kernel, which needs as much memory as any other. Triton needs no tiles."""

    title = "traced"

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu

    def tile_elements(self, like: Tensor) -> int:
        return GPU_TILE_ELEMENTS if self.gpu else CPU_TILE_ELEMENTS

    def slices(self, length: int, step: int) -> Iterable[slice]:
        return [slice(0, step)] if length else []

    def stands_for_triton(self, q: Tensor) -> bool:
        return self.gpu and q.dtype in TRITON_DTYPES


class TracedSparseKernel(_TracedKernel, TorchSparseKernel):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        if self.stands_for_triton(q):
            return q.new_empty(*q.shape[:2], v.shape[-1]), q.new_empty(q.shape[:2], dtype=torch.float32)
        return super().forward(q, k, v, indexes, scale)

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
        if self.stands_for_triton(q):
            _lse_and_delta = lse.new_empty(2, *lse.shape, dtype=torch.float32)
            return q.new_empty(q.shape)
        return super().backward(dout, q, k, v, indexes, out, lse, scale, dk, dv)


class TracedScoreKernel(_TracedKernel, TorchScoreKernel):
    def relu_scores(self, q: Tensor, weights: Tensor, keys: Tensor) -> Tensor:
        if self.stands_for_triton(q):
            _inputs = [tensor.contiguous() for tensor in (q, weights, keys)]
            return q.new_empty(len(q), len(keys), dtype=torch.float32)
        return super().relu_scores(q, weights, keys)

    def block_scores(self, q: Tensor, blocks: Tensor) -> Tensor:
        if self.stands_for_triton(q):
            _inputs = [tensor.contiguous() for tensor in (q, blocks)]
            return q.new_empty(*q.shape[:2], len(blocks), dtype=torch.float32)
        return super().block_scores(q, blocks)
