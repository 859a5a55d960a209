"""Turns pydantic's validation errors into a message that names the setting and the fix."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ulysft.config.data_settings import SOURCE_SETTINGS, Source
from ulysft.config.schema import SETTING_FIELDS, Config
from ulysft.config.trainer_names import TRAINER_NAMES, Advice, trainer_of_recipe
from ulysft.errors import UserError, suggest
from ulysft.shipped import shipped
from ulysft.tasks.registry import TaskNotFound

ErrorDetails = Mapping[str, Any]  # One entry of `ValidationError.errors()`.

_UNKNOWN_KEY_ERROR_TYPES = ("extra_forbidden", "invalid_key")
_EXPECTED = "Expected "
# What a setting expects, for the types of pydantic's errors whose own messages are unclear.
_EXPECTED_BY_ERROR_TYPE = {
    "string_type": "text in quotes",
    "string_too_short": "text that is not empty",
    **dict.fromkeys(("int_type", "int_parsing", "int_from_float"), "a whole number"),
    **dict.fromkeys(("bool_type", "bool_parsing"), "true or false"),
    **dict.fromkeys(("float_type", "float_parsing"), "a number"),
    "list_type": "a list such as [a,b]",
    "dict_type": "a mapping such as {key: value}",
    **dict.fromkeys(("tuple_type", "too_long", "missing"), "a list of two numbers"),  # The only tuple is a pair.
}


def explain_validation_error(
    failure: ValidationError, path: str | PathLike[str] | None, overridden_keys: Collection[str]
) -> UserError:
    """Describe all unknown keys, or else the first invalid value.

    A message begins with `path`, the settings file, unless its key was set by an override.
    """

    def file_prefix(key: str) -> str:
        return "" if path is None or key in overridden_keys else f"{path}: "

    errors = failure.errors()
    for error in errors:
        setting = _dotted(error["loc"][:2])
        if setting in SOURCE_SETTINGS and "mapping" in error["loc"]:
            problem, hint = _explain_mistake_in_source(error)
            return UserError(f"{file_prefix(setting)}{problem}", hint)
    unknown_keys = [_dotted(error["loc"]) for error in errors if error["type"] in _UNKNOWN_KEY_ERROR_TYPES]
    if unknown_keys:
        # All are listed, because a file that was written for a different trainer has dozens.
        lines = [
            f"{file_prefix(key)}Unknown setting {key}. {advice_for_key(key).text}".rstrip() for key in unknown_keys
        ]
        hint = f"All settings are listed in {settings_page()}."
        trainer = trainer_of_recipe([key for key in unknown_keys if key not in overridden_keys])
        if path is not None and trainer:
            command = f"ulysft import {shlex.quote(str(path))} --output run.yaml"
            hint = f"If this file was written for {trainer}, translate it with `{command}`. {hint}"
        return UserError(join_problems(lines), hint)

    first_error = errors[0]
    # After the setting's key, a location continues with a list index or the alternative of a union.
    key_depth = 1 if first_error["loc"][0] in SETTING_FIELDS else 2
    key = _dotted(first_error["loc"][:key_depth])
    if first_error["type"] == "model_type":
        example = next(name for name in SETTING_FIELDS if name.startswith(f"{key}."))
        hint = f"Set one of its keys, such as {example}."
        return UserError(f"{file_prefix(key)}{key} is a section of settings, so it cannot have a single value.", hint)
    cause = first_error.get("ctx", {}).get("error")
    if isinstance(cause, TaskNotFound):
        return UserError(f"{file_prefix(key)}{cause.problem}", cause.hint)
    errors_of_key = [error for error in errors if _dotted(error["loc"][:key_depth]) == key]
    return UserError(f"{file_prefix(key)}{key} is {first_error['input']!r}.", hint_for_errors(errors_of_key))


def _explain_mistake_in_source(error: ErrorDetails) -> tuple[str, str]:
    """Return the problem and the hint for an entry of data.train or data.eval that is a mapping."""
    location = error["loc"]
    entry = _dotted(location[:2])
    if location[2] == "list":
        entry = f"Entry {location[3] + 1} of {entry}"
    key = location[location.index("mapping") + 1]
    if error["type"] == "missing":
        return (
            f"{entry} has no path.",
            "Write the entry as in {path: train.jsonl, weight: 2}, with a space after each colon.",
        )
    if error["type"] in _UNKNOWN_KEY_ERROR_TYPES:
        keys = list(Source.model_fields)
        return f"{entry} has the unknown key {key}.{suggest(str(key), keys)}", f"A source's keys are {', '.join(keys)}."
    return f"{entry} has {key}: {error['input']!r}.", hint_for_errors([error])


def hint_for_errors(errors: Sequence[ErrorDetails]) -> str:
    """Join the hints for one setting's errors into a sentence. A setting of several types fails once for each."""
    hints = list(dict.fromkeys(_hint_for_error(error).rstrip(".") for error in errors))
    for hint in hints:
        if not hint.startswith(_EXPECTED):  # A validator has recognized the mistake, so the other types do not matter.
            return f"{hint}."
    separator = "; or " if any(", " in hint for hint in hints) else ", or "
    return _EXPECTED + separator.join(hint.removeprefix(_EXPECTED) for hint in hints) + "."


