"""A preference record: its prompt, wherever the record has that, before the chosen answer and each rejected one."""

from collections.abc import Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from ulysft.data.examples.drafts import Draft, TextDraft, TokenDraft, span_of
from ulysft.data.examples.fields import Account, Fields, is_blank, is_empty
from ulysft.data.examples.messages import Turn, as_turns, is_turns, text_or_turns
from ulysft.data.examples.prompts import QUESTIONS, Prompts, joined, take_context, take_system, with_context
from ulysft.data.sources.records import BadRecord
from ulysft.data.sources.values import as_answer, as_ids, as_text, is_ids, without_ending, wrong_type

CONVERSATIONS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", *CONVERSATIONS, *QUESTIONS)

Answers = list[tuple[str, Any]]


def preference(prompts: Prompts, fields: Fields, account: Account) -> Sequence[Draft]:
    chosen, rejected = fields.pop("chosen"), fields.pop("rejected")
    several = isinstance(rejected, list) and not is_turns(rejected) and not is_ids(rejected)
    answers = [("chosen", chosen), *(("rejected", one) for one in (rejected if several else [rejected]))]
    if len(answers) < 2:
        raise wrong_type("rejected", rejected, "an answer, or a list of them")
    name = next((name for name in _PROMPTS if not is_blank(fields.get(name))), "")
    if is_ids(chosen):
        before = [as_ids(fields.pop(name), name)] if name in ("prompt", "input") else []
        return [TokenDraft(np.concatenate([*before, as_ids(answer, name)])) for name, answer in answers]
    conversation = name in CONVERSATIONS or is_turns(fields.get(name)) or is_turns(chosen)
    if conversation or name not in ("prompt", "input", "") or not is_blank(fields.get("history")):
        drafts = _as_turns(prompts, fields, account, name, answers, conversation)
    else:
        prompt = with_preamble(as_text(fields.pop(name, ""), name), fields)
        texts = [without_ending(prompt + as_answer(answer, name), prompts.vocabulary.eos) for name, answer in answers]
        drafts = [TextDraft(text, [], (0, len(prompt))) for text in texts]
    return [draft.on(drafts[0].own) for draft in drafts]


def with_preamble(prompt: str, fields: Fields) -> str:
    """A prompt that no template formats, after the system text and the context that it does not hold already."""
    if not fields:
        return prompt
    return joined(*(part for part in (take_system(fields), take_context(fields)) if part not in prompt), prompt)


def _as_turns(
    prompts: Prompts, fields: Fields, account: Account, name: str, answers: Answers, conversation: bool
) -> list[TextDraft]:
    replies = [text_or_turns(answer, side, "assistant", account) for side, answer in answers]
    for (side, _), reply in zip(answers, replies, strict=True):
        if not (reply[-1].calls or reply[-1].thinking or len(reply) > 1):
            as_answer(reply[-1].text, side)
    # Many sets repeat the prompt as the first turns of both answers.
    whole = [reply[0].role != "assistant" for reply in replies]
    if all(whole) and isinstance(text := fields.get(name), str) and name not in CONVERSATIONS:
        asked = []
        if all(any(text.strip() in turn.text for turn in reply) for reply in replies):
            del fields[name]
    else:
        asked = _prompt_turns(prompts, fields, account, name, replies[0])
    drafts, left = [], fields
    for reply in replies:
        turns, left = reply if reply[: len(asked)] == asked else deepcopy(asked) + reply, dict(fields)
        preamble = prompts.preamble(left, account, with_context(turns, left))
        turns = [*preamble.turns, *turns]
        if conversation or prompts.vocabulary.template:
            drafts.append(prompts.chat.scored(turns, preamble.options, account))
        else:
            text = without_ending(prompts.marked(turns)[0], prompts.vocabulary.eos)
            drafts.append(TextDraft(text, [], span_of(text, asked[0].text if asked else "")))
    for taken in fields.keys() - left.keys():
        del fields[taken]
    return drafts


def _prompt_turns(prompts: Prompts, fields: Fields, account: Account, name: str, chosen: list[Turn]) -> list[Turn]:
    if not name:
        return []
    if name not in CONVERSATIONS and not is_turns(fields[name]):
        return [Turn("user", prompts.question(fields, name).text)]
    value = fields.pop(name)
    turns = as_turns([value] if isinstance(value, dict) else value, name, account)
    if name not in CONVERSATIONS:
        return turns
    if len(turns) > len(chosen) and turns[-len(chosen) :] == chosen:  # kept for supervised training
        del turns[-len(chosen) :]
    elif turns == chosen:
        return []
    if turns[-1].role != "user" and (question := next((one for one in QUESTIONS if not is_empty(fields.get(one))), "")):
        turns.append(Turn("user", prompts.question(fields, question).text))
    if turns[-1].role == chosen[0].role == "assistant":
        problem = f"The field {name} ends with an answer that is not the chosen one."
        raise BadRecord("no known shape", problem, "End it with the turn that chosen and rejected answer.")
    return turns
