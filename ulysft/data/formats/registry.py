"""Which shape a record has, and the text or tokens of its examples with the answers marked.

A shape's function removes each field that it uses from `fields`. Whatever is left there is reported, or refused.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import xxhash

from ulysft.batch import IGNORE
from ulysft.config import Config
from ulysft.data.field_usage import Fields, FieldUsage, first_named, is_blank, is_empty
from ulysft.data.formats.answers import (
    ANSWERS,
    check_choices,
    check_labels,
    completion,
    exchange,
    marked_text,
    messages,
    paragraphs,
    questions,
)
from ulysft.data.formats.pairs import preference
from ulysft.data.formats.prompts import QUESTIONS, Prompts, joined
from ulysft.data.raw_examples import RawExample, RawTextExample, RawTokenExample
from ulysft.data.sources.records import BadRecord, Columns, quote
from ulysft.data.sources.values import as_answer, as_ids, as_split
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.tasks import suggest_tasks

# By a task's `shapes`: the least that a record needs, each under any of its names.
_LEAST: dict[str, list[tuple[str, ...]]] = {
    "documents": [("text",)],
    "pairs": [("chosen",), ("rejected",)],
    "answer pairs": [("chosen",), ("rejected",)],
    "answers": [QUESTIONS, ANSWERS],
}
# What the field that a record lacks is often called.
_LIKELY = {
    "question": "problem|question|prompt|instruct|query|ask|request",
    "answer": "solution|answer|response|reply|target|output|completion|summary",
    "text": "content|body|document|article|code",
    "chosen": "chosen|^preferred|accept|good|win|^messages$",
    "rejected": "reject|non.?preferred|bad|los",
}
_PLACEHOLDER = len("Not applicable.")  # An `input` up to this length may only say that there is none.
_TALK = r"\[\{['\"](role|from|content|value)"


class ParsedRecord(NamedTuple):
    drafts: Sequence[RawExample]  # one; one for each question or turn; or the chosen, and then each rejected
    split: int
    document: int  # a hash of the context, or 0
    # From its account, as tuples: a batch that holds a set for each record keeps the garbage collector busy.
    unused: tuple[str, ...]
    notes: tuple[tuple[str, int], ...]


class RecordFormat(NamedTuple):
    needs: tuple[str | tuple[str, ...], ...]  # a field, or any one of several
    build: Callable[[Prompts, Fields, FieldUsage], Sequence[RawExample]]

    def found(self, fields: Fields) -> list[str]:
        """The name under which the record meets each need; nothing if it lacks one."""
        names = [first_named(fields, (need,) if isinstance(need, str) else need) for need in self.needs]
        return names if all(names) else []


class RecordParser:
    def __init__(self, config: Config, vocabulary: Vocabulary, find_context: bool) -> None:
        data, self.task, self._began_in_format_1 = config.data, config.task, config.began_in_format_1
        self._record_formats = config.get_task().record_formats
        self.columns, self.prompts = Columns(data.columns, data.ignore_fields), Prompts(data, vocabulary, find_context)

        def named(shape: RecordFormat) -> bool:
            own = ("question", "query", *ANSWERS[:3]) if shape.build is exchange else ()
            return not data.columns.keys().isdisjoint((*shape.needs, *own))

        # A record may fit several shapes. The one that data.columns speaks of is the one that is meant.
        self._shapes = sorted(RECORD_FORMATS[self._record_formats], key=lambda shape: not named(shape))
        self._fitting: dict[tuple[str, ...], list[RecordFormat]] = {}  # by the fields that a record has
        self._named_answers = data.columns.keys() & set(ANSWERS)  # they win over a record's other answers
        self._learns_answers = self._record_formats == "answers"

    def unnested(self, record: Fields) -> list[Fields]:
        """The records that one of a file's stands for."""
        nested = self._learns_answers and ("qas" in record or "paragraphs" in record or "data" in record)
        return [*paragraphs(record)] if nested else [record]

    def read(self, record: Fields) -> ParsedRecord:
        account = FieldUsage(self.columns.ignored, began_in_format_1=self._began_in_format_1)
        names = self.columns.find(record)
        fields = self.columns.pick(record, names)
        all_known = len(names) == len(record) and not self.columns.renamed
        others = {} if all_known else {name: value for name, value in record.items() if name not in names.values()}
        if self._named_answers and any(not is_empty(fields.get(name)) for name in self._named_answers):
            others |= {names[name]: fields.pop(name) for name in fields.keys() & set(ANSWERS) - self._named_answers}
        split, context = as_split(fields.pop("split", None)), fields.get("context")
        asked, alpaca_input = "qa" in fields or "question" in fields, _alpaca_document(fields)
        if (shape := self._shape(fields)) is None:
            raise self._no_shape(record)
        if others and self._learns_answers:
            check_labels(others, account, zero_is_false=shape.build in (completion, messages))
        drafts = shape.build(self.prompts, fields, account)
        if others and self._learns_answers:
            check_choices(others, drafts, account)
        if others or fields:
            account.leave(others | {names[ours]: value for ours, value in fields.items()})
        if is_blank(context) and "input" not in fields and not self._began_in_format_1:
            context = alpaca_input
        document = 0
        if not is_blank(context) and (asked or "context" not in fields) and isinstance(drafts[0], RawTextExample):
            text = joined(*map(str, context)) if isinstance(context, list) else str(getattr(context, "text", context))
            document = xxhash.xxh3_64_intdigest(text.encode(errors="replace"))
        return ParsedRecord(tuple(drafts), split, document, tuple(account.unused), tuple(account.notes.items()))

    def _shape(self, fields: Fields) -> RecordFormat | None:
        if (fitting := self._fitting.get(names := tuple(fields))) is None:
            fitting = self._fitting[names] = [shape for shape in self._shapes if shape.found(fields)]
        if len(fitting) < 2 or (fitting[0].build is not marked_text and not any(map(is_empty, fields.values()))):
            return fitting[0] if fitting else None
        # In a table of mixed shapes, the cells of the other shapes are empty.
        filled = [shape for shape in fitting if not is_empty(fields[shape.found(fields)[-1]])] or fitting
        unmarked = filled[0].build is marked_text and (self.prompts.data.marker or "") not in str(fields["text"])
        return filled[1] if unmarked and filled[1:] else filled[0]

    def _no_shape(self, record: Fields) -> BadRecord:
        columns, fields = self.columns, self.columns.pick(record)
        empty = columns.find(record).keys() - fields.keys()
        seen = ", ".join(quote(name) + " (null)" * (name in empty) for name in list(record)[:30]) or "no fields"
        needs = (shape.needs for shape in RECORD_FORMATS[self._record_formats])
        expected = "; ".join(" + ".join(one if isinstance(one, str) else one[0] for one in need) for need in needs)
        hint = self._columns_hint(record, fields)
        if not hint and (
            tasks := suggest_tasks(lambda task: any(one.found(fields) for one in RECORD_FORMATS[task.record_formats]))
        ):
            hint = f"It would fit {tasks}."
        for ours in columns.renamed.keys() - columns.find(record).keys():
            hint = f"It lacks {quote(columns.renamed[ours])}, which data.columns.{ours} names."
        if not hint:
            missing = " ".join(f"data.columns.{name}=FIELD" for name in self._missing(fields))
            hint = f"Say which of its fields to use: {missing}."
        return BadRecord("no known shape", f"The record has {seen}, but task={self.task} takes {expected}.", hint)

    def _missing(self, fields: Fields) -> list[str]:
        return [names[0] for names in _LEAST[self._record_formats] if fields.keys().isdisjoint(names)]

    def _columns_hint(self, record: Fields, fields: Fields) -> str:
        """Settings with which this record would be read, if its fields' names say what they hold."""
        known, guesses = self.columns.find(record).values(), {}
        free = {name: value for name, value in record.items() if not is_blank(value) and not re.search("id$", name)}
        for ours in self._missing(fields):
            fit = (name for name, value in free.items() if isinstance(value, str) or not self._learns_answers)
            guesses[ours] = next((name for name in fit if re.search(_LIKELY[ours], name, re.I)), "")
            free.pop(guesses[ours], None)
        talks = (name for name, value in free.items() if name not in known and re.match(_TALK, str(value)[:20]))
        if self._learns_answers and not all(guesses.values()) and not {"chosen", "rejected"} <= fields.keys():
            guesses = {"messages": next(talks, "")}
        if not all(guesses.values()):
            return ""
        settings = (f"data.columns.{ours}={theirs}" for ours, theirs in guesses.items())
        typed = shlex.join(one if one.isprintable() else quote(one) for one in settings)
        return f"If that is what they hold, set {typed}."


