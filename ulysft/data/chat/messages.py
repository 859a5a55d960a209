"""A conversation's turns, from the forms of OpenAI, ShareGPT, Anthropic and Gemini."""

import json
from dataclasses import dataclass, field
from typing import Any

from ulysft.data.field_usage import Fields, FieldUsage, as_flag, is_blank, is_empty, plain_keys, take
from ulysft.data.sources.records import BadRecord, parse_json, plain_name, quote
from ulysft.data.sources.values import as_list, as_text, wrong_type

_CALLERS = ("function_call", "tool_call")  # roles whose text is a call
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", *_CALLERS), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython", "environment"), "tool"),
    **dict.fromkeys(("tool_response", "tool_result", "function_response"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_USUAL = ("system", "user", "assistant")
_TEXT = ("content", "value", "text", "parts")
_THINKING = ("reasoning_content", "reasoning", "thinking", "thought")
_ARGUMENTS = ("arguments", "parameters", "args", "input", "params")
_CALL_IDS = ("tool_call_id", "tool_use_id", "call_id")
# Each flag, and the value at which it excludes a turn.
_FLAGS = dict.fromkeys(
    ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training", "trainable", "learn"), 0.0
) | {"masked": 1.0}
_TURNS = "a list of turns, each with a role and content"


@dataclass(slots=True)
class Turn:
    role: str
    content: str | list[str] = ""  # a list, where it came in parts
    learned: bool = True  # if it is the assistant's
    thinking: str = ""  # as a field or a part; inline thinking stays in `content`
    calls: list[Fields] = field(default_factory=list)
    link: Fields = field(default_factory=dict)  # what ties a tool's result to its call
    rest: Fields = field(default_factory=dict)  # for the template, if it reads them
    path: str = ""  # the record's field that it came from
    thinking_key: str = ""  # the name under which the file has `thinking`

    @property
    def parts(self) -> list[str]:
        return [self.content] if isinstance(self.content, str) else self.content

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(self.content)


def as_turns(value: Any, path: str, account: FieldUsage) -> list[Turn]:
    turns: list[Turn] = []
    for item in as_list(value, path, _TURNS):
        if not isinstance(item, dict):
            raise wrong_type(path, item, _TURNS)
        if len(item) == 2 and isinstance(text := item.get("content"), str) and item.get("role") in _USUAL:
            turns.append(Turn(item["role"], text, path=path))  # most are, and the rest takes as long as tokenizing them
            continue
        keys = plain_keys(item, path)
        said = plain_name(str(take(keys, "role", "from")))
        if said == "none":
            raise wrong_type(path, [item], _TURNS)
        if said not in _ROLES:
            hint = "Make it system, user, assistant or tool."
            raise BadRecord("unknown role", f"A turn of {path} has the role {quote(said)}.", hint)
        turn, content = Turn(_ROLES[said], path=path), take(keys, *_TEXT)
        if said in _CALLERS and content is not None:
            turn.content, turn.calls = _spoken_calls(content, path, account)
        elif isinstance(content, str):
            turn.content = content
        elif content is not None:
            turns += (results := _read_parts(turn, content, account))
            if results and not turn.text:
                account.leave(keys, path)
                continue
        later_turns = []
        if turn.role == "assistant" and "tool_responses" in keys and not account.began_in_format_1:
            later_turns = _embedded_results(keys.pop("tool_responses"), path, account)
        if keys:
            _read_keys(turn, keys, account)
        if later_turns and turn.content:  # Gemma 4 writes such a turn's text after the results, as their answer.
            later_turns.append(Turn("assistant", turn.content, turn.learned, path=path))
            turn.content = ""
        if not turn.content and (turn.role == "user" or (content is None and turn.role != "assistant")):
            _require_text(turn, content, account)
        # Calls that each have a turn of their own were written in one go: no result lies between them.
        if said in _CALLERS and turns and _continues(turns[-1], turn):
            turns[-1].calls += turn.calls
        else:
            turns.append(turn)
        turns += later_turns
    return turns


def _embedded_results(value: Any, path: str, account: FieldUsage) -> list[Turn]:
    """Gemma 4's own format keeps the tools' results inside the assistant's turn, where they would be learned."""
    if is_blank(value) or account.ignores("tool_responses", path):
        return []
    results, wanted = [], "a list of objects, each with a name and a response"
    for item in as_list(value, "tool_responses", wanted):
        if not isinstance(item, dict) or "response" not in item:
            raise wrong_type("tool_responses", value, wanted)
        response = item["response"]
        text = response if isinstance(response, str) else json.dumps(response, ensure_ascii=False, default=str)
        results.append(Turn("tool", text, link={"name": item.get("name")}, path=path))
    return results


def _continues(before: Turn, turn: Turn) -> bool:
    only_calls = not (turn.content or turn.thinking or turn.rest)
    return only_calls and (before.role, before.learned) == (turn.role, turn.learned)


def _require_text(turn: Turn, content: Any, account: FieldUsage) -> None:
    others = [key for key, value in turn.rest.items() if isinstance(value, str | list | dict)]
    account.leave(turn.rest, turn.path)  # media has a message of its own
    if others or content is None:
        beside = f", only {quote(others[0])}" if others else ""
        raise BadRecord("no text", f"A {turn.role} turn has no content{beside}.", "Put its text under the key content.")


def _read_keys(turn: Turn, keys: Fields, account: FieldUsage) -> None:
    """All but the role and the text."""
    path, answers = turn.path, turn.role == "assistant"
    if turn.role == "tool":
        turn.link = {"tool_call_id": take(keys, *_CALL_IDS), "name": keys.pop("name", None)}
    for key, value in keys.items():
        if is_blank(value) or account.ignores(key, path):
            continue
        if key in _FLAGS and as_flag(value) == _FLAGS[key]:
            turn.learned = False
        elif not answers:
            turn.rest[key] = value
        elif key in ("tool_calls", "tool_call", "function_call"):
            # Logs hold a call under both the old key and the new.
            calls = _calls(value, f"{path}.{key}", account)
            if [call["function"] for call in calls] != [call["function"] for call in turn.calls]:
                turn.calls += calls
        elif key in _THINKING and isinstance(value, str) and turn.thinking in ("", value):
            turn.thinking, turn.thinking_key = value, key
        elif key == "label" and as_flag(value) == 0:
            raise false_label(f"{path}.{key}", value, account)
        elif key in ("train_detail", "training_detail"):
            raise _partly_learned(f"{path}.{key}", account)
        elif key == "mask" or (key in _FLAGS and as_flag(value) is None):
            problem = f"A turn's {key} is {quote(value)}, which does not say whether it is to be learned."
            raise account.refusal("unclear flag", problem, f"{path}.{key}", "Write train: true or train: false")
        elif key not in _FLAGS or as_flag(value) != 1 - _FLAGS[key]:
            turn.rest[key] = value


def _partly_learned(name: str, account: FieldUsage) -> BadRecord:
    problem = f"The field {quote(name)} keeps a part of a turn from being learned, and a turn is learned whole."
    return account.refusal("unclear flag", problem, name, "Give the turn train: false, or give input_ids and labels")


def text_of_parts(value: Any, name: str, account: FieldUsage) -> str:
    """Text, or a list of text parts."""
    if not isinstance(value, list):
        return as_text(value, name)
    _read_parts(turn := Turn("system", path=name), value, account)
    return turn.text


def false_label(name: str, value: Any, account: FieldUsage) -> BadRecord:
    problem = f"The field {quote(name)} is {quote(value)}: the answer is marked as a bad one, and would be learned."
    return account.refusal("false label", problem, name)


def _read_parts(turn: Turn, content: Any, account: FieldUsage) -> list[Turn]:
    """Fills in the turn from content that is no string. Gives the tools' results that it held."""
    path, results, texts = f"{turn.path}.content", [], []
    parts = content if isinstance(content, list) else [content]
    in_parts = isinstance(content, list) and content and all(map(_is_part, content))
    if turn.role == "tool" and isinstance(content, list | dict) and not in_parts:  # the result itself is JSON
        turn.content = json.dumps(content, ensure_ascii=False, default=str)
        return []
    for part in parts:
        if not isinstance(part, dict):
            texts.append(as_text(part, "content"))
            continue
        keys = plain_keys(part, path)
        kind = str(keys.pop("type", "text")).lower()
        if kind in ("text", "input_text", "output_text"):
            if keys.get("thought") is True and account.ignores("thought", path):
                continue
            if (text := take(keys, *_TEXT[:3])) is None:
                account.leave(keys, path)
                problem = f"A part of the {turn.role}'s turn has {quote(list(keys))}, but no text."
                raise BadRecord("no text", problem, "Put its text under the key text.")
            if keys.get("thought") is True and turn.role == "assistant":  # as Gemini marks it
                turn.thinking, turn.thinking_key = turn.thinking + as_text(text, "text"), "thought"
                del keys["thought"]
            else:
                texts.append(as_text(text, "text"))
            for key in keys.keys() & _FLAGS.keys() if turn.role == "assistant" else ():
                if not account.ignores(key, path) and as_flag(keys.pop(key)) != 1 - _FLAGS[key]:
                    raise _partly_learned(f"{path}.{key}", account)
        elif account.ignores(kind, path):
            continue
        elif kind in _THINKING and turn.role == "assistant":
            turn.thinking += text_of_parts(take(keys, kind, *_TEXT[:3]), kind, account)
            turn.thinking_key = kind
        elif kind in ("tool_use", *_CALLERS) and turn.role == "assistant":
            turn.calls += _calls(keys, path, account)
            continue
        elif kind == "tool_result":
            results.append(Turn("tool", link={"tool_call_id": take(keys, *_CALL_IDS)}, path=turn.path))
            _read_parts(results[-1], keys.pop("content", ""), account)
        else:
            problem = f"A turn has a part of type {quote(kind)}."
            raise account.refusal("not text", problem, f"{path}.{kind}", "Keep only text parts")
        account.leave(keys, path)
    turn.content = texts if isinstance(content, list) and texts else "".join(texts)
    return results


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    kind = str(value.get("type", "text" if value.keys() == {"text"} else ""))
    return kind in ("text", "input_text", "output_text", "image", "image_url", "input_image", "audio", "video")


def _spoken_calls(content: Any, path: str, account: FieldUsage) -> tuple[str, list[Fields]]:
    """ShareGPT writes a call as the turn's text, after any thinking."""
    thinking = closing = ""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[", '"')):
        thinking, closing, content = content.rpartition("</think>")
    return thinking + closing + "\n\n" * bool(closing), _calls(content, f"{path}.tool_calls", account)


def _calls(value: Any, path: str, account: FieldUsage) -> list[Fields]:
    value = _decoded(value)
    return [_call(_decoded(call), path, account) for call in (value if isinstance(value, list) else [value])]


def _call(call: Any, path: str, account: FieldUsage) -> Fields:
    outer = plain_keys(call, path) if isinstance(call, dict) else {}
    inner = _decoded(outer.pop("function")) if str(outer.get("function"))[:1] == "{" else {}
    keys = outer | plain_keys(inner, path)
    name, named = take(keys, "name", "function"), take(keys, "id", *_CALL_IDS)
    if not isinstance(name, str):
        raise wrong_type("tool_calls", call, "a list of calls, each with a function's name and arguments")
    keys = {key: value for key, value in keys.items() if key not in ("type", "index") and not is_blank(value)}
    given = any(key in outer or key in inner for key in _ARGUMENTS)
    arguments = _decoded(take(keys, *_ARGUMENTS) or {})
    if not given and (key := next((key for key in keys if not account.ignores(key, path)), None)):
        problem = f"The call of {quote(name)} has {quote(key)}, but no arguments."
        raise account.refusal("no arguments", problem, f"{path}.{key}", "Put them under the key arguments")
    account.leave(keys, path)
    function = {"name": name, "arguments": {} if arguments is None else arguments}
    return {**({"id": named} if named else {}), "type": "function", "function": function}


def _decoded(value: Any) -> Any:
    """Logs hold JSON as a string, at times twice over, and templates would write it in quotes."""
    while isinstance(value, str):
        value = parse_json(value)
    return value


def as_history(value: Any, account: FieldUsage) -> list[Turn]:
    """Alpaca's pairs of a question and its answer, or turns."""
    if is_blank(value):
        return []
    pairs = parse_json(value) if isinstance(value, str) and value.lstrip().startswith(("[[", "[{", "[\n")) else value
    if isinstance(pairs, list) and is_turns(pairs) and {"role", "from"} & {*map(plain_name, pairs[0])}:
        return as_turns(pairs, "history", account)
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        fix = "Make it a list of [question, answer] pairs, or of turns"
        raise account.refusal("wrong type", f"The field history is {quote(value)}.", "history", fix)
    return [Turn(role, as_text(pair[at], "history")) for pair in pairs for at, role in enumerate(("user", "assistant"))]


def alike(some: list[Turn], others: list[Turn]) -> bool:
    def said(turn: Turn) -> tuple[Any, ...]:
        return turn.role, turn.text.strip(), turn.calls

    return len(some) == len(others) and all(said(one) == said(other) for one, other in zip(some, others, strict=True))


def overlap(before: list[Turn], turns: list[Turn]) -> int:
    """How many of the last turns `before` are repeated at the start of `turns`. Sets often hold a prompt twice."""
    most = min(len(before), len(turns)) if turns and turns[0].role != "assistant" else 0
    return next((count for count in range(most, 0, -1) if alike(before[-count:], turns[:count])), 0)


def continued(before: list[Turn], turns: list[Turn]) -> list[Turn]:
    """Both in one, with what `turns` repeats once. Either may have the system turn alone."""
    system = turns[: turns[0].role == "system"]
    if not (repeated := overlap(before, turns[len(system) :])):
        return before + turns
    return [*([] if alike(system, before[:1]) else system), *before, *turns[len(system) + repeated :]]


def is_turns(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, list) and not is_empty(value) and isinstance(value[0], dict))


def text_or_turns(value: Any, name: str, role: str, account: FieldUsage) -> list[Turn]:
    if is_turns(value):
        return as_turns([value] if isinstance(value, dict) else value, name, account)
    return [Turn(role, as_text(value, name))]
