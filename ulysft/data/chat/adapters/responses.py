"""Reads the items of OpenAI's Responses API, in which one turn of the model is spread over several items."""

from typing import Any

from ulysft.data.field_usage import Fields, FieldUsage, pop_first
from ulysft.data.sources.records import BadRecord, quote

_CALL_TYPES = ("function_call", "custom_tool_call")
_RESULT_TYPES = ("function_call_output", "custom_tool_call_output")
# The API adds these keys for its own use. The model never sees them.
_BOOKKEEPING_KEYS = ("type", "id", "status", "phase", "encrypted_content")


def are_responses_items(items: Any) -> bool:
    """Whether a value is a list of such items. All of them have a `type`, except for messages in a request."""
    return isinstance(items, list) and any(map(_is_typed_item, items))


def with_instructions(instructions: str, items: Any) -> list[Any]:
    """Return a request's `input`, which is text or items, after a system message. A developer's message may follow."""
    if not isinstance(items, list):
        items = [{"role": "user", "content": items}]
    return [{"type": "message", "role": "system", "content": instructions}, *items]


def cut_off_error() -> BadRecord:
    """Return the error for a response that did not end by itself. It would teach the model to stop in mid-sentence."""
    return BadRecord("cut off", "The response's status says that it is incomplete.", "Remove the record.")


def _is_typed_item(item: Any) -> bool:
    if not isinstance(item, dict) or not isinstance(item.get("type"), str):
        return False
    if item.get("role") is not None:
        return item["type"] == "message"
    return item["type"] == "reasoning" or item["type"].endswith(("_call", "_call_output"))


def messages_from_responses(items: list[Fields], path: str, usage: FieldUsage) -> list[Fields]:
    """Return the items as chat messages.

    The model writes its reasoning, then its text, and then its calls. Items that follow each other in that order are
    one message.
    """
    messages: list[Fields] = []
    for item in items:
        item_type = item.get("type") or "message"
        fields = {key: value for key, value in item.items() if key not in _BOOKKEEPING_KEYS and value is not None}
        if item.get("status") == "incomplete" and item_type not in _RESULT_TYPES:
            raise cut_off_error()
        if item_type == "reasoning":
            _add_reasoning(messages, fields)
        elif item_type in _CALL_TYPES:
            if item_type == "custom_tool_call":  # Such a tool takes free text, but a template needs named arguments.
                fields["arguments"] = {"input": fields.pop("input", "")}
            message = _message_to_continue(messages, unless_it_has=())
            message["tool_calls"] = [*message.get("tool_calls", ()), fields]
        elif item_type in _RESULT_TYPES:
            messages.append({"role": "tool", "content": fields.pop("output", None), **fields})
        elif item_type == "message" and fields.get("role") == "assistant":
            if isinstance(fields.get("content"), list):
                fields["content"] = [_refusal_as_text(part) for part in fields["content"]]
            _message_to_continue(messages, unless_it_has=("content", "tool_calls")).update(fields)
        elif item_type == "message":
            messages.append(fields)
        elif not usage.ignores(str(item_type), path):
            problem = f"The field {path} has an item of type {quote(item_type)}, which a chat template cannot write."
            raise usage.field_error("not text", problem, f"{path}.{item_type}", "Remove the records that have it")
    return [message for message in messages if message.keys() != {"role"}]


def _refusal_as_text(part: Any) -> Any:
    is_refusal = isinstance(part, dict) and part.get("type") == "refusal"
    return {"type": "text", "text": part.get("refusal")} if is_refusal else part


def _add_reasoning(messages: list[Fields], fields: Fields) -> None:
    """Add the reasoning's own text or, where the API has withheld that, its summary."""
    parts = pop_first(fields, "content", "summary") or []
    texts = [
        part.get("text") if isinstance(part, dict) else part for part in (parts if isinstance(parts, list) else [parts])
    ]
    message = _message_to_continue(messages, unless_it_has=("content", "tool_calls"))
    reasoning = "\n\n".join(str(text) for text in [message.get("reasoning"), *texts] if text)
    if reasoning:
        message["reasoning"] = reasoning


def _message_to_continue(messages: list[Fields], unless_it_has: tuple[str, ...]) -> Fields:
    """Return the assistant's last message, or append a new one if that is over or has one of the given keys."""
    if not messages or messages[-1].get("role") != "assistant" or messages[-1].keys() & set(unless_it_has):
        messages.append({"role": "assistant"})
    return messages[-1]
