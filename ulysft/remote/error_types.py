"""Classifies the errors of the clients that read remote files, by exception type and by HTTP status.

Clients wrap each other's errors, so an error is judged together with the chain of errors that caused it.
"""

import socket
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from ulysft.errors import UserError

# Exception classes, by the module that defines them. They are given by name because the clients are optional, and slow
# to import. A client that has not been imported cannot have raised anything.
_ErrorTable = dict[str, tuple[str, ...]]

# No retry helps with these: missing credentials, offline mode, a bad certificate or a malformed URL.
_MISCONFIGURED: _ErrorTable = {
    "aiohttp": ("InvalidURL", "ClientConnectorCertificateError"),
    "aiohttp.http_exceptions": ("InvalidURLError",),
    "botocore.exceptions": ("NoCredentialsError", "PartialCredentialsError"),
    "google.auth.exceptions": ("DefaultCredentialsError",),
    "http.client": ("InvalidURL",),
    "httpx": ("InvalidURL",),
    "httpx2": ("InvalidURL",),
    "huggingface_hub.errors": ("OfflineModeIsEnabled",),
    "requests.exceptions": ("InvalidURL",),
    "ssl": ("SSLCertVerificationError",),
    "urllib3.util.ssl_match_hostname": ("CertificateError",),
}
# The connection could not be made, broke, or timed out.
_CONNECTION_FAILED: _ErrorTable = {
    "builtins": ("ConnectionError", "TimeoutError"),
    "aiohttp": ("ClientConnectionError",),
    "botocore.exceptions": ("ConnectionError", "ConnectionClosedError", "ReadTimeoutError", "IncompleteReadError"),
    "httpx": ("ConnectError", "ReadError", "TimeoutException", "ProtocolError", "UnsupportedProtocol"),
    "httpx2": ("ConnectError", "ReadError", "TimeoutException", "ProtocolError", "UnsupportedProtocol"),
    "requests.exceptions": ("ConnectionError", "Timeout"),
    "urllib3.exceptions": ("ProtocolError", "TimeoutError"),
}
# No server accepted a connection at the address.
_NO_SERVER: _ErrorTable = {
    "builtins": ("ConnectionRefusedError",),
    "socket": ("gaierror",),
    "aiohttp": ("ClientConnectorError",),
    "botocore.exceptions": ("ConnectTimeoutError",),
    "httpx": ("ConnectError", "ConnectTimeout"),
    "httpx2": ("ConnectError", "ConnectTimeout"),
    "requests.exceptions": ("ConnectTimeout",),
    "urllib3.exceptions": ("ConnectTimeoutError",),
}
# These are permanent, unless one of the network errors below has caused them.
_PERMANENT = (FileNotFoundError, NotADirectoryError, PermissionError, IsADirectoryError, ImportError, ValueError)
_NETWORK = (ConnectionError, TimeoutError, socket.gaierror)

_REQUEST_TIMEOUT = 408
TOO_MANY_REQUESTS = 429
_FIRST_SERVER_ERROR = 500


class HttpResponse(NamedTuple):
    status: int
    headers: Any


def is_transient(error: BaseException) -> bool:
    """Whether another try could succeed. An error of an unknown type is assumed to be transient."""
    if isinstance(error, UserError) or not isinstance(error, Exception):
        return False
    if response := http_response(error):
        return response.status in (_REQUEST_TIMEOUT, TOO_MANY_REQUESTS) or response.status >= _FIRST_SERVER_ERROR
    if is_caused_by(error, _imported_types(_MISCONFIGURED)):
        return False
    return is_caused_by(error, _NETWORK) or not isinstance(unwrap_fsspec(error), _PERMANENT)


def is_outage(error: BaseException) -> bool:
    """Whether the error is transient, and known to come from the server or the network.

    Use this instead of `is_transient` around a call that can fail for many other reasons.
    """
    if not is_transient(error):
        return False
    return http_response(error) is not None or is_caused_by(error, _imported_types(_CONNECTION_FAILED))


def reached_no_server(error: BaseException) -> bool:
    return is_caused_by(error, _imported_types(_NO_SERVER))


def http_response(error: BaseException) -> HttpResponse | None:
    """Return the status and headers of the server's response, if the error was caused by one."""
    for cause in _cause_chain(error):
        # httpx attaches a response that has a `status_code`, whereas aiohttp puts a `status` on the error itself.
        response = getattr(cause, "response", cause)
        status = getattr(response, "status_code", None) or getattr(response, "status", None)
        if isinstance(status, int):
            return HttpResponse(status, getattr(response, "headers", None) or {})
    return None


def is_caused_by(error: BaseException, error_types: tuple[type[BaseException], ...]) -> bool:
    """Whether the error, or any error that led to it, has one of these types."""
    return any(isinstance(cause, error_types) for cause in _cause_chain(error))


def unwrap_fsspec(error: BaseException) -> BaseException:
    """Return the original error. fsspec turns every error in opening a URL into a `FileNotFoundError`."""
    if isinstance(error, FileNotFoundError) and error.__cause__:
        return error.__cause__
    return error


def _cause_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the error and those that led to it, as a traceback would show them."""
    while error is not None:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _imported_types(table: _ErrorTable) -> tuple[type[BaseException], ...]:
    """Return the table's classes whose modules have been imported."""
    error_types = []
    for module_name, class_names in table.items():
        module = sys.modules.get(module_name)
        error_types += [getattr(module, name) for name in class_names if hasattr(module, name)]
    return tuple(error_types)
