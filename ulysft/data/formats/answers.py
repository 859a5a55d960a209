"""The shapes of records whose text has answers to learn. Each removes the fields that it uses from `fields`."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ulysft.data.chat.messages import Turn, as_turns, continued, false_label, is_turns, text_or_turns
from ulysft.data.field_usage import Fields, FieldUsage, as_flag, first_named, is_blank, take
from ulysft.data.formats.pairs import CONVERSATIONS, with_preamble
from ulysft.data.formats.prompts import QUESTIONS, Prompts, take_context
from ulysft.data.raw_examples import RawExample, RawTextExample
from ulysft.data.sources.records import BadRecord, Columns, parse_json, plain_name, quote
from ulysft.data.sources.values import as_answer, as_list, as_text, without_ending, wrong_type

# A document is tokenized once, but each question's example is checked and hashed whole.
MAX_EXPANDED_CHARACTERS = 2**36
ANSWERS = ("answer", "answers", "response", "output", "completion")
_NEED_TURNS = ("history", "reasoning_content")
_LISTED = ("answer", "answers")  # these may hold several, and no turns
_JSON = re.compile(r"""\s*(\[\s*["'{\]]|\{\s*["'])""")
_NESTED = {"paragraphs", "qas"}
_LABELS = ("label", "kto_tag")
_CHOICES = re.compile(r"choices|options|((choice|option|op)_?)[a-j0-9]|[a-e]")
_LEADING_LABEL = re.compile(r"^\s*\(?[A-Ja-j0-9][.):]\s*")
_CHOICE_LABEL = re.compile(r"\s*\(?[A-Ja-j0-9][.)]?\s*(<|$)")  # up to the stop token


def check_labels(others: Fields, account: FieldUsage, zero_is_false: bool) -> None:
    """KTO's sets mark bad answers. Elsewhere a label of 0 is a class's number."""
    for name in [name for name in others if plain_name(name) in _LABELS and not account.ignores(name)]:
        value = others[name]
        if str(value).strip().lower() in ("true", "false") or zero_is_false or plain_name(name) != "label":
            if as_flag(value) == 0:
                raise false_label(name, value, account)
            if as_flag(value) == 1:
                del others[name]


def marked_text(prompts: Prompts, fields: Fields, account: FieldUsage) -> list[RawExample]:
    text, eos = as_answer(fields.pop("text"), "text"), prompts.vocabulary.eos
    marker, prompt_marker = prompts.data.marker, prompts.data.prompt_marker
    if marker is None:
        return [RawTextExample(without_ending(text, eos), None)]
    written, spans = "", []
    for number, turn in enumerate(text.split(prompt_marker) if prompt_marker else [text]):
        asked, marked, answer = turn.rpartition(marker)
        if marker in asked and not account.began_in_format_1:
            raise _several_markers(marker, prompt_marker)
        written += (prompt_marker or "") * bool(number) + asked + marked
        if marked:
            answer = prompts.bare_answer(answer, "answer after the marker") + eos
            spans.append((len(written), len(written) + len(answer)))
        written += answer
    if not spans:
        hint = "Set data.marker to the words before an answer, or to null to learn the whole text."
        raise BadRecord("no marker", f"The text has no {quote(marker)}.", hint)
    return [RawTextExample(written, spans, (0, spans[0][0] - len(marker)))]


def _several_markers(marker: str, prompt_marker: str | None) -> BadRecord:
    problem = f"The text has {quote(marker)} several times, and nothing says where each answer ends."
    if prompt_marker:
        problem = f"The text has {quote(marker)} twice with no {quote(prompt_marker)} in between."
    hint = (
        "Set data.prompt_marker to the words that begin each question. If only the last answer is to be learned, "
        "write the record as prompt and completion."
    )
    return BadRecord("several markers", problem, hint)


def check_choices(others: Fields, drafts: Sequence[RawExample], account: FieldUsage) -> None:
    """The answer to a multiple-choice question, such as "B", means nothing to a model that does not see the choices."""
    names = [name for name in others if _CHOICES.fullmatch(plain_name(name)) and not account.ignores(name)]
    names = [name for name in names if not is_blank(others[name])]
    draft = drafts[0]
    if account.began_in_format_1 or not isinstance(draft, RawTextExample) or not draft.answers:
        return
    if not names or (len(names) == 1 and plain_name(names[0]) not in ("choices", "options")):
        return
    start, stop = draft.answers[-1]
    is_label = _CHOICE_LABEL.match(draft.text[start:stop])
    choices = _texts_of_choices([others[name] for name in names])
    if is_label and not all(choice in draft.text[:start] for choice in choices):
        problem = f"The answer is the label of a choice, but the field {quote(names[0])} is not in the prompt."
        hint = f"Put the choices into the question, or train without them: {account.setting(names)}."
        raise BadRecord("choices not shown", problem, hint)


def _texts_of_choices(value: Any) -> list[str]:
    """Choices may be a list, a mapping from their labels, or objects with a `text`. A prompt may label them anew."""
    if isinstance(value, dict):
        value = value.get("text", list(value.values()))
    if isinstance(value, list):
        return [text for item in value for text in _texts_of_choices(item)]
    return [_LEADING_LABEL.sub("", str(value)).strip()]


def completion(prompts: Prompts, fields: Fields, account: FieldUsage) -> Sequence[RawExample]:
    if (
        is_turns(fields["prompt"])
        or is_turns(fields["completion"])
        or not all(is_blank(fields.get(name)) for name in _NEED_TURNS)
    ):
        return exchange(prompts, fields, account, ("prompt", "completion"))
    answer = prompts.bare_answer(fields.pop("completion"), "completion")
    prompt = with_preamble(as_text(fields.pop("prompt"), "prompt"), fields, account)
    text = prompt + answer + prompts.vocabulary.eos
    return [RawTextExample(text, [(len(prompt), len(text))], (0, len(prompt)))]


def exchange(prompts: Prompts, fields: Fields, account: FieldUsage, names: Sequence[str] = ()) -> Sequence[RawExample]:
    """A question and its answer, under any of their names."""
    asking, answering = names or (first_named(fields, prompts.questions), first_named(fields, ANSWERS))
    in_turns = is_turns(fields[asking]) or (answering not in _LISTED and is_turns(fields[answering]))
    answer = _take_answer(prompts, fields, answering, account)
    if in_turns:
        before = text_or_turns(fields.pop(asking), asking, "user", account)
        turns = continued([replace(turn, learned=False) for turn in before], answer)
        preamble = prompts.preamble(fields, account, turns).as_context()
        return prompts.chat.examples([*preamble.turns, *turns], preamble.options, account)
    question = prompts.question(fields, asking, account)
    return prompts.exchange(prompts.preamble(fields, account), question, answer[0])


def _take_answer(prompts: Prompts, fields: Fields, name: str, account: FieldUsage) -> list[Turn]:
    """With the record's thinking, if it has that beside its answer."""
    value = fields.pop(name)
    if name in _LISTED:
        turns = [_first_answer(value, name, account)]
    else:
        turns = text_or_turns(value if is_turns(value) else as_answer(value, "answer"), name, "assistant", account)
    if "reasoning_content" in fields and not turns[-1].thinking:
        turns[-1].thinking = as_text(fields.pop("reasoning_content"), "reasoning_content")
        turns[-1].thinking_key = prompts.data.columns.get("reasoning_content", "reasoning_content")
    return turns


def _first_answer(value: Any, name: str, account: FieldUsage) -> Turn:
    """Of those that a benchmark accepts: a list, or SQuAD's `text` beside `answer_start`. xLAM lists calls there."""
    if name == "answers" and isinstance(value, str) and _JSON.match(value):
        try:
            value = parse_json(value)
        except BadRecord:
            raise wrong_type(name, value, "text, or a list in JSON, whose strings have double quotes") from None
    if is_turns(value) and isinstance(value, list) and {"name", "arguments"} <= value[0].keys():
        return as_turns([{"role": "assistant", "tool_calls": value}], name, account)[0]
    while isinstance(value, list | np.ndarray | dict):
        if name == "answer" and isinstance(value, list) and len(value) > 1:
            raise wrong_type(name, value, "text; to learn the first of several, set data.columns.answers=answer")
        if not isinstance(value, dict):
            value = next(iter(value), "")
            continue
        rest = {key: item for key, item in value.items() if key != "answer_start"}
        if (text := take(rest, "text", "value")) is None:
            raise wrong_type(name, value, "text, or an object with the key text")
        check_labels(rest, account, zero_is_false=False)
        account.leave(rest, name)
        value = text
    return Turn("assistant", as_answer(value.item() if isinstance(value, np.generic) else value, "answer"))


def questions(prompts: Prompts, fields: Fields, account: FieldUsage) -> list[RawExample]:
    name, wanted = "qa" if "qa" in fields else "qas", "a list of objects with a question and an answer"
    context, items = take_context(fields, account), as_list(fields.pop(name), name, wanted)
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
        try:
            pairs.append((shared | {"question": own[asking]}, _first_answer(own[answering], answering, account)))
        except BadRecord as fault:
            raise BadRecord(fault.reason, f"Question {quote(own[asking])}: {fault.problem}", fault.hint) from None
        others = {key: value for key, value in item.items() if key not in (names[asking], names[answering])}
        check_labels(others, account, zero_is_false=False)
        account.leave(others, name)
    return [*prompts.about(prompts.preamble(fields, account), context, pairs)]


def paragraphs(record: Fields) -> Iterator[Fields]:
    """SQuAD's own files nest documents in `paragraphs`, and those in `data`. Each is a record, with the outer fields.

    So is each question that has no answer, which can then be left out alone.
    """
    for name in ("data", "paragraphs"):
        items = record.get(name)
        if (
            isinstance(items, list)
            and items
            and all(isinstance(item, dict) and _NESTED & item.keys() for item in items)
        ):
            outer = {key: value for key, value in record.items() if key != name}
            for item in items:
                yield from paragraphs(outer | item)
            return
    items = record.get("qas")
    if not (isinstance(items, list) and items and all(isinstance(item, dict) for item in items)):
        yield record
        return
    if answered := [item for item in items if not item.get("is_impossible")]:
        yield record | {"qas": [{key: item[key] for key in item if key != "is_impossible"} for item in answered]}
    yield from (record | {"qas": [item]} for item in items if item.get("is_impossible"))


def messages(prompts: Prompts, fields: Fields, account: FieldUsage) -> Sequence[RawExample]:
    """A question beside a conversation that lacks one begins it, and an answer ends it."""
    name = first_named(fields, CONVERSATIONS)
    turns = as_turns(fields.pop(name), name, account)
    asking = first_named(fields, prompts.questions)
    if not is_blank(fields.get(asking)) and all(turn.role != "user" for turn in turns):
        turns.insert(turns[0].role == "system", Turn("user", prompts.question(fields, asking, account).text))
    if turns[-1].role != "assistant" and not is_blank(fields.get(answering := first_named(fields, ANSWERS))):
        turns += _take_answer(prompts, fields, answering, account)
    preamble = prompts.preamble(fields, account, turns)
    return prompts.chat.examples([*preamble.turns, *turns], preamble.options, account)
