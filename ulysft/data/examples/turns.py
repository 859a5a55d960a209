"""A conversation's examples. Each assistant turn is learned once, after the context that inference would give it.

`_turn_by_turn` is the definition: it renders every turn's context, and joins the turns that one text can hold. That
takes quadratic time. So `_rendered_once` finds the turns in a single rendering, and serves wherever it is seen to
give the same, and for `data.turns=whole`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ulysft.data.examples.conversation import Conversation
from ulysft.data.examples.drafts import Span, TextDraft, span_of
from ulysft.data.examples.fields import Account
from ulysft.data.examples.messages import Turn
from ulysft.data.examples.template import ChatTemplate, Options
from ulysft.data.sources.records import BadRecord

SPLIT, LOST_THINKING = "split", "lost_thinking"  # as an account's notes
FEW_TURNS = 6  # up to here, checking some of a conversation's turns would save little over rendering all
_PROBED = 7  # messages; of a longer conversation that alternates, so many show how the template treats it


class Chat:
    def __init__(self, template: ChatTemplate, *, whole: bool, find_context: bool) -> None:
        self.template, self.whole, self.find_context = template, whole, find_context
        self._once_is_exact: dict[tuple[Any, ...], bool] = {}
        controls = (template.opening.strip(), template.stop, template.earlier_stop)
        self._control = re.compile("|".join(re.escape(control) for control in controls if control))

    def examples(self, turns: list[Turn], options: Options, account: Account, context: str = "") -> list[TextDraft]:
        """`context` is the text that may be trimmed, by default the longest before the first answer."""
        talk = Conversation(self.template, turns, options, account, as_written=self.whole)
        if not talk.learned:
            raise BadRecord("nothing supervised", "The conversation has no assistant turn to learn.", "Add one.")
        talk.check_tools()
        if self.whole:
            found = [self._rendered_once(talk)]
            self._count_lost_thinking(talk, found[0].own, found[0].answers or [])
        else:
            found = self._checked_shortcut(talk) or self._turn_by_turn(talk)
            account.notes[SPLIT] += len(found) > 1
        return [self._with_context(draft, turns, context) for draft in found] if self.find_context else found

    def scored(self, turns: list[Turn], options: Options, account: Account) -> TextDraft:
        """The conversation as a reward model reads it. Its last turn keeps its thinking."""
        talk = Conversation(self.template, turns, options, account, as_written=self.whole)
        text, last = talk.render(), len(turns) - 1
        talk.check_tools()
        talk.check_written(text, 0, len(turns))
        if talk.said[last].thinking and self.whole:
            account.notes[LOST_THINKING] += talk.said[last].thinking not in text
        elif talk.said[last].thinking:
            exact = "".join(talk.answer(last))
            text = text if self.template.closed(text, talk.messages[last]) == exact else exact
        draft = TextDraft(text, [], templated=True)
        return self._with_context(draft, turns, "") if self.find_context else draft

    def _with_context(self, draft: TextDraft, turns: list[Turn], context: str) -> TextDraft:
        first = next((at for at, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        parts = (part for turn in turns[:first] for part in turn.parts)
        return draft._replace(context=span_of(draft.text, context or max(parts, key=len, default="")))

    def _turn_by_turn(self, talk: Conversation) -> list[TextDraft]:
        """From the last turn back: its text is the base, of which the others hold only what differs."""
        found: list[TextDraft] = []
        base = text = ""
        spans: list[Span] = []
        for at, before in zip(talk.learned[::-1], [*talk.learned[-2::-1], -1], strict=True):
            context, target = talk.answer(at)
            talk.check_written(context, before + 1, at)
            if not (text.startswith(context) and text.startswith(target, len(context))):
                found += [TextDraft(text, spans[::-1], templated=True).on(base)] if text else []
                text, spans = context + target, []
                base = base or text
            spans.append((len(context), len(context) + len(target)))
        if found:
            return [TextDraft(text, spans[::-1], templated=True).on(base), *found[::-1]]
        with suppress(BadRecord):  # what follows the last answer is not learned, and need not be rendered
            if (whole := talk.render()).startswith(text):
                text = whole
        return [TextDraft(text, spans[::-1], templated=True)]

    def _checked_shortcut(self, talk: Conversation) -> list[TextDraft] | None:
        """The single rendering, if it is the same as a probe's or on a sample of the turns."""
        plain = self._plain_roles(talk)
        if not (self._probe(plain, talk.options) if plain else len(talk.learned) > FEW_TURNS):
            return None
        with suppress(BadRecord):  # the definition has the last word on what is wrong
            draft = self._rendered_once(talk)
            text, spans = draft.own, dict(zip(talk.learned, draft.answers or [], strict=True))
            if plain or (
                all(talk.said[at].thinking in text[slice(*span)] for at, span in spans.items())
                and all(talk.answer(at) == (text[: spans[at][0]], text[slice(*spans[at])]) for at in self._sample(talk))
            ):
                return [draft]
        return None

    def _has_keyword(self, text: str) -> bool:
        return any(word in text for word in self.template.keywords)

    def _plain_roles(self, talk: Conversation) -> tuple[str, ...]:
        """The roles that stand for a conversation in which the template has nothing else to go by."""
        if "tools" in talk.options or any(len(message) > 2 for message in talk.messages):
            return ()
        if any(isinstance(turn.content, list) or self._has_keyword(turn.content) for turn in talk.turns):
            return ()
        roles = tuple(turn.role for turn in talk.turns)
        alternates = roles[_PROBED - 2 : -2] == roles[_PROBED:]
        return roles[: _PROBED + (len(roles) - _PROBED) % 2] if alternates else ()

    def _probe(self, roles: tuple[str, ...], options: Options) -> bool:
        key = (roles, json.dumps(options, default=str) if options else "")
        if key not in self._once_is_exact:
            turns = [Turn(role, f"Probe{number}") for number, role in enumerate(roles)]
            talk, same = Conversation(self.template, turns, options, Account(frozenset()), as_written=False), False
            with suppress(BadRecord):
                same = self._turn_by_turn(talk) == [self._rendered_once(talk)]
            if len(self._once_is_exact) > 1000:  # each record may have options of its own
                return same
            self._once_is_exact[key] = same
        return self._once_is_exact[key]

    def _sample(self, talk: Conversation) -> list[int]:
        """The first and the last turn of each kind, a kind being all that the template can see in it and around it."""
        looks = []
        for message, turn, said in zip(talk.messages, talk.turns, talk.said, strict=True):
            keywords = [word for word in self.template.keywords if word in turn.text]
            looks.append((turn.role, len(turn.calls[:2]), *map(bool, said), *message, *keywords))
        kinds = {at: tuple(looks[max(0, at - 2) : at + 2]) for at in talk.learned}
        firsts, lasts = ({kinds[at]: at for at in order} for order in (talk.learned[::-1], talk.learned))
        return sorted({*firsts.values(), *lasts.values()})

    def _rendered_once(self, talk: Conversation) -> TextDraft:
        template, last = self.template, talk.messages[-1]
        text = searched = talk.render()
        talk.check_written(text, 0, len(talk.messages))
        # A document may quote the template's own words. In a second rendering they are blanked, at the same length.
        if (blanked := self._blank([talk.messages, talk.options])) != [talk.messages, talk.options]:
            searched = template.render(*blanked)
        if len(searched) != len(text):
            raise self._not_found()
        if last["role"] == "assistant":
            searched = template.closed(searched, last)
            text = template.closed(text, last) if template.open_ended else text
        spans = dict(self._find_turns(talk, text, searched))
        for at in talk.learned:
            talk.check_answer(at, text[slice(*spans[at])])
        return TextDraft(text, [spans[at] for at in talk.learned], templated=True)

    def _find_turns(self, talk: Conversation, text: str, searched: str) -> Iterator[tuple[int, Span]]:
        """Each assistant turn lies between the template's opening and a stop token."""
        template, opening, end, call_stop = self.template, self.template.opening, 0, ""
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
            found = re.compile("|".join(map(re.escape, stops))).finditer(searched, max(0, start))
            # gpt-oss writes thinking as a message of its own, which the answer continues.
            continued = roles[at + 1 : at + 2] != ["assistant"]
            stop = next((one for one in found if not (continued and searched.startswith(opening, one.end()))), None)
            if start < 0 or stop is None:
                raise self._not_found()
            end = stop.start()
            yield at, (start, stop.end())
        if (more := searched.find(opening, end)) >= 0 and template.stop in searched[more + len(opening) :]:
            raise self._not_found()

    def _not_found(self) -> BadRecord:
        return self.template.unfit("does not write these assistant turns one by one", "Set data.turns=auto.")

    def _blank(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._control.sub(_blanks, value)
        if isinstance(value, dict):
            return {key: self._blank(item) for key, item in value.items()}
        return [self._blank(item) for item in value] if isinstance(value, list) else value

    def _count_lost_thinking(self, talk: Conversation, text: str, spans: list[Span]) -> None:
        """Thinking that follows the template's own empty block is lost too: it is learned as the answer."""
        close = self.template.tags.close if self.template.tags else None
        for at, span in zip(talk.learned, spans, strict=True):
            if talk.said[at].thinking:
                turn = text[max(0, span[0] - len(self.template.prompt)) : span[1]]
                kept = talk.holds_thinking(turn.partition(close)[0] + close if close and close in turn else turn, at)
                talk.account.notes[LOST_THINKING] += not kept


def _blanks(found: re.Match[str]) -> str:
    return re.sub(r"[^\s\"\\]", "_", found[0])
