"""The `ulysft` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`.

A module's docstring is its `--help` text, and `run` returns the exit status, or None for success.
"""

import argparse
import io
import logging
import os
import sys
import textwrap
from collections.abc import Sequence
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType
from typing import NoReturn

from ulysft import __version__
from ulysft.errors import Failure, UserError, suggest
from ulysft.log import ANY_RANK, logger
from ulysft.shipped import shipped
from ulysft.topology import Launch
from ulysft.versions import require_supported

COMMANDS = {
    "train": "fine-tune a model",
    "steps": "count the optimizer steps of a run",
    "inspect": "show the examples, and which of their tokens are trained on",
    "prepare": "tokenize the data into the token cache ahead of time",
    "cache": "list the token caches, and remove old ones",
    "plan": "estimate a run's memory and time, and find settings that fit",
    "eval": "measure a model, an adapter or a checkpoint on the evaluation data",
    "needle": "measure how well a model retrieves facts, by length and depth",
    "report": "write one HTML page with the results of one or more runs",
    "generate": "generate answers to prompts",
    "score": "run a reward model, a classifier or a language model over a file",
    "export": "convert a checkpoint to a model or adapter in Hugging Face's format",
    "slurm": "print an sbatch script for a run",
    "doctor": "check that this machine or cluster is ready for training",
    "import": "translate an Axolotl or TRL recipe into ulysft's settings",
    "examples": "copy the examples, launchers and DeepSpeed JSONs into a folder",
}
# What to do instead of a command that other tools have.
_ADVICE_FOR_OTHER_COMMANDS = {
    "finetune": "To fine-tune a model, run `ulysft train`.",
    "merge": "To merge a LoRA adapter into its base model, run `ulysft export` with --merge.",
    "serve": f"To serve a model with vLLM or llama.cpp, see {shipped('docs', 'guides', 'exporting.md')}.",
}
_DESCRIPTION = """\
Fine-tune Hugging Face models on very long documents.

commands:
{commands}

A run's settings come from a YAML file, from key=value arguments, or from both.
The usual order of commands is:

  ulysft inspect --config run.yaml    # Check what the model will be trained on.
  ulysft plan --config run.yaml       # Check that the run fits in memory.
  ulysft train --config run.yaml      # Train, or resume a run that has stopped.
  ulysft eval --config run.yaml model.name=runs/run/final    # Measure the result.

`ulysft COMMAND --help` describes a command and its options.
The manual is in {manual}."""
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


class _ParagraphFormatter(argparse.HelpFormatter):
    """Wraps each paragraph of a description separately. An indented paragraph is an example, and stays as it is."""

    def _fill_text(self, text: str, width: int, indent: str) -> str:
        paragraphs = []
        for paragraph in text.strip("\n").split("\n\n"):
            if not paragraph.startswith(" "):
                # Breaking at hyphens would split the names of options.
                paragraph = textwrap.fill(paragraph, width, break_on_hyphens=False, break_long_words=False)
            paragraphs.append(paragraph)
        return textwrap.indent("\n\n".join(paragraphs), indent)

    def _split_lines(self, text: str, width: int) -> list[str]:
        return textwrap.wrap(text, width, break_on_hyphens=False, break_long_words=False)


class _Parser(argparse.ArgumentParser):
    """Reports a mistake without the usage, and only on rank 0, since every rank parses the same arguments."""

    def error(self, message: str) -> NoReturn:
        hint = f"See `{self.prog} --help`."
        examples = [line.strip() for line in (self.description or "").splitlines() if line.startswith("    ")]
        if examples and "arguments are required" in message:
            hint = f"Write the command as in `{examples[0]}`."
        self.refuse(UserError(f"{message}.", hint))

    def refuse(self, error: UserError) -> NoReturn:
        self.exit(error.status, f"error: {error}\n" if Launch.from_environment().rank == 0 else None)

    def parse_command_arguments(self, arguments: list[str]) -> argparse.Namespace:
        """Parse a command's arguments. An unknown option is refused with advice on what to write in its place."""
        args, unknown = self.parse_known_intermixed_args(arguments)
        # argparse reads any word with a space as positional, even `--response_template=### Answer:`.
        suspects = [*unknown, *getattr(args, "overrides", ())]
        if any(word.startswith("-") for word in suspects):
            from ulysft.config.flags import explain_flags, find_flags

            if flags := find_flags(arguments, suspects):
                shown = [action for action in self._actions if action.help != argparse.SUPPRESS]
                known = [option for action in shown for option in action.option_strings]
                self.refuse(explain_flags(flags, known, self.prog, takes_settings="overrides" in args))
        if unknown:
            self.error(f"unrecognized arguments: {' '.join(unknown)}")
        return args


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Run the command that the arguments name, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # The data that a command shows may not fit the locale's encoding.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    arguments = list(sys.argv[1:] if argv is None else argv)
    if arguments and arguments[0].startswith("--local_rank="):  # `deepspeed --module` puts this before the command.
        arguments.pop(0)
    name = _parse_command_name(arguments)

    # Only the chosen command is imported, so that `ulysft steps` answers quickly.
    command = import_module(f"ulysft.cli.{name}")
    parser = _Parser(
        prog=f"ulysft {name}", description=command.__doc__, formatter_class=_ParagraphFormatter, allow_abbrev=False
    )
    command.add_arguments(parser)
    args = parser.parse_command_arguments(arguments[1:])
    args.argv = arguments  # A command that starts ranks gives them the same arguments.
    _quiet_libraries()
    sys.exit(_run_command(name, command, args))


def _parse_command_name(arguments: list[str]) -> str:
    """Return the command that the first argument names. Exits after `--help`, `--version` or a mistake."""
    command_lines = [f"  {name:9} {summary}" for name, summary in COMMANDS.items()]
    parser = _Parser(
        prog="ulysft",
        usage="ulysft COMMAND [options] [key=value ...]",
        description=_DESCRIPTION.format(commands="\n".join(command_lines), manual=shipped("docs")),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__, help="print ulysft's version and exit")
    name = arguments[0] if arguments else "--help"
    if name in COMMANDS:
        return name
    parser.parse_known_args([name])
    if name.startswith("-") or "=" in name:
        problem = "The first argument must be a command, as in `ulysft train --config run.yaml`."
    else:
        problem = f"Unknown command {name}.{suggest(name, COMMANDS)}"
    parser.refuse(UserError(problem, _ADVICE_FOR_OTHER_COMMANDS.get(name, "`ulysft --help` lists the commands.")))


def _run_command(name: str, command: ModuleType, args: argparse.Namespace) -> int:
    """Run a command and return its exit status. A `Failure` is printed as one message, without a traceback."""
    # A transform or a task of the user's may print. That must not end up in JSON or in a job script, so those are
    # written to `args.stdout`, and all else goes to standard error.
    args.stdout = sys.stdout
    result_is_for_a_program = name == "slurm" or getattr(args, "json", False)
    try:
        if name in _CHECK_VERSIONS_FIRST:
            require_supported()
        with redirect_stdout(sys.stderr if result_is_for_a_program else sys.stdout):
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
    # PEFT imports bitsandbytes, which on some CPUs warns about an optional 4-bit kernel even if no weight is quantized.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    # Transformers imports torchao if it is installed. That warns of compiled kernels which FP8 training does not use,
    # and makes torch warn of deprecated calls.
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)
