"""Notices a rank that is frozen, gone, cut off or stuck, and ends the job with one message that names it.

Every rank sends beats through torch.distributed's key-value store. A thread sends them, so a rank that tokenizes or
saves for hours stays alive. Rank 0 watches all the other ranks, and they watch rank 0. A call to a store that is frozen
or cut off never returns, so the watching is done by a second thread, which touches no socket.

A rank that is busy for hours must at least be working. If it is blocked, as in file I/O, it says so with its beats.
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

from ulysft.distributed.stop_requests import termination_requested
from ulysft.errors import Failure, describe_error
from ulysft.log import ANY_RANK, REMINDER_SECONDS, logger
from ulysft.runtime.stalls import StallDetector
from ulysft.topology import Launch
from ulysft.units import format_duration

# Once the job has been told to end, a rank that is silent or blocked for this many seconds is given up.
SECONDS_AFTER_SIGTERM = 20.0
# This matches how Gloo, NCCL and the store say that they have waited for the whole time-out.
TIMEOUT_MESSAGES = r"Timed out waiting \d+ms|caught collective operation timeout|wait timeout after"

_BEAT_SECONDS = 0.25
# Once a collective has failed, a rank that is silent for this many seconds is given up.
_SECONDS_AFTER_ERROR = 2.0
_MAX_LISTED_RANKS = 8
_HOW_TO_RESUME = "Run the same command again to resume from the last checkpoint."


@dataclass
class RankState:
    """What a rank reports about itself with each beat."""

    host: str
    beats: int = 0
    gathers: int = 0  # How many gathers it has begun on the control group. This measures its progress.
    busy: bool = False  # It is doing work that may take any length of time.
    blocked_in: str = ""  # The function in which that work has stopped running.
    error: str = ""  # The error that a collective has raised on this rank.
    terminating: bool = False  # It has had SIGTERM or Ctrl-C.
    verdict: tuple[str, str] | None = None  # The problem and hint with which rank 0 ends the job.


class Heartbeat:
    """Runs this rank's two threads: one exchanges beats, and the other ends the process if a rank is lost.

    `connect` returns a client of the store. `setting` names the setting that `timeout` comes from, for the messages.
    With `checks_progress`, it is not enough for a rank to beat: it has to keep up with the others, or be working.
    """

    def __init__(
        self, launch: Launch, connect: Callable[[], Any], timeout: float, setting: str, *, checks_progress: bool
    ) -> None:
        self._launch = launch
        self._state = RankState(host=os.environ.get("SLURMD_NODENAME") or socket.gethostname())
        self._watched_ranks = range(1, launch.world_size) if launch.rank == 0 else range(1)
        self._received_states: dict[int, RankState] = {}
        self._watchdog = _Watchdog(launch.rank, self._watched_ranks, timeout, setting, checks_progress)
        self._stall_detector = StallDetector()
        self._failure: Failure | None = None
        self._has_failure = threading.Event()
        self._stopped = threading.Event()

        self._threads = [threading.Thread(target=self._watch, name="heartbeat-watchdog", daemon=True)]
        if launch.world_size > 1:
            self._threads.append(threading.Thread(target=self._beat, args=(connect,), name="heartbeat", daemon=True))
        for thread in self._threads:
            thread.start()
        atexit.register(self.stop)  # A thread that returns from torch while Python exits would abort the process.

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stopped.set()
        for thread in self._threads:
            thread.join(timeout=1)

    def count_gather(self) -> None:
        """Record that this rank has reached its next gather on the control group."""
        self._state.gathers += 1

    @contextlib.contextmanager
    def busy(self) -> Iterator[None]:
        """Mark work that may keep the other ranks waiting for any length of time, as long as it does not stall."""
        was_busy = self._state.busy
        self._state.busy = True
        try:
            yield
        finally:
            self._state.busy = was_busy

    def explain(self, error: BaseException) -> Failure | None:
        """Report a collective's error, and wait for a failure that names the rank to blame. None may come."""
        self._state.error = describe_error(error)
        self._has_failure.wait(4 * _SECONDS_AFTER_ERROR + self._watchdog.margin)
        return self._failure

    def _beat(self, connect: Callable[[], Any]) -> None:
        """Keep publishing this rank's state, and fetching the states of the ranks that it watches."""
        store = None
        keys = [str(rank) for rank in self._watched_ranks]
        while not self._stopped.is_set():
            with contextlib.suppress(RuntimeError):  # The watchdog sees a broken connection as silence.
                if store is None:
                    store = connect()
                    for key in keys:  # Reading a key that is missing would wait for it.
                        store.compare_set(key, "", "null")
                self._state.beats += 1
                store.set(str(self._launch.rank), json.dumps(asdict(self._state)))
                reports = zip(self._watched_ranks, map(json.loads, store.multi_get(keys)), strict=True)
                self._received_states = {rank: RankState(**report) for rank, report in reports if report}
            self._stopped.wait(_BEAT_SECONDS)

    def _watch(self) -> None:
        """Keep showing the latest states to the watchdog, until it finds a failure or rank 0 announces one."""
        checked_at = time.monotonic()
        while not self._stopped.wait(_BEAT_SECONDS / 2):
            now = time.monotonic()
            # The cap makes time stand still while the whole job is suspended.
            elapsed = min(now - checked_at, 2 * _BEAT_SECONDS)
            checked_at = now

            states = dict(self._received_states)
            states[self._launch.rank] = self._sample_own_state()
            self._watchdog.update(states, elapsed)
            if self._launch.rank != 0 and 0 in states and states[0].verdict:
                self._end_job(Failure(*states[0].verdict), report_delay=None)
                return
            failure = self._watchdog.find_failure()
            self._watchdog.log_long_wait()
            if failure:
                self._end_job(failure, self._report_delay())
                return

    def _sample_own_state(self) -> RankState:
        """Update the fields that the main thread cannot report itself, and return a copy of the state."""
        is_blocked = self._state.busy and self._stall_detector.is_stalled()
        self._state.blocked_in = self._stall_detector.current_function() if is_blocked else ""
        self._state.terminating = termination_requested.is_set()
        return replace(self._state)

    def _report_delay(self) -> float | None:
        """Return the seconds after which this rank reports a failure that it has found, or None if it stays quiet.

        Without rank 0, the others cannot agree on who reports. So rank 1 reports immediately. One rank of each other
        node reports later, unless its launcher has ended it by then.
        """
        if self._launch.rank <= 1:
            return 0.0
        if self._launch.local_rank == 0:
            return self._watchdog.margin / 2
        return None

    def _end_job(self, failure: Failure, report_delay: float | None) -> None:
        """Hand `failure` to the main thread if that is waiting in `explain`, and otherwise exit the process."""
        failure.quiet = report_delay is None
        if report_delay:
            time.sleep(report_delay)
        main_thread_raises = bool(self._state.error)  # Otherwise it is stuck where no exception can reach it.
        if not main_thread_raises and not failure.quiet:
            logger.error(failure, extra=ANY_RANK)

        if self._launch.rank == 0:
            # The store may end with this process, so the others need time to read the verdict first.
            self._state.verdict = (failure.problem, failure.hint)
            time.sleep(3 * _BEAT_SECONDS)
        elif failure.quiet and not main_thread_raises:
            # Launchers kill all ranks when one ends, so outlast the longest delay of a rank that is still to report.
            time.sleep(0.6 * self._watchdog.margin)

        if not main_thread_raises:
            os._exit(failure.status)
        self._failure = failure
        self._has_failure.set()


