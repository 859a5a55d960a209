"""Adapts the attention kernels inside PyTorch to `calls.Kernel`. `flash_kernels.py` has those of flash-attn.

The adapters call ATen's operators directly. Those return the log-sum-exp and take it back, which
`scaled_dot_product_attention` does not.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.attention.buckets import SHORTEST_BUCKET, bucket_sides
from ulysft.mixers.attention.calls import Gradients, Kernel, KernelCall, OutputAndLse
from ulysft.mixers.attention.tiled_kernel import TiledKernel

aten: Any = torch.ops.aten

# The operators take their options by position, and these names say what the constants stand for.
_NO_DROPOUT = 0.0
_NO_BIAS = None
_COMPUTE_LSE = True
_NO_DEBUG_MASK = False
# On CUDA, the memory-efficient kernel's backward pass reads the log-sum-exp this many queries at a time.
_EFFICIENT_LSE_ALIGNMENT = 32


class CpuKernel(Kernel):
    """The kernel for CPUs. It takes one block in each call, and no sliding window."""

    title = "PyTorch's CPU flash attention"
    names = ("torch",)

    def for_capped_scores(self) -> Kernel:
        return TiledKernel()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *_heads_first(q, k, v), _NO_DROPOUT, call.causal, scale=scale
        )
        return _tokens_first(out), _tokens_first(lse)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_heads_first(dout, q, k, v, out, lse), _NO_DROPOUT, call.causal, scale=scale
        )
        return _tokens_first(dq), _tokens_first(dk), _tokens_first(dv)


class TorchFlashKernel(Kernel):
    """The variable-length flash attention that comes with PyTorch. Its log-sum-exp is [heads, tokens]."""

    title = "PyTorch's flash attention"
    names = ("torch",)
    batches = True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        options = {"scale": scale, **window_arguments(call)}
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *varlen_arguments(call), _NO_DROPOUT, call.causal, _NO_DEBUG_MASK, **options
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        # Without dropout, the state of the random generator is required but not read.
        unused_rng_state = torch.zeros(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
        tensors = (dout, q, k, v, out, lse.T.contiguous())
        options = {"scale": scale, **window_arguments(call)}
        return aten._flash_attention_backward(
            *tensors, *varlen_arguments(call), _NO_DROPOUT, call.causal, *unused_rng_state, **options
        )


class CudnnKernel(TorchFlashKernel):
    """Uses cuDNN for long blocks of the sizes in `buckets.py`, and flash attention for the rest and for windows."""

    title = "cuDNN"
    names = ("cudnn",)
    buckets_from: int

    def __init__(self, shortest: int = SHORTEST_BUCKET) -> None:
        self.buckets_from = shortest

    def takes(self, call: KernelCall) -> bool:
        """Whether this call goes to cuDNN."""
        sides = call.max_seqlen_q, call.max_seqlen_k
        is_bucket = min(sides) >= self.buckets_from and sides == bucket_sides(*sides, triangle=call.causal)
        return is_bucket and call.blocks == 1 and call.window is None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        if not self.takes(call):
            return super().forward(q, k, v, call, scale)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *_heads_first(q, k, v), _NO_BIAS, _COMPUTE_LSE, _NO_DROPOUT, call.causal, _NO_DEBUG_MASK, scale=scale
        )
        return _tokens_first(out), lse.reshape(q.shape[1], len(q)).T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        if not self.takes(call):
            return super().backward(dout, q, k, v, out, lse, call, scale)
        unused_seed = unused_offset = torch.zeros((), dtype=torch.int64, device=q.device)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *_heads_first(dout, q, k, v, out),
            lse.T.contiguous().view(1, -1, len(q), 1),
            unused_seed,
            unused_offset,
            _NO_BIAS,
            None,  # A single block needs neither cu_seqlens_q nor cu_seqlens_k.
            None,
            len(q),
            len(k),
            _NO_DROPOUT,
            call.causal,
            scale=scale,
        )
        return _tokens_first(dq), _tokens_first(dk), _tokens_first(dv)


class EfficientKernel(Kernel):
    """The last resort on a GPU: for float32, for heads larger than 256, and for GPUs older than Ampere.

    It needs a key/value head for each query head, so those are repeated, and their gradients summed.
    """

    title = "PyTorch's memory-efficient attention"
    names = ("torch",)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *_heads_first(q, _repeat_kv(k, q), _repeat_kv(v, q)),
            _NO_BIAS,
            _COMPUTE_LSE,
            _NO_DROPOUT,
            call.causal,
            scale=scale,
        )
        return _tokens_first(out), _tokens_first(lse).narrow(0, 0, len(q))  # The log-sum-exp comes padded.

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        padding = 0 if torch.version.hip else -len(q) % _EFFICIENT_LSE_ALIGNMENT
        lse = torch.nn.functional.pad(lse.T, (0, padding), value=torch.inf).contiguous().unsqueeze(0)
        unused_seed = unused_offset = torch.zeros((), dtype=torch.int64)
        inputs = _heads_first(dout, q, _repeat_kv(k, q), _repeat_kv(v, q))
        needs_grad = [True, True, True, False]  # These stand for q, k, v and the bias.
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *inputs,
            _NO_BIAS,
            *_heads_first(out),
            lse,
            unused_seed,
            unused_offset,
            _NO_DROPOUT,
            needs_grad,
            call.causal,
            scale=scale,
        )
        kv_heads = k.shape[1]
        dk, dv = (_tokens_first(grad).unflatten(1, (kv_heads, -1)).sum(2) for grad in (dk, dv))
        return _tokens_first(dq), dk, dv


class VarlenArguments(NamedTuple):
    """The lengths that every variable-length flash attention takes, under these names and in this order."""

    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int
    max_seqlen_k: int


def varlen_arguments(call: KernelCall) -> VarlenArguments:
    """Return a call's lengths for flash attention.

    `max_seqlen_q` is at least 2. For a single query, flash attention would take its path for decoding, which folds the
    heads into the length.
    """
    return VarlenArguments(call.cu_seqlens_q, call.cu_seqlens_k, max(2, call.max_seqlen_q), call.max_seqlen_k)


def window_arguments(call: KernelCall) -> dict[str, int]:
    """Return a call's sliding window for flash attention, which does not count the query itself. -1 means no limit."""
    left, right = (-1, -1) if call.window is None else (call.window - 1, 0)
    return {"window_size_left": left, "window_size_right": right}


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    """View each tensor of [tokens, heads, ...] as [1, heads, tokens, ...]."""
    return [tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors]


def _tokens_first(tensor: Tensor) -> Tensor:
    """View a tensor of [1, heads, tokens, ...] as [tokens, heads, ...]."""
    return tensor.squeeze(0).transpose(0, 1)


def _repeat_kv(kv: Tensor, q: Tensor) -> Tensor:
    """Repeat each key or value head once for each of its query heads."""
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)
