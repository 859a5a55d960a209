"""The format of a preference record: a prompt, a chosen answer, and one or more rejected answers.

Each answer makes one example, after the prompt, and the chosen one comes first. A reward model scores the example as
a whole. A loss on the answers' tokens needs them marked, which `mark_answers` asks for.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.chat.adapters.messages import holds_messages
from ulysft.data.chat.templated_conversation import stop_token_in_answer_error
from ulysft.data.field_usage import Fields, FieldUsage, is_blank
from ulysft.data.formats.field_names import CONVERSATION_FIELDS, QUESTION_FIELDS
from ulysft.data.formats.pairs.conversations import PairAnswer, build_pair_from_turns
from ulysft.data.formats.prompts import PromptBuilder, prepend_system_and_context
from ulysft.data.raw_examples import RawExample, RawTextExample, RawTokenExample
from ulysft.data.sources.values import as_answer, as_ids, as_text, is_ids, without_ending, wrong_type

_PROMPT_FIELDS = ("prompt", *CONVERSATION_FIELDS, *QUESTION_FIELDS)
# Text in one of these is used verbatim. Text in another prompt field is a question, and gets the chat template.
_VERBATIM_PROMPT_FIELDS = ("prompt", "input")
_ROLE_IN_TRANSCRIPT = re.compile(r"\b(Human|User|USER):|\[INST\]|<\|\w+\|>")


def build_pair(
    prompts: PromptBuilder, fields: Fields, usage: FieldUsage, mark_answers: bool = False
) -> Sequence[RawExample]:
    """Read `chosen` and `rejected`, which may be token ids, text or messages, and the prompt from wherever it is.

    If text or ids come without a prompt, only the end of each answer can be marked. `align_answers` later extends the
    marks back to the token at which the answers part.
    """
    return build_answers(prompts, fields, usage, _pop_answers(fields), mark_answers=mark_answers)


def build_answers(
    prompts: PromptBuilder, fields: Fields, usage: FieldUsage, answers: list[PairAnswer], *, mark_answers: bool
) -> Sequence[RawExample]:
    """Return an example for each of these answers, with the prompt that is among the remaining `fields`."""
    chosen = answers[0].value
    prompt_field = _find_prompt_field(fields)
    if is_ids(chosen):
        return _build_from_ids(fields, prompt_field, answers, mark_answers)

    has_messages = (
        prompt_field in CONVERSATION_FIELDS or holds_messages(fields.get(prompt_field)) or holds_messages(chosen)
    )
    has_question = bool(prompt_field) and prompt_field not in _VERBATIM_PROMPT_FIELDS
    needs_turns = has_messages or has_question or not is_blank(fields.get("history"))
    if needs_turns and not has_messages and prompt_field and _is_transcript_of(fields[prompt_field], chosen):
        # The answers are finished texts that include the question, so the field is left unused.
        prompt_field = ""
        needs_turns = False

    if needs_turns:
        examples = build_pair_from_turns(
            prompts, fields, usage, prompt_field, answers, has_messages=has_messages, mark_answers=mark_answers
        )
    else:
        prompt = prepend_system_and_context(as_text(fields.pop(prompt_field, ""), prompt_field), fields, usage)
        examples = _build_from_text(prompt, answers, prompts.vocabulary.eos, mark_answers)
    return [example.sharing_prefix_with(examples[0].own_text) for example in examples]


def _pop_answers(fields: Fields) -> list[PairAnswer]:
    """Take the chosen answer and then each rejected one."""
    chosen = fields.pop("chosen")
    rejected = fields.pop("rejected")
    is_list_of_answers = isinstance(rejected, list) and not holds_messages(rejected) and not is_ids(rejected)
    rejected_values = rejected if is_list_of_answers else [rejected]
    if not rejected_values:
        raise wrong_type("rejected", rejected, "an answer, or a list of them")
    return [PairAnswer("chosen", chosen), *(PairAnswer("rejected", value) for value in rejected_values)]


def _find_prompt_field(fields: Fields) -> str:
    """Return the name of the field that holds the prompt, or "" if there is none."""
    for name in _PROMPT_FIELDS:
        if not is_blank(fields.get(name)):
            return name
    return "context" if holds_messages(fields.get("context")) else ""  # That is HelpSteer's name for the conversation.


def _is_transcript_of(question: Any, chosen: Any) -> bool:
    """Return whether the chosen text holds the question after a role, as in "Human: Why? Assistant: Because."."""
    before_question, has_question, _ = str(chosen).partition(str(question))
    return bool(has_question and _ROLE_IN_TRANSCRIPT.search(before_question))


def _build_from_ids(
    fields: Fields, prompt_field: str, answers: list[PairAnswer], mark_answers: bool
) -> list[RawTokenExample]:
    prompt = as_ids(fields.pop(prompt_field), prompt_field) if prompt_field in _VERBATIM_PROMPT_FIELDS else None
    examples = []
    for answer in answers:
        ids = as_ids(answer.value, answer.field)
        if prompt is not None:
            ids = np.concatenate([prompt, ids])
        labels = None
        if mark_answers:
            answer_start = len(ids) - 1 if prompt is None else len(prompt)
            labels = ids.astype(np.int64)
            labels[:answer_start] = IGNORE
        examples.append(RawTokenExample(ids, labels))
    return examples


def _build_from_text(prompt: str, answers: list[PairAnswer], eos: str, mark_answers: bool) -> list[RawTextExample]:
    texts = [without_ending(prompt + as_answer(answer.value, answer.field), eos) for answer in answers]
    context = (0, len(prompt))
    if not mark_answers:
        return [RawTextExample(text, [], context) for text in texts]  # These get EOS when they are tokenized.

    examples = []
    for text in texts:
        answer_start = min(len(prompt), len(text)) if prompt else len(text)
        if eos in text[answer_start:]:
            raise stop_token_in_answer_error(eos)
        examples.append(RawTextExample(text + eos, [(answer_start, len(text) + len(eos))], context))
    return examples
