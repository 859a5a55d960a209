"""Finds out how a chat template writes turns, thinking and tool calls, by rendering probe conversations.

A probe's texts are placeholders such as "Probe0", so whatever surrounds them in the rendering is the template's own.
ChatML renders a question and its answer as

    <|im_start|>user\\nProbe0<|im_end|>\\n<|im_start|>assistant\\nProbe1<|im_end|>\\n

which shows that "<|im_start|>assistant\\n" opens an answer, that "<|im_end|>" ends it, and that "\\n" follows.
"""

from __future__ import annotations

import json
import re
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ulysft.data.chat.adapters.tool_calls import SCHEMA_KEYS
from ulysft.data.chat.renderer import Message, TemplateOptions, TemplateRenderer
from ulysft.data.chat.thinking import THINK, find_tags
from ulysft.data.raw_examples import count_common_characters
from ulysft.data.sources.records import BadRecord
from ulysft.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Templates read thinking under different keys, and only recent versions of Transformers copy one to the others.
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
# A string that a template looks for, as in `"/no_think" in content` or `content.startswith("<tool_response>")`.
_TESTED_STRING = re.compile(r"""["']([^"'\s]+)["']\s+(?:not\s+)?in\b|(?:startswith|endswith)\(\s*["']([^"'\s]+)["']""")
_OTHER_TEMPLATE_HINT = (
    "Set model.chat_template to a different template, or write the records with the fields prompt and completion."
)

PLACEHOLDER = re.compile(r"Probe\d")
_QUESTION_TEXT = "Probe0"
_ANSWER_TEXT = "Probe1"
_RESULT_TEXT = "Probe2"
_MARKER = "Probe9"  # It is put where a probe asks whether the template writes something at all.
_SECOND_MARKER = "Probe8"
_QUESTION = {"role": "user", "content": _QUESTION_TEXT}
_ANSWER = {"role": "assistant", "content": _ANSWER_TEXT}
_SECOND_QUESTION = {"role": "user", "content": "Probe2"}
_SECOND_ANSWER = {"role": "assistant", "content": "Probe3"}


