"""A block of pinned host memory, and a stream that copies to and from it."""

import mmap
import weakref
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, cuda

from ulysft.errors import Failure
from ulysft.units import GIB, format_size

# The block is registered with CUDA in chunks of this size, which is a multiple of any page size. From R580 on, drivers
# refuse a registration of 512 GiB or more.
_REGISTRATION_BYTES = 64 * GIB


class PinnedBlock:
    """Ordinary host memory that is pinned in place, because `pin_memory=True` would round 300 GiB up to 512."""

    def __init__(self, size: int, device: torch.device, contents: str, hint: str, stream: Any = None) -> None:
        """`contents` and `hint` are for the error, if so much memory cannot be pinned.

        A caller that makes its own copies passes their `stream`, which is waited for before the memory is unpinned.
        """
        self._device = device
        self._stream = cuda.Stream(device) if stream is None else stream
        # The block starts on a page boundary, because two registrations may not share a page.
        allocation = torch.empty(size + mmap.PAGESIZE, dtype=torch.uint8)
        start = -allocation.data_ptr() % mmap.PAGESIZE
        self.bytes = allocation[start : start + size]

        runtime = cuda.cudart()
        registered: list[Tensor] = []
        self._unpin = weakref.finalize(self, _unpin, runtime, self._stream, registered)
        self._unpin.atexit = False
        for chunk in self.bytes.split(_REGISTRATION_BYTES):
            error_code = int(runtime.cudaHostRegister(chunk.data_ptr(), len(chunk), 0))
            if error_code:
                self._unpin()
                raise Failure(f"Cannot pin {format_size(size)} of host memory for {contents}.", hint)
            registered.append(chunk)

    def start_copy(self, target: Tensor, source: Tensor, host_side: Tensor) -> Any:
        """Start to copy a contiguous tensor, after the work that is queued now. Return the event for `wait`.

        `host_side` is whichever of `target` and `source` is in this block.
        """
        # No copy may span two registrations, so it is cut where one ends.
        offset = host_side.data_ptr() - self.bytes.data_ptr()
        left_in_registration = _REGISTRATION_BYTES - offset % _REGISTRATION_BYTES
        cuts = [0, *range(left_in_registration, host_side.nbytes, _REGISTRATION_BYTES), host_side.nbytes]
        target_bytes = target.view(-1).view(torch.uint8)
        source_bytes = source.view(-1).view(torch.uint8)
        self._stream.wait_stream(cuda.current_stream(self._device))
        with cuda.stream(self._stream):
            for start, stop in pairwise(cuts):
                target_bytes[start:stop].copy_(source_bytes[start:stop], non_blocking=True)
        return self._stream.record_event()

    def wait(self, copy_event: Any) -> None:
        """Make the compute stream wait for a copy. The host does not wait."""
        cuda.current_stream(self._device).wait_event(copy_event)

    def close(self) -> None:
        """Wait for all copies, and unpin the memory. This also happens when the block is garbage-collected."""
        self._unpin()


def _unpin(runtime: Any, stream: Any, registered: list[Tensor]) -> None:
    stream.synchronize()
    for chunk in registered:
        runtime.cudaHostUnregister(chunk.data_ptr())
