"""Tokenizes one record at a time with the code of training, and records what each of its prompts says as text."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple, cast

from ulysft.data.cache.encoder import Encoder
from ulysft.data.cache.source_parser import GoodRecord, SourceParser
from ulysft.data.chat.conversation import Turn, as_unlearned
from ulysft.data.chat.examples import ChatExampleBuilder
from ulysft.data.chat.renderer import TemplateOptions
from ulysft.data.field_usage import Fields, FieldUsage
from ulysft.data.formats.generation.placeholders import PLACEHOLDER, without_placeholder
from ulysft.data.formats.prompts import Preamble, PromptBuilder, Question
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.records import BadRecord, Record


class TextPrompt(NamedTuple):
    """What precedes an answer, before any chat template is applied."""

    turns: list[Turn]
    question: Question | None  # If the last turn was made from a record's fields, it is here and not in `turns`.
    options: TemplateOptions


class _RecordedPrompts:
    """The prompts of one record, in the order of its answers."""

    def __init__(self) -> None:
        self.prompts: list[TextPrompt] = []
        self.answers: list[Turn] = []  # The answers to the questions that have been recorded.

    def add_learned_turns(self, turns: list[Turn], options: TemplateOptions) -> None:
        for index, turn in enumerate(turns):
            if turn.role == "assistant" and turn.learned:
                self.prompts.append(TextPrompt(turns[:index], None, options))


class _RecordingChatBuilder(ChatExampleBuilder):
    recorded: _RecordedPrompts

    def build_examples(
        self, turns: list[Turn], options: TemplateOptions, usage: FieldUsage, trimmable_text: str = ""
    ) -> list[RawTextExample]:
        if turns[-1].text == PLACEHOLDER:  # The earlier answers are only the history of the one that is wanted.
            turns = [*as_unlearned(turns[:-1]), turns[-1]]
        if not self.recorded.prompts:  # Otherwise this is a question that is recorded already, or a rejected answer.
            self.recorded.add_learned_turns(turns, options)
        return super().build_examples(turns, options, usage, trimmable_text)


class _RecordingPromptBuilder(PromptBuilder):
    recorded: _RecordedPrompts

    @cached_property
    def chat(self) -> ChatExampleBuilder:
        as_written = self.data.turns == "whole"
        chat = _RecordingChatBuilder(
            self.vocabulary.chat_template, as_written=as_written, find_context=self.find_context
        )
        chat.recorded = self.recorded
        return chat

    def build_exchange(
        self, preamble: Preamble, question: Question, answer: Turn, usage: FieldUsage
    ) -> list[RawTextExample]:
        recorded = self.recorded
        if answer.text == PLACEHOLDER:
            preamble = preamble.unlearned()
        # The questions of a list may each be built twice, and all but the first get an abridged document.
        if not recorded.answers or recorded.answers[-1] is not answer:
            first_question = recorded.prompts[-1].question if recorded.answers else None
            context = first_question.context if first_question else question.context
            recorded.answers.append(answer)
            recorded.add_learned_turns(preamble.turns, preamble.options)
            recorded.prompts.append(TextPrompt(preamble.turns, question._replace(context=context), preamble.options))
        return super().build_exchange(preamble, question, answer, usage)


class PromptParser(SourceParser):
    """Parses records that `flatten` has returned. An answer that is a placeholder is reduced to its stop token."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        plain = self.record_parser.prompts
        builder = _RecordingPromptBuilder(plain.data, plain.vocabulary, plain.find_context)
        builder.recorded = self._recorded = _RecordedPrompts()
        self.record_parser.prompts = builder

    @property
    def text_prompts(self) -> list[TextPrompt]:
        """The prompts of the latest record. There are none if it is used verbatim."""
        return self._recorded.prompts

    def flatten(self, record: Record) -> list[Fields]:
        """Return the records that one record of a file stands for, after any transform. This may raise BadRecord."""
        return [fields for _, fields in super()._flat_records(record)]

    def _flat_records(self, record: Record) -> list[tuple[Fields, Fields]]:
        fields = self._as_fields(record.data)
        return [(fields, fields)]

    def parse(self, record: Record, file: SourceFile) -> Iterator[GoodRecord | BadRecord]:
        self._recorded.prompts, self._recorded.answers = [], []
        for outcome in super().parse(record, file):
            yield outcome if isinstance(outcome, BadRecord) else self._without_placeholders(outcome)

    def _without_placeholders(self, good: GoodRecord) -> GoodRecord | BadRecord:
        try:
            examples = [without_placeholder(raw, self.record_parser.prompts) for raw in good.parsed.raw_examples]
        except BadRecord as fault:
            return fault
        return good._replace(parsed=good.parsed._replace(raw_examples=examples))


class PromptEncoder(Encoder):
    """Takes one flat record at a time, so that its parser's `text_prompts` belong to the chunk that it returns."""

    parser_class = PromptParser

    def parser_of(self, record: Record) -> PromptParser:
        return cast(PromptParser, self.parsers[record.file])
