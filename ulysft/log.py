"""Messages for the user. They go to standard error through the `ulysft` logger, and by default only from rank 0.

Two keys of a logging call's `extra` are read: `ANY_RANK` below, and `prefix`, which replaces "warning: " or "error: ".
"""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ulysft.redaction import redact
from ulysft.topology import Launch
from ulysft.units import format_duration

# Pass this as `extra` to log something that only this rank knows.
ANY_RANK: dict[str, object] = {"any_rank": True}
# The seconds between two reminders of a long wait.
REMINDER_SECONDS = 60.0
PROGRESS_SECONDS = 30.0


class _StderrHandler(logging.Handler):
    """Writes to whatever `sys.stderr` is at the time, because notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level_prefix = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        prefix = getattr(record, "prefix", level_prefix)
        print(prefix + record.getMessage(), file=sys.stderr, flush=True)


def _is_for_this_rank(record: logging.LogRecord) -> bool:
    return hasattr(record, "any_rank") or Launch.from_environment().rank == 0


def _remove_secrets(record: logging.LogRecord) -> bool:
    """Redact a record's URLs. This filters the logger and not our handler, so a program's handlers get no secret."""
    record.msg = redact(record.getMessage())
    record.args = ()
    return True


logger = logging.getLogger("ulysft")
logger.setLevel(logger.level or logging.INFO)  # A level that the program has already set stays.
logger.addFilter(_is_for_this_rank)
logger.addFilter(_remove_secrets)
logger.addHandler(_StderrHandler())
logger.propagate = False


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Log a line every minute for as long as the enclosed code runs, so that a long wait is not silent."""
    finished = threading.Event()
    start_time = time.monotonic()

    def remind() -> None:
        while not finished.wait(REMINDER_SECONDS):
            elapsed = format_duration(time.monotonic() - start_time)
            logger.info(f"Still waiting for {what}, after {elapsed}.", extra=ANY_RANK)

    threading.Thread(target=remind, name="reminder", daemon=True).start()
    try:
        yield
    finally:
        finished.set()


class ProgressLog:
    """Logs now and then how many of `total` units are done, and how long the rest will take."""

    def __init__(self, unit: str, total: int, *, done: int = 0) -> None:
        self._unit = unit
        self._total = total
        self._done = self._done_at_start = done
        self._started_at = self._logged_at = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        now = time.monotonic()
        if now - self._logged_at >= PROGRESS_SECONDS:
            seconds_left = (now - self._started_at) / (self._done - self._done_at_start) * (self._total - self._done)
            logger.info(f"{self._unit} {self._done:,}/{self._total:,}  {format_duration(seconds_left)} left")
            self._logged_at = now
