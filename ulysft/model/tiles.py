"""Backward passes that rebuild their graph one tile of tokens at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.gradients import GradientSums

Cut = Callable[[int], list[slice]]  # so many tokens -> their tiles


def tile_forward(module: nn.Module, cut: Cut) -> None:
    """Make a token-wise module that keeps its input's shape run in tiles, inside one call."""
    whole = module.forward
    module.forward = lambda x: _Tiled.apply(whole, cut, x, *trainable(module))


def trainable(module: nn.Module) -> list[nn.Parameter]:
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


def seed_dropout(device: torch.device, *place: int) -> None:
    """Dropout depends on the place alone. So recomputing replays it, and a checkpoint needs no random state."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(hash(place) % 2**63)


@contextlib.contextmanager
def replaced(forwards: Sequence[tuple[nn.Module, Callable[..., Any]]]) -> Iterator[None]:
    """Inside, each of these instances has another `forward`."""
    before = [(vars(module), vars(module).get("forward")) for module, _ in forwards]
    for module, forward in forwards:
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for attributes, own in before:
            attributes.pop("forward", None) if own is None else attributes.update(forward=own)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor], Tensor], cut: Cut, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function, ctx.tiles, ctx.parameters = function, cut(len(x)), parameters
        y = torch.empty_like(x)
        for tokens in ctx.tiles:
            y[tokens] = function(x[tokens])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,), sums = ctx.saved_tensors, GradientSums(ctx.parameters, len(ctx.tiles))
        dx = torch.empty_like(x)
        for tokens in ctx.tiles:
            with torch.enable_grad():
                part = x[tokens].detach().requires_grad_()
                y = ctx.function(part)
            (dx[tokens],) = sums.backward([y], [grad[tokens]], [part])
        return None, None, dx, *sums.totals()
