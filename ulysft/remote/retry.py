"""Retries a remote read during an outage, and waits for as long as a rate limit asks."""

import re
import time
from collections.abc import Callable
from email.utils import mktime_tz, parsedate_tz
from typing import TypeVar

from tenacity import RetryCallState, Retrying, retry_if_exception

from ulysft.errors import UserError, describe_error
from ulysft.log import ANY_RANK, logger, waiting_for
from ulysft.redaction import public_url
from ulysft.remote import error_types
from ulysft.units import format_duration

Result = TypeVar("Result")

# An outage is waited out for this many seconds.
OUTAGE_SECONDS = 120.0
# The first pause between tries takes this many seconds, and each later one is twice as long.
FIRST_PAUSE_SECONDS = 0.25
# A server that sends nothing for this many seconds has stalled, which counts as an outage.
READ_TIMEOUT = 20.0
# At first contact, an address that leads to no server is likely a typing error, and gets only this many tries.
_FIRST_CONTACT_TRIES = 3
# A server that says how long to wait is obeyed, up to this many seconds in all for one request.
_MAX_REQUESTED_WAIT = 3600.0


def call_with_retries(attempt: Callable[[], Result], name: str, *, first_contact: bool = False) -> Result:
    """Call `attempt` until it succeeds, and log each retry. If it cannot succeed, raise a `UserError`.

    `name` is what it reads, for the messages. `first_contact` says that this address has never answered yet.
    """
    name = public_url(name)
    policy = _RetryPolicy(name, first_contact)
    retrying = Retrying(retry=retry_if_exception(error_types.is_transient), wait=policy.next_pause)
    try:
        return retrying(policy.run_attempt, attempt)
    except Exception as error:  # Each file system's client has its own error types.
        raise unreadable_error(name, error) from None


def unreadable_error(name: str, error: BaseException) -> UserError:
    """Turn a client's error in reading `name` into an error for the user."""
    if isinstance(error, UserError):
        return error
    hint = "Check the address, your access rights and the network connection."
    if isinstance(error, ImportError):
        hint = "Install the missing package. For S3, run `pip install s3fs`."
    return UserError(f"Cannot read {public_url(name)}: {_describe(error)}", hint)


class _RetryPolicy:
    """Keeps account of the time that one request has taken, and decides how long to pause before its next try."""

    def __init__(self, name: str, first_contact: bool) -> None:
        self._name = name
        self._first_contact = first_contact
        self._failures = 0
        self._seconds_in_attempts = 0.0
        self._seconds_paused = 0.0
        self._seconds_requested = 0.0  # The waits that the server asks for do not count as an outage.

    def run_attempt(self, attempt: Callable[[], Result]) -> Result:
        started_at = time.monotonic()
        try:
            with waiting_for(self._name):
                return attempt()
        finally:
            self._seconds_in_attempts += time.monotonic() - started_at

    def next_pause(self, state: RetryCallState) -> float:
        """Return the seconds to pause after a failed attempt, or raise an error if it is time to give up."""
        error = state.outcome.exception() if state.outcome else None
        assert error is not None
        requested_seconds = _requested_wait(error)
        if requested_seconds is not None:
            return self._obey_server(requested_seconds)
        return self._back_off(error)

    def _obey_server(self, seconds: float) -> float:
        request = f"The server of {self._name} asks to wait {format_duration(seconds)}"
        self._seconds_requested += seconds
        if self._seconds_requested > _MAX_REQUESTED_WAIT:
            problem = (
                f"{request}, which would bring the total wait to more than {format_duration(_MAX_REQUESTED_WAIT)}."
            )
            raise UserError(problem, "Run the same command again later.")
        logger.info(f"{request}.", extra=ANY_RANK)
        return seconds

    def _back_off(self, error: BaseException) -> float:
        self._failures += 1
        seconds_left = OUTAGE_SECONDS - self._seconds_in_attempts - self._seconds_paused
        may_be_mistyped = self._first_contact and error_types.reached_no_server(error)
        if seconds_left <= 0 or (may_be_mistyped and self._failures >= _FIRST_CONTACT_TRIES):
            raise error
        message = (
            f"Cannot read {self._name}: {_describe(error)} Retrying for up to {format_duration(seconds_left)} more."
        )
        logger.info(message, extra=ANY_RANK)
        pause = min(FIRST_PAUSE_SECONDS * 2 ** (self._failures - 1), OUTAGE_SECONDS - self._seconds_paused)
        self._seconds_paused += pause
        return pause


def _describe(error: BaseException) -> str:
    if error_types.is_caused_by(error, (TimeoutError,)):
        return f"the server sent nothing for {format_duration(READ_TIMEOUT)}."
    return describe_error(error_types.unwrap_fsspec(error))


def _requested_wait(error: BaseException) -> float | None:
    """Return the seconds that the server's response asks us to wait, or None if it does not say."""
    response = error_types.http_response(error)
    if response is None:
        return None
    retry_after = response.headers.get("Retry-After", "").strip()  # This is either seconds or a date.
    if retry_after.isdigit():
        return max(1.0, float(retry_after))
    if date := parsedate_tz(retry_after):
        return max(1.0, mktime_tz(date) - time.time() + 1)
    # The Hub sends a header such as `RateLimit: "api";r=0;t=55` with every response, so it counts only with a 429.
    reset = re.search(r"\bt=(\d+)", response.headers.get("RateLimit", ""))
    if reset and response.status == error_types.TOO_MANY_REQUESTS:
        return float(reset[1]) + 1
    return None
