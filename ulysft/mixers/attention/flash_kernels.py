"""Adapters from `calls.Kernel` to the flash-attn packages, through their variable-length entries."""

import inspect
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ulysft.mixers.attention.calls import Call, Kernel
from ulysft.mixers.attention.torch_kernels import Pair, Triple, lengths, window_sides

_HUB_REPOSITORY, _HUB_VERSION = "kernels-community/flash-attn3", 2


class Flash2Kernel(Kernel):
    title, names, batches = "flash-attn 2", ("flash2", "flash"), True
    # Its last release does not compile against torch 2.14.
    install = "pip install flash-attn --no-build-isolation, which needs torch 2.13 or older"

    def __init__(self) -> None:
        self._library = import_module("flash_attn.flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = self._library._flash_attn_varlen_forward(q, k, v, *lengths(call), **self._options(call, scale))
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tensors = (dout, q, k, v, out, lse.T.contiguous(), dq, dk, dv)
        self._library._flash_attn_varlen_backward(
            *tensors, *lengths(call), **self._options(call, scale), deterministic=False
        )
        return dq, dk, dv

    @staticmethod
    def _options(call: Call, scale: float) -> dict[str, Any]:
        plain = {"dropout_p": 0.0, "softcap": 0.0, "alibi_slopes": None}
        return {"softmax_scale": scale, "causal": call.causal, **window_sides(call), **plain}


class Flash3Kernel(Kernel):
    """Its releases rename arguments and differ in their defaults, but keep the order, so most are given by position."""

    title, names, batches = "flash-attn 3", ("flash3", "flash"), True
    install = "build the hopper folder of flash-attn's source, or set model.attention=flash3_hub"

    def __init__(self) -> None:
        self._library = self._load()
        forward = self._library._flash_attn_forward
        # Later releases wrap it as a custom operator, and take the window's sides one by one.
        self._window_pair = "window_size" in inspect.signature(getattr(forward, "_init_fn", forward)).parameters

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        cu_q, cu_k, max_q, max_k = lengths(call)
        # The gaps are for decoding with a cache, and for fp8.
        given = (q, k, v, *[None] * 4, cu_q, cu_k, *[None] * 3, max_q, max_k, *[None] * 9, scale, call.causal)
        out, lse, *_ = self._library._flash_attn_forward(*given, **self._window(call))
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        cu_q, cu_k, max_q, max_k = lengths(call)
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        saved = (dout, q, k, v, out, lse.T.contiguous(), cu_q, cu_k, None, None, max_q, max_k)
        self._library._flash_attn_backward(*saved, dq, dk, dv, scale, call.causal, **self._window(call))
        return dq, dk, dv

    def _load(self) -> Any:
        return import_module("flash_attn_interface")

    def _window(self, call: Call) -> dict[str, Any]:
        return {"window_size": tuple(window_sides(call).values())} if self._window_pair else window_sides(call)


class HubFlash3Kernel(Flash3Kernel):
    """The same code, built ahead of time and fetched from the Hugging Face hub."""

    title, names = "flash-attn 3 from the hub", ("flash3_hub", "flash")
    install = "pip install kernels"

    @staticmethod
    def is_fetched() -> bool:
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(os.environ.get("KERNELS_CACHE") or HF_HUB_CACHE)
        return any(cache.glob(f"*--{_HUB_REPOSITORY.replace('/', '--')}/snapshots/*"))

    def _load(self) -> Any:
        return import_module("kernels").get_kernel(_HUB_REPOSITORY, version=_HUB_VERSION).flash_attn_interface


class Flash4Kernel(Kernel):
    """Called directly: PyTorch's own wrapper unpacks fewer results than it gives."""

    title, names, batches = "flash-attn 4", ("flash4", "flash"), True
    install = "pip install --pre flash-attn-4"

    def __init__(self) -> None:
        self._library = import_module("flash_attn.cute.interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> Pair:
        out, lse, *_ = self._library._flash_attn_fwd(q, k, v, **self._options(call, scale), return_lse=True)
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> Triple:
        saved = (q, k, v, out, dout, lse.T.contiguous())
        dq, dk, dv, *_ = self._library._flash_attn_bwd(*saved, **self._options(call, scale))
        return dq, dk, dv

    @staticmethod
    def _options(call: Call, scale: float) -> dict[str, Any]:
        sizes = zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), lengths(call), strict=True)
        # Here no window is None, not -1.
        window = window_sides(call) if call.window else {}
        return {"softmax_scale": scale, "causal": call.causal, **dict(sizes), **window}
