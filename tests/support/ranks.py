"""Runs a command, or a function, on real ranks.

They are forked from one process that has done the imports, so a launch takes a second and not twenty. No launcher
watches over them: a rank that outlives a failed peer has to end by itself.
"""

import json
import multiprocessing
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from ulysft.topology import free_port

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(["tests.support.preload"])


@dataclass
class Ended:
    statuses: list
    stdout: str
    stderr: str

    def expect(self, status=0):
        assert self.statuses == [status] * len(self.statuses), f"{self.statuses}\n{self.stderr}"
        return self


class Job:
    def __init__(self, ranks, function, *args, env=None):
        self._folder = tempfile.TemporaryDirectory()
        self._out, self._err = (Path(self._folder.name, name) for name in ("out", "err"))
        self._err.touch()
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": ranks} | (env or {})
        self.processes = []
        for rank in range(ranks):
            own = os.environ | {key: str(value) for key, value in (shared | {"RANK": rank}).items()}
            self.processes.append(_FORKS.Process(target=_rank, args=(own, self._out, self._err, function, args)))
            self.processes[-1].start()

    def said(self):
        return self._err.read_text()

    def wait_until(self, condition, timeout=180):
        deadline = time.monotonic() + timeout
        while not condition():
            if time.monotonic() > deadline or not any(process.is_alive() for process in self.processes):
                raise AssertionError(f"It never happened.\n{self.wait(0.1).stderr}")
            time.sleep(0.002)

    def wait(self, timeout=180):
        deadline = time.monotonic() + timeout
        try:
            for process in self.processes:
                process.join(max(0, deadline - time.monotonic()))
            statuses = [process.exitcode for process in self.processes]
            assert None not in statuses, f"Still running after {timeout} s: {statuses}\n{self.said()}"
            return Ended(statuses, self._out.read_text(), self.said())
        finally:
            for process in self.processes:
                process.kill()
                process.join()
            self._folder.cleanup()


def start(ranks, *argv, env=None):
    return Job(ranks, command, [str(arg) for arg in argv], env=env)


def ulysft(ranks, *argv, env=None):
    return start(ranks, *argv, env=env).wait()


def command(argv):
    from ulysft.cli import main

    main(argv)


def signal_in_step(argv, step, number):
    """The last rank alone gets the signal, twice, in the middle of a step."""
    from ulysft.zero.engine import Engine

    update, taken = Engine.update, []

    def signalled(self, lr):
        taken.append(lr)
        if len(taken) == step and os.environ["RANK"] == "1":
            os.kill(os.getpid(), number)
            os.kill(os.getpid(), number)
        return update(self, lr)

    Engine.update = signalled
    command(argv)


def metrics(folder, key="loss"):
    records = [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]
    return [record for record in records if key in record]


def _rank(env, out, err, function, args):
    os.environ.update(env)
    for stream, path in ((sys.stdout, out), (sys.stderr, err)):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT), stream.fileno())
    function(*args)
