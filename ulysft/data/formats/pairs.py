"""A preference record: its prompt, wherever the record has that, before the chosen answer and each rejected one."""

import re
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np

from ulysft.batch import IGNORE
from ulysft.data.chat.conversation import stop_inside
from ulysft.data.chat.messages import Turn, alike, as_turns, continued, is_turns, overlap, text_or_turns
from ulysft.data.field_usage import Fields, FieldUsage, first_named, is_blank
from ulysft.data.formats.prompts import QUESTIONS, Prompts, holds, joined, take_context, take_system
from ulysft.data.raw_examples import RawExample, RawTextExample, RawTokenExample, common_start, span_of
from ulysft.data.sources.records import BadRecord, quote
from ulysft.data.sources.values import as_answer, as_ids, as_text, is_ids, without_ending, wrong_type

CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", *CONVERSATIONS, *QUESTIONS)
_TEMPLATED = re.compile(r"\s*(<[|\uff5c]|<s>|<bos>|<start_of_turn>|\[INST\])")
_ROLE = re.compile(r"\b(Human|User|USER):|\[INST\]|<\|\w+\|>")

Answers = list[tuple[str, Any]]


def preference(prompts: Prompts, fields: Fields, account: FieldUsage, marks: bool = False) -> Sequence[RawExample]:
    """With `marks`, the answers are marked. With no prompt only their ends are, and `align_answers` finds the rest."""
    chosen, rejected = fields.pop("chosen"), fields.pop("rejected")
    several = isinstance(rejected, list) and not is_turns(rejected) and not is_ids(rejected)
    answers = [("chosen", chosen), *(("rejected", one) for one in (rejected if several else [rejected]))]
    if len(answers) < 2:
        raise wrong_type("rejected", rejected, "an answer, or a list of them")
    if is_turns(fields.get("context")) and all(is_blank(fields.get(name)) for name in _PROMPTS):
        name = "context"  # as HelpSteer calls the conversation
    else:
        name = next((name for name in _PROMPTS if not is_blank(fields.get(name))), "")
    if is_ids(chosen):
        before = [as_ids(fields.pop(name), name)] if name in ("prompt", "input") else []
        return [_from_ids(before, as_ids(answer, name), marks) for name, answer in answers]
    conversation = name in CONVERSATIONS or is_turns(fields.get(name)) or is_turns(chosen)
    formatted = name not in ("prompt", "input", "") or not is_blank(fields.get("history"))
    if name and not conversation and formatted and _is_transcript_of(fields[name], chosen):
        name, formatted = "", False
    if conversation or formatted:
        drafts = _as_turns(prompts, fields, account, name, answers, conversation, marks)
    else:
        prompt = with_preamble(as_text(fields.pop(name, ""), name), fields, account)
        texts = [without_ending(prompt + as_answer(answer, name), prompts.vocabulary.eos) for name, answer in answers]
        drafts = [RawTextExample(text, [], (0, len(prompt))) for text in texts]
        if marks:
            eos = prompts.vocabulary.eos
            drafts = [_marked(draft, len(draft.own[: len(prompt) or None]), eos) for draft in drafts]
    return [draft.on(drafts[0].own) for draft in drafts]


def _from_ids(before: list[np.ndarray], answer: np.ndarray, marks: bool) -> RawTokenExample:
    ids = np.concatenate([*before, answer])
    first = len(before[0]) if before else len(ids) - 1
    return RawTokenExample(ids, np.where(np.arange(len(ids)) < first, IGNORE, ids.astype(np.int64)) if marks else None)


def _marked(draft: RawTextExample, start: int, eos: str) -> RawTextExample:
    if eos in draft.own[start:]:
        raise stop_inside(eos)
    return draft._replace(own=draft.own + eos, answers=[(start, len(draft.own) + len(eos))])


def _is_transcript_of(question: Any, chosen: Any) -> bool:
    before, asked, _ = str(chosen).partition(str(question))
    return bool(asked and _ROLE.search(before))


def with_preamble(prompt: str, fields: Fields, account: FieldUsage) -> str:
    """A prompt that no template formats, after the system text and the context that it does not hold already."""
    if not fields:
        return prompt
    rest = dict(fields)
    parts = [part for part in (take_system(rest, account), take_context(rest, account)) if not holds(prompt, part)]
    if any(parts) and _TEMPLATED.match(prompt):  # they cannot go before its first special token, and stay unused
        return prompt
    _keep_only(fields, rest)
    return joined(*parts, prompt)


def _keep_only(fields: Fields, rest: Fields) -> None:
    for taken in fields.keys() - rest.keys():
        del fields[taken]


