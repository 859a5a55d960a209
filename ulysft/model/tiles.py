"""Runs token-wise work on one tile of tokens at a time, so that its activations never exist for a full shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.gradients import GradientSums
from ulysft.model.submodules import trainable_parameters

# Given a number of tokens, it returns the slice of each tile.
TileSplitter = Callable[[int], list[slice]]


def tiled_forward(module: nn.Module, split: TileSplitter, output_shape: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    """Return a `forward` that runs the module's current one tile by tile, inside a single call of the module.

    The module must treat each token alone, as a norm does, and is called with a batch of one row. `output_shape` is
    that of its output for one token.
    """
    forward = module.forward

    def run_tile(x: Tensor) -> Tensor:
        return forward(x[None]).squeeze(0)

    def run_all_tiles(x: Tensor) -> Tensor:
        y = _TiledFunction.apply(run_tile, split, output_shape, x.squeeze(0), *trainable_parameters(module))
        return y.unsqueeze(0)

    return run_all_tiles


def seed_dropout(device: torch.device, *coordinates: int) -> None:
    """Seed the device's generator from coordinates such as the step, the layer and the tile.

    Dropout then depends on nothing else. So recomputing a tile replays its masks, and a checkpoint needs no random
    state.
    """
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(hash(coordinates) % 2**63)


class _TiledFunction(torch.autograd.Function):
    """Saves only the input, and rebuilds the graph of one tile at a time in the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        function: Callable[[Tensor], Tensor],
        split: TileSplitter,
        output_shape: tuple[int, ...],
        x: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x)
        ctx.function = function
        ctx.tiles = split(len(x))
        ctx.parameters = parameters
        y = x.new_empty(len(x), *output_shape)
        for tokens in ctx.tiles:
            y[tokens] = function(x[tokens])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        sums = GradientSums(ctx.parameters, len(ctx.tiles))
        dx = torch.empty_like(x)
        for tokens in ctx.tiles:
            with torch.enable_grad():
                tile_x = x[tokens].detach().requires_grad_()
                tile_y = ctx.function(tile_x)
            (dx[tokens],) = sums.backward([tile_y], [grad[tokens]], [tile_x])
        return None, None, None, dx, *sums.totals()
