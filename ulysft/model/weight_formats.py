"""The formats in which a frozen matrix can be held, and how each is expanded to the dtype that the run computes in.

A matrix is held as a few *fields*, such as its codes and their scales. All of its fields may have a leading dimension
of experts, which the expanded matrix then has too.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor


class WeightFormat(ABC):
    """A way to hold a matrix. The numbers here are for the plan, and are those of an expansion to bf16 on a GPU."""

    title: ClassVar[str]
    extra: ClassVar[str | None] = None  # The extra of this package that installs the format's library.
    scratch_bytes: ClassVar[float] = 0  # The temporary memory that expanding takes for each weight, beside the result.
    accessed_bytes: ClassVar[float] = 0  # The bytes that expanding reads and writes for each weight.

    @abstractmethod
    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        """Return the size of a weight with its share of the scales, in a run that computes in `dtype`."""

    @abstractmethod
    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Return the matrix that the fields stand for."""


@dataclass(frozen=True)
class Unquantized(WeightFormat):
    """The only field is the matrix itself."""

    title = "unquantized"

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return dtype.itemsize

    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return fields[0].to(dtype)


@dataclass(frozen=True)
class BlockFp8(WeightFormat):
    """The fields are the FP8 values, and a scale for each block of them, as in DeepSeek-V3.

    Transformers can expand this format too, but not if a matrix's sides are no multiples of the block's.
    """

    block_shape: tuple[int, int] | None  # None if a whole matrix has one scale.

    title = "FP8"
    accessed_bytes = 7

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 1 + (torch.float32.itemsize / math.prod(self.block_shape) if self.block_shape else 0)

    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        values, scales = fields
        *experts, rows, columns = values.shape
        # Every FP8 value is exact in bf16. Each product is computed in float32, and rounded once as it is stored.
        weight = values.to(dtype)
        if self.block_shape is None:
            return weight.mul_(scales.float().reshape(*(experts if scales.numel() > 1 else []), 1, 1))
        block_rows, block_columns = self.block_shape
        row_scales = scales.float().repeat_interleave(block_rows, -2)[..., :rows, :]
        full_blocks = columns // block_columns
        in_full_blocks, in_last_block = weight.tensor_split([full_blocks * block_columns], -1)
        in_full_blocks.unflatten(-1, (full_blocks, block_columns)).mul_(row_scales[..., :full_blocks, None])
        in_last_block.mul_(row_scales[..., full_blocks:])
        return weight


@dataclass(frozen=True)
class Mxfp4(WeightFormat):
    """The fields are [experts, outputs, blocks, 16] bytes of FP4 pairs, and an exponent for each block, as in gpt-oss.

    The result is [experts, inputs, outputs].
    """

    title = "MXFP4"
    scratch_bytes = 7.2
    accessed_bytes = 50

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 1 / 2 + 1 / 32

    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        from transformers.integrations.mxfp4 import convert_moe_packed_tensors

        blocks, scales = fields
        return convert_moe_packed_tensors(blocks, scales, dtype=dtype)


@dataclass(frozen=True)
class Int4(WeightFormat):
    """The symmetric INT4 of compressed-tensors, as in Kimi K2.5. The fields are int32 words and their scales."""

    group_size: int | None  # The inputs that share a scale. None stands for all those of an output.

    title = "INT4"
    extra = "int4"
    scratch_bytes = 4
    accessed_bytes = 18

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 1 / 2 + (torch.bfloat16.itemsize / self.group_size if self.group_size else 0)

    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        from compressed_tensors.compressors import unpack_from_int32
        from compressed_tensors.quantization import QuantizationArgs
        from compressed_tensors.quantization.lifecycle.forward import dequantize

        words, scales = fields
        # Each row is packed by itself, so the rows of all experts can be expanded as one matrix.
        rows = words.flatten(0, -2)
        values = unpack_from_int32(rows, 4, torch.Size([len(rows), rows.shape[1] * INT4_VALUES_PER_WORD]))
        strategy = "group" if self.group_size else "channel"
        arguments = QuantizationArgs(num_bits=4, strategy=strategy, group_size=self.group_size)
        weight = dequantize(values, scales.flatten(0, -2), args=arguments)
        return weight.to(dtype).unflatten(0, words.shape[:-1])


INT4_VALUES_PER_WORD = 8


@dataclass(frozen=True)
class Nf4(WeightFormat):
    """The NF4 of bitsandbytes. The fields are [rows, columns / 2] bytes, and the largest magnitude in each block.

    That magnitude is one of the weights, so it is held exactly in the weights' dtype.
    """

    title = "NF4"
    extra = "qlora"
    scratch_bytes = 0.6
    accessed_bytes = 3.7
    block_size: ClassVar[int] = 64

    def bytes_per_weight(self, dtype: torch.dtype) -> float:
        return 1 / 2 + dtype.itemsize / self.block_size

    def quantize(self, weight: Tensor) -> list[Tensor]:
        """Return the fields of one matrix, whose number of weights must be a multiple of the block size."""
        from bitsandbytes.functional import quantize_4bit

        codes, state = quantize_4bit(weight.contiguous(), blocksize=self.block_size, quant_type="nf4")
        return [codes.view(len(weight), -1), state.absmax.to(weight.dtype)]

    def expand(self, fields: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        import bitsandbytes  # noqa: F401  (It registers the operator.)

        codes, magnitudes = fields
        # `dequantize_4bit` wraps this operator, and would copy its table of values to the GPU in each call.
        shape = (codes.numel() * 2 // self.block_size, self.block_size)
        weight = torch.ops.bitsandbytes.dequantize_4bit(
            codes.reshape(-1, 1), magnitudes.float().flatten(), self.block_size, "nf4", shape, dtype
        )
        return weight.view(*codes.shape[:-1], -1)
