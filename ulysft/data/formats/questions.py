"""The format of a document with a list of questions, such as SQuAD's. Each question makes a separate example."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name
from ulysft.data.formats.answer_checks import check_quality_labels
from ulysft.data.formats.answers import read_first_answer
from ulysft.data.formats.choices import add_choices
from ulysft.data.formats.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.prompts import Preamble, PromptBuilder, Question, pop_context
from ulysft.data.raw_examples import MIN_SHARED_CHARACTERS, RawTextExample
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import as_list, wrong_type
from ulysft.units import format_count

# A document is tokenized only once, but each question's example is checked and hashed in full.
MAX_EXPANDED_CHARACTERS = 2**36
_EXPECTED_QUESTIONS = "a list of objects with a question and an answer"
# An abridged document keeps this many characters at each end. This private-use character stands for the rest.
_ABRIDGED_EDGE = 256
_GAP = "\ue000"


class _Exchange(NamedTuple):
    question: Question  # It does not have the document yet.
    answer: Turn


def build_questions(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a `context`, and the questions about it in `qa` or `qas`. An `instruction` applies to each of them."""
    name = "qa" if "qa" in fields else "qas"
    document = pop_context(fields, usage)
    items = as_list(fields.pop(name), name, _EXPECTED_QUESTIONS)
    if len(items) * len(document) > MAX_EXPANDED_CHARACTERS:
        problem = (
            f"The record is too large: {format_count(len(items), 'question')} times the {len(document):,} characters "
            f"of its document is over the limit of {MAX_EXPANDED_CHARACTERS:,} characters."
        )
        raise BadRecord("too many questions", problem, "Spread the questions over several records.")

    instruction = {"instruction": fields.pop("instruction")} if isinstance(fields.get("instruction"), str) else {}
    columns = Columns(prompts.data.columns)
    questions_and_answers = [_read_item(item, name, columns, usage) for item in items]
    preamble = prompts.pop_preamble(fields, usage)
    exchanges = [
        _Exchange(prompts.pop_question(instruction | {"question": question}, "question", usage), answer)
        for question, answer in questions_and_answers
    ]
    if len(exchanges) == 1:
        return _build_exchange(prompts, preamble, document, exchanges[0], usage)
    # The history would otherwise be learned again with each question.
    return _build_sharing_document(prompts, preamble.unlearned(), document, exchanges, usage)


def _read_item(item: Any, list_name: str, columns: Columns, usage: FieldUsage) -> tuple[Any, Turn]:
    """Return the question's value and the answer of one object in the list, and report the object's other keys."""
    item_names = {}
    if isinstance(item, dict):
        item = columns.flatten(item)
        item_names = columns.find(item)
    if item_names:
        # data.columns may have been set for other records, so an item can still use the usual names.
        item_names = {name: name for name in ("question", "answer") if name in item} | item_names
    fields = {name: item[item_name] for name, item_name in item_names.items() if item[item_name] is not None}
    question_field = first_field_name(fields, QUESTION_FIELDS)
    answer_field = first_field_name(fields, ANSWER_FIELDS)
    if not (question_field and answer_field):
        raise wrong_type(list_name, [item], _EXPECTED_QUESTIONS)

    used_keys = (item_names[question_field], item_names[answer_field])
    other_fields = {key: value for key, value in item.items() if key not in used_keys}
    question = fields[question_field]
    try:
        question, answer_value = add_choices(question, fields[answer_field], other_fields, usage)
        answer = read_first_answer(answer_value, answer_field, usage)
    except BadRecord as error:
        raise BadRecord(error.reason, f"Question {quote(question)}: {error.problem}", error.hint) from None

    check_quality_labels(other_fields, usage, zero_is_false=False)
    usage.mark_unused(other_fields, list_name)
    return question, answer


def _build_exchange(
    prompts: PromptBuilder, preamble: Preamble, document: str, exchange: _Exchange, usage: FieldUsage
) -> list[RawTextExample]:
    question = exchange.question._replace(context=document, trimmable_text=document)
    return prompts.build_exchange(preamble, question, exchange.answer, usage)


