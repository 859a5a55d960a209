"""Puts a record's system text, history, context and question before its answer, with a chat template or without."""

import re
from functools import cached_property
from typing import Any, NamedTuple, Self

from ulysft.config.data_settings import DataSettings
from ulysft.data.chat.adapters.content_parts import read_text
from ulysft.data.chat.adapters.messages import read_history
from ulysft.data.chat.adapters.tool_calls import as_openai_tool
from ulysft.data.chat.conversation import Turn, as_unlearned, count_repeated_turns
from ulysft.data.chat.examples import ChatExampleBuilder
from ulysft.data.chat.renderer import TemplateOptions
from ulysft.data.chat.templated_conversation import stop_token_in_answer_error
from ulysft.data.field_usage import Fields, FieldUsage, is_blank, is_empty, pop_first
from ulysft.data.formats.field_names import QUESTION_FIELDS
from ulysft.data.raw_examples import NO_SPAN, RawTextExample, Span, find_span
from ulysft.data.sources.records import BadRecord, parse_json, quote
from ulysft.data.sources.values import as_answer, as_list, as_text, is_ids, without_ending, wrong_type
from ulysft.data.tokenization.vocabulary import Vocabulary

_SYSTEM_FIELDS = ("system", "system_prompt")
# These are arguments of `apply_chat_template` itself. Through them a record could bring a template of its own.
_RESERVED_OPTIONS = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages", "self"}
# The special token that begins a prompt which a chat template has formatted already.
_TEMPLATED_START = re.compile(r"\s*(<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\])")
# A single word up to this length may occur in another text by chance.
_MAX_CHANCE_MATCH = 32


class Preamble(NamedTuple):
    """What a record puts before each of its examples."""

    turns: list[Turn]  # The system turn and the history.
    options: TemplateOptions

    def unlearned(self) -> Self:
        """Return the same preamble, with the answers of its history serving only as context."""
        return self._replace(turns=as_unlearned(self.turns))


class Question(NamedTuple):
    """The paragraphs of a user's turn that is made from a record's fields. Any of them may be empty."""

    context: str
    instruction: str
    question: str
    input: str
    trimmable_text: str  # The paragraph that data.overlong=trim_context may cut.

    @property
    def text(self) -> str:
        return join_paragraphs(self.context, self.instruction, self.question, self.input)


