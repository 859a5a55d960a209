"""The formats of records that have a prompt and its answer in separate fields, or that are a conversation."""

import re
from typing import Any

import numpy as np

from ulysft.data.chat.adapters.messages import holds_messages, read_text_or_turns, read_turns
from ulysft.data.chat.conversation import Turn, as_unlearned, join_turns
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name, is_blank, pop_first
from ulysft.data.formats.answer_checks import check_quality_labels
from ulysft.data.formats.field_names import ANSWER_FIELDS, CONVERSATION_FIELDS
from ulysft.data.formats.prompts import PromptBuilder, prepend_system_and_context
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.sources.records import BadRecord, parse_json
from ulysft.data.sources.values import as_answer, as_text, wrong_type

# These cannot be written without turns, so they make a question and an answer of a prompt and its completion.
_FIELDS_THAT_NEED_TURNS = ("history", "reasoning_content")
# A list or an object in one of these fields gives the answers that a benchmark accepts, and not messages.
_BENCHMARK_ANSWER_FIELDS = ("answer", "answers")
_LOOKS_LIKE_JSON = re.compile(r"""\s*(\[\s*["'{\]]|\{\s*["'])""")


def build_conversation(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a list of messages. If it lacks a question or a final answer, the record's other fields may supply them."""
    name = first_field_name(fields, CONVERSATION_FIELDS)
    turns = read_turns(fields.pop(name), name, usage)

    question_field = first_field_name(fields, prompts.question_fields)
    if not is_blank(fields.get(question_field)) and all(turn.role != "user" for turn in turns):
        question = prompts.pop_question(fields, question_field, usage)
        turns.insert(1 if turns[0].role == "system" else 0, Turn("user", question.text))
    if turns[-1].role != "assistant":
        answer_field = first_field_name(fields, ANSWER_FIELDS)
        if not is_blank(fields.get(answer_field)):
            turns += _pop_answer(prompts, fields, answer_field, usage)

    preamble = prompts.pop_preamble(fields, usage, turns)
    return prompts.chat.build_examples([*preamble.turns, *turns], preamble.options, usage)


def build_completion(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read `prompt` and `completion`. If both are text they are joined verbatim, with no chat template, before EOS."""
    needs_turns = (
        holds_messages(fields["prompt"])
        or holds_messages(fields["completion"])
        or not all(is_blank(fields.get(name)) for name in _FIELDS_THAT_NEED_TURNS)
    )
    if needs_turns:
        return build_question_and_answer(prompts, fields, usage, question_field="prompt", answer_field="completion")
    completion = prompts.answer_without_eos(
        fields.pop("completion"), "completion", may_be_blank=usage.allows_bad_answers
    )
    prompt = prepend_system_and_context(as_text(fields.pop("prompt"), "prompt"), fields, usage)
    text = prompt + completion + prompts.vocabulary.eos
    return [RawTextExample(text, answers=[(len(prompt), len(text))], context=(0, len(prompt)))]


def build_question_and_answer(
    prompts: PromptBuilder, fields: Fields, usage: FieldUsage, question_field: str = "", answer_field: str = ""
) -> list[RawTextExample]:
    """Read a question and its answer, from the given fields or else under any of their names.

    Either may be messages instead of text. The answers among the question's messages are not learned.
    """
    question_field = question_field or first_field_name(fields, prompts.question_fields)
    answer_field = answer_field or first_field_name(fields, ANSWER_FIELDS)
    answer_is_messages = answer_field not in _BENCHMARK_ANSWER_FIELDS and holds_messages(fields[answer_field])
    answer_turns = _pop_answer(prompts, fields, answer_field, usage)

    if answer_is_messages or holds_messages(fields[question_field]):
        prompt_turns = read_text_or_turns(fields.pop(question_field), question_field, "user", usage)
        turns = join_turns(as_unlearned(prompt_turns), answer_turns)
        preamble = prompts.pop_preamble(fields, usage, turns).unlearned()
        return prompts.chat.build_examples([*preamble.turns, *turns], preamble.options, usage)

    question = prompts.pop_question(fields, question_field, usage)
    preamble = prompts.pop_preamble(fields, usage)
    return prompts.build_exchange(preamble, question, answer_turns[0], usage)


def _pop_answer(prompts: PromptBuilder, fields: Fields, name: str, usage: FieldUsage) -> list[Turn]:
    """Take the answer from the field `name`, with the thinking that the record may have beside it."""
    value = fields.pop(name)
    if name in _BENCHMARK_ANSWER_FIELDS:
        turns = [read_first_answer(value, name, usage)]
    elif holds_messages(value):
        turns = read_text_or_turns(value, name, "assistant", usage)
    else:
        turns = [Turn("assistant", as_answer(value, "answer", may_be_blank=usage.allows_bad_answers))]

    last_turn = turns[-1]
    if "reasoning_content" in fields and not last_turn.thinking:
        last_turn.thinking = as_text(fields.pop("reasoning_content"), "reasoning_content")
        last_turn.thinking_key = prompts.data.columns.get("reasoning_content", "reasoning_content")
    return turns


def read_first_answer(value: Any, name: str, usage: FieldUsage) -> Turn:
    """Return the first of the answers that a benchmark accepts.

    The value may be text, a list, or an object such as SQuAD's {"text": ["Paris"], "answer_start": [7]}. xLAM has a
    list of tool calls here, which together are the answer.
    """
    if name == "answers" and isinstance(value, str) and _LOOKS_LIKE_JSON.match(value):
        try:
            value = parse_json(value)
        except BadRecord:
            raise wrong_type(name, value, "text, or a JSON list (in JSON, strings have double quotes)") from None
    if isinstance(value, list) and holds_messages(value) and {"name", "arguments"} <= value[0].keys():
        return read_turns([{"role": "assistant", "tool_calls": value}], name, usage)[0]

    while isinstance(value, list | np.ndarray | dict):
        if isinstance(value, dict):
            value = _text_of_answer_object(value, name, usage)
        elif name == "answer" and isinstance(value, list) and len(value) > 1:
            # Under the singular name, a list may be one answer in several parts.
            raise wrong_type(
                name,
                value,
                "text. If the list holds alternative answers, set data.columns.answers=answer to train on the first "
                "one",
            )
        else:
            value = next(iter(value), "")
    if isinstance(value, np.generic):
        value = value.item()
    return Turn("assistant", as_answer(value, "answer", may_be_blank=usage.allows_bad_answers))


def _text_of_answer_object(answer: Fields, name: str, usage: FieldUsage) -> Any:
    """Return the `text` or `value` of an answer that is an object, and report its other keys."""
    other_fields = {key: value for key, value in answer.items() if key != "answer_start"}
    text = pop_first(other_fields, "text", "value")
    if text is None:
        raise wrong_type(name, answer, "text, or an object with the key text")
    check_quality_labels(other_fields, usage, zero_is_false=False)
    usage.mark_unused(other_fields, name)
    return text
