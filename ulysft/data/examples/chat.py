"""Finds the assistant's turns in what a chat template writes, with no help from generation tags.

A probe shows the text that opens an assistant's turn and the token that ends it. A conversation is rendered whole,
and its turns lie between those two. Comparing the renderings of its prefixes would fail on templates that rewrite
earlier turns, and take quadratic time.
"""

from __future__ import annotations

import json
import re
from datetime import datetime
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from ulysft.data.sources.records import BadRecord, parse_json, quote
from ulysft.data.sources.values import as_list, as_text, without_ending, wrong_type
from ulysft.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]

# The date that Llama 3.1's template writes when it is given none. Today's would change the data overnight.
FIXED_DATE = datetime(2024, 7, 26)
_CLOCK = re.compile(r"""strftime_now\s*\(\s*(["'])([^"'\\]*)\1\s*\)""")
_ROLES = {
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("system", "developer"), "system"),
}
_HINT = "Set model.tokenizer to one with another template, or write the records as prompt and completion."


def as_messages(value: Any, name: str) -> list[Message]:
    """OpenAI's or ShareGPT's turns, as Transformers' templates take them."""
    return [_message(turn, name) for turn in as_list(value, name, "a list of turns, each with a role and content")]


def _message(turn: Any, name: str) -> Message:
    if not isinstance(turn, dict):
        raise wrong_type(name, turn, "a list of turns, each with a role and content")
    turn = _without_nulls(turn)
    said, content = turn.pop("role", None) or turn.pop("from", None), turn.pop("content", turn.pop("value", ""))
    if (role := _ROLES.get(str(said).lower())) is None:
        raise BadRecord("unknown role", f"A turn's role is {quote(said)}.", "Make it system, user, assistant or tool.")
    if said == "function_call":
        turn["tool_calls"], content = [as_text(content, "value")], ""
    if calls := turn.pop("tool_calls", None):
        turn["tool_calls"] = [_tool_call(call) for call in as_list(calls, "tool_calls", "a list of calls")]
    if role == "tool" and isinstance(content, dict):
        content = json.dumps(content, ensure_ascii=False, default=str)
    content = [_part(part) for part in content] if isinstance(content, list) else as_text(content, "content")
    return {"role": role, "content": content, **turn}


