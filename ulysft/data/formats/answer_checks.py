"""Refuses a record if a field that no format uses shows that its answer should not be learned as it stands."""

import re
from typing import Any

from ulysft.data.chat.adapters.loss_flags import bad_answer_error
from ulysft.data.field_usage import Fields, FieldUsage, is_blank, parse_flag
from ulysft.data.formats.choices import CHOICE_LIST_FIELDS
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.columns import CHOICE_FIELD
from ulysft.data.sources.records import BadRecord, plain_name, quote

_QUALITY_LABELS = ("label", "kto_tag")
_LABEL_BEFORE_CHOICE = re.compile(r"^\s*\(?[A-Ja-j0-9][.):]\s*")  # As in "(B) Paris".
_ONLY_A_CHOICE_LABEL = re.compile(r"\s*\(?[A-Ja-j0-9][.)]?\s*(<|$)")  # The "<" is the beginning of the stop token.


def check_quality_labels(other_fields: Fields, usage: FieldUsage, *, zero_is_false: bool) -> None:
    """Raise BadRecord if a label marks the answer as bad, as in datasets for KTO. Pop one that marks it as good.

    Outside KTO's own formats, a `label` of 0 or 1 is the number of a class. Only with `zero_is_false` is it a boolean.
    """
    for name, value in list(other_fields.items()):
        if plain_name(name) not in _QUALITY_LABELS or usage.ignores(name):
            continue
        is_boolean = zero_is_false or plain_name(name) != "label" or str(value).strip().lower() in ("true", "false")
        if not is_boolean:
            continue
        if parse_flag(value) == 0 and not usage.allows_bad_answers:
            raise bad_answer_error(name, value, usage)
        if parse_flag(value) == 1:
            del other_fields[name]


def check_choices_are_shown(other_fields: Fields, example: RawExample, usage: FieldUsage) -> None:
    """Raise BadRecord if the answer is the label of a choice, such as "B", but the prompt lacks the choices.

    `choices.py` adds them to a question. This is for a prompt that is used as it is written, such as a conversation.
    """
    if usage.began_in_format_1 or not isinstance(example, RawTextExample) or not example.answers:
        return
    names = _choice_field_names(other_fields, usage)
    if not names:
        return

    start, stop = example.answers[-1]
    text = example.text
    answer_without_thinking = text[start:stop].rpartition("</think>")[2].rpartition("<|message|>")[2]
    if not _ONLY_A_CHOICE_LABEL.match(answer_without_thinking):
        return
    prompt = text[:start]
    choices = _choice_texts([other_fields[name] for name in names])
    if not all(choice in prompt for choice in choices):
        problem = (
            f"The answer is only the label of a choice, but the choices in the field {quote(names[0])} are not in the "
            "prompt."
        )
        hint = (
            f"Put the choices into the question. To train without them instead, set {usage.setting_to_ignore(names)}."
        )
        raise BadRecord("choices not shown", problem, hint)


def require_choices_in_prompt(other_fields: Fields, example: RawExample, usage: FieldUsage) -> None:
    """Raise BadRecord if a record that is to be answered by sampling has choices which its prompt does not show."""
    names = _choice_field_names(other_fields, usage)
    if not any(plain_name(name) in CHOICE_LIST_FIELDS for name in names) or not isinstance(example, RawTextExample):
        return
    if not all(choice in example.text for choice in _choice_texts([other_fields[name] for name in names])):
        problem = f"The choices in the field {quote(names[0])} are not in the prompt, so the model would not see them."
        raise usage.field_error("choices not shown", problem, names[0], "Add them to the prompt with data.transform")


def _choice_field_names(other_fields: Fields, usage: FieldUsage) -> list[str]:
    names = [
        name
        for name, value in other_fields.items()
        if CHOICE_FIELD.fullmatch(plain_name(name)) and not usage.ignores(name) and not is_blank(value)
    ]
    # A single field with a name such as "a" is not a set of choices.
    return [] if len(names) == 1 and plain_name(names[0]) not in CHOICE_LIST_FIELDS else names


def _choice_texts(choices: Any) -> list[str]:
    """Return the texts of the choices without their labels, since a prompt may label them differently.

    The choices may be a list, a mapping from their labels, or objects with a `text`.
    """
    if isinstance(choices, dict):
        choices = choices.get("text", list(choices.values()))
    if isinstance(choices, list):
        return [text for choice in choices for text in _choice_texts(choice)]
    return [_LABEL_BEFORE_CHOICE.sub("", str(choices)).strip()]
