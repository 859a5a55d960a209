"""Reads a record's list of messages into `Turn`s. The package's docstring says which format has which keys."""

from collections.abc import Sequence
from typing import Any

from ulysft.data.chat.adapters.content_parts import CONTENT_KEYS, THINKING_NAMES, read_content
from ulysft.data.chat.adapters.harmony import has_channels, messages_from_harmony
from ulysft.data.chat.adapters.loss_flags import refuse_unsupported_flag, says_not_to_learn, says_to_learn
from ulysft.data.chat.adapters.responses import are_responses_items, messages_from_responses
from ulysft.data.chat.adapters.tool_calls import (
    CALL_ID_KEYS,
    CALL_ROLES,
    read_calls,
    read_gemma4_results,
    read_sharegpt_calls,
    sort_results_by_calls,
)
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage, is_blank, normalize_keys, pop_first
from ulysft.data.sources.records import BadRecord, parse_json, plain_name, quote
from ulysft.data.sources.values import as_list, as_text, wrong_type

# Each role that a record may write, with the `Turn.role` that it stands for.
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_ROLE_KEYS = ("role", "from")
_COMMON_ROLES = ("system", "user", "assistant")
_CALL_KEYS = ("tool_calls", "tool_call", "function_call")
# The keys of an item that holds both a question and its answer.
_PAIRED_KEYS = (
    *(("human", "assistant"), ("user", "assistant"), ("human", "gpt"), ("user", "bot")),
    *(("input", "output"), ("question", "answer"), ("prompt", "response"), ("query", "response")),
)
_MAX_COINCIDENTAL_PREFIX = 32  # An answer may begin with thinking of up to this many characters by mere chance.
_EXPECTED_MESSAGES = "a list of turns, each with a role and content"


def holds_messages(value: Any) -> bool:
    """Return whether a field holds a message or a list of messages, and not text."""
    return isinstance(value, dict) or (isinstance(value, list) and bool(value) and isinstance(value[0], dict))


def without_final_answer(messages: list[Any]) -> list[Any]:
    """Return a record's messages, as it writes them, without the assistant's messages at their end."""
    messages = list(messages)
    while messages and isinstance(messages[-1], dict):
        roles = [plain_name(str(value)) for key, value in messages[-1].items() if plain_name(key) in _ROLE_KEYS]
        if not roles or _ROLES.get(roles[0]) != "assistant":
            break
        messages.pop()
    return messages


def read_turns(messages: Any, path: str, usage: FieldUsage) -> list[Turn]:
    """Read a list of messages, which is the record's field `path`. A message may give several turns, or join one."""
    messages = as_list(messages, path, _EXPECTED_MESSAGES)
    # Most conversations are this simple, and the general path would take as long as tokenizing them.
    turns = [Turn(message["role"], message["content"], path=path) for message in messages if _is_simple(message)]
    if len(turns) == len(messages):
        return turns

    turns = []
    for message in _as_chat_messages(messages, path, usage):
        if isinstance(message, Turn):
            turns.append(message)
        elif _is_simple(message):
            turns.append(Turn(message["role"], message["content"], path=path))
        else:
            _append_message(turns, message, path, usage)
    if not turns:
        raise wrong_type(path, messages, _EXPECTED_MESSAGES)
    if usage.began_in_format_1:
        return turns
    if has_channels(messages) or are_responses_items(messages):
        _join_leading_system_turns(turns)
    # Messages with the role `tool` reach the template in their own order at inference too.
    if not any(message.get("role") == "tool" for message in messages):
        sort_results_by_calls(turns)
    return turns


def _join_leading_system_turns(turns: list[Turn]) -> None:
    """Make one turn of a system message and the developer's messages after it, since many templates take only one."""
    while len(turns) > 1 and turns[0].role == turns[1].role == "system":
        second = turns.pop(1)
        turns[0].content = "\n\n".join(filter(None, [turns[0].text, second.text]))
        turns[0].template_options |= second.template_options


