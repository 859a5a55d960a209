"""Learns all that the schedule needs to know of a model from its config, by running it on the meta device."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.errors import UnsupportedModelError, UserError, describe_error
from ulysft.mixers.base import MixerShape
from ulysft.mixers.registry import MIXER_CLASSES
from ulysft.model import layer_split
from ulysft.model.experts.balance import Router
from ulysft.model.layer_arguments import embed, recording_layer_calls
from ulysft.model.patching import temporary_forwards
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules
from ulysft.model.token_values import TokenValues
from ulysft.model.tracing.layer_spec import (
    MIXERLESS_LAYER_TYPES,
    TRACED_TOKENS,
    LayerSpec,
    Routing,
    trace_layer,
)
from ulysft.model.tracing.logit_transform import LogitTransform, trace_logit_transform
from ulysft.model.tracing.meta_device import MetaDeviceMode
from ulysft.pretrained.model_config import layer_configs
from ulysft.shipped import shipped

_SUPPORTED_LAYER_TYPES = tuple(
    chain(MIXERLESS_LAYER_TYPES, *(mixer_class.layer_types for mixer_class in MIXER_CLASSES))
)
# Features that would otherwise be refused with a less helpful reason, or only at some lengths or seeds.
_REFUSED_KEYS = {
    "layerdrop": "it skips layers at random",
    "decoder_layerdrop": "it skips layers at random",
    "is_encoder_decoder": "it has an encoder",
    "add_cross_attention": "it has cross-attention",
    "cross_attention_layers": "it has cross-attention",
}
# The grouped matrix products of routed experts need rows whose bytes are a multiple of this.
_GROUPED_MM_ALIGNMENT = 16


@dataclass(frozen=True)
class ModelSpec:
    """The structure of a model, as tracing has found it."""

    layers: tuple[LayerSpec, ...]  # Layers that are built alike share one object.
    # The decoder's modules that follow the layers, by name, with the shape of their output for a token. As a rule
    # this is one norm.
    final_modules: Mapping[str, tuple[int, ...]]
    logit_transform: LogitTransform
    hidden_size: int
    residual_size: int  # A layer's input has this many elements for a token: `hidden_size` for each residual stream.
    vocab_size: int  # The number of logits for each token.

    @property
    def mixer_shapes(self) -> list[MixerShape]:
        """The distinct shapes of the layers' mixers."""
        return list(dict.fromkeys(shape for layer in self.layers for shape in layer.mixer_shapes))

    @property
    def routings(self) -> list[Routing]:
        """The routed experts of each layer that has some."""
        return [layer.routing for layer in self.layers if layer.routing]

    @property
    def routers(self) -> list[Router]:
        """The router of each layer that counts for the load-balancing loss."""
        return [layer.router for layer in self.layers if layer.router]

    @property
    def tuple_length(self) -> int:
        """The length of the tuple that a layer returns, or 0 if it returns a tensor."""
        return self.layers[-1].tuple_length

    @property
    def head_dim(self) -> int:
        """The most elements that a head of any mixer has for a token."""
        return max(shape.head_dim for shape in self.mixer_shapes)

    @property
    def representative_layers(self) -> list[int]:
        """The indexes of a few layers that stand for all: the first two, the last, and the first of each kind."""
        last = len(self.layers) - 1
        first_of_each_kind = {self.layers.index(layer) for layer in self.layers}
        return sorted({0, min(1, last), last} | first_of_each_kind)

    def sharing_layers(self, layer_indexes: Sequence[int]) -> dict[int, dict[Any, int]]:
        """If only these layers run, return for each of them the layer that gives it each shared value, by its key."""
        sources: dict[int, dict[Any, int]] = {}
        latest_writers: dict[Any, int] = {}
        for index in layer_indexes:
            sources[index] = {key: latest_writers[key] for key in self.layers[index].shared_reads}
            latest_writers |= dict.fromkeys(self.layers[index].shared_writes, index)
        return sources

    def allocate_shared_values(
        self, layer_indexes: Sequence[int], tokens: int, dtype: torch.dtype, device: torch.device
    ) -> dict[int, dict[Any, TokenValues]]:
        """Return for each of these layers the room for those of its shared values that another of them reads."""
        values: dict[int, dict[Any, TokenValues]] = {index: {} for index in layer_indexes}
        for sources in self.sharing_layers(layer_indexes).values():
            for key, writer in sources.items():
                if key not in values[writer]:
                    values[writer][key] = self.layers[writer].shared_writes[key].empty_like(tokens, dtype, device)
        return values


