"""Builds the examples of a preference record whose prompt and answers are turns of a conversation.

Datasets have the prompt in a separate field, or repeat it at the start of the answers' messages, or do both. Some
repeat it on one side alone. Each answer must come to follow the same prompt, exactly once.
"""

from copy import deepcopy
from typing import Any, NamedTuple

from ulysft.data.chat.adapters.messages import holds_messages, read_text_or_turns, read_turns
from ulysft.data.chat.conversation import Turn, as_unlearned, count_repeated_turns, join_turns, same_turns
from ulysft.data.chat.renderer import TemplateOptions
from ulysft.data.field_usage import Fields, FieldUsage, first_field_name, is_blank
from ulysft.data.formats.field_names import CONVERSATION_FIELDS
from ulysft.data.formats.prompts import PromptBuilder, keep_only_fields
from ulysft.data.raw_examples import RawTextExample, count_common_characters, find_span
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import as_answer, without_ending


class PairAnswer(NamedTuple):
    """One answer of a preference record, as the record has it."""

    field: str  # The field that it is in, such as "chosen" or "rejected".
    value: Any


def build_pair_from_turns(
    prompts: PromptBuilder,
    fields: Fields,
    usage: FieldUsage,
    prompt_field: str,
    answers: list[PairAnswer],
    *,
    has_messages: bool,
    mark_answers: bool,
) -> list[RawTextExample]:
    """Return an example for each answer. A record that `has_messages` needs a chat template; others can do without."""
    replies = _read_replies(answers, usage)
    repeated_prompt = _prompt_inside_replies(replies)
    prompt = _pop_prompt_turns(prompts, fields, usage, prompt_field, replies[0], repeated_prompt)

    conversations = []
    for reply in replies:
        if reply[0].role == "assistant":
            reply = deepcopy(repeated_prompt) + reply
        turns = join_turns(deepcopy(prompt), reply)
        # Each conversation needs the same fields, and gets its own copy of the prompt's turns to put them into.
        remaining_fields = dict(fields)
        preamble = prompts.pop_preamble(remaining_fields, usage, turns)
        conversations.append([*preamble.turns, *turns])
    keep_only_fields(fields, remaining_fields)

    options = preamble.options
    if mark_answers:
        conversations = _with_prompt_unlearned(conversations, replies)
        if prompts.vocabulary.template_source:
            options = prompts.chat.common_options(conversations, options, usage)

    examples = []
    for answer, turns in zip(answers, conversations, strict=True):
        if not has_messages and not prompts.vocabulary.template_source:
            examples.append(_build_without_template(prompts, turns, prompt, mark_answers))
        elif mark_answers:
            examples.append(_build_marked_example(prompts, turns, options, usage, answer.field))
        else:
            examples.append(prompts.chat.build_scored_example(turns, options, usage))
    if mark_answers:
        _require_same_rendered_prompt(examples)
    return examples


def _read_replies(answers: list[PairAnswer], usage: FieldUsage) -> list[list[Turn]]:
    """Return the turns of each answer, which may begin with the prompt. Raise BadRecord for an empty answer."""
    replies = [read_text_or_turns(answer.value, answer.field, "assistant", usage) for answer in answers]
    for answer, reply in zip(answers, replies, strict=True):
        if len(reply) == 1 and not reply[0].tool_calls and not reply[0].thinking:
            as_answer(reply[0].text, answer.field)
    return replies


def _prompt_inside_replies(replies: list[list[Turn]]) -> list[Turn]:
    """Return the turns up to the last question, from the first reply that does not begin with the assistant's turn."""
    reply = next((reply for reply in replies if reply[0].role != "assistant"), [])
    length = max((count for count, turn in enumerate(reply, 1) if turn.role == "user"), default=0)
    return reply[:length]


