"""Runs one function over many batches on every core, and gives the results in order.

Threads begin at once: the tokenizer lets go of the interpreter's lock. Parsing and templates do not, so once the work
has lasted a while each thread hands its batches to a process of its own. These are plain subprocesses. A fork would
inherit the locks of NCCL's threads, and `multiprocessing` would run the user's script again.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import psutil

from ulysft.errors import Failure, UserError

Batch = TypeVar("Batch")
Result = TypeVar("Result")

PROCESSES_AFTER_SECONDS = 5.0
BYTES_FOR_A_PROCESS = 2**30
BYTES_IN_FLIGHT = 2**27


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterable[Batch], size: Callable[[Batch], int], *, processes: bool = True
) -> Generator[tuple[Batch, Result], None, None]:
    count, began = cores(), time.monotonic()
    idle: queue.SimpleQueue[_Process] = queue.SimpleQueue()
    started: list[_Process] = []

    def run(batch: Batch) -> Result:
        process = None
        with suppress(queue.Empty):
            process = idle.get_nowait()
        if process is None:
            return work(batch)
        try:
            return process.run(batch)
        finally:
            idle.put(process)

    waiting: deque[tuple[Batch, int, Future[Result]]] = deque()
    threads = ThreadPoolExecutor(count + 1)
    try:
        for batch in batches:
            waiting.append((batch, size(batch), threads.submit(run, batch)))
            while len(waiting) > 2 * count + 1 or sum(bytes_ for _, bytes_, _ in waiting) > BYTES_IN_FLIGHT:
                done, _, future = waiting.popleft()
                yield done, future.result()
            if processes and time.monotonic() - began >= PROCESSES_AFTER_SECONDS:
                processes, job = False, pickle.dumps(work)
                affordable = psutil.virtual_memory().available // (2 * BYTES_FOR_A_PROCESS)
                started += [_Process(job, idle.put) for _ in range(min(count - 1, affordable))]
        for done, _, future in waiting:
            yield done, future.result()
    finally:
        threads.shutdown(cancel_futures=True)
        for process in started:
            process.close()


class _Process:
    """It reads batches from a pipe, so it ends by itself when its parent is killed."""

    def __init__(self, job: bytes, on_ready: Callable[["_Process"], None]) -> None:
        environment = os.environ | {"TOKENIZERS_PARALLELISM": "false", "PYTHONPATH": os.pathsep.join(sys.path)}
        self.child: Any = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment
        )

        def start() -> None:
            with suppress(Failure):  # the threads do the work of a process that never starts
                self.run(job)
                on_ready(self)

        self.starter = threading.Thread(target=start, daemon=True)
        self.starter.start()

    def run(self, batch: Any) -> Any:
        try:
            pickle.dump(batch, self.child.stdin, pickle.HIGHEST_PROTOCOL)
            self.child.stdin.flush()
            result = pickle.load(self.child.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            raise Failure(
                f"A tokenizing process ended with status {self.child.wait()}. If it ran out of memory, give the job "
                "more memory or fewer cores."
            ) from None
        if isinstance(result, UserError):
            raise result
        return result

    def close(self) -> None:
        self.child.kill()
        self.starter.join()
        with suppress(OSError), self.child:  # closes the pipes and reaps it
            pass


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    requests, replies = sys.stdin.buffer, os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not land among the results
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        work, result = pickle.loads(pickle.load(requests)), None
        while True:
            pickle.dump(result, replies, pickle.HIGHEST_PROTOCOL)
            replies.flush()
            try:
                result = work(pickle.load(requests))
            except UserError as error:
                result = error


if __name__ == "__main__":
    _serve()
