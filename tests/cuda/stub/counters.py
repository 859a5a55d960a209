"""Reads the counters and the simulated clock of the stub on which this process runs."""

import contextlib
import ctypes
import traceback
from collections import Counter

_stub = ctypes.CDLL("libcuda.so.1")
_stub.stub_take_counts.restype = ctypes.c_char_p
_stub.stub_now.restype = _stub.stub_compute_seconds.restype = ctypes.c_double
for _function in (_stub.stub_start_clock, _stub.stub_add_compute_seconds, _stub.stub_add_host_seconds):
    _function.argtypes = [ctypes.c_double]

start_clock = _stub.stub_start_clock  # Takes the simulated host's seconds for each CPU second of this process.
now = _stub.stub_now
compute_seconds = _stub.stub_compute_seconds  # How long the compute stream has been busy so far.
add_compute_seconds = _stub.stub_add_compute_seconds  # Queues work whose duration the stub cannot know.
add_host_seconds = _stub.stub_add_host_seconds  # Keeps the host busy, for work that is left out.


def take_counts():
    """Return the counts since the last call, such as `launches`, `cuDNN plans` and `kernel NAME`."""
    lines = (line.split("\t") for line in _stub.stub_take_counts().decode().splitlines())
    return Counter({name: int(count) for name, count in lines})


@contextlib.contextmanager
def host_waits():
    """Yield a counter of the times that the host waits for the GPU, by the innermost ulysft file that led to it."""
    waits = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p)
    def record(call):
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(None))
        waits[next((file.rpartition("/ulysft/")[2] for file in files if "/ulysft/" in file), "outside ulysft")] += 1

    _stub.stub_on_host_wait(record)
    try:
        yield waits
    finally:
        _stub.stub_on_host_wait(None)
