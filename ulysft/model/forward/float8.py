"""Runs the layers' large linear modules in FP8, with torchao's tensor-wise recipe, for `train.precision=fp8`.

Both factors of a product are scaled and rounded to FP8 just before it. The weights, the activations and the gradients
stay in bf16, and their sums and the master weights in float32.
"""

import os
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from ulysft.errors import UserError
from ulysft.model.fusion.compiled import Compiled
from ulysft.model.patching import Replacement, has_replaced_forward
from ulysft.model.projections import layer_linears

# With this set to 1, CPU ranks emulate the FP8 products. That is slower than bf16, and is meant for tests.
EMULATION_VARIABLE = "ULYSFT_EMULATE_FP8"
# FP8 kernels need both sides of a matrix to be multiples of this.
_SIDE_MULTIPLE = 16
# With a shorter side, rounding the activations costs more than the product saves.
_MIN_SIDE = 128
_MIN_CUDA_CAPABILITY = (8, 9)
_ROCM_ARCHITECTURES = ("gfx942", "gfx950", "gfx1200", "gfx1201")


def is_emulated() -> bool:
    return os.environ.get(EMULATION_VARIABLE) == "1"


def device_has_fp8(device: torch.device) -> bool:
    """Whether a device of this machine has FP8 matrix products."""
    if device.type != "cuda":
        return is_emulated()
    if torch.version.hip:
        return torch.cuda.get_device_properties(device).gcnArchName.startswith(_ROCM_ARCHITECTURES)
    return torch.cuda.get_device_capability(device) >= _MIN_CUDA_CAPABILITY


def no_fp8_error(hardware: str) -> UserError:
    """Return the error for hardware without FP8. `hardware` is the end of a sentence, such as `is on CPUs`."""
    return UserError(
        f"train.precision=fp8 needs GPUs with FP8 matrix products, but this run {hardware}.",
        "Set train.precision=auto, or use GPUs such as the RTX 4090, L40S, H100 or MI300X.",
    )


def float8_linears(model: Any) -> list[nn.Linear]:
    """Return the linear modules of the layers that run in FP8. Routers, adapters and 4-bit modules do not."""
    return [
        module
        for module in layer_linears(model).values()
        if type(module) is nn.Linear
        and all(side >= _MIN_SIDE and side % _SIDE_MULTIPLE == 0 for side in (module.in_features, module.out_features))
    ]


def float8_forwards(model: Any) -> list[Replacement]:
    """Return an FP8 `forward` for each of the model's `float8_linears`, unless a mixer has taken the module."""
    return [(module, _Float8Forward(module)) for module in float8_linears(model) if not has_replaced_forward(module)]


@dataclass(frozen=True)
class _Float8Forward:
    module: nn.Linear
    skips_output: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        y = _Float8Linear.apply(x.reshape(-1, x.shape[-1]), self.module.weight, self.skips_output)
        if self.module.bias is not None:
            y = y + self.module.bias
        return y.view(*x.shape[:-1], y.shape[-1])

    def graph_only(self) -> Self:
        """Return a variant that records the graph without computing the output, for where no gradient reads that."""
        return replace(self, skips_output=True)


class _Float8Linear(torch.autograd.Function):
    """Unlike torchao's own function, this rounds each factor once, and computes no gradient for a frozen weight."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, skips_output: bool) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        if skips_output:
            return x.new_zeros(len(weight)).expand(len(x), -1)
        return _product(_to_float8(x, "INPUT"), _to_float8(weight, "WEIGHT").t(), x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        needs_x, needs_weight, _ = ctx.needs_input_grad
        grad8 = _to_float8(grad, "GRAD_OUTPUT")
        dx = _product(grad8, _to_float8(ctx.weight, "WEIGHT"), grad.dtype) if needs_x else None
        dweight = _product(grad8.t(), _to_float8(x, "INPUT"), grad.dtype) if needs_weight else None
        return dx, dweight, None


def _to_float8(matrix: Tensor, role: str) -> Tensor:
    """Return torchao's FP8 tensor for a matrix. `role` is the name of its `GemmInputRole`."""
    if matrix.is_meta:  # The plan needs only the size, and must work without torchao.
        return torch.empty_like(matrix, dtype=torch.uint8)
    from torchao.float8 import config
    from torchao.float8.float8_training_tensor import (
        Float8TrainingTensor,
        GemmInputRole,
        LinearMMConfig,
        ScaledMMConfig,
    )

    # Gradients get the format with the wider range.
    dtype = config.e5m2_dtype if role == "GRAD_OUTPUT" else config.e4m3_dtype
    # With rows of one length, the rounding is compiled once for all matrices. A CPU would gain nothing from that.
    round_rows = _scale_and_round if matrix.is_cuda else _scale_and_round.uncompiled
    values, scale = round_rows(matrix.detach().reshape(-1, _SIDE_MULTIPLE), dtype)
    # A weight's gradient sums over the tokens of a tile, whose number may need padding.
    product = ScaledMMConfig(emulate=not matrix.is_cuda, pad_inner_dim=False)
    products = LinearMMConfig(product, product, product._replace(pad_inner_dim=True))
    return Float8TrainingTensor(values.view(matrix.shape), scale, matrix.dtype, products, GemmInputRole[role])


@Compiled
def _scale_and_round(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    from torchao.float8.float8_utils import tensor_to_scale, to_fp8_saturated

    scale = tensor_to_scale(rows, dtype)
    return to_fp8_saturated(rows.float() * scale, dtype), scale


def _product(left: Tensor, right: Tensor, dtype: torch.dtype) -> Tensor:
    if not left.is_meta:
        return torch.mm(left, right)
    operands = left.contiguous(), right.t().contiguous()  # The kernel needs these layouts.
    return operands[0].new_empty(len(left), right.shape[1], dtype=dtype)