def _is_simple(message: Any) -> bool:
    return (
        type(message) is dict
        and len(message) == 2
        and isinstance(message.get("content"), str)
        and message.get("role") in _COMMON_ROLES
    )


def _as_chat_messages(items: list[Any], path: str, usage: FieldUsage) -> Sequence[Fields | Turn]:
    """Pass a list through the adapter of its format, if its items are not one message each."""
    for item in items:
        if not isinstance(item, dict):
            raise wrong_type(path, item, _EXPECTED_MESSAGES)
    if usage.began_in_format_1:
        return items
    if has_channels(items):
        return messages_from_harmony(items, path, usage)
    if are_responses_items(items):
        return messages_from_responses(items, path, usage)
    return [message for item in items for message in _split_paired_turns(item)]


def _split_paired_turns(item: Fields) -> list[Fields]:
    """Return the two messages of an item such as {"human": ..., "assistant": ...}, or else the item itself."""
    if item.get("role") or item.get("from"):
        return [item]
    for question_key, answer_key in _PAIRED_KEYS:
        if question_key in item and answer_key in item:
            fields = dict(item)
            system = fields.pop("system", None)
            question = {"role": "user", "content": fields.pop(question_key)}
            answer = {"role": "assistant", "content": fields.pop(answer_key), **fields}
            return [{"role": "system", "content": system}, question, answer] if system else [question, answer]
    return [item]


def read_text_or_turns(value: Any, name: str, role: str, usage: FieldUsage) -> list[Turn]:
    """Read a field that holds a message, a list of messages, or the text of one turn of the given role."""
    if holds_messages(value):
        return read_turns([value] if isinstance(value, dict) else value, name, usage)
    return [Turn(role, as_text(value, name))]


