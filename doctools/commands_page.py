"""Writes the reference page of commands, from the same parsers and docstrings that give `--help`."""

import argparse
import inspect
import re
import textwrap
from importlib import import_module

from ulysft.cli import COMMANDS

_INTRODUCTION = """\
# Commands

This page lists every command with its options. `ulysft COMMAND --help` prints the same text. Most commands also take
the run's [settings](settings.md), from a file and as `key=value` arguments."""
# Help texts are plain text. These words become code: options, `key=value`, and names with a dot or an underscore.
_CODE_WORD = re.compile(r"`[^`]+`|(?<![\w-])--[\w-]+|[\w./*-]*(?:[a-z][._][a-z]|\w=\w)[\w./=*-]*[\w/*]")


def render() -> str:
    """Return the page's Markdown."""
    overview = ["| Command | What it does |", "| --- | --- |"]
    for name, summary in COMMANDS.items():
        overview.append(f"| [`ulysft {name}`](#ulysft-{name}) | {_table_cell(summary)} |")
    paragraphs = [_INTRODUCTION, "\n".join(overview)]
    for name in COMMANDS:
        command = import_module(f"ulysft.cli.{name}")
        parser = argparse.ArgumentParser(add_help=False)
        command.add_arguments(parser)
        paragraphs += [f"## `ulysft {name}`", *_description(str(inspect.getdoc(command))), _option_table(name, parser)]
    return "\n\n".join(paragraphs) + "\n"


def _description(docstring: str) -> list[str]:
    """Return a docstring's paragraphs as Markdown. An indented paragraph holds example commands."""
    return [
        f"```bash\n{textwrap.dedent(paragraph)}\n```" if paragraph.startswith(" ") else _markdown(paragraph)
        for paragraph in docstring.split("\n\n")
    ]


def _option_table(command_name: str, parser: argparse.ArgumentParser) -> str:
    lines = ["| Argument | Meaning |", "| --- | --- |"]
    for action in parser._actions:
        if action.help == argparse.SUPPRESS:
            continue
        if not action.help:
            raise ValueError(f"The argument {_usage(action)} of `ulysft {command_name}` has no help text.")
        usage = _usage(action).replace("|", r"\|")
        lines.append(f"| `{usage}` | {_table_cell(action.help % vars(action))} |")
    return "\n".join(lines)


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
