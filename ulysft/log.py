"""Messages for the user. They go to standard error through the `ulysft` logger, and only from the first rank."""

import logging
import sys

from ulysft.topology import Launch

ANY_RANK: dict[str, object] = {"any_rank": True}  # as `extra`, for what only this rank knows


class _StandardError(logging.Handler):
    """Writes to whatever `sys.stderr` is now: notebooks and tests replace it."""

    def emit(self, record: logging.LogRecord) -> None:
        level = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        print(getattr(record, "prefix", level) + record.getMessage(), file=sys.stderr, flush=True)


logger = logging.getLogger("ulysft")
logger.setLevel(logger.level or logging.INFO)
logger.addFilter(lambda record: hasattr(record, "any_rank") or Launch.from_environment().rank == 0)
logger.addHandler(_StandardError())
logger.propagate = False
