"""Computes the LM head and the loss together, so that logits exist for only one tile of targets at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.mixers.base import accum_dtype
from ulysft.model.added_tokens import ADDED_ROWS_NAME, refresh_rows
from ulysft.model.gradients import add_product
from ulysft.model.loss import Divergence
from ulysft.model.tiles import TileSplitter
from ulysft.model.tracing.logit_transform import LogitTransform


class _HeadResults(NamedTuple):
    losses: Tensor  # One for each target.
    predictions: Tensor  # The model's most likely token at each target.
    # The gradients of the hidden states, the weight, the bias and the added tokens' rows. Those not needed are None.
    grads: list[Tensor | None]


@dataclass(frozen=True)
class TiledHead:
    """Takes the place of lm_head's `forward`. ZeRO-3 then sees one call of the module, however many tiles there are."""

    head: Any
    split: TileSplitter
    transform: LogitTransform
    tile_loss: Callable[..., tuple[Tensor, Tensor, Tensor | None]]  # `plain_loss_tile`, or its fused counterpart.
    divergence: Divergence | None = None  # With this, the loss is that divergence, and not the cross-entropy.

    def __call__(
        self, x: Tensor, *, labels: Tensor, weights: Tensor | None, divergence: Divergence | None = None
    ) -> tuple[Tensor, ...]:
        """Return each target's loss and prediction. With `weights`, the weighted sum of the losses comes first.

        Gradients flow through that sum if there is one, and else through the losses.
        """
        parameters = (self.head.weight, self.head.bias, getattr(self.head, ADDED_ROWS_NAME, None))
        head = replace(self, divergence=divergence)
        if weights is None:
            return _TokenLosses.apply(x, labels, head, *parameters)
        return _SummedLoss.apply(x, labels, head, weights, torch.is_grad_enabled(), *parameters)

    def run_tiles(self, x: Tensor, labels: Tensor, weights: Tensor | None) -> _HeadResults:
        """Compute the losses and the predictions. With `weights`, compute the gradients of the weighted sum too."""
        matrix = self.head.weight
        bias = self.head.bias
        added_rows = refresh_rows(self.head)
        sum_dtype = accum_dtype(x.dtype)

        def zero_grad(parameter: Tensor | None) -> Tensor | None:
            if weights is None or parameter is None or not parameter.requires_grad:
                return None
            return torch.zeros_like(parameter, dtype=sum_dtype)

        losses = x.new_empty(len(x), dtype=sum_dtype)
        predictions = x.new_empty(len(x), dtype=torch.int64)
        dx = None if weights is None else torch.empty_like(x)
        dmatrix = zero_grad(matrix)
        dbias = zero_grad(bias)
        drows = zero_grad(added_rows)
        tile_loss: Any = self.divergence.tile if self.divergence else self.tile_loss
        for tokens in self.split(len(x)):
            # The logits get no name here, so that they are freed as soon as `tile_loss` is done with them.
            losses[tokens, None], predictions[tokens, None], dlogits = tile_loss(
                nn.functional.linear(x[tokens], matrix, bias),
                tokens if self.divergence else labels[tokens, None],
                None if weights is None else weights[tokens, None],
                self.transform.scale,
                self.transform.softcap,
            )
            if dx is not None and dlogits is not None:
                torch.mm(dlogits, matrix, out=dx[tokens])
                if dmatrix is not None:
                    add_product(dmatrix, dlogits.T, x[tokens], sum_dtype)
                if dbias is not None:
                    dbias.add_(dlogits.sum(0, dtype=sum_dtype))
                if drows is not None:
                    add_product(drows, dlogits[:, self.head.token_ids].T, x[tokens], sum_dtype)
            del dlogits
        grads = [None if grad is None else grad.to(x.dtype) for grad in (dx, dmatrix, dbias, drows)]
        return _HeadResults(losses, predictions, grads)


class _SummedLoss(torch.autograd.Function):
    """The weights are known in advance, so the forward pass makes the gradients, and the logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, head: TiledHead, weights: Tensor, needs_grads: bool, *parameters: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, predictions, ctx.grads = head.run_tiles(x, labels, weights if needs_grads else None)
        ctx.mark_non_differentiable(losses, predictions)
        return (losses * weights).sum(), losses, predictions

    @staticmethod
    def backward(ctx: Any, dtotal: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        dx, *parameter_grads = [None if grad is None else grad.mul_(dtotal) for grad in ctx.grads]
        del ctx.grads
        return dx, None, None, None, None, *parameter_grads


class _TokenLosses(torch.autograd.Function):
    """The targets' weights arrive as the gradient of their losses, so the backward pass computes the logits again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, head: TiledHead, *parameters: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, labels)
        ctx.head = head
        results = head.run_tiles(x, labels, None)
        return results.losses, results.predictions

    @staticmethod
    def backward(ctx: Any, dlosses: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        x, labels = ctx.saved_tensors
        dx, *parameter_grads = ctx.head.run_tiles(x, labels, weights=dlosses).grads
        return dx, None, None, *parameter_grads