def _without_nulls(table: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives every item of a list the keys of all the others."""
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in table.items() if v is not None}


def _part(part: Any) -> dict[str, str]:
    if isinstance(part, dict) and part.get("type", "text") != "text":
        raise BadRecord("not text", f"A turn has a part of type {quote(part['type'])}.", "Keep only text parts.")
    return {"type": "text", "text": as_text(part.get("text") if isinstance(part, dict) else part, "text")}


def _tool_call(call: Any) -> dict[str, Any]:
    call = parse_json(call) if isinstance(call, str) else call
    function = call.get("function") or call if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise wrong_type("tool_calls", call, "a list of calls, each with a function's name and arguments")
    arguments = function.get("arguments") or {}
    # OpenAI's logs hold the arguments as a string, which templates would write in quotes.
    arguments = parse_json(arguments) if isinstance(arguments, str) else arguments
    named = {"id": call["id"]} if call.get("id") else {}
    return {**named, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        self.tokenizer, self.name = tokenizer, name
        first, answer, second, last = (
            {"role": role, "content": f"Probe{number}"} for number, role in enumerate(["user", "assistant"] * 2)
        )
        try:
            asked, prompted = self._render([first]), self._render([first], add_generation_prompt=True)
            talk = self._render([first, answer, second, last])
        except BadRecord as error:
            raise UserError(error.problem, _HINT) from None
        pieces = re.split(r"Probe\d", talk)
        if len(pieces) != 5:
            raise self._refusal("it does not write each turn once")

        added = sorted(tokenizer.get_added_vocab(), key=len, reverse=True)
        self.stop = next((token for token in added if token.strip() and pieces[4].lstrip().startswith(token)), "")
        if not self.stop or not pieces[2].lstrip().startswith(self.stop):
            raise self._refusal("it does not end each assistant turn with one special token")
        sanitizes = getattr(tokenizer, "sanitize_control_tokens", False)
        self._spelled_out = [token for token in added if sanitizes and token.strip()]

        # Templates in the [INST] style have no generation prompt: what closes the user's turn opens the answer.
        self.prompt = prompted[len(_common_start(asked, prompted)) :] or prompted.rpartition("Probe0")[2]
        before = prompted.rpartition("Probe0")[2].removesuffix(self.prompt)
        # A prompt may continue, with <think>, where earlier turns do not.
        self.opening = _common_start(self.prompt, pieces[1].removeprefix(before))
        if not self.opening.strip() or talk.count(self.opening) != 2:
            raise self._refusal("its generation prompt is not how it opens an assistant turn")
        self._control = re.compile(f"{re.escape(self.opening.strip())}|{re.escape(self.stop)}")
        try:
            self.takes_parts = self._render([{"role": "user", "content": [_part("Probe0")]}]) == asked
        except BadRecord:
            self.takes_parts = False

    def write(self, messages: list[Message], **options: Any) -> str:
        """The conversation as the template writes it, with nothing left out."""
        return self._write([self._fit(message) for message in messages], options)

    def turns(self, messages: list[Message], **options: Any) -> tuple[str, list[tuple[int, int]]]:
        """The text, and the characters of each assistant turn with its stop token."""
        messages = [self._fit(message) for message in messages]
        text = searched = self._write(messages, options)
        answers = [message for message in messages if message["role"] == "assistant"]
        # A document may quote the template's own words. In a second rendering they are blanked, at the same length.
        if (blanked := self._blank([messages, options])) != [messages, options]:
            searched = self._render(blanked[0], **blanked[1])
        spans, at = [], 0
        while (start := searched.find(self.opening, at)) >= 0:
            start += len(self.prompt if searched.startswith(self.prompt, start) else self.opening)
            if (at := searched.find(self.stop, start)) < 0:
                break
            spans.append((start, at + len(self.stop)))
        if len(spans) != len(answers) or len(searched) != len(text):
            raise self._unfit(f"does not write these {len(answers)} assistant turns one by one")
        for answer, (start, stop) in zip(answers, spans, strict=True):
            turn = text[start:stop]
            if not (answer.get("tool_calls") or "".join(texts_of(answer)).strip()):
                raise BadRecord("empty answer", "An assistant turn is empty.", "Fill it in, or remove it.")
            if turn.count(self.stop) > 1:
                raise stop_inside(self.stop)
            if not all(call["function"]["name"] in turn for call in answer.get("tool_calls", ())):
                raise self._unfit("leaves out tool calls")
        return text, spans

    def _fit(self, message: Message) -> Message:
        content = message["content"]
        if isinstance(content, list) and not (self.takes_parts and message["role"] in ("user", "assistant")):
            content = "".join(texts_of(message))
        if message["role"] == "assistant" and isinstance(content, str):
            content = without_ending(content, self.stop)
        return message | {"content": content}

    def _write(self, messages: list[Message], options: dict[str, Any]) -> str:
        text, at = self._render(messages, **options), 0
        for message in messages:
            for said in texts_of(message):
                if quoted := next((token for token in self._spelled_out if token in said), None):
                    raise self._unfit(f"would tokenize the {quoted} in a turn as plain text, which ulysft does not")
                # Templates trim turns, and drop the reasoning of earlier ones, as they do at inference.
                said = (said.rpartition("</think>")[2] if message["role"] == "assistant" else said).strip()
                if (found := text.find(said, at)) >= 0:
                    at = found
                elif said not in text and json.dumps(said, ensure_ascii=False)[1:-1] not in text:
                    raise self._unfit(f"leaves out or changes the {message['role']} turn {quote(said)}")
        if options.get("tools") and text == self._render(messages, **options | {"tools": None}):
            raise self._unfit("leaves out the tools")
        return text

    def _render(self, messages: list[Message], **options: Any) -> str:
        try:
            template = _with_fixed_date(self.tokenizer.get_chat_template(None, options.get("tools")))
            return self.tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise self._unfit(f"fails with {quote(str(error), 200)}") from None

    def _blank(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(lambda found: re.sub(r"[^\s\"\\]", "_", found[0]), value)
        if isinstance(value, dict):
            return {key: self._blank(item) for key, item in value.items()}
        return [self._blank(item) for item in value] if isinstance(value, list) else value

    def _unfit(self, what: str) -> BadRecord:
        problem = f"The chat template of {self.name} {what}."
        return BadRecord("refused by the chat template", problem, "Change the turns, or set model.tokenizer.")

    def _refusal(self, why: str) -> UserError:
        return UserError(f"The chat template of {self.name} cannot be followed exactly: {why}.", _HINT)


@lru_cache
def _with_fixed_date(template: str) -> str:
    """Transformers lets no function into a template, so each call of its clock is replaced by the result."""
    fixed = _CLOCK.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it asks for today's date in a way that cannot be fixed")
    return fixed


def _common_start(a: str, b: str) -> str:
    return a[: next((at for at, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))]


def stop_inside(stop: str) -> BadRecord:
    return BadRecord("stop token in an answer", f"An answer holds {stop}, where generation would end.", "Remove it.")
