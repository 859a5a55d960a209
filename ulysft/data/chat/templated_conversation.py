"""One conversation under one chat template: renders each assistant turn as inference sees it, and checks the result."""

import json
import re
from copy import copy
from typing import NamedTuple, Self

from ulysft.data.chat.adapters.tool_calls import as_openai_tool
from ulysft.data.chat.conversation import Turn
from ulysft.data.chat.renderer import CHANGE_TURNS_HINT, Message, TemplateOptions
from ulysft.data.chat.template import ChatTemplate
from ulysft.data.chat.template_messages import build_message
from ulysft.data.chat.thinking import ThinkingTags, TurnText
from ulysft.data.field_usage import FieldUsage
from ulysft.data.raw_examples import count_common_characters
from ulysft.data.sources.records import BadRecord, quote

POSITION_MARKER = "ProbeMark"  # It replaces a turn's text, to show where in the rendering that text lies.


class RenderedTurn(NamedTuple):
    """An assistant turn as inference sees it."""

    context: str  # All earlier turns and the generation prompt.
    target: str  # What the model is to write, up to and including the stop token.


class TemplatedConversation:
    """A conversation's turns, with the messages and options that the chat template gets for them.

    `turns`, `messages` and `texts` are parallel lists. With `as_written`, which is `data.turns=whole`, the template
    gets thinking where the record has it, and only the record's own options.
    """

    def __init__(
        self,
        template: ChatTemplate,
        turns: list[Turn],
        options: TemplateOptions,
        usage: FieldUsage,
        *,
        as_written: bool,
    ) -> None:
        self.template = template
        self.turns = turns
        self.usage = usage
        self.messages: list[Message] = []
        self.texts: list[TurnText] = []
        for turn in turns:
            message, text = build_message(turn, template, usage, as_written=as_written)
            self.messages.append(message)
            self.texts.append(text)
        self.learned_indexes = [index for index, turn in enumerate(turns) if turn.role == "assistant" and turn.learned]

        self.options = options
        if isinstance(options.get("tools"), list):
            tools = [tool if template.takes_tool_unchanged(tool) else as_openai_tool(tool) for tool in options["tools"]]
            self.options = options | {"tools": tools}
        if not as_written and any(self.texts[index].thinking for index in self.learned_indexes):
            self._turn_thinking_on()

    def _turn_thinking_on(self) -> None:
        """Turn thinking on, if the template has it off by default and the record does not set that option itself."""
        thinking_options = self.template.options_for_thinking
        if thinking_options and thinking_options.keys().isdisjoint(self.options):
            self.options = self.options | thinking_options
            self.usage.notes |= dict.fromkeys(thinking_options, 1)

    def excerpt(self, indexes: list[int]) -> Self:
        """Return a conversation of some of the turns, which is rendered with the options of the full one."""
        excerpt = copy(self)
        excerpt.turns = [self.turns[index] for index in indexes]
        excerpt.messages = [self.messages[index] for index in indexes]
        excerpt.texts = [self.texts[index] for index in indexes]
        excerpt.learned_indexes = []
        return excerpt

    def render(self, turn_count: int | None = None, *, generation_prompt: bool = False) -> str:
        """Render the first `turn_count` turns, or all of them."""
        return self.template.render(self.messages[:turn_count], self.options, generation_prompt=generation_prompt)

    def render_context(self, index: int) -> str:
        """Return the text that inference gives the model to continue with the turn at `index`."""
        try:
            if index:
                return self.render(index, generation_prompt=True)
            # Transformers renders no empty conversation, so the first turn is rendered and then cut off.
            before_turn, opening, _ = self.render(1).partition(self.template.answer_opening or POSITION_MARKER)
            if opening:
                return before_turn + self.template.generation_prompt
        except BadRecord:
            if any(turn.role == "user" for turn in self.turns[:index]):
                raise
        hint = "Add train: false to that turn, or remove the turn."
        raise self.template.record_error(
            "has no prompt for an assistant turn that comes before the first user turn", hint
        )

    def render_turn(self, index: int) -> RenderedTurn:
        """Return the context and the target of the assistant's turn at `index`.

        The context is the earlier turns, rendered with the generation prompt. The target is what gets added when the
        conversation is rendered with this turn as its last, since only the last turn is written as a model writes it.
        Under ChatML, a context ends in "<|im_start|>assistant\\n", and a target may be "Yes.<|im_end|>".
        """
        template = self.template
        context = self.render_context(index)
        prefill = template.tags.find_prefill(context) if template.tags else ""
        before_prefill = context.removesuffix(prefill)
        up_to_turn = template.end_at_stop_token(self.render(index + 1), self.messages[index])
        if up_to_turn.startswith(before_prefill):
            target = up_to_turn[len(before_prefill) :]
        else:
            target = self._render_turn_after_marker(index, prefill)

        if template.tags:
            target = self._align_thinking(index, target, prefill, template.tags)
        elif self.texts[index].thinking and not self.holds_thinking(index, target):
            raise self._no_place_for_thinking_error(index)
        self.check_target(index, target)
        return RenderedTurn(context, target)

    def _align_thinking(self, index: int, rendered_turn: str, prefill: str, tags: ThinkingTags) -> str:
        """Return the target that follows `prefill`, so that the two together have the turn's thinking in one block."""
        text = self.texts[index]
        if text.thinking and tags.close in prefill:
            problem = "leaves no room for this turn's thinking, because the record turns thinking off"
            hint = "Turn thinking on in the record's chat_template_kwargs, or remove the thinking."
            raise self.template.record_error(problem, hint)

        # The record's own words may mention the tags. Only tags beyond those are the template's.
        record_words = text.thinking + text.answer
        if tags.count_unclosed(rendered_turn) > tags.count_unclosed(record_words):
            # Some templates write the prompt's opening tag before every turn, and never close it.
            rendered_turn = rendered_turn.lstrip().removeprefix(tags.open)
        if text.thinking and not self.holds_thinking(index, rendered_turn):
            # Some templates drop thinking even from the last turn, though the model writes it.
            block = text.inline_block or tags.wrap(text.thinking)
            rendered_turn = block + tags.without_empty_block(rendered_turn)

        target = tags.continue_prefill(prefill, rendered_turn)
        full_turn = prefill + target
        has_several_blocks = full_turn.count(tags.close) > 1 + record_words.count(tags.close)
        if has_several_blocks or tags.count_unclosed(full_turn) > tags.count_unclosed(record_words):
            problem = f"would not write exactly one block of thinking before the answer {quote(text.answer)}"
            raise self.template.record_error(problem)
        return target

    def holds_thinking(self, index: int, rendered_turn: str) -> bool:
        """Return whether a rendering of the turn at `index` has the turn's thinking, in the place for thinking.

        It is not enough to find the words: short thinking may also be a part of the answer or of the template's text.
        """
        text = self.texts[index]
        tags = self.template.tags
        if tags is None:
            has_place = self.template.has_thinking_field or bool(text.inline_block)
            return has_place and text.thinking in rendered_turn
        if text.thinking in rendered_turn.rpartition(tags.close)[0]:
            return True
        return bool(text.inline_block) and text.inline_block.strip() in rendered_turn

    def _render_turn_after_marker(self, index: int, prefill: str) -> str:
        """Render a turn for a template that writes the earlier turns differently once this one follows them.

        The context is then no prefix of the longer rendering, and cannot show where the turn begins. So the text of
        the previous turn is replaced by a marker, and the two renderings are compared from there on.
        """
        template, messages = self.template, self.messages
        round_start = next((earlier for earlier in reversed(range(index)) if messages[earlier]["role"] == "user"), 0)
        history = []
        if index:
            system = messages[:1] if round_start and messages[0]["role"] == "system" else []
            marked_message = messages[index - 1] | {"content": POSITION_MARKER}
            history = [*system, *messages[round_start : index - 1], marked_message]

        with_prompt = template.render(history, self.options, generation_prompt=True)
        header = with_prompt.partition(POSITION_MARKER)[2].removesuffix(prefill)
        with_turn = template.render([*history, messages[index]], self.options)
        header_and_turn = template.end_at_stop_token(with_turn, messages[index]).partition(POSITION_MARKER)[2]
        if header and header_and_turn.startswith(header):
            return header_and_turn[len(header) :]

        # A generation prompt may write words of its own after the opening, which the finished turn lacks. That is
        # harmless, unless they begin the model's thinking.
        missing_words = header[count_common_characters(header, header_and_turn) :]
        prompt_words = template.generation_prompt.removeprefix(template.answer_opening)
        begins_thinking = re.search("think|thought|reason", prompt_words, re.IGNORECASE)
        if header and prompt_words.endswith(missing_words) and not begins_thinking:
            return header_and_turn[len(header) - len(prompt_words) :]
        raise self._different_opening_error(round_start, index)

    def _different_opening_error(self, round_start: int, index: int) -> BadRecord:
        hint = CHANGE_TURNS_HINT
        for earlier in range(round_start, index):
            if self.turns[earlier].tool_calls and self.texts[earlier].answer.strip():
                hint = (
                    "The template ends a turn at any text beside a tool call. Move that text into the turn's "
                    "reasoning_content."
                )
        return self.template.record_error(
            "opens this turn differently from its generation prompt, so training would not match inference", hint
        )

    def _no_place_for_thinking_error(self, index: int) -> BadRecord:
        problem = f"has no place for the thinking {quote(self.texts[index].thinking, 30)}"
        ignore_setting = self.usage.setting_to_ignore([self.turns[index].thinking_key])
        hint = (
            "Put the thinking in the turn's text, between <think> and </think>. "
            f"To train without the thinking instead, set {ignore_setting}."
        )
        return self.template.record_error(problem, hint)

    def check_target(self, index: int, target: str) -> None:
        """Raise BadRecord unless `target` holds all of the turn at `index`, and ends with its only stop token."""
        template, turn, text = self.template, self.turns[index], self.texts[index]
        passes_extra_field = not turn.extra_fields.keys().isdisjoint(self.messages[index])
        may_be_empty = passes_extra_field or (self.usage.allows_bad_answers and not turn.extra_fields)
        if not (turn.tool_calls or text.thinking or text.answer.strip() or may_be_empty):
            detail = f" It has {quote(next(iter(turn.extra_fields)))}, but no content." if turn.extra_fields else ""
            hint = "Fill in its content, or remove the turn."
            raise BadRecord("empty answer", f"An assistant turn is empty.{detail}", hint)

        last_token = template.trailing_special_token(target)
        if not last_token:
            raise template.record_error("does not end this turn with a special token")
        before_last_token = target.removesuffix(last_token)
        if last_token in before_last_token or template.stop_token in before_last_token:
            raise stop_token_in_answer_error(last_token if target.count(last_token) > 1 else template.stop_token)

        if not all(call["function"]["name"] in target for call in turn.tool_calls):
            raise template.record_error("leaves out tool calls")
        self.check_turns_are_rendered(target, index, index + 1)

    def check_turns_are_rendered(self, rendering: str, start: int, stop: int) -> None:
        """Raise BadRecord unless the text of each turn from `start` to `stop` is in `rendering`.

        A template is free to trim a text, to escape it as JSON, to move it, and to drop the thinking of earlier turns.
        """
        position = 0  # Searching on from the previous turn keeps the time linear in the usual case.
        for message, text in zip(self.messages[start:stop], self.texts[start:stop], strict=True):
            content = message["content"]
            parts = [text.answer] if isinstance(content, str) else [part["text"] for part in content]
            for part in map(str.strip, parts):
                part_start = rendering.find(part, position)
                if part_start >= 0:
                    position = part_start
                elif part not in rendering and json.dumps(part, ensure_ascii=False)[1:-1] not in rendering:
                    raise self.template.record_error(f"leaves out or changes the {message['role']} turn {quote(part)}")

    def check_tools_are_rendered(self) -> None:
        """Raise BadRecord if the record defines tools, but they make no difference to the rendering."""
        if not self.options.get("tools"):
            return
        up_to_question = next((count for count, turn in enumerate(self.turns, 1) if turn.role == "user"), None)
        messages = self.messages[:up_to_question]
        with_tools = self.template.render(messages, self.options)
        without_tools = self.template.render(messages, self.options | {"tools": None})
        if with_tools == without_tools:
            ignore_setting = self.usage.setting_to_ignore(["tools", "functions"])
            hint = (
                "Set model.chat_template to a template that supports tools. To train without the tools instead, set "
                f"{ignore_setting}."
            )
            raise self.template.record_error("leaves out the tools that the record defines", hint)


def stop_token_in_answer_error(token: str) -> BadRecord:
    return BadRecord(
        "stop token in an answer",
        f"An answer holds {token}, which is a stop token, so generation would end in the middle of the answer.",
        "Remove that token from the answer.",
    )
