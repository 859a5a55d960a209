"""Reads tool calls, tool results and tool definitions, and brings them into OpenAI's format, which templates expect."""

import json
from typing import Any

from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage, is_blank, normalize_keys, pop_first
from ulysft.data.sources.records import parse_json, quote
from ulysft.data.sources.values import as_list, wrong_type

CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's roles for a turn whose text is a call.
CALL_ID_KEYS = ("tool_call_id", "tool_use_id", "call_id")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")  # A tool's parameters for OpenAI, Anthropic and MCP.
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input", "params")


def read_calls(value: Any, path: str, usage: FieldUsage) -> list[Fields]:
    """Read one tool call, or a list of them. The list, each call and its arguments may all be strings of JSON."""
    value = _decode_json(value)
    calls = value if isinstance(value, list) else [value]
    return [_read_call(_decode_json(call), path, usage) for call in calls]


def _read_call(call: Any, path: str, usage: FieldUsage) -> Fields:
    """Return a call as {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}.

    OpenAI nests the name and the arguments under `function`. Other formats have them at the top, as Anthropic's
    {"id": ..., "name": ..., "input": {...}} does, and in some of them `function` is the name itself.
    """
    outer = normalize_keys(call, path) if isinstance(call, dict) else {}
    is_nested = str(outer.get("function")).startswith("{")  # It is an object, or the JSON of one.
    nested = _decode_json(outer.pop("function")) if is_nested else {}
    fields = outer | normalize_keys(nested, path)

    name = pop_first(fields, "name", "function")
    call_id = pop_first(fields, "id", *CALL_ID_KEYS)
    if not isinstance(name, str):
        raise wrong_type("tool_calls", call, "a list of calls, each with a function's name and arguments")

    fields = {key: value for key, value in fields.items() if key not in ("type", "index") and not is_blank(value)}
    arguments = _decode_json(pop_first(fields, *_ARGUMENT_KEYS) or {})
    if not any(key in outer or key in nested for key in _ARGUMENT_KEYS):
        # An unknown key may hold the arguments, and the call would then be learned without them.
        unknown_key = next((key for key in fields if not usage.ignores(key, path)), None)
        if unknown_key:
            problem = f"The tool call of {quote(name)} has the key {quote(unknown_key)}, but no arguments."
            fix = "Put the call's arguments under the key arguments"
            raise usage.field_error("no arguments", problem, f"{path}.{unknown_key}", fix)
    usage.mark_unused(fields, path)

    function = {"name": name, "arguments": {} if arguments is None else arguments}
    id_field = {"id": call_id} if call_id else {}
    return {**id_field, "type": "function", "function": function}


def _decode_json(value: Any) -> Any:
    """Decode JSON that a log holds as a string, at times twice over. A template would write the string in quotes."""
    while isinstance(value, str):
        value = parse_json(value)
    return value


def read_sharegpt_calls(turn: Turn, content: Any, usage: FieldUsage) -> None:
    """Fill in a turn with one of the CALL_ROLES. Its content is the call's JSON, after any inline thinking."""
    if isinstance(content, str) and not content.lstrip().startswith(("{", "[", '"')):
        thinking, closing_tag, content = content.rpartition("</think>")
        if closing_tag:
            turn.content = thinking + closing_tag + "\n\n"
    turn.tool_calls = read_calls(content, f"{turn.path}.tool_calls", usage)


def read_gemma4_results(value: Any, path: str, usage: FieldUsage) -> list[Turn]:
    """Return a tool turn for each of an assistant turn's `tool_responses`.

    Gemma 4's own format keeps the tools' results inside the assistant's turn, where they would be learned.
    """
    if is_blank(value) or usage.ignores("tool_responses", path):
        return []
    expected = "a list of objects, each with a name and a response"
    results = []
    for item in as_list(value, "tool_responses", expected):
        if not isinstance(item, dict) or "response" not in item:
            raise wrong_type("tool_responses", value, expected)
        response = item["response"]
        text = response if isinstance(response, str) else result_as_json(response)
        results.append(Turn("tool", text, call_reference={"name": item.get("name")}, path=path))
    return results


def sort_results_by_calls(turns: list[Turn]) -> None:
    """Put the results of parallel calls into the order of the calls, in place.

    An API that links them by their ids takes them in any order, but most templates do not write those ids.
    """
    for index, turn in enumerate(turns):
        if len(turn.tool_calls) < 2:
            continue
        call_ids = [str(call.get("id")) for call in turn.tool_calls]
        following = slice(index + 1, index + 1 + len(call_ids))
        results = {str(result.call_reference.get("tool_call_id")): result for result in turns[following]}
        if sorted(results) == sorted(call_ids):
            turns[following] = [results[call_id] for call_id in call_ids]


def result_as_json(result: Any) -> str:
    """Return the text of a tool's result that the record has as an object or a list."""
    return json.dumps(result, ensure_ascii=False, default=str)


def as_openai_tool(tool: Any) -> Any:
    """Return a tool's definition as {"type": "function", "function": {"name": ..., "parameters": ...}}.

    OpenAI's older `functions` lack that wrapping, and Anthropic's and MCP's tools name the parameters differently.
    """
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    function = {"parameters" if key in SCHEMA_KEYS else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}
