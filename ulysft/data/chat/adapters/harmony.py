"""Reads OpenAI's harmony format, in which one turn of gpt-oss is several messages, each on its own channel."""

import re
from typing import Any

from ulysft.data.chat.adapters.content_parts import CONTENT_KEYS, read_text
from ulysft.data.chat.adapters.tool_calls import as_openai_tool
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage, pop_first
from ulysft.data.sources.records import BadRecord, quote

_CHANNELS = ("analysis", "commentary", "final")
_FUNCTIONS_PREFIX = "functions."  # This is the namespace of the tools that the developer defines.
# This is the system message as harmony renders it, of which the chat template writes all but these two values itself.
_RENDERED_SYSTEM_MESSAGE = re.compile(
    r"(?P<model_identity>.*)\nKnowledge cutoff: .*\n(Current date: .*\n)?\nReasoning: (?P<reasoning_effort>\w+)\n\n"
    r"# Valid channels: .*(\nCalls to these tools .*)?"
)
_INSTRUCTIONS_HEADING = "# Instructions\n\n"


def has_channels(messages: list[Fields]) -> bool:
    return any(message.get("channel") in _CHANNELS for message in messages)


def messages_from_harmony(messages: list[Fields], path: str, usage: FieldUsage) -> list[Fields | Turn]:
    """Return one message for each turn. The analysis is its thinking, and a message to a recipient is a tool call."""
    joined: list[Fields | Turn] = []
    open_turn: Fields = {}  # The assistant's turn, until its final message or its call ends it.
    for message in messages:
        fields = {key: value for key, value in message.items() if value is not None}
        if isinstance(fields.get("author"), dict):
            fields = {key: value for key, value in fields.pop("author").items() if value} | fields
        channel = fields.pop("channel", "final")
        recipient = pop_first(fields, "recipient", "to")
        fields.pop("content_type", None)
        if fields.get("role") != "assistant":
            _end_turn(joined, open_turn)
            joined.append(_read_other_message(fields, path, usage))
            continue

        text = read_text(pop_first(fields, *CONTENT_KEYS) or "", "content", usage)
        open_turn |= fields
        if recipient not in (None, "", "all"):
            open_turn["tool_calls"] = [{"name": _function_name(recipient), "arguments": text}]
        elif channel not in _CHANNELS:
            hint = f"The channel must be one of {', '.join(_CHANNELS)}."
            raise BadRecord("unknown role", f"A turn of {path} has the channel {quote(channel)}.", hint)
        else:
            key = "thinking" if channel == "analysis" else "content"
            open_turn[key] = "\n\n".join(filter(None, [open_turn.get(key), text]))
        if channel == "final" or "tool_calls" in open_turn:
            _end_turn(joined, open_turn)
    _end_turn(joined, open_turn)
    return joined


def _end_turn(joined: list[Fields | Turn], open_turn: Fields) -> None:
    """Move the assistant's turn, if one is open, to the finished messages."""
    if not open_turn:
        return
    if "content" not in open_turn and "tool_calls" not in open_turn:
        problem = "A message on the analysis channel is followed by neither a final answer nor a tool call."
        raise BadRecord("empty answer", problem, "Add the answer, or remove the message if the turn was cut off.")
    joined.append(dict(open_turn))
    open_turn.clear()


def _function_name(recipient: Any) -> str:
    if not str(recipient).startswith(_FUNCTIONS_PREFIX):
        problem = (
            f"A turn calls the built-in tool {quote(recipient)}, but a chat template can write only calls of functions."
        )
        raise BadRecord(
            "refused by the chat template", problem, "Remove the record, or write it as input_ids and labels."
        )
    return str(recipient).removeprefix(_FUNCTIONS_PREFIX)


def _read_other_message(fields: Fields, path: str, usage: FieldUsage) -> Fields | Turn:
    """Read a message that is not the assistant's. A tool's result may have the tool's name as its role."""
    if str(fields.get("role")).startswith(_FUNCTIONS_PREFIX):
        fields |= {"role": "tool", "name": fields["role"]}
    if fields.get("role") == "tool" and isinstance(fields.get("name"), str):
        fields["name"] = fields["name"].removeprefix(_FUNCTIONS_PREFIX)
    match fields.get("content"):
        case [{"type": "system_content" | "developer_content"} as settings]:
            return _read_settings(dict(settings), f"{path}.content", usage)
    if fields.get("role") in ("system", "developer") and fields.get("content"):
        text = read_text(fields["content"], "content", usage)
        if rendered := _RENDERED_SYSTEM_MESSAGE.fullmatch(text.strip()):
            return _read_settings(rendered.groupdict(), f"{path}.content", usage)
        fields["content"] = text.removeprefix(_INSTRUCTIONS_HEADING)
    return fields


def _read_settings(settings: Fields, path: str, usage: FieldUsage) -> Turn:
    """Read the content of a system or developer message, most of which the chat template takes as its variables."""
    turn = Turn("system", read_text(settings.pop("instructions", None) or "", "instructions", usage), path=path)
    if identity := settings.pop("model_identity", None):
        turn.template_options["model_identity"] = identity
    if effort := settings.pop("reasoning_effort", None):
        turn.template_options["reasoning_effort"] = str(effort).lower()
    match settings.get("tools"):
        case {"functions": {"tools": list(tools)}, **other_namespaces}:
            turn.template_options["tools"] = [as_openai_tool(tool) for tool in tools]
            settings["tools"] = other_namespaces
    usage.mark_unused({key: value for key, value in settings.items() if key not in ("type", "channel_config")}, path)
    return turn
