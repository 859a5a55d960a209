"""Renders a chat template, and learns from probe conversations how it writes turns, thinking and tool calls."""

from __future__ import annotations

import json
import re
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ulysft.data.chat.thinking import THINK, tags_in
from ulysft.data.raw_examples import common_start
from ulysft.data.sources.records import BadRecord, quote
from ulysft.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]
Options = dict[str, Any]

# The date that Llama 3.1's template writes when it is given none. Today's would change the data overnight.
FIXED_DATE = datetime(2024, 7, 26)
# Templates differ in the name, and only recent versions of Transformers copy one to the others.
THINKING_KEYS = ("reasoning_content", "reasoning", "thinking")
SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_CLOCK = re.compile(r"""strftime_now\s*\(\s*(["'])([^"'\\]*)\1\s*\)""")
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)
_TESTED = re.compile(r"""["']([^"'\s]+)["']\s+(?:not\s+)?in\b|(?:startswith|endswith)\(\s*["']([^"'\s]+)["']""")
_HINT = "Set model.chat_template to another, or write the records as prompt and completion."
_ASKED, _ANSWERED, _ASKED_AGAIN, _ANSWERED_AGAIN = (
    {"role": role, "content": f"Probe{number}"} for number, role in enumerate(["user", "assistant"] * 2)
)


