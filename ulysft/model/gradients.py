"""Sums the gradients of parameters over the tiles of a micro-batch."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ulysft.mixers.base import accum_dtype


class GradientSums:
    """Sums parameter gradients over tiles in float32, so that ZeRO sees one for each, however many tiles ran."""

    def __init__(self, parameters: Sequence[Tensor], tile_count: int) -> None:
        self._parameters = parameters
        self._sums_in_float32 = tile_count > 2  # A single addition is rounded only once, whatever its type.
        self._sums: dict[Tensor, Tensor] = {}

    def backward(
        self, outputs: Sequence[Tensor | GradientEdge], grads: Sequence[Tensor], inputs: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """Run one tile's backward pass, add its parameter gradients, and return the gradients of its inputs."""
        leaves = [*inputs, *self._parameters]
        leaf_grads = torch.autograd.grad(outputs, leaves, grads, allow_unused=True)  # type: ignore[arg-type]
        for parameter, grad in zip(self._parameters, leaf_grads[len(inputs) :], strict=True):
            if grad is None:  # This tile has not used the parameter.
                continue
            if parameter in self._sums:
                self._sums[parameter].add_(grad)
            else:
                self._sums[parameter] = grad.to(self._sum_dtype(grad))
        return leaf_grads[: len(inputs)]

    def add_product(self, parameter: Tensor, left: Tensor, right: Tensor) -> None:
        """Add `left @ right` to the gradient of `parameter`."""
        self._sums[parameter] = add_product(self._sums.get(parameter), left, right, self._sum_dtype(left))

    def add_whole(self, tensor: Tensor, grad: Tensor) -> None:
        """Pass on a gradient that is summed over all tiles already. `tensor` is a parameter, or is made of some."""
        if tensor.is_leaf:
            self._sums[tensor] = grad  # No other gradient is added to it, so it needs no float32 copy.
        else:
            self.backward([tensor], [grad], [])

    def totals(self) -> list[Tensor]:
        """Return the sums. An unused parameter gets zeros, because every rank must take part in its reduction."""
        return [
            self._sums.pop(parameter).to(parameter.dtype) if parameter in self._sums else torch.zeros_like(parameter)
            for parameter in self._parameters
        ]

    def _sum_dtype(self, grad: Tensor) -> torch.dtype:
        return accum_dtype(grad.dtype) if self._sums_in_float32 else grad.dtype


def add_product(total: Tensor | None, left: Tensor, right: Tensor, sum_dtype: torch.dtype) -> Tensor:
    """Add `left @ right` to `total` in place, or start a new sum of type `sum_dtype` if there is no total yet.

    The addition happens inside the matrix product wherever PyTorch can do that. A separate addition of bf16 to float32
    takes a slow kernel, and rounds the product to bf16 first.
    """
    if left.dtype == sum_dtype:
        return left @ right if total is None else total.addmm_(left, right)
    if left.is_cuda and not torch.version.hip:  # ROCm and CPUs have no product of bf16 with a float32 result.
        if total is None:
            return torch.mm(left, right, out_dtype=sum_dtype)
        return torch.addmm(total, left, right, out_dtype=sum_dtype, out=total)
    return (left @ right).to(sum_dtype) if total is None else total.add_(left @ right)
