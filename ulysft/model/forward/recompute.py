"""Keeps only the input of each group of layers, and runs the group forward again when the backward pass reaches it.

A group's last layer is not run again: it gets its input back, and recomputes its mixer in its own backward pass.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.mixers.registry import Mixers
from ulysft.model.forward.layer import Keep, LayerWork
from ulysft.model.forward.offload import ALIGNMENT, SavedTensor
from ulysft.model.tracing.model_spec import ModelSpec


class Kept(NamedTuple):
    """The size of what a layer keeps when it is not recomputed."""

    input: int
    mixed: int


class Groups(NamedTuple):
    """The layers that have a backward pass, by their indexes."""

    recomputed: list[list[int]]
    top: list[int]

    def keep(self, index: int, usual: Keep) -> Keep:
        """What a layer keeps in the first forward pass."""
        group = next((group for group in self.recomputed if index in group), None)
        return usual if group is None else "input" if index == group[0] else "nothing"

    def layers_keeping_activations(self, count: int) -> list[int]:
        """Return the top `count` layers, or as many of them as are not recomputed."""
        return self.top[max(0, len(self.top) - count) :]

    def peak(self, sizes: Sequence[Kept]) -> int:
        """The most that is kept at any time."""
        held, most = 0, 0
        for group in self.recomputed:
            most = max(most, held + sum(sum(sizes[n]) for n in group) - sizes[group[-1]].mixed)
            held += sizes[group[0]].input
        return max(most, held + sum(sum(sizes[n]) for n in self.top))


def kept_bytes(model_spec: ModelSpec, mixers: Mixers, tokens: int, dtype: torch.dtype) -> list[Kept]:
    """The most that each layer keeps, for `tokens` on the mixers' rank."""
    mixed = {shape: one.kept_bytes(tokens, dtype) * one.memory.keep_attention for shape, one in mixers.items()}
    return [
        Kept(tokens * model_spec.hidden * dtype.itemsize + ALIGNMENT, mixed[kind.mixer]) for kind in model_spec.layers
    ]


def plan_groups(model_spec: ModelSpec, layers: Sequence[int], count: int, keep_attention: bool) -> Groups:
    """The leanest grouping of the lowest `count` of `layers`. Groups shrink toward the top, where more inputs are held.

    It goes by the model alone, never by a rank's tokens or heads: all ranks must gather the layers in one order.
    """
    sizes = _token_sizes(model_spec, keep_attention)

    def within(budget: int) -> Groups:
        groups, used = list[list[int]](), 0
        for index in layers[:count]:
            if groups and (more := sizes[groups[-1][-1]].mixed + model_spec.hidden) + used <= budget:
                groups[-1].append(index)
                used += more
            else:
                groups.append([index])
                used = len(groups) * model_spec.hidden
        return Groups(groups, list(layers[count:]))

    budgets = range(sum(map(sum, sizes)) + 1)
    return within(bisect_left(budgets, True, key=lambda budget: within(budget).peak(sizes) <= budget))


def leanest_count(model_spec: ModelSpec, layers: Sequence[int], keep_attention: bool) -> int:
    """The fewest layers to recompute for the least memory."""
    sizes = _token_sizes(model_spec, keep_attention)

    def peak(count: int) -> int:
        return plan_groups(model_spec, layers, count, keep_attention).peak(sizes)

    least = peak(len(layers))
    return bisect_left(range(len(layers)), True, key=lambda count: peak(count) <= least)


def recompute_before(output: Tensor, layers: list[tuple[Any, LayerWork]]) -> None:
    """When the gradient of a group's `output` arrives, run `layers`, which are all of the group's but its last."""
    arena = layers[0][1].arena

    def recompute(_: Tensor) -> None:
        x = arena.pop()[0].take()
        while layers:
            layer, work = layers.pop(0)
            # The first pass's graph carries the gradients, and this one is dropped. It is made for ZeRO-3, which
            # counts a call's inputs that want a gradient, and frees the weights when as many have come.
            with torch.enable_grad():
                x = layer(x.detach().requires_grad_(), work=work).detach()
        arena.push([SavedTensor(arena, x)])

    output.register_hook(recompute)


def _token_sizes(model_spec: ModelSpec, keep_attention: bool) -> list[Kept]:
    shapes = [kind.mixer for kind in model_spec.layers]
    mixed = [(one.value_heads if isinstance(one, ScanShape) else one.heads) * one.value_dim for one in shapes]
    return [Kept(model_spec.hidden, size * keep_attention) for size in mixed]
