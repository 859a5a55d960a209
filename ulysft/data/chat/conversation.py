"""One conversation under one template: the messages that the template gets, and each answer as inference sees it."""

import json
import re
from copy import copy
from typing import NamedTuple, Self

from ulysft.data.chat.messages import Turn
from ulysft.data.chat.template import SCHEMA_KEYS, THINKING_KEYS, ChatTemplate, Message, Options
from ulysft.data.chat.thinking import THINK
from ulysft.data.field_usage import FieldUsage
from ulysft.data.raw_examples import common_start
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import without_ending

MARK = "ProbeMark"


class Said(NamedTuple):
    """A turn's text, in its parts."""

    answer: str
    thinking: str = ""
    block: str = ""  # the thinking with its tags, where it is inline


class Conversation:
    """With `as_written`, the template gets thinking where the file has it, and only the record's own options."""

    def __init__(
        self, template: ChatTemplate, turns: list[Turn], options: Options, account: FieldUsage, *, as_written: bool
    ) -> None:
        self.template, self.turns, self.account, self.as_written = template, turns, account, as_written
        self.messages: list[Message] = []
        self.said: list[Said] = []
        for turn in turns:
            self._add(turn)
        self.learned = [at for at, turn in enumerate(turns) if turn.role == "assistant" and turn.learned]
        if isinstance(tools := options.get("tools"), list):
            options = options | {"tools": [tool if template.takes_as_it_is(tool) else as_tool(tool) for tool in tools]}
        thinks = not as_written and any(self.said[at].thinking for at in self.learned)
        if thinks and (switch := template.thinking_switch) and switch.keys().isdisjoint(options):
            options = options | switch
            account.notes |= dict.fromkeys(switch, 1)
        self.options = options

    def _add(self, turn: Turn) -> None:
        template, text = self.template, turn.text
        message: Message = {"role": turn.role, "content": text}
        said = Said(text)
        if turn.role == "assistant":
            said = self._fill_answer(message, turn)
        elif turn.role == "tool":
            if template.tool_role is None:
                raise template.unfit("leaves out the results of tools")
            message |= {key: value for key, value in turn.link.items() if value} | {"role": template.tool_role}
        in_parts = isinstance(turn.content, list) and template.takes_parts and turn.role in ("user", "assistant")
        if in_parts and not said.block and message["content"] == text:
            message["content"] = [{"type": "text", "text": part} for part in turn.content]
        if turn.rest:
            read = {key: value for key, value in turn.rest.items() if template.reads(turn.role, key)}
            self.account.leave({key: value for key, value in turn.rest.items() if key not in read}, turn.path)
            message |= read
        if quoted := next((token for token in template.spelled_out if token in text + turn.thinking), None):
            raise template.unfit(f"would tokenize the {quoted} in a turn as plain text, which ulysft does not")
        self.messages.append(message)
        self.said.append(said)

    def _fill_answer(self, message: Message, turn: Turn) -> Said:
        template, thinking = self.template, turn.thinking
        text = message["content"] = without_ending(turn.text, template.stop)
        block, inline, answer = THINK.split(text)
        if not block and template.tags:
            block, inline, answer = template.tags.split(text)
        unclosed = not block and turn.learned and text.lstrip().startswith(THINK.open)
        if unclosed and not self.as_written and (template.tags or template.has_thinking_field):
            raise BadRecord("unclosed thinking", "A turn's <think> is never closed.", "If it was cut off, remove it.")
        if block and not self.as_written:
            if inline and thinking.strip() not in ("", inline):
                problem = "A turn has thinking both inline and as a field, and they differ."
                raise self.account.refusal("thinking twice", problem, turn.thinking_key, "Keep one")
            opened = block.lstrip().startswith(THINK.open) or not template.has_thinking_field
            if opened and template.takes_inline_thinking[bool(turn.calls)] and (inline or not thinking):
                thinking = ""
            else:
                thinking, block, message["content"] = thinking or inline, "", answer.lstrip("\n")
        if turn.thinking and not (turn.learned or template.has_thinking_field or template.tags):
            self.account.leave({turn.thinking_key: thinking}, turn.path)
        if thinking:
            message |= dict.fromkeys(THINKING_KEYS, thinking)
        if turn.calls:
            if len(turn.calls[:2]) > template.calls_in_a_turn:
                raise template.unfit(
                    "writes one tool call a turn" if template.calls_in_a_turn else "leaves out tool calls"
                )
            message["tool_calls"] = [*map(_with_text, turn.calls)] if template.arguments_as_text else turn.calls
        return Said(answer, inline or thinking.strip(), block)

    def excerpt(self, kept: list[int]) -> Self:
        """Some of the turns, to be rendered with the options of the whole."""
        part = copy(self)
        part.turns, part.messages = [self.turns[at] for at in kept], [self.messages[at] for at in kept]
        part.said, part.learned = [self.said[at] for at in kept], []
        return part

    def render(self, stop: int | None = None, *, prompt: bool = False) -> str:
        return self.template.render(self.messages[:stop], self.options, prompt=prompt)

    def context(self, at: int) -> str:
        """What inference gives the model for turn `at` to continue."""
        try:
            if at:
                return self.render(at, prompt=True)
            # Transformers renders no empty conversation.
            before, opening, _ = self.render(1).partition(self.template.opening or MARK)
            if opening:
                return before + self.template.prompt
        except BadRecord:
            if any(turn.role == "user" for turn in self.turns[:at]):
                raise
        hint = "Give that turn train: false, or remove it."
        raise self.template.unfit("has no prompt for an assistant turn that comes before the user's first", hint)

    def answer(self, at: int) -> tuple[str, str]:
        """The context of the assistant's turn `at`, and what the model is to write there."""
        template, said, context = self.template, self.said[at], self.context(at)
        tags = template.tags
        prefill = tags.prefill(context) if tags else ""
        # Only as the last turn is a turn written as the model writes it.
        head, text = context.removesuffix(prefill), template.closed(self.render(at + 1), self.messages[at])
        turn = text[len(head) :] if text.startswith(head) else self._turn_alone(at, prefill)
        if said.thinking and tags and tags.close in prefill:
            hint = "Turn thinking on in its chat_template_kwargs, or remove the thinking."
            raise template.unfit("leaves no room for this turn's thinking, which the record has turned off", hint)
        if tags and tags.unclosed(turn) > tags.unclosed(said.thinking + said.answer):
            turn = turn.lstrip().removeprefix(tags.open)  # some write the prompt's tag before any turn
        if said.thinking and not self.holds_thinking(turn, at):
            if tags is None:
                raise self.no_place_for_thinking(at)
            turn = (said.block or tags.around(said.thinking)) + tags.without_empty_block(turn)
        if tags:
            turn = tags.continued(prefill, turn)
            written, own = prefill + turn, said.thinking + said.answer
            if written.count(tags.close) > 1 + own.count(tags.close) or tags.unclosed(written) > tags.unclosed(own):
                raise template.unfit(f"would not write one block of thinking before the answer {quote(said.answer)}")
        self.check_answer(at, turn)
        return context, turn

    def holds_thinking(self, turn: str, at: int) -> bool:
        """Short thinking may also be a part of the answer or of the template's words."""
        said = self.said[at]
        if tags := self.template.tags:
            return said.thinking in turn.rpartition(tags.close)[0] or (bool(said.block) and said.block.strip() in turn)
        return (self.template.has_thinking_field or bool(said.block)) and said.thinking in turn

    def _turn_alone(self, at: int, prefill: str) -> str:
        """For a template that writes the earlier turns otherwise once this one follows: a mark shows where they end."""
        template, messages = self.template, self.messages
        start = next((one for one in reversed(range(at)) if messages[one]["role"] == "user"), 0)
        system = messages[: start and messages[0]["role"] == "system"]
        before = [*system, *messages[start : at - 1], messages[at - 1] | {"content": MARK}] if at else []
        header = template.render(before, self.options, prompt=True).partition(MARK)[2].removesuffix(prefill)
        text = template.closed(template.render([*before, messages[at]], self.options), messages[at]).partition(MARK)[2]
        # A prompt may also write words of its own, which the finished turn lacks.
        extra = header[common_start(header, text) :]
        known = template.prompt.removeprefix(template.opening)
        if not header or (extra and not (known.endswith(extra) and not re.search("think|thought|reason", known, re.I))):
            hint = "Change the turns, or set model.chat_template."
            if any(
                turn.calls and said.answer.strip()
                for turn, said in zip(self.turns[start:at], self.said[start:at], strict=True)
            ):
                hint = "It ends the turn at the text beside a tool call. Make that text the call's reasoning_content."
            raise template.unfit("opens this turn otherwise than its generation prompt does", hint)
        return text[len(header) - len(known) if extra else len(header) :]

    def no_place_for_thinking(self, at: int) -> BadRecord:
        hint = (
            "Put it in the turn's text, between <think> and </think>; or set model.chat_template to one with a place; "
            f"or train without it: data.turns=whole, or {self.account.setting([self.turns[at].thinking_key])}."
        )
        return self.template.unfit(f"has no place for the thinking {quote(self.said[at].thinking, 30)}", hint)

    def check_answer(self, at: int, written: str) -> None:
        """`written` is to be learned for turn `at`."""
        template, turn, said = self.template, self.turns[at], self.said[at]
        if not (turn.calls or said.thinking or said.answer.strip() or turn.rest.keys() & self.messages[at].keys()):
            others = "".join(f" It has {quote(key)}." for key in list(turn.rest)[:1])
            raise BadRecord(
                "empty answer", f"An assistant turn is empty.{others}", "Fill in its content, or remove it."
            )
        if not (stop := template.last_token(written)):
            raise template.unfit("does not end this turn with a special token")
        if any(token in written[: -len(stop)] for token in {stop, template.stop}):
            raise stop_inside(stop if written.count(stop) > 1 else template.stop)
        if not all(call["function"]["name"] in written for call in turn.calls):
            raise template.unfit("leaves out tool calls")
        self.check_written(written, at, at + 1)

    def check_written(self, text: str, start: int, stop: int) -> None:
        """The turns from `start` to `stop` must be in `text`. Templates trim them, and drop earlier thinking."""
        at = 0
        for message, said in zip(self.messages[start:stop], self.said[start:stop], strict=True):
            content = message["content"]
            for part in [said.answer] if isinstance(content, str) else (part["text"] for part in content):
                if (found := text.find(part := part.strip(), at)) >= 0:
                    at = found
                elif part not in text and json.dumps(part, ensure_ascii=False)[1:-1] not in text:
                    raise self.template.unfit(f"leaves out or changes the {message['role']} turn {quote(part)}")

    def check_tools(self) -> None:
        if self.options.get("tools"):
            first = self.messages[: next((at for at, turn in enumerate(self.turns, 1) if turn.role == "user"), None)]
            if self.template.render(first, self.options) == self.template.render(first, self.options | {"tools": None}):
                setting = self.account.setting(["tools", "functions"])
                hint = f"Set model.chat_template, or train without them: {setting}."
                raise self.template.unfit("leaves out the tools", hint)


def as_tool(tool: Message) -> Message:
    """OpenAI's older `functions` lack the wrapping, and Anthropic's and MCP's have another name for the parameters."""
    if not isinstance(tool, dict) or "function" in tool:
        return tool
    function = {"parameters" if key in SCHEMA_KEYS else key: value for key, value in tool.items() if key != "type"}
    return {"type": "function", "function": function}


def _with_text(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def stop_inside(stop: str) -> BadRecord:
    return BadRecord("stop token in an answer", f"An answer holds {stop}, where generation would end.", "Remove it.")
