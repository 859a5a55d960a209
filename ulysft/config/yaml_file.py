"""Reads a YAML settings file, and refuses the mistakes that YAML itself would accept silently."""

import contextlib
import re
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import yaml
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from ulysft.config.text_file import read_settings_file
from ulysft.config.yaml_loader import YAML_ERRORS, load_yaml
from ulysft.errors import UserError
from ulysft.shipped import shipped

_Mapping = TypeVar("_Mapping")

# These characters look like a space, but are text to YAML. They come with text that is pasted from a web page.
_UNUSUAL_SPACE = "[\u00a0\u1680\u2000-\u200d\u202f\u205f\u2060\u3000\ufeff]"
# Inside a value such a character may be meant, as in a file's name. At a value's ends, and as indentation, it is not.
_UNUSUAL_SPACE_AT_EDGE = re.compile(rf"(?:^|(?<=[\s:,\[{{-])){_UNUSUAL_SPACE}|{_UNUSUAL_SPACE}(?=[\s:,\]}}]|$)")
_COMMENT_START = re.compile(r"(^|[ \t])#")
_UNQUOTED_MARKER = re.compile(r"^[ \t]*(?P<key>(?:prompt_)?marker):[ \t]+(?P<value>#.*?)\s*$", re.MULTILINE)


def read_yaml_file(path: Path) -> DictConfig:
    """Read a settings file. Its `${...}` references stay unresolved, since overrides may change what they refer to."""
    return _read_mapping(path, OmegaConf.create)


def read_plain_yaml(path: Path) -> dict[Any, Any]:
    """Read the settings file of another program, in which `${...}` is only text."""
    return _read_mapping(path, dict)


def _read_mapping(path: Path, convert: Callable[[dict[Any, Any]], _Mapping]) -> _Mapping:
    text = read_settings_file(path)
    _refuse_unusual_spaces(text, path)
    _refuse_unquoted_marker(text, path)
    try:
        is_mapping = isinstance(yaml.compose(text), yaml.MappingNode | None)
        if is_mapping:
            return convert(dict(load_yaml(text) or {}))
    except (*YAML_ERRORS, OmegaConfBaseException) as error:
        mark = getattr(error, "problem_mark", None)
        location = f"{path}:{mark.line + 1}" if mark else path
        problem = getattr(error, "problem", None) or str(error).splitlines()[0]
        hint = (
            "Indent with spaces, and not with tabs."
            if repr("\t") in problem
            else "Check the indentation and the quotes."
        )
        raise UserError(f"{location} is not valid YAML: {problem}.", hint) from None
    hint = f"Write `key: value` lines, as in {shipped('examples', 'demo.yaml')}."
    raise UserError(f"{path} does not hold settings, because it is not a YAML mapping.", hint)


def _refuse_unquoted_marker(text: str, path: Path) -> None:
    """Refuse `marker: ### Answer:`, which YAML reads as null followed by a comment."""
    if match := _UNQUOTED_MARKER.search(text):
        line = _line_number(text, match.start())
        hint = f'Write {match["key"]}: "{match["value"]}" with the quotes. For no marker, write {match["key"]}: null.'
        raise UserError(f"{path}:{line}: YAML reads an unquoted # as a comment.", hint)


def _refuse_unusual_spaces(text: str, path: Path) -> None:
    """Refuse a character that passes for a space. Quoted text, block scalars and comments may hold any character."""
    quoted_spans = _quoted_spans(text)
    for match in _UNUSUAL_SPACE_AT_EDGE.finditer(text):
        index = match.start()
        line_start = text.rfind("\n", 0, index) + 1
        in_comment = _COMMENT_START.search(text[line_start:index])
        if in_comment or any(index in span for span in quoted_spans):
            continue
        character = f"{unicodedata.name(match[0]).lower()} (U+{ord(match[0]):04X})"
        location = f"{path}:{_line_number(text, index)}: Column {index - line_start + 1}"
        raise UserError(
            f"{location} holds a {character}, which YAML does not read as a space.",
            "Replace it with an ordinary space. If the character is part of a value, put the value in quotes.",
        )


def _quoted_spans(text: str) -> list[range]:
    """Return the index range of each quoted or block scalar, up to the first syntax error."""
    spans = []
    with contextlib.suppress(yaml.YAMLError):  # An unusual space may itself be what stops the scanner.
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and not token.plain:
                spans.append(range(token.start_mark.index, token.end_mark.index))
    return spans


def _line_number(text: str, index: int) -> int:
    return text.count("\n", 0, index) + 1
