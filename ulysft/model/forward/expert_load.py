"""How evenly the routers spread tokens over their experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.submodules import is_experts
from ulysft.model.tracing.layer_spec import chosen_experts


class ExpertLoad:
    """Counts on the device, so no layer waits for the host."""

    def __init__(self, layers: list[tuple[nn.Module, int]], device: torch.device) -> None:
        """`layers` come with the number of their experts."""
        self._experts = [experts for _, experts in layers]
        self.counts = torch.zeros(len(layers), max(self._experts, default=0), dtype=torch.int64, device=device)
        for row, (layer, _) in enumerate(layers):
            for module in filter(is_experts, layer.modules()):
                module.register_forward_pre_hook(partial(self._count, row), with_kwargs=True)

    def take(self) -> dict[str, float]:
        """The figures since the last call, over all ranks. Every rank must call it."""
        if not self._experts:
            return {}
        if torch.distributed.is_initialized():
            torch.distributed.all_reduce(self.counts)
        rows = [row[:experts] for row, experts in zip(self.counts.tolist(), self._experts, strict=True)]
        self.counts.zero_()
        return {
            "expert_load": max(max(row) * len(row) / max(1, sum(row)) for row in rows),
            "experts_unused": sum(row.count(0) for row in rows) / sum(self._experts),
        }

    def _count(self, row: int, module: nn.Module, args: Any, kwargs: Any) -> None:
        in_backward_pass = torch._C._current_graph_task_id() != -1  # There a tile is only being recomputed.
        if module.training and not in_backward_pass:
            chosen: Tensor = chosen_experts(args, kwargs).flatten()
            self.counts[row].index_add_(0, chosen, self.counts.new_ones(()).expand(len(chosen)))
