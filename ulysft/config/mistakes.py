"""Turns what the schema refuses into a message that names the key and the fix."""

from collections.abc import Callable
from difflib import get_close_matches
from typing import Any

from ulysft.config.schema import Config, setting_names
from ulysft.config.trainer_names import TRAINER_NAMES
from ulysft.errors import UserError
from ulysft.shipped import shipped

_UNKNOWN = ("extra_forbidden", "invalid_key")
_PLAIN = {
    "string_type": "Make it text, in quotes",
    "int_parsing": "Make it a whole number",
    "int_from_float": "Make it a whole number",
    "bool_parsing": "Make it true or false",
    "float_parsing": "Make it a number",
}


def explain(errors: list[Any], origin: Callable[[str], str]) -> UserError:
    """`errors` are pydantic's. `origin` gives what goes before a key's message: the file that set it."""
    # All at once: a file written for another trainer has dozens.
    if unknown := [".".join(map(str, error["loc"])) for error in errors if error["type"] in _UNKNOWN]:
        lines = [f"{origin(key)}Unknown setting {key}. {_instead(key)}".rstrip() for key in unknown]
        hint = f"{shipped('docs', 'settings.md')} lists them all."
        return UserError("\n".join(lines) + "\n" * (len(lines) > 1), hint)
    names, place = setting_names(), [str(part) for part in errors[0]["loc"]]
    key = place[0] if place[0] in names else ".".join(place[:2])
    if errors[0]["type"] == "model_type":
        example = next(name for name in names if name.startswith(f"{key}."))
        return UserError(f"{origin(key)}{key} is a section, not a value.", f"Set one of its keys, such as {example}.")
    depth = key.count(".") + 1
    own = [error for error in errors if error["loc"][:depth] == errors[0]["loc"][:depth]]
    return UserError(f"{origin(key)}{key} is {errors[0]['input']!r}.", hint_for(own))


def hint_for(errors: list[Any]) -> str:
    """A setting that takes several types fails once for each."""
    hints = [getattr(error.get("ctx", {}).get("error"), "hint", None) or _plainly(error) for error in errors]
    first, *others = dict.fromkeys(hint.rstrip(".") for hint in hints)
    return first + "".join(f"; or {hint[0].lower()}{hint[1:]}" for hint in others) + "."


def _plainly(error: Any) -> str:
    return _PLAIN.get(error["type"]) or error["msg"].replace("Input should be", "Make it")


def _instead(key: str) -> str:
    """Only the last parts are compared: with `train.` before both, any two names look alike."""
    section, _, name = key.rpartition(".")
    ours = [*setting_names(), *(() if section else Config.model_fields)]
    ours.sort(key=lambda one: one.rpartition(".")[0] == section)  # of two with one name, that of this section stays
    own = {one.rpartition(".")[2]: f"Did you mean {one}?" for one in ours}
    known = TRAINER_NAMES | own
    near = get_close_matches(name, known, n=1, cutoff=0.9) or get_close_matches(name, own, n=1, cutoff=0.75)
    near = near or sorted((one for one in own if {name, name.removesuffix("s")} & {*one.split("_")}), key=len)
    return known[near[0]] if near else ""
