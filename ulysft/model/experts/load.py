"""Measures how evenly the routers spread the tokens over their experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.submodules import ExpertsCall, is_experts


class ExpertLoad:
    """Counts the tokens that each expert gets. The counts stay on the device until the step has ended.

    Some layers route each tile twice, which changes neither of the metrics, as both compare the experts of one layer.
    """

    def __init__(self, expert_counts: dict[nn.Module, int], device: torch.device) -> None:
        """`expert_counts` holds the layers to watch, each with its number of experts."""
        self._expert_counts = list(expert_counts.values())
        size = (len(expert_counts), max(self._expert_counts, default=0))
        self._token_counts = torch.zeros(size, dtype=torch.int64, device=device)  # [layers, experts]
        for row, layer in enumerate(expert_counts):
            for module in filter(is_experts, layer.modules()):
                module.register_forward_pre_hook(partial(self._count_tokens, row), with_kwargs=True)

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics over all ranks since the last call, and reset the counts. Every rank must call this."""
        if not self._expert_counts:
            return {}
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self._token_counts)
        padded_rows = self._token_counts.tolist()
        self._token_counts.zero_()
        layers = [row[:experts] for row, experts in zip(padded_rows, self._expert_counts, strict=True)]
        return {
            # The tokens of a layer's busiest expert over the mean of its experts, in the most uneven layer.
            "expert_load": max(max(counts) * len(counts) / max(1, sum(counts)) for counts in layers),
            "experts_unused": sum(counts.count(0) for counts in layers) / sum(self._expert_counts),
        }

    def _count_tokens(self, row: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        in_backward_pass = torch._C._current_graph_task_id() != -1  # There a tile is only being recomputed.
        if module.training and not in_backward_pass:
            experts: Tensor = ExpertsCall.of(args, kwargs).chosen.flatten()
            ones = self._token_counts.new_ones(()).expand(len(experts))
            self._token_counts[row].index_add_(0, experts, ones)