def _pop_prompt_turns(
    prompts: PromptBuilder,
    fields: Fields,
    usage: FieldUsage,
    name: str,
    chosen: list[Turn],
    repeated_prompt: list[Turn],
) -> list[Turn]:
    """Take the prompt from the field `name`. If it contradicts the prompt that the replies repeat, it stays unused."""
    if not name:
        return []
    value = fields[name]
    if name not in CONVERSATION_FIELDS and not holds_messages(value):
        if not repeated_prompt:
            return [Turn("user", prompts.pop_question(fields, name, usage).text)]
        if any(str(value).strip() in turn.text for turn in repeated_prompt):
            del fields[name]
        return []

    turns = read_turns([value] if isinstance(value, dict) else value, name, usage)
    if name in CONVERSATION_FIELDS and same_turns(turns[-len(chosen) :], chosen):
        del turns[-len(chosen) :]  # The dataset keeps the chosen answer there for supervised training.
    if _begin_alike_but_differ(turns, repeated_prompt):
        return []
    del fields[name]
    if repeated_prompt or name not in CONVERSATION_FIELDS or not turns:
        return turns

    question_field = first_field_name(fields, prompts.question_fields)
    if turns[-1].role != "user" and not is_blank(fields.get(question_field)):
        turns.append(Turn("user", prompts.pop_question(fields, question_field, usage).text))
    if turns[-1].role == "assistant":
        problem = f"The field {name} ends with an answer that is not the chosen one."
        raise BadRecord(
            "no known shape", problem, "End that field with the turn that chosen and rejected both reply to."
        )
    return turns


def _begin_alike_but_differ(prompt: list[Turn], repeated_prompt: list[Turn]) -> bool:
    """Return whether two prompts are versions of one conversation that cannot be joined. System turns do not count."""
    prompt = [turn for turn in prompt if turn.role != "system"]
    repeated_prompt = [turn for turn in repeated_prompt if turn.role != "system"]
    begin_alike = bool(prompt) and same_turns(prompt[:1], repeated_prompt[:1])
    return begin_alike and not count_repeated_turns(prompt, repeated_prompt)


def _with_prompt_unlearned(conversations: list[list[Turn]], replies: list[list[Turn]]) -> list[list[Turn]]:
    """Mark the prompt's turns as not learned. Where the replies repeat the prompt, it is what they all begin with."""
    max_length = min(len(turns) - 1 for turns in conversations)
    for turns, reply in zip(conversations, replies, strict=True):
        if reply[0].role == "assistant":  # All of this reply is answer.
            max_length = min(max_length, len(turns) - len(reply))
    prompt_length = 0
    while prompt_length < max_length and _all_identical([turns[prompt_length] for turns in conversations]):
        prompt_length += 1

    if any(turns[prompt_length].role != "assistant" for turns in conversations):
        problem = (
            f"The conversations in chosen and rejected first differ at turn {prompt_length + 1}, which is not an "
            "assistant turn in both."
        )
        raise BadRecord(
            "different prompts",
            problem,
            "Both must have the same turns before the answer, and must end with the answer.",
        )
    return [as_unlearned(turns[:prompt_length]) + turns[prompt_length:] for turns in conversations]


def _all_identical(turns: list[Turn]) -> bool:
    first, *others = turns
    return all(other.repeats(first) and other.thinking == first.thinking for other in others)


def _build_without_template(
    prompts: PromptBuilder, turns: list[Turn], prompt: list[Turn], mark_answers: bool
) -> RawTextExample:
    text, spans = prompts.render_with_markers(turns)
    if not mark_answers:
        text = without_ending(text, prompts.vocabulary.eos)  # A scored example gets EOS when it is tokenized.
        spans = []
    return RawTextExample(text, spans, context=find_span(text, prompt[0].text if prompt else ""))


def _build_marked_example(
    prompts: PromptBuilder, turns: list[Turn], options: TemplateOptions, usage: FieldUsage, answer_field: str
) -> RawTextExample:
    examples = prompts.chat.build_examples(turns, options, usage)
    if len(examples) > 1:
        problem = f"The {answer_field} answer has several turns, and the chat template rewrites the earlier ones."
        raise BadRecord("rewritten turns", problem, "Move the earlier turns into the prompt, or set data.turns=whole.")
    return examples[0]


def _require_same_rendered_prompt(examples: list[RawTextExample]) -> None:
    """Raise BadRecord unless all examples have the same text up to where the first of their answers begins."""
    chosen_text = examples[0].text
    prompt_length = min(example.answers[0][0] for example in examples if example.answers)
    common_length = min(count_common_characters(example.text, chosen_text, prompt_length) for example in examples)
    if common_length < prompt_length:
        problem = f"The prompts of chosen and rejected differ at {quote(chosen_text[common_length:prompt_length], 30)}."
        raise BadRecord("different prompts", problem, "Both must have the same turns before the answer.")
