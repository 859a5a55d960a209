"""Reads a message's content where it is not a string, but a list of parts, as OpenAI, Anthropic and Gemini write it."""

from typing import Any

from ulysft.data.chat.adapters.loss_flags import LOSS_FLAGS, partly_learned_error, says_to_learn
from ulysft.data.chat.adapters.tool_calls import CALL_ID_KEYS, CALL_ROLES, read_calls, result_as_json
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage, normalize_keys, pop_first
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import as_text

_PART_TEXT_KEYS = ("content", "value", "text")
CONTENT_KEYS = (*_PART_TEXT_KEYS, "parts")  # Where a message has its content. ShareGPT has `value`, and Gemini `parts`.
THINKING_NAMES = ("reasoning_content", "reasoning", "thinking", "thought")  # As a message's key or a part's type.
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA_TYPES = ("image", "image_url", "input_image", "audio", "video")
_CALL_TYPES = ("tool_use", *CALL_ROLES)


def read_content(turn: Turn, content: Any, usage: FieldUsage) -> list[Turn]:
    """Fill in a turn's text, thinking and calls from a list of parts, or from a single part.

    Anthropic puts the results of tools among the parts of a user's message. They are returned, as separate turns.
    """
    if turn.role == "tool" and isinstance(content, list | dict) and not _is_list_of_parts(content):
        turn.content = result_as_json(content)
        return []

    path = f"{turn.path}.content"
    is_assistant = turn.role == "assistant"
    texts: list[str] = []
    tool_results: list[Turn] = []
    for part in content if isinstance(content, list) else [content]:
        if not isinstance(part, dict):
            texts.append(as_text(part, "content"))
            continue
        fields = normalize_keys(part, path)
        part_type = str(fields.pop("type", "text")).lower()
        if part_type in _TEXT_TYPES:
            texts += _read_text_part(turn, fields, path, usage)
        elif usage.ignores(part_type, path):
            continue
        elif part_type in THINKING_NAMES and is_assistant:
            turn.thinking += read_text(pop_first(fields, part_type, *_PART_TEXT_KEYS), part_type, usage)
            turn.thinking_key = part_type
            usage.mark_unused(fields, path)
        elif part_type in _CALL_TYPES and is_assistant:
            turn.tool_calls += read_calls(_pop_call(fields, path, usage), path, usage)
        elif part_type == "tool_result":
            result = Turn("tool", call_reference={"tool_call_id": pop_first(fields, *CALL_ID_KEYS)}, path=turn.path)
            read_content(result, fields.pop("content", ""), usage)
            tool_results.append(result)
            usage.mark_unused(fields, path)
        else:
            problem = f"A turn has a content part of type {quote(part_type)}, but ulysft trains only on text."
            raise usage.field_error("not text", problem, f"{path}.{part_type}", "Keep only text parts")
    turn.content = texts if isinstance(content, list) and texts else "".join(texts)
    return tool_results


def read_text(value: Any, name: str, usage: FieldUsage) -> str:
    """Return the text of a field that holds text, or a list of text parts."""
    if not isinstance(value, list):
        return as_text(value, name)
    turn = Turn("system", path=name)
    read_content(turn, value, usage)
    return turn.text


def _pop_call(fields: Fields, path: str, usage: FieldUsage) -> Any:
    """Return the call that a part is, as Anthropic's is, or that it has as JSON text, as LLaMA-Factory's has."""
    if "name" in fields or "function" in fields:
        return fields
    call = pop_first(fields, *_PART_TEXT_KEYS)
    if call is None:
        return fields
    usage.mark_unused(fields, path)
    return call


def _read_text_part(turn: Turn, fields: Fields, path: str, usage: FieldUsage) -> list[str]:
    """Return a text part's text as a list of one, or [] if the part is thinking, which is added to the turn instead.

    Gemini marks thinking as a text part with `thought: true`.
    """
    is_thought = fields.get("thought") is True
    if is_thought and usage.ignores("thought", path):
        return []
    value = pop_first(fields, *_PART_TEXT_KEYS)
    if value is None:
        usage.mark_unused(fields, path)  # If the part holds media, this raises the more helpful error.
        problem = f"A content part of the {turn.role}'s turn has the keys {quote(list(fields))}, but no text."
        raise BadRecord("no text", problem, "Put its text under the key text.")

    texts = [as_text(value, "text")]
    if turn.role == "assistant":
        if is_thought:
            turn.thinking += texts.pop()
            turn.thinking_key = "thought"
            del fields["thought"]
        for key in fields.keys() & LOSS_FLAGS.keys():
            if not usage.ignores(key, path) and not says_to_learn(key, fields.pop(key)):
                raise partly_learned_error(f"{path}.{key}", usage)
    usage.mark_unused(fields, path)
    return texts


def _is_list_of_parts(content: Any) -> bool:
    """Tell a tool's result that comes in parts from one that is JSON data."""
    return isinstance(content, list) and bool(content) and all(map(_is_part, content))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return value.keys() == {"text"} or str(value.get("type")) in (*_TEXT_TYPES, *_MEDIA_TYPES)