def _alpaca_document(fields: Fields) -> str | None:
    """Alpaca's `input` is a document if it is longer than the instruction that is about it."""
    given, instruction = fields.get("input"), fields.get("instruction") or fields.get("question")
    if isinstance(given, str) and isinstance(instruction, str) and len(given) > max(len(instruction), _PLACEHOLDER):
        return given
    return None


def given_ids(prompts: Prompts, fields: Fields, account: FieldUsage) -> list[RawTokenExample]:
    name = "input_ids" if "input_ids" in fields else "token_ids"
    ids = as_ids(fields.pop(name), name)
    beside = {}
    for key in ("labels", "completion_mask", "assistant_masks", "attention_mask"):
        if key in fields and not is_empty(value := fields.pop(key)):
            beside[key] = as_ids(value, key)
            if len(beside[key]) != len(ids):
                problem = f"There are {len(ids):,} {name} but {len(beside[key]):,} {key}."
                raise BadRecord("lengths differ", problem, "Give one for each token.")
    labels = beside.get("labels")
    for key in beside.keys() & {"completion_mask", "assistant_masks"}:
        labels = np.where(beside[key], (ids if labels is None else labels).astype(np.int64), IGNORE)
    untouched = "attention_mask" not in beside or bool(beside["attention_mask"].all())
    if not untouched:
        real = beside["attention_mask"] != 0
        ids, labels = ids[real], None if labels is None else labels[real]
    return [RawTokenExample(ids, labels, untouched)]


