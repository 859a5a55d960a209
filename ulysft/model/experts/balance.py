"""The routers' load-balancing loss, as Transformers computes it for each example alone.

For one example it is `experts * sum(share * probability)` over the experts. `share` is how often an expert is among a
token's most probable ones, and `probability` is its mean probability, both over all tokens and all layers. Only the
probabilities have a gradient, and the loss is linear in them. So the forward pass counts, the ranks add up their
counts, and the backward pass gives each router's probabilities a gradient that is already known.

An example weighs as much here as it does in the task's loss, by its supervised tokens. The result therefore does not
depend on packing, on prefix sharing, on the micro-batches or on the ranks.
"""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import MicroBatch
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.base import accum_dtype
from ulysft.model.submodules import active_copy
from ulysft.model.token_values import Tokens


class Router(NamedTuple):
    """The module whose logits Transformers takes for the load-balancing loss."""

    name: str  # Its name in the layer.
    logits_index: int  # Where the logits are in its output, if that is a tuple.
    experts: int
    active: int


class BalanceLoss:
    """The loss of one micro-batch. Make it before the layers run, and call `finish` after the forward pass.

    Tokens are counted by *span*: a segment, cut wherever an example ends. All tokens of a span are in the same
    examples.
    """

    def __init__(
        self,
        batch: MicroBatch,
        scale: float,
        router: Router,
        layer_count: int,
        sp_group: SequenceParallelGroup,
        device: torch.device,
    ) -> None:
        """`scale` multiplies the sum of the examples' weighted losses. `layer_count` layers have a router."""
        self._scale = scale
        self._router = router
        self._sp_group = sp_group
        stops, subtree_ends = _cut_into_spans(batch)
        tokens_per_rank = batch["input_ids"].shape[1]
        local_tokens = torch.arange(tokens_per_rank) + sp_group.rank * tokens_per_rank
        # Padding gets a span of its own after the last, which is in no example.
        self._span_of_token = torch.searchsorted(stops, local_tokens, right=True).to(device)
        self._subtree_ends = subtree_ends.to(device)
        self._last_spans = torch.searchsorted(stops, batch["example_ends"]).to(device)
        self._example_weights = _supervised_tokens_by_example(batch).to(device)
        lengths = [example.tokens * layer_count for example in batch["examples"]]
        self._example_rows = torch.tensor(lengths, dtype=torch.float64, device=device)[:, None]
        # The choices and the summed probabilities of each span and expert.
        self._totals = torch.zeros(2, len(stops) + 1, router.experts, dtype=torch.float64, device=device)
        self._span_grads: Tensor | None = None

    def count(self, tokens: Tokens, probabilities: Tensor) -> None:
        """Add one layer's routing of a tile. A layer that is recomputed after `finish` is not counted again."""
        if self._span_grads is not None:
            return
        probabilities = probabilities.detach().double()
        choices = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(self._router.active).indices, 1)
        self._totals.index_add_(1, self._span_of_token[tokens], torch.stack([choices, probabilities]))

    def finish(self) -> Tensor:
        """Work out the gradients, and return the sum of the examples' losses times their supervised tokens.

        All ranks that share the micro-batch call this, and get the same value.
        """
        choices, probabilities = self._sp_group.sum(self._totals)
        with torch.enable_grad():
            probabilities = probabilities.detach().requires_grad_()
            products = self._mean_by_example(choices) * self._mean_by_example(probabilities)
            total = self._router.experts * (products.sum(1) * self._example_weights).sum()
        (span_grads,) = torch.autograd.grad(total, probabilities)
        self._span_grads = span_grads * self._scale
        return total.detach()

    def gradient(self, tokens: Tokens, dtype: torch.dtype) -> Tensor:
        """Return the gradient of any router's probabilities at these tokens, in a model of this dtype."""
        assert self._span_grads is not None
        return self._span_grads[self._span_of_token[tokens]].to(accum_dtype(dtype))

    def _mean_by_example(self, span_totals: Tensor) -> Tensor:
        """Sum over the spans on each example's path, and divide by its tokens in all layers."""
        # In depth-first order, a span is on the path of itself and of all later spans up to the end of its subtree.
        changes = span_totals.index_add(0, self._subtree_ends, span_totals[:-1], alpha=-1)
        return changes.cumsum(0)[self._last_spans] / self._example_rows


@contextmanager
def recording_probabilities(layer: nn.Module, router: Router) -> Iterator[list[Tensor]]:
    """Inside this context, each call of the layer's router appends its probabilities to the list that is yielded."""
    recorded: list[Tensor] = []

    def record(module: nn.Module, args: Any, output: Any) -> None:
        logits = output if isinstance(output, Tensor) else output[router.logits_index]
        recorded.append(logits.flatten(0, -2).softmax(1, dtype=accum_dtype(logits.dtype)))

    with active_copy(layer.get_submodule(router.name)).register_forward_hook(record):
        yield recorded


def _cut_into_spans(batch: MicroBatch) -> tuple[Tensor, Tensor]:
    """Return each span's stop, and the index of the first span after all those that continue it."""
    segments = batch["segments"]
    stops = sorted({*(segment.stop for segment in segments), *batch["example_ends"].tolist()})
    subtree_stops = [segment.stop for segment in segments]
    for index in reversed(range(len(segments))):
        if (parent := segments[index].trunk) is not None:
            subtree_stops[parent] = max(subtree_stops[parent], subtree_stops[index])
    segment_stops = [segment.stop for segment in segments]
    subtree_ends = [bisect_left(stops, subtree_stops[bisect_left(segment_stops, stop)]) + 1 for stop in stops]
    return torch.tensor(stops, dtype=torch.int64), torch.tensor(subtree_ends, dtype=torch.int64)


def _supervised_tokens_by_example(batch: MicroBatch) -> Tensor:
    """Return each example's part of the targets' weights. The examples that have a target share its weight equally."""
    examples, starts, stops = batch["example_targets"].T
    edges = len(batch["targets"]) + 1
    examples_at_target = (starts.bincount(minlength=edges) - stops.bincount(minlength=edges)).cumsum(0)[:-1]
    shares = batch["target_weights"].double() / examples_at_target.clamp(min=1)
    running_total = nn.functional.pad(shares.cumsum(0), (1, 0))
    totals = running_total.new_zeros(len(batch["examples"]))
    return totals.index_add(0, examples, running_total[stops] - running_total[starts])
