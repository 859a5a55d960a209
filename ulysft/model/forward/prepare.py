"""Prepares a model for running: every lasting replacement of a module's `forward` is made here, in this order.

`prepare_adapters` is for every model that has LoRA adapters, including the one that generates:

1. Embeddings with trainable rows for added tokens.
2. PEFT's wrappers of routed experts.

`prepare_for_schedule` follows, for a model that trains or is evaluated:

3. The mixers and the routed experts, at which the layers are split, and the linear modules that run in FP8.
4. The fused operations.
5. The layers.
6. The modules after the last layer.
7. The LM head.

A model that generates with packed experts gets `prepare_packed_generation` instead. Under ZeRO, a trained router is
wrapped last of all, by `zero/float32_routers.py`.

The functions give the reason for each position. The other modules only supply the new forwards. They replace a
`forward` themselves only for the length of a `with` block, through `patching.temporary_forwards`.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.mixers.registry import Mixers
from ulysft.model.added_tokens import embedding_forwards
from ulysft.model.experts.dense import routed_forwards
from ulysft.model.experts.lora import merging_forwards, pass_through_forwards
from ulysft.model.experts.slices import SlicedExperts, run_without_gradients
from ulysft.model.forward.float8 import float8_forwards
from ulysft.model.forward.layer import run_layer
from ulysft.model.forward.tiled_head import TiledHead
from ulysft.model.fusion.check import LossForm, passes_check
from ulysft.model.fusion.install import fused_forwards
from ulysft.model.fusion.operations import loss_tile
from ulysft.model.layer_split import make_splittable
from ulysft.model.loss import plain_loss_tile
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.patching import replace_forwards
from ulysft.model.submodules import Submodules, active_copy
from ulysft.model.tiles import tiled_forward
from ulysft.model.tracing.model_spec import ModelSpec

_GENERATION_ROWS = 4096  # The most rows of a prompt that an expert takes at a time.


def prepare_adapters(model: nn.Module) -> None:
    """Make a PEFT model compute its added tokens and its experts' adapters. It can still generate afterwards."""
    # 1. This wraps an embedding's current `forward`, so it follows loading, which may have put a hook there.
    replace_forwards(embedding_forwards(model))
    # 2. This comes before fusion, which leaves alone any module whose `forward` has been replaced.
    replace_forwards(merging_forwards(model))


def prepare_packed_generation(model: Any, model_spec: ModelSpec) -> None:
    """Make a model whose experts are packed run them from its own `forward`, without gradients."""
    submodules = Submodules.of(model)
    replace_forwards(routed_forwards(submodules.decoder))
    for layer, spec in zip(submodules.layers, model_spec.layers, strict=True):
        if spec.routing and spec.routing.cut:
            experts = SlicedExperts(layer.get_submodule(spec.routing.cut.name), 1, _GENERATION_ROWS)
            replace_forwards(pass_through_forwards(experts.wrapped))
            replace_forwards([(experts.module, partial(run_without_gradients, experts))])


def prepare_for_schedule(
    submodules: Submodules,
    model_spec: ModelSpec,
    *,
    layer_indexes: Sequence[int],
    mixers: Mixers,
    sliced_experts: Sequence[SlicedExperts],
    memory: MemoryConfig,
    split_into_tiles: Callable[[int, int], list[slice]],
    device: torch.device,
    dtype: torch.dtype,
    temperature: float,
) -> None:
    """Hand the model over to our schedule. Afterwards only `SequenceParallelModel` can run it.

    `layer_indexes` are the layers that will run. `split_into_tiles` takes a tile size and a number of tokens.
    """
    final_modules = [active_copy(submodules.decoder.get_submodule(name)) for name in model_spec.final_modules]

    # 3. This comes before fusion too, so that fusion never takes a module that a mixer needs for itself.
    replace_forwards(make_splittable(submodules.decoder))
    for experts in sliced_experts:
        replace_forwards(pass_through_forwards(experts.wrapped))
    if memory.fp8:  # Fusion then sees that it must call these modules, and not multiply by their weights itself.
        replace_forwards(float8_forwards(submodules.hf_model))

    # 4. Fusion recognizes a module by what its class's `forward` computes, so it must precede all that wraps one.
    if memory.fuse:
        for index in layer_indexes:
            layer_mixers = [mixers[shape] for shape in model_spec.layers[index].mixer_shapes]
            replace_forwards(fused_forwards(submodules.layers[index].modules(), layer_mixers, device, dtype))
        replace_forwards(fused_forwards(final_modules, [], device, dtype))

    # 5. The schedule runs inside one call of each layer, so that ZeRO-3 gathers the layer once for all its tiles. It
    # runs each tile through the `forward` of the layer's class, which in turn calls the submodules as they are now.
    replace_forwards((layer, partial(run_layer, layer)) for layer in submodules.layers)

    # 6. This wraps the `forward` that a norm has now, so it must follow fusion for the tiles to be fused.
    split_layer_tiles = partial(split_into_tiles, memory.tile)
    for module, output_shape in zip(final_modules, model_spec.final_modules.values(), strict=True):
        replace_forwards([(module, tiled_forward(module, split_layer_tiles, output_shape))])

    # 7. The head then takes labels and returns losses, and it applies the rows of added tokens itself. It depends on
    # no other step. A score head stays as it is.
    if submodules.has_logits:
        transform = model_spec.logit_transform.at_temperature(temperature)
        loss_form = LossForm(model_spec.vocab_size, transform.scale, transform.softcap)
        tile_loss = loss_tile if memory.fuse and passes_check(loss_form, device, dtype) else plain_loss_tile
        tiled_head = TiledHead(submodules.head, partial(split_into_tiles, memory.head_tile), transform, tile_loss)
        replace_forwards([(submodules.head, tiled_head)])


def remove_other_layers(submodules: Submodules, model_spec: ModelSpec, layer_indexes: Sequence[int]) -> None:
    """Empty all layers but these, so that they hold no submodule and only pass their input on.

    The parity check and the memory trace do this to their throwaway models, before any of the steps above.
    """
    # What the latest layer that ran has returned besides its hidden states. GLM-5 passes its selected keys on that way.
    other_outputs: list[Any] = [None] * (model_spec.tuple_length - 1)

    def note_other_outputs(layer: nn.Module, args: Any, output: Any) -> None:
        if isinstance(output, tuple):
            other_outputs[:] = output[1:]

    def pass_through(hidden_states: Tensor, *_: Any, **__: Any) -> Any:
        return (hidden_states, *other_outputs) if model_spec.tuple_length else hidden_states

    for index in layer_indexes:
        submodules.layers[index].register_forward_hook(note_other_outputs)
    removed = [layer for index, layer in enumerate(submodules.layers) if index not in layer_indexes]
    for layer in removed:
        layer._modules.clear()
    replace_forwards((layer, pass_through) for layer in removed)
