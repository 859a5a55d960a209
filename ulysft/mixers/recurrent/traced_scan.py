"""Stand-ins that make the scan quick to trace on the meta device, and allocate what the real ones do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import Scan


class TracedScan(Scan):
    """Each full piece needs what the one before it did, so the first two calls show the peak of a long document."""

    def selected(self) -> Sequence[int]:
        return range(min(2, len(self.groups)))


class TracedRule(DeltaRule):
    """Allocates what flash-linear-attention does on a GPU, and the PyTorch rule on a CPU."""

    title = "traced"

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        key, value = k.shape[-1], v.shape[-1]
        square, state = self.chunk, key * value / self.chunk  # a token's share of its chunk's
        rows = len(sequences.chunks) * self.chunk * v.shape[1]
        saved: float
        if self.gpu:  # it saves q, k, v and one square; its backward pass holds each chunk's state and their gradients
            saved = q.nbytes + k.nbytes + v.nbytes + rows * (square * v.itemsize + 16)
            workspace = rows * (3 * key + 3 * value + 2 * state) * v.itemsize
        else:  # fitted to the real rule's allocations, all in float32
            saved = rows * (12 * key + 4 * value + 5.1 * square + state) * 4
            workspace = rows * (3 * key + 0.5 * value + 2.7 * square + 0.2 * state) * 4
        return _Allocate.apply(int(saved), int(workspace), q, k, v, g, beta, states)


class _Allocate(torch.autograd.Function):
    """The forward pass's own workspace is left out: the backward pass's is larger, and more is held beside it."""

    @staticmethod
    def forward(ctx: Any, saved: int, workspace: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.workspace, ctx.inputs = workspace, [(one.shape, one.dtype) for one in inputs]
        ctx.save_for_backward(inputs[0].new_empty(saved, dtype=torch.uint8))
        return torch.empty_like(inputs[2]), torch.empty_like(inputs[5])

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstates: Tensor) -> tuple[Tensor | None, ...]:
        _workspace = dout.new_empty(ctx.workspace, dtype=torch.uint8)
        return None, None, *(dout.new_empty(shape, dtype=dtype) for shape, dtype in ctx.inputs)
