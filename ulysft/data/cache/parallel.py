"""Runs one function over many batches on every core, and yields the results in order.

Threads start first, as the tokenizer releases the interpreter's lock. Parsing and chat templates do not, so work that
has lasted a while moves to processes. They are loky's: a fork would inherit the locks of NCCL's threads, and
`multiprocessing` would run the user's script again.
"""

import os
import pickle
import signal
import sys
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple, TypeVar

import psutil
from loky import ProcessPoolExecutor, wrap_non_picklable_objects

from ulysft.errors import Failure
from ulysft.runtime.host import end_with_parent, usable_cores

Batch = TypeVar("Batch")
Result = TypeVar("Result")

PROCESSES_AFTER_SECONDS = 5.0
BYTES_PER_PROCESS = 2**30
MAX_BYTES_IN_FLIGHT = 2**27
_WORKER_ENVIRONMENT = {
    # Loky would otherwise restart a worker that has grown by 300 MB, as one does on a long document.
    "LOKY_MAX_MEMORY_LEAK_SIZE": str(2**60),
    "TOKENIZERS_PARALLELISM": "false",
    "PYTHONSAFEPATH": "1",
}
_worker_function: Any = None  # Only a worker process sets this.


class _SubmittedBatch(NamedTuple):
    batch: Any
    size: int
    future: Future[Any]


def map_in_order(
    function: Callable[[Batch], Result],
    batches: Iterable[Batch],
    size_of: Callable[[Batch], int],
    *,
    processes: bool = True,
) -> Generator[tuple[Batch, Result], None, None]:
    """Yield each batch with its result. `size_of` gives a batch's bytes, by which reading ahead is limited.

    Without `processes`, only threads are used.
    """
    cores = len(usable_cores())
    in_flight: deque[_SubmittedBatch] = deque()
    try:
        with closing(_Workers(function, cores, processes)) as workers:
            for batch in batches:
                in_flight.append(_SubmittedBatch(batch, size_of(batch), workers.submit(batch)))
                while len(in_flight) > 2 * cores + 1 or sum(entry.size for entry in in_flight) > MAX_BYTES_IN_FLIGHT:
                    oldest = in_flight.popleft()
                    yield oldest.batch, oldest.future.result()
                workers.start_processes_if_due()
            for submitted in in_flight:
                yield submitted.batch, submitted.future.result()
    except BrokenExecutor:
        hint = "The likely cause is too little host memory. Give the job more memory, or fewer CPU cores."
        raise Failure("A worker process died while tokenizing the data.", hint) from None


class _Workers:
    """Threads that run a function until worker processes have started, or for good if those never do."""

    def __init__(self, function: Callable[[Any], Any], cores: int, may_use_processes: bool) -> None:
        self._function = function
        self._cores = cores
        self._may_start_processes = may_use_processes
        self._start_time = time.monotonic()
        self._threads = ThreadPoolExecutor(cores + 1)
        self._processes: ProcessPoolExecutor | None = None
        self._first_reply: Future[int] = Future()  # It succeeds once a worker process has loaded the function.
        self._cleanup = ExitStack()
        if may_use_processes:
            # Otherwise loky's resource trackers would import a tokenize.py of the user's from the current directory.
            os.putenv("PYTHONSAFEPATH", "1")
            self._cleanup.callback(os.putenv, "PYTHONSAFEPATH", os.environ.get("PYTHONSAFEPATH", ""))

    def submit(self, batch: Any) -> Future[Any]:
        if self._processes and self._first_reply.done() and not self._first_reply.exception():
            return self._processes.submit(_run_in_worker, batch)
        return self._threads.submit(self._function, batch)

    def start_processes_if_due(self) -> None:
        """Start the processes, once, when the work has lasted long enough to pay for their imports."""
        if not self._may_start_processes or time.monotonic() - self._start_time < PROCESSES_AFTER_SECONDS:
            return
        self._may_start_processes = False
        count = min(self._cores, psutil.virtual_memory().available // 2 // BYTES_PER_PROCESS)
        if count <= 1:
            return
        # The function travels in a file. A tokenizer overfills loky's pipe, and then each worker's imports would
        # have to finish before the next worker could start.
        file = self._cleanup.enter_context(NamedTemporaryFile(prefix="ulysft-", buffering=0))  # noqa: SIM115
        try:
            # The wrapper pickles a class of the user's `__main__` by value, as a worker could not import it.
            pickle.dump(wrap_non_picklable_objects(self._function, keep_wrapper=False), file)
        except (pickle.PicklingError, TypeError):  # A user's task may hold something like an open file.
            return
        self._processes = ProcessPoolExecutor(
            count, initializer=_initialize_worker, initargs=(file.name,), env=_WORKER_ENVIRONMENT
        )
        self._cleanup.callback(self._processes.shutdown, kill_workers=True)
        self._first_reply = self._processes.submit(int)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._cleanup.close()


def _initialize_worker(pickle_path: str) -> None:
    global _worker_function
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    sys.stdout = sys.stderr  # A transform may print, and the command's standard output may be JSON.
    _worker_function = pickle.loads(Path(pickle_path).read_bytes())


def _run_in_worker(batch: Any) -> Any:
    return _worker_function(batch)
