"""Tells a process that is blocked, as in a read from a file system that hangs, from one that works slowly."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

# The other threads and the child processes count as working if they use this share of a core. The heartbeat's threads
# use far less.
_WORKING_CPU_SHARE = 0.2
_SAMPLE_SECONDS = 1.0

_blocking_expected_until = 0.0


@contextlib.contextmanager
def expecting_to_block(seconds: float) -> Iterator[None]:
    """Allow the block to be idle for its first `seconds` without counting as a stall, as when a file is flushed."""
    global _blocking_expected_until
    _blocking_expected_until = time.monotonic() + seconds
    try:
        yield
    finally:
        _blocking_expected_until = 0.0


class StallDetector:
    """Watches the CPU time of the thread that made it. Another thread calls `is_stalled` now and then."""

    def __init__(self) -> None:
        self._thread_id = threading.get_ident()
        self._thread_clock = time.pthread_getcpuclockid(self._thread_id)
        self._sampled_at = time.monotonic()
        self._thread_cpu_time = 0.0
        self._total_cpu_time = math.inf  # It is infinite if the last sample did not measure it, which counts as work.
        self._is_stalled = False

    def is_stalled(self) -> bool:
        """Whether the thread has not run at all since the last sample, and nothing else has been working for it."""
        now = time.monotonic()
        elapsed = now - self._sampled_at
        if elapsed < _SAMPLE_SECONDS:
            return self._is_stalled

        thread_cpu_time = time.clock_gettime(self._thread_clock)
        if thread_cpu_time == self._thread_cpu_time:
            total_cpu_time = _cpu_time_with_children()  # This reads all of /proc, so it is done only when needed.
            # The total also falls when a child process exits.
            others_are_working = abs(total_cpu_time - self._total_cpu_time) >= _WORKING_CPU_SHARE * elapsed
            self._is_stalled = not others_are_working and now > _blocking_expected_until
        else:
            total_cpu_time = math.inf
            self._is_stalled = False
        self._sampled_at = now
        self._thread_cpu_time = thread_cpu_time
        self._total_cpu_time = total_cpu_time
        return self._is_stalled

    def current_function(self) -> str:
        """Return the name and the file of the function that the thread is in."""
        code = sys._current_frames()[self._thread_id].f_code
        return f"{code.co_name} ({Path(code.co_filename).name})"


def _cpu_time_with_children() -> float:
    total = time.process_time()
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            times = child.cpu_times()
            total += times.user + times.system
    return total
