"""A model as the schedule needs to know it. All of it is learned from the config, by running the model without data."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.errors import Unsupported, UserError, brief
from ulysft.model import layer_split
from ulysft.model.layer_arguments import LayerArguments, embed, standing_in
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules
from ulysft.model.tiles import replaced
from ulysft.model.tracing.layer_spec import TOKENS, LayerSpec, MixerShape, probe
from ulysft.model.tracing.meta_device import OnMeta
from ulysft.pretrained.model_config import layer_configs
from ulysft.shipped import shipped

_LAYER_TYPES = ("full_attention", "sliding_attention", "linear_attention")
# What would otherwise be refused with a less helpful reason, or only at some lengths or seeds.
_REFUSED_KEYS = {
    "num_kv_shared_layers": "its later layers take their keys and values from earlier ones",
    "attention_chunk_size": "it attends within chunks",
    "layerdrop": "it skips layers at random",
    "decoder_layerdrop": "it skips layers at random",
    "is_encoder_decoder": "it has an encoder",
    "add_cross_attention": "it has cross-attention",
}


class Logits(NamedTuple):
    """What the model does to the head's output: `softcap * tanh(scale * output / softcap)`."""

    scale: float = 1.0
    softcap: float | None = None


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]  # layers of one kind share an object
    tuples: bool  # the layers return tuples
    tail: tuple[str, ...]  # the decoder's modules that follow the layers: as a rule, one norm
    logits: Logits
    hidden: int
    vocabulary: int
    fixed: tuple[str, ...]  # parameters that the model itself never trains, such as some routers' biases

    @property
    def mixers(self) -> list[MixerShape]:
        return list(dict.fromkeys(kind.mixer for kind in self.layers))

    @property
    def head_dim(self) -> int:
        """The most elements that any head has for a token."""
        return max(mixer.dim for mixer in self.mixers)

    @property
    def sample(self) -> list[int]:
        """The first two layers, the last, and one of each kind."""
        count = len(self.layers)
        return sorted({0, min(1, count - 1), count - 1, *map(self.layers.index, self.layers)})


_known: dict[str, ModelSpec] = {}


def trace_model(config: Any) -> ModelSpec:
    """Raises `Unsupported`. Not for use while Transformers builds models under ZeRO-3."""
    key = config.to_json_string(use_diff=False)
    if key not in _known:
        _refuse_by_config(config.get_text_config())
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            with failing_as("it cannot be built"):
                parts = Submodules.of(skeleton(config, torch.bfloat16))
            with failing_as("it cannot be run a tile of tokens at a time"):
                _known[key] = _dissect(parts)
    return _known[key]


def keep_layers(parts: Submodules, model_spec: ModelSpec, kept: Sequence[int]) -> None:
    """Hollow out the others, so that they hold no submodule and pass their input on."""

    def passing(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden_states, None, None) if model_spec.tuples else hidden_states

    for index, layer in enumerate(parts.layers):
        if index not in kept:
            layer._modules.clear()
            layer.forward = passing


def check_precision(model_spec: ModelSpec, dtype: torch.dtype) -> None:
    """What the comparison, which is in float32, cannot see."""
    if model_spec.fixed and dtype != torch.float32:
        raise Unsupported(f"ZeRO would round its fixed {model_spec.fixed[0]} to bf16", "Set train.precision=fp32.")
    multiple = 16 // dtype.itemsize
    for routing in {kind.routing for kind in model_spec.layers if kind.routing}:
        if any(width % multiple for width in routing.widths):
            hint = f"The grouped kernels need multiples of {multiple}."
            raise Unsupported(f"its experts are {' x '.join(map(str, routing.widths))}", hint)


@contextlib.contextmanager
def refusing(name: str, config: Any) -> Iterator[None]:
    try:
        yield
    except Unsupported as error:
        hint = error.hint or f"{shipped('docs', 'models.md')} lists the types that can."
        raise UserError(f"{name} ({config.model_type}) cannot be trained exactly: {error}.", hint) from None


@contextlib.contextmanager
def failing_as(reason: str) -> Iterator[None]:
    try:
        yield
    except (Unsupported, UserError):
        raise
    except Exception as error:  # code that we have never seen fails in any way it likes
        raise Unsupported(f"{reason} ({brief(error).rstrip('.')})") from error


def _refuse_by_config(text: Any) -> None:
    for layer in layer_configs(text):
        for key, reason in _REFUSED_KEYS.items():
            if value := getattr(layer, key, None):
                raise Unsupported(f"{reason} ({key} is {value})")
    for kind in getattr(text, "layer_types", None) or []:
        if kind not in _LAYER_TYPES:
            raise Unsupported(f"it has layers of the type {kind}")


