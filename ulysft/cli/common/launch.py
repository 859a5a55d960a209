"""Starts the ranks for a command that runs on several, and has them end with one error message between them."""

from __future__ import annotations

import argparse
import contextlib
import functools
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from ulysft.cli.common import options
from ulysft.distributed.launcher import start_ranks, visible_gpus
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, logger
from ulysft.runtime import no_gpu
from ulysft.runtime.environment import no_warnings, prepare_environment
from ulysft.topology import Launch
from ulysft.versions import require_supported

if TYPE_CHECKING:
    from ulysft.config import Config

# A launcher kills all ranks as soon as one ends, so the others give rank 0 this long to print an error. It needs longer
# before the ranks have met, since it may be behind them.
_SECONDS_FOR_RANK0_AFTER_MEETING = 1
_SECONDS_FOR_RANK0_BEFORE_MEETING = 3


def add_nproc(parser: argparse.ArgumentParser) -> None:
    nproc_help = "the number of ranks to start on this machine (default: one for each GPU, or 1 without a GPU)"
    parser.add_argument("--nproc", type=int, metavar="N", help=nproc_help)


def launch_or_run(args: argparse.Namespace, work: Callable[[], int], check_paths: Callable[[Config], None]) -> int:
    """Run `work` on every rank, and return the exit status.

    If a launcher has started this process, or one rank is enough, `work` runs here. Otherwise this process starts the
    ranks with its own arguments, and each of them comes back to this function. Before it starts any rank, it
    checks the settings, and passes them to `check_paths`.
    """
    with report_failure_once():
        require_supported()
    prepare_environment()
    launch = Launch.from_environment()
    if args.nproc is not None and args.nproc < 1:
        raise UserError(f"--nproc is {args.nproc}.", "Expected a number of ranks above zero.")
    if launch.world_size != 1:
        return _run_as_one_of_several_ranks(work, launch.rank)
    if "RANK" in os.environ:
        return work()

    @functools.cache
    def checked_settings() -> Config:
        with no_warnings():  # Rank 0 will print the notes on the settings.
            return read_checked_settings(args, check_paths)

    # Counting the GPUs imports torch, so the quick checks come first. Settings from a pipe can be read only once.
    if args.nproc is None and no_gpu.drivers() and not (args.config and Path(args.config).is_fifo()):
        checked_settings()
    rank_count = args.nproc or visible_gpus()
    if rank_count <= 1:
        return work()
    options.check_deepspeed(checked_settings(), in_subprocess=True)
    return start_ranks([sys.executable, "-P", "-m", "ulysft", *args.argv], rank_count)


def read_checked_settings(args: argparse.Namespace, check_paths: Callable[[Config], None]) -> Config:
    """Load the settings and check their paths, before the ranks have met.

    A job on several nodes leaves the paths until its ranks have met. The nodes may see different files, and if one
    node ended now, the others would wait for it until train.timeout.
    """
    launch = Launch.from_environment()
    with report_failure_once():
        config = options.read_settings(args)
        if launch.world_size == launch.ranks_per_node:
            check_paths(config)
    return config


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
