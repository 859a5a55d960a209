"""Reads Hermes' format, in which tools, calls and results are tags in the turns' text.

A chat template writes tags of its own, so each of them must come either from the record or from the template.
"""

import re
from dataclasses import replace

from ulysft.data.chat.adapters.tool_calls import read_calls
from ulysft.data.chat.conversation import Turn
from ulysft.data.field_usage import Fields, FieldUsage
from ulysft.data.sources.records import BadRecord

_TOOLS_TAG = "<tools>"
_CALL_TAG = "<tool_call>"
_RESULT_TAG = "<tool_response>"
_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)
_BETWEEN_RESULTS = re.compile(r"</tool_response>\s*<tool_response>")


def without_hermes_tags(
    turns: list[Turn], options: Fields, template_source: str, usage: FieldUsage
) -> tuple[list[Turn], Fields]:
    """Return the turns and the template's options, with nothing in them that the template would write again.

    If the system text lists the tools, it also says how to call them. So it stays as it is written, and so do the
    calls. Otherwise the template lists the tools, and then it has to write the calls in its own way too.
    """
    if options.get("tools") and turns[0].role == "system" and _lists_tools(turns[0].text, options["tools"]):
        options = {name: value for name, value in options.items() if name != "tools"}
    template_lists_tools = bool(options.get("tools"))
    template_marks_results = template_lists_tools or _RESULT_TAG in template_source

    read_turns = []
    for turn in turns:
        if turn.role == "assistant" and template_lists_tools and _CALL_TAG in turn.text and not turn.tool_calls:
            read_turns.append(_with_calls_parsed(turn, usage))
        elif turn.role == "tool" and template_marks_results:
            read_turns += _unwrap_results(turn)
        else:
            read_turns.append(turn)
    return read_turns, options


def _lists_tools(system_text: str, tools: list[Fields]) -> bool:
    """Whether the system text names each of the tools after a <tools> tag."""
    _, has_tag, listing = system_text.partition(_TOOLS_TAG)
    if not has_tag or not isinstance(tools, list):
        return False
    functions = [tool.get("function", tool) if isinstance(tool, dict) else None for tool in tools]
    return all(isinstance(function, dict) and str(function.get("name")) in listing for function in functions)


def _with_calls_parsed(turn: Turn, usage: FieldUsage) -> Turn:
    """Move the calls with which a turn's text ends into its `tool_calls`. Any other text is left as it is written."""
    thinking, closing_tag, answer = turn.text.rpartition("</think>")
    before_calls, tag, rest = answer.partition(_CALL_TAG)
    if not tag or _CALL.sub("", tag + rest).strip():
        return turn
    try:
        calls = read_calls(_CALL.findall(tag + rest), f"{turn.path}.tool_calls", usage)
    except BadRecord:  # Some models write their calls between these tags as XML, and not as JSON.
        return turn
    return replace(turn, content=thinking + closing_tag + before_calls.rstrip(), tool_calls=calls)


def _unwrap_results(turn: Turn) -> list[Turn]:
    """Return a turn for each result that a tool's turn has between tags, or else the turn itself."""
    text = turn.text.strip()
    if not (text.startswith(_RESULT_TAG) and text.endswith("</tool_response>")):
        return [turn]
    results = _BETWEEN_RESULTS.split(text.removeprefix(_RESULT_TAG).removesuffix("</tool_response>"))
    return [replace(turn, content=result.strip()) for result in results]