_traced_models: dict[str, ModelSpec] = {}  # By the JSON of their configs.


def trace_model(config: Any) -> ModelSpec:
    """Return the structure of the model with this Transformers config, or raise `UnsupportedModelError`.

    The result is cached. Do not call this while Transformers is building models under ZeRO-3.
    """
    key = config.to_json_string(use_diff=False)
    if key not in _traced_models:
        _refuse_by_config(config.get_text_config())
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            with unsupported_on_error("Transformers cannot build it from its config"):
                submodules = Submodules.of(skeleton(config, torch.bfloat16))
            with unsupported_on_error("its layers cannot be run on one tile of tokens at a time"):
                _traced_models[key] = _trace(submodules)
    return _traced_models[key]


def check_precision(model_spec: ModelSpec, dtype: torch.dtype) -> None:
    """Refuse what would go wrong only in the run's dtype. The parity check is in float32, and cannot see that."""
    multiple = _GROUPED_MM_ALIGNMENT // dtype.itemsize
    for routing in model_spec.routings:
        if any(size % multiple for size in routing.matrix_shape):
            shape = " x ".join(map(str, routing.matrix_shape))
            hint = f"The grouped matrix multiplication of experts needs both sizes to be multiples of {multiple}."
            raise UnsupportedModelError(f"the weight matrices of its experts are {shape}", hint)


@contextlib.contextmanager
def refusing_if_unsupported(name: str, config: Any) -> Iterator[None]:
    """Turn `UnsupportedModelError` into an error for the user that names the model."""
    try:
        yield
    except UnsupportedModelError as error:
        hint = error.hint or f"For the supported models, see {shipped('docs', 'reference', 'models.md')}."
        raise UserError(f"The model {name} ({config.model_type}) cannot be trained exactly: {error}.", hint) from None


@contextlib.contextmanager
def unsupported_on_error(reason: str) -> Iterator[None]:
    """Turn any unexpected error into `UnsupportedModelError`, because an unfamiliar model can fail in any way."""
    try:
        yield
    except (UnsupportedModelError, UserError):
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{reason} ({describe_error(error).rstrip('.')})") from error


def _refuse_by_config(text_config: Any) -> None:
    """Refuse the features that show in the config alone."""
    for layer_config in layer_configs(text_config):
        for key, reason in _REFUSED_KEYS.items():
            if value := getattr(layer_config, key, None):
                raise UnsupportedModelError(f"{reason} ({key} is {value})")
    for layer_type in getattr(text_config, "layer_types", None) or []:
        if layer_type not in _SUPPORTED_LAYER_TYPES:
            raise UnsupportedModelError(f"it has layers of the unsupported type {layer_type}")


def _trace(submodules: Submodules) -> ModelSpec:
    """Trace a model that is on the meta device. The model is of no other use afterwards."""
    if type(submodules.head) is not nn.Linear:
        raise UnsupportedModelError("its output head is not a single linear module")
    # Only their shape matters, so these serve both as the token ids and as the positions.
    ids = torch.arange(TRACED_TOKENS, device="meta")[None]

    with temporary_forwards(layer_split.make_splittable(submodules.decoder)):
        with MetaDeviceMode():
            x, arguments = _embed_with_any_layer_output(submodules, ids)
        if len(x) != TRACED_TOKENS:
            raise UnsupportedModelError("its hidden states are not one vector for each token")
        layers = _trace_layers(submodules, x, arguments)

    if not any(layer.first_halves for layer in layers):
        raise UnsupportedModelError("none of its layers lets a token see other tokens")
    return ModelSpec(
        layers=tuple(layers),
        final_modules=_trace_final_modules(submodules, ids, layers[-1].tuple_length),
        logit_transform=trace_logit_transform(submodules),
        hidden_size=submodules.head.in_features,
        residual_size=x[0].numel(),
        vocab_size=submodules.head.out_features,
    )


