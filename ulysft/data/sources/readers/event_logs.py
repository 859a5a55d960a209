"""Recognizes a JSON file that is an agent's log, whose lines are the events of a conversation and not records."""

from collections.abc import Iterable
from typing import Any

from ulysft.data.sources.columns import Columns

_CONTENT_KEYS = ("content", "value", "parts", "tool_calls")
_ITEM_TYPES = ("reasoning", "function_call", "function_call_output")  # Items of the Responses API that have no role.


def is_message(value: Any) -> bool:
    """Whether a value is a chat message, with a role and something said."""
    if not isinstance(value, dict) or not isinstance(value.get("role", value.get("from")), str):
        return False
    return any(key in value for key in _CONTENT_KEYS)


def message_of(event: dict[str, Any]) -> dict[str, Any]:
    """Return the message that an event is or holds. It is empty for any other event, such as a count of tokens."""
    for candidate in (event.get("message"), event.get("payload"), event):
        if is_message(candidate):
            return candidate  # type: ignore[return-value]
    return event if event.get("type") in _ITEM_TYPES else {}


def begins_as_log(first_values: Iterable[Any], columns: Columns) -> bool:
    """Whether a file's first values are events, up to one that holds a message.

    A value that has one of our fields is a record, and so is a value that `data.columns` reaches into.
    """
    outer_names = {path.partition(".")[0] for path in columns.dotted_paths}
    for value in first_values:
        if not isinstance(value, dict) or outer_names & value.keys():
            return False
        is_wrapped = isinstance(value.get("type"), str) and isinstance(value.get("message"), dict)
        if columns.find(value) and not (is_wrapped or "subtype" in value):
            return False
        if message_of(value):
            return True
        if not isinstance(value.get("type"), str):
            return False
    return False
