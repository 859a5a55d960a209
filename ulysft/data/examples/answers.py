"""The shapes of records whose text has answers to learn. Each removes the fields that it uses from `fields`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulysft.data.examples.drafts import Draft, TextDraft
from ulysft.data.examples.fields import Account, Fields, as_flag, first_named, is_blank, is_empty, take
from ulysft.data.examples.messages import as_turns, false_label, is_turns, text_or_turns
from ulysft.data.examples.pairs import CONVERSATIONS, with_preamble
from ulysft.data.examples.prompts import QUESTIONS, Prompts, take_context, with_context
from ulysft.data.sources.records import BadRecord, Columns, parse_json, plain_name, quote
from ulysft.data.sources.values import as_answer, as_list, as_text, without_ending, wrong_type

# A document is tokenized once, but each question's example is checked and hashed whole.
MAX_EXPANDED_CHARACTERS = 2**36
ANSWERS = ("answer", "answers", "response", "output", "completion")
_LABELS = ("label", "kto_tag")


def check_labels(others: Fields, account: Account, zero_is_false: bool) -> None:
    """KTO's sets mark bad answers. Elsewhere a label of 0 is a class's number."""
    for name in [name for name in others if plain_name(name) in _LABELS and not account.ignores(name)]:
        value = others[name]
        if isinstance(value, bool) or str(value).strip().lower() in ("true", "false") or zero_is_false:
            if as_flag(value) == 0:
                raise false_label(name, value, account)
            if as_flag(value) == 1:
                del others[name]


def marked_text(prompts: Prompts, fields: Fields, account: Account) -> list[Draft]:
    text, eos = as_answer(fields.pop("text"), "text"), prompts.vocabulary.eos
    marker, prompt_marker = prompts.data.marker, prompts.data.prompt_marker
    if marker is None:
        return [TextDraft(without_ending(text, eos), None)]
    written, spans = "", []
    for number, turn in enumerate(text.split(prompt_marker) if prompt_marker else [text]):
        asked, marked, answer = turn.rpartition(marker)
        written += (prompt_marker or "") * bool(number) + asked + marked
        if marked:
            answer = prompts.bare_answer(answer, "answer after the marker") + eos
            spans.append((len(written), len(written) + len(answer)))
        written += answer
    if not spans:
        hint = "Set data.marker to the words before an answer, or to null to learn the whole text."
        raise BadRecord("no marker", f"The text has no {quote(marker)}.", hint)
    return [TextDraft(written, spans, (0, spans[0][0] - len(marker)))]


def completion(prompts: Prompts, fields: Fields, account: Account) -> Sequence[Draft]:
    if is_turns(fields["prompt"]) or is_turns(fields["completion"]) or not is_blank(fields.get("history")):
        return exchange(prompts, fields, account, ("prompt", "completion"))
    answer = prompts.bare_answer(fields.pop("completion"), "completion")
    prompt = with_preamble(as_text(fields.pop("prompt"), "prompt"), fields)
    text = prompt + answer + prompts.vocabulary.eos
    return [TextDraft(text, [(len(prompt), len(text))], (0, len(prompt)))]


def exchange(prompts: Prompts, fields: Fields, account: Account, names: Sequence[str] = ()) -> Sequence[Draft]:
    """A question and its answer, under any of their names."""
    asking, answering = names or (first_named(fields, QUESTIONS), first_named(fields, ANSWERS))
    answer = _first_answer(fields.pop(answering), answering)
    if is_turns(fields[asking]) or is_turns(answer):
        before = with_context(text_or_turns(fields.pop(asking), asking, "user", account), fields)
        preamble = prompts.preamble(fields, account, before).as_context()
        before = [replace(turn, learned=False) for turn in before]
        turns = [*preamble.turns, *before, *text_or_turns(answer, answering, "assistant", account)]
        return prompts.chat.examples(turns, preamble.options, account)
    question = prompts.question(fields, asking)
    return prompts.exchange(prompts.preamble(fields, account), question, answer)


def _first_answer(value: Any, name: str) -> Any:
    """Of those that a benchmark accepts: a list, or SQuAD's `text` beside `answer_start`."""
    if name not in ("answer", "answers"):
        return value
    if name == "answers" and isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        value = parse_json(value)
    while isinstance(value, list | np.ndarray) or (isinstance(value, dict) and "text" in value):
        if name == "answer" and isinstance(value, list) and len(value) > 1:
            raise wrong_type(name, value, "text; to learn the first of several, set data.columns.answers=answer")
        value = value["text"] if isinstance(value, dict) else next(iter(value), "")
    return value.item() if isinstance(value, np.generic) else value


def questions(prompts: Prompts, fields: Fields, account: Account) -> list[Draft]:
    name, wanted = "qa" if "qa" in fields else "qas", "a list of objects with a question and an answer"
    context, items = take_context(fields), as_list(fields.pop(name), name, wanted)
    if len(items) * len(context) > MAX_EXPANDED_CHARACTERS:
        problem = f"{len(items):,} questions times {len(context):,} characters is over the limit of "
        hint = "Spread the questions over several records."
        raise BadRecord("too many questions", f"{problem}{MAX_EXPANDED_CHARACTERS:,}.", hint)
    columns, pairs = Columns(prompts.data.columns), []
    shared = {"instruction": fields.pop("instruction")} if isinstance(fields.get("instruction"), str) else {}
    for item in items:
        names = columns.find(item) if isinstance(item, dict) else {}
        names = {ours: ours for ours in ("question", "answer") if names and ours in item} | names
        own = {ours: item[theirs] for ours, theirs in names.items() if item[theirs] is not None}
        asking, answering = first_named(own, QUESTIONS), first_named(own, ANSWERS)
        if not (asking and answering):
            raise wrong_type(name, [item], wanted)
        pairs.append((shared | {"question": own[asking]}, _first_answer(own[answering], answering)))
        others = {key: value for key, value in item.items() if key not in (names[asking], names[answering])}
        check_labels(others, account, zero_is_false=False)
        account.leave(others, name)
    return [*prompts.about(prompts.preamble(fields, account), context, pairs)]


def articles(prompts: Prompts, record: Fields, account: Account) -> Iterator[Draft]:
    """SQuAD's own files nest documents in `paragraphs`, and those in `data`."""
    for name in ("data", "paragraphs"):
        if is_turns(items := record.get(name)) and isinstance(items, list):
            for item in items:
                item = dict(item) if isinstance(item, dict) else {}
                if not (drafts := [*articles(prompts, item, account)]):
                    if not {"context", "qas"} <= item.keys():
                        raise wrong_type(name, [item], "a list of SQuAD's paragraphs, or the file's own records")
                    drafts = questions(prompts, item, account)
                account.leave(item, name)
                yield from drafts
            del record[name]


def messages(prompts: Prompts, fields: Fields, account: Account) -> Sequence[Draft]:
    name = next((name for name in CONVERSATIONS if not is_empty(fields.get(name))), "messages")
    turns = as_turns(take(fields, *CONVERSATIONS), name, account)
    answering = first_named(fields, ANSWERS)
    if answering and turns[-1].role != "assistant" and not is_blank(fields[answering]):
        turns += text_or_turns(_first_answer(fields.pop(answering), answering), answering, "assistant", account)
    preamble = prompts.preamble(fields, account, with_context(turns, fields))
    return prompts.chat.examples([*preamble.turns, *turns], preamble.options, account)
