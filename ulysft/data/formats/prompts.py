"""Puts a record's system text, history, context and question before its answer, with a chat template or without."""

from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from ulysft.config.schema import DataSettings
from ulysft.data.chat.conversation import as_tool, stop_inside
from ulysft.data.chat.messages import Turn, alike, as_history, overlap, text_of_parts
from ulysft.data.chat.template import Options
from ulysft.data.chat.turns import Chat
from ulysft.data.field_usage import Fields, FieldUsage, is_blank, is_empty, take
from ulysft.data.raw_examples import MIN_SHARED, RawTextExample, span_of
from ulysft.data.sources.records import BadRecord, parse_json, quote
from ulysft.data.sources.values import as_answer, as_list, as_text, is_ids, without_ending, wrong_type
from ulysft.data.tokenization.vocabulary import Vocabulary

QUESTIONS = ("question", "instruction", "prompt", "query", "input")
# Arguments of `apply_chat_template` itself. Through them a record could bring a template of its own.
_NOT_OPTIONS = {"chat_template", "tokenize", "add_generation_prompt", "continue_final_message", "messages", "self"}
_GAP, _EDGE = "\ue000", 256  # stands for a document, but for so many characters at each end


class Preamble(NamedTuple):
    """What a record puts before each of its examples."""

    turns: list[Turn]  # the system's, and the history
    options: Options
    account: FieldUsage

    def as_context(self) -> "Preamble":
        return self._replace(turns=[replace(turn, learned=False) for turn in self.turns])


class Question(NamedTuple):
    parts: list[str]
    context: str  # what may be trimmed

    @property
    def text(self) -> str:
        return joined(*self.parts)


