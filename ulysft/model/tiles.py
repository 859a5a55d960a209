"""Backward passes that rebuild their graph one tile of tokens at a time."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.attention.calls import wide

Cut = Callable[[int], list[slice]]  # so many tokens -> their tiles


class GradientSums:
    """Parameter gradients, summed over tiles in float32. ZeRO sees one gradient for each, however many tiles ran."""

    def __init__(self, parameters: Sequence[Tensor], tiles: int) -> None:
        self._parameters, self._widens = parameters, tiles > 2  # one add is rounded once in any type
        self._sums: list[Tensor | None] = [None] * len(parameters)

    def backward(
        self, outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Add a tile's part, and give its inputs' gradients."""
        found = torch.autograd.grad(outputs, [*inputs, *self._parameters], grads, allow_unused=True)
        for index, (total, grad) in enumerate(zip(self._sums, found[len(inputs) :], strict=True)):
            if grad is not None and total is not None:
                total.add_(grad)
            elif grad is not None:
                self._sums[index] = grad.to(wide(grad.dtype)) if self._widens else grad
        return found[: len(inputs)]

    def totals(self) -> list[Tensor]:
        """Zeros where no tile used the parameter: every rank must take part in its reduction."""
        sums, self._sums = self._sums, []
        return [
            torch.zeros_like(parameter) if total is None else total.to(parameter.dtype)
            for parameter, total in zip(self._parameters, sums, strict=True)
        ]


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


def graph_only(modules: Sequence[nn.Module]) -> contextlib.AbstractContextManager[None]:
    """Inside, these projections return zeros at no cost, and their backward is as usual."""
    fused = [(one, one.forward.graph_only()) for one in modules if hasattr(one.forward, "graph_only")]
    linears = [getattr(module, "base_layer", module) for module in modules]
    plain = [one for one in linears if type(one) is nn.Linear and "forward" not in vars(one)]
    return replaced([(linear, partial(_skip_linear, linear)) for linear in plain] + fused)


def _skip_linear(linear: nn.Linear, x: Tensor) -> Tensor:
    return _UnreadLinear.apply(x, linear.weight, linear.bias)


class _UnreadLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return x.new_zeros(len(weight)).expand(*x.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        rows = grad.flatten(0, -2)
        dweight = rows.T @ x.flatten(0, -2) if for_weight else None
        return (
            (rows @ weight).unflatten(0, grad.shape[:-1]) if for_x else None,
            dweight,
            rows.sum(0) if for_bias else None,
        )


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
