"""Explains a record that fits no format, and searches for the shortest `data.columns` with which it would be read.

A guess is shown only if the record has really been read with it. No record is ever trained on by a guess.
"""

import re
import shlex
from collections.abc import Callable, Iterator
from itertools import islice

from ulysft.data.field_usage import Fields, as_yaml_string, is_blank
from ulysft.data.formats.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.registry import RECORD_FORMATS, RecordParser
from ulysft.data.sources.columns import Columns, inner_fields_of
from ulysft.data.sources.records import BadRecord, quote
from ulysft.shipped import shipped
from ulysft.tasks import suggest_tasks

Guess = dict[str, str]  # Entries to add to data.columns.

# For each key of RECORD_FORMATS, the least that a record needs. Each field may go under any of its names.
_MINIMAL_FIELDS: dict[str, list[tuple[str, ...]]] = {
    "documents": [("text",)],
    "pairs": [("chosen",), ("rejected",)],
    "answer pairs": [("chosen",), ("rejected",)],
    "answers": [QUESTION_FIELDS, ANSWER_FIELDS],
    "prompts": [QUESTION_FIELDS],
    "texts": [("text",)],
    "scored answers": [QUESTION_FIELDS, ANSWER_FIELDS],
}
# What other datasets call each of our fields, with the likeliest names first.
_LIKELY_NAMES = {
    "question": ("problem|question|prompt|instruct|query|ask|request", "^(src|source|user|human)"),
    "answer": ("solution|answer|response|reply|target|output|completion|summary", "truth|^(tgt|assistant)"),
    "context": ("context|passage|document|article|story",),
    "text": ("text|content|body|document|article|code", "sentence|review|comment"),
    "prompt": ("prompt|question|query|instruct",),
    "chosen": ("chosen|^preferred|accept|good|win|^messages$",),
    "rejected": ("reject|non.?preferred|bad|los",),
}
# A record can be read without these fields, but it would be learned wrongly if it has one under another name.
_OPTIONAL_FIELDS = {"answers": "context", "prompts": "context", "pairs": "prompt", "answer pairs": "prompt"}
_MAX_FIELDS_IN_MESSAGE = 30
_MAX_DEPTH = 4
_MAX_CANDIDATES = 200


def no_format_error(
    record: Fields, parser: RecordParser, task_name: str, can_read: Callable[[Guess], bool], *, hints_per_source: bool
) -> BadRecord:
    """Return the error for a record that `parser` has found no format for.

    `can_read` tries a guess. With `hints_per_source`, the hint is for the source's mapping, and not for all sources.
    """
    columns = parser.columns
    flat_record = columns.flatten(record)
    record_names = columns.find(flat_record)
    fields = columns.pick(flat_record)
    candidates = _candidates(record, columns)
    guess = next(filter(can_read, _guesses(candidates, fields, parser.formats_key)), None)

    problem = f"The record does not fit any format of task={task_name}."
    hint = _general_hint(fields, parser.formats_key)
    missing_name = next((name for name in columns.renamed if name not in record_names), None)
    if missing_name:
        setting = f"data.columns.{missing_name}"
        problem = f"{setting} is set to {quote(columns.renamed[missing_name])}, but the record has no such field."
        hint = f"Set {setting} to one of the record's fields."
    if guess and (missing_name is None or missing_name in guess):
        hint = _describe_guess(guess, hints_per_source)
    if missing_name and "[" in columns.renamed[missing_name]:
        hint = "Write the index of a list with dots, as in tries.0.text."
    null_names = {record_names[name] for name in record_names.keys() - fields.keys()}
    return BadRecord("no known shape", f"{problem} {_describe_fields(record, null_names)}", hint)


def _describe_fields(record: Fields, null_names: set[str]) -> str:
    """List a record's fields. Those of an object inside it are listed by their dotted paths."""
    names = []
    for name, value in record.items():
        names += [f"{name}.{key}" for key in value] if isinstance(value, dict) and value else [name]
    if not names:
        return "It has no fields."
    listed = [f"{quote(name)} (null)" if name in null_names else quote(name) for name in names[:_MAX_FIELDS_IN_MESSAGE]]
    more = f" and {len(names) - len(listed):,} more" if len(names) > len(listed) else ""
    return f"Its fields are: {', '.join(listed)}{more}."


