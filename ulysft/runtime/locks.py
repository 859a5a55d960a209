"""File locks that end with the process that holds them, on file systems with `flock` and without.

Without `flock`, a lock is a lease: a file that its holder keeps rewriting, and that others may take over once it has
stopped changing. `filelock.SoftFileLease` works alike, but as of version 4.7 it does not suit us:

- It never takes over an empty file, which a holder leaves if it is killed just after creating it.
- It takes over immediately if the holder has our host name and its process id is not running here. Two nodes whose
  containers share a host name could so take a live job's lock.
- It cannot report that the holder is alive, so each refusal would take as long as a full lease.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ulysft.log import ANY_RANK, REMINDER_SECONDS, logger

# The holder of a lease rewrites its file at this interval.
LEASE_RENEWAL_SECONDS = 1.0
# A lease whose file has not changed for this many seconds belongs to a dead job.
LEASE_SECONDS = 30.0

_POLL_SECONDS = 0.1
_FIRST_REMINDER_SECONDS = 1.0
_FLOCK_UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


class LockTaken(Exception):
    """A live process holds the lock."""


@contextlib.contextmanager
def locked(path: Path, waiting: str | None = None) -> Iterator[None]:
    """Hold an exclusive lock on `path`.

    If another process holds it, wait, and log the message `waiting` every minute unless that is empty. Without
    `waiting`, raise `LockTaken` instead.
    """
    next_reminder = time.monotonic() + _FIRST_REMINDER_SECONDS
    with path.open("ab") as file, contextlib.ExitStack() as lease:
        while True:
            try:
                has_flock = flock(file.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not has_flock:
                    lease.enter_context(_holding_lease(path.with_name(f"{path.name}.lease")))
                break
            except LockTaken:
                if waiting is None:
                    raise
                if waiting and time.monotonic() > next_reminder:
                    logger.info(waiting, extra=ANY_RANK)
                    next_reminder = time.monotonic() + REMINDER_SECONDS
                time.sleep(_POLL_SECONDS)
        yield


def flock(descriptor: int, operation: int) -> bool:
    """Call `fcntl.flock`. Return False if the file system has no such locks. Raise `LockTaken` if it would block."""
    try:
        fcntl.flock(descriptor, operation)
    except BlockingIOError:
        raise LockTaken from None
    except OSError as error:
        if error.errno not in _FLOCK_UNSUPPORTED:
            raise
        return False
    return True


def repeat_in_background(work: Callable[[], object], seconds: float) -> threading.Event:
    """Call `work` every `seconds` in a thread, ignoring any `OSError`, until the returned event is set."""
    stopped = threading.Event()

    def loop() -> None:
        while not stopped.wait(seconds):
            with contextlib.suppress(OSError):
                work()

    threading.Thread(target=loop, name="renewal", daemon=True).start()
    return stopped


@contextlib.contextmanager
def _holding_lease(path: Path) -> Iterator[None]:
    """Create the lease file, and keep renewing it. Raise `LockTaken` if a live process has it."""
    while True:
        try:
            file = path.open("xb", buffering=0)
            break
        except FileExistsError:
            _remove_when_expired(path)
    owner_id = secrets.token_hex(8).encode()
    file_in_use = threading.Lock()  # This keeps the file from being closed during a renewal.

    def renew() -> None:
        with file_in_use:
            if not file.closed:
                os.pwrite(file.fileno(), owner_id + secrets.token_hex(8).encode(), 0)
                os.fsync(file.fileno())

    with file:
        renew()
        stop_renewing = repeat_in_background(renew, LEASE_RENEWAL_SECONDS)
        try:
            yield
        finally:
            stop_renewing.set()
            with file_in_use, contextlib.suppress(OSError):
                file.close()
                if path.read_bytes().startswith(owner_id):  # Another job may have taken over while this one was frozen.
                    path.unlink()


def _remove_when_expired(path: Path) -> None:
    """Watch another process's lease, and remove it once it has expired. Raise `LockTaken` as soon as it is renewed.

    This watches the file's content rather than its date, so that the nodes' clocks need not agree.
    """
    with contextlib.suppress(FileNotFoundError):  # Its holder has released it.
        content = path.read_bytes()
        started_at = time.monotonic()
        has_logged = False
        while (seconds_waited := time.monotonic() - started_at) < LEASE_SECONDS:
            time.sleep(LEASE_RENEWAL_SECONDS / 4)
            if path.read_bytes() != content:
                raise LockTaken
            if seconds_waited > 3 * LEASE_RENEWAL_SECONDS and not has_logged:
                has_logged = True
                logger.info(
                    f"A killed job seems to have left the lock {path} behind. "
                    f"Waiting up to {LEASE_SECONDS:g} seconds for the lock to expire.",
                    extra=ANY_RANK,
                )

        # If several jobs have waited, another may have its own lease there by now. Only after a rename can we be sure
        # which file we are about to remove.
        renamed = path.rename(path.with_name(f"{path.name}-{secrets.token_hex(4)}"))
        if renamed.read_bytes() == content:
            renamed.unlink()
        else:
            renamed.rename(path)
