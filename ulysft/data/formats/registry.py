"""The table of record formats, and the parser that finds a record's format and builds its raw examples."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import xxhash

from ulysft.config.data_settings import DataSettings
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name, is_blank, is_empty
from ulysft.data.formats.answer_checks import check_choices_are_shown, check_quality_labels, require_choices_in_prompt
from ulysft.data.formats.answers import build_completion, build_conversation, build_question_and_answer
from ulysft.data.formats.choices import add_choices, has_choice_fields
from ulysft.data.formats.field_names import ANSWER_FIELDS, CONVERSATION_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.generation.answer_lines import FORMAT_KEY, record_in_answer_line
from ulysft.data.formats.pairs.records import build_pair
from ulysft.data.formats.plain_text import build_document, build_marked_text
from ulysft.data.formats.prompts import PromptBuilder, join_paragraphs
from ulysft.data.formats.published_layouts import pair_up_parallel_lists, to_standard_layout
from ulysft.data.formats.questions import build_questions, unnest_squad
from ulysft.data.formats.scored import (
    build_scored_answer,
    build_scored_conversation,
    build_scored_ids,
    build_scored_text,
)
from ulysft.data.formats.token_ids import build_document_ids, build_labeled_ids
from ulysft.data.formats.unanswered import (
    build_conversation_prompt,
    build_prompt,
    build_prompt_ids,
    build_question_prompt,
)
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import as_split
from ulysft.data.tokenization.vocabulary import Vocabulary


class RecordFormat(NamedTuple):
    """One way in which a record may be laid out.

    `build` pops each field that it uses. Whatever it leaves is reported as unused, or gets the record refused.
    """

    required: tuple[str | tuple[str, ...], ...]  # Each entry is a field, or several of which any one will do.
    build: Callable[[PromptBuilder, Fields, FieldUsage], Sequence[RawExample]]
    # Whether the last two required fields are a question, from which a prompt is made, and its answer.
    has_question: bool = False

    def match(self, fields: Fields) -> list[str]:
        """Return the name under which a record has each required field, or [] if it lacks one."""
        names = [first_field_name(fields, (entry,) if isinstance(entry, str) else entry) for entry in self.required]
        return names if all(names) else []


def _question_and_answer_in(question_field: str, answer_field: str) -> Callable[..., Sequence[RawExample]]:
    return partial(build_question_and_answer, question_field=question_field, answer_field=answer_field)


_SCORED_FORMATS = [
    RecordFormat((("input_ids", "token_ids"),), build_scored_ids),
    RecordFormat((CONVERSATION_FIELDS,), build_scored_conversation),
    RecordFormat((QUESTION_FIELDS, ANSWER_FIELDS), build_scored_answer),
]
# The formats that each kind of task takes, by `Task.record_formats`. If a record fits several, the first is used:
# datasets often carry a `text` that was made from their other fields.
RECORD_FORMATS: dict[str, list[RecordFormat]] = {
    "documents": [
        RecordFormat(("input_ids",), build_document_ids),
        RecordFormat(("token_ids",), build_document_ids),
        RecordFormat(("text",), build_document),
    ],
    "pairs": [RecordFormat(("chosen", "rejected"), build_pair)],
    "answer pairs": [RecordFormat(("chosen", "rejected"), partial(build_pair, mark_answers=True))],
    "answers": [
        RecordFormat(("input_ids",), build_labeled_ids),
        RecordFormat(("token_ids",), build_labeled_ids),
        RecordFormat(("messages",), build_conversation),
        RecordFormat(("conversations",), build_conversation),
        RecordFormat(("context", "qa"), build_questions),
        RecordFormat(
            ("context", "question", "answer"), _question_and_answer_in("question", "answer"), has_question=True
        ),
        RecordFormat(("prompt", "completion"), build_completion),
        RecordFormat(("instruction", "output"), _question_and_answer_in("instruction", "output"), has_question=True),
        RecordFormat(("text",), build_marked_text),
        RecordFormat(("conversation",), build_conversation),
        RecordFormat(("context", "qas"), build_questions),
        RecordFormat((QUESTION_FIELDS, ANSWER_FIELDS), build_question_and_answer, has_question=True),
    ],
    "texts": [*_SCORED_FORMATS, RecordFormat((("text", "context", *QUESTION_FIELDS),), build_scored_text)],
    # A question alone is no format here, since its answer is probably in a field of another name.
    "scored answers": [
        RecordFormat(("chosen", "rejected"), build_pair),
        *_SCORED_FORMATS,
        RecordFormat(("text",), build_scored_text),
    ],
    "prompts": [
        RecordFormat((("input_ids", "token_ids"),), build_prompt_ids),
        RecordFormat(("prompt",), build_prompt),
        RecordFormat((CONVERSATION_FIELDS,), build_conversation_prompt),
        RecordFormat((tuple(name for name in QUESTION_FIELDS if name != "prompt"),), build_question_prompt),
    ],
}
# If data.columns names one of these, it means the format that takes a question and an answer under any name.
_GENERIC_EXCHANGE_FIELDS = ("question", "query", "answer", "answers", "response")
# Datasets for KTO come in these formats, where a `label` of 0 marks a bad answer.
_KTO_BUILDERS = (build_completion, build_conversation)
# An Alpaca `input` up to this length may only say that there is none.
_MAX_PLACEHOLDER_INPUT = len("Not applicable.")


class ParsedRecord(NamedTuple):
    """The raw examples of one record, and what else reading it has shown."""

    # There is one example; or one for each question or rewritten turn; or the chosen one and then each rejected one.
    raw_examples: Sequence[RawExample]
    split: int  # The split that the record's field `split` asks for.
    document_hash: int  # A hash of the record's context, or 0 if it has none.
    # The record's `FieldUsage`, as tuples: a batch that holds a set for each record keeps the garbage collector busy.
    unused: tuple[str, ...]
    notes: tuple[tuple[str, int], ...]
    is_generated: bool  # `ulysft generate` wrote the record.


class NoFormat(BadRecord):
    """A record fits no format. `column_hints.py` gives the error its hint."""

    def __init__(self) -> None:
        super().__init__("no known shape", "The record does not fit any format.", "")


class RecordParser:
    """Turns the records of one source into raw examples. `data` has the settings of that source.

    With `find_context`, each example also gets the span that may be trimmed. With `reads_files`, the records are files
    that are read as documents, so their `text` needs no marker.
    """

    def __init__(
        self,
        data: DataSettings,
        formats_key: str,
        vocabulary: Vocabulary,
        *,
        find_context: bool = False,
        reads_files: bool = False,
        began_in_format_1: bool = False,
        allows_bad_answers: bool = False,
    ) -> None:
        self.columns = Columns(data.columns, data.ignore_fields)
        self.prompts = PromptBuilder(data, vocabulary, find_context)
        self.formats_key = formats_key
        self._began_in_format_1 = began_in_format_1
        self._allows_bad_answers = allows_bad_answers
        self._learns_answers = formats_key == "answers"
        # A record may fit several formats. One whose fields data.columns names is the one that the user means.
        self._formats = sorted(RECORD_FORMATS[formats_key], key=lambda entry: not _is_named(entry, data.columns))
        if reads_files:
            self._formats = [
                entry._replace(build=build_document) if entry.build is build_marked_text else entry
                for entry in self._formats
            ]
        self._formats_by_field_names: dict[tuple[str, ...], list[RecordFormat]] = {}
        self._named_answer_fields = data.columns.keys() & set(ANSWER_FIELDS)

    def unnest(self, record: Fields) -> list[Fields]:
        """Return the flat records that one record of a file stands for. One of SQuAD, or a log, stands for many."""
        if self._began_in_format_1:
            return list(unnest_squad(record)) if self._learns_answers else [record]
        return to_standard_layout(record, self.columns, learns_answers=self._learns_answers)

    def read(self, record: Fields) -> ParsedRecord:
        """Build a record's raw examples. Raise BadRecord if it fits no format, or would be learned wrongly."""
        usage = FieldUsage(
            self.columns.ignored, began_in_format_1=self._began_in_format_1, allows_bad_answers=self._allows_bad_answers
        )
        is_generated = record.get(FORMAT_KEY) is not None
        if is_generated:
            record = record_in_answer_line(record, self.columns, self.prompts.vocabulary, usage)
        record_names = self.columns.find(record)  # For each of our field names, what the record calls it.
        fields = self.columns.pick(record, record_names)
        other_fields = self._set_aside_other_fields(record, fields, record_names)
        split = as_split(fields.pop("split", None))
        may_have_lists = len(fields) > 2 and list in map(type, fields.values())
        if may_have_lists and self._learns_answers and not self._began_in_format_1:
            pair_up_parallel_lists(fields, self.columns)
        record_format = self._select_format(fields)
        if record_format is None:
            raise NoFormat

        original_fields = dict(fields)
        if other_fields and self._learns_answers:
            check_quality_labels(other_fields, usage, zero_is_false=record_format.build in _KTO_BUILDERS)
            if record_format.has_question:
                self._add_choices(record_format, fields, other_fields, usage)
        examples = record_format.build(self.prompts, fields, usage)
        if other_fields and self._learns_answers:
            check_choices_are_shown(other_fields, examples[0], usage)
        if other_fields or fields:
            usage.mark_unused(other_fields | {record_names.get(name, name): value for name, value in fields.items()})
        if self.formats_key == "prompts":
            require_choices_in_prompt(other_fields, examples[0], usage)
            usage.unused -= record.keys()  # The function that scores the answers gets all of the record's fields.

        document_hash = 0
        if isinstance(examples[0], RawTextExample):
            document_hash = self._hash_document(original_fields, unused_fields=fields)
        unused, notes = tuple(usage.unused), tuple(usage.notes.items())
        return ParsedRecord(tuple(examples), split, document_hash, unused, notes, is_generated)

    def _add_choices(
        self, record_format: RecordFormat, fields: Fields, other_fields: Fields, usage: FieldUsage
    ) -> None:
        """Put the choices among a record's `other_fields` after its question."""
        if not has_choice_fields(other_fields):
            return
        question_field, answer_field = record_format.match(fields)[-2:]
        if record_format.build is build_question_and_answer:  # This format prefers the field that data.columns names.
            question_field = first_field_name(fields, self.prompts.question_fields)
        if question_field == "instruction" and not is_blank(fields.get("input")):  # That follows the instruction.
            question_field = "input"
        fields[question_field], fields[answer_field] = add_choices(
            fields[question_field], fields[answer_field], other_fields, usage
        )

    def _set_aside_other_fields(self, record: Fields, fields: Fields, record_names: dict[str, str]) -> Fields:
        """Return the fields that no format gets to see, under the record's own names.

        They are those that we do not know, and the record's other answers if data.columns says which one to learn.
        """
        other_fields = {}
        if len(record_names) != len(record) or self.columns.renamed:
            other_fields = {name: value for name, value in record.items() if name not in record_names.values()}
        named_answers = self._named_answer_fields
        if named_answers and any(not is_empty(fields.get(name)) for name in named_answers):
            for name in ANSWER_FIELDS:
                if name in fields and name not in named_answers:
                    other_fields[record_names[name]] = fields.pop(name)
        return other_fields

    def _select_format(self, fields: Fields) -> RecordFormat | None:
        """Return the first format whose required fields the record has, preferring one in which they are filled."""
        field_names = tuple(fields)
        candidates = self._formats_by_field_names.get(field_names)
        if candidates is None:
            candidates = [record_format for record_format in self._formats if record_format.match(fields)]
            self._formats_by_field_names[field_names] = candidates
        if len(candidates) < 2:
            return candidates[0] if candidates else None

        if any(map(is_empty, fields.values())):
            # In a table of mixed formats, the cells of the other formats are empty. The last field is the answer.
            filled = [candidate for candidate in candidates if not is_empty(fields[candidate.match(fields)[-1]])]
            candidates = filled or candidates
        if len(candidates) > 1 and candidates[0].build is build_marked_text:
            text_has_marker = (self.prompts.data.marker or "") in str(fields["text"])
            if not text_has_marker:
                return candidates[1]
        return candidates[0]

    def _hash_document(self, original_fields: Fields, unused_fields: Fields) -> int:
        """Return a hash of the document that a record asks about, or 0 if it has none.

        Records with the same hash are kept in the same split, and can share the document's tokens.
        """
        document = original_fields.get("context")
        if is_blank(document) and "input" not in unused_fields and not self._began_in_format_1:
            document = _alpaca_document(original_fields)
        if is_blank(document):
            return 0
        has_question = "qa" in original_fields or "question" in original_fields
        if "context" in unused_fields and not has_question:
            return 0
        return xxhash.xxh3_64_intdigest(_document_text(document).encode(errors="replace"))


def _is_named(record_format: RecordFormat, columns: dict[str, str]) -> bool:
    """Return whether the setting `data.columns` names one of a format's fields."""
    is_generic = record_format.build is build_question_and_answer
    if is_generic:
        return not columns.keys().isdisjoint(_GENERIC_EXCHANGE_FIELDS)
    entries = ((entry,) if isinstance(entry, str) else entry for entry in record_format.required)
    return any(name in columns for names in entries for name in names)


def _alpaca_document(fields: Fields) -> str | None:
    """Return Alpaca's `input` if it is a document, which it is if it is longer than the instruction about it."""
    input_text = fields.get("input")
    instruction = fields.get("instruction") or fields.get("question")
    if not isinstance(input_text, str) or not isinstance(instruction, str):
        return None
    return input_text if len(input_text) > max(len(instruction), _MAX_PLACEHOLDER_INPUT) else None


def _document_text(document: Any) -> str:
    if isinstance(document, list):
        return join_paragraphs(*map(str, document))
    return str(getattr(document, "text", document))  # A `WrittenFloat` has its spelling in `text`.
