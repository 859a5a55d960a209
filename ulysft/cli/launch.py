"""What the commands that run on several ranks share: starting them, and ending with one message."""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator

from ulysft.errors import Failure, UserError
from ulysft.runtime.cpu_adam import prepare_environment
from ulysft.runtime.no_gpu import drivers
from ulysft.topology import Launch, free_port
from ulysft.versions import require_supported

_LOST_PEER = re.compile(r"closed by peer|reset by peer|Broken pipe|remote process exited|Read error", re.IGNORECASE)


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start here (default: one for each GPU, or 1)")


def on_ranks(args: argparse.Namespace, work: Callable[[], int]) -> int:
    """Run `work` here if this is a rank, and otherwise start the ranks, with the same words."""
    with one_message():
        require_supported()
    prepare_environment()
    launch = Launch.from_environment()
    if args.nproc is not None and args.nproc < 1:
        raise UserError(f"--nproc is {args.nproc}. Give a number above zero.")
    if launch.world_size == 1 and "RANK" not in os.environ and (count := args.nproc or _gpus()) > 1:
        return _start_ranks(args.words, count)
    if launch.world_size == 1:
        return work()
    try:
        return work()
    except UserError:
        raise
    except Failure as failure:
        message = None if failure.quiet else f"error: {failure}"
    except Exception as error:
        lost = _LOST_PEER.search(str(error))
        cause = "another rank has ended. Its message, if it left one, is above." if lost else traceback.format_exc()
        message = f"rank {launch.rank}: {cause}"
    if message:
        print(message, file=sys.stderr, flush=True)
    else:
        time.sleep(1)  # launchers kill the rest when one ends, and the first rank is still to speak
    os._exit(1)  # the usual way out waits for collectives that will never finish


@contextlib.contextmanager
def one_message() -> Iterator[None]:
    """For mistakes that each rank finds by itself, before they have met."""
    try:
        yield
    except Failure as failure:
        launch = Launch.from_environment()
        if launch.rank:
            time.sleep(3)  # by now the first rank has said it, and the launcher has ended this one
        failure.quiet = launch.local_rank > 0
        raise


def _gpus() -> int:
    """A lone task of srun, such as the shell of `srun --pty bash`, has all the GPUs that it sees."""
    if not drivers():
        return 0
    import torch

    return torch.cuda.device_count()


def _start_ranks(words: list[str], count: int) -> int:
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
            command = [sys.executable, "-P", "-m", "ulysft", *words]
            ranks.append(subprocess.Popen(command, env=env, preexec_fn=_end_with_parent))
        while None in (statuses := [rank.poll() for rank in ranks]) and not any(statuses):
            time.sleep(0.05)
        deadline = time.monotonic() + 10  # for the others to say why, or to close their files
        while None in [rank.poll() for rank in ranks] and time.monotonic() < deadline:
            time.sleep(0.05)
    finally:
        for process in ranks:
            process.kill()
            process.wait()
    status, rank = min(((status, rank) for rank, status in enumerate(statuses) if status), default=(0, 0))
    if status < 0:
        hint = " The kernel does that when host memory runs out: see `ulysft plan`." * (status == -signal.SIGKILL)
        print(f"error: Rank {rank} was killed by {signal.Signals(-status).name}.{hint}", file=sys.stderr)
    return 128 - status if status < 0 else status


def _end_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG
