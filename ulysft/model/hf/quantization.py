"""Configures bitsandbytes to hold a model's frozen weights in 4 bits, for QLoRA."""

import re
from typing import Any

import torch
from torch import nn

from ulysft.model.projections import fused_experts, layer_linears
from ulysft.model.submodules import Submodules


def nf4_config(dtype: torch.dtype, skipped: list[str] | None = None) -> Any:
    """Return the `BitsAndBytesConfig` for NF4 weights. `skipped` has patterns for the modules that stay in `dtype`."""
    from transformers import BitsAndBytesConfig

    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=dtype,
        # Stored as `dtype`, the packed weights are parameters like any other, which ZeRO-3 can partition and offload.
        bnb_4bit_quant_storage=dtype,
        llm_int8_skip_modules=skipped,
    )


def skipped_module_patterns(meta_model: Any) -> list[str]:
    """Return a pattern for each linear module that is not quantized: the routers, and those outside the layers."""
    quantized_names = layer_linears(meta_model).keys()
    return [
        f"{re.escape(name)}$"
        for name, module in meta_model.named_modules()
        if isinstance(module, nn.Linear) and name not in quantized_names
    ]


def quantized_matrices(model: Any) -> list[nn.Parameter]:
    """Return the weights that `model.load_in_4bit` quantizes. The model may have adapters, or be on the meta device."""
    return [module.weight for module in layer_linears(model).values()]


def unquantized_experts_warning(meta_model: Any) -> str | None:
    """Return the warning for a model with routed experts that are not packed, and so not quantized, or else None."""
    if not fused_experts(meta_model):
        return None
    quantized_count = sum(weight.numel() for weight in quantized_matrices(meta_model))
    total_count = sum(parameter.numel() for parameter in meta_model.parameters())
    share = 1 - quantized_count / total_count
    dtype = str(Submodules.of(meta_model).head.weight.dtype).removeprefix("torch.")
    return (
        f"model.load_in_4bit leaves {share:.0%} of the weights in {dtype}, because the routed experts are not "
        "quantized. Either some of them are trained, or this model's layers cannot run them in slices."
    )


def keep_trainable_layout(model: nn.Module) -> None:
    """Stop bitsandbytes from repacking the 4-bit weights into a layout that has no backward pass.

    On CPUs with AVX512-BF16, it repacks a weight in place when that is first used in eval mode. Training would then
    continue after an evaluation, with wrong gradients.
    """
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # type: ignore[assignment]
