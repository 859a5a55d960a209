"""The annotated types that the schema gives its settings, with the validators behind them.

A validator raises `UserError`, of which only the hint is shown: `error_messages` names the setting and its value.
A hint that begins with "Expected" is joined with those of the other types that the setting takes.
"""

import codecs
import re
import sys
from enum import Enum, auto
from typing import Annotated, Any, Literal, get_args, get_origin
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field

from ulysft.errors import UserError
from ulysft.tasks import BUILT_IN_TASKS, task_class
from ulysft.units import parse_count, parse_duration

_NON_NUMERIC_ROPE_KEYS = ("rope_type", "type", "truncate")


class ReadAs(Enum):
    """Marks a setting, as in `Annotated[str, ReadAs.PATH]`, to tell the loader how to read its value."""

    # The command line gives the text as it was typed. As YAML, `### Answer:` would be a comment and `[A]` a list.
    # On a mapping, the mark applies to its entries.
    VERBATIM = auto()
    # The text is verbatim too, and a leading `~` stands for the home folder.
    PATH = auto()


def scalar_types(annotation: Any) -> set[Any]:
    """Return the types of all single values in an annotation, however deeply nested in unions, lists and mappings."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return {type(choice) for choice in arguments}
    if origin is Annotated:
        return scalar_types(arguments[0])
    if arguments:
        return set().union(*map(scalar_types, arguments))
    return {annotation}


def takes_only_text(annotation: Any) -> bool:
    """Return whether every single value of a setting is a string or null."""
    return scalar_types(annotation) - {type(None)} == {str}


def takes_numbers_but_no_boolean(annotation: Any) -> bool:
    types = scalar_types(annotation)
    return (int in types or float in types) and bool not in types


def is_or_contains(value: Any, value_type: Any) -> bool:
    """Return whether the value has the type, or is a list or tuple with an item that has it."""
    items = value if isinstance(value, list | tuple) else [value]
    return any(isinstance(item, value_type) for item in items)


def task_class_to_name(task: Any) -> Any:
    """Turn a task's class into the name under which it is saved and found again. Any other value is left as it is."""
    if not isinstance(task, type):
        return task
    for name, built_in in BUILT_IN_TASKS.items():
        if task is built_in:
            return name
    name = f"{task.__module__}:{task.__qualname__}"
    if getattr(sys.modules.get(task.__module__), task.__qualname__, None) is not task:
        raise UserError(
            f"The task's class cannot be imported by its name, {name}, so the run's settings could not be saved.",
            "Define the class at the top level of a module, and not inside a function or a class.",
        )
    return name


def _check_task(name: str) -> str:
    task_class(name)
    return name


def _parse_count(value: Any) -> int:
    return parse_count(value, "The value")


def _check_duration(value: Any) -> Any:
    parse_duration(str(value), "The value")
    return value


def _refuse_minutes(value: Any) -> Any:
    """Refuse `10m` where steps are expected. It looks like a duration, but as a count it would be ten million."""
    if isinstance(value, str) and re.fullmatch(r"[\d.]+ ?m", value):
        hint = "Use a number of steps or 'epoch', because this setting does not take a duration."
        raise UserError("The value is a duration.", hint)
    return value


def _refuse_warmup_fraction(value: Any) -> Any:
    """Point to `warmup_ratio`, because Transformers' Trainer reads a fraction here as a share of the run."""
    if isinstance(value, float) and 0 < value < 1:
        hint = f"Expected a whole number of steps. For a fraction of the run, set train.warmup_ratio={value} instead."
        raise UserError("The value is a fraction.", hint)
    return value


