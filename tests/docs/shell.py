"""A shell in which the manual's commands run as they are written, but start quickly.

In this shell, `ulysft` and `python` hand their arguments to a server that has already done the slow imports. The server
forks, and runs the real command with the caller's folder, environment and standard streams.
"""

import json
import multiprocessing
import os
import runpy
import shutil
import socket
import subprocess
import sys
from pathlib import Path

from tests.support import ranks

_CLIENT = """#!{python} -IS
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    socket.send_fds(server, [b"."], [0, 1, 2])
    server.sendall(json.dumps([sys.argv, os.getcwd(), dict(os.environ)]).encode() + b"\\n")
    sys.exit(int(server.makefile().readline()))
"""


class Shell:
    def __init__(self, folder):
        """Start the server. `folder` takes the place of a virtual environment, and gets a bin/ with the clients."""
        self.environment_folder = folder
        address = f"\0ulysft-manual-{os.getpid()}"  # An abstract address, since a path may be too long for a socket.
        self._listener = socket.create_server(address, family=socket.AF_UNIX)
        self._server = ranks.Job(1, _serve, self._listener)
        client = _CLIENT.format(python=sys.executable, address=address)
        # The tests run in an environment that is installed already, so `make` must not install another.
        make = f'#!/bin/sh\nexec {shutil.which("make")} --old-file=.venv/installed VENV=.venv "$@"\n'
        (folder / "bin").mkdir()
        for name, program in {"ulysft": client, "python": client, "make": make, "activate": ""}.items():
            (folder / "bin" / name).write_text(program)
            (folder / "bin" / name).chmod(0o755)

    def run(self, commands, folder, **environment):
        path = os.pathsep.join(
            [str(self.environment_folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]
        )
        ended = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", commands],
            cwd=folder,
            env=os.environ | environment | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=400,
        )
        assert ended.returncode == 0, f"These commands ended with {ended.returncode}:\n{commands}\n{ended.stdout}"
        return ended.stdout

    def close(self):
        self._server.processes[0].kill()
        self._server.wait()
        self._listener.close()


def _serve(listener):
    while True:
        connection, _ = listener.accept()
        with connection:
            _, streams, _, _ = socket.recv_fds(connection, 1, 3)
            request = json.loads(connection.makefile().readline())
            command = multiprocessing.get_context("fork").Process(target=_run_command, args=(streams, *request))
            command.start()
            for stream in streams:
                os.close(stream)
            command.join()
            connection.sendall(f"{command.exitcode}\n".encode())


def _run_command(streams, argv, folder, environment):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
    sys.stdout = os.fdopen(1, "w", closefd=False)  # The old object takes the new stream for a seekable file.
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    if Path(argv[0]).name == "ulysft":
        ranks.command(argv[1:])
    elif argv[1].startswith("-"):
        os.execv(sys.executable, [sys.executable, *argv[1:]])
    else:
        sys.argv = argv[1:]
        runpy.run_path(argv[1], run_name="__main__")
