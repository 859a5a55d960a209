"""Notices that the run should stop, because a signal came or SLURM's time limit is near. The caller saves and stops."""

import contextlib
import math
import os
import re
import signal
import subprocess
import threading
import time
from datetime import timedelta
from types import FrameType
from typing import Any, Self

from ulysft.log import logger
from ulysft.topology import Launch

# The exit status of a run that has saved and is not finished: the same command resumes it. It is EX_TEMPFAIL.
EXIT_STOPPED = 75
# Before the first step there is nothing to save, so SIGTERM then ends the process within this many seconds.
PREPARING_GRACE_SECONDS = 30.0

_STOP_SIGNALS = (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT)
# One Ctrl-C reaches a rank from the terminal, and again from its launcher. A SIGINT that comes more than this many
# seconds after the first is a second press.
_CTRL_C_ECHO_SECONDS = 2.0
# SLURM's controller serves the whole cluster, so it is asked at most this often, and once more before stopping.
_SQUEUE_INTERVAL_SECONDS = 60.0
_END_OF_SIGNALS = b"\0"  # No signal has the number 0.
_STDERR = 2

# This is set once SIGTERM or Ctrl-C has come. Unlike Python's handlers, it works while the main thread is in a
# collective.
termination_requested = threading.Event()


class StopRequests:
    """Inside `with`, SIGUSR1, SIGTERM and Ctrl-C are recorded instead of ending the process. `reason` reports them.

    With `before_exit`, SIGUSR1 and SIGTERM stay ignored afterwards, for a process that is about to exit. Launchers send
    SIGTERM to the other ranks when the first one exits with `EXIT_STOPPED`, and would report their death as the status.
    """

    def __init__(self, *, before_exit: bool = False) -> None:
        self._before_exit = before_exit
        self._first_signal_name: str | None = None
        self._pid = os.getpid()
        self._done_preparing = threading.Event()
        self._cleanup = contextlib.ExitStack()
        # The ranks share their reasons to stop, so it is enough that rank 0 watches the clock.
        job_id = os.environ.get("SLURM_JOB_ID")
        self._time_limit = _SlurmTimeLimit(job_id) if job_id and Launch.from_environment().rank == 0 else None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():  # No other thread may install handlers.
            self._start_signal_watcher()
            for signal_number in _STOP_SIGNALS:
                self._install_handler(signal_number)
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._cleanup.close()

    def training_begins(self) -> None:
        """Record that training has begun. From now on, a stop waits for the current step to end and be saved."""
        self._done_preparing.set()

    def reason(self, seconds_needed: float) -> str | None:
        """Return why this rank wants to stop, or None.

        `seconds_needed` is the time until the next chance to stop, plus the time that a save takes.
        """
        if self._first_signal_name is None and self._time_limit and self._time_limit.ends_within(seconds_needed):
            return "SLURM's time limit is near"
        return self._first_signal_name

    def _install_handler(self, signal_number: int) -> None:
        handler_afterwards: Any = signal.signal(signal_number, self._record_signal)
        if self._before_exit and signal_number != signal.SIGINT:
            handler_afterwards = signal.SIG_IGN
        elif handler_afterwards is None:  # The previous handler was not Python's, and cannot be restored.
            handler_afterwards = signal.SIG_DFL
        self._cleanup.callback(signal.signal, signal_number, handler_afterwards)
        signal.siginterrupt(signal_number, False)  # The C++ code that writes a checkpoint does not retry on EINTR.

    def _record_signal(self, signal_number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._pid and signal_number == signal.SIGTERM:
            # A forked worker inherits this handler, and its pool would wait forever for it to end.
            signal.signal(signal_number, signal.SIG_DFL)
            signal.raise_signal(signal_number)
        if self._first_signal_name is None:
            is_ctrl_c = signal_number == signal.SIGINT
            self._first_signal_name = "Ctrl-C" if is_ctrl_c else signal.Signals(signal_number).name

    def _start_signal_watcher(self) -> None:
        """Start a thread that sees each signal immediately, through Python's wake-up pipe.

        Python runs no handler while the main thread waits in a collective, which is when people press Ctrl-C again.
        """
        read_end, write_end = os.pipe()
        os.set_blocking(write_end, False)
        watcher = threading.Thread(target=self._watch_signals, args=(read_end,), name="signal-watcher", daemon=True)
        watcher.start()
        previous_wakeup_fd = signal.set_wakeup_fd(write_end, warn_on_full_buffer=False)

        # These run from the last to the first.
        self._cleanup.callback(self._done_preparing.set)
        self._cleanup.callback(termination_requested.clear)
        self._cleanup.callback(os.close, read_end)
        self._cleanup.callback(os.close, write_end)
        self._cleanup.callback(watcher.join)
        self._cleanup.callback(os.write, write_end, _END_OF_SIGNALS)
        self._cleanup.callback(signal.set_wakeup_fd, previous_wakeup_fd)

    def _watch_signals(self, read_end: int) -> None:
        """React to each signal number that arrives on the pipe. A second Ctrl-C ends the process immediately."""
        first_ctrl_c_at: float | None = None
        while (byte := os.read(read_end, 1)) != _END_OF_SIGNALS:
            signal_number = byte[0]
            if signal_number == signal.SIGTERM:
                termination_requested.set()
                threading.Thread(target=self._exit_if_still_preparing, name="sigterm", daemon=True).start()
            elif signal_number == signal.SIGINT:
                termination_requested.set()
                if first_ctrl_c_at is None:
                    if Launch.from_environment().rank == 0:
                        os.write(_STDERR, b"\nSaving and stopping after this step. Press Ctrl-C again to quit now.\n")
                    first_ctrl_c_at = time.monotonic()
                elif time.monotonic() - first_ctrl_c_at > _CTRL_C_ECHO_SECONDS:
                    os._exit(128 + signal.SIGINT)

    def _exit_if_still_preparing(self) -> None:
        """End the process unless training begins soon.

        Tokenizing, downloading and loading can take hours, or hang. All of them are safe to interrupt.
        """
        if not self._done_preparing.wait(PREPARING_GRACE_SECONDS):
            logger.info("Stopped before the first step (SIGTERM). Run the same command again to continue.")
            os._exit(EXIT_STOPPED)


class _SlurmTimeLimit:
    """Knows when a SLURM job ends. The environment has only the initial limit, so the controller overrides it."""

    def __init__(self, job_id: str) -> None:
        self._job_id = job_id
        self._queried_at = -math.inf
        self._ends_at = time.monotonic() + _seconds_left_by_environment()

    def ends_within(self, seconds: float) -> bool:
        now = time.monotonic()
        seems_near = self._ends_at - now < seconds  # The limit may have been raised since, so ask again.
        if seems_near or now - self._queried_at > _SQUEUE_INTERVAL_SECONDS:
            self._queried_at = now
            seconds_left = _seconds_left_by_squeue(self._job_id)
            if seconds_left is not None:
                self._ends_at = now + seconds_left
        return self._ends_at - time.monotonic() < seconds


def _seconds_left_by_environment() -> float:
    """Return the time until SLURM_JOB_END_TIME, which SLURM sets since 23.02. Most containers have nothing else."""
    end_time = os.environ.get("SLURM_JOB_END_TIME", "")
    if not end_time.isdigit():
        return math.inf
    seconds_left = int(end_time) - time.time()
    # A time that has passed belongs to an earlier start of the job, or to a limit that has been raised since.
    return seconds_left if seconds_left > 0 else math.inf


def _seconds_left_by_squeue(job_id: str) -> float | None:
    """Ask SLURM's controller how long the job has left. Return None if it cannot be asked.

    It answers with a duration and not a date, so clocks and time zones do not matter.
    """
    # The user's SQUEUE_* variables could filter this job out.
    env = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    command = ["squeue", "--noheader", f"--jobs={job_id}", "--format=%A %L"]
    try:
        output = subprocess.run(command, env=env, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    # The id of an array's last task names the whole array too, so other jobs may be listed.
    for line in output.splitlines():
        columns = line.split()
        if columns and columns[0] == job_id:
            return _parse_time_left(columns[-1])
    return None


def _parse_time_left(text: str) -> float | None:
    """Convert squeue's `[[days-]hours:]minutes:seconds` to seconds."""
    if text == "UNLIMITED":
        return math.inf
    if text == "INVALID":  # The limit has passed.
        return 0.0
    match = re.fullmatch(r"(?:(?:(\d+)-)?(\d+):)?(\d+):(\d+)", text)
    if match is None:
        return None
    days, hours, minutes, seconds = map(int, match.groups(default="0"))
    return timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds).total_seconds()
