"""Adjusts ZeRO-3 to our layers, each of which runs its whole backward pass as one operation.

DeepSpeed has no settings for these adjustments, so they reach into its state. They change no result.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from ulysft.model.submodules import trainable_parameters


def release_recomputed_weights(model: nn.Module, layers: Sequence[nn.Module]) -> None:
    """Make ZeRO-3 release a layer's frozen weights as soon as the layer has been recomputed.

    When a forward pass runs inside a backward pass, DeepSpeed assumes PyTorch's checkpointing, whose graph needs the
    frozen weights. So it holds them until the enclosing module's backward pass ends, which here is the whole model's.
    Our layers gather their weights again for their own backward pass.
    """
    # DeepSpeed records such a hold on whichever of these modules is in its backward pass.
    holders: list[Any] = [model, *layers]

    def cancel_holds(layer: nn.Module, inputs: Any) -> None:
        for holder in holders:
            held_parameters = getattr(holder, "ds_recompute_parameters", None)
            if not held_parameters or holder is layer:
                continue
            for parameter in held_parameters.intersection(layer.parameters()):
                held_parameters.remove(parameter)
                parameter.ds_active_sub_modules.discard(holder.ds_id)

    for layer in layers:
        layer.register_forward_pre_hook(cancel_holds)  # It runs after DeepSpeed's hook, which has placed the holds.


def let_reductions_queue(zero_optimizer: Any, layers: Sequence[nn.Module]) -> None:
    """Let the host continue to the next layer while the gradients of a whole layer wait to be reduced.

    A layer's gradients all arrive at once. DeepSpeed blocks the host when more than two reductions are pending, and the
    GPU would then run out of work after every layer.
    """
    gradients_per_layer = max(len(trainable_parameters(layer)) for layer in layers)
    zero_optimizer.max_param_reduce_events = max(zero_optimizer.max_param_reduce_events, gradients_per_layer)


def free_gather_buffers_early(model: nn.Module) -> None:
    """Free the buffer of an all-gather as soon as its weights have been copied out of it.

    A prefetch often ends in the middle of a layer. DeepSpeed then keeps its whole buffer until that layer runs, so up
    to three layers' buffers would be alive beside the gathered weights.
    """
    parameters: Iterable[Any] = model.parameters()
    for parameter in parameters:
        parameter.all_gather_coalesced = partial(_SelfFreeingAllGather, parameter.all_gather_coalesced)


class _SelfFreeingAllGather:
    """Starts an all-gather, and stands in for DeepSpeed's handle, which it drops after the first wait.

    The handle holds the all-gather's buffer, and DeepSpeed keeps one reference to it for each weight in the buffer.
    """

    def __init__(self, all_gather_coalesced: Callable[..., Any], params: list[Any], **options: Any) -> None:
        self._stream = _current_stream()
        self._handle = all_gather_coalesced(params, **options)

    def wait(self, **options: Any) -> None:
        """Wait for the gathered weights. DeepSpeed calls this once for each of them."""
        if self._handle is None:
            return
        if self._stream is not None and self._stream == _current_stream():
            # DeepSpeed would tell the allocator, for each rank's piece of each weight, that this stream uses the
            # buffer. That takes a tenth of the host's time, and the buffer was allocated on this very stream.
            from deepspeed.runtime.zero.partition_parameters import AllGatherCoalescedHandle

            self._handle.wait(handle_dependency=False)
            AllGatherCoalescedHandle.free_buffer()
        else:
            self._handle.wait(**options)
        self._handle = None


def _current_stream() -> torch.cuda.Stream | None:
    """Return the current CUDA stream, or None in a process that does not use CUDA."""
    return torch.cuda.current_stream() if torch.cuda.is_initialized() else None
