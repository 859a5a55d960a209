"""The two heads' losses. Each is a sum times a weight that the caller knows, never a mean over what one rank holds."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ulysft.attention.calls import wide
from ulysft.attention.exchange import Peers
from ulysft.model.tiles import Cut


def token_loss(
    head: nn.Linear, x: Tensor, *, labels: Tensor, weight: float, cut: Cut, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Takes the place of the output head's `forward`: one call of the module that owns the weight, however many tiles.

    Gives the weighted sum of the losses, each token's loss, and whether its label is the model's first choice.
    """
    return _TokenLoss.apply(x, head.weight, labels, weight, cut, softcap, torch.is_grad_enabled())


def pair_loss(own: Tensor, first: int, total: int, pairs: Tensor, weight: float, peers: Peers) -> tuple[Tensor, Tensor]:
    """This rank's share of the weighted Bradley-Terry loss, and all `total` scores. Its `own` begin at `first`.

    A pair's scores may lie on different ranks. Each rank computes every pair, and differentiates its own.
    """
    placed = nn.functional.pad(own.to(wide(own.dtype)), (first, total - first - len(own)))
    scores = peers.sum(placed.detach().clone())
    live = scores + (placed - placed.detach())
    loss = -nn.functional.logsigmoid(live[pairs[:, 0]] - live[pairs[:, 1]]).sum() * weight
    return loss.detach() / peers.size + (loss - loss.detach()), scores


class _TokenLoss(torch.autograd.Function):
    """The gradients are made while a tile's logits exist, so that these are computed once and never kept."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        matrix: Tensor,
        labels: Tensor,
        weight: float,
        cut: Cut,
        softcap: float | None,
        train: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        exact = wide(x.dtype)
        losses, correct = x.new_empty(len(x), dtype=exact), x.new_empty(len(x), dtype=torch.bool)
        dx = torch.empty_like(x) if train else None
        dmatrix = torch.zeros_like(matrix, dtype=exact) if train and matrix.requires_grad else None
        for tokens in cut(len(x)):
            wanted = labels[tokens, None]
            logits = (x[tokens] @ matrix.T).to(exact)
            slope = None
            if softcap:
                slope = 1 - logits.div_(softcap).tanh_().square()
                logits.mul_(softcap)
            best, choice = logits.max(1, keepdim=True)
            picked = logits.sub_(best).gather(1, wanted)
            total = logits.exp_().sum(1, keepdim=True)
            losses[tokens], correct[tokens] = (total.log() - picked)[:, 0], (choice == wanted)[:, 0]
            if dx is not None:
                logits.div_(total).scatter_add_(1, wanted, torch.full_like(picked, -1)).mul_(weight)
                dlogits = (logits if slope is None else logits.mul_(slope)).to(x.dtype)
                dx[tokens] = dlogits @ matrix
                if dmatrix is not None and x.dtype == exact:
                    dmatrix.addmm_(dlogits.T, x[tokens])
                elif dmatrix is not None:
                    dmatrix.add_(dlogits.T @ x[tokens])
                del dlogits
            del logits, slope
        ctx.grads = dx, None if dmatrix is None else dmatrix.to(x.dtype)
        ctx.mark_non_differentiable(losses, correct)
        return losses.sum() * weight, losses, correct

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grads = [None if one is None else one.mul_(grad) for one in ctx.grads]
        del ctx.grads
        return *grads, None, None, None, None, None
