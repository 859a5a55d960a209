"""The `ulysft` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from ulysft import __version__
from ulysft.errors import Failure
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


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Every rank parses the same arguments; one of them says what is wrong.
        first = Launch.from_environment().rank == 0
        self.exit(2, f"error: {redact(message)}. See `{self.prog} --help`.\n" if first else None)


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0].startswith("--local_rank="):  # `deepspeed --module` puts it before the command
        arguments.pop(0)
    top = _Parser(
        prog="ulysft",
        description="Exact fine-tuning on very long documents.",
        epilog="commands:\n" + "\n".join(f"  {name:9} {job}" for name, job in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    top.add_argument("--version", action="version", version=__version__)
    top.add_argument("command", choices=COMMANDS, metavar="COMMAND")
    name = top.parse_args(arguments[:1] or ["--help"]).command

    # Only the chosen command is imported, so that `ulysft steps` answers at once.
    command = import_module(f"ulysft.cli.{name}")
    parser = _Parser(prog=f"ulysft {name}", description=command.__doc__, allow_abbrev=False)
    command.add_arguments(parser)
    args = parser.parse_intermixed_args(arguments[1:])
    args.argv = arguments
    _quiet_libraries()
    try:
        # Ranks check for themselves, and the doctor reports.
        if name in ("prepare", "inspect", "plan", "export", "generate"):
            require_supported()
        status = command.run(args)
        sys.stdout.flush()
    except Failure as failure:
        if not failure.quiet:
            logger.error(failure, extra=ANY_RANK)
        status = failure.status
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:  # as in `ulysft inspect | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        status = 0
    sys.exit(status or 0)


def _quiet_libraries() -> None:
    """Libraries read these when they are imported. A value that the user set stays."""
    for name, value in {
        "TRANSFORMERS_VERBOSITY": "error",
        "DATASETS_VERBOSITY": "error",
        "HF_HUB_VERBOSITY": "error",
        "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
        "TORCH_CPP_LOG_LEVEL": "ERROR",
    }.items():
        os.environ.setdefault(name, value)
