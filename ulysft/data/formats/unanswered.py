"""The formats of records that hold a prompt, whose answers a run samples.

Each becomes an example with the shortest possible answer: just the token that ends it. So the example's unsupervised
tokens are the prompt, exactly as it would precede an answer in any other task.
"""

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.chat.adapters.messages import holds_messages, read_turns
from ulysft.data.chat.conversation import Turn, as_unlearned
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name, is_blank
from ulysft.data.formats.field_names import CONVERSATION_FIELDS
from ulysft.data.formats.prompts import PromptBuilder, prepend_system_and_context
from ulysft.data.formats.token_ids import build_labeled_ids
from ulysft.data.raw_examples import RawTextExample, RawTokenExample
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import as_text

_PLACEHOLDER_ANSWER = "Answer"


def build_prompt_ids(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTokenExample]:
    """Read a prompt's token ids. If they have labels, the prompt ends before the first supervised token."""
    (example,) = build_labeled_ids(prompts, fields, usage)
    ids = example.ids
    if example.labels is not None and (example.labels != IGNORE).any():
        ids = ids[: np.argmax(example.labels != IGNORE)]
    return [as_prompt_ids(ids, prompts)]


def as_prompt_ids(ids: np.ndarray, prompts: PromptBuilder) -> RawTokenExample:
    """Return the example whose prompt is these token ids."""
    if not len(ids):
        raise _empty_prompt_error()
    eos_id = prompts.vocabulary.eos_id
    if eos_id is None:
        problem = "The model has no EOS token with which to end an answer."
        raise BadRecord("no stop token", problem, "Set eos_token_id in model.config.")
    ids = np.append(ids.astype(np.int64), eos_id)
    labels = np.full_like(ids, IGNORE)
    labels[-1] = eos_id
    return RawTokenExample(ids, labels)


def build_prompt(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read `prompt`. Messages go through the chat template, and text is used verbatim."""
    value = fields.pop("prompt")
    if holds_messages(value):
        return _build_from_turns(prompts, read_turns(value, "prompt", usage), fields, usage)
    if is_blank(value):
        raise _empty_prompt_error()
    prompt = prepend_system_and_context(as_text(value, "prompt"), fields, usage)
    text = prompt + prompts.vocabulary.eos
    return [RawTextExample(text, answers=[(len(prompt), len(text))], context=(0, len(prompt)))]


def build_conversation_prompt(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a list of messages. If it ends with an answer, the prompt is what precedes that."""
    name = first_field_name(fields, CONVERSATION_FIELDS)
    turns = read_turns(fields.pop(name), name, usage)
    while turns and turns[-1].role == "assistant":
        turns.pop()
    return _build_from_turns(prompts, turns, fields, usage)


def build_question_prompt(prompts: PromptBuilder, fields: Fields, usage: FieldUsage) -> list[RawTextExample]:
    """Read a question, with its context if it has one."""
    name = first_field_name(fields, prompts.question_fields)
    if holds_messages(fields[name]):
        return _build_from_turns(prompts, read_turns(fields.pop(name), name, usage), fields, usage)
    question = prompts.pop_question(fields, name, usage)
    if not question.text.strip():
        raise _empty_prompt_error()
    preamble = prompts.pop_preamble(fields, usage).unlearned()
    examples = prompts.build_exchange(preamble, question, Turn("assistant", _PLACEHOLDER_ANSWER), usage)
    return [without_last_answer(examples[-1], prompts)]


def _build_from_turns(
    prompts: PromptBuilder, turns: list[Turn], fields: Fields, usage: FieldUsage
) -> list[RawTextExample]:
    if all(turn.role == "system" for turn in turns):
        raise _empty_prompt_error()
    if turns[-1].role == "assistant":
        problem = "The prompt ends with the assistant's turn, so there is nothing to answer."
        raise BadRecord("nothing supervised", problem, "End the prompt with the user's turn, or with a tool's result.")
    turns = as_unlearned(turns)
    preamble = prompts.pop_preamble(fields, usage, turns).unlearned()
    conversation = [*preamble.turns, *turns, Turn("assistant", _PLACEHOLDER_ANSWER)]
    return [without_last_answer(prompts.chat.build_examples(conversation, preamble.options, usage)[-1], prompts)]


def without_last_answer(example: RawTextExample, prompts: PromptBuilder) -> RawTextExample:
    """Reduce the example's last answer to the token that ends it. Its earlier answers become part of the prompt."""
    assert example.answers
    start, stop = example.answers[-1]
    vocabulary, text = prompts.vocabulary, example.text
    stop_token = vocabulary.chat_template.trailing_special_token(text[:stop]) if example.templated else vocabulary.eos
    answer = (start, start + len(stop_token))
    return RawTextExample(text[:start] + stop_token, [answer], example.context, example.templated)


def _empty_prompt_error() -> BadRecord:
    return BadRecord("empty prompt", "The prompt is empty.", "Add a prompt, or remove the record.")
