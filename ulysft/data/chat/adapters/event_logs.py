"""Finds the conversations in an agent's log, which has one event on each line, as Claude Code and Codex write them.

Each conversation is what the model had in its context. So a log gives several if its context was compacted, or if it
holds several sessions or sub-agents.
"""

import re
from collections import defaultdict
from typing import Any

from ulysft.data.field_usage import Fields
from ulysft.data.sources.readers.event_logs import message_of
from ulysft.data.sources.records import BadRecord, plain_name

_CONVERSATION_ID = re.compile(r"(session|conversation|conv|thread|chat|dialog|dialogue|trace|episode)_?id")
_LINK_KEYS = (("uuid", "parentUuid"), ("id", "parentId"), ("id", "parent_id"))  # An event's id, and its parent's.
# A log keeps these keys of the API's reply beside the message. The model never sees them.
_BOOKKEEPING_KEYS = {
    *("id", "type", "model", "usage", "stop_reason", "stop_sequence", "stop_details", "container"),
    *("context_management", "timestamp"),
}


def records_from_events(events: list[Fields]) -> list[Fields]:
    """Return a record with `messages` for each conversation. Events that are no messages are left out."""
    if any(event.get("type") == "response_item" for event in events):
        return _read_codex_log(events)
    for id_key, parent_key in _LINK_KEYS:
        if any(event.get(parent_key) for event in events):
            return _read_linked_log(events, id_key, parent_key)
    conversations: dict[str, list[Fields]] = defaultdict(list)
    compactions = 0
    for event in events:
        if event.get("subtype") == "compact_boundary":
            compactions += 1
        ids = [value for key, value in event.items() if _CONVERSATION_ID.fullmatch(plain_name(key))]
        conversations[ascii([ids, compactions, event.get("parent_tool_use_id")])].append(event)
    return [{"messages": messages} for messages in map(_messages_of, conversations.values()) if messages]


def _read_linked_log(events: list[Fields], id_key: str, parent_key: str) -> list[Fields]:
    """Read a log in which each event names the one before it, so that the events form trees.

    A tree forks where the user went back and tried again. Its conversation is the path to its last message, and the
    messages of the other branches are reported as an unused field.
    """
    parents: list[int | None] = []
    roots: list[int] = []
    index_by_id: dict[str, int] = {}
    trees: dict[int, list[int]] = defaultdict(list)  # The messages of each tree, by the tree's root.
    for index, event in enumerate(events):
        parent = index_by_id.get(str(event[parent_key])) if event.get(parent_key) else None
        parents.append(parent)
        roots.append(index if parent is None else roots[parent])
        is_repeated = event.get(id_key) is not None and str(event[id_key]) in index_by_id
        index_by_id.setdefault(str(event.get(id_key)), index)
        if message_of(event) and not is_repeated:
            trees[roots[index]].append(index)

    records = []
    for indexes in trees.values():
        path = set()
        ancestor: int | None = indexes[-1]
        while ancestor is not None:
            path.add(ancestor)
            ancestor = parents[ancestor]
        kept = _with_parallel_calls([events[index] for index in indexes], [index in path for index in indexes])
        record: Fields = {"messages": _messages_of(kept)}
        if len(kept) < len(indexes):
            record["abandoned_branches"] = len(indexes) - len(kept)
        if record["messages"]:
            records.append(record)
    return records


def _with_parallel_calls(events: list[Fields], is_on_path: list[bool]) -> list[Fields]:
    """Return the events on a path, and those beside it that belong to its turns.

    Each of the calls that a model makes at once is an event, and each result is the child of its own call.
    """
    reply_ids = {_reply_id(event) for event, on_path in zip(events, is_on_path, strict=True) if on_path} - {None}
    call_ids: set[str] = set()
    kept = []
    for event, on_path in zip(events, is_on_path, strict=True):
        content = message_of(event).get("content")
        parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
        answers_kept_call = any(str(part.get("tool_use_id")) in call_ids for part in parts)
        if on_path or answers_kept_call or _reply_id(event) in reply_ids:
            kept.append(event)
            call_ids.update(str(part["id"]) for part in parts if part.get("type") == "tool_use" and "id" in part)
    return kept


def _reply_id(event: Fields) -> str | None:
    """Return the id of the model's reply that an event is a part of."""
    message = message_of(event)
    has_id = message is not event and message.get("role") == "assistant" and message.get("id")
    return str(message["id"]) if has_id else None


def _messages_of(events: list[Fields]) -> list[Fields]:
    """Return the events' messages. A reply that is logged part by part becomes one message again."""
    messages = []
    replies: dict[str, Fields] = {}
    for event in events:
        logged = message_of(event)
        # The agent itself writes messages such as "API Error" under the assistant's role.
        if not logged or logged.get("model") == "<synthetic>" or event.get("isApiErrorMessage"):
            continue
        message = {
            key: value
            for key, value in logged.items()
            if key not in _BOOKKEEPING_KEYS and not _CONVERSATION_ID.fullmatch(plain_name(key))
        }
        if "role" not in message and "from" not in message:  # It is an item of the Responses API.
            message["type"] = logged.get("type")
        reply_id = _reply_id(event)
        if reply_id in replies:
            reply = replies[reply_id]
            reply["content"] = _as_parts(reply.get("content")) + _as_parts(message.get("content"))
            continue
        if reply_id:
            replies[reply_id] = message
        messages.append(message)
    return messages


def _as_parts(content: Any) -> list[Any]:
    if isinstance(content, list):
        return content
    return [content] if content else []


def _read_codex_log(events: list[Fields]) -> list[Fields]:
    """Read a log whose `response_item` events hold items of the Responses API."""
    system_field: Fields = {}
    conversations: list[list[Any]] = [[]]
    for event in events:
        match event:
            case {"type": "session_meta", "payload": {"base_instructions": {"text": str(text)}}}:
                system_field = {"system": text}
            case {"type": "response_item", "payload": {"type": "ghost_snapshot"}}:
                pass  # This is a snapshot of the user's files, which is not sent to the model.
            case {"type": "response_item", "payload": item}:
                conversations[-1].append(item)
            case {"type": "compacted", "payload": {"replacement_history": list(history)}}:
                conversations.append([item | {"train": False} if _is_answer(item) else item for item in history])
            case {"type": "compacted"} | {"type": "event_msg", "payload": {"type": "thread_rolled_back"}}:
                raise BadRecord(
                    "no known shape",
                    "The log's conversation was compacted or rolled back, and the log does not say what the model saw "
                    "afterwards.",
                    "Remove the lines from that event on.",
                )
    return [{"messages": items} | system_field for items in conversations if items]


def _is_answer(item: Any) -> bool:
    return isinstance(item, dict) and item.get("role") == "assistant"
