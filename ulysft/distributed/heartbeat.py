"""Notices a rank that is frozen, gone, cut off or stuck, and ends the job with one message that names it.

Every rank beats through the ranks' key-value store, from a thread, so one that tokenizes or saves for hours stays
alive. The first rank judges all the others, and they judge the first. A call to a store that is frozen or cut off never
returns, so the judging is done by a second thread, which touches no socket.

A rank that is busy for hours must at least be working. One that is blocked, as in file I/O, says so with its beats.
"""

import atexit
import contextlib
import json
import os
import re
import socket
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

from ulysft.distributed.stop_requests import asked_to_end
from ulysft.errors import Failure, brief
from ulysft.log import ANY_RANK, REMIND_EVERY, logger
from ulysft.runtime.stalls import StallDetector
from ulysft.topology import Launch
from ulysft.units import format_duration

BEAT = 0.25
# The seconds of silence that are enough once a connection has broken, and once the job has been told to end.
AFTER_AN_ERROR, AFTER_SIGTERM = 2.0, 20.0
# How Gloo, NCCL and the store say that they have waited for the whole time-out.
TIMED_OUT = r"Timed out waiting \d+ms|caught collective operation timeout|wait timeout after"


@dataclass
class State:
    """What a rank says of itself with each beat."""

    host: str
    beats: int = 0
    gathers: int = 0  # on the control group, begun
    busy: bool = False  # with work that may take any time
    blocked_in: str = ""  # the function in which that work has stopped running
    failed: str = ""  # the error that a collective has raised here
    ending: bool = False  # it has had SIGTERM or Ctrl-C
    verdict: tuple[str, str] | None = None  # the first rank's problem and hint, which the others repeat


