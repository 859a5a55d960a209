"""The `ulysft` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

A module's docstring is its `--help` text, and `run` returns the exit status, or None for success.
"""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from ulysft import __version__
from ulysft.errors import Failure, UserError
from ulysft.log import ANY_RANK, logger
from ulysft.redaction import redact
from ulysft.topology import Launch
from ulysft.versions import require_supported

COMMANDS = {
    "train": "fine-tune a model",
    "steps": "count the optimizer steps of a run",
    "inspect": "show the examples, with what will be learned highlighted",
    "prepare": "tokenize the data into the store ahead of time",
    "cache": "list the stores, and remove old ones",
    "plan": "say whether a run fits, with which settings, and how long it takes",
    "eval": "score a model, an adapter or a checkpoint on the evaluation data",
    "generate": "write a model's own answers to the evaluation data",
    "export": "turn a checkpoint into a Hugging Face folder",
    "slurm": "print an sbatch script for a run",
    "doctor": "check the compiler, kernels, memory and network",
    "examples": "copy the examples, launchers and DeepSpeed configs into a folder",
}
# The commands that import the large libraries in this process. Those that run on ranks check the versions on each rank,
# and the doctor reports them.
_CHECK_VERSIONS_FIRST = ("prepare", "inspect", "plan", "export", "generate")
_INTERRUPTED_STATUS = 130  # This is what a shell reports after Ctrl-C.
_QUIET_ENVIRONMENT = {
    "TRANSFORMERS_VERBOSITY": "error",
    "DATASETS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "TORCH_CPP_LOG_LEVEL": "ERROR",
}


class _Parser(argparse.ArgumentParser):
    """Reports a mistake in one line, and only on rank 0, since every rank parses the same arguments."""

    def error(self, message: str) -> NoReturn:
        if Launch.from_environment().rank != 0:
            self.exit(UserError.status)
        self.exit(UserError.status, f"error: {redact(message)}. See `{self.prog} --help`.\n")


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command that the arguments name, and exit with its status."""
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0].startswith("--local_rank="):  # `deepspeed --module` puts this before the command.
        arguments.pop(0)
    name = _parse_command_name(arguments)

    # Only the chosen command is imported, so that `ulysft steps` answers at once.
    command = import_module(f"ulysft.cli.{name}")
    parser = _Parser(prog=f"ulysft {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(arguments[1:])
    args.argv = arguments  # A command that starts ranks gives them the same arguments.
    _quiet_libraries()
    sys.exit(_run_command(name, command, args))


def _parse_command_name(arguments: list[str]) -> str:
    """Return the command that the first argument names. Exits after `--help`, `--version` or a mistake."""
    command_lines = [f"  {name:9} {summary}" for name, summary in COMMANDS.items()]
    parser = _Parser(
        prog="ulysft",
        description="Exact fine-tuning on very long documents.",
        epilog="\n".join(["commands:", *command_lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    return parser.parse_args(arguments[:1] or ["--help"]).command


def _run_command(name: str, command: ModuleType, args: argparse.Namespace) -> int:
    """Run a command and return its exit status. A `Failure` is printed as one message, without a traceback."""
    try:
        if name in _CHECK_VERSIONS_FIRST:
            require_supported()
        status = command.run(args)
        sys.stdout.flush()
        return status or 0
    except Failure as failure:
        if not failure.quiet:
            logger.error(failure, extra=ANY_RANK)
        return failure.status
    except KeyboardInterrupt:
        return _INTERRUPTED_STATUS
    except BrokenPipeError:
        # The reader has gone, as in `ulysft inspect | head`. Python flushes again at exit, which must not fail.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _quiet_libraries() -> None:
    """Turn down the libraries' logging. They read these variables on import, and a value that the user set stays."""
    for name, value in _QUIET_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