def join_problems(lines: Sequence[str]) -> str:
    """Join problems for a `UserError`. The hint follows a single problem on its line, and several on a new line."""
    return lines[0] if len(lines) == 1 else "\n".join(lines) + "\n"


def settings_page() -> Path:
    return shipped("docs", "reference", "settings.md")


def _hint_for_error(error: ErrorDetails) -> str:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UserError) and cause.hint:  # One of the validators in `setting_types` has raised it.
        return cause.hint
    if error["type"] in _EXPECTED_BY_ERROR_TYPE:
        return _EXPECTED + _EXPECTED_BY_ERROR_TYPE[error["type"]]
    is_out_of_range = error["type"].startswith(("greater_than", "less_than"))
    return error["msg"].replace("Input should be ", _EXPECTED + ("a number " if is_out_of_range else ""))


def _dotted(location: Sequence[int | str]) -> str:
    return ".".join(map(str, location))


def is_known_name(key: str) -> bool:
    """Return whether a key's last part is exactly the name of one of our settings, or of another trainer's."""
    section, _, name = key.rpartition(".")
    return name in TRAINER_NAMES or name in _advice_by_setting_name(section)


def advice_for_key(unknown_key: str) -> Advice:
    """Say which setting an unknown key may stand for, or why it is not needed. The text is empty if nothing is near.

    Only the last parts of the keys are compared, because with `train.` before both, any two names look alike.
    """
    section, _, name = unknown_key.rpartition(".")
    setting_advice = _advice_by_setting_name(section)
    all_advice = setting_advice | TRAINER_NAMES
    # The other trainers have hundreds of names, so one of those must match more closely.
    if matches := get_close_matches(name, all_advice, n=1, cutoff=0.9):
        return all_advice[matches[0]]
    if matches := get_close_matches(name, setting_advice, n=1, cutoff=0.75):
        return setting_advice[matches[0]]
    # The name may be one word of a setting's name, as `targets` is of `target_modules`.
    words = {name, name.removesuffix("s")}
    if matches := [candidate for candidate in setting_advice if words & set(candidate.split("_"))]:
        return setting_advice[min(matches, key=len)]
    return Advice("")


def _advice_by_setting_name(section: str) -> dict[str, Advice]:
    """Map the last part of each key to a question that suggests it. Keys in `section` override their namesakes."""
    keys = list(SETTING_FIELDS)
    if not section:
        keys += Config.model_fields  # At the top level, the name of a section may be meant too.
    keys.sort(key=lambda key: key.rpartition(".")[0] == section)
    return {key.rpartition(".")[2]: Advice(f"Did you mean {key}?", key, keeps_value=True) for key in keys}
