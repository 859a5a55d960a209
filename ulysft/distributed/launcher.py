"""Starts ranks on this node, for a command that no launcher has started."""

import os
import signal
import subprocess
import time

import psutil

from ulysft.log import logger
from ulysft.runtime import no_gpu
from ulysft.runtime.host import end_with_parent
from ulysft.topology import free_port

_Process = subprocess.Popen[bytes]

_POLL_SECONDS = 0.05
# After a rank has exited with an error, the others get this long to say why, or to close their files.
_GRACE_SECONDS = 10.0


def visible_gpus() -> int:
    """Count the GPUs to start ranks on. A lone task of srun, such as `srun --pty bash`, owns all that it sees."""
    if not no_gpu.drivers():  # This saves importing torch.
        return 0
    import torch

    return torch.cuda.device_count()


def start_ranks(command: list[str], count: int) -> int:
    """Run `command` as `count` ranks, and return the job's exit status.

    Unlike torchrun, this passes signals on and waits for the ranks to save, however long their step takes.
    """
    job_env = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
    }
    processes: list[_Process] = []

    def forward_signal(signal_number: int, frame: object) -> None:
        for process in processes:
            process.send_signal(signal_number)

    for signal_number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, forward_signal)
    try:
        for rank in range(count):
            env = job_env | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
            processes.append(subprocess.Popen(command, env=env, preexec_fn=end_with_parent))
        statuses = _wait_for_outcome(processes)
        # If a signal has killed a rank, this process knows more about it than the other ranks could say.
        was_killed = any(status is not None and status < 0 for status in statuses)
        if not was_killed:
            _wait_for_remaining(processes)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    return _job_status(statuses)


def _wait_for_outcome(processes: list[_Process]) -> list[int | None]:
    """Wait until a rank fails or the work is done. Return each rank's status, which is None if it has not exited."""
    while True:
        statuses = [process.poll() for process in processes]
        has_failed = any(statuses)
        if has_failed or None not in statuses:
            return statuses
        # Once a rank has succeeded, all have passed the last collective, so one that is frozen has nothing left to do.
        if 0 in statuses and not any(map(_is_running, processes)):
            return statuses
        time.sleep(_POLL_SECONDS)


def _wait_for_remaining(processes: list[_Process]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_running(process: _Process) -> bool:
    """Whether the process has neither exited nor been frozen, as by SIGSTOP."""
    return process.poll() is None and psutil.Process(process.pid).status() != psutil.STATUS_STOPPED


def _job_status(statuses: list[int | None]) -> int:
    """Return the lowest status other than 0, so that a rank's death by a signal comes first. That is logged too."""
    failures = [(status, rank) for rank, status in enumerate(statuses) if status]
    if not failures:
        return 0
    status, rank = min(failures)
    if status > 0:
        return status
    killed_by = signal.Signals(-status)
    message = f"Rank {rank} was killed by {killed_by.name}, so the job ends without waiting for train.timeout."
    if killed_by == signal.SIGKILL:
        message += " The usual cause is that host memory ran out. `ulysft plan` shows how much the run needs."
    logger.error(message)
    return 128 + killed_by.value  # This is how shells report a signal.