def read_history(value: Any, usage: FieldUsage) -> list[Turn]:
    """Read the field `history`, which holds Alpaca's pairs of a question and its answer, or else messages."""
    if is_blank(value):
        return []
    is_json = isinstance(value, str) and value.lstrip().startswith(("[[", "[{", "[\n"))
    items = parse_json(value) if is_json else value
    if isinstance(items, list) and holds_messages(items) and any(plain_name(key) in _ROLE_KEYS for key in items[0]):
        return read_turns(items, "history", usage)
    if not isinstance(items, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        fix = "It must be a list of [question, answer] pairs, or a list of turns"
        raise usage.field_error("wrong type", f"The field history is {quote(value)}.", "history", fix)
    turns = []
    for question, answer in items:
        turns.append(Turn("user", as_text(question, "history")))
        turns.append(Turn("assistant", as_text(answer, "history")))
    return turns


def _append_message(turns: list[Turn], message: Fields, path: str, usage: FieldUsage) -> None:
    """Add the turns that one message of any format stands for."""
    fields = normalize_keys(message, path)
    written_role = _pop_role(fields, message, path)
    turn = Turn(_ROLES[written_role], path=path)

    content = pop_first(fields, *CONTENT_KEYS)
    if written_role in CALL_ROLES and content is not None:
        read_sharegpt_calls(turn, content, usage)
    elif isinstance(content, str):
        turn.content = content
    elif content is not None:
        anthropic_results = read_content(turn, content, usage)
        turns += anthropic_results
        if anthropic_results and not turn.text:  # The message was only an envelope for them.
            usage.mark_unused(fields, path)
            return

    following_turns = []
    if turn.role == "assistant" and "tool_responses" in fields and not usage.began_in_format_1:
        following_turns = read_gemma4_results(fields.pop("tool_responses"), path, usage)
    if fields:
        _read_other_keys(turn, fields, usage)
        if turn.thinking and not usage.began_in_format_1:
            _drop_thinking_that_is_in_text(turn)
    if following_turns and turn.content:
        # Gemma 4 writes the text of such a turn after the results, as the answer to them.
        following_turns.append(Turn("assistant", turn.content, turn.learned, path=path))
        turn.content = ""

    if not turn.content and (turn.role == "user" or (content is None and turn.role != "assistant")):
        _refuse_missing_content(turn, content, usage)
    if written_role in CALL_ROLES and turns and _only_adds_calls(turn, turns[-1]):
        turns[-1].tool_calls += turn.tool_calls
    else:
        turns.append(turn)
    turns += following_turns


def _pop_role(fields: Fields, message: Fields, path: str) -> str:
    """Return a message's role as the record writes it, which is one of the keys of _ROLES."""
    role = plain_name(str(pop_first(fields, *_ROLE_KEYS)))
    if role == "none":
        raise wrong_type(path, [message], _EXPECTED_MESSAGES)
    if role not in _ROLES:
        hint = "The role must be system, user, assistant or tool."
        raise BadRecord("unknown role", f"A turn of {path} has the role {quote(role)}.", hint)
    return role


def _read_other_keys(turn: Turn, fields: Fields, usage: FieldUsage) -> None:
    """Fill in a turn from the keys of its message other than the role and the content."""
    if turn.role == "tool":
        turn.call_reference = {"tool_call_id": pop_first(fields, *CALL_ID_KEYS), "name": fields.pop("name", None)}
    for key, value in fields.items():
        if is_blank(value) or usage.ignores(key, turn.path):
            continue
        if says_not_to_learn(key, value):
            turn.learned = False
        elif turn.role != "assistant":
            turn.extra_fields[key] = value
        elif key in _CALL_KEYS:
            calls = read_calls(value, f"{turn.path}.{key}", usage)
            # Logs may hold the same call under both the old key and the new one.
            if [call["function"] for call in calls] != [call["function"] for call in turn.tool_calls]:
                turn.tool_calls += calls
        elif key in THINKING_NAMES and isinstance(value, str) and turn.thinking in ("", value):
            turn.thinking = value
            turn.thinking_key = key
        elif not says_to_learn(key, value):
            refuse_unsupported_flag(key, value, turn.path, usage)
            turn.extra_fields[key] = value


def _drop_thinking_that_is_in_text(turn: Turn) -> None:
    """Keep thinking from being learned twice, if its key only repeats a part of what the model wrote.

    SWE-agent logs the `thought` and the `action` that it has parsed out of each reply beside the reply itself.
    """
    thinking, text = turn.thinking.strip(), turn.text.lstrip()
    if "</think>" in text:  # Such a block is compared with the field when the turn meets its template.
        return
    is_parsed_from_text = turn.thinking_key == "thought" and thinking in text
    if is_parsed_from_text or (len(thinking) > _MAX_COINCIDENTAL_PREFIX and text.startswith(thinking)):
        turn.thinking = ""
        if str(turn.extra_fields.get("action")).strip() in text:
            turn.extra_fields.pop("action", None)


def _refuse_missing_content(turn: Turn, content: Any, usage: FieldUsage) -> None:
    """Raise BadRecord for a turn without text, unless its content is given as empty and no other key may hold it."""
    candidate_keys = [key for key, value in turn.extra_fields.items() if isinstance(value, str | list | dict)]
    usage.mark_unused(turn.extra_fields, turn.path)  # If the turn holds media, this raises the more helpful error.
    if candidate_keys or content is None:
        detail = f", only {quote(candidate_keys[0])}" if candidate_keys else ""
        raise BadRecord("no text", f"A {turn.role} turn has no content{detail}.", "Put its text under the key content.")


def _only_adds_calls(turn: Turn, previous: Turn) -> bool:
    """Return whether a ShareGPT call belongs to the turn before it.

    ShareGPT gives each call a separate turn. If no result lies between two of them, the model wrote both at once.
    """
    has_only_calls = not (turn.content or turn.thinking or turn.extra_fields)
    return has_only_calls and previous.role == turn.role and previous.learned == turn.learned