class Heartbeat:
    def __init__(self, launch: Launch, connect: Callable[[], Any], timeout: float, setting: str, *, paced: bool):
        """`connect` gives a client of the store. With `paced`, a rank that is not busy has to keep up as well."""
        self.launch, self.state = launch, State(os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        self._paced, self._setting = paced, f"{setting}={format_duration(timeout)}"
        # A little early: at the time-out itself, NCCL aborts the process with a message that names nobody.
        self._margin = min(timeout / 5, 10.0)
        self._limit = timeout - self._margin
        self._peers = range(1, launch.world_size) if launch.rank == 0 else range(1)
        self._heard: dict[int, State] = {}
        self._failure: Failure | None = None
        self._stopped, self._judged = threading.Event(), threading.Event()
        self._stalls, self._timeout, self._reminded_at = StallDetector(), timeout, 0.0
        self._threads = [threading.Thread(target=self._judge, name="heartbeat-judge", daemon=True)]
        if launch.world_size > 1:
            self._threads.append(threading.Thread(target=self._beat, args=(connect,), name="heartbeat", daemon=True))
        for thread in self._threads:
            thread.start()
        atexit.register(self.stop)  # a thread that comes back from torch while Python exits aborts the process

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        for thread in self._threads:
            thread.join(1)

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        before, self.state.busy = self.state.busy, True
        try:
            yield
        finally:
            self.state.busy = before

    def explain(self, error: BaseException) -> Failure | None:
        """After a collective's error: the rank that is to blame, if one is."""
        self.state.failed = brief(error)
        self._judged.wait(4 * AFTER_AN_ERROR + self._margin)
        return self._failure

    def _beat(self, connect: Callable[[], Any]) -> None:
        store, keys = None, [str(rank) for rank in self._peers]
        while not self._stopped.is_set():
            with contextlib.suppress(RuntimeError):  # to the judge, this is silence
                if store is None:
                    store = connect()
                    for key in keys:  # reading a key that is missing would wait for it
                        store.compare_set(key, "", "null")
                self.state.beats += 1
                store.set(str(self.launch.rank), json.dumps(asdict(self.state)))
                found = zip(self._peers, map(json.loads, store.multi_get(keys)), strict=True)
                self._heard = {rank: State(**values) for rank, values in found if values}
            self._stopped.wait(BEAT)

    def _judge(self) -> None:
        """Time is counted in turns of this loop, so that it stands still while the whole job is suspended."""
        silent, behind = dict.fromkeys(self._peers, 0.0), dict.fromkeys(self._peers, 0.0)
        before: dict[int, State] = {}
        blocked: dict[int, float] = {}
        since_error, since_stop, turned = 0.0, 0.0, time.monotonic()
        while not self._stopped.wait(BEAT / 2):
            passed, turned, heard = min(time.monotonic() - turned, 2 * BEAT), time.monotonic(), self._heard
            for rank in self._peers:
                same = rank not in heard or (rank in before and heard[rank].beats == before[rank].beats)
                silent[rank] = (silent[rank] + passed) * same
            self.state.blocked_in = self._stalls.place() if self.state.busy and self._stalls.is_stalled() else ""
            self.state.ending = asked_to_end.is_set()
            everyone = heard | {self.launch.rank: replace(self.state)}
            front = max(one.gathers for one in everyone.values())
            for rank, one in everyone.items():
                # What we hear is a beat old, so with short steps a rank is always behind. It has to stand still.
                stuck = rank in before and before[rank].gathers == one.gathers < front and not one.busy
                behind[rank] = (behind.get(rank, 0.0) + passed) * stuck
                blocked[rank] = blocked.get(rank, 0.0) + passed if one.blocked_in else 0.0
            before = everyone
            since_error += passed * any(one.failed for one in everyone.values())
            since_stop += passed if any(one.ending for one in everyone.values()) else 0.0
            if self.launch.rank and 0 in heard and heard[0].verdict:
                return self._end(Failure(*heard[0].verdict), after=None)
            failure = self._of_silence(silent, everyone, since_error) or self._of_pace(behind, everyone, since_error)
            failure = failure or self._of_blocking(blocked, everyone, since_stop)
            self._remind([silent, behind, blocked], everyone)
            if failure:
                # Without the first rank the others cannot agree. The second speaks, and then one for each other node,
                # unless by then its launcher has ended it.
                return self._end(failure, after=0 if self.launch.rank < 2 else None if self.launch.local_rank else 0.5)

    def _of_silence(self, silent: dict[int, float], everyone: dict[int, State], since_error: float) -> Failure | None:
        ending = any(one.ending for one in everyone.values())
        limit = min(self._limit, AFTER_SIGTERM) if ending else self._limit
        longest = max(silent.values(), default=0.0)
        if longest < limit and min(longest, since_error) < AFTER_AN_ERROR:
            return None
        lost = [rank for rank, seconds in silent.items() if seconds >= max(longest / 2, min(longest, AFTER_AN_ERROR))]
        who = _named(lost, everyone)
        if longest >= self._limit and not everyone.keys() & lost:
            address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            hint = "Check that every rank starts, with the same MASTER_ADDR and MASTER_PORT, and no firewall between."
            return Failure(f"{who} did not join the job at {address} within {self._setting}.", hint)
        hint = "Look at that node, its network and its log: a rank that left no message was killed or is frozen."
        if longest >= self._limit:
            return Failure(f"{who} gave no sign of life within {self._setting}.", hint)
        why = "the job is told to stop" if longest >= limit else "an exchange has failed"
        return Failure(f"{who} does not answer and {why}, so it ends without waiting for {self._setting}.", hint)

    def _of_pace(self, behind: dict[int, float], everyone: dict[int, State], since_error: float) -> Failure | None:
        """For a rank that beats, but whose main thread hangs, as it does on a GPU that has stopped."""
        if self.launch.rank or not self._paced:
            return None
        late = [rank for rank, seconds in behind.items() if seconds >= self._limit + self._margin / 2]
        if not late and since_error >= 2 * AFTER_AN_ERROR:
            rank, error = next((rank, one.failed) for rank, one in sorted(everyone.items()) if one.failed)
            late = [rank for rank, one in sorted(everyone.items()) if not one.failed]
            if not late or not re.search(TIMED_OUT, error):
                problem = f"All ranks are alive, but an exchange failed on rank {rank}, under {self._setting}. {error}"
                return Failure(problem, "Check the network with `ulysft doctor`, under the same launcher.")
        if not late:
            return None
        hint = "If a step or loading the model takes that long, raise it. If not, `py-spy dump` shows where it hangs."
        return Failure(f"{_named(late, everyone)} is alive, but kept the others waiting for {self._setting}.", hint)

    def _of_blocking(self, blocked: dict[int, float], everyone: dict[int, State], since_stop: float) -> Failure | None:
        """For a rank that is blocked in work without a time limit, and for a job that does not stop when told to."""
        if self.launch.rank or not self._paced:
            return None
        rank = max(blocked, key=blocked.__getitem__)
        what = f"{_named([rank], everyone)} has been blocked in {everyone[rank].blocked_in}"
        hint = "Check that node's file systems and network. The same command resumes from the last checkpoint."
        if blocked[rank] >= self._timeout:
            return Failure(f"{what} for {self._setting}.", hint)
        if since_stop and blocked[rank] >= AFTER_SIGTERM:
            return Failure(f"{what} for {format_duration(blocked[rank])}, and the job is told to stop.", hint)
        if since_stop >= max(self._timeout, AFTER_SIGTERM):
            hint = "If a step and a save take that long, raise it. The same command resumes from the last checkpoint."
            return Failure(f"The job was told to stop, and has not done so within {self._setting}.", hint)
        return None

    def _remind(self, waits: list[dict[int, float]], everyone: dict[int, State]) -> None:
        """Say every minute which rank keeps the job waiting. Rank 1 speaks for rank 0, if that one is silent."""
        watched = waits if self.launch.rank == 0 else waits[:1] if self.launch.rank == 1 else []
        seconds, rank = max(((seconds, rank) for wait in watched for rank, seconds in wait.items()), default=(0.0, 0))
        if seconds >= REMIND_EVERY and time.monotonic() - self._reminded_at >= REMIND_EVERY:
            self._reminded_at = time.monotonic()
            waited = f"{_named([rank], everyone)} has kept the job waiting for {format_duration(seconds)}."
            logger.info(f"{waited} The limit is {self._setting}.", extra=ANY_RANK)

    def _end(self, failure: Failure, after: float | None) -> None:
        """This rank speaks after that share of the margin, or never."""
        failure.quiet = after is None
        if after:
            time.sleep(after * self._margin)
        raises = bool(self.state.failed)  # otherwise the main thread is where nothing can reach it
        if not raises and not failure.quiet:
            logger.error(failure, extra=ANY_RANK)
        if self.launch.rank == 0:  # the store may end with this process, so the others must have heard by then
            self.state.verdict = (failure.problem, failure.hint)
            time.sleep(3 * BEAT)
        elif failure.quiet and not raises:
            time.sleep(0.6 * self._margin)  # launchers kill the rest when one ends, and another is still to speak
        if not raises:
            os._exit(failure.status)
        self._failure = failure
        self._judged.set()


def _named(ranks: list[int], states: dict[int, State]) -> str:
    """As a subject in the singular."""
    first, *others = ranks
    host = f" on {states[first].host}" if first in states else ""
    listed = ", ".join(map(str, others[:8])) + f" and {len(others) - 8} more" * (len(others) > 8)
    return f"Rank {first}{host}" + f", like rank{'s' * (len(others) > 1)} {listed}," * bool(others)
