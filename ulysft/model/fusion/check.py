"""The start-up check of a fused operation: it runs on the device, forward and backward, against its plain form."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.errors import describe_error
from ulysft.model.fusion import operations
from ulysft.model.fusion.compiled import Compiled, warn_unfused
from ulysft.model.fusion.forms import GatedMlpForm, RmsNormForm, RotaryForm, seeded_randn
from ulysft.model.loss import plain_loss_tile

# The compiler tunes a GPU's kernels to the first length that it sees, which is that of this check. A norm of heads has
# a row for each token and head, so a narrow norm is checked on more rows.
_GPU_ROWS = 509
_GPU_NORM_ELEMENTS = 2**25
_CPU_ROWS = 61
# These errors are relative to the norm of a result. In bf16, a result is rounded to eight bits.
_BF16_TOLERANCE = 2e-2
_FP32_TOLERANCE = 1e-4


class LoraForm(NamedTuple):
    """The form of a linear layer with a LoRA adapter. Its sizes do not matter, since nothing is compiled for it."""

    has_dropout: bool


class LossForm(NamedTuple):
    """The form of the cross-entropy over a language model's head."""

    vocabulary: int
    scale: float
    softcap: float | None


Form = RmsNormForm | GatedMlpForm | RotaryForm | LoraForm | LossForm
_TITLES = {
    RmsNormForm: "RMSNorm",
    GatedMlpForm: "The MLP's gated activation",
    RotaryForm: "RoPE",
    LoraForm: "LoRA",
    LossForm: "The loss",
}
# A function that takes a shape, and returns a random tensor with the device and dtype of the check.
_Randn = Callable[..., Tensor]


class _Results(NamedTuple):
    """The same outputs and gradients, from the fused operation and from its plain form in float32."""

    fused: Sequence[Tensor]
    plain: Sequence[Tensor]

    def max_relative_error(self) -> float:
        """Return the largest error of any result. NaN counts as infinite."""
        errors = [
            (fused.detach() - plain.detach()).norm() / plain.detach().norm()
            for fused, plain in zip(self.fused, self.plain, strict=True)
        ]
        return float(torch.stack(errors).nan_to_num(torch.inf).max())


