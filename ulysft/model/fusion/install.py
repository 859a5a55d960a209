"""Gives a model's norms, MLPs, RoPE and adapters a fused `forward`. Only instances change, and only if they pass."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.model.fusion.check import Form, Lora, passes
from ulysft.model.fusion.forms import Gated, Norm, Turned, gated_form, norm_form, rotary_globals
from ulysft.model.fusion.operations import Gate, LoraLinear, RmsNorm, Rotary
from ulysft.model.tracing.layer_spec import MixerShape

_ROPE = "apply_rotary_pos_emb"


def fuse(modules: Iterable[nn.Module], mixer: MixerShape | None, device: torch.device, dtype: torch.dtype) -> None:
    """`modules` are all of a layer's, or of what follows the layers. Those of no known form stay as they are."""

    def sound(form: Form) -> bool:
        return passes(form, device, dtype)

    for module in modules:
        if "forward" in vars(module):
            continue
        if (norm := norm_form(module)) and sound(norm):
            module.forward = partial(_norm, module, norm)
        elif (gated := gated_form(module)) and sound(gated):
            module.forward = partial(_mlp, module, gated)
        elif _is_plain_lora(module) and sound(Lora(_drops(module))):
            module.forward = _Adapted(module)
        elif isinstance(mixer, AttentionShape) and mixer.key_dim % 2 == 0 and (names := rotary_globals(module)):
            forms = [Turned(heads, mixer.key_dim) for heads in (mixer.heads, mixer.kv_heads)]
            if all(map(sound, forms)):
                module.forward = partial(_attention, module, names, partial(_rope, names[_ROPE], forms))


def _norm(module: Any, form: Norm, x: Tensor) -> Tensor:
    if x.dtype != module.weight.dtype:  # Transformers' norms differ on the type that they then give
        return type(module).forward(module, x)
    order = sorted(range(x.dim() - 1), key=x.stride().__getitem__, reverse=True)  # some models put the heads first
    rows = x.permute(*order, -1)
    y = RmsNorm.apply(rows.flatten(0, -2).contiguous(), module.weight, form.eps, form.offset)
    return y.view(rows.shape).permute(*map(order.index, range(len(order))), -1)


def _mlp(module: Any, form: Gated, x: Tensor) -> Tensor:
    gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(Gate.apply(gate.flatten(0, -2), up.flatten(0, -2), form.tanh).view(up.shape))


def _attention(module: Any, names: dict[str, Any], rope: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """RoPE is a function and no module, so for the length of this call its name stands for ours."""
    plain, names[_ROPE] = names[_ROPE], rope
    try:
        return type(module).forward(module, *args, **kwargs)
    finally:
        names[_ROPE] = plain


def _rope(plain: Callable[..., Any], forms: list[Turned], *args: Any, **kwargs: Any) -> Any:
    if len(args) != 4 or kwargs:
        return plain(*args, **kwargs)
    *inputs, cos, sin = args
    tokens = cos.shape[-2]
    whole = [one.shape for one in inputs] == [(1, form.heads, tokens, form.dim) for form in forms]
    if not whole or cos.shape != (1, tokens, forms[0].dim) or cos.requires_grad:
        return plain(*args)
    return tuple(Rotary.apply(one.squeeze(0).transpose(0, 1), cos[0], sin[0]).transpose(0, 1)[None] for one in inputs)


def _is_plain_lora(module: Any) -> bool:
    if not isinstance(getattr(module, "base_layer", None), nn.Linear) or not hasattr(module, "lora_A"):
        return False
    frozen = not any(weight.requires_grad for weight in module.base_layer.parameters())
    return frozen and list(module.lora_A) == ["default"] and not (module.lora_variant or module.lora_bias["default"])


def _drops(module: Any) -> bool:
    return isinstance(module.lora_dropout["default"], nn.Dropout)


@dataclass(frozen=True)
class _Adapted:
    """Takes the place of the `forward` of PEFT's LoRA layer. Dropout is still PEFT's, so its masks are too."""

    module: Any
    unread: bool = False

    def __call__(self, x: Tensor) -> Tensor:
        module, base = self.module, self.module.base_layer
        a, b, scale = module.lora_A["default"].weight, module.lora_B["default"].weight, module.scaling["default"]
        if module.disable_adapters or x.dtype != a.dtype:
            return type(module).forward(module, x)
        dropped = module.lora_dropout["default"](x).flatten(0, -2) if _drops(module) else None
        rows = x.flatten(0, -2)
        if type(base) is nn.Linear:
            y = LoraLinear.apply(rows, dropped, base.weight, base.bias, a, b, scale, self.unread)
        else:  # a 4-bit weight has a backward pass of its own
            y = torch.addmm(base(rows), (rows if dropped is None else dropped) @ a.T, b.T, alpha=scale)
        return y.unflatten(0, x.shape[:-1])

    def graph_only(self) -> "_Adapted":
        return replace(self, unread=True)