class PromptBuilder:
    """Builds prompts for all record formats, which also reach the data settings and the tokenizer through it.

    With `find_context`, each example gets the span that may be trimmed.
    """

    def __init__(self, data: DataSettings, vocabulary: Vocabulary, find_context: bool) -> None:
        self.data = data
        self.vocabulary = vocabulary
        self.find_context = find_context
        # If a record has several of these, the one that data.columns names is the question. A renamed `input` is not.
        self.question_fields = sorted(QUESTION_FIELDS, key=lambda name: name not in data.columns or name == "input")

    @cached_property
    def chat(self) -> ChatExampleBuilder:
        """The builder for conversations. Asking for it raises UserError if the model has no chat template."""
        as_written = self.data.turns == "whole"
        return ChatExampleBuilder(self.vocabulary.chat_template, as_written=as_written, find_context=self.find_context)

    def __getstate__(self) -> dict[str, Any]:
        # `chat` holds the Transformers tokenizer, which a process should load only if it meets a conversation.
        return {name: value for name, value in vars(self).items() if name != "chat"}

    def pop_preamble(self, fields: Fields, usage: FieldUsage, turns: list[Turn] | None = None) -> Preamble:
        """Take the system text, the history and the template's options from a record.

        The `turns` that are to follow are changed in place. They get the record's context, and their system turn, which
        overrides a field `system`, moves into the preamble.
        """
        if not fields:
            return Preamble([], {})
        turns = turns or []
        history = read_history(fields.pop("history", None), usage)
        if turns and turns[0].role == "system":
            system_turn = turns.pop(0)
            if history and history[0].repeats(system_turn):
                del history[0]
            history.insert(0, system_turn)
        repeated = count_repeated_turns(history, turns)
        del history[len(history) - repeated :]
        _add_context(turns, fields, usage)
        _add_system_turn(history, fields, usage)
        options = self.pop_template_options(fields, usage) if self.vocabulary.template_source else {}
        return Preamble(history, options)

    def pop_template_options(self, fields: Fields, usage: FieldUsage) -> TemplateOptions:
        """Take the template's variables from a record, and report those that the template never mentions."""
        options = _pop_chat_template_kwargs(fields)
        tools = _pop_tools(fields)
        if tools:
            options = options | {"tools": tools}
        if options.keys() - {"tools"}:
            source = self.vocabulary.chat_template.source
            unread = {name: value for name, value in options.items() if name != "tools" and name not in source}
            usage.mark_unused(unread, "chat_template_kwargs")
        return options

    def pop_question(self, fields: Fields, name: str, usage: FieldUsage) -> Question:
        """Take the field `name` as the question, with the context and instruction before it and the input after it."""
        context = pop_context(fields, usage)
        question = as_text(fields.pop(name), name)
        if name != "question" and is_made_from(question, context):
            context = ""

        if name == "instruction":  # This is Alpaca's format.
            input_text = as_text(fields.pop("input", ""), "input")
            instruction = ""
            further = [_pop_addition(fields, other, question, context) for other in ("question", "query")]
            question = join_paragraphs(question, *further)
        else:
            input_text = _pop_addition(fields, "input", question, context)
            instruction = _pop_addition(fields, "instruction", question, context)

        if name == "question" and self.data.prompt_marker and not self.vocabulary.template_source:
            question = f"{self.data.prompt_marker} {question}"
        # A field that is called `question` is never trimmed. Under another name, it may well include a document.
        trimmable_text = context or input_text or ("" if name == "question" else question)
        return Question(context, instruction, question, input_text, trimmable_text)

    def build_exchange(
        self, preamble: Preamble, question: Question, answer: Turn, usage: FieldUsage
    ) -> list[RawTextExample]:
        """Return the example of one question and its answer. Only a history that is learned too can make several."""
        turns = [*preamble.turns, Turn("user", question.text), answer]
        if self.vocabulary.template_source:
            examples = self.chat.build_examples(turns, preamble.options, usage, question.trimmable_text)
            if question.trimmable_text:
                return examples
            return [example._replace(context=NO_SPAN) for example in examples]
        text, spans = self.render_with_markers(turns, may_be_blank=usage.allows_bad_answers)
        context_span = find_span(text[: spans[0][0]], question.trimmable_text) if self.find_context else NO_SPAN
        return [RawTextExample(text, spans, context_span)]

    def render_with_markers(self, turns: list[Turn], *, may_be_blank: bool = False) -> tuple[str, list[Span]]:
        """Write a conversation for a model without a chat template. Return the text and the spans that are learned.

        `data.marker` opens each answer and EOS ends it, as in "Why?\\n\\n### Answer: Because.</s>".
        """
        text = ""
        spans = []
        prompt_paragraphs = []
        for turn in turns:
            if not turn.is_text_only:
                raise self.vocabulary.no_template_error()
            if turn.role != "assistant":
                prompt_paragraphs.append(turn.text)
                continue
            text += join_paragraphs(*prompt_paragraphs, self.data.marker or DataSettings().marker or "")
            prompt_paragraphs = []
            answer_start = len(text)
            answer = self.answer_without_eos(turn.text, "answer", may_be_blank=may_be_blank)
            text += f" {answer}{self.vocabulary.eos}"
            if turn.learned:
                spans.append((answer_start, len(text)))
        return text, spans

    def answer_without_eos(self, value: Any, name: str, *, may_be_blank: bool = False) -> str:
        """Return an answer's text without any EOS at its end. Raise BadRecord if it is empty, or has EOS elsewhere."""
        eos = self.vocabulary.eos
        answer = as_answer(without_ending(as_text(value, name), eos), name, may_be_blank=may_be_blank)
        if eos in answer:
            raise stop_token_in_answer_error(eos)
        return answer


