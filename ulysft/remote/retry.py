"""Tells an outage from a lasting error, whichever client reports it, and sits it out."""

import re
import socket
import time
from collections.abc import Callable, Iterator
from email.utils import mktime_tz, parsedate_tz
from typing import Any, TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from ulysft.errors import UserError, brief
from ulysft.log import ANY_RANK, logger, waiting_for
from ulysft.redaction import public_url
from ulysft.units import format_duration

Result = TypeVar("Result")

# An outage is sat out for this many seconds, with pauses that double.
OUTAGE_SECONDS, FIRST_PAUSE = 120.0, 0.25
# At first contact, an address that leads to no server is likely a typing error, and gets only this many tries.
TRIES_AT_FIRST = 3
# A server that sends nothing for this many seconds has stalled, which counts as an outage.
READ_TIMEOUT = 20.0
# A server that says how long to wait is obeyed, up to so many seconds for one request.
LONGEST_WAIT = 3600.0
_LASTING = (FileNotFoundError, NotADirectoryError, PermissionError, IsADirectoryError, ImportError, ValueError)
_NETWORK = (ConnectionError, TimeoutError, socket.gaierror)


def retried(attempt: Callable[[], Result], name: str, *, first_contact: bool = False) -> Result:
    """Call `attempt` until it succeeds, and log each retry. `name` is what it reads, for the messages."""
    name = public_url(name)
    failures, attempting, paused, waited_as_asked = 0, 0.0, 0.0, 0.0

    def timed_attempt() -> Result:
        nonlocal attempting
        began = time.monotonic()
        try:
            with waiting_for(name):
                return attempt()
        finally:
            attempting += time.monotonic() - began

    def pause(state: RetryCallState) -> float:
        nonlocal failures, paused, waited_as_asked
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        if (asked := _asked_to_wait(error)) is not None:
            said = f"The server of {name} asks to wait {format_duration(asked)}"
            waited_as_asked += asked
            if waited_as_asked > LONGEST_WAIT:
                problem = f"{said}, which takes the wait beyond {format_duration(LONGEST_WAIT)}."
                raise UserError(problem, "Run again later.")
            logger.info(f"{said}.", extra=ANY_RANK)
            return asked
        failures += 1
        left = OUTAGE_SECONDS - attempting - paused
        if left <= 0 or (first_contact and _no_server(error) and failures >= TRIES_AT_FIRST):
            raise error
        logger.info(f"Cannot read {name}: {_reason(error)} Retrying for {format_duration(left)} more.", extra=ANY_RANK)
        seconds = min(FIRST_PAUSE * 2 ** (failures - 1), OUTAGE_SECONDS - paused)
        paused += seconds
        return seconds

    try:
        return Retrying(retry=retry_if_exception(may_pass), wait=pause)(timed_attempt)
    except Exception as error:  # each file system's client has errors of its own
        raise unreadable(name, error) from None


def may_pass(error: BaseException) -> bool:
    """By its causes too: fsspec turns every error at opening a URL into `FileNotFoundError`."""
    if isinstance(error, UserError) or not isinstance(error, Exception):
        return False
    if answer := _answer(error):
        return answer[0] in (408, 429) or answer[0] >= 500
    if re.search("Credentials|OfflineMode|Certificate|CertVerification|InvalidU", _kinds(error)):
        return False
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    return not isinstance(cause, _LASTING) or any(isinstance(one, _NETWORK) for one in _causes(error))


def is_outage(error: BaseException) -> bool:
    """For a call that can fail in many ways of its own: only if the server or the network is the cause."""
    return may_pass(error) and bool(_answer(error) or re.search("Connect|Timeout|Protocol|ReadError", _kinds(error)))


def status_of(error: BaseException) -> int | None:
    return answer[0] if (answer := _answer(error)) else None


def unreadable(name: str, error: BaseException) -> UserError:
    if isinstance(error, UserError):
        return error
    hint = "Check the address, your access to it and the network."
    if isinstance(error, ImportError):
        hint = "Install the package that it names; for S3, `pip install s3fs`."
    return UserError(f"Cannot read {public_url(name)}: {_reason(error)}", hint)


def _reason(error: BaseException) -> str:
    if any(isinstance(cause, TimeoutError) for cause in _causes(error)):
        return f"the server sent nothing for {format_duration(READ_TIMEOUT)}."
    return brief(error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _answer(error: BaseException) -> tuple[int, Any] | None:
    """The server's status and headers, where aiohttp and httpx keep them."""
    for one in _causes(error):
        response = getattr(one, "response", one)
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if isinstance(status, int):
            return status, getattr(response, "headers", None) or {}
    return None


def _asked_to_wait(error: BaseException) -> float | None:
    _, headers = answer if (answer := _answer(error)) else (0, {})
    after = headers.get("Retry-After", "").strip()
    if after.isdigit():
        return max(1.0, float(after))
    if date := parsedate_tz(after):
        return max(1.0, mktime_tz(date) - time.time() + 1)
    # The hub's form, "api";r=0;t=55, comes with every answer.
    if answer and answer[0] == 429 and (reset := re.search(r"\bt=(\d+)", headers.get("RateLimit", ""))):
        return float(reset[1]) + 1
    return None


def _no_server(error: BaseException) -> bool:
    return bool(re.search("ConnectionRefused|gaierror|Connect(Error|Timeout)|ClientConnector", _kinds(error)))


def _kinds(error: BaseException) -> str:
    """By name: the clients are optional, and slow to import."""
    return " ".join(type(one).__name__ for one in _causes(error))
