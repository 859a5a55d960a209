"""Cuts any Transformers layer in two at its token mixer, by running the layer's own `forward` on a tile of tokens.

The first half ends the call when it reaches the mixer. In the second, the mixer answers with the tile's output.
"""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.model.submodules import is_experts

Arguments = tuple[Sequence[Any], Mapping[str, Any]]  # of a layer's `forward`, after the hidden states
_NAME = "ulysft"
_DELTA_NET = ("conv1d", "A_log", "dt_bias", "norm", "out_proj", "num_k_heads", "head_k_dim", "head_v_dim")


class Mixing(NamedTuple):
    """What a layer hands to its mixer."""

    inputs: Sequence[Tensor]  # each [tokens, heads, dim], the queries first
    weights: Sequence[Tensor]
    scale: float
    module: Any
    options: Mapping[str, Any]  # the attention call's other arguments


_mixer: ContextVar[Callable[[Mixing], Tensor]] = ContextVar("mixer")


def install(decoder: Any) -> None:
    """From here on, the decoder's layers run only through this module."""
    from transformers import AttentionInterface

    # Transformers makes no masks for an attention function that has no mask function.
    AttentionInterface.register(_NAME, _attention)
    for module in decoder.modules():
        if hasattr(config := vars(module).get("config"), "_attn_implementation"):
            config._attn_implementation = _NAME
        # `auto` copies an expert for each token of a small tile.
        if is_experts(module) and module.config._experts_implementation == "auto":
            module.config._experts_implementation = "grouped_mm"
        if is_delta_net(module):
            module.forward = partial(_delta_net, module)
    for key in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(decoder.config, key, False):
            setattr(decoder.config, key, False)


def is_delta_net(module: nn.Module) -> bool:
    projects = hasattr(module, "in_proj_qkv") or hasattr(module, "in_proj_qkvz")
    return projects and all(hasattr(module, name) for name in _DELTA_NET)


def run(layer: nn.Module, x: Tensor, arguments: Arguments, mixer: Callable[[Mixing], Tensor]) -> Any:
    """The whole layer on [tokens, hidden]. `mixer` gives [tokens, heads, dim]."""
    token = _mixer.set(mixer)
    try:
        return type(layer).forward(layer, x[None], *arguments[0], **arguments[1])
    finally:
        _mixer.reset(token)


def first_half(layer: nn.Module, x: Tensor, arguments: Arguments) -> Mixing:
    def stop(mixing: Mixing) -> Tensor:
        raise _Reached(mixing)

    try:
        run(layer, x, arguments, stop)
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError("The layer has called no mixer.")


def hidden_states(output: Any) -> Tensor:
    """Of what a layer returns, as [tokens, hidden]."""
    return (output if isinstance(output, Tensor) else output[0]).squeeze(0)


class _Reached(Exception):
    pass


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    scale, sinks = options.pop("scaling", None), options.pop("s_aux", None)
    inputs = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    options["attention_mask"] = attention_mask
    return _mixer.get()(Mixing(inputs, [] if sinks is None else [sinks], scale, module, options))[None], None


def _delta_net(module: Any, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
    """Gated DeltaNet has no interface to register with. Its convolution and its scan are the mixer."""
    x, heads = hidden_states, module.num_k_heads
    if hasattr(module, "in_proj_qkvz"):  # Qwen3-Next
        q, k, v, z, b, a = module.fix_query_key_value_ordering(module.in_proj_qkvz(x), module.in_proj_ba(x))
    else:
        q, k, v = module.in_proj_qkv(x).split([module.key_dim, module.key_dim, module.value_dim], dim=-1)
        z, b, a = module.in_proj_z(x), module.in_proj_b(x), module.in_proj_a(x)
    q, k, v, b, a = (tensor.reshape(x.shape[1], heads, -1) for tensor in (q, k, v, b, a))
    weights = [module.conv1d.weight, module.A_log, module.dt_bias]
    out = _mixer.get()(Mixing([q, k, v, torch.cat([b, a], dim=-1)], weights, 1.0, module, {}))
    gated = module.norm(out.reshape(-1, module.head_v_dim), z.reshape(-1, module.head_v_dim))
    return module.out_proj(gated.reshape(*x.shape[:2], -1))
