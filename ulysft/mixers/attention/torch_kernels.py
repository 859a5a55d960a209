"""Adapters from `calls.Kernel` to the attention kernels inside PyTorch. `flash.py` has those of flash-attn.

Each of them gives the log-sum-exp and takes it back, which `scaled_dot_product_attention` does not.
"""

from typing import Any

import torch
from torch import Tensor

from ulysft.mixers.attention.buckets import SHORTEST_BUCKET, bucket_sides
from ulysft.mixers.attention.calls import Call, Kernel

aten: Any = torch.ops.aten
Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


class CpuKernel(Kernel):
    title, names = "PyTorch's CPU flash attention", ("torch",)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(*_dense(q, k, v), 0.0, call.causal, scale=scale)
        return _token_major(out), _token_major(lse)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        dq, dk, dv = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *_dense(dout, q, k, v, out, lse), 0.0, call.causal, scale=scale
        )
        return _token_major(dq), _token_major(dk), _token_major(dv)


class TorchFlashKernel(Kernel):
    title, names, batches = "PyTorch's flash attention", ("torch",), True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *lengths(call), 0.0, call.causal, False, scale=scale, **window_sides(call)
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
        saved = (dout, q, k, v, out, lse.T.contiguous())
        return aten._flash_attention_backward(
            *saved, *lengths(call), 0.0, call.causal, *no_dropout, scale=scale, **window_sides(call)
        )


class CudnnKernel(TorchFlashKernel):
    """cuDNN for long blocks of the sizes in `buckets.py`, and flash attention for the rest and for short windows."""

    title, names = "cuDNN", ("cudnn",)
    buckets_from: int

    def __init__(self, shortest: int = SHORTEST_BUCKET) -> None:
        self.buckets_from = shortest

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        if not self.takes(call):
            return super().forward(q, k, v, call, scale)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *_dense(q, k, v), None, True, 0.0, call.causal, False, scale=scale
        )
        return _token_major(out), lse.reshape(q.shape[1], len(q)).T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        if not self.takes(call):
            return super().backward(dout, q, k, v, out, lse, call, scale)
        unused = torch.zeros((), dtype=torch.int64, device=q.device)
        saved = (*_dense(dout, q, k, v, out), lse.T.contiguous().view(1, -1, len(q), 1), unused, unused)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *saved, None, None, None, len(q), len(k), 0.0, call.causal, scale=scale
        )
        return _token_major(dq), _token_major(dk), _token_major(dv)

    def takes(self, call: Call) -> bool:
        """Whether this call goes to cuDNN."""
        sides = call.max_seqlen_q, call.max_seqlen_k
        in_buckets = min(sides) >= self.buckets_from and sides == bucket_sides(*sides, triangle=call.causal)
        return in_buckets and call.blocks == 1 and call.window is None


class EfficientKernel(Kernel):
    """For fp32, heads of over 256 and cards older than Ampere. It wants a key/value head for each query head."""

    title, names = "PyTorch's memory-efficient attention", ("torch",)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *_dense(q, _repeated(k, q), _repeated(v, q)), None, True, 0.0, call.causal, scale=scale
        )
        return _token_major(out), _token_major(lse).narrow(0, 0, len(q))

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        padding = 0 if torch.version.hip else -len(q) % 32  # CUDA's reads the log-sum-exp 32 queries at a time
        lse = torch.nn.functional.pad(lse.T, (0, padding), value=torch.inf).contiguous().unsqueeze(0)
        unused = torch.zeros((), dtype=torch.int64)
        saved = (*_dense(dout, q, _repeated(k, q), _repeated(v, q)), None, *_dense(out), lse, unused, unused)
        dq, dk, dv, _ = aten._scaled_dot_product_efficient_attention_backward(
            *saved, 0.0, [True, True, True, False], call.causal, scale=scale
        )
        dk, dv = (_token_major(one).unflatten(1, (k.shape[1], -1)).sum(2) for one in (dk, dv))
        return _token_major(dq), dk, dv


def _dense(*tensors: Tensor) -> list[Tensor]:
    """[tokens, heads, ...] seen as [1, heads, tokens, ...]."""
    return [tensor.unsqueeze(0).transpose(1, 2) for tensor in tensors]


def _token_major(tensor: Tensor) -> Tensor:
    return tensor.squeeze(0).transpose(0, 1)


def _repeated(kv: Tensor, q: Tensor) -> Tensor:
    return kv.repeat_interleave(q.shape[1] // kv.shape[1], dim=1)


def lengths(call: Call) -> tuple[Tensor | None, Tensor | None, int, int]:
    # Told of a single query, flash attention takes a path for decoding, which folds heads into the length.
    return call.cu_seqlens_q, call.cu_seqlens_k, max(2, call.max_seqlen_q), call.max_seqlen_k


def window_sides(call: Call) -> dict[str, int]:
    left, right = (-1, -1) if call.window is None else (call.window - 1, 0)
    return {"window_size_left": left, "window_size_right": right}
