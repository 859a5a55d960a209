"""Rewrites records that nest or name their fields as some API or dataset does, so that the record formats read them."""

from typing import Any

from ulysft.data.chat.adapters.event_logs import records_from_events
from ulysft.data.chat.adapters.responses import are_responses_items, cut_off_error, with_instructions
from ulysft.data.chat.adapters.tool_calls import as_openai_tool
from ulysft.data.field_usage import Fields, is_blank
from ulysft.data.formats.field_names import ANSWER_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.questions import unnest_squad
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.readers.event_logs import begins_as_log
from ulysft.data.sources.records import BadRecord
from ulysft.units import format_count

# Only a record that has one of these keys may need rewriting, which spares most records a closer look.
_KEYS_OF_SPECIAL_LAYOUTS = frozenset(
    {"qas", "paragraphs", "data", "events", "preferred_output", "input", "instructions"}
)
# A custom tool of the Responses API takes free text, which the adapter passes as the argument `input`.
_CUSTOM_TOOL_PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


def to_standard_layout(record: Fields, columns: Columns, *, learns_answers: bool) -> list[Fields]:
    """Return the records that one record of a file stands for. Most stand for themselves."""
    if _KEYS_OF_SPECIAL_LAYOUTS.isdisjoint(record):
        return [record]
    if _is_log(record, columns):
        return _from_log(record, columns)
    if "preferred_output" in record and "non_preferred_output" in record and isinstance(record.get("input"), dict):
        return [_from_openai_preference(record, columns)]
    if any(are_responses_items(record.get(key)) for key in ("input", "output", "messages")):
        return [_from_responses_request(record, columns)]
    return list(unnest_squad(record)) if learns_answers else [record]


def _from_log(record: Fields, columns: Columns) -> list[Fields]:
    """Return a record for each conversation of a log. Fields that a transform has added replace the log's own."""
    conversations = records_from_events(record["events"])
    if not conversations:
        raise BadRecord("nothing supervised", "The log has no messages.", "Remove the file.")
    records = []
    for conversation in conversations:
        messages = conversation.pop("messages")
        fields = conversation | {key: value for key, value in record.items() if key != "events"}
        if are_responses_items(messages) and isinstance(fields.get("system"), str) and "system" not in columns.ignored:
            messages = with_instructions(fields.pop("system"), messages)
        records.append(fields | {columns.renamed.get("messages", "messages"): messages})
    return records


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
    if fields.get("status") == "incomplete":
        raise cut_off_error()
    if fields.get("previous_response_id") and "previous_response_id" not in columns.ignored:
        raise BadRecord(
            "missing history",
            "The request has a previous_response_id, so the beginning of its conversation is not in the record.",
            "Put the earlier items into `input`, and add previous_response_id to data.ignore_fields.",
        )
    items_key = "messages" if fields.get("input") is None else "input"
    has_instructions = isinstance(fields.get("instructions"), str) and "instructions" not in columns.ignored
    if has_instructions and fields.get(items_key) and fields["instructions"]:
        fields[items_key] = with_instructions(fields.pop("instructions"), fields[items_key])
    if isinstance(fields.get("tools"), list):
        tools = []
        for tool in fields["tools"]:
            match tool:
                case {"type": "custom", "name": _}:
                    tools.append(as_openai_tool(tool | {"parameters": _CUSTOM_TOOL_PARAMETERS}))
                case {"type": str(tool_type)} if tool_type != "function" and "name" not in tool:
                    fields[f"{tool_type}_tool"] = tool  # A template cannot describe a built-in tool, so it is unused.
                case _:
                    tools.append(as_openai_tool(tool))
        fields["tools"] = tools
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
