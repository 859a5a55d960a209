"""Rewrites records that nest or name their fields as some API or dataset does, so that the usual formats read them."""

from typing import Any

from ulysft.data.chat.adapters.event_logs import records_from_events
from ulysft.data.chat.adapters.responses import are_responses_items
from ulysft.data.chat.adapters.tool_calls import as_openai_tool
from ulysft.data.field_usage import Fields, is_blank
from ulysft.data.formats.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.questions import unnest_squad
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.readers.event_logs import begins_as_log
from ulysft.data.sources.records import BadRecord
from ulysft.units import format_count

# Only a record that has one of these keys may need rewriting, which spares most records a closer look.
_TELLING_KEYS = frozenset({"qas", "paragraphs", "data", "events", "preferred_output", "input"})


def as_usual_records(record: Fields, columns: Columns, *, learns_answers: bool) -> list[Fields]:
    """Return the records that one record of a file stands for. Most stand for themselves."""
    if _TELLING_KEYS.isdisjoint(record):
        return [record]
    if _is_log(record, columns):
        messages_key = columns.renamed.get("messages", "messages")
        other_fields = {key: value for key, value in record.items() if key != "events"}
        conversations = records_from_events(record["events"])
        if not conversations:
            raise BadRecord("nothing supervised", "The log has no messages.", "Remove the file.")
        return [other_fields | {messages_key: fields.pop("messages")} | fields for fields in conversations]
    if "preferred_output" in record and "non_preferred_output" in record and isinstance(record.get("input"), dict):
        return [_from_openai_preference(record, columns)]
    if are_responses_items(record.get("input")) or are_responses_items(record.get("output")):
        return [_from_responses_request(record, columns)]
    return list(unnest_squad(record)) if learns_answers else [record]


def _is_log(record: Fields, columns: Columns) -> bool:
    events = record.get("events")
    if not isinstance(events, list) or not all(isinstance(event, dict) for event in events):
        return False
    other_fields = columns.find(record).keys() - {"system", "tools", "split"}
    return not other_fields and begins_as_log(events, columns)


def _from_openai_preference(record: Fields, columns: Columns) -> Fields:
    """Read OpenAI's format for preference tuning, whose `input` is a request with `messages` and `tools`."""
    fields = dict(record)
    request = {key: value for key, value in fields.pop("input").items() if key != "parallel_tool_calls"}
    request["prompt"] = request.pop("messages", None)
    request["chosen"] = fields.pop("preferred_output")
    request["rejected"] = fields.pop("non_preferred_output")
    return fields | {columns.renamed.get(key, key): value for key, value in request.items()}


def _from_responses_request(record: Fields, columns: Columns) -> Fields:
    """Read what the Responses API has beside its items: the system text is `instructions`, and tools are not nested."""
    fields = dict(record)
    has_system = "system" in columns.find(record)
    if isinstance(fields.get("instructions"), str) and not has_system and "instructions" not in columns.ignored:
        fields["system"] = fields.pop("instructions")
    if isinstance(fields.get("tools"), list):
        fields["tools"] = [as_openai_tool(tool) for tool in fields["tools"]]
    return fields


def pair_up_parallel_lists(fields: Fields, columns: Columns) -> None:
    """Turn a document with a list of questions and a list of their answers into `context` and `qa`, in place.

    `fields` are under our names. The document is `context`, or else the one other field of the prompt that is text.
    """
    question_field = next((name for name in QUESTION_FIELDS if _is_list_of_texts(fields.get(name))), None)
    answer_field = next((name for name in ANSWER_FIELDS if isinstance(fields.get(name), list)), None)
    if question_field is None or answer_field is None:
        return
    document_field = next(
        (
            name
            for name in ("context", "input", *QUESTION_FIELDS)
            if name != question_field and not is_blank(fields.get(name))
        ),
        None,
    )
    if document_field is None:  # The lists might as well be the turns of one conversation.
        return
    questions, answers = fields.pop(question_field), fields.pop(answer_field)
    if len(questions) != len(answers):
        problem = (
            f"The record has {format_count(len(questions), 'question')}, but {format_count(len(answers), 'answer')}."
        )
        raise BadRecord("lengths differ", problem, "Give each question one answer, in the same order.")
    keys = [columns.renamed.get(name, name) for name in (question_field, answer_field)]
    fields["context"] = fields.pop(document_field)
    fields["qa"] = [dict(zip(keys, pair, strict=True)) for pair in zip(questions, answers, strict=True)]


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(item, str) for item in value)
