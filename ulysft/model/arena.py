"""Holds what the forward pass keeps for the backward pass: where it is, or in one block of pinned host memory."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.errors import Failure
from ulysft.units import format_size

ALIGNMENT = 256


class Arena:
    """Copies run on a stream of their own, beside the layers. On a CPU they are plain copies."""

    def __init__(self, device: torch.device, offload: bool) -> None:
        self.device, self.offload = device, offload
        self.stored_bytes = self.fetched_bytes = 0  # since it was made
        self._stream = torch.cuda.Stream(device) if offload and device.type == "cuda" else None
        self._host = torch.empty(0, dtype=torch.uint8)
        self._unpin: Any = None
        self._used = 0
        self._leaving: list[tuple[Tensor, Any]] = []
        self._layers: list[Sequence[Kept]] = []

    def begin(self, size: int) -> None:
        """Start a micro-batch that will keep at most `size` bytes."""
        self.settle()
        self._used, self._layers = 0, []
        if self.offload and size > len(self._host):
            self._allocate(size)

    def push(self, kept: Sequence[Kept]) -> None:
        self._layers.append(kept)

    def pop(self) -> Sequence[Kept]:
        self.settle()
        return self._layers.pop()

    def fetch_next(self) -> None:
        """Start bringing back what the next layer down has kept."""
        for kept in self._layers[-1] if self._layers else ():
            kept.fetch()

    def settle(self) -> None:
        """Let go of the tensors that were on their way to the host.

        `record_stream` would instead free them at some later time, and the peak would depend on the host's lead.
        """
        for _, done in self._leaving:
            self.wait(done)
        self._leaving.clear()

    def store(self, tensor: Tensor) -> Tensor:
        place = self._host[self._used : self._used + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self._used += -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT
        self.stored_bytes += tensor.nbytes
        self._leaving.append((tensor, self.copy(place, tensor)))
        return place

    def copy(self, target: Tensor, source: Tensor) -> Any:
        """Start a copy, after the work that is queued now. Gives what `wait` takes."""
        if self._stream is None:
            target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, done: Any) -> None:
        """The device waits for the copy. The host does not."""
        if done is not None:
            torch.cuda.current_stream(self.device).wait_event(done)

    def _allocate(self, size: int) -> None:
        if self._stream is not None and self._unpin is not None:
            self._stream.synchronize()
            self._unpin()
        self._host = torch.empty(0, dtype=torch.uint8)  # the old block goes before the new one comes
        self._host = torch.empty(size, dtype=torch.uint8, device="meta" if self.device.type == "meta" else "cpu")
        if self._stream is None:
            return
        # Pinned in place: `pin_memory=True` would round 300 GiB up to 512.
        runtime = torch.cuda.cudart()
        if int(runtime.cudaHostRegister(self._host.data_ptr(), size, 0)):
            raise Failure(
                f"Cannot pin {format_size(size)} of host memory for activations. Give the job more, or set "
                "memory.keep_attention=false, which halves it."
            )
        self._unpin = weakref.finalize(self, lambda host: runtime.cudaHostUnregister(host.data_ptr()), self._host)
        self._unpin.atexit = False


class Kept:
    """One tensor in the arena's care."""

    def __init__(self, arena: Arena, tensor: Tensor) -> None:
        self._arena = arena
        self._host = arena.store(tensor) if arena.offload else None
        self._here = None if arena.offload else tensor
        self._done: Any = None

    def fetch(self) -> None:
        if self._here is None:
            assert self._host is not None
            self._here = torch.empty_like(self._host, device=self._arena.device)
            self._done = self._arena.copy(self._here, self._host)
            self._arena.fetched_bytes += self._host.nbytes

    def take(self, again: bool = False) -> Tensor:
        """The tensor, on the device. It is the caller's to free; `again` says that it will be taken once more."""
        self.fetch()
        self._arena.wait(self._done)
        tensor = self._here
        assert tensor is not None
        if self._host is not None or not again:
            self._here = None
        return tensor
