"""Stand-ins that make the scan quick to trace on the meta device, and allocate what the real ones do."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.attention.pieces import Sequences
from ulysft.attention.recurrence import DeltaRule
from ulysft.attention.scan import Scan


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
        size = 8 * v.nbytes
        return _Allocate.apply(size, size, size, q, k, v, g, beta, states)


class _Allocate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, saved: int, forward: int, backward: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        ctx.backward_bytes = backward
        ctx.save_for_backward(inputs[0].new_empty(saved, dtype=torch.uint8), *inputs)
        _workspace = inputs[0].new_empty(forward, dtype=torch.uint8)
        return torch.empty_like(inputs[2]), torch.empty_like(inputs[5])

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstates: Tensor) -> tuple[Tensor | None, ...]:
        _workspace = dout.new_empty(ctx.backward_bytes, dtype=torch.uint8)
        return None, None, None, *map(torch.empty_like, ctx.saved_tensors[1:])
