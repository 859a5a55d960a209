"""Adapts the flash-attn packages to `calls.Kernel`, through their private variable-length functions.

Only those functions return the log-sum-exp and take it back. They have it as [heads, tokens], so it is transposed here.
"""

import inspect
import os
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ulysft.mixers.attention.calls import Gradients, Kernel, KernelCall, OutputAndLse
from ulysft.mixers.attention.torch_kernels import varlen_arguments, window_arguments

_HUB_REPOSITORY = "kernels-community/flash-attn3"
_HUB_VERSION = 2


class Flash2Kernel(Kernel):
    """The `flash-attn` package, for NVIDIA and ROCm."""

    title = "flash-attn 2"
    names = ("flash2", "flash")
    batches = True
    caps_scores = True
    # Its last release does not compile against torch 2.14.
    install = "run `pip install flash-attn --no-build-isolation`, which needs torch 2.13 or older"

    def __init__(self) -> None:
        self._library = import_module("flash_attn.flash_attn_interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        out, lse, *_ = self._library._flash_attn_varlen_forward(
            q, k, v, *varlen_arguments(call), **self._options(call, scale)
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        tensors = (dout, q, k, v, out, lse.T.contiguous(), dq, dk, dv)
        self._library._flash_attn_varlen_backward(
            *tensors, *varlen_arguments(call), **self._options(call, scale), deterministic=False
        )
        return dq, dk, dv

    @staticmethod
    def _options(call: KernelCall, scale: float) -> dict[str, Any]:
        scores = {"softmax_scale": scale, "softcap": call.softcap or 0.0}
        unused_features = {"dropout_p": 0.0, "alibi_slopes": None}
        return {**scores, "causal": call.causal, **window_arguments(call), **unused_features}


class Flash3Kernel(Kernel):
    """Flash attention 3, built from source, for Ampere to Hopper.

    Its releases rename arguments and differ in their defaults, but keep the order. So most are passed by position.
    """

    title = "flash-attn 3"
    names = ("flash3", "flash")
    batches = True
    caps_scores = True
    install = "build the hopper folder of flash-attn's source, or set model.attention=flash3_hub to download a build"

    def __init__(self) -> None:
        self._library = self._load_library()
        # Later releases wrap the function as a custom operator, and take the window's two sides as separate arguments.
        forward = self._library._flash_attn_forward
        parameters = inspect.signature(getattr(forward, "_init_fn", forward)).parameters
        self._takes_window_as_pair = "window_size" in parameters

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        lengths = varlen_arguments(call)
        # The arguments that stay None are for decoding with a cache, and for fp8.
        out, lse, *_ = self._library._flash_attn_forward(
            q,
            k,
            v,
            *[None] * 4,
            lengths.cu_seqlens_q,
            lengths.cu_seqlens_k,
            *[None] * 3,
            lengths.max_seqlen_q,
            lengths.max_seqlen_k,
            *[None] * 9,
            scale,
            call.causal,
            **self._window_options(call),
            **_softcap_option(call),
        )
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k = varlen_arguments(call)
        lengths = (cu_seqlens_q, cu_seqlens_k, None, None, max_seqlen_q, max_seqlen_k)
        dq, dk, dv = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
        self._library._flash_attn_backward(
            dout,
            q,
            k,
            v,
            out,
            lse.T.contiguous(),
            *lengths,
            dq,
            dk,
            dv,
            scale,
            call.causal,
            **self._window_options(call),
            **_softcap_option(call),
        )
        return dq, dk, dv

    def _load_library(self) -> Any:
        return import_module("flash_attn_interface")

    def _window_options(self, call: KernelCall) -> dict[str, Any]:
        sides = window_arguments(call)
        return {"window_size": tuple(sides.values())} if self._takes_window_as_pair else sides


class HubFlash3Kernel(Flash3Kernel):
    """Flash attention 3, prebuilt and downloaded from the Hugging Face hub."""

    title = "flash-attn 3 from the hub"
    names = ("flash3_hub", "flash")
    install = "run `pip install kernels`"

    @staticmethod
    def is_downloaded() -> bool:
        """Whether the kernel is in the local cache already. This does not use the network."""
        from huggingface_hub.constants import HF_HUB_CACHE

        cache = Path(os.environ.get("KERNELS_CACHE") or HF_HUB_CACHE)
        return any(cache.glob(f"*--{_HUB_REPOSITORY.replace('/', '--')}/snapshots/*"))

    def _load_library(self) -> Any:
        return import_module("kernels").get_kernel(_HUB_REPOSITORY, version=_HUB_VERSION).flash_attn_interface


class Flash4Kernel(Kernel):
    """Flash attention 4, for Hopper and later.

    It is called directly, because PyTorch's own wrapper for it unpacks fewer results than it returns.
    """

    title = "flash-attn 4"
    names = ("flash4", "flash")
    batches = True
    caps_scores = True
    install = "run `pip install --pre flash-attn-4`"

    def __init__(self) -> None:
        self._library = import_module("flash_attn.cute.interface")

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        out, lse, *_ = self._library._flash_attn_fwd(q, k, v, **self._options(call, scale), return_lse=True)
        return out, lse.T

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        dq, dk, dv, *_ = self._library._flash_attn_bwd(
            q, k, v, out, dout, lse.T.contiguous(), **self._options(call, scale)
        )
        return dq, dk, dv

    @staticmethod
    def _options(call: KernelCall, scale: float) -> dict[str, Any]:
        # This release marks the absence of a window with None, its default, and not with -1.
        window = window_arguments(call) if call.window else {}
        lengths = varlen_arguments(call)._asdict()
        return {"softmax_scale": scale, "causal": call.causal, **lengths, **window, **_softcap_option(call)}


def _softcap_option(call: KernelCall) -> dict[str, float]:
    """Return the argument for a call's soft cap, or none without one: the releases mark its absence differently."""
    return {"softcap": call.softcap} if call.softcap else {}
