"""Turns pydantic's validation errors into a message that names the setting and the fix."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from os import PathLike
from typing import Any

from pydantic import ValidationError

from ulysft.config.schema import SETTING_FIELDS, Config
from ulysft.config.trainer_names import TRAINER_NAMES
from ulysft.errors import UserError
from ulysft.shipped import shipped
from ulysft.tasks.registry import TaskNotFound

ErrorDetails = Mapping[str, Any]  # One entry of `ValidationError.errors()`.

_UNKNOWN_KEY_ERROR_TYPES = ("extra_forbidden", "invalid_key")
_HINTS_BY_ERROR_TYPE = {
    "string_type": "Make it text, in quotes",
    "int_parsing": "Make it a whole number",
    "int_from_float": "Make it a whole number",
    "bool_parsing": "Make it true or false",
    "float_parsing": "Make it a number",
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
    unknown_keys = [_dotted(error["loc"]) for error in errors if error["type"] in _UNKNOWN_KEY_ERROR_TYPES]
    if unknown_keys:
        # They are listed all at once, because a file that was written for another trainer has dozens.
        lines = [f"{file_prefix(key)}Unknown setting {key}. {_suggest_setting(key)}".rstrip() for key in unknown_keys]
        problem = lines[0] if len(lines) == 1 else "\n".join(lines) + "\n"
        return UserError(problem, f"{shipped('docs', 'settings.md')} lists them all.")

    first_error = errors[0]
    # After the setting's key, a location continues with a list index or the alternative of a union.
    key_depth = 1 if first_error["loc"][0] in SETTING_FIELDS else 2
    key = _dotted(first_error["loc"][:key_depth])
    if first_error["type"] == "model_type":
        example = next(name for name in SETTING_FIELDS if name.startswith(f"{key}."))
        hint = f"Set one of its keys, such as {example}."
        return UserError(f"{file_prefix(key)}{key} is a section, not a value.", hint)
    cause = first_error.get("ctx", {}).get("error")
    if isinstance(cause, TaskNotFound):
        return UserError(f"{file_prefix(key)}{cause.problem}", cause.hint)
    errors_of_key = [error for error in errors if _dotted(error["loc"][:key_depth]) == key]
    return UserError(f"{file_prefix(key)}{key} is {first_error['input']!r}.", hint_for_errors(errors_of_key))


def hint_for_errors(errors: Sequence[ErrorDetails]) -> str:
    """Join the hints for one setting's errors into a sentence. A setting of several types fails once for each."""
    first_hint, *other_hints = dict.fromkeys(_hint_for_error(error).rstrip(".") for error in errors)
    alternatives = [f"; or {hint[0].lower()}{hint[1:]}" for hint in other_hints]
    return first_hint + "".join(alternatives) + "."


def _hint_for_error(error: ErrorDetails) -> str:
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, UserError) and cause.hint:  # One of the validators in `setting_types` has raised it.
        return cause.hint
    if error["type"] in _HINTS_BY_ERROR_TYPE:
        return _HINTS_BY_ERROR_TYPE[error["type"]]
    return error["msg"].replace("Input should be", "Make it")


def _dotted(location: Sequence[int | str]) -> str:
    return ".".join(map(str, location))


def _suggest_setting(unknown_key: str) -> str:
    """Say which setting an unknown key may stand for, or why it is not needed. Empty if nothing is near.

    Only the last parts of the keys are compared, because with `train.` before both, any two names look alike.
    """
    section, _, name = unknown_key.rpartition(".")
    setting_advice = _advice_by_setting_name(section)
    all_advice = TRAINER_NAMES | setting_advice
    # The other trainers have hundreds of names, so one of those must match more closely.
    if matches := get_close_matches(name, all_advice, n=1, cutoff=0.9):
        return all_advice[matches[0]]
    if matches := get_close_matches(name, setting_advice, n=1, cutoff=0.75):
        return setting_advice[matches[0]]
    # The name may be one word of a setting's name, as `targets` is of `target_modules`.
    words = {name, name.removesuffix("s")}
    if matches := [candidate for candidate in setting_advice if words & set(candidate.split("_"))]:
        return setting_advice[min(matches, key=len)]
    return ""


def _advice_by_setting_name(section: str) -> dict[str, str]:
    """Map the last part of each key to a question that suggests it. Of two with one name, that in `section` wins."""
    keys = list(SETTING_FIELDS)
    if not section:
        keys += Config.model_fields  # At the top level, the name of a section may be meant too.
    keys.sort(key=lambda key: key.rpartition(".")[0] == section)
    return {key.rpartition(".")[2]: f"Did you mean {key}?" for key in keys}
