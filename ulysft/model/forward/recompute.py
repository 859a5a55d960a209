"""Recomputes groups of layers: a group saves only its input, and runs forward again when the backward pass reaches it.

A group's last layer is not run again. It gets its input back, and recomputes its mixer in its own backward pass.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ulysft.mixers.base import Mixer
from ulysft.mixers.registry import Mixers
from ulysft.model.forward.layer_work import LayerWork, SavePolicy
from ulysft.model.forward.offload import ALIGNMENT, SavedTensor
from ulysft.model.tracing.model_spec import ModelSpec


class SavedSizes(NamedTuple):
    """The sizes of what a layer saves for the backward pass, if it is not recomputed."""

    input: int
    mixer_output: int  # It includes the mixer's log-sum-exp or states.

    @property
    def total(self) -> int:
        return self.input + self.mixer_output


class RecomputeGroups(NamedTuple):
    """The indexes of the layers that have a backward pass, arranged by how they are recomputed."""

    recomputed: list[list[int]]  # The groups, from the lowest.
    not_recomputed: list[int]  # The layers above all groups.

    def save_policy(self, index: int, default: SavePolicy) -> SavePolicy:
        """Return what a layer saves in the first forward pass. `default` applies to a layer that is in no group."""
        for group in self.recomputed:
            if index in group:
                return "input" if index == group[0] else "nothing"
        return default

    def layers_keeping_activations(self, count: int) -> list[int]:
        """Return the top `count` layers, or as many of them as are not recomputed."""
        return self.not_recomputed[max(0, len(self.not_recomputed) - count) :]

    def peak(self, sizes: Sequence[SavedSizes]) -> int:
        """Return the most that is saved at any time, given the `sizes` of all the model's layers."""
        peak = 0
        lower_inputs = 0  # The inputs of the groups below, which wait for their turn.
        for group in self.recomputed:
            # When the group has run again, its last layer holds only its input, and the others all that they save.
            recomputed = sum(sizes[index].total for index in group[:-1]) + sizes[group[-1]].input
            peak = max(peak, lower_inputs + recomputed)
            lower_inputs += sizes[group[0]].input
        after_forward_pass = lower_inputs + sum(sizes[index].total for index in self.not_recomputed)
        return max(peak, after_forward_pass)


def saved_bytes_by_layer(model_spec: ModelSpec, mixers: Mixers, tokens: int, dtype: torch.dtype) -> list[SavedSizes]:
    """Return the most bytes that each layer saves in the offloader, for `tokens` on the mixers' rank."""

    def output_bytes(mixer: Mixer) -> int:
        if not mixer.settings.keep_attention:
            return 0
        return mixer.saved_bytes(tokens, dtype) + mixer.saved_tensor_count * ALIGNMENT

    input_bytes = tokens * model_spec.residual_size * dtype.itemsize + ALIGNMENT
    bytes_by_shape = {shape: output_bytes(mixer) for shape, mixer in mixers.items()}
    return [
        SavedSizes(input_bytes, sum(bytes_by_shape[shape] for shape in layer.mixer_shapes))
        for layer in model_spec.layers
    ]


def plan_recompute_groups(
    model_spec: ModelSpec, layers: Sequence[int], count: int, keep_attention: bool
) -> RecomputeGroups:
    """Group the lowest `count` of `layers` so that the peak of the saved tensors is lowest.

    The groups shrink toward the top, where more inputs of lower groups are held. They depend on the model alone, and
    never on a rank's tokens or heads, because all ranks must gather the layers in the same order.
    """
    sizes = _elements_per_token(model_spec, keep_attention)

    def largest_groups_within(budget: int) -> RecomputeGroups:
        groups: list[list[int]] = []
        used = 0
        for index in layers[:count]:
            if groups:
                # If this layer joins the last group, it adds its input, and the layer before it its mixer's output.
                extra = sizes[index].input + sizes[groups[-1][-1]].mixer_output
                if used + extra <= budget:
                    groups[-1].append(index)
                    used += extra
                    continue
            groups.append([index])
            used = len(groups) * model_spec.residual_size
        return RecomputeGroups(groups, list(layers[count:]))

    def is_enough(budget: int) -> bool:
        return largest_groups_within(budget).peak(sizes) <= budget

    budgets = range(sum(size.total for size in sizes) + 1)
    return largest_groups_within(bisect_left(budgets, True, key=is_enough))


def recompute_count_for_least_memory(model_spec: ModelSpec, layers: Sequence[int], keep_attention: bool) -> int:
    """Return the fewest of `layers` to recompute that give the lowest possible peak."""
    sizes = _elements_per_token(model_spec, keep_attention)

    def peak(count: int) -> int:
        return plan_recompute_groups(model_spec, layers, count, keep_attention).peak(sizes)

    lowest_peak = peak(len(layers))
    return bisect_left(range(len(layers)), True, key=lambda count: peak(count) <= lowest_peak)


def recompute_on_backward(group_output: Tensor, layers: list[tuple[nn.Module, LayerWork]]) -> None:
    """Run `layers` forward again when the gradient of `group_output` arrives. They are all of a group but its last.

    The list is emptied meanwhile, so that the graph does not hold the layers' work for longer.
    """
    offloader = layers[0][1].offloader

    def recompute(_: Tensor) -> None:
        x = offloader.pop()[0].take()
        while layers:
            layer, work = layers.pop(0)
            # The first pass's graph carries the gradients, and this one is dropped. It is made only for ZeRO-3, which
            # counts a call's inputs that need a gradient, and frees the weights when as many gradients have come.
            with torch.enable_grad():
                x = layer(x.detach().requires_grad_(), work=work).detach()
        offloader.push([SavedTensor(offloader, x)])  # This is the input of the group's last layer.

    group_output.register_hook(recompute)


def _elements_per_token(model_spec: ModelSpec, keep_attention: bool) -> list[SavedSizes]:
    """Return roughly what each layer saves for one token, in elements. Unlike the bytes, it is alike on all ranks."""
    return [
        SavedSizes(
            model_spec.residual_size, sum(shape.output_size for shape in layer.mixer_shapes) if keep_attention else 0
        )
        for layer in model_spec.layers
    ]
