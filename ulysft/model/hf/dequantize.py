"""Reads a checkpoint that was published in MXFP4 or FP8 as the weights that it stands for, one at a time.

Transformers' own switch for this cannot be combined with QLoRA, and fails on an FP8 matrix whose sides are no multiple
of the block's, as in DeepSeek-V3.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ulysft.errors import UserError

DEQUANTIZED = ("mxfp4", "fp8")


@dataclass(frozen=True)
class LazyTensor:
    """Read by `[...]`, which is how Transformers reads a slice of a safetensors file."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def stored_quantization(config: Any) -> dict[str, Any] | None:
    return getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )


def dequantized(files: list[Path], quantization: dict[str, Any], device: torch.device) -> dict[str, LazyTensor]:
    """By the names of an unquantized checkpoint."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    places: dict[str, Path] = {}
    for file in files:
        with safe_open(file, "pt") as opened:
            places |= dict.fromkeys(opened.offset_keys(), file)

    def stored(key: str) -> Tensor:
        with safe_open(places[key], "pt") as opened:
            return opened.get_tensor(key).to(device)

    def read(key: str) -> Tensor:
        tensor = stored(key)
        if key.endswith("_blocks") and (scales := key.removesuffix("blocks") + "scales") in places:
            return convert_moe_packed_tensors(tensor, stored(scales), dtype=torch.bfloat16)  # which holds them exactly
        if tensor.itemsize > 1 or tensor.dtype == torch.bool:
            return tensor
        if tensor.is_floating_point() and f"{key}_scale_inv" in places:
            scaled = _scaled(tensor, stored(f"{key}_scale_inv"), quantization.get("weight_block_size"))
            if scaled is not None:
                return scaled
        problem = f"{key} in {places[key]} is quantized in a form that ulysft cannot read."
        raise UserError(problem, "Set model.name to the unquantized model.")

    weights = (key for key in places if not key.endswith(("_scales", "_scale_inv", "activation_scale")))
    return {key.removesuffix("_blocks"): LazyTensor(partial(read, key)) for key in weights}


def _scaled(weight: Tensor, scales: Tensor, block: list[int] | None) -> Tensor | None:
    """FP8 has one scale for the matrix, or one for each block. None if the scales are of another kind."""
    if not scales.is_floating_point():
        return None
    if scales.numel() == 1:
        return weight.float().mul_(scales.float().squeeze())
    *stack, rows, columns = weight.shape
    if not block or scales.shape != (*stack, -(-rows // block[0]), -(-columns // block[1])):
        return None
    scales = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return weight.float().mul_(scales[..., :rows, :columns])
