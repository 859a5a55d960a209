"""Holds what the layers save for the backward pass: either on the device, or in one block of pinned host memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.model.pinned_memory import PinnedBlock

# In the host block, each tensor starts at a multiple of this many bytes.
ALIGNMENT = 256


class _SavedLayer(NamedTuple):
    tensors: Sequence[SavedTensor]
    end: int  # The bytes of the host block that are in use up to the last of these tensors.


class _PendingStore(NamedTuple):
    source: Tensor  # It must stay alive until the copy is done.
    copy_event: Any


class ActivationOffloader:
    """A stack of each layer's saved tensors, which the forward pass pushes and the backward pass pops.

    If offloading is enabled, the tensors wait in host memory. On a GPU the copies run on a separate stream, beside
    the layers. On a CPU they are plain copies.
    """

    def __init__(self, device: torch.device, enabled: bool) -> None:
        self.device = device
        self.enabled = enabled
        self.pins_memory = device.type == "cuda"
        self._pinned: PinnedBlock | None = None
        self._host_bytes = torch.empty(0, dtype=torch.uint8)
        self._used_bytes = 0
        self._pending_stores: list[_PendingStore] = []
        self._stack: list[_SavedLayer] = []

    def start_micro_batch(self, max_bytes: int) -> None:
        """Empty the stack, and make sure that the host block has room for `max_bytes`."""
        self.finish_stores()
        self._used_bytes = 0
        self._stack = []
        if self.enabled and max_bytes > len(self._host_bytes):
            self._allocate(max_bytes)

    def push(self, tensors: Sequence[SavedTensor]) -> None:
        """Put a layer's saved tensors on the stack. They must be the ones that were saved since the last push."""
        self._stack.append(_SavedLayer(tensors, self._used_bytes))

    def pop(self) -> Sequence[SavedTensor]:
        """Remove and return the top layer's tensors.

        The next `store` reuses their place in the host block, so by then each must have been taken for the last time.
        """
        self.finish_stores()
        layer = self._stack.pop()
        self._used_bytes = self._stack[-1].end if self._stack else 0
        return layer.tensors

    def prefetch_next_layer(self) -> None:
        """Start bringing back the tensors that the next `pop` will return."""
        if self._stack:
            for tensor in self._stack[-1].tensors:
                tensor.prefetch()

    def finish_stores(self) -> None:
        """Make the device wait for the copies to the host, and then free their sources.

        `record_stream` would free them at some later time, and the peak would depend on how far the host is ahead.
        """
        for pending in self._pending_stores:
            self.wait(pending.copy_event)
        self._pending_stores.clear()

    def store(self, tensor: Tensor) -> Tensor:
        """Start copying a tensor to the next free place in the host block, and return that place."""
        start = self._used_bytes
        host_copy = self._host_bytes[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._used_bytes += math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT
        source = tensor.contiguous()
        copy_event = self._start_copy(host_copy, source, host_side=host_copy)
        self._pending_stores.append(_PendingStore(source, copy_event))
        return host_copy

    def load(self, host_copy: Tensor) -> tuple[Tensor, Any]:
        """Start bringing back a stored tensor. Return it, and the event to `wait` for before it is used."""
        tensor = torch.empty_like(host_copy, device=self.device)
        return tensor, self._start_copy(tensor, host_copy, host_side=host_copy)

    def wait(self, copy_event: Any) -> None:
        """Make the device wait for a copy. A synchronous copy has None as its event."""
        if self._pinned is not None and copy_event is not None:
            self._pinned.wait(copy_event)

    def _start_copy(self, target: Tensor, source: Tensor, host_side: Tensor) -> Any:
        if self._pinned is not None and host_side.numel():
            return self._pinned.start_copy(target, source, host_side)
        target.copy_(source)
        return None

    def _allocate(self, size: int) -> None:
        # The old block is freed before the new one is allocated.
        if self._pinned is not None:
            self._pinned.close()
        self._pinned = None
        self._host_bytes = torch.empty(0, dtype=torch.uint8)
        if self.pins_memory:
            hint = "Request more host memory for the job, or set memory.recompute_layers=true to offload less."
            self._pinned = PinnedBlock(size, self.device, "the offloaded activations", hint)
            self._host_bytes = self._pinned.bytes
        else:
            self._host_bytes = torch.empty(size, dtype=torch.uint8, device=self.device)


class SavedTensor:
    """A tensor that is saved for the backward pass. With offloading, its copy to the host starts immediately."""

    def __init__(self, offloader: ActivationOffloader, tensor: Tensor) -> None:
        self._offloader = offloader
        self._on_host = offloader.store(tensor) if offloader.enabled else None
        self._on_device = None if offloader.enabled else tensor
        self._copy_event: Any = None

    def prefetch(self) -> None:
        """Start bringing the tensor back to the device, unless it is there or on its way."""
        if self._on_device is None:
            assert self._on_host is not None
            self._on_device, self._copy_event = self._offloader.load(self._on_host)

    def take(self, needed_again: bool = False) -> Tensor:
        """Return the tensor on the device, and drop our reference to it, so that the caller can free it.

        With `needed_again` it can be taken once more. An offloaded tensor is then fetched a second time.
        """
        self.prefetch()
        self._offloader.wait(self._copy_event)
        tensor = self._on_device
        assert tensor is not None
        if self._on_host is not None or not needed_again:
            self._on_device = None
        return tensor
