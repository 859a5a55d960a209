"""Messages for the user. They go to standard error through the `ulysft` logger, and only from the first rank."""

import logging
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from ulysft.redaction import redact
from ulysft.topology import Launch
from ulysft.units import format_duration

ANY_RANK: dict[str, object] = {"any_rank": True}  # as `extra`, for what only this rank knows
REMIND_EVERY = 60.0  # seconds


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is now: notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(getattr(record, "prefix", level) + record.getMessage(), file=sys.stderr, flush=True)


def _remove_secrets(record: logging.LogRecord) -> bool:
    """This is a filter of the logger, so that a program's own handlers get no secret either."""
    record.msg, record.args = redact(record.getMessage()), ()
    return True


@contextmanager
def waiting_for(what: str) -> Iterator[None]:
    """Log a line every minute for as long as the enclosed code runs, so that a long wait is not silent."""
    done, began = threading.Event(), time.monotonic()

    def remind() -> None:
        while not done.wait(REMIND_EVERY):
            logger.info(f"Still waiting for {what}, after {format_duration(time.monotonic() - began)}.", extra=ANY_RANK)

    threading.Thread(target=remind, name="reminder", daemon=True).start()
    try:
        yield
    finally:
        done.set()


logger = logging.getLogger("ulysft")
logger.setLevel(logger.level or logging.INFO)
logger.addFilter(lambda record: hasattr(record, "any_rank") or Launch.from_environment().rank == 0)
logger.addFilter(_remove_secrets)
logger.addHandler(_StandardError())
logger.propagate = False
