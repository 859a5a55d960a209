"""The output head, as a task's loss sees it. A loss is a sum times a weight, never a mean over what one rank holds."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.attention.calls import wide
from ulysft.attention.exchange import Peers
from ulysft.model.gradients import add_product
from ulysft.model.tiles import Cut
from ulysft.model.tokens import ROWS, refresh_rows

FROM_BATCH = ("pairs", "target_weights", "example_targets", "reference")


@dataclass
class HeadAtTargets:
    """Implements `tasks.base.Head`."""

    module: Any
    x: Tensor  # the hidden states of this rank's targets
    labels: Tensor
    first: int  # where they begin, among the micro-batch's `total`
    total: int
    peers: Peers
    pairs: Tensor
    target_weights: Tensor
    example_targets: Tensor
    reference: Tensor

    def cross_entropy(self, weight: float) -> tuple[Tensor, Tensor, Tensor]:
        counts = self.target_weights[self.first : self.first + len(self.x)]
        return self.module(self.x, labels=self.labels, weights=counts.to(wide(self.x.dtype)) * weight)

    def token_losses(self) -> tuple[Tensor, Tensor]:
        return self.module(self.x, labels=self.labels, weights=None)

    def scores(self) -> Tensor:
        return self.module(self.x)[:, 0]

    def gather(self, own: Tensor) -> Tensor:
        placed = nn.functional.pad(own.to(wide(self.x.dtype)), (self.first, self.total - self.first - len(own)))
        return self.peers.sum(placed.detach().clone()) + (placed - placed.detach()) if self.total else placed

    def by_example(self, gathered: Tensor, examples: int) -> Tensor:
        # In float64: DPO subtracts sums over thousands of tokens that are all but equal.
        before = nn.functional.pad(gathered.double().cumsum(0), (1, 0))
        owners, starts, stops = self.example_targets.T
        return before.new_zeros(examples).index_add(0, owners, before[stops] - before[starts])

    def share(self, loss: Tensor) -> Tensor:
        return loss.detach() / self.peers.size + (loss - loss.detach())


def plain_loss_tile(
    logits: Tensor, wanted: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the head's outputs, which it may overwrite: each token's loss, the model's first choice, and
    with `weights` the gradient of those outputs. All but the outputs and their gradient are [tokens, 1].
    """
    dtype, slope = logits.dtype, None
    logits = logits.to(wide(dtype))
    if scale != 1:
        logits.mul_(scale)
    if softcap:
        slope = 1 - logits.div_(softcap).tanh_().square()
        logits.mul_(softcap)
    best, choice = logits.max(1, keepdim=True)
    picked = logits.sub_(best).gather(1, wanted)
    total, grad = logits.exp_().sum(1, keepdim=True), None
    if weights is not None:
        logits.div_(total).scatter_add_(1, wanted, torch.full_like(picked, -1)).mul_(weights * scale)
        grad = (logits if slope is None else logits.mul_(slope)).to(dtype)
    return total.log() - picked, choice, grad


@dataclass(frozen=True)
class TiledLogits:
    """Takes the place of lm_head's `forward`: one call of the module that owns the weight, however many tiles."""

    head: Any
    cut: Cut
    scale: float
    softcap: float | None
    loss_tile: Callable[..., tuple[Tensor, Tensor, Tensor | None]] = plain_loss_tile

    def __call__(self, x: Tensor, *, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, ...]:
        own = self.head.weight, self.head.bias, getattr(self.head, ROWS, None)
        if weights is None:
            return _TokenLosses.apply(x, labels, self, *own)
        return _SummedLoss.apply(x, labels, self, weights, torch.is_grad_enabled(), *own)

    def run(self, x: Tensor, labels: Tensor, weights: Tensor | None) -> tuple[Tensor, Tensor, list[Tensor | None]]:
        """Each token's loss, the model's first choice, and with `weights` the gradients of x and the head."""
        matrix, bias, exact = self.head.weight, self.head.bias, wide(x.dtype)
        rows = refresh_rows(self.head)
        losses, choices = x.new_empty(len(x), dtype=exact), x.new_empty(len(x), dtype=torch.int64)
        dx = None if weights is None else torch.empty_like(x)
        dmatrix, dbias, drows = (
            torch.zeros_like(one, dtype=exact) if dx is not None and one is not None and one.requires_grad else None
            for one in (matrix, bias, rows)
        )
        for tokens in self.cut(len(x)):
            some = None if weights is None else weights[tokens, None]
            losses[tokens, None], choices[tokens, None], dlogits = self.loss_tile(
                nn.functional.linear(x[tokens], matrix, bias), labels[tokens, None], some, self.scale, self.softcap
            )
            if dx is not None and dlogits is not None:
                torch.mm(dlogits, matrix, out=dx[tokens])
                if dmatrix is not None:
                    add_product(dmatrix, dlogits.T, x[tokens], exact)
                if dbias is not None:
                    dbias.add_(dlogits.sum(0, dtype=exact))
                if drows is not None:
                    add_product(drows, dlogits[:, self.head.token_ids].T, x[tokens], exact)
            del dlogits
        return losses, choices, [None if one is None else one.to(x.dtype) for one in (dx, dmatrix, dbias, drows)]


class _SummedLoss(torch.autograd.Function):
    """The gradients are made while a tile's logits exist, so that these are computed once and never kept."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, labels: Tensor, logits: TiledLogits, weights: Tensor, train: bool, *parameters: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        losses, choices, ctx.grads = logits.run(x, labels, weights if train else None)
        ctx.mark_non_differentiable(losses, choices)
        return (losses * weights).sum(), losses, choices

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        dx, *grads = [None if one is None else one.mul_(grad) for one in ctx.grads]
        del ctx.grads
        return dx, None, None, None, None, *grads


class _TokenLosses(torch.autograd.Function):
    """The tokens' weights arrive as the gradient of their losses, and only then are the logits computed again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, labels: Tensor, logits: TiledLogits, *parameters: Any) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, labels)
        ctx.logits = logits
        return logits.run(x, labels, None)[:2]

    @staticmethod
    def backward(ctx: Any, weights: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        dx, *grads = ctx.logits.run(*ctx.saved_tensors, weights)[2]
        return dx, None, None, *grads
