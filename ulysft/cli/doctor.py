"""Check a machine or a cluster for problems that would stop a run or slow it down.

The doctor checks the installed libraries, the GPUs, the host memory, the compiler, the attention kernels, the network
and the disk. It then trains a tiny model for two steps, and compares the gradients with those of plain Transformers.
Without a launcher, the doctor checks this machine. Under a launcher such as torchrun, deepspeed or srun, it checks
every node of the job, and measures the bandwidth between the ranks.

Each finding is ok, WARN (a run would be slow or at risk) or FAIL (a run would not work). Every warning and failure
comes with a fix. The exit status is 1 if any check has failed.

The settings are optional. If you pass them, the doctor checks the model's attention heads, the precision, the DeepSpeed
config and the output_dir of that run.

    ulysft doctor --config run.yaml
"""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from ulysft.cli.common import options
from ulysft.cluster.doctor.findings import Finding, failed_checks, render
from ulysft.log import ANY_RANK, logger
from ulysft.runtime import environment
from ulysft.topology import Launch
from ulysft.units import parse_duration, parse_size

_STDOUT, _STDERR = 1, 2  # The file descriptors.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add(
        "--size",
        metavar="SIZE",
        help="how much data each rank sends when the bandwidth is measured (default: 256MB on GPUs, 8MB on CPUs)",
    )
    add(
        "--timeout",
        default="5m",
        metavar="DURATION",
        help="how long to wait for the ranks to connect, for each collective, and for the trial training run "
        "(default: 5m)",
    )


def run(args: argparse.Namespace) -> int:
    config = options.read_settings(args, or_example=False)
    timeout = parse_duration(args.timeout, "--timeout")
    message_size = parse_size(args.size, "--size") if args.size else None
    original_caches = environment.compile_caches()
    environment.prepare_environment()
    with _stdout_to_stderr():
        from ulysft.cluster.doctor.runner import Doctor

        doctor = Doctor(config, original_caches, timeout, message_size)
        findings = doctor.examine()
    # A rank without findings exits with 0. A launcher that saw it fail would kill the rank that is about to print.
    status = 1 if failed_checks(findings) else 0
    if findings:
        _print_report(findings, args.stdout, as_json=args.json)
    if doctor.stuck:  # A normal exit would wait for collectives that will never finish.
        args.stdout.flush()
        os._exit(status)
    return status


def _print_report(findings: list[Finding], stdout: TextIO, *, as_json: bool) -> None:
    """Print rank 0's report. Any other rank has findings only if it is cut off, and logs them to standard error."""
    if Launch.from_environment().rank > 0:
        logger.info(render(findings), extra=ANY_RANK)
    elif as_json:
        report = {"ok": not failed_checks(findings), "findings": [finding.as_json() for finding in findings]}
        print(json.dumps(report, indent=2), file=stdout)
    else:
        print(render(findings), file=stdout)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep standard output free for the report, although DeepSpeed, Gloo and NCCL log to it.

    The last two write from C++, so it is the file descriptor that is redirected.
    """
    sys.stdout.flush()
    saved_stdout = os.dup(_STDOUT)
    os.dup2(_STDERR, _STDOUT)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_stdout, _STDOUT)
        os.close(saved_stdout)