def document_ids(prompts: Prompts, fields: Fields, account: FieldUsage) -> list[RawExample]:
    bare = "input_ids" not in fields
    (draft,) = given_ids(prompts, fields, account)
    if draft.labels is not None and not np.array_equal(draft.labels[1:], draft.ids[1:]):
        raise BadRecord("labels in pretraining", "Pretraining learns every token.", "For these labels, use task=sft.")
    return [draft._replace(labels=None, document=bare)]


def document(prompts: Prompts, fields: Fields, account: FieldUsage) -> list[RawExample]:
    return [RawTextExample(as_answer(fields.pop("text"), "text"), None, document=True)]


# By a task's `shapes`. Where a record fits several, the first wins: sets often carry a `text` made from other fields.
RECORD_FORMATS: dict[str, list[RecordFormat]] = {
    "documents": [
        RecordFormat(("input_ids",), document_ids),
        RecordFormat(("token_ids",), document_ids),
        RecordFormat(("text",), document),
    ],
    "pairs": [RecordFormat(("chosen", "rejected"), preference)],
    "answer pairs": [RecordFormat(("chosen", "rejected"), partial(preference, marks=True))],
    "answers": [
        RecordFormat(("input_ids",), given_ids),
        RecordFormat(("token_ids",), given_ids),
        RecordFormat(("messages",), messages),
        RecordFormat(("conversations",), messages),
        RecordFormat(("context", "qa"), questions),
        RecordFormat(("context", "question", "answer"), partial(exchange, names=("question", "answer"))),
        RecordFormat(("prompt", "completion"), completion),
        RecordFormat(("instruction", "output"), partial(exchange, names=("instruction", "output"))),
        RecordFormat(("text",), marked_text),
        RecordFormat(("conversation",), messages),
        RecordFormat(("context", "qas"), questions),
        RecordFormat((QUESTIONS, ANSWERS), exchange),
    ],
}
