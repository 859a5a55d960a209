"""Lets the formats of answered records read a record without an answer, by giving it a placeholder.

Its prompt is then built by the very code that builds those of training. Afterwards, the placeholder is reduced to the
token that ends it, as in `unanswered.py`.
"""

from typing import Any

from ulysft.batch import IGNORE
from ulysft.data.chat.adapters.messages import read_turns, without_final_answer
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name, is_blank
from ulysft.data.formats.field_names import ANSWER_FIELDS, CONVERSATION_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.prompts import PromptBuilder
from ulysft.data.formats.unanswered import as_prompt_ids, without_last_answer
from ulysft.data.raw_examples import RawExample, RawTokenExample
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.values import as_list

PLACEHOLDER = "UlysftPlaceholderAnswer"
_LABEL_FIELDS = ("labels", "completion_mask", "assistant_masks")


def with_placeholders(record: Fields, columns: Columns, marker: str | None) -> Fields | None:
    """Return a record with a placeholder for each answer that it lacks, or None if it lacks none.

    Token ids need no placeholder, so those without labels are returned as they are.
    """
    names = columns.find(record)
    fields = {name: value for name, value in columns.pick(record, names).items() if not _is_missing(value)}
    if "input_ids" in fields or "token_ids" in fields:
        return record if fields.keys().isdisjoint(_LABEL_FIELDS) else None
    if list_name := first_field_name(fields, ("qa", "qas")):
        items = as_list(fields[list_name], list_name, "a list of questions")
        completed_items = [_item_with_placeholder(item, columns) for item in items]
        return None if completed_items == items else record | {names[list_name]: completed_items}
    if _has_answer(fields):
        return None
    if conversation_name := first_field_name(fields, CONVERSATION_FIELDS):
        messages = _messages_to_answer(fields[conversation_name], conversation_name, columns)
        if messages is None:
            return None
        return record | {names[conversation_name]: messages, _answer_key("answer", names, columns): PLACEHOLDER}

    text = fields.get("text")
    if marker and isinstance(text, str) and marker in text:
        return record | {names["text"]: text + PLACEHOLDER} if text.rstrip().endswith(marker) else None
    if question_name := first_field_name(fields, QUESTION_FIELDS):
        question = fields[question_name]
        is_list_of_questions = isinstance(question, list) and isinstance(question[0], str)
        key = _answer_key("completion" if question_name == "prompt" else "answer", names, columns)
        return record | {key: [PLACEHOLDER] * len(question) if is_list_of_questions else PLACEHOLDER}
    if text is None:
        return None
    other_fields = {key: value for key, value in record.items() if key != names["text"]}
    return other_fields | {_key("prompt", columns): text, _key("completion", columns): PLACEHOLDER}


def without_placeholder(example: RawExample, prompts: PromptBuilder) -> RawExample:
    """Reduce a placeholder to the token that ends it. Token ids without an answer get such a token too."""
    if isinstance(example, RawTokenExample):
        has_answer = example.labels is not None and (example.labels != IGNORE).any()
        return example if has_answer else as_prompt_ids(example.ids, prompts)
    if not example.answers or PLACEHOLDER not in example.own_text[example.answers[-1][0] - example.shared_length :]:
        return example
    return without_last_answer(example, prompts).sharing_prefix_with(example.base)


def _item_with_placeholder(item: Any, columns: Columns) -> Any:
    """Complete one item of a list of questions. It may be just the question's text."""
    if isinstance(item, str):
        item = {"question": item}
    if not isinstance(item, dict):
        return item
    fields = columns.pick(columns.flatten(item))
    # As in `questions.py`, an item may use the usual name although data.columns gives another.
    if _has_answer(fields) or not _is_missing(item.get("answer")):
        return item
    return item | {_answer_key("answer", columns.find(item), columns): PLACEHOLDER}


def _messages_to_answer(messages: Any, name: str, columns: Columns) -> list[Any] | None:
    """Return the messages after which an answer is wanted, or None if the conversation has its answers.

    An agent's transcript often ends with a tool's result, so only one without a learned turn counts as a prompt.
    """
    messages = as_list(messages, name, "a list of turns, each with a role and content")
    turns = read_turns(messages, name, FieldUsage(columns.ignored))
    last_turn = turns[-1]
    if last_turn.role == "assistant":
        is_empty = last_turn.is_text_only and not last_turn.text.strip()
        return without_final_answer(messages) if is_empty else None
    has_learned_turn = any(turn.role == "assistant" and turn.learned for turn in turns)
    return messages if last_turn.role == "user" or not has_learned_turn else None


def _has_answer(fields: Fields) -> bool:
    return any(not _is_missing(fields.get(name)) for name in ANSWER_FIELDS)


def _answer_key(usual_name: str, names: dict[str, str], columns: Columns) -> str:
    """Return the key for a placeholder. It decides the format, so any that the settings or the record have is used."""
    candidates = (usual_name, *ANSWER_FIELDS)
    name = next((name for source in (columns.renamed, names) for name in candidates if name in source), usual_name)
    return names.get(name) or _key(name, columns)


def _key(name: str, columns: Columns) -> str:
    return columns.renamed.get(name, name)


def _is_missing(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_blank(value)
