"""The output head, as a task's loss sees it. A loss is a sum times a weight, never a mean over what one rank holds."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.batch import MicroBatch
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.calls import accum_dtype
from ulysft.model.added_tokens import ROWS, refresh_rows
from ulysft.model.gradients import add_product
from ulysft.model.tiles import Cut


class HeadAtTargets:
    """Implements `tasks.base.Head`, which documents the methods, for one micro-batch.

    Make it before the layers run. It copies what the loss needs to the device, and a later copy would have to wait for
    them. Set `hidden_states` once they have run.
    """

    hidden_states: Tensor  # The last layer's output at this rank's targets.

    def __init__(
        self, module: Any, batch: MicroBatch, labels: Tensor, first: int, group: SequenceParallelGroup
    ) -> None:
        """`first` is the number of the micro-batch's targets that lie on earlier ranks."""
        device = labels.device
        self._module, self._first, self._group = module, first, group
        self._num_targets, self._num_examples = len(batch["targets"]), len(batch["examples"])
        self._target_weights = batch["target_weights"].to(device)
        self._host_example_targets = batch["example_targets"]
        self._example_targets = batch["example_targets"].to(device)
        self.labels = labels
        self.pairs = batch["pairs"].to(device)
        self.reference = batch["reference"].to(device)
        self.columns: Mapping[str, Tensor] = {name: values.to(device) for name, values in batch["columns"].items()}
        self.outputs: dict[str, Tensor] = {}  # What has been computed for this rank's targets, for `Task.results`.

    def cross_entropy(self, scale: float) -> Tensor:
        counts = self._target_weights[self._first : self._first + len(self.hidden_states)]
        weights = counts.to(accum_dtype(self.hidden_states.dtype)) * scale
        total, losses, predictions = self._module(self.hidden_states, labels=self.labels, weights=weights)
        self.outputs |= {"losses": losses, "predictions": predictions, "labels": self.labels}
        return total

    def token_losses(self) -> Tensor:
        losses, predictions = self._module(self.hidden_states, labels=self.labels, weights=None)
        self.outputs |= {"losses": losses, "predictions": predictions, "labels": self.labels}
        return losses

    def scores(self) -> Tensor:
        self.outputs["scores"] = self._module(self.hidden_states)[:, 0]
        return self.outputs["scores"]

    def gather(self, local_values: Tensor) -> Tensor:
        padding = (self._first, self._num_targets - self._first - len(local_values))
        placed = nn.functional.pad(local_values.to(accum_dtype(self.hidden_states.dtype)), padding)
        if not self._num_targets:
            return placed
        # The second term is zero, and carries the gradient back to this rank's values.
        return self._group.sum(placed.detach().clone()) + (placed - placed.detach())

    def sum_by_example(self, gathered: Tensor) -> Tensor:
        # A loss may subtract nearly equal sums over thousands of tokens, so these are in float64.
        running_total = nn.functional.pad(gathered.double().cumsum(0), (1, 0))
        examples, starts, stops = self._example_targets.T
        sums = running_total.new_zeros(self._num_examples)
        return sums.index_add(0, examples, running_total[stops] - running_total[starts])

    def by_example_token(self, gathered: Tensor) -> Tensor:
        ranges = [torch.arange(start, stop) for _, start, stop in sorted(self._host_example_targets.tolist())]
        return gathered[torch.cat([torch.arange(0), *ranges]).to(gathered.device)]

    def share(self, loss: Tensor) -> Tensor:
        # The value is divided among the ranks. The gradient is not, since each rank's reaches only its own targets.
        return loss.detach() / self._group.size + (loss - loss.detach())


def plain_loss_tile(
    logits: Tensor, wanted: Tensor, weights: Tensor | None, scale: float, softcap: float | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """From the head's outputs, which it may overwrite: each token's loss, the model's first choice, and
    with `weights` the gradient of those outputs. All but the outputs and their gradient are [tokens, 1].
    """
    dtype, slope = logits.dtype, None
    logits = logits.to(accum_dtype(dtype))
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
        matrix, bias, exact = self.head.weight, self.head.bias, accum_dtype(x.dtype)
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
