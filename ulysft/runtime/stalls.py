"""Tells a process that is blocked, as in a read from a file system that hangs, from one that works slowly."""

import contextlib
import math
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

# With this share of a core, the other threads and the child processes count as working. The heartbeat takes far less.
_WORKING_SHARE = 0.2
_SAMPLE_EVERY = 1.0  # seconds

_expected_until = 0.0


@contextlib.contextmanager
def expecting_to_block(seconds: float) -> Iterator[None]:
    """Inside, the first `seconds` without any activity are no stall, as when a large file is flushed to disk."""
    global _expected_until
    _expected_until = time.monotonic() + seconds
    try:
        yield
    finally:
        _expected_until = 0.0


class StallDetector:
    """Watches the thread that made it. Another thread calls `is_stalled` now and then."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._clock = time.pthread_getcpuclockid(self._thread)
        self._sampled_at, self._thread_time, self._process_time = time.monotonic(), 0.0, math.inf
        self._is_stalled = False

    def is_stalled(self) -> bool:
        """Whether the thread has not run at all since the last sample, and nothing has been working for it."""
        now = time.monotonic()
        if now - self._sampled_at < _SAMPLE_EVERY:
            return self._is_stalled
        thread_time, process_time, self._is_stalled = time.clock_gettime(self._clock), math.inf, False
        if thread_time == self._thread_time:  # Only then, since finding the children reads all of /proc.
            process_time = _cpu_time_with_children()
            others_work = abs(process_time - self._process_time) >= _WORKING_SHARE * (now - self._sampled_at)
            self._is_stalled = not others_work and now > _expected_until
        self._sampled_at, self._thread_time, self._process_time = now, thread_time, process_time
        return self._is_stalled

    def place(self) -> str:
        """The function in which the thread is blocked."""
        code = sys._current_frames()[self._thread].f_code
        return f"{code.co_name} ({Path(code.co_filename).name})"


def _cpu_time_with_children() -> float:
    total = time.process_time()
    with contextlib.suppress(psutil.Error):
        for child in psutil.Process().children(recursive=True):
            total += sum(child.cpu_times()[:2])
    return total
