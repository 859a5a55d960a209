"""Reads a checkpoint that was published in MXFP4 or FP8 as unquantized weights, one tensor at a time.

Transformers has its own option for this. But that cannot be combined with QLoRA, and it fails on an FP8 matrix whose
sides are not multiples of the block size, as in DeepSeek-V3.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from ulysft.errors import UserError

# The values of `quant_method`, in a model's config, whose weights this module can read.
READABLE_QUANT_METHODS = ("mxfp4", "fp8")
# Stored tensors with these suffixes are the scales of a weight or of its input, and not weights themselves.
_SCALE_SUFFIXES = ("_scales", "_scale_inv", "activation_scale")


@dataclass(frozen=True)
class LazyTensor:
    """A tensor that is read only when it is indexed. Transformers reads a safetensors slice by `[...]` too."""

    read: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]


def stored_quantization(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a Transformers config or of its text config, if either has one."""
    top_level = getattr(config, "quantization_config", None)
    return top_level or getattr(config.get_text_config(), "quantization_config", None)


def dequantized_state_dict(
    files: list[Path], quantization: dict[str, Any], device: torch.device
) -> dict[str, LazyTensor]:
    """Return a lazy state dict of the quantized `files`, with the keys that an unquantized checkpoint would have."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    file_of_key: dict[str, Path] = {}
    for file in files:
        with safe_open(file, "pt") as reader:
            file_of_key |= dict.fromkeys(reader.offset_keys(), file)

    def read_stored(key: str) -> Tensor:
        with safe_open(file_of_key[key], "pt") as reader:
            return reader.get_tensor(key).to(device)

    def read_dequantized(key: str) -> Tensor:
        tensor = read_stored(key)
        mxfp4_scales_key = key.removesuffix("blocks") + "scales"
        if key.endswith("_blocks") and mxfp4_scales_key in file_of_key:
            # Every MXFP4 value is exact in bf16.
            return convert_moe_packed_tensors(tensor, read_stored(mxfp4_scales_key), dtype=torch.bfloat16)
        is_unquantized = tensor.itemsize > 1 or tensor.dtype == torch.bool
        if is_unquantized:
            return tensor
        fp8_scales_key = f"{key}_scale_inv"
        if tensor.is_floating_point() and fp8_scales_key in file_of_key:
            weight = _dequantize_fp8(tensor, read_stored(fp8_scales_key), quantization.get("weight_block_size"))
            if weight is not None:
                return weight
        problem = f"The tensor {key} in {file_of_key[key]} is quantized in a format that ulysft cannot read."
        raise UserError(problem, "Set model.name to the unquantized model.")

    weight_keys = [key for key in file_of_key if not key.endswith(_SCALE_SUFFIXES)]
    return {key.removesuffix("_blocks"): LazyTensor(partial(read_dequantized, key)) for key in weight_keys}


def _dequantize_fp8(weight: Tensor, scales: Tensor, block_size: list[int] | None) -> Tensor | None:
    """Multiply an FP8 weight by its scales, in float32.

    There must be one scale for the full matrix, or one for each block. For scales of any other kind, return None.
    """
    if not scales.is_floating_point():
        return None
    if scales.numel() == 1:
        return weight.float().mul_(scales.float().squeeze())
    *leading_dims, rows, columns = weight.shape
    if not block_size:
        return None
    block_rows, block_columns = block_size[0], block_size[1]
    if scales.shape != (*leading_dims, math.ceil(rows / block_rows), math.ceil(columns / block_columns)):
        return None
    scales = scales.float().repeat_interleave(block_rows, -2).repeat_interleave(block_columns, -1)
    return weight.float().mul_(scales[..., :rows, :columns])
