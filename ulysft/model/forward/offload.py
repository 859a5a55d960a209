"""Holds what the forward pass keeps for the backward pass: where it is, or in one block of pinned host memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.model.forward.pinned_memory import PinnedBlock

ALIGNMENT = 256


class ActivationOffloader:
    """Copies run on a stream of their own, beside the layers. On a CPU they are plain copies."""

    def __init__(self, device: torch.device, offload: bool) -> None:
        self.device, self.offload = device, offload
        self.pins = device.type == "cuda"
        self._pinned: PinnedBlock | None = None
        self._host = torch.empty(0, dtype=torch.uint8)
        self._used = 0
        self._leaving: list[tuple[Tensor, Any]] = []
        self._layers: list[tuple[Sequence[SavedTensor], int]] = []  # each with the bytes in use up to its end

    def begin(self, size: int) -> None:
        """Start a micro-batch that will keep at most `size` bytes."""
        self.settle()
        self._used, self._layers = 0, []
        if self.offload and size > len(self._host):
            self._allocate(size)

    def push(self, kept: Sequence[SavedTensor]) -> None:
        self._layers.append((kept, self._used))

    def pop(self) -> Sequence[SavedTensor]:
        """The next `store` reuses their room, so all must have been taken for the last time by then."""
        self.settle()
        kept, _ = self._layers.pop()
        self._used = self._layers[-1][1] if self._layers else 0
        return kept

    def fetch_next(self) -> None:
        """Start bringing back what the next layer down has kept."""
        for kept in self._layers[-1][0] if self._layers else ():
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
        tensor = tensor.contiguous()
        self._leaving.append((tensor, self._copy(place, tensor, place)))
        return place

    def load(self, place: Tensor) -> tuple[Tensor, Any]:
        """Start bringing back what `store` gave a place. Gives the tensor, and what `wait` takes before its use."""
        tensor = torch.empty_like(place, device=self.device)
        return tensor, self._copy(tensor, place, place)

    def wait(self, done: Any) -> None:
        if self._pinned is not None and done is not None:
            self._pinned.wait(done)

    def _copy(self, target: Tensor, source: Tensor, place: Tensor) -> Any:
        if self._pinned is not None and place.numel():
            return self._pinned.copy(target, source, place)
        target.copy_(source)
        return None

    def _allocate(self, size: int) -> None:
        if self._pinned is not None:
            self._pinned.close()
        self._pinned, self._host = None, torch.empty(0, dtype=torch.uint8)  # the old block goes before the new comes
        if self.pins:
            self._pinned = PinnedBlock(size, self.device)
            self._host = self._pinned.bytes
        else:
            self._host = torch.empty(size, dtype=torch.uint8, device=self.device)


class SavedTensor:
    """One tensor in the arena's care."""

    def __init__(self, arena: ActivationOffloader, tensor: Tensor) -> None:
        self._arena = arena
        self._host = arena.store(tensor) if arena.offload else None
        self._here = None if arena.offload else tensor
        self._done: Any = None

    def fetch(self) -> None:
        if self._here is None:
            assert self._host is not None
            self._here, self._done = self._arena.load(self._host)

    def take(self, again: bool = False) -> Tensor:
        """The tensor, on the device. It is the caller's to free; `again` says that it will be taken once more."""
        self.fetch()
        self._arena.wait(self._done)
        tensor = self._here
        assert tensor is not None
        if self._host is not None or not again:
            self._here = None
        return tensor