def joined(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def holds(text: str, part: str) -> bool:
    """Whether a text has been made from a field. A word or a number may be in it by chance."""
    return part == text or ((" " in part.strip() or len(part) > 32) and part in text)


def take_context(fields: Fields, account: FieldUsage) -> str:
    """A document, or a list of passages. Ollama's logs have token ids under that name, which are left."""
    if is_ids(fields.get("context")):
        return ""
    context = fields.pop("context", "")
    passages = context if isinstance(context, list) else [context]
    if any(isinstance(one, list | dict) for one in passages):
        fix = "Make it text, or a list of passages"
        raise account.refusal("wrong type", f"The field context is {quote(context)}.", "context", fix)
    return joined(*(as_text(one, "context") for one in passages))


def take_system(fields: Fields, account: FieldUsage) -> str:
    return text_of_parts(take(fields, "system", "system_prompt") or "", "system", account)


def take_options(fields: Fields) -> Options:
    """The template's variables."""
    options = fields.pop("chat_template_kwargs", None) or {}
    options = parse_json(options) if isinstance(options, str) else options
    if not isinstance(options, dict):
        raise wrong_type("chat_template_kwargs", options, "an object")
    for key in options.keys() & _NOT_OPTIONS:
        hint = "Remove it."
        raise BadRecord("wrong type", f"chat_template_kwargs sets {key}, which is not a template's variable.", hint)
    if not is_blank(tools := fields.pop("tools", None)):
        return options | {"tools": as_list(tools, "tools", "a list")}
    if not is_blank(tools := fields.pop("functions", None)):
        return options | {"tools": [*map(as_tool, as_list(tools, "functions", "a list"))]}
    return options


class Prompts:
    def __init__(self, data: DataSettings, vocabulary: Vocabulary, find_context: bool) -> None:
        self.data, self.vocabulary, self.find_context = data, vocabulary, find_context
        # Of several in a record, the one that data.columns names is the question.
        self.questions = sorted(QUESTIONS, key=lambda name: name not in data.columns or name == "input")

    @cached_property
    def chat(self) -> Chat:
        return Chat(self.vocabulary.chat, whole=self.data.turns == "whole", find_context=self.find_context)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "chat"}

    def preamble(self, fields: Fields, account: FieldUsage, turns: list[Turn] | None = None) -> Preamble:
        """The `turns` that are to follow get the context, and give up their system turn, which wins over a field."""
        if not fields:
            return Preamble([], {}, account)
        before = as_history(fields.pop("history", None), account)
        if turns and turns[0].role == "system":
            first = turns.pop(0)
            before = [first, *before[bool(before) and alike(before[:1], [first]) :]]
        del before[len(before) - overlap(before, turns or []) :]
        _add_context(turns or [], fields, account)
        if before and before[0].role == "system":
            for name in [name for name in ("system", "system_prompt") if fields.get(name) == before[0].text]:
                del fields[name]
        elif system := take_system(fields, account):
            before.insert(0, Turn("system", system))
        options = take_options(fields) if self.vocabulary.template else {}
        if options:
            unread = (name for name in options if name != "tools" and name not in self.vocabulary.chat.source)
            account.leave({name: options[name] for name in unread}, "chat_template_kwargs")
        return Preamble(before, options, account)

    def question(self, fields: Fields, name: str, account: FieldUsage) -> Question:
        """The field `name`, with the record's context and instruction before it and its input after it."""
        context, asked = take_context(fields, account), as_text(fields.pop(name), name)
        if name != "question" and holds(asked, context):
            context = ""

        def beside(other: str) -> str:
            # Sets carry the finished prompt too, and that would say everything twice.
            value = fields.get(other)
            if not isinstance(value, str) or (asked and holds(value, asked)) or (context and holds(value, context)):
                return ""
            return "" if holds(asked, fields.pop(other)) else value

        given = as_text(fields.pop("input", ""), "input") if name == "instruction" else beside("input")
        instruction = beside("instruction")
        if name == "instruction":
            asked = joined(asked, beside("question"), beside("query"))
        if name == "question" and self.data.prompt_marker and not self.vocabulary.template:
            asked = f"{self.data.prompt_marker} {asked}"
        return Question([context, instruction, asked, given], context or given or (asked if name != "question" else ""))

    def exchange(self, preamble: Preamble, question: Question, answer: Turn) -> list[RawTextExample]:
        turns = [*preamble.turns, Turn("user", question.text), answer]
        if self.vocabulary.template:
            found = self.chat.examples(turns, preamble.options, preamble.account, question.context)
            return found if question.context else [draft._replace(context=(0, 0)) for draft in found]
        text, spans = self.marked(turns)
        return [
            RawTextExample(text, spans, span_of(text[: spans[0][0]], question.context) if self.find_context else (0, 0))
        ]

    def marked(self, turns: list[Turn]) -> tuple[str, list[tuple[int, int]]]:
        """With no template, the marker opens an answer and EOS ends it."""
        text, spans, asked = "", [], []
        for turn in turns:
            if turn.calls or turn.thinking or turn.rest or turn.role == "tool":
                raise self.vocabulary.no_template()
            if turn.role != "assistant":
                asked.append(turn.text)
                continue
            text += joined(*asked, self.data.marker or DataSettings().marker or "")
            start, asked = len(text), []
            text += " " + self.bare_answer(turn.text, "answer") + self.vocabulary.eos
            spans += [(start, len(text))] * turn.learned
        return text, spans

    def bare_answer(self, value: Any, name: str) -> str:
        eos = self.vocabulary.eos
        answer = as_answer(without_ending(as_text(value, name), eos), name)
        if eos in answer:
            raise stop_inside(eos)
        return answer

    def about(self, preamble: Preamble, context: str, pairs: list[tuple[Fields, Turn]]) -> list[RawTextExample]:
        """An example for each question about one document, given as its fields and its answer.

        Only the first is written in full. If that shows that the template merely copies the document, the others are
        written with a gap in its place, and take it from the first.
        """
        preamble = preamble.as_context() if len(pairs) > 1 else preamble
        questions = [
            (self.question(fields, "question", preamble.account).parts[1:], answer) for fields, answer in pairs
        ]

        def write(number: int, document: str, account: FieldUsage = preamble.account) -> list[RawTextExample]:
            parts, answer = questions[number]
            return self.exchange(preamble._replace(account=account), Question([document, *parts], document), answer)

        first = write(0, context)
        if len(pairs) == 1:
            return first
        (full,) = first
        short, head, removed = context[:_EDGE] + _GAP + context[-_EDGE:], "", 0
        if len(context) > 2 * MIN_SHARED:
            unreported = FieldUsage(preamble.account.ignored, began_in_format_1=preamble.account.began_in_format_1)
            before, _, after = write(0, short, unreported)[0].own.partition(_GAP)
            if after and full.own.startswith(before) and full.own.endswith(after):
                head, removed = before + _GAP, len(full.own) - len(before) - len(after) - 1
        drafts = [full.on(full.own)]
        for number in range(1, len(pairs)):
            if head and (draft := write(number, short)[0]).own.startswith(head):
                answers = [(start + removed, stop + removed) for start, stop in draft.answers or ()]
                own, kept = draft.own[len(head) :], len(head) + removed
                drafts.append(full._replace(own=own, answers=answers, base=full.own, kept=kept))
            else:
                drafts.append(write(number, context)[0].on(full.own))
        return drafts


def _add_context(turns: list[Turn], fields: Fields, account: FieldUsage) -> None:
    """The record's context goes before the first question among `turns`, unless a turn that is no answer holds it."""
    first = next((turn for turn in turns if turn.role == "user"), None)
    if first is None or is_empty(fields.get("context")):
        return
    context = take_context(fields, account)
    if context and not any(holds(turn.text, context) for turn in turns if turn.role != "assistant"):
        first.content = joined(context, first.text)