def join_paragraphs(*paragraphs: str) -> str:
    """Join the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, paragraphs))


def is_made_from(text: str, part: str) -> bool:
    """Return whether `text` was made from the field `part`. It may hold a short word or a number by mere chance."""
    if part == text:
        return True
    is_distinctive = " " in part.strip() or len(part) > _MAX_CHANCE_MATCH
    return is_distinctive and part in text


def pop_context(fields: Fields, usage: FieldUsage) -> str:
    """Take the field `context`, which is a document or a list of passages. Ollama's token ids of that name are left."""
    if is_ids(fields.get("context")):
        return ""
    context = fields.pop("context", "")
    passages = context if isinstance(context, list) else [context]
    if any(isinstance(passage, list | dict) for passage in passages):
        fix = "It must be text, or a list of passages"
        raise usage.field_error("wrong type", f"The field context is {quote(context)}.", "context", fix)
    return join_paragraphs(*(as_text(passage, "context") for passage in passages))


def prepend_system_and_context(prompt: str, fields: Fields, usage: FieldUsage) -> str:
    """For a prompt that is used verbatim, put before it the system text and the context that it does not hold yet."""
    if not fields:
        return prompt
    remaining_fields = dict(fields)
    system = _pop_system_text(remaining_fields, usage)
    context = pop_context(remaining_fields, usage)
    missing = [text for text in (system, context) if not is_made_from(prompt, text)]
    if any(missing) and _TEMPLATED_START.match(prompt):
        return prompt  # Nothing can go before the first special token, so the fields stay and are reported as unused.
    keep_only_fields(fields, remaining_fields)
    return join_paragraphs(*missing, prompt)


def keep_only_fields(fields: Fields, remaining_fields: Fields) -> None:
    """Pop from a record the fields that have been popped from a copy of it."""
    for name in fields.keys() - remaining_fields.keys():
        del fields[name]


def _pop_addition(fields: Fields, name: str, question: str, context: str) -> str:
    """Take a further text field that belongs with the question. Return "" if it would only say something twice.

    Datasets often carry the finished prompt beside its parts. A field that holds the question or the context is such a
    prompt, and is left unused. A field that the question holds already counts as used.
    """
    text = fields.get(name)
    if not isinstance(text, str):
        return ""
    if (question and is_made_from(text, question)) or (context and is_made_from(text, context)):
        return ""
    del fields[name]
    return "" if is_made_from(question, text) else text


def _pop_system_text(fields: Fields, usage: FieldUsage) -> str:
    return read_text(pop_first(fields, *_SYSTEM_FIELDS) or "", "system", usage)


def _add_system_turn(turns: list[Turn], fields: Fields, usage: FieldUsage) -> None:
    """Begin `turns` with the record's system text. If they have a system turn, a field that differs stays unused."""
    if turns and turns[0].role == "system":
        for name in _SYSTEM_FIELDS:
            if fields.get(name) == turns[0].text:
                del fields[name]
    elif system := _pop_system_text(fields, usage):
        turns.insert(0, Turn("system", system))


def _add_context(turns: list[Turn], fields: Fields, usage: FieldUsage) -> None:
    """Put the record's context before the first question of `turns`, unless a turn other than an answer holds it."""
    first_question = next((turn for turn in turns if turn.role == "user"), None)
    if first_question is None or is_empty(fields.get("context")):
        return
    context = pop_context(fields, usage)
    if context and not any(is_made_from(turn.text, context) for turn in turns if turn.role != "assistant"):
        first_question.content = join_paragraphs(context, first_question.text)


def _pop_chat_template_kwargs(fields: Fields) -> TemplateOptions:
    options = fields.pop("chat_template_kwargs", None) or {}
    if isinstance(options, str):
        options = parse_json(options)
    if not isinstance(options, dict):
        raise wrong_type("chat_template_kwargs", options, "an object")
    if reserved := options.keys() & _RESERVED_OPTIONS:
        problem = f"The field chat_template_kwargs sets {min(reserved)}, which is not a variable of the chat template."
        raise BadRecord("wrong type", problem, "Remove that key.")
    return options


def _pop_tools(fields: Fields) -> list[Any]:
    """Take the definitions of the record's tools, from `tools` or else from OpenAI's older `functions`."""
    tools = fields.pop("tools", None)
    if not is_blank(tools):
        return as_list(tools, "tools", "a list")
    functions = fields.pop("functions", None)
    if not is_blank(functions):
        return [as_openai_tool(function) for function in as_list(functions, "functions", "a list")]
    return []
