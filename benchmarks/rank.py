"""One rank of an arm. It takes a step when told to, and is timed and weighed here, in the same way for every arm."""

import contextlib
import ctypes
import gc
import importlib
import sys
import time
import warnings
from multiprocessing.connection import Connection

import psutil

from benchmarks.arms import ARMS
from ulysft.runtime import host
from ulysft.runtime.environment import prepare_environment
from ulysft.zero import cpu_adam


class Turns:
    """An arm calls `ready` once its engine is built, and `done` after each step. Both wait for its next turn."""

    def __init__(self, connection: Connection, device: str) -> None:
        import torch

        self._connection = connection
        self._gpu = torch.cuda if device == "cuda" else None
        self._built = 0
        self._loading_peak = 0
        self._began = 0.0

    def ready(self) -> None:
        # DeepSpeed calls deprecated collectives, and no arm should spend its time printing that.
        warnings.simplefilter("ignore", FutureWarning)
        gc.collect()
        # Freed pages that the heap still holds would be reused unseen, and flatter the arm that wasted most in loading.
        with contextlib.suppress(AttributeError):
            ctypes.CDLL(None).malloc_trim(0)
        self._built = self._level()
        self._loading_peak = self._peak()
        self._send_and_wait({})

    def done(self, loss: float, grad_norm: float, *, earlier: float = 0.0, **more: float) -> None:
        """`earlier` are seconds that the arm spent on this step before its first."""
        if self._gpu:
            self._gpu.synchronize()
        seconds = time.perf_counter() - self._began + earlier
        peak = self._peak()
        memory = {"memory": peak - self._built, "memory_after": self._level() - self._built, "peak": peak}
        memory["peak_since_start"] = max(peak, self._loading_peak)
        self._send_and_wait({"loss": float(loss), "grad_norm": float(grad_norm), "seconds": seconds} | memory | more)

    def _peak(self) -> int:
        return self._gpu.max_memory_allocated() if self._gpu else host.peak_rss()

    def _level(self) -> int:
        return self._gpu.memory_allocated() if self._gpu else psutil.Process().memory_info().rss

    def _send_and_wait(self, figures: dict[str, float]) -> None:
        self._connection.send(figures)
        try:
            self._connection.recv()
        except EOFError:  # the harness is gone
            sys.exit(1)
        (self._gpu.reset_peak_memory_stats if self._gpu else host.reset_peak_rss)()
        self._began = time.perf_counter()


def remove_stale_build_locks() -> None:
    """A peer compiles several of DeepSpeed's extensions, and would wait forever for a build that was killed."""
    for lock in cpu_adam.build_folder().parent.glob("*/lock"):
        cpu_adam.wait_for_build_lock(lock.parent)


def main() -> None:
    prepare_environment()
    remove_stale_build_locks()
    connection = Connection(int(sys.argv[1]))
    trial = connection.recv()
    module, function = ARMS[trial.arm]
    getattr(importlib.import_module(module), function)(trial, Turns(connection, trial.workload.device))


if __name__ == "__main__":
    main()
