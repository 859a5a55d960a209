"""Runs one function over many batches on every core, and gives the results in order.

Threads begin at once: the tokenizer lets go of the interpreter's lock. Parsing and templates do not, so work that has
lasted a while moves to processes. They are loky's: a fork would inherit the locks of NCCL's threads, and
`multiprocessing` would run the user's script again.
"""

import os
import pickle
import signal
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, TypeVar

import psutil
from loky import ProcessPoolExecutor

from ulysft.errors import Failure
from ulysft.runtime.host import end_with_parent, usable_cores

Batch = TypeVar("Batch")
Result = TypeVar("Result")

PROCESSES_AFTER_SECONDS = 5.0
BYTES_FOR_A_PROCESS = 2**30
BYTES_IN_FLIGHT = 2**27
# Loky would otherwise restart a worker that has grown by 300 MB, as one does on a long document.
_ENVIRONMENT = {"LOKY_MAX_MEMORY_LEAK_SIZE": str(2**60), "TOKENIZERS_PARALLELISM": "false", "PYTHONSAFEPATH": "1"}
_work: Any = None  # in a worker


def map_in_order(
    work: Callable[[Batch], Result], batches: Iterable[Batch], size: Callable[[Batch], int], *, processes: bool = True
) -> Generator[tuple[Batch, Result], None, None]:
    cores, began = len(usable_cores()), time.monotonic()
    waiting: deque[tuple[Batch, int, Future[Result]]] = deque()
    threads, pool, started, stack = ThreadPoolExecutor(cores + 1), None, Future[int](), ExitStack()
    if processes:  # or loky's resource trackers would import a tokenize.py of the user's from the working folder
        os.putenv("PYTHONSAFEPATH", "1")
        stack.callback(os.putenv, "PYTHONSAFEPATH", os.environ.get("PYTHONSAFEPATH", ""))
    try:
        for batch in batches:
            ready = started.done() and not started.exception()  # until then, threads do the work
            future = pool.submit(_run, batch) if pool and ready else threads.submit(work, batch)
            waiting.append((batch, size(batch), future))
            while len(waiting) > 2 * cores + 1 or sum(bytes_ for _, bytes_, _ in waiting) > BYTES_IN_FLIGHT:
                done, _, future = waiting.popleft()
                yield done, future.result()
            if processes and time.monotonic() - began >= PROCESSES_AFTER_SECONDS:
                processes, count = False, min(cores, psutil.virtual_memory().available // (2 * BYTES_FOR_A_PROCESS))
                if count > 1:
                    # In a file: a tokenizer overfills loky's pipe, and we would wait for each worker's imports in turn.
                    file = stack.enter_context(NamedTemporaryFile(prefix="ulysft-", buffering=0))  # noqa: SIM115
                    pickle.dump(work, file)
                    pool = ProcessPoolExecutor(count, initializer=_begin, initargs=(file.name,), env=_ENVIRONMENT)
                    stack.callback(pool.shutdown, kill_workers=True)
                    started = pool.submit(int)
        for done, _, future in waiting:
            yield done, future.result()
    except BrokenExecutor:
        hint = "If it ran out of memory, give the job more memory or fewer cores."
        raise Failure("A tokenizing process has died.", hint) from None
    finally:
        threads.shutdown(cancel_futures=True)
        stack.close()


def _begin(path: str) -> None:
    global _work
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    _work = pickle.loads(Path(path).read_bytes())


def _run(batch: Any) -> Any:
    return _work(batch)
