"""Puts the choices of a multiple-choice question into its prompt, so that an answer such as "B" means something."""

import ast
import re
from contextlib import suppress
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

import numpy as np

from ulysft.data.field_usage import Fields, FieldUsage, is_blank
from ulysft.data.formats.generation.placeholders import PLACEHOLDER
from ulysft.data.sources.columns import CHOICE_FIELD
from ulysft.data.sources.records import BadRecord, parse_json, plain_name, quote
from ulysft.data.sources.values import as_text

Choices = dict[str, str]  # The text of each choice by its label, which is a letter or a number.

CHOICE_LIST_FIELDS = ("choices", "options")
_LABEL = re.compile(r"[A-Za-z]|\d{1,2}")
_LABELED_CHOICE = re.compile(r"\(?([A-Za-z])[.):]\s*(.+)", re.DOTALL)  # As in "(B) Paris".


def has_choice_fields(fields: Fields) -> bool:
    return bool(_choice_field_names(tuple(fields)))


def add_choices(question: Any, answer: Any, other_fields: Fields, usage: FieldUsage) -> tuple[Any, Any]:
    """Return the question with the record's choices after it, and the answer. The choices' fields are popped.

    An answer that is the index of a choice becomes that choice's letter. A record without choices is left as it is.
    """
    names = [name for name in _choice_field_names(tuple(other_fields)) if not usage.ignores(name)]
    if not names or usage.began_in_format_1 or not isinstance(question, str):
        return question, answer
    list_name = next((name for name in names if plain_name(name) in CHOICE_LIST_FIELDS), None)
    if list_name:
        names = [list_name]
        written_choices = _decode_cell(other_fields[list_name])
        choices = _read_list(written_choices)
        if len(choices) > 1:
            answer = _label_for_index(answer, choices, written_choices, list_name, usage)
    else:  # Datasets with a field for each choice disagree on whether their indexes count from 0 or from 1.
        choices = _read_separate_fields({name: other_fields[name] for name in names}, answer)
    if len(choices) < 2:
        return question, answer

    _require_known_choice(answer, choices, names[0], usage)
    for name in names:
        del other_fields[name]
    if _are_shown(choices, question, answer):
        return question, answer
    return "\n".join([question.rstrip(), *(f"{label}. {text}" for label, text in choices.items())]), answer


@lru_cache(maxsize=256)
def _choice_field_names(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if CHOICE_FIELD.fullmatch(plain_name(name)))


def _decode_cell(value: Any) -> Any:
    """Return a list that a table has as an array, as JSON text, or as Python's text for it, which pandas writes."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRecord):
            return parse_json(value)
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value.tolist() if isinstance(value, np.ndarray) else value


def _read_list(value: Any) -> Choices:
    """Read the field `choices` or `options`. The result is empty for anything else, such as an API's options."""
    match value:
        case {"label": list(labels), "text": list(texts)} if len(labels) == len(texts):  # This is ARC's layout.
            return _as_choices(labels, texts)
        case dict():
            return _as_choices(list(value), list(value.values()))
        case [dict(), *_] if all(isinstance(item, dict) for item in value):
            labels = [item.get("label", item.get("key")) for item in value]
            return _as_choices(labels, [item.get("text", item.get("value")) for item in value])
        case list() if len(value) <= len(ascii_uppercase):
            letters = list(ascii_uppercase[: len(value)])
            matches = [match for match in map(_LABELED_CHOICE.fullmatch, map(str, value)) if match]
            if [match[1].upper() for match in matches] == letters:
                return {match[1]: match[2] for match in matches}
            return _as_choices(letters, value)
    return {}


def _read_separate_fields(fields: Fields, answer: Any) -> Choices:
    """Read fields such as `choice_a` and `choice_b`, each of which ends in the label of its choice."""
    labels = [plain_name(name)[-1].upper() for name, value in fields.items() if not is_blank(value)]
    choices = _as_choices(labels, [value for value in fields.values() if not is_blank(value)])
    if str(answer) == PLACEHOLDER and list(fields) != ["a", "b"]:
        answer = "A"
    # Fields that are called just `a` and `b` may as well be the operands of a sum.
    if any(len(name) == 1 for name in fields) and str(answer).strip(" ().").upper() not in choices:
        return {}
    return dict(sorted(choices.items()))


def _as_choices(labels: list[Any], values: list[Any]) -> Choices:
    if not all(_LABEL.fullmatch(str(label)) for label in labels) or len(set(map(str, labels))) < len(labels):
        return {}
    try:
        return {str(label): as_text(value, "choices") for label, value in zip(labels, values, strict=True)}
    except BadRecord:
        return {}


def _label_for_index(answer: Any, choices: Choices, written_choices: Any, name: str, usage: FieldUsage) -> Any:
    """Return the label of the choice whose index the answer is, or else the answer itself."""
    if type(answer) is not int or str(answer) in choices or not 0 <= answer < len(choices):
        return answer
    if isinstance(written_choices, list) and answer in written_choices and written_choices[answer] != answer:
        problem = f"The answer {answer} is one of the choices, but it could also be the index of a different one."
        fix = "Write each answer as the label of its choice, for example with data.transform"
        raise usage.field_error("choices not shown", problem, name, fix)
    return list(choices)[answer]


def _require_known_choice(answer: Any, choices: Choices, name: str, usage: FieldUsage) -> None:
    """Refuse an answer that looks like a label or an index, but stands for none of the choices."""
    text = str(answer).strip()
    if not _LABEL.fullmatch(text) or text.upper() in map(str.upper, choices) or text in choices.values():
        return
    problem = f"The answer is {quote(answer)}, which is none of the choices, whose labels are {', '.join(choices)}."
    if text.isdecimal():
        problem += " An index is read only if it is an integer that counts from 0, and the choices are in one list."
    fix = "Write each answer as the label or the text of its choice, for example with data.transform"
    raise usage.field_error("choices not shown", problem, name, fix)


def _are_shown(choices: Choices, question: str, answer: Any) -> bool:
    """Whether the question has the choices already, and with their labels if the answer is or may be a label."""
    if str(answer) != PLACEHOLDER and str(answer).strip(" ().").upper() not in map(str.upper, choices):
        return all(text in question for text in choices.values())
    patterns = (rf"\b(?i:{label})\W{{1,4}}{re.escape(text.strip())}" for label, text in choices.items())
    return all(re.search(pattern, question) for pattern in patterns)