def _describe_guess(guess: Guess, hints_per_source: bool) -> str:
    if hints_per_source:
        entries = ", ".join(f"{name}: {as_yaml_string(path)}" for name, path in guess.items())
        return f"You probably need to give this source its own columns, as in {{path: ..., columns: {{{entries}}}}}."
    settings = [f"data.columns.{name}={path}" for name, path in guess.items()]
    command_line = shlex.join(setting if setting.isprintable() else quote(setting) for setting in settings)
    return f"You probably need to set {command_line}."


def _general_hint(fields: Fields, formats_key: str) -> str:
    """Return the advice for a record whose fields' names suggest no value for data.columns."""

    def fits(task_formats_key: str) -> bool:
        return any(record_format.match(fields) for record_format in RECORD_FORMATS[task_formats_key])

    if tasks := suggest_tasks(lambda task: fits(task.record_formats)):
        return f"The record fits a different task, so you probably need to set {tasks}."
    settings = " ".join(f"data.columns.{name}=FIELD" for name in _missing_fields(fields, formats_key))
    return (
        f"Say which fields to use with {settings}, or rewrite the records with a function in data.transform (the "
        f"formats are listed in {shipped('docs', 'reference', 'record-formats.md')})."
    )


def _missing_fields(fields: Fields, formats_key: str) -> list[str]:
    """Return the fields that a record lacks for the simplest of the formats."""
    return [names[0] for names in _MINIMAL_FIELDS[formats_key] if fields.keys().isdisjoint(names)]


def _candidates(record: Fields, columns: Columns) -> Fields:
    """Return the values that a column could name, by their dotted paths, with the outermost first."""
    candidates: Fields = {}
    level = record
    for _ in range(_MAX_DEPTH):
        level = {path: value for path, value in level.items() if not is_blank(value) and not re.search("id$", path)}
        candidates |= level
        inner_paths = (
            (f"{path}.{key}", inner_value)
            for path, value in level.items()
            for key, inner_value in inner_fields_of(value[:1] if isinstance(value, list) else value).items()
        )
        level = dict(islice(inner_paths, _MAX_CANDIDATES))
    return {path: value for path, value in candidates.items() if path not in columns.ignored}


def _guesses(candidates: Fields, fields: Fields, formats_key: str) -> Iterator[Guess]:
    """Yield the guesses that are worth a try, with the shortest first."""
    by_name = _guess_by_names(candidates, fields, formats_key)
    if len(by_name) == 1:
        yield by_name
    if formats_key == "answers" and not ("chosen" in fields and "rejected" in fields):
        for path, value in candidates.items():
            if isinstance(inner_fields_of(value).get("0"), dict):
                yield {"messages": path}
    if len(by_name) > 1:
        yield by_name


def _guess_by_names(candidates: Fields, fields: Fields, formats_key: str) -> Guess:
    """Find each missing field by its likely names. The result is empty unless all are found."""
    unused = {path: value for path, value in candidates.items() if not any(value is used for used in fields.values())}
    choices = unused if formats_key == "answers" else dict(candidates)  # A pair's `messages` may be its chosen answer.
    guess = {name: _pop_likeliest(name, choices) for name in _missing_fields(fields, formats_key)}
    if not all(guess.values()):
        return {}
    optional_name = _OPTIONAL_FIELDS.get(formats_key)
    if optional_name and optional_name not in fields and fields.keys().isdisjoint(QUESTION_FIELDS):
        outermost = {path: value for path, value in unused.items() if "." not in path and path not in guess.values()}
        if path := _pop_likeliest(optional_name, outermost):
            guess[optional_name] = path
    # L-Eval's questions are a list beside their document, which is called `input`.
    has_answers = isinstance(fields.get("input"), str) and isinstance(candidates.get(guess.get("answer", "")), list)
    if has_answers and (path := _pop_likeliest("question", unused)):
        guess = {"question": path} | guess
    return guess


def _pop_likeliest(name: str, candidates: Fields) -> str:
    """Take the path whose last part is likeliest to stand for our field `name`. It is empty if there is none."""
    for pattern in _LIKELY_NAMES[name]:
        for path, value in candidates.items():
            is_container = isinstance(value, dict) and "role" not in value
            # In a path such as `problem.text`, the part before the last says what the text is.
            last_part = re.sub(r"\.(text|content|value)$", "", path) if name != "text" else path
            if not is_container and re.search(pattern, last_part.rpartition(".")[2], re.IGNORECASE):
                del candidates[path]
                return path
    return ""
