"""What a kind of layer is made of, learned by running one on the meta device. What is not understood is refused."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.errors import Unsupported
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.model import layer_split
from ulysft.model.layer_arguments import LayerArguments
from ulysft.model.submodules import is_experts
from ulysft.model.tracing.meta_device import Dataflow

# A prime that no model has as a size, so a dimension that it divides is one of tokens.
TOKENS = 1009

MixerShape = AttentionShape | ScanShape
# The first half gives all of the mixer's inputs, or for a tile without queries only the others.
Half = Literal["inputs", "keys", "output"]


class Output(NamedTuple):
    """Of a submodule, for `TOKENS` tokens in bf16."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    def zeros(self, like: Tensor) -> Tensor:
        """For the tokens of `like`, in the memory of one."""
        shape = [size if size % TOKENS else size // TOKENS * len(like) for size in self.shape]
        return like.new_zeros(shape[-1:], dtype=like.dtype if self.dtype == torch.bfloat16 else self.dtype).expand(
            shape
        )


class Skips(NamedTuple):
    idle: Mapping[str, Output]  # submodules that a half's result does not depend on
    unread: tuple[str, ...]  # projections whose outputs none of its gradients depends on


class Routing(NamedTuple):
    experts: int
    active: int  # for each token
    widths: tuple[int, ...]  # of the experts' matrices


@dataclass(frozen=True, eq=False)
class LayerSpec:
    mixer: MixerShape
    axes: tuple[int | None, ...]  # see `LayerArguments`
    skips: Mapping[Half, Skips]
    widest: int  # the most elements that a tensor has for each token
    key_weights: int  # the parameters that every token passes even where only labels have queries
    input_weights: int  # those of the first half
    unread_weights: int  # those that the backward pass does not run again
    routing: Routing | None


def probe(layer: nn.Module, x: Tensor, arguments: LayerArguments, window: int | None) -> tuple[LayerSpec, bool]:
    """Also gives whether the layer returns a tuple. `window` is the config's, for a layer that passes none on."""
    flow, call = Dataflow(), arguments.call(arguments.leaves)
    outputs: dict[str, set[Output | None]] = {}
    saved: set[str] = set()
    found: list[tuple[layer_split.Mixing, MixerShape, set[str], set[str]]] = []
    routing: list[Routing] = []

    def note(name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        plain = isinstance(output, Tensor) and output.is_floating_point()
        outputs.setdefault(name, set()).add(Output(tuple(output.shape), output.dtype) if plain else None)
        if plain:
            flow.name(output, name)
        if is_experts(module):
            sizes = [weight.shape for weight in module.parameters() if weight.dim() == 3]
            routing.append(Routing(sizes[0][0], chosen_experts(args, kwargs).shape[-1], tuple(sizes[-1][1:])))

    def mixer(mixing: layer_split.Mixing) -> Tensor:
        shape = _mixer_shape(mixing, call[1], window)
        found.append((mixing, shape, set(outputs), set(saved)))
        heads, dim = mixing.inputs[0].shape[1], mixing.inputs[2].shape[2]
        return torch.empty(TOKENS, heads, dim, dtype=x.dtype, device=x.device, requires_grad=True)

    def save(tensor: Tensor) -> None:
        saved.update(flow.sources([tensor]))

    with contextlib.ExitStack() as stack:
        for name, module in list(layer.named_modules())[1:]:
            stack.enter_context(module.register_forward_hook(partial(note, name), with_kwargs=True))
        with flow, torch.autograd.graph.saved_tensors_hooks(save, lambda _: x):
            result = layer_split.run(layer, x.detach().requires_grad_().clone(), call, mixer)
    if len(found) != 1:
        how = "attends more than once" if found else "calls neither Transformers' attention nor Gated DeltaNet"
        raise Unsupported(f"its {type(layer).__name__} {how}")
    if flow.reads_values:
        raise Unsupported(f"what its {type(layer).__name__} computes depends on values that it reads back")
    (mixing, shape, before, saved_before), y = found[0], layer_split.hidden_states(result)
    if y.shape != x.shape:
        raise Unsupported("its layers change the shape of the hidden states")

    def skips(results: list[Tensor], ran: set[str], read: set[str]) -> Skips:
        needed = flow.sources(results)
        free = {name: next(iter(outputs[name])) for name in sorted(ran - flow.overwritten) if len(outputs[name]) == 1}
        idle = {name: output for name, output in free.items() if output and name not in needed}
        linear = [name for name in free if type(layer.get_submodule(name)) is nn.Linear]
        return Skips(idle, tuple(name for name in linear if name not in read and name not in idle))

    halves: dict[Half, Skips] = {
        "inputs": skips([*mixing.inputs, *mixing.weights], before, saved_before),
        "keys": skips([*mixing.inputs[1:], *mixing.weights], before, saved_before),
        "output": skips([y], set(outputs), saved),
    }
    kind = LayerSpec(
        mixer=shape,
        axes=tuple(map(_token_axis, arguments.leaves)),
        skips=halves,
        widest=max(size.numel() // TOKENS for size in flow.shapes if size.numel() % TOKENS == 0),
        key_weights=_weights(layer, flow.sources(mixing.inputs[1:])),
        input_weights=_weights(layer, flow.sources(mixing.inputs)),
        unread_weights=_weights(layer, halves["output"].unread),
        routing=routing[0] if routing else None,
    )
    return kind, not isinstance(result, Tensor)


def chosen_experts(args: Any, kwargs: Any) -> Tensor:
    """Among the arguments of an experts module: [tokens, experts for each]."""
    return next(one for one in (*args, *kwargs.values()) if isinstance(one, Tensor) and not one.is_floating_point())


def _weights(layer: nn.Module, names: Iterable[str]) -> int:
    found = {weight for name in names for weight in layer.get_submodule(name).parameters(recurse=False)}
    return sum(weight.numel() for weight in found)


def _token_axis(leaf: Any) -> int | None:
    axes = [axis for axis, size in enumerate(leaf.shape) if size == TOKENS] if isinstance(leaf, Tensor) else []
    if len(axes) > 1:
        raise Unsupported("it gives its layers a mask or a bias for each pair of tokens")
    return axes[0] if axes else None


def _mixer_shape(mixing: layer_split.Mixing, passed_on: Mapping[str, Any], window: int | None) -> MixerShape:
    module, (q, k, v, *_) = mixing.module, mixing.inputs
    if any(one.dim() != 3 or len(one) != TOKENS for one in mixing.inputs):
        raise Unsupported("its attention does not take one query, key and value for each token")
    if layer_split.is_delta_net(module):
        if module.conv1d.bias is not None or getattr(module, "activation", None) not in ("silu", "swish"):
            raise Unsupported("its Gated DeltaNet has another convolution than Qwen3.5's")
        return ScanShape(q.shape[1], q.shape[2], q.shape[1] * v.shape[2] // module.head_v_dim, module.head_v_dim)

    options = {key: value for key, value in mixing.options.items() if value is not None}
    if not options.pop("is_causal", getattr(module, "is_causal", True)):
        raise Unsupported("its attention is not causal")
    if "attention_mask" in options:
        raise Unsupported("its attention has a mask or a bias of its own")
    if dropout := options.pop("dropout", 0):
        keys = [key for key, value in vars(module.config).items() if value == dropout and "drop" in key]
        key = next((key for key in keys if "att" in key), "attention_dropout")
        hint = f"To train without it, set 'model.config={{{key}: 0.0}}'."
        raise Unsupported(f"it drops attention weights at random ({key} is {dropout})", hint)
    if options.pop("softcap", 0):
        raise Unsupported("it caps its attention scores (attn_logit_softcapping)")
    window = options.pop("sliding_window", window)
    if unknown := [key for key, value in options.items() if key not in passed_on and value is not False]:
        raise Unsupported(f"its attention takes `{unknown[0]}`")
    if k.shape[1] != v.shape[1] or any(sinks.shape != (q.shape[1],) for sinks in mixing.weights):
        raise Unsupported("its keys, values and sinks do not come one for each head")
    return AttentionShape(q.shape[1], k.shape[1], q.shape[2], v.shape[2], window or None)
