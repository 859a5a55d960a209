"""Attention kernels for the meta device. They allocate what the real ones do, which is all that the plan needs."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from ulysft.mixers.attention.calls import Gradients, Kernel, KernelCall, OutputAndLse
from ulysft.mixers.attention.tiled_kernel import CPU_TILE_ELEMENTS, GPU_TILE_ELEMENTS, TiledKernel


class MetaKernel(Kernel):
    """Allocates what a kernel does. For a GPU that includes flash attention's workspace, which is the largest."""

    title = "traced"
    only_allocates = True

    def __init__(self, gpu: bool) -> None:
        self._gpu = gpu
        self.batches = gpu

    def for_capped_scores(self) -> Kernel:
        return _MetaTiledKernel(self._gpu)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        workspace = []  # It is only held until the gradients have been allocated beside it.
        if self._gpu:
            # Flash attention sums dq in float32, and has two rows of statistics.
            workspace += [q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, lse.shape, lse.shape)]
            if q.shape[1] != k.shape[1]:  # With grouped queries, it first makes dk and dv for each query head.
                workspace.append(k.new_empty(2, len(k), *q.shape[1:]))
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class _MetaTiledKernel(TiledKernel):
    """Runs only the tiled kernel's first tile, which takes as much memory as any."""

    only_allocates = True

    def __init__(self, gpu: bool) -> None:
        self._gpu = gpu

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        if self._gpu:  # The plan cannot know whether the GPU has flash-attn, so it leaves room for either kernel.
            MetaKernel(gpu=True).backward(dout, q, k, v, out, lse, call, scale)
        return super().backward(dout, q, k, v, out, lse, call, scale)

    def _tile_elements(self, q: Tensor) -> int:
        return GPU_TILE_ELEMENTS if self._gpu else CPU_TILE_ELEMENTS

    def _tiles(self, tokens: int, side: int) -> Iterator[slice]:
        return islice(super()._tiles(tokens, side), 1)
