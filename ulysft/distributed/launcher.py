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


def visible_gpus() -> int:
    """A lone task of srun, such as the shell of `srun --pty bash`, has all the GPUs that it sees."""
    if not no_gpu.drivers():
        return 0
    import torch

    return torch.cuda.device_count()


def start_ranks(command: list[str], count: int) -> int:
    """Unlike torchrun, this passes signals on and waits for the ranks to save, however long their step takes."""
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port(), "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
    ranks: list[subprocess.Popen[bytes]] = []

    def pass_on(number: int, frame: object) -> None:
        for process in ranks:
            process.send_signal(number)

    for number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
        signal.signal(number, pass_on)
    try:
        for rank in range(count):
            env = os.environ | {k: str(v) for k, v in (shared | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            ranks.append(subprocess.Popen(command, env=env, preexec_fn=end_with_parent))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            if 0 in statuses and all(rank.poll() is not None or _is_frozen(rank) for rank in ranks):
                break  # the work is done: the last exchange is behind them all
            time.sleep(0.05)
        # For the others to say why, or to close their files. Of a rank that was killed, this process knows more.
        deadline = time.monotonic() + 10 * all((status or 0) >= 0 for status in statuses)
        while any(rank.poll() is None and not _is_frozen(rank) for rank in ranks) and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    status, rank = min(((status, rank) for rank, status in enumerate(statuses) if status), default=(0, 0))
    if status < 0:
        hint = " The kernel does that when host memory runs out: see `ulysft plan`." * (status == -signal.SIGKILL)
        name = signal.Signals(-status).name
        logger.error(f"Rank {rank} was killed by {name}, so the job ends without waiting for train.timeout.{hint}")
    return 128 - status if status < 0 else status


def _is_frozen(rank: subprocess.Popen[bytes]) -> bool:
    return psutil.Process(rank.pid).status() == psutil.STATUS_STOPPED
