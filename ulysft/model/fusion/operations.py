"""The fused operations, each with its backward pass. They compute in float32, and round once."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from ulysft.mixers.attention.calls import accum_dtype
from ulysft.model.fusion.compiled import Compiled

aten: Any = torch.ops.aten


class RmsNorm(torch.autograd.Function):
    """Of [rows, width], times `offset + weight`."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float, offset: int) -> Tensor:
        y, inverse = _norm(x, weight, eps, offset)
        ctx.save_for_backward(x, weight, inverse)
        ctx.offset = offset
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, inverse), grad = ctx.saved_tensors, grad.contiguous()
        dweight = _norm_weight_backward(grad, x, inverse) if ctx.needs_input_grad[1] else None
        return _norm_backward(grad, x, weight, inverse, ctx.offset), dweight, None, None


@Compiled
def _norm(x: Tensor, weight: Tensor, eps: float, offset: int) -> tuple[Tensor, Tensor]:
    inverse = (_wide(x).square().mean(1, keepdim=True) + eps).rsqrt()
    return (x * inverse * (_wide(weight) + offset)).to(x.dtype), inverse


@Compiled
def _norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse: Tensor, offset: int) -> Tensor:
    scaled, unit = grad * (_wide(weight) + offset), x * inverse
    return ((scaled - unit * (scaled * unit).mean(1, keepdim=True)) * inverse).to(x.dtype)


@Compiled
def _norm_weight_backward(grad: Tensor, x: Tensor, inverse: Tensor) -> Tensor:
    return (grad * (x * inverse)).sum(0).to(x.dtype)


class Gate(torch.autograd.Function):
    """An MLP's `activation(gate) * up`, of [rows, width]. The activation is SiLU, or with `tanh` that form of GELU."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, tanh: bool) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.tanh = tanh
        return _gate(gate, up, tanh)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *_gate_backward(grad.contiguous(), *ctx.saved_tensors, ctx.tanh), None


def activation(x: Tensor, tanh: bool) -> Tensor:
    return gelu(x, approximate="tanh") if tanh else silu(x)


@Compiled
def _gate(gate: Tensor, up: Tensor, tanh: bool) -> Tensor:
    return (activation(_wide(gate), tanh) * up).to(gate.dtype)


@Compiled
def _gate_backward(grad: Tensor, gate: Tensor, up: Tensor, tanh: bool) -> tuple[Tensor, Tensor]:
    x, outer = _wide(gate), _wide(grad) * up
    dgate = aten.gelu_backward(outer, x, approximate="tanh") if tanh else aten.silu_backward(outer, x)
    return dgate.to(gate.dtype), (activation(x, tanh) * grad).to(up.dtype)


class Rotary(torch.autograd.Function):
    """Turns each head of [tokens, heads, dim] by `cos` and `sin`, [tokens, dim]. A pair lies half a head apart."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        if len(x) > 1 and x.stride(0) == 0:  # a projection that is skipped gives zeros that all tokens share
            return x.view_as(x)
        return _rotate(x.contiguous(), cos.contiguous(), sin.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad.contiguous(), cos.contiguous(), -sin.roll(sin.shape[1] // 2, 1)), None, None


@Compiled
def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    halves, cos, sin = (_wide(one).unflatten(-1, (2, -1)) for one in (x, cos[:, None], sin[:, None]))
    sign = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos + halves.flip(-2) * sin * sign).flatten(-2).to(x.dtype)


class LoraLinear(torch.autograd.Function):
    """A frozen projection of [tokens, width] and its adapter, whose adds happen inside the matrix products.

    `dropped` is the adapter's input, if that is not `x`. With `unread`, the output is zeros at no cost.
    """

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, dropped: Any, weight: Tensor, bias: Any, a: Tensor, b: Tensor, scale: float, unread: bool
    ) -> Tensor:
        source = x if dropped is None else dropped
        low = source @ a.T
        ctx.save_for_backward(source, low, weight, a, b)
        ctx.scale, ctx.drops = scale, dropped is not None
        if unread:
            return x.new_zeros(len(weight)).expand(len(x), -1)
        return torch.nn.functional.linear(x, weight, bias).addmm_(low, b.T, alpha=scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        source, low, weight, a, b = ctx.saved_tensors
        dx, dlow = grad @ weight, (grad @ b).mul_(ctx.scale)
        dinputs = (dx, dlow @ a) if ctx.drops else (dx.addmm_(dlow, a), None)
        return *dinputs, None, None, dlow.T @ source, (grad.T @ low).mul_(ctx.scale), None, None


@Compiled
def loss_tile(
    outputs: Tensor, wanted: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """As `heads.plain_loss_tile`, with no tensor of float32 logits."""
    logits, slope = _wide(outputs) * scale, scale
    if softcap:
        capped = (logits / softcap).tanh()
        logits, slope = capped * softcap, scale * (1 - capped.square())  # type: ignore[assignment]
    best, choice = logits.max(1, keepdim=True)
    total = (logits - best).exp().sum(1, keepdim=True)
    losses, grad = total.log() - (logits.gather(1, wanted) - best), None
    if weights is not None:
        hit = torch.arange(logits.shape[1], device=logits.device) == wanted
        # Another expression than the sum's, or the compiler would write the exponentials out to use them twice.
        grad = (((logits - (best + total.log())).exp() - hit.to(logits.dtype)) * weights * slope).to(outputs.dtype)
    return losses, choice, grad


def _wide(x: Tensor) -> Tensor:
    return x.to(accum_dtype(x.dtype))
