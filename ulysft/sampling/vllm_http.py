"""Makes HTTP calls to a vLLM server or one like it, and tells the failures that a retry can fix from the others."""

import base64
import json
import os
from http import HTTPStatus
from typing import Any, Self
from urllib.parse import unquote, urlsplit

import aiohttp

from ulysft.errors import UserError, describe_error
from ulysft.redaction import public_url
from ulysft.remote import error_types

API_KEY_VARIABLE = "VLLM_API_KEY"

_CONNECT_SECONDS = 20.0
_MAX_MESSAGE_CHARACTERS = 500
# vLLM answers 503 while it is paused or its engine is dead. The others come from a proxy in front of it.
_TRANSIENT_STATUSES = (
    HTTPStatus.REQUEST_TIMEOUT,
    HTTPStatus.TOO_MANY_REQUESTS,
    HTTPStatus.BAD_GATEWAY,
    HTTPStatus.SERVICE_UNAVAILABLE,
    HTTPStatus.GATEWAY_TIMEOUT,
)


class Interrupted(Exception):
    """The server is down, or no longer has the policy. Loading the policy and asking again may succeed."""


class Refused(UserError):
    """A working server has answered with an error, and would do so again."""

    def __init__(self, server_name: str, path: str, http_status: int, message: str) -> None:
        super().__init__(
            f"{server_name} answered {path} with HTTP status {http_status}: {message.rstrip('.')}.",
            "The server's log may say more.",
        )
        self.http_status = http_status
        self.message = message


class VllmClient:
    """The connection to one server. Calls are made inside `async with`, which can be entered again afterwards.

    `kind` is what messages call the server, and `key_variable` is the environment variable that has its API key.
    """

    def __init__(self, url: str, kind: str = "vLLM server", key_variable: str = API_KEY_VARIABLE) -> None:
        # OpenAI's clients take a URL that ends in /v1, but some of the routes that we call are outside that prefix.
        self._url = public_url(url).rstrip("/").removesuffix("/v1")
        self._headers = _authorization_headers(url, key_variable)
        self._kind = kind
        self._key_variable = key_variable
        self.name = f"The {kind} at {self._url}"  # This begins a sentence.

    async def __aenter__(self) -> Self:
        # Each call has its own connection, because the server may close an idle one just as we use it again.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        # Loading weights and sampling can take any time, so the caller decides when the server has stalled.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS)
        self._session = aiohttp.ClientSession(connector=connector, timeout=timeout, headers=self._headers)
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> dict[str, Any]:
        """Return the JSON object with which the server answers."""
        return self._parse(path, await self._call("GET", path))

    async def post(self, path: str, body: dict[str, Any]) -> dict[str, Any]:
        """Return the JSON object with which the server answers."""
        return self._parse(path, await self._call("POST", path, body))

    async def command(self, path: str, body: dict[str, Any] | None = None) -> None:
        """Post to a route whose answer says nothing beyond its status."""
        await self._call("POST", path, body)

    async def check_health(self) -> None:
        """Raise `Interrupted` if the server is down, or if its engine has died."""
        status, _ = await self._send("GET", "/health")
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            raise Interrupted(f"/health gives HTTP status {status}.")

    async def _call(self, method: str, path: str, body: dict[str, Any] | None = None) -> bytes:
        status, content = await self._send(method, path, body)
        if status == HTTPStatus.OK:
            return content
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            problem = "rejects the credentials" if self._headers else "requires an API key"
            hint = f"Set the environment variable {self._key_variable} to the key that the server was started with."
            raise UserError(f"{self.name} {problem}.", hint)
        if self._headers:  # A server or a proxy may quote the request's headers in its error.
            content = content.replace(self._headers["Authorization"].partition(" ")[2].encode(), b"***")
        message = _error_message(content)
        if status in _TRANSIENT_STATUSES:
            raise Interrupted(f"{path} gives HTTP status {status}: {message.rstrip('.')}.")
        if status == HTTPStatus.INTERNAL_SERVER_ERROR:
            await self.check_health()  # vLLM gives 500 both for a bad adapter and for an engine that has just died.
        raise Refused(self.name, path, status, message)

    async def _send(self, method: str, path: str, body: dict[str, Any] | None = None) -> tuple[int, bytes]:
        try:
            async with self._session.request(method, self._url + path, json=body, allow_redirects=False) as response:
                return response.status, await response.read()
        except (aiohttp.ClientError, OSError) as error:
            if error_types.is_transient(error):
                raise Interrupted(describe_error(error)) from None
            problem = f"{self.name} cannot be reached: {describe_error(error)}"
            raise UserError(problem, "Check the URL in sampling.server.") from None

    def _parse(self, path: str, content: bytes) -> dict[str, Any]:
        try:
            return dict(json.loads(content))
        except (ValueError, TypeError):
            problem = f"{self.name} answered {path} with something other than a JSON object."
            raise UserError(problem, f"Check that sampling.server is the URL of a {self._kind}.") from None


def _authorization_headers(url: str, key_variable: str) -> dict[str, str]:
    """Send the API key, or else the URL's user and password, which a proxy in front of the server may ask for."""
    api_key = os.environ.get(key_variable)
    parts = urlsplit(url)
    if api_key and parts.username is not None:
        raise UserError(
            f"sampling.server has a user name in its URL, and {key_variable} is set too, but a request can carry "
            "only one of them.",
            "Remove one of the two.",
        )
    if api_key:
        if not api_key.isprintable():
            raise UserError(f"{key_variable} contains a line break or another control character.", "Remove it.")
        return {"Authorization": f"Bearer {api_key}"}
    if parts.username is not None:
        credentials = unquote(f"{parts.username}:{parts.password or ''}")
        return {"Authorization": f"Basic {base64.b64encode(credentials.encode()).decode()}"}
    return {}


def _error_message(content: bytes) -> str:
    """Return the message in an error's body. vLLM nests it in `error`, and FastAPI's own errors have a `detail`."""
    try:
        body = json.loads(content)
        error = body.get("error") or body["detail"]
        message = str(error["message"] if isinstance(error, dict) else error)
    except (ValueError, KeyError, AttributeError):
        message = content.decode(errors="replace")
    return " ".join(message.split())[:_MAX_MESSAGE_CHARACTERS] or "no message"