class ChatTemplate(TemplateRenderer):
    """A chat template, and what probes have shown about it. Thinking and tools are probed only on first use.

    The constructor raises UserError for a template in which the answers cannot be located exactly.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        super().__init__(tokenizer, name)
        self.tags = find_tags(self.source)
        self.keywords = self._find_keywords()
        # The longest come first, so that a token is not mistaken for a shorter one that it begins with.
        self._special_tokens = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        # Where a turn's text holds one of these, the tokenizer would treat it as plain text at inference.
        self.sanitized_tokens = self._special_tokens if getattr(tokenizer, "sanitize_control_tokens", False) else []
        self._reads_key: dict[tuple[str, str], bool] = {}
        self._reads_unwrapped_schema: dict[str, bool] = {}

        try:
            question = self.render([_QUESTION])
            prompted_question = self.render([_QUESTION], generation_prompt=True)
            two_rounds = self.render([_QUESTION, _ANSWER, _SECOND_QUESTION, _SECOND_ANSWER])
        except BadRecord as error:
            raise UserError(error.problem, _OTHER_TEMPLATE_HINT) from None
        surrounding_texts = PLACEHOLDER.split(two_rounds)
        if len(surrounding_texts) != 5:
            raise self._template_error("it does not write each turn exactly once")
        _, before_answer, after_earlier_answer, _, after_last_answer = surrounding_texts

        self._find_opening(question, prompted_question, before_answer)
        self._find_stop_tokens(before_answer, after_earlier_answer.lstrip(), after_last_answer.lstrip())
        question_in_parts = {"role": "user", "content": [{"type": "text", "text": _QUESTION_TEXT}]}
        self.takes_content_parts = self._probe([question_in_parts]) == question

    def _find_keywords(self) -> list[str]:
        """Return the words, such as /no_think, that may change the rendering if they occur in a turn's text."""
        keywords = {THINK.close}
        if self.tags:
            keywords |= {self.tags.open, self.tags.close}
        for alternatives in _TESTED_STRING.findall(self.source):
            # An identifier is the name of a key, as in `"tool_calls" in message`.
            keywords.update(word for word in alternatives if word and not word.isidentifier())
        return sorted(keywords)

    def _find_opening(self, question: str, prompted_question: str, before_answer: str) -> None:
        """Set `generation_prompt`, and `answer_opening`, which is the part of it that opens every assistant turn."""
        after_question = prompted_question.rpartition(_QUESTION_TEXT)[2]
        added_by_prompt = prompted_question[count_common_characters(question, prompted_question) :]
        # Templates in the [INST] style have no generation prompt: what closes the user's turn opens the answer.
        self.generation_prompt = added_by_prompt or after_question
        end_of_question = after_question.removesuffix(self.generation_prompt)
        # A generation prompt may continue, with <think> for example, where earlier turns do not.
        opening_length = count_common_characters(self.generation_prompt, before_answer.removeprefix(end_of_question))
        self.answer_opening = self.generation_prompt[:opening_length]

    def _find_stop_tokens(self, before_answer: str, after_earlier_answer: str, after_last_answer: str) -> None:
        """Set `stop_token` and `earlier_stop_token`, which end the last answer and the ones before it.

        They differ for gpt-oss, which ends the last answer with <|return|> and earlier ones with <|end|>.
        """
        # GLM's answers have no end of their own: the model stops by writing the next turn's role.
        self.stops_at_next_role = not after_last_answer
        self.stop_token = self._leading_special_token(after_last_answer or after_earlier_answer)
        self.earlier_stop_token = self._leading_special_token(after_earlier_answer)
        if not self.stop_token or not self.earlier_stop_token:
            raise self._template_error("it does not end each assistant turn with one special token")

        # Some templates end a part of the turn with one token, and then the turn with another. The last is the stop.
        position = len(self.stop_token)
        common_length = count_common_characters(after_earlier_answer, after_last_answer)
        while True:
            token = self._leading_special_token(after_last_answer[position:common_length])
            if not token or token in before_answer:
                break
            self.stop_token = self.earlier_stop_token = token
            position += len(token)
        self._after_stop_token = after_last_answer[position:]

    def _template_error(self, reason: str) -> UserError:
        return UserError(f"{self.name} is not supported, because {reason}.", _OTHER_TEMPLATE_HINT)

    def _probe(
        self, messages: list[Message], options: TemplateOptions | None = None, *, generation_prompt: bool = False
    ) -> str:
        """Render a probe. The result is "" if the template refuses it."""
        try:
            return self.render(messages, options, generation_prompt=generation_prompt)
        except BadRecord:
            return ""

    # Special tokens

    def end_at_stop_token(self, text: str, last_message: Message) -> str:
        """Return a rendering whose last turn is the assistant's, made to end with the token that stops that turn."""
        if self.stops_at_next_role:
            return text + (self._token_after_call if "tool_calls" in last_message else self.stop_token)
        return text.removesuffix(self._after_stop_token).rstrip()

    def _leading_special_token(self, text: str) -> str:
        return next((token for token in self._special_tokens if text.startswith(token)), "")

    def trailing_special_token(self, text: str) -> str:
        """Return the special token that a text ends with, or "" if there is none."""
        if text.endswith(self.stop_token):
            return self.stop_token
        return next((token for token in self._special_tokens if text.endswith(token)), "")

    @cached_property
    def end_of_system_turn(self) -> str:
        """The text between a system turn and the user's text, or "" if it has no special token."""
        rendered = self._probe([{"role": "system", "content": _MARKER}, _QUESTION])
        separator = _text_between(rendered, _MARKER, _QUESTION_TEXT)
        return separator.strip() if any(token in separator for token in self._special_tokens) else ""

    @cached_property
    def mid_reply_token(self) -> str | None:
        """A token that ends earlier turns, but also separates a reply's thinking from its answer.

        gpt-oss's <|end|> is one. Generation must not stop there.
        """
        separator = _text_between(self._probe_thinking_field(self.options_for_thinking), _MARKER, _ANSWER_TEXT)
        if self.earlier_stop_token != self.stop_token and self.earlier_stop_token in separator:
            return self.earlier_stop_token
        return None

    # Further keys of a message

    def reads_key(self, role: str, key: str) -> bool:
        """Return whether this key, in a message of this role, has any effect on the rendering."""
        if key not in self.source:
            return False
        if (role, key) not in self._reads_key:
            if role == "tool":
                messages = self._tool_conversation(self.tool_role)
            elif role == "system":
                messages = [{"role": "system", "content": "Probe"}, _QUESTION, _ANSWER]
            else:
                messages = [_QUESTION, _ANSWER]
            marked_roles = (role, self.tool_role)
            marked = [message | {key: _MARKER} if message["role"] in marked_roles else message for message in messages]
            self._reads_key[role, key] = self._probe(marked) != self._probe(messages)
        return self._reads_key[role, key]

    # Thinking

    @cached_property
    def options_for_thinking(self) -> TemplateOptions:
        """The option that turns thinking on, such as {"enable_thinking": True}, or {} if it is not off by default."""
        by_default = self._support_for_thinking({})
        for name in ("enable_thinking", "thinking"):
            if self._support_for_thinking({name: True}) > by_default:
                return {name: True}
        return {}

    def _support_for_thinking(self, options: TemplateOptions) -> tuple[bool, bool]:
        """Return a rank to compare options by: first whether the prompt allows thinking, then whether it is written."""
        prompt_allows_thinking = True
        if self.tags:
            prefill = self.tags.find_prefill(self._probe([_QUESTION], options, generation_prompt=True))
            prompt_allows_thinking = self.tags.close not in prefill
        return prompt_allows_thinking, _MARKER in self._probe_thinking_field(options)

    @cached_property
    def has_thinking_field(self) -> bool:
        """Whether the template writes thinking that it gets under one of the THINKING_KEYS."""
        return _MARKER in self._probe_thinking_field(self.options_for_thinking)

    @cached_property
    def takes_inline_thinking(self) -> bool:
        """Whether a <think> block can stay in the text of an answer. If not, it has to move into the field."""
        return self._writes_inline_thinking(_ANSWER)

    @cached_property
    def takes_inline_thinking_with_calls(self) -> bool:
        """Whether a <think> block can stay in the text of a turn that calls a tool."""
        return self._writes_inline_thinking(self._probe_calls(_ANSWER_TEXT))

    def _writes_inline_thinking(self, message: Message) -> bool:
        if not self.has_thinking_field:
            return self.tags in (None, THINK)
        with_block = message | {"content": THINK.wrap(_MARKER) + message["content"]}
        rendered_turn = self._probe([_QUESTION, with_block], self.options_for_thinking).rpartition(_QUESTION_TEXT)[2]
        expected_order = [THINK.open, _MARKER, THINK.close, _ANSWER_TEXT]
        return self.tags == THINK and re.findall(r"</?think>|Probe\d", rendered_turn) == expected_order

    def _probe_thinking_field(self, options: TemplateOptions) -> str:
        return self._probe([_QUESTION, _ANSWER | dict.fromkeys(THINKING_KEYS, _MARKER)], options)

    # Tools

    @cached_property
    def needs_arguments_as_json(self) -> bool:
        """Whether a call's arguments must be a string of JSON, as for DeepSeek's templates, which concatenate them."""
        arguments = {"key": _MARKER}
        writes_object = _MARKER in self._probe([_QUESTION, _message_with_calls([arguments])])
        writes_json = _MARKER in self._probe([_QUESTION, _message_with_calls([json.dumps(arguments)])])
        return writes_json and not writes_object

    @cached_property
    def max_calls_per_turn(self) -> float:
        """How many calls of one turn the template writes with their arguments: none, one, or infinitely many."""
        two_calls = self._probe([_QUESTION, self._probe_calls(_SECOND_MARKER, _MARKER)])
        if _SECOND_MARKER in two_calls and _MARKER in two_calls:
            return float("inf")
        return 1 if _MARKER in self._probe([_QUESTION, self._probe_calls(_MARKER)]) else 0

    @cached_property
    def tool_role(self) -> str | None:
        """The role under which the template writes a tool's result, or None if it leaves results out."""
        for role in ("tool", "environment"):
            if _RESULT_TEXT in self._probe(self._tool_conversation(role)):
                return role
        return None

    @cached_property
    def opens_answer_after_results(self) -> bool:
        """Whether `answer_opening` precedes an answer that follows a tool's result. Mistral and Gemma 4 omit it."""
        rendered = self._probe(self._tool_conversation(self.tool_role))
        return self.answer_opening in rendered.rpartition(_RESULT_TEXT)[2]

    def takes_tool_unchanged(self, tool: Any) -> bool:
        """Return whether the template would write a tool's parameters without the tool being put in OpenAI's format."""
        if not isinstance(tool, dict) or "function" in tool:
            return True
        schema_key = next((key for key in SCHEMA_KEYS if key in tool), SCHEMA_KEYS[0])
        if schema_key not in self._reads_unwrapped_schema:
            schema = {"type": "object", "properties": {"probe9": {"type": "string", "description": "Probe"}}}
            probe_tool = {"name": "probe", "description": "Probe", schema_key: schema}
            self._reads_unwrapped_schema[schema_key] = "probe9" in self._probe([_QUESTION], {"tools": [probe_tool]})
        return self._reads_unwrapped_schema[schema_key]

    @cached_property
    def _token_after_call(self) -> str:
        """The special token with which a tool's result begins. It ends the call if the model `stops_at_next_role`."""
        messages = self._tool_conversation(self.tool_role)
        up_to_call = self._probe(messages[:2])
        return self._leading_special_token(self._probe(messages).removeprefix(up_to_call).lstrip())

    def _probe_calls(self, *values: str) -> Message:
        """Return an assistant's message with one call for each value, in the form that this template takes."""
        arguments: list[Any] = [{"key": value} for value in values]
        if self.needs_arguments_as_json:
            arguments = list(map(json.dumps, arguments))
        return _message_with_calls(arguments)

    def _tool_conversation(self, result_role: str | None) -> list[Message]:
        """Return a probe of a question, a call, its result and an answer."""
        result = {"role": result_role, "content": _RESULT_TEXT, "name": "probe", "tool_call_id": _call_id(0)}
        return [_QUESTION, self._probe_calls(_MARKER), result, _SECOND_ANSWER]


def _message_with_calls(arguments_of_calls: list[Any]) -> Message:
    calls = [
        {"id": _call_id(number), "type": "function", "function": {"name": "probe", "arguments": arguments}}
        for number, arguments in enumerate(arguments_of_calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _call_id(number: int) -> str:
    return f"probecal{number}"  # Mistral's templates insist on ids of nine characters.


def _text_between(text: str, start: str, end: str) -> str:
    return text.partition(start)[2].partition(end)[0]
