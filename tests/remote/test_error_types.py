"""Which of the clients' errors are retried. The errors are made by hand, and nothing is sent."""

import importlib
import socket
import ssl
from types import SimpleNamespace

import aiohttp
import pytest
from huggingface_hub.errors import OfflineModeIsEnabled

from ulysft.errors import UserError
from ulysft.remote import error_types
from ulysft.remote.error_types import is_outage, is_transient, reached_no_server


def caused(error, cause):
    error.__cause__ = cause
    return error


def answered(status):
    error = OSError()
    error.response = SimpleNamespace(status_code=status, headers={})
    return error


class ConnectTimeoutInName(Exception):
    pass


@pytest.mark.parametrize(
    ("error", "transient", "outage", "no_server"),
    [
        (answered(503), True, True, False),
        (answered(429), True, True, False),
        (answered(403), False, False, False),
        (caused(FileNotFoundError(), aiohttp.ClientResponseError(None, (), status=408)), True, True, False),
        (caused(FileNotFoundError(), aiohttp.ClientResponseError(None, (), status=404)), False, False, False),
        (caused(FileNotFoundError(), aiohttp.ClientConnectorError(None, socket.gaierror())), True, True, True),
        (caused(FileNotFoundError(), aiohttp.InvalidURL("http://")), False, False, False),
        (caused(ValueError(), ConnectionRefusedError()), True, True, True),
        (caused(ConnectionError(), ssl.SSLCertVerificationError()), False, False, False),
        (aiohttp.SocketTimeoutError(), True, True, False),
        (OfflineModeIsEnabled(), False, False, False),
        (FileNotFoundError(), False, False, False),
        (UserError(), False, False, False),
        (KeyboardInterrupt(), False, False, False),
        (ConnectTimeoutInName(), True, False, False),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, BaseException) else None,
)
def test_an_error_is_judged_by_its_type_status_and_causes(error, transient, outage, no_server):
    assert (is_transient(error), is_outage(error), reached_no_server(error)) == (transient, outage, no_server)


@pytest.mark.parametrize("table", [error_types._MISCONFIGURED, error_types._CONNECTION_FAILED, error_types._NO_SERVER])
def test_the_installed_clients_have_each_listed_class(table):
    for module_name, class_names in table.items():
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            continue
        assert all(issubclass(getattr(module, name), Exception) for name in class_names)
