"""Check this machine, or under a launcher every node of the job. The exit status is 1 if a run would not work."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator

from ulysft.cli import options
from ulysft.cluster.doctor.findings import Finding, render
from ulysft.log import ANY_RANK, logger
from ulysft.runtime import environment
from ulysft.topology import Launch
from ulysft.units import parse_duration, parse_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    add = parser.add_argument
    add("--size", help="what each rank sends when bandwidth is measured (default: 256MB on GPUs, else 8MB)")
    add("--timeout", default="5m", help="for the ranks to meet, a collective, and the trial run (default: 5m)")


def run(args: argparse.Namespace) -> int:
    config = options.read_settings(args, or_example=False)
    timeout, size = parse_duration(args.timeout, "--timeout"), parse_size(args.size, "--size") if args.size else None
    caches = environment.compile_caches()
    environment.prepare_environment()
    with _output_to_stderr():
        from ulysft.cluster.doctor.rounds import Doctor

        doctor = Doctor(config, caches, timeout, size)
        findings = doctor.examine()
    # Ranks without findings end well: a launcher that saw one fail would kill the one that is about to print.
    status = _report(findings, args.json) if findings else 0
    if doctor.stuck:  # the usual way out waits for collectives that will never finish
        sys.stdout.flush()
        os._exit(status)
    return status


def _report(findings: list[Finding], as_json: bool) -> int:
    healthy = all(finding.level != "fail" for finding in findings)
    if Launch.from_environment().rank > 0:
        logger.info(render(findings), extra=ANY_RANK)
    elif as_json:
        print(json.dumps({"ok": healthy, "findings": [finding.as_json() for finding in findings]}, indent=2))
    else:
        print(render(findings))
    return 0 if healthy else 1


@contextlib.contextmanager
def _output_to_stderr() -> Iterator[None]:
    """DeepSpeed, Gloo and NCCL log to standard output, the last two from C++."""
    sys.stdout.flush()
    kept = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        sys.stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)