def _as_turns(
    prompts: Prompts, fields: Fields, account: FieldUsage, name: str, answers: Answers, conversation: bool, marks: bool
) -> list[RawTextExample]:
    replies = [text_or_turns(answer, side, "assistant", account) for side, answer in answers]
    for (side, _), reply in zip(answers, replies, strict=True):
        if not (reply[-1].calls or reply[-1].thinking or len(reply) > 1):
            as_answer(reply[-1].text, side)
    # Many sets repeat the prompt in the answers' turns, and some in those of one side alone.
    whole = next((reply for reply in replies if reply[0].role != "assistant"), [])
    own = whole[: max((at for at, turn in enumerate(whole, 1) if turn.role == "user"), default=0)]
    asked = _prompt_turns(prompts, fields, account, name, replies[0], own)
    talks, rest = [], fields
    for reply in replies:
        turns, rest = (
            continued(deepcopy(asked), deepcopy(own) + reply if reply[0].role == "assistant" else reply),
            {**fields},
        )
        preamble = prompts.preamble(rest, account, turns)
        talks.append([*preamble.turns, *turns])
    _keep_only(fields, rest)
    options = preamble.options
    if marks:
        talks = _learning_answers(talks, replies)
        options = prompts.chat.options_for_all(talks, options, account) if prompts.vocabulary.template else options

    def draft(side: str, turns: list[Turn]) -> RawTextExample:
        if not (conversation or prompts.vocabulary.template):
            text, spans = prompts.marked(turns)
            text = text if marks else without_ending(text, prompts.vocabulary.eos)
            return RawTextExample(text, spans if marks else [], span_of(text, asked[0].text if asked else ""))
        if not marks:
            return prompts.chat.scored(turns, options, account)
        whole, *more = prompts.chat.examples(turns, options, account)
        if more:
            problem = f"The {side} answer has several turns, and the chat template rewrites the earlier ones."
            raise BadRecord("rewritten turns", problem, "Move those into the prompt, or set data.turns=whole.")
        return whole

    drafts = [draft(side, turns) for (side, _), turns in zip(answers, talks, strict=True)]
    if marks:
        _require_one_prompt(drafts)
    return drafts


def _require_one_prompt(drafts: list[RawTextExample]) -> None:
    end = min(draft.answers[0][0] for draft in drafts if draft.answers)
    if (same := min(common_start(draft.text, drafts[0].text, end) for draft in drafts)) < end:
        problem = f"The prompts of chosen and rejected differ at {quote(drafts[0].text[same:end], 30)}."
        raise BadRecord("different prompts", problem, "Give both the same turns before the answer.")


def _learning_answers(talks: list[list[Turn]], replies: list[list[Turn]]) -> list[list[Turn]]:
    """The prompt's turns are not scored. Where the answers repeat it, it is what they all begin with."""
    given = (
        len(turns) - len(reply) for turns, reply in zip(talks, replies, strict=True) if reply[0].role == "assistant"
    )
    most = min(*given, *(len(turns) - 1 for turns in talks))
    columns = enumerate(zip(*(turns[:most] for turns in talks), strict=True))
    start = next((at for at, (one, *others) in columns if not all(_same(one, other) for other in others)), most)
    if any(turns[start].role != "assistant" for turns in talks):
        problem = f"The conversations of chosen and rejected part at turn {start + 1}, which is not an answer in both."
        raise BadRecord("different prompts", problem, "Give both the same turns before the answer, and end them there.")
    return [[*(replace(turn, learned=False) for turn in turns[:start]), *turns[start:]] for turns in talks]


def _same(one: Turn, other: Turn) -> bool:
    return alike([one], [other]) and one.thinking == other.thinking


def _prompt_turns(
    prompts: Prompts, fields: Fields, account: FieldUsage, name: str, chosen: list[Turn], own: list[Turn]
) -> list[Turn]:
    """From the field `name`. `own` is the prompt that the answers bring; a field that contradicts it stays unused."""
    if not name:
        return []
    value = fields[name]
    if name not in CONVERSATIONS and not is_turns(value):
        if not own:
            return [Turn("user", prompts.question(fields, name, account).text)]
        if any(str(value).strip() in turn.text for turn in own):
            del fields[name]
        return []
    turns = as_turns([value] if isinstance(value, dict) else value, name, account)
    if name in CONVERSATIONS and alike(turns[-len(chosen) :], chosen):  # kept for supervised training
        del turns[-len(chosen) :]
    spoken, own_spoken = ([turn for turn in some if turn.role != "system"] for some in (turns, own))
    if spoken and alike(spoken[:1], own_spoken[:1]) and not overlap(spoken, own_spoken):
        return []
    del fields[name]
    if own or name not in CONVERSATIONS or not turns:
        return turns
    if turns[-1].role != "user" and not is_blank(fields.get(question := first_named(fields, prompts.questions))):
        turns.append(Turn("user", prompts.question(fields, question, account).text))
    if turns[-1].role == "assistant":
        problem = f"The field {name} ends with an answer that is not the chosen one."
        raise BadRecord("no known shape", problem, "End it with the turn that chosen and rejected answer.")
    return turns
