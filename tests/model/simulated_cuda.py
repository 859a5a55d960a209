"""A simulated copy stream and host registration, on CPU tensors, that do the worst that CUDA allows.

A copy happens only when something waits for it. Until then its target holds NaN. It copies NaN if the stream did not
wait for the work that was queued before it, or if its source has been freed, which lets the allocator reuse it.
"""

import contextlib
import ctypes
import mmap
from collections import deque
from types import SimpleNamespace

from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

NAN = 0xFF  # in every byte


class SimulatedCuda:
    def __init__(self, most_registered):
        self.registered = {}  # address -> bytes
        self.faults = []
        self.copies = self.most_waiting = 0
        self._most_registered = most_registered
        self._waiting = deque()
        self._in_order = False

    def Stream(self, device):
        return self

    def current_stream(self, device):
        return SimpleNamespace(wait_event=self._run_up_to)

    def cudart(self):
        return self

    @contextlib.contextmanager
    def stream(self, stream):
        with _Deferring(self._queue):
            yield
        self._in_order = False  # the compute stream continues

    def wait_stream(self, other):
        self._in_order = True

    def record_event(self):
        return self.copies

    def synchronize(self):
        self._run_up_to(self.copies)

    def cudaHostRegister(self, address, size, flags):
        pages = range(address // mmap.PAGESIZE, -(-(address + size) // mmap.PAGESIZE))
        taken = any(end // mmap.PAGESIZE in pages for at, n in self.registered.items() for end in (at, at + n - 1))
        if taken or size >= self._most_registered:
            return 1
        self.registered[address] = size
        return 0

    def cudaHostUnregister(self, address):
        if self._waiting:
            self.faults.append("memory was unpinned under a copy")
            self._waiting.clear()
        del self.registered[address]

    def _queue(self, target, source):
        assert target.is_contiguous() and source.is_contiguous() and target.nbytes == source.nbytes
        ends = [(one.data_ptr(), StorageWeakRef(one.untyped_storage())) for one in (target, source)]
        size = target.nbytes
        if not any(at <= start and start + size <= at + n for start, _ in ends for at, n in self.registered.items()):
            self.faults.append("a copy does not lie within one registration")
        ctypes.memset(target.data_ptr(), NAN, size)
        self.copies += 1
        self._waiting.append((self.copies, *ends, size, self._in_order))
        self.most_waiting = max(self.most_waiting, len(self._waiting))

    def _run_up_to(self, event):
        while self._waiting and self._waiting[0][0] <= event:
            _, (target, target_storage), (source, source_storage), size, in_order = self._waiting.popleft()
            if target_storage.expired():
                self.faults.append("a copy wrote to freed memory")
            elif in_order and not source_storage.expired():
                ctypes.memmove(target, source, size)


class _Deferring(TorchFunctionMode):
    def __init__(self, queue):
        super().__init__()
        self._queue = queue

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function.__name__ == "copy_" and (kwargs or {}).get("non_blocking"):
            return self._queue(*args)
        return function(*args, **kwargs or {})
