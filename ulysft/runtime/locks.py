"""Locks that end with the process that holds them, on file systems with `flock` and without."""

import contextlib
import errno
import fcntl
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ulysft.log import ANY_RANK, REMIND_EVERY, logger

# Without flock, the holder rewrites a file this often, and one that stays the same for a whole lease is a dead job's.
RENEWAL, LEASE = 1.0, 30.0
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class Taken(Exception):
    """A live process holds the lock."""


def flock(descriptor: int, kind: int) -> bool:
    """False if the file system has no such locks."""
    try:
        fcntl.flock(descriptor, kind)
    except BlockingIOError:
        raise Taken from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
        return False
    return True


@contextlib.contextmanager
def locked(path: Path, waiting: str | None = None) -> Iterator[None]:
    """If the lock is taken, wait for it and log `waiting` every minute. Without `waiting`, raise `Taken` instead."""
    next_reminder = time.monotonic() + 1
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(path.open("ab"))
        while True:
            try:
                if not flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB):
                    stack.enter_context(_leased(path.with_name(f"{path.name}.lease")))
                break
            except Taken:
                if waiting is None:
                    raise
                if waiting and time.monotonic() > next_reminder:
                    logger.info(waiting, extra=ANY_RANK)
                    next_reminder = time.monotonic() + REMIND_EVERY
                time.sleep(0.1)
        yield


def repeat(work: Callable[[], object], seconds: float) -> threading.Event:
    """In a thread, until the event is set."""
    done = threading.Event()

    def turn() -> None:
        while not done.wait(seconds):
            with contextlib.suppress(OSError):
                work()

    threading.Thread(target=turn, name="renewal", daemon=True).start()
    return done


@contextlib.contextmanager
def _leased(path: Path) -> Iterator[None]:
    owner, using = os.urandom(8).hex().encode(), threading.Lock()
    while True:
        try:
            file = path.open("xb", buffering=0)
            break
        except FileExistsError:
            _outwait(path)

    def renew() -> None:
        with using:
            if not file.closed:
                os.pwrite(file.fileno(), owner + os.urandom(8).hex().encode(), 0)
                os.fsync(file.fileno())

    with file:
        renew()
        done = repeat(renew, RENEWAL)
        try:
            yield
        finally:
            done.set()
            with using, contextlib.suppress(OSError):
                file.close()
                if path.read_bytes().startswith(owner):
                    path.unlink()


def _outwait(path: Path) -> None:
    """The lease is watched, and not dated, so that the nodes' clocks need not agree."""
    with contextlib.suppress(FileNotFoundError):
        seen, began, said = path.read_bytes(), time.monotonic(), False
        while (waited := time.monotonic() - began) < LEASE:
            time.sleep(RENEWAL / 4)
            if path.read_bytes() != seen:
                raise Taken
            if waited > 3 * RENEWAL and not said:
                said = True
                logger.info(f"A killed job seems to have left {path}. It runs out in {LEASE:g} s.", extra=ANY_RANK)
        # Of several that have waited, one has its own lease there by now. Only a rename shows which we would remove.
        removed = path.rename(path.with_name(f"{path.name}-{os.urandom(4).hex()}"))
        removed.unlink() if removed.read_bytes() == seen else removed.rename(path)
