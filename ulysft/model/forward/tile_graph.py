"""Records the autograd graph of half a layer on one tile of tokens, at the least cost in time and memory."""

import contextlib
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from ulysft.model.gradients import GradientSums
from ulysft.model.patching import Replacement, has_replaced_forward, temporary_forwards


class TileGraph(NamedTuple):
    """The two ends of a tile's graph. Its outputs are edges, so the output tensors themselves can be freed."""

    outputs: list[GradientEdge | Tensor]
    inputs: list[Tensor]
    arguments: list[Tensor]  # The layer's other arguments that need a gradient.
    mixer_weights: Sequence[Tensor] = ()  # Those of the `MixerCall` with which a first half ends.


def tiled_projections(
    layer: nn.Module, sums: GradientSums, unread: Sequence[nn.Module]
) -> contextlib.AbstractContextManager[None]:
    """Inside this context, the layer's linear modules add their weight gradients straight into `sums`.

    The `unread` projections are those whose outputs no gradient depends on. They return zeros at no cost, and their
    backward pass is the usual one.
    """
    skipped = {getattr(module, "base_layer", module) for module in unread}
    # The fused `forward` of a LoRA layer has a separate variant for this, and so has that of an FP8 module.
    forwards: list[Replacement] = [
        (module, module.forward.graph_only()) for module in {*unread, *skipped} if hasattr(module.forward, "graph_only")
    ]
    for module in layer.modules():
        is_plain_linear = type(module) is nn.Linear and not has_replaced_forward(module)
        if is_plain_linear and (module in skipped or module.weight.requires_grad):
            forwards.append((module, partial(_linear_forward, module, sums, module in skipped)))
    return temporary_forwards(forwards)


def _linear_forward(module: Any, sums: GradientSums, skips_output: bool, x: Tensor) -> Tensor:
    y = _Linear.apply(x.reshape(-1, x.shape[-1]), module.weight, module.bias, sums, skips_output)
    return y.view(*x.shape[:-1], y.shape[-1])


class _Linear(torch.autograd.Function):
    """A linear function that adds its weight's gradient to `sums` inside the matrix product, and returns none."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, sums: GradientSums, skips_output: bool
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None)
        ctx.weight = weight
        ctx.sums = sums
        if skips_output:
            return x.new_zeros(len(weight)).expand(len(x), -1)
        return nn.functional.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        if needs_weight:
            ctx.sums.add_product(ctx.weight, grad.T, x)
        dx = grad @ ctx.weight if needs_x else None
        dbias = grad.sum(0) if needs_bias else None
        return dx, None, dbias, None, None


def weights_saved_by_reference() -> torch.autograd.graph.saved_tensors_hooks:
    """Inside this context, a graph remembers which parameters it needs, and does not hold on to their memory.

    Autograd often saves a view of a weight, such as its transpose. In a graph that is kept until the backward pass,
    that view would keep the full gathered weight alive after ZeRO-3 has released it.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


class _WeightView(NamedTuple):
    """Describes a view of a parameter, so that the view can be made again once ZeRO-3 has gathered the parameter."""

    parameter: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int  # Counted from the parameter's first element.


def _pack(tensor: Tensor) -> Tensor | _WeightView:
    base = tensor if tensor._base is None else tensor._base
    if isinstance(base, nn.Parameter) and base.dtype == tensor.dtype:
        offset = int(tensor.storage_offset() - base.storage_offset())
        return _WeightView(base, tensor.shape, tensor.stride(), offset)
    return tensor.detach()


def _unpack(saved: Tensor | _WeightView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    weight = saved.parameter.detach()
    return weight.as_strided(saved.shape, saved.strides, weight.storage_offset() + saved.offset)
