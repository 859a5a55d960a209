"""Stand-ins that make the scan quick to trace on the meta device, and allocate what the real code does."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.scan import ScanPlan
from ulysft.mixers.recurrent.shape import Rule


class TracedScanPlan(ScanPlan):
    """Runs only the first two calls. They show a long document's peak, since every full piece needs the same memory."""

    def calls_to_run(self) -> Sequence[int]:
        return range(min(2, len(self.pieces_by_call)))


class TracedRule(Rule):
    """Allocates what flash-linear-attention does on a GPU, or what the PyTorch rule does on a CPU."""

    title = "traced"

    def __init__(self, gpu: bool) -> None:
        self.gpu = gpu

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        key_dim, value_dim = k.shape[-1], v.shape[-1]
        # The sizes below are in elements for each row, which is one value head of one token, with padding to chunks.
        rows = len(sequences.chunks) * self.chunk * v.shape[1]
        square = self.chunk  # A row's share of its chunk's [chunk, chunk] matrix.
        state = key_dim * value_dim / self.chunk  # A row's share of its chunk's state.
        saved_bytes: float
        if self.gpu:
            # The forward pass saves q, k, v and one square. The backward pass holds each chunk's state and gradient.
            saved_bytes = q.nbytes + k.nbytes + v.nbytes + rows * (square * v.itemsize + 16)
            workspace_bytes = rows * (3 * key_dim + 3 * value_dim + 2 * state) * v.itemsize
        else:
            # These factors are fitted to the real rule's allocations, which are all in float32.
            itemsize = torch.float32.itemsize
            saved_bytes = rows * (12 * key_dim + 4 * value_dim + 5.1 * square + state) * itemsize
            workspace_bytes = rows * (3 * key_dim + 0.5 * value_dim + 2.7 * square + 0.2 * state) * itemsize
        return _AllocateLikeTheRule.apply(int(saved_bytes), int(workspace_bytes), states, v, q, k, g, *([] if beta is None else [beta]))


class _AllocateLikeTheRule(torch.autograd.Function):
    """Holds `saved_bytes` from the forward to the backward pass, and `workspace_bytes` during the backward pass.

    The forward pass's own workspace is left out. The backward pass's is larger, and more is held beside it.
    """

    @staticmethod
    def forward(ctx: Any, saved_bytes: int, workspace_bytes: int, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        states, v = inputs[:2]
        ctx.workspace_bytes = workspace_bytes
        ctx.input_types = [(tensor.shape, tensor.dtype) for tensor in inputs]
        ctx.save_for_backward(v.new_empty(saved_bytes, dtype=torch.uint8))
        return torch.empty_like(v), torch.empty_like(states)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, dstates: Tensor) -> tuple[Tensor | None, ...]:
        _workspace = dout.new_empty(ctx.workspace_bytes, dtype=torch.uint8)
        return None, None, *(dout.new_empty(shape, dtype=dtype) for shape, dtype in ctx.input_types)
