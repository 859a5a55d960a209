"""Explains unknown options on the command line. Most are settings that were written as flags, as TRL takes them."""

import re
import shlex
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from itertools import takewhile
from typing import NamedTuple

from pydantic import ValidationError

from ulysft.config.error_messages import advice_for_key, is_known_name, join_problems, settings_page
from ulysft.config.overrides import parse_overrides
from ulysft.config.schema import SETTING_FIELDS, Config
from ulysft.config.trainer_names import TRANSLATED_VALUES, Advice
from ulysft.errors import UserError
from ulysft.redaction import has_secret

_FLAG = re.compile(r"--?[A-Za-z][\w.-]*(=|$)")  # A negative number is a value, and not a flag.
_OVERRIDE = re.compile(r"[\w.]+=")
# These are sections in a settings file, but as flags they can only mean one setting.
_SETTING_OF_SECTION = {"model": "model.name", "data": "data.train"}
# What our other commands, accelerate, torchrun and DeepSpeed's launcher call an option.
_OTHER_NAMES = {
    "--nproc": ("num_processes", "nproc_per_node", "num_gpus", "gpus"),
    "--gpus-per-node": ("nproc", "num_gpus", "gpus"),
    "--gpu": ("gpu_type",),
    "--gpu-type": ("gpu",),
    "--host-memory": ("mem",),
    "--mem": ("host_memory",),
}


class Flag(NamedTuple):
    """An unknown option, with the words that were given as its value."""

    name: str  # As it was typed, with its dashes.
    values: list[str]

    @property
    def key(self) -> str:
        return _as_key(self.name)

    @property
    def value(self) -> str:
        """The value as an override would have it. A flag without a value is true, and several values are a list."""
        if len(self.values) > 1:
            return f"[{','.join(self.values)}]"
        return self.values[0] if self.values else "true"


def find_flags(arguments: Sequence[str], unparsed: Collection[str]) -> list[Flag]:
    """Return the flags among the `unparsed` words of the `arguments`, each with its value."""
    flags = []
    for index, word in enumerate(arguments):
        if word not in unparsed or not _FLAG.match(word):
            continue
        name, equals_sign, value = word.partition("=")
        following = takewhile(lambda text: not _FLAG.match(text) and not _OVERRIDE.match(text), arguments[index + 1 :])
        flags.append(Flag(name, [value] if equals_sign else list(following)))
    return flags


def explain_flags(flags: Sequence[Flag], options: Sequence[str], command: str, *, takes_settings: bool) -> UserError:
    """Say for each flag what to write in its place. `options` are the real options of the `command`."""
    lines = []
    hint = f"See `{command} --help`."
    for flag in flags:
        advice = ""
        if option := _intended_option(flag, options, takes_settings=takes_settings):
            advice = f"Did you mean {option}?"
        elif takes_settings and (advice := _advice_as_setting(flag)):
            hint = f"Settings are written as key=value, and are listed in {settings_page()}."
        lines.append(f"Unknown option {flag.name}. {advice}".rstrip())
    return UserError(join_problems(lines), hint)


def _as_key(option: str) -> str:
    return option.lstrip("-").replace("-", "_")


def _intended_option(flag: Flag, options: Sequence[str], *, takes_settings: bool) -> str | None:
    """Return the real option that a flag is a misspelling of, if there is one."""
    option_by_key = {name: option for option in options for name in _OTHER_NAMES.get(option, ())}
    option_by_key |= {_as_key(option): option for option in reversed(options)}
    if flag.key in option_by_key:
        return option_by_key[flag.key]
    if takes_settings and is_known_name(flag.key):  # `--output_dir` is the setting, although `--output` is near.
        return None
    matches = get_close_matches(flag.key, option_by_key, n=1, cutoff=0.7)
    return option_by_key[matches[0]] if matches else None


def _advice_as_setting(flag: Flag) -> str:
    """Return the override to write in place of a flag, or else the advice that its key gets in a settings file."""
    key = _SETTING_OF_SECTION.get(flag.key, flag.key)
    is_inside_setting = key.startswith(tuple(f"{setting}." for setting in SETTING_FIELDS))  # As in data.columns.text.
    is_setting = key in SETTING_FIELDS or is_inside_setting
    advice = Advice("", key, keeps_value=True) if is_setting else advice_for_key(key)
    is_section = advice.setting in Config.model_fields and advice.setting not in SETTING_FIELDS
    # The value of a flag that is only nearly known is never repeated. It may be a secret, as in `--token`.
    is_certain = is_setting or is_known_name(key)
    if advice.setting is None or is_section or not is_certain:
        return advice.text

    if translated := TRANSLATED_VALUES.get(f"{key.rpartition('.')[2]}={flag.value.lower()}"):
        return f"Write {translated} instead."
    value = flag.value if advice.keeps_value and _can_repeat(advice.setting, flag) else "VALUE"
    override = shlex.quote(f"{advice.setting}={value}")
    remark = advice.text.removeprefix(f"Did you mean {advice.setting}?")
    return f"Write {override} instead.{remark}"


def _can_repeat(setting: str, flag: Flag) -> bool:
    """Return whether the flag's value holds no secret, and is valid for the setting."""
    if any(has_secret(value) for value in flag.values):
        return False
    if setting == "task" and ":" in flag.value:  # Validating this would import the user's code.
        return True
    try:
        # A flag without a value is a boolean, which an override of a text setting would read as the text "true".
        value = parse_overrides([f"{setting}={flag.value}"])[0].value if flag.values else True
        for name in reversed(setting.split(".")):
            value = {name: value}
        Config.model_validate(value)
    except (UserError, ValidationError):
        return False
    return True
