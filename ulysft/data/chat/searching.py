"""Finds the assistant's turns in a conversation that is rendered once, with no help from generation tags."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from ulysft.data.chat.conversation import Conversation
from ulysft.data.chat.template import ChatTemplate
from ulysft.data.raw_examples import RawTextExample, Span
from ulysft.data.sources.records import BadRecord


def rendered_once(talk: Conversation) -> RawTextExample:
    template, last = talk.template, talk.messages[-1]
    text = searched = talk.render()
    talk.check_written(text, 0, len(talk.messages))
    # A document may quote the template's own words. In a second rendering they are blanked, at the same length.
    controls = filter(None, (template.opening.strip(), template.stop, template.earlier_stop))
    if (blanked := _blank([talk.messages, talk.options], _any_of(*controls))) != [talk.messages, talk.options]:
        searched = template.render(*blanked)
    if len(searched) != len(text):
        raise _not_found(template)
    if last["role"] == "assistant":
        searched = template.closed(searched, last)
        text = template.closed(text, last) if template.open_ended else text
    spans = dict(_find_turns(talk, text, searched))
    for at in talk.learned:
        talk.check_answer(at, text[slice(*spans[at])])
    return RawTextExample(text, [spans[at] for at in talk.learned], templated=True)


def _find_turns(talk: Conversation, text: str, searched: str) -> Iterator[tuple[int, Span]]:
    """Each assistant turn lies between the template's opening and a stop token."""
    template, opening, end, call_stop = talk.template, talk.template.opening, 0, ""
    roles = [turn.role for turn in talk.turns]
    for at in (at for at, role in enumerate(roles) if role == "assistant"):
        stops = [template.stop, template.earlier_stop]
        if talk.turns[at].calls:
            call_stop = call_stop or template.last_token(template.closed(talk.render(at + 1), talk.messages[at]))
            stops += filter(None, [call_stop])
        if at and roles[at - 1] == "tool" and not template.opens_after_results:
            start = len(context) if text.startswith(context := talk.context(at)) else -1
        elif (start := searched.find(opening, end) if opening.strip() else -1) >= 0:
            start += len(template.prompt if searched.startswith(template.prompt, start) else opening)
        found = _any_of(*stops).finditer(searched, max(0, start))
        # gpt-oss writes thinking as a message of its own, which the answer continues.
        continued = roles[at + 1 : at + 2] != ["assistant"]
        stop = next((one for one in found if not (continued and searched.startswith(opening, one.end()))), None)
        if start < 0 or stop is None:
            raise _not_found(template)
        end = stop.start()
        yield at, (start, stop.end())
    if (more := searched.find(opening, end)) >= 0 and template.stop in searched[more + len(opening) :]:
        raise _not_found(template)


def lost_thinking(talk: Conversation, draft: RawTextExample) -> int:
    """The learned turns that lack their thinking, or have it after the template's own empty block, as the answer."""
    template, lost = talk.template, 0
    for at, (start, stop) in zip(talk.learned, draft.answers or [], strict=True):
        if talk.said[at].thinking:
            turn = draft.own[max(0, start - len(template.prompt)) : stop]
            lost += not talk.holds_thinking(
                "".join(turn.partition(template.tags.close)[:2]) if template.tags else turn, at
            )
    return lost


def _not_found(template: ChatTemplate) -> BadRecord:
    return template.unfit("does not write these assistant turns one by one", "Set data.turns=auto.")


@lru_cache
def _any_of(*texts: str) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, texts)))


def _blank(value: Any, control: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return control.sub(lambda found: re.sub(r"[^\s\"\\]", "_", found[0]), value)
    if isinstance(value, dict):
        return {key: _blank(item, control) for key, item in value.items()}
    return [_blank(item, control) for item in value] if isinstance(value, list) else value
