"""The only code that knows the device: adapters from `calls.Kernel` to each library's attention.

Each of them gives the log-sum-exp and takes it back, which `scaled_dot_product_attention` does not.
"""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from ulysft.attention.calls import Call

aten: Any = torch.ops.aten
Pair = tuple[Tensor, Tensor]
Triple = tuple[Tensor, Tensor, Tensor]


class CpuKernel:
    name, title, batches = "torch", "PyTorch's CPU flash attention", False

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


class TorchFlashKernel:
    name, title, batches = "torch", "PyTorch's flash attention", True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = aten._flash_attention_forward(
            q, k, v, *_lengths(call), 0.0, call.causal, False, scale=scale, **_window(call)
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        no_dropout = torch.zeros(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
        saved = (dout, q, k, v, out, lse.T.contiguous())
        return aten._flash_attention_backward(
            *saved, *_lengths(call), 0.0, call.causal, *no_dropout, scale=scale, **_window(call)
        )


class FlashAttnKernel:
    name, title, batches = "flash", "flash-attn", True

    def __init__(self) -> None:
        self._library = import_module("flash_attn.flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = self._library._flash_attn_varlen_forward(q, k, v, *_lengths(call), **self._options(call, scale))
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tensors = (dout, q, k, v, out, lse.T.contiguous(), dq, dk, dv)
        self._library._flash_attn_varlen_backward(
            *tensors, *_lengths(call), **self._options(call, scale), deterministic=False
        )
        return dq, dk, dv

    @staticmethod
    def _options(call: Call, scale: float) -> dict[str, Any]:
        plain = {"dropout_p": 0.0, "softcap": 0.0, "alibi_slopes": None}
        return {"softmax_scale": scale, "causal": call.causal, **_window(call), **plain}


class CudnnKernel(TorchFlashKernel):
    """cuDNN for long blocks. It has no windows, and builds a graph for each new shape, so the rest go to flash."""

    name, title = "cudnn", "cuDNN"

    def __init__(self, shortest: int = 8192) -> None:
        self._shortest = shortest

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        if not self._takes(call):
            return super().forward(q, k, v, call, scale)
        out, lse, *_ = aten._scaled_dot_product_cudnn_attention(
            *_dense(q, k, v), None, True, 0.0, call.causal, False, scale=scale
        )
        return _token_major(out), lse.reshape(q.shape[1], len(q)).T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        if not self._takes(call):
            return super().backward(dout, q, k, v, out, lse, call, scale)
        unused = torch.zeros((), dtype=torch.int64, device=q.device)
        saved = (*_dense(dout, q, k, v, out), lse.T.contiguous().view(1, -1, len(q), 1), unused, unused)
        dq, dk, dv = aten._scaled_dot_product_cudnn_attention_backward(
            *saved, None, None, None, len(q), len(k), 0.0, call.causal, scale=scale
        )
        return _token_major(dq), _token_major(dk), _token_major(dv)

    def _takes(self, call: Call) -> bool:
        return call.blocks == 1 and call.window is None and min(call.most_queries, call.most_keys) >= self._shortest


class EfficientKernel:
    """For fp32, and for cards older than Ampere. It wants a key/value head for each query head."""

    name, title, batches = "torch", "PyTorch's memory-efficient attention", False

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


def _lengths(call: Call) -> tuple[Tensor | None, Tensor | None, int, int]:
    # Told of a single query, flash attention takes a path for decoding, which folds heads into the length.
    return call.query_starts, call.key_starts, max(2, call.most_queries), call.most_keys


def _window(call: Call) -> dict[str, int]:
    left, right = (-1, -1) if call.window is None else (call.window - 1, 0)
    return {"window_size_left": left, "window_size_right": right}