class ChatTemplate:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        self.tokenizer, self.name = tokenizer, name  # as a sentence begins with it
        sources = tokenizer.chat_template
        self.source = _COMMENT.sub("", "".join(sources.values()) if isinstance(sources, dict) else str(sources))
        self.tags = tags_in(self.source)
        self._added = sorted(filter(str.strip, tokenizer.get_added_vocab()), key=len, reverse=True)
        self.spelled_out = self._added if getattr(tokenizer, "sanitize_control_tokens", False) else []
        # Words such as /no_think, for which the template looks into the turns' text.
        words = {word for found in _TESTED.findall(self.source) for word in found if word and not word.isidentifier()}
        self.keywords = sorted(words | {THINK.close} | set(self.tags[:2] if self.tags else ()))
        self._reads: dict[tuple[str, str], bool] = {}
        try:
            asked, prompted = self.render([_ASKED]), self.render([_ASKED], prompt=True)
            talk = self.render([_ASKED, _ANSWERED, _ASKED_AGAIN, _ANSWERED_AGAIN])
        except BadRecord as error:
            raise UserError(error.problem, _HINT) from None
        pieces = re.split(r"Probe\d", talk)
        if len(pieces) != 5:
            raise self._refusal("it does not write each turn once")

        # Templates in the [INST] style have no generation prompt: what closes the user's turn opens the answer.
        self.prompt = prompted[common_start(asked, prompted) :] or prompted.rpartition("Probe0")[2]
        before = prompted.rpartition("Probe0")[2].removesuffix(self.prompt)
        # A prompt may continue, with <think>, where earlier turns do not.
        self.opening = self.prompt[: common_start(self.prompt, pieces[1].removeprefix(before))]
        self._find_stops(pieces[2].lstrip(), pieces[4].lstrip(), pieces[1])
        self.takes_parts = self._probe([{"role": "user", "content": [{"type": "text", "text": "Probe0"}]}]) == asked

    def _find_stops(self, between: str, ending: str, opening: str) -> None:
        """From what follows an earlier answer, and the last."""
        # GLM's answers have no end of their own: the model stops by writing the next turn's role.
        self.open_ended = not ending
        self.stop, self.earlier_stop = self.first_token(ending or between), self.first_token(between)
        if not self.stop or not self.earlier_stop:
            raise self._refusal("it does not end each assistant turn with one special token")
        rest, common = ending[len(self.stop) :], ending[len(self.stop) : common_start(between, ending)]
        while (token := self.first_token(common)) and token not in opening:  # the end of a part, then of the turn
            self.stop = self.earlier_stop = token
            rest, common = rest[len(token) :], common[len(token) :]
        self.epilogue = rest  # what follows the last turn's stop token

    def render(self, messages: list[Message], options: Options | None = None, *, prompt: bool = False) -> str:
        options = options or {}
        try:
            template = _with_fixed_date(self.tokenizer.get_chat_template(None, options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=prompt, **options
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise self.unfit(f"fails with {quote(str(error), 200)}") from None

    def render_plain(self, messages: list[Message], options: Options) -> str:
        """For messages of a role and text. It spares a third of the time, in which Transformers normalizes them."""
        from transformers.utils.chat_template_utils import render_jinja_template

        if options:
            return self.render(messages, options)
        try:
            return render_jinja_template([messages], **self._plain_arguments)[0][0]
        except Exception:
            return self.render(messages)

    @cached_property
    def _plain_arguments(self) -> dict[str, Any]:
        """A template sees only the special tokens that it names."""
        tokens = {name: token for name, token in self.tokenizer.special_tokens_map.items() if name in self.source}
        return tokens | {"chat_template": _with_fixed_date(self.tokenizer.get_chat_template())}

    def closed(self, text: str, last: Message) -> str:
        """A rendering that ends in the assistant's turn `last`, up to the token that ends that."""
        if self.open_ended:
            return text + (self._after_call if "tool_calls" in last else self.stop)
        return text.removesuffix(self.epilogue).rstrip()

    def first_token(self, text: str) -> str:
        """The special token that the text begins with, if any."""
        return next((token for token in self._added if text.startswith(token)), "")

    def last_token(self, text: str) -> str:
        if text.endswith(self.stop):
            return self.stop
        return next((token for token in self._added if text.endswith(token)), "")

    def unfit(self, what: str, hint: str = "Change the turns, or set model.chat_template.") -> BadRecord:
        return BadRecord("refused by the chat template", f"{self.name} {what}.", hint)

    def _refusal(self, why: str) -> UserError:
        return UserError(f"{self.name} cannot be followed exactly: {why}.", _HINT)

    def _probe(self, messages: list[Message], options: Options | None = None, *, prompt: bool = False) -> str:
        try:
            return self.render(messages, options, prompt=prompt)
        except BadRecord:
            return ""

    def reads(self, role: str, key: str) -> bool:
        """Whether a key of a turn of this role has any effect."""
        if key not in self.source:
            return False
        if (role, key) not in self._reads:
            talk = [{"role": "system", "content": "Probe"}] * (role == "system") + [_ASKED, _ANSWERED]
            talk = self._tool_use() if role == "tool" else talk
            marked = [turn | {key: "Probe9"} if turn["role"] in (role, self.tool_role) else turn for turn in talk]
            self._reads[role, key] = self._probe(marked) != self._probe(talk)
        return self._reads[role, key]

    @cached_property
    def thinking_switch(self) -> Options:
        """What turns thinking on, if it is off by default."""

        def thinks(options: Options) -> tuple[bool, bool]:
            prefill = self.tags.prefill(self._probe([_ASKED], options, prompt=True)) if self.tags else ""
            return not (self.tags and self.tags.close in prefill), "Probe9" in self._with_thinking(options)

        switches = ({name: True} for name in ("enable_thinking", "thinking"))
        return next((switch for switch in switches if thinks(switch) > thinks({})), {})

    @cached_property
    def has_thinking_field(self) -> bool:
        return "Probe9" in self._with_thinking(self.thinking_switch)

    @cached_property
    def end_of_system_turn(self) -> str:
        """What is written between a system turn and the user's text, or nothing if that has no special token."""
        rendered = self._probe([{"role": "system", "content": "Probe9"}, _ASKED])
        between = rendered.partition("Probe9")[2].partition("Probe0")[0]
        return between.strip() if any(token in between for token in self._added) else ""

    @cached_property
    def mid_reply_token(self) -> str | None:
        """A token that ends earlier turns but also parts a reply's thinking from its answer, as gpt-oss's <|end|> does.

        Generation must not stop there.
        """
        between = self._with_thinking(self.thinking_switch).partition("Probe9")[2].partition("Probe1")[0]
        return self.earlier_stop if self.earlier_stop != self.stop and self.earlier_stop in between else None

    @cached_property
    def takes_inline_thinking(self) -> tuple[bool, bool]:
        """Whether a <think> block can stay in the text of an answer, and of a call. If not, it goes into the field."""

        def keeps(turn: Message) -> bool:
            if not self.has_thinking_field:
                return self.tags in (None, THINK)
            inline = turn | {"content": THINK.around("Probe9") + turn["content"]}
            written = self._probe([_ASKED, inline], self.thinking_switch).rpartition("Probe0")[2]
            order = [THINK.open, "Probe9", THINK.close, "Probe1"]
            return self.tags == THINK and re.findall(r"</?think>|Probe\d", written) == order

        return keeps(_ANSWERED), keeps(self._calling("Probe1"))

    def _with_thinking(self, options: Options) -> str:
        return self._probe([_ASKED, _ANSWERED | dict.fromkeys(THINKING_KEYS, "Probe9")], options)

    @cached_property
    def arguments_as_text(self) -> bool:
        """DeepSeek's templates join a call's arguments to a string."""
        written = (self._probe([_ASKED, _calling(arguments)]) for arguments in ({"key": "Probe9"}, '{"key": "Probe9"}'))
        return ["Probe9" in text for text in written] == [False, True]

    @cached_property
    def calls_in_a_turn(self) -> int:
        """How many it writes with their arguments: none, one, or 2 for any number."""
        both = self._probe([_ASKED, self._calling("Probe8", "Probe9")])
        return 2 if "Probe8" in both and "Probe9" in both else int("Probe9" in self._probe(self._tool_use()[:2]))

    @cached_property
    def tool_role(self) -> str | None:
        """The role under which it writes a tool's result."""
        roles = (role for role in ("tool", "environment") if "Probe2" in self._probe(self._tool_use(role)))
        return next(roles, None)

    @cached_property
    def opens_after_results(self) -> bool:
        """Mistral's and Gemma 4's answers follow a tool's result with no opening."""
        return self.opening in self._probe(self._tool_use()).rpartition("Probe2")[2]

    def takes_as_it_is(self, tool: Any) -> bool:
        """Whether it writes the parameters of a tool that is not wrapped as OpenAI's are."""
        if not isinstance(tool, dict) or "function" in tool:
            return True
        key = next((key for key in SCHEMA_KEYS if key in tool), SCHEMA_KEYS[0])
        if ("tools", key) not in self._reads:
            schema = {"type": "object", "properties": {"probe9": {"type": "string", "description": "Probe"}}}
            probe = {"name": "probe", "description": "Probe", key: schema}
            self._reads["tools", key] = "probe9" in self._probe([_ASKED], {"tools": [probe]})
        return self._reads["tools", key]

    @cached_property
    def _after_call(self) -> str:
        talk = self._tool_use()
        return self.first_token(self._probe(talk).removeprefix(self._probe(talk[:2])).lstrip())

    def _calling(self, *values: str) -> Message:
        each = [{"key": value} for value in values]
        return _calling(*(map(json.dumps, each) if self.arguments_as_text else each))

    def _tool_use(self, role: str | None = None) -> list[Message]:
        result = {"role": role or self.tool_role, "content": "Probe2", "name": "probe", "tool_call_id": "probecal0"}
        return [_ASKED, self._calling("Probe9"), result, _ANSWERED_AGAIN]


def _calling(*arguments: Any) -> Message:
    calls = [
        {"id": f"probecal{number}", "type": "function", "function": {"name": "probe", "arguments": one}}
        for number, one in enumerate(arguments)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


@lru_cache
def _with_fixed_date(template: str) -> str:
    """Transformers lets no function into a template, so each call of its clock is replaced by the result."""
    fixed = _CLOCK.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", fixed):
        raise ValueError("it asks for today's date in a way that cannot be fixed")
    return fixed
