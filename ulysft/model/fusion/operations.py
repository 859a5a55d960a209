"""The fused operations, each with its own backward pass.

The element-wise ones are compiled functions that compute in float32 and round only their results. The gradient of a
tensor `x` is called `dx`, and `grad` is the gradient of an operation's output.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ulysft.mixers.base import accum_dtype
from ulysft.model.fusion.compiled import Compiled

aten: Any = torch.ops.aten


class RmsNorm(torch.autograd.Function):
    """RMSNorm of `x`, [rows, width], multiplied by `weight + offset`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        out, inverse_rms = _norm(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse_rms)
        ctx.offset = offset
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse_rms = ctx.saved_tensors
        grad = grad.contiguous()
        trains_weight = ctx.needs_input_grad[1]
        dweight = _norm_weight_backward(grad, x, inverse_rms) if trains_weight else None
        dx = _norm_backward(grad, x, weight, inverse_rms, ctx.offset)
        return dx, dweight, None, None


@Compiled
def _norm(x: Tensor, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor]:
    """Return the output, and 1 / RMS of each row as [rows, 1]."""
    inverse_rms = (_upcast(x).square().mean(1, keepdim=True) + eps).rsqrt()
    return (x * inverse_rms * (_upcast(weight) + offset)).to(x.dtype), inverse_rms


@Compiled
def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor, offset: int) -> Tensor:
    """Return dx. Normalizing removes the part of the gradient that points along x."""
    dnormalized = grad * (_upcast(weight) + offset)
    normalized = x * inverse_rms
    return ((dnormalized - normalized * (dnormalized * normalized).mean(1, keepdim=True)) * inverse_rms).to(x.dtype)


@Compiled
def _norm_weight_backward(grad: Tensor, x: Tensor, inverse_rms: Tensor) -> Tensor:
    return (grad * (x * inverse_rms)).sum(0).to(x.dtype)


class GatedActivation(torch.autograd.Function):
    """A gated MLP's `activation(gate) * up`, for inputs of [rows, width]."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, tanh_gelu: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.tanh_gelu = tanh_gelu
        return _gate(gate, up, tanh_gelu)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        dgate, dup = _gate_backward(grad.contiguous(), *ctx.saved_tensors, ctx.tanh_gelu)
        return dgate, dup, None


def activation(x: Tensor, tanh_gelu: bool) -> Tensor:
    """Apply the tanh approximation of GELU, or else SiLU."""
    return gelu(x, approximate="tanh") if tanh_gelu else silu(x)


@Compiled
def _gate(gate: Tensor, up: Tensor, tanh_gelu: bool) -> Tensor:
    return (activation(_upcast(gate), tanh_gelu) * up).to(gate.dtype)


@Compiled
def _gate_backward(grad: Tensor, gate: Tensor, up: Tensor, tanh_gelu: bool) -> tuple[Tensor, Tensor]:
    """Return dgate and dup. The activation is computed again, so that the forward pass need not keep it."""
    gate_fp32 = _upcast(gate)
    dactivated = _upcast(grad) * up
    if tanh_gelu:
        dgate = aten.gelu_backward(dactivated, gate_fp32, approximate="tanh")
    else:
        dgate = aten.silu_backward(dactivated, gate_fp32)
    return dgate.to(gate.dtype), (activation(gate_fp32, tanh_gelu) * grad).to(up.dtype)


class Rotary(torch.autograd.Function):
    """Llama's RoPE: it rotates each head of `x`, [tokens, heads, dim], by `cos` and `sin`, [tokens, dim].

    The two elements of each rotated pair are half a head apart.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        # A projection that is skipped returns one row of zeros, expanded to all tokens. Rotating would change nothing.
        if len(x) > 1 and x.stride(0) == 0:
            return x.view_as(x)
        return _rotate(x.contiguous(), cos.contiguous(), sin.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        # The transpose of the rotation has the sines negated, and their two halves swapped.
        half = sin.shape[1] // 2
        dx = _rotate(grad.contiguous(), cos.contiguous(), -sin.roll(half, 1))
        return dx, None, None


@Compiled
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute Transformers' `x * cos + rotate_half(x) * sin`, with each head viewed as [2, dim / 2]."""
    halves, cos, sin = (_upcast(tensor).unflatten(-1, (2, -1)) for tensor in (x, cos[:, None], sin[:, None]))
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]  # This is -1 for the first half and 1 for the second.
    return (halves * cos + halves.flip(-2) * sin * signs).flatten(-2).to(x.dtype)


class LoraLinear(torch.autograd.Function):
    """A frozen linear layer and its LoRA adapter, for `x` of [tokens, width].

    The adapter's scaling and additions happen inside the matrix products, so nothing needs to be compiled.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        dropped_x: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        lora_a: Tensor,
        lora_b: Tensor,
        scale: float,
        graph_only: bool,
    ) -> Tensor:
        """Return `linear(x, weight, bias) + scale * dropped_x @ lora_a.T @ lora_b.T`.

        `dropped_x` is `x` after the adapter's dropout, or None if it has none. With `graph_only`, the caller needs only
        the backward pass, so the output is zeros that take no time or memory.
        """
        adapter_input = x if dropped_x is None else dropped_x
        low_rank = adapter_input @ lora_a.T
        ctx.save_for_backward(adapter_input, low_rank, weight, lora_a, lora_b)
        ctx.scale = scale
        ctx.has_dropout = dropped_x is not None
        if graph_only:
            return x.new_zeros(len(weight)).expand(len(x), -1)
        return torch.nn.functional.linear(x, weight, bias).addmm_(low_rank, lora_b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        adapter_input, low_rank, weight, lora_a, lora_b = ctx.saved_tensors
        dx = grad @ weight
        dlow_rank = (grad @ lora_b).mul_(ctx.scale)
        ddropped_x = None
        if ctx.has_dropout:
            ddropped_x = dlow_rank @ lora_a
        else:
            dx.addmm_(dlow_rank, lora_a)
        dlora_a = dlow_rank.T @ adapter_input
        dlora_b = (grad.T @ low_rank).mul_(ctx.scale)
        return dx, ddropped_x, None, None, dlora_a, dlora_b, None, None


@Compiled
def loss_tile(
    head_outputs: Tensor, labels: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Return each token's cross-entropy and predicted token, and with `weights` the gradient of `head_outputs`.

    This is the fused form of `plain_loss_tile`, and never stores the logits in float32. `head_outputs` and their
    gradient are [tokens, vocabulary], and all other tensors are [tokens, 1].
    """
    logits = _upcast(head_outputs) * scale
    logit_slope: Tensor | float = scale  # The derivative of a logit with respect to the head's output.
    if softcap:
        capped = (logits / softcap).tanh()
        logits = capped * softcap
        logit_slope = scale * (1 - capped.square())
    max_logit, predictions = logits.max(1, keepdim=True)
    sum_exp = (logits - max_logit).exp().sum(1, keepdim=True)
    losses = sum_exp.log() - (logits.gather(1, labels) - max_logit)
    if weights is None:
        return losses, predictions, None
    is_label = torch.arange(logits.shape[1], device=logits.device) == labels
    # This softmax is written differently from the sum above. Otherwise the compiler would store the exponentials in
    # order to use them twice.
    grad = ((logits - (max_logit + sum_exp.log())).exp() - is_label.to(logits.dtype)) * weights * logit_slope
    return losses, predictions, grad.to(head_outputs.dtype)


def _upcast(x: Tensor) -> Tensor:
    return x.to(accum_dtype(x.dtype))
