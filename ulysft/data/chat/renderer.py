"""Runs a tokenizer's chat template, with a fixed date, and reports its failures as faults of the record."""

from __future__ import annotations

import json
import re
from datetime import datetime
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from ulysft.data.sources.records import BadRecord, quote

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Message = dict[str, Any]  # A turn as `apply_chat_template` takes it.
TemplateOptions = dict[str, Any]  # The template's variables, such as `tools` and `enable_thinking`.

CHANGE_TURNS_HINT = "Change the conversation, or set model.chat_template to a template that supports it."
# The date that Llama 3.1's template writes when it is given none. Today's date would change the data overnight.
FIXED_DATE = datetime(2024, 7, 26)
_CLOCK_CALL = re.compile(r"""strftime_now\s*\(\s*(["'])([^"'\\]*)\1\s*\)""")
_JINJA_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)


class TemplateRenderer:
    """Renders messages as text. Its subclass `ChatTemplate` adds what is known about how the template writes them."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, name: str) -> None:
        self.tokenizer = tokenizer
        self.name = name  # What error messages call the template, at the start of a sentence.
        templates = tokenizer.chat_template  # It is a dict if the tokenizer has a separate template for tool use.
        source = "".join(templates.values()) if isinstance(templates, dict) else str(templates)
        self.source = _JINJA_COMMENT.sub("", source)  # This is only searched, and never rendered.

    def render(
        self, messages: list[Message], options: TemplateOptions | None = None, *, generation_prompt: bool = False
    ) -> str:
        """Return what `apply_chat_template` writes. Raise BadRecord if the template fails."""
        options = options or {}
        try:
            template = with_fixed_date(self.tokenizer.get_chat_template(None, options.get("tools")))
            return self.tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=generation_prompt, **options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise self.record_error(f"fails with {quote(str(error), 200)}") from None

    def render_plain(self, messages: list[Message], options: TemplateOptions) -> str:
        """Render messages that have only a role and text.

        It saves a third of the time of `render`, which Transformers spends on normalizing the messages.
        """
        from transformers.utils.chat_template_utils import render_jinja_template

        if options:
            return self.render(messages, options)
        try:
            return render_jinja_template([messages], **self._plain_arguments)[0][0]
        except Exception:
            return self.render(messages)

    @cached_property
    def _plain_arguments(self) -> dict[str, Any]:
        """The arguments of `render_jinja_template`. Of the special tokens, a template needs only those it names."""
        tokens = {name: token for name, token in self.tokenizer.special_tokens_map.items() if name in self.source}
        return tokens | {"chat_template": with_fixed_date(self.tokenizer.get_chat_template())}

    def record_error(self, problem: str, hint: str = CHANGE_TURNS_HINT) -> BadRecord:
        """Return the error for a record that this template cannot write. `problem` continues the template's name."""
        return BadRecord("refused by the chat template", f"{self.name} {problem}.", hint)


@lru_cache
def with_fixed_date(template: str) -> str:
    """Replace each call of `strftime_now` in a template with its result for FIXED_DATE.

    The source is edited because Transformers offers no way to pass a function of our own into a template.
    """
    edited = _CLOCK_CALL.sub(lambda call: json.dumps(FIXED_DATE.strftime(call[2])), template)
    if re.search(r"strftime_now\s*\(", edited):
        raise ValueError("the template calls strftime_now in a way that ulysft cannot replace with a fixed date")
    return edited
