"""Overlaps an offloaded optimizer's update with the next forward pass, without changing any result.

DeepSpeed updates all weights on the host at the end of a step, while the GPU idles. Here each of its sub-groups is
updated only when one of its weights is about to be gathered. A GPU runs its work asynchronously, so it computes the
lower layers while the host updates the higher ones. The gradient's norm is known by then, so clipping stays exact, and
no layer ever sees a stale weight.
"""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

# ZeRO-3's `step` calls these for each sub-group: Adam, and then the copy from the master weights to the model's.
_UPDATE_METHODS = ("_optimizer_step", "_reassign_or_swap_out_partitioned_parameters")


class DeferredUpdate:
    """Postpones the update of each of ZeRO's sub-groups until one of its weights is needed.

    It is only for ZeRO-3 with both the optimizer and the weights offloaded, where an update touches only host memory.
    """

    def __init__(self, zero_optimizer: Any, model: nn.Module) -> None:
        self._zero = zero_optimizer
        self._original_methods = {name: getattr(zero_optimizer, name) for name in _UPDATE_METHODS}
        # For each sub-group, this holds the calls that `step` has made and that have not run yet.
        self._pending: dict[int, list[Callable[[], None]]] = defaultdict(list)
        self._sub_group_of = {
            parameter.ds_id: sub_group
            for sub_group, parameters in enumerate(zero_optimizer.fp16_groups)
            for parameter in parameters
        }
        # Frozen weights are hooked too, because DeepSpeed gathers a list of weights through a method of the first.
        for parameter in model.parameters():
            self._hook_all_gather(parameter)

    @contextlib.contextmanager
    def deferring(self) -> Iterator[None]:
        """Inside this context, DeepSpeed's `step` computes the gradient's norm, but only records the updates."""
        zero = self._zero
        persistent_parameters = zero.persistent_parameters
        for name, method in self._original_methods.items():
            setattr(zero, name, partial(self._defer, method))
        # `step` would gather the small weights of all layers at once. Each is now gathered with its layer.
        zero.persistent_parameters = []
        try:
            yield
        finally:
            vars(zero).update(self._original_methods, persistent_parameters=persistent_parameters)

    def finish(self) -> None:
        """Apply what is left of the update. This must precede new gradients, and any look at the optimizer's state."""
        self._run_pending(list(self._pending))

    def _defer(self, method: Callable[..., None], sub_group: int, **options: Any) -> None:
        self._pending[sub_group].append(partial(method, sub_group, **options))

    @torch.no_grad()
    def _run_pending(self, sub_groups: Iterable[int]) -> None:
        for sub_group in sub_groups:
            for call in self._pending.pop(sub_group, []):
                call()

    def _hook_all_gather(self, parameter: Any) -> None:
        """Make both of a parameter's all-gather methods first apply the pending updates of what they gather."""
        gather = parameter.all_gather
        gather_coalesced = parameter.all_gather_coalesced

        def update_and_gather(param_list: list[Any] | None = None, **options: Any) -> Any:
            self.update_parameters(param_list or [parameter])
            return gather(param_list, **options)

        def update_and_gather_coalesced(params: list[Any], **options: Any) -> Any:
            self.update_parameters(params)
            return gather_coalesced(params, **options)

        parameter.all_gather = update_and_gather
        parameter.all_gather_coalesced = update_and_gather_coalesced

    def update_parameters(self, parameters: Iterable[Any]) -> None:
        """Apply the pending updates of the sub-groups that hold these parameters."""
        trained_ids = (parameter.ds_id for parameter in parameters if parameter.ds_id in self._sub_group_of)
        self._run_pending(self._sub_group_of[ds_id] for ds_id in trained_ids)
