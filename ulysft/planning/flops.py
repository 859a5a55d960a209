"""Counts the FLOPs of a step, both for the plan's estimate of its time and for the throughput that a run logs."""

import math
from typing import NamedTuple

from ulysft.mixers.base import Mixer
from ulysft.mixers.registry import Mixers
from ulysft.model.tracing.layer_spec import LayerSpec
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.planning.parameters import ParameterCounts

# A matrix product multiplies and adds once for each weight and token.
_FLOPS_PER_WEIGHT = 2
# A forward and a backward pass together count as this many forward passes.
FORWARD_AND_BACKWARD = 3


class LayerFlops(NamedTuple):
    """The FLOPs of one layer's matrix products for one token, and the layer's mixers, which count their own."""

    forward: float
    backward: float  # Each product of the forward pass has one for its input, and one for its weight if that trains.
    recomputed_halves: float  # What rebuilding the tiles' graphs adds to the backward pass.
    first_half: float  # What running the mixer again adds to that.
    key_share: float  # The share of these products that a token needs even if it is no query.
    only_targets_are_queries: bool
    mixers: list[Mixer]

    def query_share(self, mixer: Mixer, target_share: float) -> float:
        """Return the share of the tokens that are queries of one of the mixers, given the share that are targets."""
        return target_share if self.only_targets_are_queries and mixer is self.mixers[-1] else 1


def flops_by_layer(model_spec: ModelSpec, counts: ParameterCounts, mixers: Mixers) -> list[LayerFlops]:
    """Return the FLOPs of each of the model's layers."""
    layers = []
    for index, (spec, parameters) in enumerate(zip(model_spec.layers, counts.layers, strict=True)):
        is_last_layer = index == len(model_spec.layers) - 1
        layer = LayerFlops(
            forward=_FLOPS_PER_WEIGHT * parameters.active,
            backward=_FLOPS_PER_WEIGHT * (parameters.active + parameters.active_trained),
            recomputed_halves=_FLOPS_PER_WEIGHT * (parameters.active - spec.unread_weights - _unread_of_experts(spec)),
            first_half=_FLOPS_PER_WEIGHT * spec.first_half_weights,
            key_share=min(1, spec.key_weights / parameters.active),
            only_targets_are_queries=is_last_layer and spec.can_skip_queries,
            mixers=[mixers[shape] for shape in spec.mixer_shapes],
        )
        layers.append(layer)
    return layers


def _unread_of_experts(spec: LayerSpec) -> int:
    """Return the weights in the last matrices of a token's experts, if the backward pass skips their product."""
    routing = spec.routing
    if routing and routing.cut and routing.cut.output_is_added:
        return routing.active * math.prod(routing.matrix_shape)
    return 0


def lm_head_flops(model_spec: ModelSpec, counts: ParameterCounts, targets: float, *, backward: bool) -> float:
    """Return the FLOPs of the LM head at so many targets, with or without its backward pass."""
    products = 1
    if backward:
        products += 2 if counts.embedding_trained else 1
    logits = targets * model_spec.vocab_size
    return _FLOPS_PER_WEIGHT * products * logits * model_spec.hidden_size


def useful_flops(
    model_spec: ModelSpec,
    counts: ParameterCounts,
    mixers: Mixers,
    *,
    has_lm_head: bool,
    tokens: int,
    attended_pairs: int,
    targets: int,
) -> float:
    """Return the FLOPs that a step's loss and gradients need, on all ranks together.

    Attention counts as causal, and nothing that is recomputed counts.
    """
    total = float(lm_head_flops(model_spec, counts, targets, backward=True)) if has_lm_head else 0.0
    for index, layer in enumerate(flops_by_layer(model_spec, counts, mixers)):
        query_share = targets / max(1, tokens) if layer.only_targets_are_queries else 1
        computed_share = layer.key_share + (1 - layer.key_share) * query_share
        flops = (layer.forward + layer.backward) * tokens * computed_share
        for mixer in layer.mixers:
            # A mixer counts three forward passes, although one that is not differentiable makes only one.
            passes_share = 1 if mixer.is_differentiable else 1 / FORWARD_AND_BACKWARD
            flops += mixer.flops(tokens, attended_pairs) * passes_share * layer.query_share(mixer, query_share)
        has_backward_pass = index >= counts.lowest_trained_layer
        total += flops if has_backward_pass else flops / FORWARD_AND_BACKWARD
    return total
