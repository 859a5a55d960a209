"""Keeps a vLLM server running within a SLURM job, and keeps the cluster's other users out of it.

    python -m ulysft.cluster.server_supervisor HOST PORT COMMAND...

vLLM's API key guards only some of its routes, and not the one that calls any method of its workers. So the server
listens on a Unix socket in a private folder, and this process relays to it only the connections that bring the key.
"""

import asyncio
import contextlib
import hmac
import os
import resource
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ulysft.errors import Failure, UserError, describe_error
from ulysft.log import ANY_RANK, logger
from ulysft.sampling.vllm_http import API_KEY_VARIABLE

# A server that exits this many times in a row before it is ready has a problem that a restart does not fix.
_MAX_FAILED_STARTS = 3
_POLL_SECONDS = 1.0
_HEADER_SECONDS = 30.0
_SHUTDOWN_SECONDS = 3.0
_CHUNK_BYTES = 2**16
_BACKLOG = 2048  # A step's requests all arrive at once.


class Relay:
    """Forwards a TCP connection to the server's socket, if the connection's first request has the API key."""

    def __init__(self, socket_path: Path, api_key: str) -> None:
        self._socket_path = socket_path
        self._authorization = f"Bearer {api_key}".encode()

    async def handle(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        connection_errors = (OSError, asyncio.IncompleteReadError, asyncio.LimitOverrunError)
        with contextlib.closing(writer), contextlib.suppress(*connection_errors):
            head = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), _HEADER_SECONDS)
            if not self._has_key(head):
                writer.write(_error_response("401 Unauthorized", "The API key is missing or wrong."))
                return
            try:
                server_reader, server_writer = await asyncio.open_unix_connection(self._socket_path)
            except OSError:
                writer.write(_error_response("503 Service Unavailable", "The server is still starting."))
                return
            server_writer.write(head)
            await asyncio.gather(_copy(reader, server_writer), _copy(server_reader, writer))

    def _has_key(self, head: bytes) -> bool:
        for line in head.split(b"\r\n")[1:]:
            name, _, value = line.partition(b":")
            if name.lower() == b"authorization":
                return hmac.compare_digest(value.strip(), self._authorization)
        return False


def _error_response(status: str, message: str) -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(message)}\r\nConnection: close\r\n\r\n{message}".encode()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Copy until one side closes, and then close the other. vLLM aborts a request whose connection closes."""
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while chunk := await reader.read(_CHUNK_BYTES):
            writer.write(chunk)
            await writer.drain()


async def _keep_running(command: Sequence[str], socket_path: Path) -> None:
    failed_starts = 0
    while True:
        status, was_ready = await _run_once(command, socket_path)
        failed_starts = 0 if was_ready else failed_starts + 1
        if failed_starts == _MAX_FAILED_STARTS:
            raise Failure(
                f"The sampling server exited {failed_starts} times before it was ready, last with status {status}.",
                "Its own error is earlier in this log. To change its flags, pass --server-arg to `ulysft slurm`.",
            )
        logger.warning(f"The sampling server exited with status {status}, and is started again.", extra=ANY_RANK)
        await asyncio.sleep(_POLL_SECONDS)


async def _run_once(command: Sequence[str], socket_path: Path) -> tuple[int, bool]:
    """Run the server until it exits. Return its exit status, and whether it ever accepted a connection."""
    socket_path.unlink(missing_ok=True)
    try:
        process = await asyncio.create_subprocess_exec(*command, f"--uds={socket_path}", process_group=0)
    except OSError as error:
        hint = "Pass the command that runs vLLM on the compute nodes to `ulysft slurm`, as --server-command."
        raise UserError(f"The sampling server cannot be started: {describe_error(error)}", hint) from None
    try:
        was_ready = False
        while process.returncode is None and not was_ready:
            await asyncio.sleep(_POLL_SECONDS)
            was_ready = await _accepts_connections(socket_path)
        return await process.wait(), was_ready
    finally:
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            os.killpg(process.pid, signal.SIGTERM)
            await asyncio.wait_for(process.wait(), _SHUTDOWN_SECONDS)
        with contextlib.suppress(ProcessLookupError):  # A worker that outlives the server would keep its GPU's memory.
            os.killpg(process.pid, signal.SIGKILL)


async def _accepts_connections(socket_path: Path) -> bool:
    try:
        _, writer = await asyncio.open_unix_connection(socket_path)
    except OSError:
        return False
    writer.close()
    return True


async def _supervise(host: str, port: int, command: Sequence[str], socket_path: Path) -> None:
    """Relay and restart until SIGTERM comes."""
    api_key = os.environ.get(API_KEY_VARIABLE)
    if not api_key:
        raise UserError(f"{API_KEY_VARIABLE} is not set.", "Let srun pass on the script's variables.")
    try:
        listener = await asyncio.start_server(Relay(socket_path, api_key).handle, host, port, backlog=_BACKLOG)
    except OSError as error:
        problem = f"The sampling server cannot listen at {host}:{port}: {describe_error(error)}"
        raise UserError(problem, "Set the environment variable SERVER_PORT to a free port.") from None
    running = asyncio.create_task(_keep_running(command, socket_path))
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, running.cancel)
    with contextlib.closing(listener), contextlib.suppress(asyncio.CancelledError):
        await running


def main(argv: Sequence[str]) -> int:
    host, port, *command = argv
    # SLURM sends this to every process of the job, to make the run save. The server inherits that it is ignored.
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))  # Each request takes two sockets here.
    # TMPDIR may be too long for the path of a socket, or on a file system that has none.
    with tempfile.TemporaryDirectory(prefix="ulysft-server-", dir="/tmp") as folder:
        try:
            asyncio.run(_supervise(host, int(port), command, Path(folder, "vllm.sock")))
        except Failure as error:
            logger.error(str(error), extra=ANY_RANK)
            return error.status
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
