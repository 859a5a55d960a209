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
        # A row is one head of one token, with padding to chunks.
        rows = len(sequences.chunks) * self.chunk * v.shape[1]
        row_bytes = self._fla_row_bytes if self.gpu else self._torch_row_bytes
        saved, workspace = row_bytes(k, v, has_beta=beta is not None, decay_per_channel=g.shape[-1] > 1)
        inputs = [states, v, q, k, g] if beta is None else [states, v, q, k, g, beta]
        return _AllocateLikeTheRule.apply(int(rows * saved), int(rows * workspace), *inputs)

    def _fla_row_bytes(self, k: Tensor, v: Tensor, *, has_beta: bool, decay_per_channel: bool) -> tuple[float, float]:
        """Return the bytes for each row that the forward pass saves, and that the backward pass needs besides."""
        key, own_key, value, square, state = self._row_elements(k, v)
        size, float_size = v.itemsize, torch.float32.itemsize
        # Every backward pass holds each chunk's state and its gradient.
        if not has_beta:  # The queries and keys are repeated for each head, and the states are in float32.
            return (2 * key + value) * size + float_size, 2 * key * size + 2 * state * float_size
        if decay_per_channel:
            saved = (2 * own_key + value + 2 * square) * size + key * float_size + 16
            return saved, (4 * key + 2 * value + 2 * state) * size + 2 * key * float_size
        return (2 * own_key + value + square) * size + 16, (3 * key + 3 * value + 2 * state) * size

    def _torch_row_bytes(self, k: Tensor, v: Tensor, *, has_beta: bool, decay_per_channel: bool) -> tuple[float, float]:
        """The same for the PyTorch rule. The factors are fitted to its allocations, which are all in float32."""
        key, own_key, value, square, state = self._row_elements(k, v)
        if not has_beta:
            saved, workspace = 2.5 * own_key + 3 * value + 3.5 * square + state, 3 * value + 0.7 * state
        elif decay_per_channel:
            saved, workspace = 32 * key + 2 * value + 4.1 * square + state, key + 2 * value
        else:
            saved, workspace = (
                5 * key + 2 * own_key + 2 * value + 9.1 * square + state,
                0.5 * key + 1.5 * value + 0.8 * square,
            )
        return saved * torch.float32.itemsize, workspace * torch.float32.itemsize

    def _row_elements(self, k: Tensor, v: Tensor) -> tuple[float, ...]:
        """Return the size of a key, a row's share of its key head, the size of a value, and a row's share of its
        chunk's [chunk, chunk] matrix and of its chunk's state.
        """
        (_, key_heads, key_dim), (_, heads, value_dim) = k.shape, v.shape
        return key_dim, key_dim * key_heads / heads, value_dim, self.chunk, key_dim * value_dim / self.chunk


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