def _embed_with_any_layer_output(submodules: Submodules, ids: Tensor) -> tuple[Tensor, list[TokenValues]]:
    """Call `embed` before any layer has run, when it is not yet known whether the decoder expects tuples of them."""
    for tuple_length in (0, 2):
        with contextlib.suppress(UnsupportedModelError, ValueError, IndexError):
            return embed(submodules, ids, ids, tuple_length)
    return embed(submodules, ids, ids, tuple_length=3)


def _trace_layers(submodules: Submodules, x: Tensor, arguments: list[TokenValues]) -> list[LayerSpec]:
    """Return the spec of every layer. Of the layers that are built alike, only the first is run."""
    text_config = submodules.decoder.config
    configs = layer_configs(text_config)  # It holds one config for each layer, or a single one for all.
    layer_types = getattr(text_config, "layer_types", None)
    specs_by_signature: dict[str, LayerSpec] = {}
    shared: dict[Any, Any] = {}
    recorders = _router_recorders(submodules.decoder)
    specs = []
    for index, (layer, layer_arguments) in enumerate(zip(submodules.layers, arguments, strict=True)):
        signature = _layer_signature(layer, index, text_config, len(arguments))
        if signature not in specs_by_signature:
            layer_type = layer_types[index] if layer_types else None
            config = configs[index % len(configs)]
            specs_by_signature[signature] = trace_layer(
                layer, x, layer_arguments, shared, config, layer_type, recorders
            )
        specs.append(specs_by_signature[signature])
    return specs


def _router_recorders(decoder: Any) -> list[Any]:
    """Return the `OutputRecorder`s by which Transformers finds the decoder's router logits."""
    from transformers.utils.output_capturing import OutputRecorder

    recorders = (decoder._can_record_outputs or {}).get("router_logits", [])
    if not isinstance(recorders, list):
        recorders = [recorders]
    # Transformers takes the second output of a module that is named by its class alone.
    recorders = [OutputRecorder(entry, index=1) if isinstance(entry, type) else entry for entry in recorders]
    return [recorder for recorder in recorders if isinstance(recorder, OutputRecorder)]


def _layer_signature(layer: nn.Module, index: int, text_config: Any, layer_count: int) -> str:
    """Describe all that could make this layer run differently from other layers."""
    attributes = []
    for name, module in layer.named_modules():
        for key, value in vars(module).items():
            is_layer_number = "layer" in key and type(value) is int and value in (index, index + 1)
            if isinstance(value, bool | int | float | str | None) and not is_layer_number:
                attributes.append((name, type(module), key, value))
    per_layer_settings = [
        value[index]
        for value in vars(text_config).values()
        # A list of all layers' numbers, such as Llama 4's `moe_layers`, tells no layer from another.
        if isinstance(value, list | tuple) and len(value) == layer_count and list(value) != list(range(layer_count))
    ]
    parameter_shapes = [(name, weight.shape) for name, weight in layer.named_parameters()]
    return repr((attributes, per_layer_settings, parameter_shapes))


def _trace_final_modules(submodules: Submodules, ids: Tensor, tuple_length: int) -> dict[str, tuple[int, ...]]:
    """Find the modules that the decoder calls after its last layer. Each is a norm, or merges the residual streams."""
    shapes: dict[str, tuple[int, ...]] = {}
    merged_shape = (1, TRACED_TOKENS, submodules.decoder.config.hidden_size)
    hooks = contextlib.ExitStack()

    def record_call(name: str, module: nn.Module, args: Any, output: Any) -> None:
        has_dropout = any(type(child) is nn.Dropout for child in module.modules())
        if len(args) != 1 or output.shape not in (args[0].shape, merged_shape) or has_dropout:
            raise UnsupportedModelError(
                f"its last layer is followed by the module {name}, which is not a normalization layer"
            )
        shapes[name] = tuple(output.shape[2:])

    def start_recording(hidden_states: Tensor) -> Tensor:
        for name, child in submodules.decoder.named_children():
            hooks.enter_context(child.register_forward_hook(partial(record_call, name)))
        return hidden_states

    with hooks, MetaDeviceMode(), recording_layer_calls(submodules, tuple_length, start_recording):
        submodules.decoder.forward(input_ids=ids, position_ids=ids, use_cache=False)
    return shapes
