"""Starts the ranks for a command that runs on several, and has them end with one error message between them."""

import argparse
import contextlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from typing import NoReturn

from ulysft.cli import options
from ulysft.distributed.launcher import start_ranks, visible_gpus
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, logger
from ulysft.runtime.environment import no_warnings, prepare_environment
from ulysft.topology import Launch
from ulysft.versions import require_supported

# A launcher kills all ranks as soon as one ends, so the others give rank 0 this long to print an error. It needs longer
# before the ranks have met, since it may be behind them.
_SECONDS_FOR_RANK0_AFTER_MEETING = 1
_SECONDS_FOR_RANK0_BEFORE_MEETING = 3


def add_nproc(parser: argparse.ArgumentParser) -> None:
    nproc_help = "the number of ranks to start on this machine (default: one for each GPU, or 1 without a GPU)"
    parser.add_argument("--nproc", type=int, metavar="N", help=nproc_help)


def launch_or_run(args: argparse.Namespace, work: Callable[[], int]) -> int:
    """Run `work` on every rank, and return the exit status.

    If a launcher has started this process, or one rank is enough, `work` runs here. Otherwise this process starts the
    ranks with its own arguments, and each of them comes back to this function.
    """
    with report_failure_once():
        require_supported()
    prepare_environment()
    launch = Launch.from_environment()
    if args.nproc is not None and args.nproc < 1:
        raise UserError(f"--nproc is {args.nproc}.", "Expected a number of ranks above zero.")
    if launch.world_size != 1:
        return _run_as_one_of_several_ranks(work, launch.rank)
    if "RANK" not in os.environ:
        rank_count = args.nproc or visible_gpus()
        if rank_count > 1:
            return _check_settings_and_start_ranks(args, rank_count)
    return work()


@contextlib.contextmanager
def report_failure_once() -> Iterator[None]:
    """Report only once a mistake that every rank finds by itself, before the ranks have met.

    Rank 0 prints it, and the launcher then ends the others while they wait. Should one outlive its wait, it prints
    the message only if it is its node's local rank 0.
    """
    try:
        yield
    except Failure as failure:
        launch = Launch.from_environment()
        if launch.rank != 0:
            time.sleep(_SECONDS_FOR_RANK0_BEFORE_MEETING)
        failure.quiet = launch.local_rank > 0
        raise


def _check_settings_and_start_ranks(args: argparse.Namespace, rank_count: int) -> int:
    with no_warnings():  # Rank 0 will print the notes on the settings.
        config = options.read_settings(args)
    options.check_deepspeed(config, in_subprocess=True)
    return start_ranks([sys.executable, "-P", "-m", "ulysft", *args.argv], rank_count)


def _run_as_one_of_several_ranks(work: Callable[[], int], rank: int) -> int:
    """Run `work`, and end the process immediately after any error but a `UserError`, which `main` reports."""
    try:
        return work()
    except UserError:
        raise
    except Failure as failure:
        _abort(None if failure.quiet else str(failure))
    except Exception:
        _abort(f"rank {rank}: {traceback.format_exc()}")


def _abort(message: str | None) -> NoReturn:
    """Print the message, or give rank 0 the time to print its own, and then end this process."""
    if message:
        logger.error(message, extra=ANY_RANK)
    else:
        time.sleep(_SECONDS_FOR_RANK0_AFTER_MEETING)
    os._exit(Failure.status)  # A normal exit would wait for collectives that will never finish.
