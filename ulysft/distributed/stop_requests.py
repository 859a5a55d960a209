"""Notices that the run should stop: a signal came, or SLURM's time limit is near. The loop does the rest."""

import contextlib
import math
import os
import re
import signal
import subprocess
import threading
import time
from types import FrameType
from typing import Any, Self

from ulysft.log import logger
from ulysft.topology import Launch

# The exit status of a run that has saved and is not finished: the same command resumes it. It is EX_TEMPFAIL.
STOPPED = 75

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# One Ctrl-C reaches a rank from the terminal and again from its launcher. A later one is a second press.
_ECHO_SECONDS = 2.0
# Before the first step there is nothing to save, so SIGTERM then ends the process within this many seconds.
WHILE_PREPARING = 30.0
# The controller serves the whole cluster, so it is asked this often at most, and once more before stopping.
_ASK_EVERY = 60.0

# SIGTERM or Ctrl-C has come. Unlike Python's handlers, this works while the main thread waits in a collective.
asked_to_end = threading.Event()


class StopRequests:
    """Inside `with`, SIGUSR1, SIGTERM and Ctrl-C are noted instead of ending the process.

    With `before_exit`, SIGUSR1 and SIGTERM stay ignored afterwards, for a process that is about to exit. Launchers send
    SIGTERM to the other ranks when the first one exits with `STOPPED`, and would report their death as the status.
    """

    def __init__(self, *, before_exit: bool = False) -> None:
        self._before_exit = before_exit
        self._signal: str | None = None
        self._pid = os.getpid()
        self._prepared = threading.Event()
        self._undo = contextlib.ExitStack()
        # The ranks pool their answers, so one of them is enough to watch the clock.
        job = os.environ.get("SLURM_JOB_ID")
        self._limit = _TimeLimit(job) if job and Launch.from_environment().rank == 0 else None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._watch_for_second_interrupt()
            for number in _SIGNALS:
                before: Any = signal.signal(number, self._note)
                if self._before_exit and number != signal.SIGINT:
                    before = signal.SIG_IGN
                self._undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
                signal.siginterrupt(number, False)  # C++ code that writes a checkpoint does not retry on EINTR
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def training_begins(self) -> None:
        """From here on a stop waits for the step to end and be saved."""
        self._prepared.set()

    def reason(self, seconds_needed: float) -> str | None:
        """Why this rank wants to stop, or None. `seconds_needed` is the time until the next chance to, and a save."""
        if self._signal is None and self._limit and self._limit.is_within(seconds_needed):
            return "SLURM's time limit is near"
        return self._signal

    def _note(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid and number == signal.SIGTERM:
            # A forked worker inherits this handler, and its pool would wait for ever for it to end.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        self._signal = self._signal or ("Ctrl-C" if number == signal.SIGINT else signal.Signals(number).name)

    def _watch_for_second_interrupt(self) -> None:
        """Python runs no handler while the main thread waits in a collective, which is when people press again."""
        reader, writer = os.pipe()
        os.set_blocking(writer, False)

        def watch() -> None:
            first = math.inf
            while (number := os.read(reader, 1)[0]) != 0:
                if number in (signal.SIGTERM, signal.SIGINT):
                    asked_to_end.set()
                if number == signal.SIGTERM:
                    threading.Thread(target=self._exit_if_still_preparing, name="sigterm", daemon=True).start()
                if number == signal.SIGINT:
                    if time.monotonic() - first > _ECHO_SECONDS:
                        os._exit(128 + signal.SIGINT)
                    if first == math.inf and Launch.from_environment().rank == 0:
                        os.write(2, b"\nSaving and stopping after this step. Ctrl-C again quits at once.\n")
                    first = min(first, time.monotonic())

        watcher = threading.Thread(target=watch, name="second-interrupt", daemon=True)
        watcher.start()
        # Undone from the last to the first.
        self._undo.callback(self._prepared.set)
        self._undo.callback(asked_to_end.clear)
        self._undo.callback(os.close, reader)
        self._undo.callback(os.close, writer)
        self._undo.callback(watcher.join)
        self._undo.callback(os.write, writer, b"\0")
        self._undo.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(writer, warn_on_full_buffer=False))

    def _exit_if_still_preparing(self) -> None:
        """Tokenizing, downloading and loading can take hours, or hang. All of them are safe to interrupt."""
        if not self._prepared.wait(WHILE_PREPARING):
            logger.info("Stopped before the first step (SIGTERM). Run the same command to continue.")
            os._exit(STOPPED)


class _TimeLimit:
    """When the job ends. The environment knows only the limit it started with, so the controller's word wins."""

    def __init__(self, job: str) -> None:
        self._job = job
        self._asked = -math.inf
        stated = os.environ.get("SLURM_JOB_END_TIME", "")  # set since SLURM 23.02; all there is in most containers
        left = int(stated) - time.time() if stated.isdigit() else math.inf
        # A time that has passed belongs to an earlier start of the job, or to a limit that was raised since.
        self._end = time.monotonic() + (left if left > 0 else math.inf)

    def is_within(self, seconds: float) -> bool:
        now = time.monotonic()
        if now - self._asked > _ASK_EVERY or self._end - now < seconds:
            self._asked = now
            if (left := _seconds_left(self._job)) is not None:
                self._end = now + left
        return self._end - time.monotonic() < seconds


def _seconds_left(job: str) -> float | None:
    """None when the controller cannot be asked. It gives a span, not a date, so clocks and time zones do not matter."""
    unfiltered = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", f"--jobs={job}", "--format=%A %L"]
    try:
        answer = subprocess.run(command, env=unfiltered, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    # The id of an array's last task names the whole array too.
    left = next((line.split()[-1] for line in answer.splitlines() if line.split()[:1] == [job]), "")
    if found := re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", left):
        return sum(int(part or 0) * unit for part, unit in zip(found.groups(), (86400, 3600, 60, 1), strict=True))
    return {"UNLIMITED": math.inf, "INVALID": 0.0}.get(left)  # a limit that has passed reads INVALID
