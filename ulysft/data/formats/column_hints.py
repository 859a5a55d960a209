"""Guesses the `data.columns` settings with which a record that fits no format could be read.

The guesses only go into an error message. No record is ever read by them.
"""

import re
import shlex
from collections.abc import Collection

from ulysft.data.field_usage import Fields, is_blank
from ulysft.data.formats.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from ulysft.data.sources.records import quote

# For each key of RECORD_FORMATS, the least that a record needs. Each field may go under any of its names.
_MINIMAL_FIELDS: dict[str, list[tuple[str, ...]]] = {
    "documents": [("text",)],
    "pairs": [("chosen",), ("rejected",)],
    "answer pairs": [("chosen",), ("rejected",)],
    "answers": [QUESTION_FIELDS, ANSWER_FIELDS],
}
# What other datasets call each of those fields.
_LIKELY_NAMES = {
    "question": "problem|question|prompt|instruct|query|ask|request",
    "answer": "solution|answer|response|reply|target|output|completion|summary",
    "text": "content|body|document|article|code",
    "chosen": "chosen|^preferred|accept|good|win|^messages$",
    "rejected": "reject|non.?preferred|bad|los",
}
_START_OF_MESSAGES = re.compile(r"\[\{['\"](role|from|content|value)")


def find_missing_fields(fields: Fields, record_formats: str) -> list[str]:
    """Return the fields that a record lacks for the simplest of the formats."""
    return [names[0] for names in _MINIMAL_FIELDS[record_formats] if fields.keys().isdisjoint(names)]


def suggest_columns(record: Fields, fields: Fields, known_names: Collection[str], record_formats: str) -> str:
    """Return a hint with the settings that would read the record, or "" if its fields' names do not suggest any.

    `fields` are the record's fields that we know, under our names, and `known_names` are the record's names for them.
    """
    learns_answers = record_formats == "answers"
    candidates = {name: value for name, value in record.items() if not is_blank(value) and not re.search("id$", name)}
    guesses = {}
    for missing in find_missing_fields(fields, record_formats):
        guesses[missing] = _guess_field(missing, candidates, must_be_text=learns_answers)
        candidates.pop(guesses[missing], None)

    is_pair = "chosen" in fields and "rejected" in fields
    if learns_answers and not all(guesses.values()) and not is_pair:
        guesses = {"messages": _guess_messages_field(candidates, known_names)}
    if not all(guesses.values()):
        return ""
    settings = [f"data.columns.{name}={record_name}" for name, record_name in guesses.items()]
    command_line = shlex.join(setting if setting.isprintable() else quote(setting) for setting in settings)
    return f"You probably need to set {command_line}."


def _guess_field(missing: str, candidates: Fields, *, must_be_text: bool) -> str:
    for name, value in candidates.items():
        if (isinstance(value, str) or not must_be_text) and re.search(_LIKELY_NAMES[missing], name, re.IGNORECASE):
            return name
    return ""


def _guess_messages_field(candidates: Fields, known_names: Collection[str]) -> str:
    for name, value in candidates.items():
        if name not in known_names and _START_OF_MESSAGES.match(str(value)):
            return name
    return ""
