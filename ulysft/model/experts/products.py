"""Multiplies rows that are sorted by expert with their experts' matrices, in one grouped product."""

from typing import Any

import torch
from torch import Tensor


def grouped_linear(rows: Tensor, weights: Tensor, group_ends: Tensor, known_output: Tensor | None = None) -> Tensor:
    """Return each group of `rows` times the transpose of its expert's matrix in `weights`, [experts, outputs, inputs].

    With `known_output`, nothing is multiplied, and that tensor is returned with the product's gradient function.
    """
    return _GroupedLinear.apply(rows, weights, group_ends, known_output)


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor, group_ends: Tensor, known_output: Tensor | None) -> Tensor:
        ctx.save_for_backward(rows if weights.requires_grad else None, weights, group_ends)
        if known_output is not None:
            return known_output.detach()
        return torch._grouped_mm(rows, weights.mT, group_ends)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, group_ends = ctx.saved_tensors
        needs_rows, needs_weights, *_ = ctx.needs_input_grad
        grad = grad.contiguous()
        drows = torch._grouped_mm(grad, weights, group_ends) if needs_rows else None
        dweights = None
        if needs_weights:  # The gradient gets the layout that the weights have in memory.
            if weights.stride(-1) == 1:
                dweights = torch._grouped_mm(grad.T, rows, group_ends)
            else:
                dweights = torch._grouped_mm(rows.T, grad, group_ends).mT
        return drows, dweights, None, None
