"""The kinds of value that settings take, each with its own checks."""

import codecs
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from ulysft.errors import UserError
from ulysft.tasks import task_class
from ulysft.units import parse_count, parse_duration


def _duration(value: Any) -> Any:
    parse_duration(str(value), "It")
    return value


def _whole_steps(value: Any) -> Any:
    if isinstance(value, float) and 0 < value < 1:  # the Trainer reads that as a share of the run
        raise UserError("It is a fraction.", f"Give whole steps, or train.warmup_ratio={value} in its place.")
    return value


def _resume(value: Any) -> Any:
    if isinstance(value, bool):
        raise UserError("It is no switch.", "Give auto, never, or a checkpoint's path.")
    return value


def _rope(rope: dict[str, Any]) -> dict[str, Any]:
    """Transformers would compute with a `yes` as 1."""
    for key, value in rope.items():
        if key not in ("rope_type", "type", "truncate") and holds(value, bool | str):
            raise UserError(f"{key} is {value!r}.", f"Give {key} as a number.")
    return rope


def holds(value: Any, kind: Any) -> bool:
    return any(isinstance(one, kind) for one in (value if isinstance(value, list | tuple) else [value]))


def _task(name: str) -> str:
    task_class(name)
    return name


def _encoding(name: str) -> str:
    try:
        "".encode(name)  # refuses codecs such as base64 too
    except (LookupError, UnicodeError):
        raise UserError(f"There is no codec {name}.", "Give one of Python's, such as cp1250 or shift_jis.") from None
    return codecs.lookup(name).name


def _steps(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?m", value):  # as a count, that would be millions
        raise UserError(f"It is {value!r}.", "Give a number of steps: only train.save_every takes a duration.")
    return value


def _layers(value: Any) -> Any:
    if value != "auto" and not (isinstance(value, int) and value >= 0):
        raise UserError(f"It is {value!r}.", "Give auto, true, false or a number of layers.")
    return value


def _listed(names: Any) -> Any:
    return [name.strip() for name in names.split(",")] if isinstance(names, str) else names


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise UserError("It is no pattern.", f"Give a regular expression; this one has: {error}.") from None
    return text


def _figure(name: Any) -> str:
    if not isinstance(name, str):
        raise UserError("It is no name.", "Give an evaluation figure, such as loss, or null.")
    return name.removeprefix("eval_")


def _loggers(names: Any) -> Any:
    return [] if names in (None, "none", ["none"]) else _listed(names)


Count = Annotated[int, BeforeValidator(lambda value: parse_count(value, "It"))]
Duration = Annotated[str, BeforeValidator(_duration)]
Share = Annotated[float, Field(ge=0, lt=1)]
NonEmpty = Annotated[str, Field(min_length=1)]
Auto = Literal["auto"]
Epoch = Literal["epoch"]
Names = Annotated[list[NonEmpty], BeforeValidator(_listed)]
Pattern = Annotated[NonEmpty, AfterValidator(_pattern)]
Steps = Annotated[Count, BeforeValidator(_steps)]
WarmupSteps = Annotated[int, Field(ge=0), BeforeValidator(_whole_steps)]
Resume = Annotated[NonEmpty, BeforeValidator(_resume)]
Rope = Annotated[dict[str, Any], AfterValidator(_rope)]
TaskName = Annotated[str, AfterValidator(_task)]
Encoding = Annotated[str, AfterValidator(_encoding)]
Layers = Annotated[bool | int | Auto, BeforeValidator(_layers)]
Figure = Annotated[NonEmpty, BeforeValidator(_figure)]
Loggers = Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(_loggers)]
