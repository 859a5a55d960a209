"""Recognizes the quantized weights of a published checkpoint: block FP8, MXFP4, or the INT4 of compressed-tensors."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ulysft.errors import UserError
from ulysft.model.weight_formats import INT4_VALUES_PER_WORD, BlockFp8, Int4, Mxfp4, WeightFormat

# Stored tensors with these suffixes describe a weight or its input, and are not weights themselves.
DESCRIPTION_SUFFIXES = ("_scales", "_scale_inv", "activation_scale", ".weight_scale", ".weight_shape")


class QuantizedWeight(NamedTuple):
    """A weight that a checkpoint stores as several tensors."""

    format: WeightFormat
    field_keys: tuple[str, ...]  # The keys of its format's fields.
    shape: list[int]  # Its shape once it is expanded.


def stored_quantization(config: Any) -> dict[str, Any] | None:
    """Return the `quantization_config` of a Transformers config or of its text config, if either has one."""
    top_level = getattr(config, "quantization_config", None)
    return top_level or getattr(config.get_text_config(), "quantization_config", None)


def stored_format(config: Any, model_name: str = "The model") -> WeightFormat | None:
    """Return the format that a Transformers config gives for the quantized weights, or refuse one that is not known."""
    quantization = stored_quantization(config)
    if not quantization:
        return None
    method = quantization.get("quant_method", "method unknown")
    if method == "mxfp4":
        return Mxfp4()
    if method == "fp8":
        block_size = quantization.get("weight_block_size")
        return BlockFp8((block_size[0], block_size[1]) if block_size else None)
    if method == "compressed-tensors":
        if int4 := _int4_format(quantization):
            return int4
        method = "compressed-tensors, in a scheme other than symmetric, packed INT4"
    raise UserError(
        f"{model_name} is stored quantized ({method}), but ulysft can read only FP8, MXFP4 and compressed-tensors "
        "INT4 quantization.",
        "Set model.name to the unquantized model. "
        "For QLoRA, also set model.load_in_4bit=true, which quantizes the model while it loads.",
    )


def _int4_format(quantization: dict[str, Any]) -> Int4 | None:
    """Return the format of a compressed-tensors config, if all its modules use one INT4 scheme that we read."""
    if quantization.get("format") != "pack-quantized" or quantization.get("transform_config"):
        return None
    formats = set()
    for group in (quantization.get("config_groups") or {}).values():
        weights = group.get("weights") or {}
        is_int4 = weights.get("num_bits") == 4 and weights.get("type", "int") == "int"
        reorders_inputs = weights.get("actorder") in (True, "group", "dynamic")
        if not is_int4 or not weights.get("symmetric", True) or reorders_inputs:
            return None
        if weights.get("strategy") not in ("group", "channel"):
            return None
        formats.add(Int4(weights["group_size"] if weights["strategy"] == "group" else None))
    return formats.pop() if len(formats) == 1 else None


def find_quantized_weights(
    shapes: Mapping[str, Sequence[int]], dtypes: Mapping[str, str], weight_format: WeightFormat
) -> dict[str, QuantizedWeight]:
    """Return the quantized weights by the keys that an unquantized checkpoint would have.

    `shapes` and `dtypes` are those of the stored tensors by their keys, and the dtypes have safetensors' names.
    """
    weights = {}
    for key, shape in shapes.items():
        if isinstance(weight_format, Mxfp4) and key.endswith("_blocks") and len(shape) == 4:
            plain_key = key.removesuffix("_blocks")
            scales_key = f"{plain_key}_scales"
            experts, outputs, blocks, block_bytes = shape
            if list(shapes.get(scales_key, ())) == [experts, outputs, blocks]:
                plain_shape = [experts, 2 * blocks * block_bytes, outputs]
                weights[plain_key] = QuantizedWeight(weight_format, (key, scales_key), plain_shape)

        elif isinstance(weight_format, BlockFp8) and dtypes[key].startswith("F8"):
            scales_key = f"{key}_scale_inv"
            if scales_key not in shapes or not dtypes[scales_key].startswith(("F", "BF")):
                continue
            if math.prod(shapes[scales_key]) == 1:
                weights[key] = QuantizedWeight(BlockFp8(None), (key, scales_key), list(shape))
            elif list(shapes[scales_key]) == _shape_of_scales(shape, weight_format.block_shape):
                weights[key] = QuantizedWeight(weight_format, (key, scales_key), list(shape))

        elif isinstance(weight_format, Int4) and key.endswith(".weight_packed") and len(shape) == 2:
            plain_key = key.removesuffix("_packed")
            scales_key = f"{plain_key}_scale"
            plain_shape = [shape[0], shape[1] * INT4_VALUES_PER_WORD]
            group_shape = (1, weight_format.group_size or plain_shape[1])
            if list(shapes.get(scales_key, ())) == _shape_of_scales(plain_shape, group_shape):
                weights[plain_key] = QuantizedWeight(weight_format, (key, scales_key), plain_shape)
    return weights


def _shape_of_scales(shape: Sequence[int], block_shape: tuple[int, int] | None) -> list[int] | None:
    """Return the shape of a tensor with one scale for each block of a weight. The last blocks may be cut short."""
    if block_shape is None or len(shape) < 2:
        return None
    *experts, rows, columns = shape
    return [*experts, math.ceil(rows / block_shape[0]), math.ceil(columns / block_shape[1])]
