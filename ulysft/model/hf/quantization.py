"""QLoRA's 4-bit weights, through bitsandbytes."""

import re
from typing import Any

import torch
from torch import nn

from ulysft.model.projections import fused_experts, linears
from ulysft.model.submodules import Submodules


def quantization(dtype: torch.dtype, skipped: list[str] | None = None) -> Any:
    from transformers import BitsAndBytesConfig

    # Stored as `dtype`, the packed weights are parameters like any other, which ZeRO-3 can partition and offload.
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        bnb_4bit_quant_storage=dtype,
        llm_int8_skip_modules=skipped,
    )


def skipped_modules(skeleton: Any) -> list[str]:
    """Patterns for the routers, and for the linear modules outside the layers."""
    chosen = linears(skeleton)
    others = [name for name, one in skeleton.named_modules() if isinstance(one, nn.Linear) and name not in chosen]
    return [f"{re.escape(name)}$" for name in others]


def quantized_matrices(model: Any) -> list[nn.Parameter]:
    """The weights that `model.load_in_4bit` keeps in four bits. The model may be empty, and may have adapters."""
    return [module.weight for module in linears(model).values()]


def unquantized_experts(skeleton: Any) -> str | None:
    """The warning for a model whose experts bitsandbytes has no layer for."""
    if not fused_experts(skeleton):
        return None
    quantized = sum(one.numel() for one in quantized_matrices(skeleton))
    left = 1 - quantized / sum(one.numel() for one in skeleton.parameters())
    dtype = str(Submodules.of(skeleton).head.weight.dtype).removeprefix("torch.")
    return f"model.load_in_4bit leaves {left:.0%} of the weights in {dtype}: bitsandbytes has no 4-bit routed experts."


def keep_trainable_layout(model: nn.Module) -> None:
    """On CPUs with AVX512-BF16, bitsandbytes repacks a weight in place when it is first used in eval mode.

    The new layout has no backward pass, so training would continue after an evaluation, with wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
