"""The formats of records that a score head reads as a whole, each as one example.

A record with an answer gives the same tokens as it would as the chosen answer of a pair. So a reward model scores what
it was trained on.
"""

from collections.abc import Sequence

from ulysft.data.chat.adapters.messages import holds_messages
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name
from ulysft.data.formats.field_names import ANSWER_FIELDS, CONVERSATION_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.pairs.conversations import PairAnswer
from ulysft.data.formats.pairs.records import build_answers
from ulysft.data.formats.prompts import PromptBuilder, is_made_from, join_paragraphs, prepend_system_and_context
from ulysft.data.formats.token_ids import build_labeled_ids
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import as_text


def build_scored_ids(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> Sequence[RawExample]:
    """Read token ids. Any labels and loss masks mean nothing to a score head."""
    (example,) = build_labeled_ids(prompts, fields, usage)
    return [example._replace(labels=None)]


def build_scored_conversation(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> Sequence[RawExample]:
    return _build_from(first_field_name(fields, CONVERSATION_FIELDS), prompts, fields, usage)


def build_scored_answer(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> Sequence[RawExample]:
    """Read an answer, after its prompt or its question. A `text` is their document, unless it was made from them."""
    question = fields[first_field_name(fields, QUESTION_FIELDS)]
    if (
        isinstance(fields.get("text"), str)
        and "context" not in fields
        and not is_made_from(fields["text"], str(question))
    ):
        fields["context"] = fields.pop("text")
    return _build_from(first_field_name(fields, ANSWER_FIELDS), prompts, fields, usage)


def build_scored_text(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> Sequence[RawExample]:
    """Join a record's system text, context, text and question as paragraphs, without a chat template."""
    question_field = first_field_name(fields, QUESTION_FIELDS)
    if question_field and holds_messages(fields[question_field]):
        return _build_from(question_field, prompts, fields, usage)
    document = prepend_system_and_context(as_text(fields.pop("text", ""), "text"), fields, usage)
    question = prompts.pop_question(fields, question_field, usage).text if question_field else ""
    text = join_paragraphs(document, question)
    if not text.strip():
        raise BadRecord("empty text", "The record's text is empty.", "Fill it in, or remove the record.")
    return [RawTextExample(text, answers=[], context=(0, len(document or text)))]


def _build_from(name: str, prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> Sequence[RawExample]:
    return build_answers(prompts, fields, usage, [PairAnswer(name, fields.pop(name))], mark_answers=False)
