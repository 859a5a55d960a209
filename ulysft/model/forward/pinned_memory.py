"""A block of pinned host memory, and a stream that copies to and from it. All that the arena asks of CUDA is here."""

import mmap
import weakref
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, cuda

from ulysft.errors import Failure
from ulysft.units import GIB, format_size

# From R580 on, drivers refuse a registration of 512 GiB or more. A multiple of any page size.
_REGISTRATION = 64 * GIB


class PinnedBlock:
    """Pinned in place, where `pin_memory=True` would round 300 GiB up to 512."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device, self._stream = device, cuda.Stream(device)
        whole = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8)
        start = -whole.data_ptr() % mmap.PAGESIZE  # two registrations may not share a page
        self.bytes = whole[start : start + size]
        runtime, registered = cuda.cudart(), list[Tensor]()
        self._unpin = weakref.finalize(self, _unpin, runtime, self._stream, registered)
        self._unpin.atexit = False
        for piece in self.bytes.split(_REGISTRATION):
            if int(runtime.cudaHostRegister(piece.data_ptr(), len(piece), 0)):
                self._unpin()
                hint = "Give the job more, or set memory.recompute_layers=true."
                raise Failure(f"Cannot pin {format_size(size)} of host memory for activations.", hint)
            registered.append(piece)

    def copy(self, target: Tensor, source: Tensor, place: Tensor) -> Any:
        """Start a copy of contiguous tensors, after the work that is queued now. Gives what `wait` takes.

        `place` is the one of the two that lies in this block.
        """
        # No copy may span two registrations.
        first = (self.bytes.data_ptr() - place.data_ptr()) % _REGISTRATION or _REGISTRATION
        cuts = [0, *range(first, place.nbytes, _REGISTRATION), place.nbytes]
        target, source = (tensor.view(-1).view(torch.uint8) for tensor in (target, source))
        self._stream.wait_stream(cuda.current_stream(self._device))
        with cuda.stream(self._stream):
            for start, stop in pairwise(cuts):
                target[start:stop].copy_(source[start:stop], non_blocking=True)
        return self._stream.record_event()

    def wait(self, done: Any) -> None:
        """The device waits for the copy. The host does not."""
        cuda.current_stream(self._device).wait_event(done)

    def close(self) -> None:
        self._unpin()


def _unpin(runtime: Any, stream: Any, registered: list[Tensor]) -> None:
    stream.synchronize()
    for piece in registered:
        runtime.cudaHostUnregister(piece.data_ptr())