class _Watchdog:
    """Times how long each rank has been silent, behind or blocked, and decides when that is a failure."""

    def __init__(self, rank: int, watched_ranks: range, timeout: float, setting: str, checks_progress: bool) -> None:
        self._rank = rank
        self._checks_progress = checks_progress
        self._timeout = timeout
        self._setting = f"{setting}={format_duration(timeout)}"
        # We act this much early: at the time-out itself, NCCL aborts the process with a message that names no rank.
        self.margin = min(timeout / 5, 10.0)
        self._limit = timeout - self.margin

        self._states: dict[int, RankState] = {}  # These are this rank's state, and those that it has received.
        self._seconds_silent = dict.fromkeys(watched_ranks, 0.0)
        self._seconds_behind = dict.fromkeys(watched_ranks, 0.0)
        self._seconds_blocked: dict[int, float] = {}
        self._seconds_since_error = 0.0
        self._seconds_since_termination = 0.0
        self._logged_wait_at = 0.0

    def update(self, states: dict[int, RankState], elapsed: float) -> None:
        """Advance or reset each timer, given the states `elapsed` seconds after the last call."""
        previous = self._states
        self._states = states
        for rank in self._seconds_silent:
            is_silent = rank not in states or (rank in previous and states[rank].beats == previous[rank].beats)
            _advance_timer(self._seconds_silent, rank, elapsed, running=is_silent)

        max_gathers = max(state.gathers for state in states.values())
        for rank, state in states.items():
            # A state is a beat old when it arrives, so with short steps it is always behind. It must also stand still.
            stands_still = rank in previous and previous[rank].gathers == state.gathers
            is_behind = stands_still and state.gathers < max_gathers and not state.busy
            _advance_timer(self._seconds_behind, rank, elapsed, running=is_behind)
            _advance_timer(self._seconds_blocked, rank, elapsed, running=bool(state.blocked_in))

        if any(state.error for state in states.values()):
            self._seconds_since_error += elapsed
        if self._is_terminating:
            self._seconds_since_termination += elapsed

    def find_failure(self) -> Failure | None:
        """Return the failure that should end the job now, if any. Only rank 0 can judge the ranks' progress."""
        if failure := self._find_silent_ranks():
            return failure
        if self._rank == 0 and self._checks_progress:
            return self._find_hung_ranks() or self._find_blocked_rank() or self._find_overdue_stop()
        return None

    def log_long_wait(self) -> None:
        """Say every minute which rank keeps the job waiting. Rank 0 says it, or rank 1 if rank 0 is the silent one."""
        if self._rank == 0:
            timers = [self._seconds_silent, self._seconds_behind, self._seconds_blocked]
        elif self._rank == 1:
            timers = [self._seconds_silent]
        else:
            return
        waits = [(seconds, rank) for timer in timers for rank, seconds in timer.items()]
        seconds, rank = max(waits, default=(0.0, 0))
        if seconds >= REMINDER_SECONDS and time.monotonic() - self._logged_wait_at >= REMINDER_SECONDS:
            self._logged_wait_at = time.monotonic()
            message = f"{self._describe([rank])} has kept the job waiting for {format_duration(seconds)}."
            logger.info(f"{message} The limit is {self._setting}.", extra=ANY_RANK)

    @property
    def _is_terminating(self) -> bool:
        return any(state.terminating for state in self._states.values())

    def _find_silent_ranks(self) -> Failure | None:
        """Look for ranks whose beats have stopped, or never began."""
        longest_silence = max(self._seconds_silent.values(), default=0.0)
        timed_out = longest_silence >= self._limit
        delays_termination = self._is_terminating and longest_silence >= SECONDS_AFTER_SIGTERM
        explains_error = min(longest_silence, self._seconds_since_error) >= _SECONDS_AFTER_ERROR
        if not (timed_out or delays_termination or explains_error):
            return None

        # Ranks that were lost together, as on one node, may have fallen silent at slightly different times.
        threshold = max(longest_silence / 2, min(longest_silence, _SECONDS_AFTER_ERROR))
        lost_ranks = [rank for rank, seconds in self._seconds_silent.items() if seconds >= threshold]
        subject = self._describe(lost_ranks)
        if timed_out and not any(rank in self._states for rank in lost_ranks):
            address = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            hint = (
                "Check that every rank is started with the same MASTER_ADDR and MASTER_PORT, "
                "and that no firewall blocks that port."
            )
            return Failure(f"{subject} did not join the job at {address} within {self._setting}.", hint)
        hint = "Check that node's log and network. A rank that logged no error was probably killed, or is frozen."
        if timed_out:
            return Failure(f"{subject} did not respond within {self._setting}.", hint)
        reason = "the job was told to stop" if delays_termination else "communication between the ranks has failed"
        problem = f"{subject} stopped responding, and {reason}, so the job ends without waiting for {self._setting}."
        return Failure(problem, hint)

    def _find_hung_ranks(self) -> Failure | None:
        """Look for ranks that still beat, but whose main thread hangs, as it does on a GPU that has stopped."""
        # This limit is later than that for silence, since a frozen rank falls behind too.
        limit = self._limit + self.margin / 2
        hung_ranks = [rank for rank, seconds in self._seconds_behind.items() if seconds >= limit]
        if not hung_ranks and self._seconds_since_error >= 2 * _SECONDS_AFTER_ERROR:
            # If a collective has timed out, the ranks that have no error are those that never reached it.
            hung_ranks = sorted(rank for rank, state in self._states.items() if not state.error)
            rank = min(rank for rank, state in self._states.items() if state.error)
            error = self._states[rank].error
            if not hung_ranks or not re.search(TIMEOUT_MESSAGES, error):
                problem = f"All ranks are alive, but communication failed on rank {rank} ({self._setting}). {error}"
                return Failure(problem, "To check the network, start `ulysft doctor` with the same launcher.")
        if not hung_ranks:
            return None
        problem = f"{self._describe(hung_ranks)} kept the other ranks waiting for {self._setting}, but did not crash."
        hint = (
            "If a step or loading the model can take that long, raise train.timeout. "
            "Otherwise, `py-spy dump` shows where the rank hangs."
        )
        return Failure(problem, hint)

    def _find_blocked_rank(self) -> Failure | None:
        """Look for a rank that is stalled inside work that has no time limit."""
        rank, seconds = max(self._seconds_blocked.items(), key=lambda item: item[1])
        problem = f"{self._describe([rank])} has been blocked in {self._states[rank].blocked_in}"
        hint = f"Check that node's file systems and network. {_HOW_TO_RESUME}"
        if seconds >= self._timeout:
            return Failure(f"{problem} for {self._setting}.", hint)
        if self._seconds_since_termination > 0 and seconds >= SECONDS_AFTER_SIGTERM:
            return Failure(f"{problem} for {format_duration(seconds)}, and the job was told to stop.", hint)
        return None

    def _find_overdue_stop(self) -> Failure | None:
        if self._seconds_since_termination < max(self._timeout, SECONDS_AFTER_SIGTERM):
            return None
        hint = f"If a step and a save can take that long, raise train.timeout. {_HOW_TO_RESUME}"
        return Failure(f"The job was told to stop, but did not stop within {self._setting}.", hint)

    def _describe(self, ranks: list[int]) -> str:
        """Name ranks as the singular subject of a sentence, such as "Rank 4 on node2 (and also ranks 5, 6)"."""
        first_rank, *other_ranks = ranks
        subject = f"Rank {first_rank}"
        if first_rank in self._states:
            subject += f" on {self._states[first_rank].host}"
        if not other_ranks:
            return subject
        listed = ", ".join(map(str, other_ranks[:_MAX_LISTED_RANKS]))
        if len(other_ranks) > _MAX_LISTED_RANKS:
            listed += f" and {len(other_ranks) - _MAX_LISTED_RANKS} more"
        noun = "ranks" if len(other_ranks) > 1 else "rank"
        return f"{subject} (and also {noun} {listed})"


def _advance_timer(timers: dict[int, float], rank: int, elapsed: float, *, running: bool) -> None:
    """Add `elapsed` to a rank's timer if it is running, and otherwise reset it."""
    timers[rank] = timers.get(rank, 0.0) + elapsed if running else 0.0
