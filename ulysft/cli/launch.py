"""What the commands that run on several ranks share: running as a rank, and ending with one message."""

import argparse
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator

from ulysft.cli import options
from ulysft.distributed.launcher import start_ranks, visible_gpus
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, logger
from ulysft.runtime.environment import no_warnings, prepare_environment
from ulysft.topology import Launch
from ulysft.versions import require_supported


def add_nproc(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--nproc", type=int, metavar="N", help="ranks to start here (default: one for each GPU, or 1)")


def on_ranks(args: argparse.Namespace, work: Callable[[], int]) -> int:
    """Run `work` here if this is a rank, and otherwise start the ranks, with the same arguments."""
    with one_message():
        require_supported()
    prepare_environment()
    launch = Launch.from_environment()
    if args.nproc is not None and args.nproc < 1:
        raise UserError(f"--nproc is {args.nproc}.", "Give a number above zero.")
    if launch.world_size == 1 and "RANK" not in os.environ and (count := args.nproc or visible_gpus()) > 1:
        with no_warnings():  # the first rank gives the notes
            config = options.read_settings(args)
        options.check_deepspeed(config, aside=True)
        return start_ranks([sys.executable, "-P", "-m", "ulysft", *args.argv], count)
    if launch.world_size == 1:
        return work()
    try:
        return work()
    except UserError:
        raise
    except Failure as failure:
        message = None if failure.quiet else str(failure)
    except Exception:
        message = f"rank {launch.rank}: {traceback.format_exc()}"
    if message:
        logger.error(message, extra=ANY_RANK)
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