def _build_sharing_document(
    prompts: PromptBuilder, preamble: Preamble, document: str, exchanges: list[_Exchange], usage: FieldUsage
) -> list[RawTextExample]:
    """Return an example for each question, without rendering a long document again for each.

    Only the first question is rendered with the full document. It is also rendered with an abridged one:

        full:      <user>The keeper rowed to the island. The lamp was dark. Who rowed?<assistant>...
        abridged:  <user>The keeper{gap}was dark. Who rowed?<assistant>...

    If the two agree on both sides of the gap, the template merely copies the document. The other questions are then
    rendered with the abridged document, and take all up to the end of the gap from the first example.
    """
    (first,) = _build_exchange(prompts, preamble, document, exchanges[0], usage)
    abridged_document = document[:_ABRIDGED_EDGE] + _GAP + document[-_ABRIDGED_EDGE:]
    abridged_prefix = ""  # The abridged rendering up to and including the gap, if it can be used.
    shared_length = 0  # The length of the same part of the full rendering.
    if len(document) > 2 * MIN_SHARED_CHARACTERS:
        unreported_usage = FieldUsage(
            usage.ignored, began_in_format_1=usage.began_in_format_1, allows_bad_answers=usage.allows_bad_answers
        )
        abridged = _build_exchange(prompts, preamble, abridged_document, exchanges[0], unreported_usage)[0]
        before_gap, _, after_gap = abridged.own_text.partition(_GAP)
        if after_gap and first.own_text.startswith(before_gap) and first.own_text.endswith(after_gap):
            abridged_prefix = before_gap + _GAP
            shared_length = len(first.own_text) - len(after_gap)

    examples = [first.sharing_prefix_with(first.own_text)]
    for exchange in exchanges[1:]:
        if abridged_prefix:
            abridged = _build_exchange(prompts, preamble, abridged_document, exchange, usage)[0]
            if abridged.own_text.startswith(abridged_prefix):
                examples.append(_with_gap_filled(abridged, len(abridged_prefix), first, shared_length))
                continue
        full = _build_exchange(prompts, preamble, document, exchange, usage)[0]
        examples.append(full.sharing_prefix_with(first.own_text))
    return examples


def _with_gap_filled(
    abridged: RawTextExample, gap_end: int, first: RawTextExample, shared_length: int
) -> RawTextExample:
    """Replace the first `gap_end` characters of an abridged example with the first `shared_length` of `first`."""
    shift = shared_length - gap_end
    answers = [(start + shift, stop + shift) for start, stop in abridged.answers or ()]
    return first._replace(
        own_text=abridged.own_text[gap_end:], answers=answers, base=first.own_text, shared_length=shared_length
    )


def unnest_squad(record: Fields) -> Iterator[Fields]:
    """Yield a record for each document of SQuAD's own files, which nest them in `paragraphs`, and those in `data`.

    Each record also gets the outer fields. A question that has no answer becomes a separate record, so that it can be
    left out alone. Any other record is yielded unchanged.
    """
    for name in ("data", "paragraphs"):
        items = record.get(name, ())
        if _is_list_of_objects(items) and all("paragraphs" in item or "qas" in item for item in items):
            outer_fields = {key: value for key, value in record.items() if key != name}
            for item in items:
                yield from unnest_squad(outer_fields | item)
            return

    questions = record.get("qas", ())
    if not _is_list_of_objects(questions):
        yield record
        return
    answerable = [_without_key(item, "is_impossible") for item in questions if not item.get("is_impossible")]
    if answerable:
        yield record | {"qas": answerable}
    for item in questions:
        if item.get("is_impossible"):
            yield record | {"qas": [item]}


def _is_list_of_objects(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, dict) for item in value)


def _without_key(fields: Fields, name: str) -> Fields:
    return {key: value for key, value in fields.items() if key != name}