def _dissect(parts: Submodules) -> ModelSpec:
    text, positions = parts.decoder.config, torch.arange(TOKENS, device="meta")[None]
    if type(parts.head) is not nn.Linear:
        raise Unsupported("its output head is not one linear module")
    layer_split.install(parts.decoder)
    kinds: dict[Any, LayerSpec] = {}
    with OnMeta():
        x, arguments = _embed_either_way(parts, positions)
    if x.dim() != 2 or len(x) != TOKENS:
        raise Unsupported("its hidden states are not one vector for each token")
    layers, tuples = [], False
    for index, (layer, own) in enumerate(zip(parts.layers, arguments, strict=True)):
        signature = _signature(layer, index, text, len(arguments))
        if signature not in kinds:
            sliding = (getattr(text, "layer_types", None) or [None] * len(arguments))[index] == "sliding_attention"
            window = layer_configs(text)[index % len(layer_configs(text))].sliding_window if sliding else None
            kinds[signature], tuples = probe(layer, x, own, window)
        layers.append(kinds[signature])
    tail = _tail(parts, positions, tuples)
    fixed = tuple(name for name, weight in parts.top.named_parameters() if not weight.requires_grad)
    return ModelSpec(tuple(layers), tuples, tail, _logits(parts), x.shape[1], parts.head.out_features, fixed)


def _embed_either_way(parts: Submodules, positions: Tensor) -> tuple[Tensor, list[LayerArguments]]:
    """Until a layer has run, it is not known whether the model expects tuples of them."""
    try:
        return embed(parts, positions, positions, tuples=False)
    except (Unsupported, ValueError):
        return embed(parts, positions, positions, tuples=True)


def _signature(layer: nn.Module, index: int, text: Any, count: int) -> str:
    """All that could make a layer run otherwise than another."""
    plain = (bool, int, float, str, type(None))
    values = [
        (name, type(module), key, value)
        for name, module in layer.named_modules()
        for key, value in vars(module).items()
        if isinstance(value, plain) and not ("layer" in key and type(value) is int and value - index in (0, 1))
    ]
    listed = [value[index] for value in vars(text).values() if isinstance(value, list | tuple) and len(value) == count]
    return repr((values, listed, [(name, weight.shape) for name, weight in layer.named_parameters()]))


def _tail(parts: Submodules, positions: Tensor, tuples: bool) -> tuple[str, ...]:
    called: list[str] = []

    def note(name: str, module: nn.Module, args: Any, output: Any) -> None:
        if len(args) != 1 or output.shape != args[0].shape or any(type(m) is nn.Dropout for m in module.modules()):
            raise Unsupported(f"its layers are followed by {name}, which is no norm")
        called.append(name)

    with contextlib.ExitStack() as stack:

        def listen(x: Tensor) -> Tensor:
            for name, child in parts.decoder.named_children():
                stack.enter_context(child.register_forward_hook(partial(note, name)))
            return x

        with OnMeta(), standing_in(parts, tuples, listen):
            parts.decoder.forward(input_ids=positions, position_ids=positions, use_cache=False)
    return tuple(called)


class _Decoded:
    """A decoder's output that holds only ones."""

    def __init__(self, width: int) -> None:
        self.last_hidden_state = torch.ones(1, 1, width, dtype=torch.float64)

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _logits(parts: Submodules) -> Logits:
    """The model's own `forward` is given known outputs of the head, and what it makes of them is fitted."""
    outputs = torch.zeros(parts.head.out_features, dtype=torch.float64)
    outputs[:4] = torch.tensor([2.0**-20, 2.0**60, 3.0, -40.0])
    decoded = _Decoded(parts.head.in_features)
    bodies = {parts.decoder, parts.top.base_model} - {parts.top}
    stubs = [(body, lambda *_, **__: decoded) for body in bodies] + [(parts.head, lambda x: x[..., :1] * outputs)]
    with replaced(stubs):
        found = parts.top.forward(input_ids=torch.ones(1, 1, dtype=torch.long)).logits.flatten().double()
    logits = Logits(float(f"{found[0] / outputs[0]:.9g}"), float(found[1]) if found[1] < 2.0**30 else None)
    fitted = logits.scale * outputs
    fitted = logits.softcap * (fitted / logits.softcap).tanh() if logits.softcap else fitted
    if found.shape != fitted.shape or not torch.allclose(found, fitted):
        raise Unsupported("it does more to its logits than to scale and cap them")
    return logits
