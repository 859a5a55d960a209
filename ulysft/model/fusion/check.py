"""Before a fused operation is used, it is run on the device against its plain form in float32, forward and backward."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.errors import brief
from ulysft.model.forward.heads import plain_loss_tile
from ulysft.model.fusion import operations
from ulysft.model.fusion.compiled import Compiled, warn_once
from ulysft.model.fusion.forms import Gated, Norm, Turned, draw

# The compiler tunes a GPU's kernels to the first length that it sees, and a norm of heads gets a row for each of them.
_GPU_ROWS, _GPU_NORM_ELEMENTS, _CPU_ROWS = 509, 2**25, 61
# Relative. In bf16, a result is rounded to eight bits.
_TOLERANCES = {torch.bfloat16: 2e-2}
_EXACT = 1e-4


class Lora(NamedTuple):
    drops: bool


class Loss(NamedTuple):
    vocabulary: int
    scale: float
    softcap: float | None


Form = Norm | Gated | Turned | Lora | Loss
_TITLES = {Norm: "RMSNorm", Gated: "The MLP's gate", Turned: "RoPE", Lora: "LoRA", Loss: "The loss"}


def passes(form: Form, device: torch.device, dtype: torch.dtype) -> bool:
    """Warns if it does not."""
    rows = _CPU_ROWS
    if device.type == "cuda":
        rows = max(_GPU_ROWS, _GPU_NORM_ELEMENTS // form.width - 1) if isinstance(form, Norm) else _GPU_ROWS
    return device.type == "meta" or _passes(_TITLES[type(form)], form, rows, device, dtype)


@cache
def _passes(title: str, form: Form, rows: int, device: torch.device, dtype: torch.dtype) -> bool:
    compiled = [one for one in vars(operations).values() if isinstance(one, Compiled)]
    if not isinstance(form, Lora) and any(one.failure for one in compiled):  # which has been said
        return False
    try:
        with torch.enable_grad():
            found, expected = _both_ways(form, rows, lambda *shape: draw(*shape).to(device, dtype))
        errors = [(a.detach() - b.detach()).norm() / b.detach().norm() for a, b in zip(found, expected, strict=True)]
        error = float(torch.stack(errors).nan_to_num(torch.inf).max())
        problem = None if error < _TOLERANCES.get(dtype, _EXACT) else f"it is off by {error:.1e}"
    except Exception as failure:  # a kernel that was compiled for this device fails in any way it likes
        problem = brief(failure).rstrip(".")
    if problem:
        warn_once(f"A fused operation failed its check ({problem})", title)
    return not problem and (isinstance(form, Lora) or not any(one.failure for one in compiled))


def _both_ways(form: Form, rows: int, new: Callable[..., Tensor]) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    if isinstance(form, Norm):
        norm = operations.RmsNorm.apply
        return _compare(
            lambda *x: norm(*x, form.eps, form.offset), form.plain, [new(rows, form.width), new(form.width)]
        )
    if isinstance(form, Gated):
        inputs = [one.clone() for one in new(2, rows, form.width) * 3]
        return _compare(lambda *x: operations.Gate.apply(*x, form.tanh), form.plain, inputs)
    if isinstance(form, Turned):
        tables = [one.clone() for one in new(2, rows, form.dim)]
        return _compare(operations.Rotary.apply, form.plain, [new(rows, form.heads, form.dim)], tables)
    if isinstance(form, Lora):
        inputs = [new(rows, 64), new(8, 64), new(32, 8)]
        fused, plain = (partial(one, form.drops) for one in (_fused_lora, _plain_lora))
        return _compare(fused, plain, inputs, [new(32, 64), new(32)])
    outputs = new(rows, form.vocabulary) * 3
    wanted = torch.cat([outputs[:1].argmax(1), outputs[1:].argmin(1)])[:, None]
    outputs.scatter_add_(1, wanted, torch.ones_like(outputs[:, :1]))  # so that the first row's is no tie
    weights, head = new(rows, 1).float(), (form.scale, form.softcap)
    found = operations.loss_tile(outputs, wanted, weights, *head)
    expected = plain_loss_tile(outputs.float().clone(), wanted, weights, *head)
    found, expected = ((losses, choices == wanted, grad) for losses, choices, grad in (found, expected))
    return [one.float() for one in found if one is not None], [one.float() for one in expected if one is not None]


def _compare(
    fused: Callable[..., Tensor], plain: Callable[..., Tensor], learned: list[Tensor], fixed: Sequence[Tensor] = ()
) -> tuple[Sequence[Tensor], Sequence[Tensor]]:
    def outcome(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        inputs = [one.to(dtype).detach().requires_grad_() for one in learned]
        output = function(*inputs, *(one.to(dtype) for one in fixed))
        grad = draw(1, *output.shape)[0].to(output.device, learned[0].dtype).to(dtype)
        return [output, *torch.autograd.grad(output, inputs, grad)]

    return outcome(fused, learned[0].dtype), outcome(plain, torch.float32)


def _fused_lora(drops: bool, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return operations.LoraLinear.apply(x, x.relu() if drops else None, weight, bias, a, b, 0.5, False)


def _plain_lora(drops: bool, x: Tensor, a: Tensor, b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return x @ weight.T + bias + (x.relu() if drops else x) @ a.T @ b.T * 0.5
