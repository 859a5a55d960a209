"""Supplies a fused `forward` for a layer's norms, MLP, RoPE and LoRA adapters. `forward/prepare.py` installs them.

A module gets one only if it computes a known form, and the fused operation has passed its check on the device.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor, nn

from ulysft.mixers.base import Mixer
from ulysft.model.fusion.check import LoraForm, passes_check
from ulysft.model.fusion.forms import GatedMlpForm, RmsNormForm, RotaryForm, gated_form, norm_form, rotary_globals
from ulysft.model.fusion.operations import GatedActivation, LoraLinear, RmsNorm, Rotary
from ulysft.model.patching import Replacement, has_replaced_forward

# The global function of a Transformers modeling file that applies RoPE.
_ROPE_FUNCTION = "apply_rotary_pos_emb"


def fused_forwards(
    modules: Iterable[nn.Module], mixers: Iterable[Mixer], device: torch.device, dtype: torch.dtype
) -> list[Replacement]:
    """Return a fused `forward` for each module that can have one. Those with a replaced `forward` are left out.

    `modules` are all those of a layer with these `mixers`, or else those that follow the last layer.
    """
    rope_forms = [RotaryForm(heads, dim) for mixer in mixers for heads, dim in mixer.rope_shapes()]
    replacements: list[Replacement] = []
    for module in modules:
        if has_replaced_forward(module):
            continue
        if forward := _fused_forward(module, rope_forms, device, dtype):
            replacements.append((module, forward))
    return replacements


def _fused_forward(
    module: nn.Module, rope_forms: list[RotaryForm], device: torch.device, dtype: torch.dtype
) -> Callable[..., Any] | None:
    """Return the module's fused `forward`, or None if it has no known form or the fused operation fails its check."""
    norm = norm_form(module)
    if norm and passes_check(norm, device, dtype):
        return partial(_norm_forward, module, norm)

    gated_mlp = gated_form(module)
    if gated_mlp and passes_check(gated_mlp, device, dtype):
        return partial(_mlp_forward, module, gated_mlp)

    if _is_plain_lora(module) and passes_check(LoraForm(_has_dropout(module)), device, dtype):
        return _FusedLoraForward(module)

    namespace = rotary_globals(module) if rope_forms else None
    if namespace and all(passes_check(form, device, dtype) for form in rope_forms):
        fused_rope = partial(_fused_rope, namespace[_ROPE_FUNCTION], rope_forms)
        return partial(_forward_with_rope, module, namespace, fused_rope)
    return None


def _norm_forward(module: Any, form: RmsNormForm, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:  # Transformers' norms differ in the dtype that they return in this case.
        return type(module).forward(module, x)
    # Some models put the heads before the tokens. Taking the dimensions in their order in memory avoids a copy.
    memory_order = sorted(range(x.dim() - 1), key=lambda dim: x.stride(dim), reverse=True)
    original_order = [memory_order.index(dim) for dim in range(len(memory_order))]
    rows = x.permute(*memory_order, -1)
    y = RmsNorm.apply(rows.flatten(0, -2).contiguous(), module.weight, form.eps, form.offset)
    return y.view(rows.shape).permute(*original_order, -1)


def _mlp_forward(module: Any, form: GatedMlpForm, x: Tensor) -> Tensor:
    gate = module.gate_proj(x)
    up = module.up_proj(x)
    activations = GatedActivation.apply(gate.flatten(0, -2), up.flatten(0, -2), form.tanh)
    return module.down_proj(activations.view(up.shape))


def _forward_with_rope(
    module: Any, namespace: dict[str, Any], fused_rope: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """Run the module's own `forward`. RoPE is a function and no module, so its global name is rebound meanwhile."""
    plain_rope = namespace[_ROPE_FUNCTION]
    namespace[_ROPE_FUNCTION] = fused_rope
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        namespace[_ROPE_FUNCTION] = plain_rope


def _fused_rope(plain_rope: Callable[..., Any], forms: list[RotaryForm], *args: Any, **kwargs: Any) -> Any:
    """Rotate q and k, each [1, heads, tokens, dim]. A call that differs from Llama's goes to `plain_rope`."""
    if len(args) != 4 or kwargs:
        return plain_rope(*args, **kwargs)
    q, k, cos, sin = args
    tokens = cos.shape[-2]
    has_full_heads = [q.shape, k.shape] == [(1, form.heads, tokens, form.dim) for form in forms]
    has_plain_tables = cos.shape == (1, tokens, forms[0].dim) and not cos.requires_grad
    if not has_full_heads or not has_plain_tables:
        return plain_rope(*args)

    def rotate(x: Tensor) -> Tensor:
        tokens_first = x.squeeze(0).transpose(0, 1)
        return Rotary.apply(tokens_first, cos[0], sin[0]).transpose(0, 1)[None]

    return rotate(q), rotate(k)


def _is_plain_lora(module: Any) -> bool:
    """Whether this is PEFT's LoRA layer on a frozen linear module, with one adapter, no variant and no LoRA bias."""
    if not isinstance(getattr(module, "base_layer", None), nn.Linear) or not hasattr(module, "lora_A"):
        return False
    if any(weight.requires_grad for weight in module.base_layer.parameters()):
        return False
    return list(module.lora_A) == ["default"] and not module.lora_variant and not module.lora_bias["default"]


def _has_dropout(lora_layer: Any) -> bool:
    return isinstance(lora_layer.lora_dropout["default"], nn.Dropout)


@dataclass(frozen=True)
class _FusedLoraForward:
    """Takes the place of the `forward` of PEFT's LoRA layer. It still uses PEFT's dropout, and so gets PEFT's masks."""

    module: Any
    skips_output: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        module = self.module
        base = module.base_layer
        lora_a = module.lora_A["default"].weight
        lora_b = module.lora_B["default"].weight
        scale = module.scaling["default"]
        if module.disable_adapters or x.dtype != lora_a.dtype:
            return type(module).forward(module, x)

        dropped = module.lora_dropout["default"](x).flatten(0, -2) if _has_dropout(module) else None
        rows = x.flatten(0, -2)
        if type(base) is nn.Linear and not hasattr(base.forward, "graph_only"):
            y = LoraLinear.apply(rows, dropped, base.weight, base.bias, lora_a, lora_b, scale, self.skips_output)
        else:  # A 4-bit or FP8 product has a separate backward pass.
            lora_input = rows if dropped is None else dropped
            y = torch.addmm(base(rows), lora_input @ lora_a.T, lora_b.T, alpha=scale)
        return y.unflatten(0, x.shape[:-1])

    def graph_only(self) -> Self:
        """Return a variant that records the graph without computing the output, for where no gradient reads that."""
        return replace(self, skips_output=True)