def _refuse_percentage(value: Any) -> Any:
    """Show how to write `20%` or `20` as a fraction."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(%?)", str(value))
    if match and (match[2] or float(match[1]) > 1) and float(match[1]) < 100:
        hint = f"Expected a fraction less than 1. For {match[1]}%, write {float(match[1]) / 100:g}."
        raise UserError("The value is a percentage.", hint)
    return value


def _refuse_boolean_resume(value: Any) -> Any:
    if isinstance(value, bool):
        raise UserError("The value is a boolean.", "Expected 'auto', 'never' or the path of a checkpoint.")
    return value


def _check_rope_numbers(rope: dict[str, Any]) -> dict[str, Any]:
    """Refuse text and booleans where a number belongs. Transformers would compute with a `yes` as 1."""
    for key, value in rope.items():
        if key not in _NON_NUMERIC_ROPE_KEYS and is_or_contains(value, bool | str):
            raise UserError(f"{key} is {value!r}.", f"Expected a number for {key}.")
    return rope


def _canonical_encoding(name: str) -> str:
    try:
        "".encode(name)  # Unlike `codecs.lookup`, this also refuses codecs that are not for text, such as base64.
    except (LookupError, UnicodeError):
        hint = "Expected the name of a text encoding that Python knows, such as cp1252 or shift_jis."
        raise UserError(f"There is no codec {name}.", hint) from None
    return codecs.lookup(name).name


def _check_function_name(name: str) -> str:
    location, _, function = name.rpartition(":")
    if not location or not function.isidentifier():
        hint = "Expected a Python file or module and the name of a function in it, as in prep.py:clean."
        raise UserError(f"{name} does not name a function.", hint)
    return name


def _check_layer_count(value: Any) -> Any:
    is_count_or_boolean = isinstance(value, int) and value >= 0
    if value != "auto" and not is_count_or_boolean:
        raise UserError(f"The value is {value!r}.", "Expected 'auto', true, false or a number of layers.")
    return value


def _split_at_commas(names: Any) -> Any:
    if isinstance(names, str):
        return [name.strip() for name in names.split(",")]
    return names


def _check_regex(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise UserError("The value does not compile.", f"Expected a valid regular expression ({error}).") from None
    return text


def _check_server_url(url: str) -> str:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0  # Reading the port also checks that it is a number.
    except ValueError:
        has_address = False
    if not has_address or parts.scheme not in ("http", "https") or re.search(r"[\s?#]", url):
        hint = "Expected an http or https URL without a query, such as http://localhost:8000."
        raise UserError("The value is not the URL of a server.", hint)
    return url


def _canonical_metric_name(name: Any) -> str:
    """Accept `eval_loss`, as Transformers' Trainer spells it, for `loss`."""
    if not isinstance(name, str):
        raise UserError("The value is not text.", "Expected null or the name of an evaluation metric, such as loss.")
    return name.removeprefix("eval_")


def _check_set_name(name: str) -> str:
    """A set's name becomes a part of metrics' names, in which the trackers allow only some characters."""
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,63}", name):
        hint = "Expected a name of up to 64 letters, digits, underscores and hyphens, such as long_documents."
        raise UserError(f"{name} cannot be a part of a metric's name.", hint)
    return name


def _parse_class_labels(labels: Any) -> Any:
    """Turn integers and booleans into the names that they have as labels, and require two or more distinct names."""
    labels = _split_at_commas(labels)
    if not isinstance(labels, list | tuple):
        return labels
    names = [str(label).lower() if isinstance(label, bool) else str(label) for label in labels]
    if len(names) < 2 or len(set(names)) < len(names):
        raise UserError("The labels are too few, or one is repeated.", "Expected two or more different labels.")
    return names


def _parse_logger_names(names: Any) -> Any:
    if names in (None, "none", ["none"]):
        return []
    return _split_at_commas(names)


Auto = Literal["auto"]
Epoch = Literal["epoch"]

Count = Annotated[int, BeforeValidator(_parse_count)]  # A whole number above zero, which may be written 10M or 128Ki.
StepCount = Annotated[Count, BeforeValidator(_refuse_minutes)]
WarmupSteps = Annotated[int, Field(ge=0), BeforeValidator(_refuse_warmup_fraction)]
LayerCount = Annotated[bool | int | Auto, BeforeValidator(_check_layer_count)]
Proportion = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_refuse_percentage)]
Duration = Annotated[str, BeforeValidator(_check_duration)]

Text = Annotated[str, Field(min_length=1)]
OptionalVerbatimText = Annotated[Text | None, ReadAs.VERBATIM]
PathText = Annotated[Text, ReadAs.PATH]
OptionalPath = Annotated[Text | None, ReadAs.PATH]
NameList = Annotated[list[Text], BeforeValidator(_split_at_commas)]
ClassLabels = Annotated[list[Text], BeforeValidator(_parse_class_labels)]

Regex = Annotated[Text, AfterValidator(_check_regex)]
FunctionName = Annotated[str, AfterValidator(_check_function_name)]
SetName = Annotated[str, AfterValidator(_check_set_name)]
ServerUrl = Annotated[str, AfterValidator(_check_server_url)]
Encoding = Annotated[str, AfterValidator(_canonical_encoding)]
MetricName = Annotated[Text, BeforeValidator(_canonical_metric_name)]
Resume = Annotated[PathText, BeforeValidator(_refuse_boolean_resume)]
TaskName = Annotated[str, AfterValidator(_check_task), BeforeValidator(task_class_to_name), ReadAs.VERBATIM]
RopeParameters = Annotated[dict[str, Any], AfterValidator(_check_rope_numbers)]
LoggerNames = Annotated[list[Literal["tensorboard", "wandb", "mlflow"]], BeforeValidator(_parse_logger_names)]