def passes_check(form: Form, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the fused operation for this form may be used. If it compiles or computes wrongly, this warns.

    Each form is checked only once. On the meta device there are no values to check, so every form passes.
    """
    if device.type == "meta":
        return True
    if device.type != "cuda":
        rows = _CPU_ROWS
    elif isinstance(form, RmsNormForm):
        rows = max(_GPU_ROWS, _GPU_NORM_ELEMENTS // form.width - 1)
    else:
        rows = _GPU_ROWS
    return _passes(_TITLES[type(form)], form, rows, device, dtype)


@cache
def _passes(title: str, form: Form, rows: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Run the check. The title is part of the cache's key, because forms of different types can be equal as tuples."""
    needs_compiler = not isinstance(form, LoraForm)
    if needs_compiler and _compiler_has_failed():  # The user has been warned of that already.
        return False
    tolerance = _BF16_TOLERANCE if dtype == torch.bfloat16 else _FP32_TOLERANCE
    try:
        with torch.enable_grad():
            results = _run_both_ways(form, rows, lambda *shape: seeded_randn(*shape).to(device, dtype))
        error = results.max_relative_error()
        problem = None if error < tolerance else f"it has a relative error of {error:.1e}"
    except Exception as failure:  # A kernel that was compiled for this device can fail with any exception.
        problem = describe_error(failure).rstrip(".")
    if problem:
        warn_unfused(f"A fused operation failed its start-up check ({problem})", title)
        return False
    # If compiling failed during the check, it was the uncompiled function that gave the right results.
    return not (needs_compiler and _compiler_has_failed())


def _compiler_has_failed() -> bool:
    return any(function.failure for function in vars(operations).values() if isinstance(function, Compiled))


def _run_both_ways(form: Form, rows: int, randn: _Randn) -> _Results:
    if isinstance(form, RmsNormForm):
        return _run_norm(form, rows, randn)
    if isinstance(form, GatedMlpForm):
        return _run_gate(form, rows, randn)
    if isinstance(form, RotaryForm):
        return _run_rotary(form, rows, randn)
    if isinstance(form, LoraForm):
        return _run_lora(form, rows, randn)
    return _run_loss(form, rows, randn)


def _run_norm(form: RmsNormForm, rows: int, randn: _Randn) -> _Results:
    def fused(x: Tensor, weight: Tensor) -> Tensor:
        return operations.RmsNorm.apply(x, weight, form.eps, form.offset)

    return _differentiate_both(fused, form.plain, [randn(rows, form.width), randn(form.width)])


def _run_gate(form: GatedMlpForm, rows: int, randn: _Randn) -> _Results:
    def fused(gate: Tensor, up: Tensor) -> Tensor:
        return operations.GatedActivation.apply(gate, up, form.tanh)

    # Tensors of one shape are drawn together, or they would be equal. The clones give each its own storage.
    gate_and_up = [tensor.clone() for tensor in randn(2, rows, form.width) * 3]
    return _differentiate_both(fused, form.plain, gate_and_up)


def _run_rotary(form: RotaryForm, rows: int, randn: _Randn) -> _Results:
    cos_and_sin = [tensor.clone() for tensor in randn(2, rows, form.dim)]
    x = randn(rows, form.heads, form.dim)
    return _differentiate_both(operations.Rotary.apply, form.plain, [x], constants=cos_and_sin)


def _run_lora(form: LoraForm, rows: int, randn: _Randn) -> _Results:
    """Compare LoRA with its formula. ReLU stands in for dropout, since it zeroes the same elements both times."""
    in_features, rank, out_features, scale = 64, 8, 32, 0.5

    def fused(x: Tensor, lora_a: Tensor, lora_b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        dropped_x = x.relu() if form.has_dropout else None
        return operations.LoraLinear.apply(x, dropped_x, weight, bias, lora_a, lora_b, scale, False)

    def plain(x: Tensor, lora_a: Tensor, lora_b: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return x @ weight.T + bias + (x.relu() if form.has_dropout else x) @ lora_a.T @ lora_b.T * scale

    inputs = [randn(rows, in_features), randn(rank, in_features), randn(out_features, rank)]
    return _differentiate_both(fused, plain, inputs, constants=[randn(out_features, in_features), randn(out_features)])


def _run_loss(form: LossForm, rows: int, randn: _Randn) -> _Results:
    """Compare the losses, the gradient, and which tokens are predicted correctly. Only the first token should be."""
    head_outputs = randn(rows, form.vocabulary) * 3
    labels = torch.cat([head_outputs[:1].argmax(1), head_outputs[1:].argmin(1)])[:, None]
    # Raise each label's logit, so that the first token's prediction is not a tie.
    head_outputs.scatter_add_(1, labels, torch.ones_like(head_outputs[:, :1]))
    weights = randn(rows, 1).float()

    def comparable(losses: Tensor, predictions: Tensor, grad: Tensor | None) -> list[Tensor]:
        return [result.float() for result in (losses, predictions == labels, grad) if result is not None]

    fused = operations.loss_tile(head_outputs, labels, weights, form.scale, form.softcap)
    # The plain form overwrites its input.
    plain = plain_loss_tile(head_outputs.float().clone(), labels, weights, form.scale, form.softcap)
    return _Results(comparable(*fused), comparable(*plain))


def _differentiate_both(
    fused: Callable[..., Tensor], plain: Callable[..., Tensor], inputs: list[Tensor], constants: Sequence[Tensor] = ()
) -> _Results:
    """Call both functions on `(*inputs, *constants)`, and collect their outputs and the gradients of the inputs."""
    run_dtype = inputs[0].dtype

    def output_and_gradients(function: Callable[..., Tensor], dtype: torch.dtype) -> list[Tensor]:
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        output = function(*leaves, *(tensor.to(dtype) for tensor in constants))
        # The extra dimension gives a different seed from that of an input of this shape. Rounding to the run's dtype
        # first gives both functions the very same gradient.
        grad = seeded_randn(1, *output.shape)[0].to(output.device, run_dtype).to(dtype)
        return [output, *torch.autograd.grad(output, leaves, grad)]

    return _Results(output_and_gradients(fused, run_dtype), output_and_gradients(plain, torch.float32))
