"""Turns `key=value` words from the command line, and mappings from Python, into overrides of single settings."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple, get_origin

from ulysft.config.data_settings import SOURCE_SETTINGS
from ulysft.config.schema import SETTING_FIELDS
from ulysft.config.setting_types import ReadAs, task_class_to_name
from ulysft.config.yaml_loader import YAML_ERRORS, load_yaml
from ulysft.errors import UserError
from ulysft.tasks import Task

_DOTTED_KEY = re.compile(r"\w+(\.[\w -]+)*")
_FILES_OF_A_MODEL = ("config.json", "adapter_config.json", "checkpoint.json", "run.json")


class Override(NamedTuple):
    """A new value for a dotted key. The key may name a whole section, whose value is then a mapping."""

    key: str
    value: Any


def parse_overrides(overrides: Sequence[str] | Mapping[str, Any]) -> list[Override]:
    """Read a list of `key=value` words, or a mapping that is nested or has dotted keys."""
    if isinstance(overrides, Mapping):
        return [_from_python(key, value) for key, value in overrides.items()]
    return [_from_command_line(word, next_word) for word, next_word in zip_longest(overrides, overrides[1:])]


def _from_python(key: str, value: Any) -> Override:
    if key != "task":
        return Override(key, value)
    if isinstance(value, Task):
        name = type(value).__name__
        hint = f"Pass the class itself: {name}, without parentheses."
        raise UserError(f"The task setting is an instance of {name}.", hint)
    return Override(key, task_class_to_name(value))


def _from_command_line(word: str, next_word: str | None) -> Override:
    key, equals_sign, text = word.partition("=")
    if not equals_sign or not _DOTTED_KEY.fullmatch(key):
        hint = _hint_for_stray_word(word, next_word)
        raise UserError(f"The argument {word!r} is not a setting of the form key=value.", hint)
    if _is_verbatim(key) and not _asks_for_yaml(key, text):
        return Override(key, text)
    try:
        return Override(key, load_yaml(text, key))
    except YAML_ERRORS:
        hint = "Write a list as [a,b] and a mapping as {a: 1}, and put the argument in quotes for the shell."
        raise UserError(f"Cannot read the value in {word!r} as YAML.", hint) from None


def _hint_for_stray_word(word: str, next_word: str | None) -> str:
    if word.lower().endswith((".yaml", ".yml")):
        return f"To use it as the settings file, write --config {word}."
    if word in SETTING_FIELDS and next_word and "=" not in next_word:
        return f"Write {shlex.quote(f'{word}={next_word}')}."
    if any(os.path.isfile(os.path.join(word, file)) for file in _FILES_OF_A_MODEL):
        return f"To use it as the model, write {shlex.quote(f'model.name={word}')}."
    return "Write a setting without spaces, as in train.lr=1e-5, or pass a settings file with --config."


def _is_verbatim(key: str) -> bool:
    """Return whether the schema marks `key` as text that is taken as it was typed, and not as YAML."""
    setting = ".".join(key.split(".")[:2])
    field = SETTING_FIELDS.get(setting)
    if field is None or not any(isinstance(mark, ReadAs) for mark in field.metadata):
        return False
    if get_origin(field.annotation) is dict:
        return key != setting  # An entry such as `data.columns.answer` is text, but the whole mapping is YAML.
    return key == setting


def _asks_for_yaml(key: str, text: str) -> bool:
    """Return whether the value of a verbatim setting is null, is in quotes, or is a list or a mapping of sources."""
    is_quoted = len(text) > 1 and text[0] == text[-1] and text[0] in "'\""
    is_list_or_mapping = text[:1] + text[-1:] in ("[]", "{}") and key in SOURCE_SETTINGS
    return text == "null" or is_quoted or is_list_or_mapping
