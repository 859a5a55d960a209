"""Runs arms as long-lived groups of ranks that take turns, so that a drift in the machine's speed hits them alike."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Self

from benchmarks.workload import Trial, cores
from ulysft.errors import Failure

Step = dict[str, float]
Runs = dict[str, list[Step]]  # an arm's name -> its steps, the warm-ups first

LONGEST_WAIT = 3600  # seconds, for a start or a step


class Group:
    """The ranks of one arm. Between steps they sleep on a socket."""

    def __init__(self, name: str, trial: Trial, weigh: bool) -> None:
        self.name, self._job, self._weigh = name, trial, weigh
        self._ranks: dict[Connection, tuple[subprocess.Popen[bytes], Path]] = {}

    def __enter__(self) -> Self:
        try:
            environment = self._environment()
            for rank in range(self._job.workload.ranks):
                self._start(rank, environment)
            self._answers()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for connection, (process, _) in self._ranks.items():
            process.kill()  # a rank has nothing to save, and may be waiting for one that failed
            process.wait()
            connection.close()

    def step(self) -> Step:
        """The loss and gradient norm of rank 0, the time of the slowest rank and the memory of the fullest."""
        for connection in self._ranks:
            with contextlib.suppress(ConnectionError):  # `_answers` tells why the rank is gone
                connection.send("step")
        answers = self._answers()
        return answers[0] | {key: max(one[key] for one in answers) for key in answers[0].keys() - {"loss", "grad_norm"}}

    def _environment(self) -> dict[str, str]:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        work = self._job.workload
        environment = os.environ | dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(work.ranks))
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
        environment["OMP_NUM_THREADS"] = str(max(1, cores() // work.ranks))
        paths = filter(None, [self._job.tree, Path(__file__).parents[1], *sys.path])
        environment["PYTHONPATH"] = os.pathsep.join(map(str, paths))
        environment["PYTHONSAFEPATH"] = "1"  # the working directory's ulysft would hide the other tree's
        if self._weigh and work.device == "cpu":
            # glibc then returns a freed tensor at once. That slows a step, so no time from such a run is reported.
            environment["MALLOC_MMAP_THRESHOLD_"] = "65536"
        return environment

    def _start(self, rank: int, environment: dict[str, str]) -> None:
        ours, theirs = multiprocessing.Pipe()
        log = self._job.folder / f"{self.name}.rank{rank}.log"
        with theirs, log.open("wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.rank", str(theirs.fileno())],
                env=environment | dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._ranks[ours] = process, log
        ours.send(self._job)

    def _answers(self) -> list[Step]:
        answers: dict[Connection, Step] = {}
        while waiting := [connection for connection in self._ranks if connection not in answers]:
            ready = wait(waiting, LONGEST_WAIT)
            if not ready:
                raise Failure(f"{self.name} gave no answer in {LONGEST_WAIT} s. {self._last_output(waiting[0])}")
            for connection in (one for one in waiting if one in ready):
                try:
                    answers[connection] = connection.recv()
                except (EOFError, ConnectionError):
                    raise Failure(f"{self.name} failed. {self._last_output(connection)}") from None
        return [answers[connection] for connection in self._ranks]

    def _last_output(self, connection: Connection) -> str:
        process, log = self._ranks[connection]
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(10)  # the socket closes before the traceback is written
        tail = "\n".join(log.read_text(errors="replace").splitlines()[-25:])
        return f"Its exit status is {process.returncode}, and {log.name} ends:\n{tail}"


def run_arms(trials: dict[str, Trial], *, alternate: bool, weigh: bool, say: Callable[[str], None]) -> Runs:
    """Every step of each trial: step by step in turn, or else one trial after the other."""
    runs: Runs = {name: [] for name in trials}
    for names in [list(trials)] if alternate else [[name] for name in trials]:
        with contextlib.ExitStack() as stack:
            groups = [stack.enter_context(Group(name, trials[name], weigh)) for name in names]
            work = trials[names[0]].workload
            for number in range(1 - work.warm_ups, 1 + len(work.lengths)):
                # A B, B A, A B: a steady drift favours neither.
                for group in groups[:: -1 if number % 2 else 1]:
                    runs[group.name].append(step := group.step() | {"warm_up": number < 1})
                    if number >= 1:
                        say(f"  {group.name:<22} step {number} {step['seconds']:7.2f} s   loss {step['loss']:.6f}")
    return runs
