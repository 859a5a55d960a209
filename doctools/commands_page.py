"""Writes the reference page of commands, from the same parsers and docstrings that give `--help`."""

import argparse
import inspect
import re
import textwrap
from collections.abc import Callable
from importlib import import_module

from ulysft.cli import COMMANDS
from ulysft.cli.common import options

_INTRODUCTION = """\
# Commands

This page lists every command with its arguments. `ulysft COMMAND --help` prints the same text."""
_SHARED_ARGUMENTS = """\
## Passing the settings

Most commands take the run's [settings](settings.md) through these arguments:"""
_TAKES_SETTINGS = "This command also takes the [arguments that pass the settings](#passing-the-settings)."
# Help texts are plain text. These words become code: options, folders, `key=value`, and dotted or underscored names.
_CODE_WORD = re.compile(
    r"`[^`]+`|(?<![\w-])--[\w-]+|[\w./*-]*(?:[a-z\d][._][a-z]|\w=\w)[\w./=*-]*[\w/*]|\b[a-z]+/(?!\w)"
)


def render() -> str:
    """Return the page's Markdown."""
    overview = ["| Command | What it does |", "| --- | --- |"]
    for name, summary in COMMANDS.items():
        overview.append(f"| [`ulysft {name}`](#ulysft-{name}) | {_table_cell(summary)} |")
    shared_rows = _argument_rows(options.add_settings)
    paragraphs = [_INTRODUCTION, "\n".join(overview), _SHARED_ARGUMENTS, _table(shared_rows)]

    for name in COMMANDS:
        command = import_module(f"ulysft.cli.{name}")
        rows = _argument_rows(command.add_arguments)
        paragraphs += [f"## `ulysft {name}`", *_description(str(inspect.getdoc(command)))]
        paragraphs.append(_table([row for row in rows if row not in shared_rows]))
        if shared_rows[0] in rows:
            paragraphs.append(_TAKES_SETTINGS)
    return "\n\n".join(paragraphs) + "\n"


def _description(docstring: str) -> list[str]:
    """Return a docstring's paragraphs as Markdown. An indented paragraph holds example commands."""
    return [
        f"```bash\n{textwrap.dedent(paragraph)}\n```" if paragraph.startswith(" ") else _markdown(paragraph)
        for paragraph in docstring.split("\n\n")
    ]


def _argument_rows(add_arguments: Callable[[argparse.ArgumentParser], None]) -> list[str]:
    """Return a table row for each argument that a function adds to a parser."""
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(parser)
    rows = []
    for action in parser._actions:
        if action.help == argparse.SUPPRESS:
            continue
        if not action.help:
            raise ValueError(f"The argument {_usage(action)} in {add_arguments.__module__} has no help text.")
        usage = _usage(action).replace("|", r"\|")
        rows.append(f"| `{usage}` | {_table_cell(action.help % vars(action))} |")
    return rows


def _table(rows: list[str]) -> str:
    return "\n".join(["| Argument | Meaning |", "| --- | --- |", *rows])


def _usage(action: argparse.Action) -> str:
    """Return an argument as it is typed, such as `--nodes N`."""
    value = str(action.metavar or action.dest.upper())
    if action.choices and not action.metavar:
        value = "{" + ",".join(action.choices) + "}"
    if not action.option_strings:
        return value
    if action.nargs == 0:
        return action.option_strings[0]
    return f"{action.option_strings[0]} {value}"


def _table_cell(help_text: str) -> str:
    sentence = _markdown(help_text.rstrip(".")).replace("|", r"\|")
    return f"{sentence[0].upper()}{sentence[1:]}."


def _markdown(text: str) -> str:
    return _CODE_WORD.sub(lambda match: f"`{match[0].strip('`')}`", text)
