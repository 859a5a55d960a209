"""Turns a `Turn` into the message that one particular chat template expects, or refuses a turn that it would lose."""

import json

from ulysft.data.chat.conversation import Turn
from ulysft.data.chat.renderer import Message
from ulysft.data.chat.template import THINKING_KEYS, ChatTemplate
from ulysft.data.chat.thinking import THINK, TurnText
from ulysft.data.field_usage import Fields, FieldUsage
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import without_ending


def build_message(
    turn: Turn, template: ChatTemplate, usage: FieldUsage, *, as_written: bool
) -> tuple[Message, TurnText]:
    """Return the message for a turn, and the answer and thinking that must be found again in its rendering.

    With `as_written`, thinking stays where the record has it. Otherwise it moves to where the template reads it.
    """
    text = turn.text
    message: Message = {"role": turn.role, "content": text}
    turn_text = TurnText(text)
    if turn.role == "assistant":
        turn_text = _add_answer_and_thinking(message, turn, template, usage, as_written)
        if turn.tool_calls:
            message["tool_calls"] = _calls_for_template(turn.tool_calls, template)
    elif turn.role == "tool":
        if template.tool_role is None:
            raise template.record_error("leaves out the results of tools")
        message |= {key: value for key, value in turn.call_reference.items() if value}
        message["role"] = template.tool_role

    # A template may write parts differently from their concatenation, so they stay apart unless the text was edited.
    can_keep_parts = template.takes_content_parts and turn.role in ("user", "assistant")
    if isinstance(turn.content, list) and can_keep_parts and not turn_text.inline_block and message["content"] == text:
        message["content"] = [{"type": "text", "text": part} for part in turn.content]

    if turn.extra_fields:
        used = {key: value for key, value in turn.extra_fields.items() if template.reads_key(turn.role, key)}
        usage.mark_unused({key: value for key, value in turn.extra_fields.items() if key not in used}, turn.path)
        message |= used
    for token in template.sanitized_tokens:
        if token in text + turn.thinking:
            raise template.record_error(
                f"would tokenize the {token} in a turn as plain text, but ulysft would tokenize it as a special token"
            )
    return message, turn_text


def _add_answer_and_thinking(
    message: Message, turn: Turn, template: ChatTemplate, usage: FieldUsage, as_written: bool
) -> TurnText:
    """Set the content and the thinking field of an assistant's message.

    A record may have thinking inline, as a block at the start of the text, or in a field. Templates differ in which
    of the two they understand.
    """
    text = without_ending(turn.text, template.stop_token)
    message["content"] = text
    split = THINK.split(text)
    if not split.inline_block and template.tags:
        split = template.tags.split(text)
    inline_block = split.inline_block
    field_thinking = turn.thinking

    if not as_written:
        _refuse_malformed_thinking(turn, split, template, usage)
        if inline_block and _can_stay_inline(turn, split, template):
            field_thinking = ""
        elif inline_block:
            field_thinking = field_thinking or split.thinking
            inline_block = ""
            message["content"] = split.answer.lstrip("\n")

    # A learned turn whose thinking has no place is refused when it is rendered. In any other, the field is just unused.
    if turn.thinking and not (turn.learned or template.has_thinking_field or template.tags):
        usage.mark_unused({turn.thinking_key: field_thinking}, turn.path)
    if field_thinking:
        message |= dict.fromkeys(THINKING_KEYS, field_thinking)
    return TurnText(split.answer, split.thinking or field_thinking.strip(), inline_block)


def _refuse_malformed_thinking(turn: Turn, split: TurnText, template: ChatTemplate, usage: FieldUsage) -> None:
    """Raise BadRecord if the turn's inline thinking is cut off, or contradicts its thinking field."""
    is_unclosed = not split.inline_block and split.answer.lstrip().startswith(THINK.open)
    if is_unclosed and turn.learned and (template.tags or template.has_thinking_field):
        raise BadRecord(
            "unclosed thinking",
            "A turn's <think> is never closed.",
            "Add the missing </think>, or remove the turn if it was cut off.",
        )
    if split.thinking and turn.thinking.strip() not in ("", split.thinking):
        problem = "A turn has thinking both inside its text and in a separate field, and the two differ."
        raise usage.field_error("thinking twice", problem, turn.thinking_key, "Keep only one of them")


def _can_stay_inline(turn: Turn, split: TurnText, template: ChatTemplate) -> bool:
    """Return whether a turn's inline block can be given to the template as a part of the text."""
    if template.has_thinking_field and not split.inline_block.lstrip().startswith(THINK.open):
        return False
    if turn.thinking and not split.thinking:  # The block is empty, and the thinking is in the field.
        return False
    return template.takes_inline_thinking_with_calls if turn.tool_calls else template.takes_inline_thinking


def _calls_for_template(calls: list[Fields], template: ChatTemplate) -> list[Fields]:
    if len(calls) > template.max_calls_per_turn:
        problem = "supports only one tool call per turn" if template.max_calls_per_turn else "leaves out tool calls"
        raise template.record_error(problem)
    if template.needs_arguments_as_json:
        return [_with_arguments_as_json(call) for call in calls]
    return calls


def _with_arguments_as_json(call: Fields) -> Fields:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}
