"""A conversation's examples. Each assistant turn is learned once, after the context that inference would give it.

`_turn_by_turn` is the definition: it renders every turn's context, and joins the turns that one text can hold. That
takes quadratic time, so there are three shortcuts, each taken only where it is seen to give the same. A plain
conversation's turns are put into the `Frame` of a probe's. A long one's are searched for in its single rendering, as
they always are for `data.turns=whole`. If the template rewrites them, it is given a few rounds at a time.
"""

import json
from contextlib import suppress
from typing import Any

from ulysft.data.chat.conversation import Conversation
from ulysft.data.chat.frames import Frame, probe_roles, probe_turns
from ulysft.data.chat.messages import Turn
from ulysft.data.chat.rounds import Answer, by_rounds
from ulysft.data.chat.searching import lost_thinking, rendered_once
from ulysft.data.chat.template import ChatTemplate, Options
from ulysft.data.chat.thinking import THINK
from ulysft.data.field_usage import FieldUsage
from ulysft.data.raw_examples import RawTextExample, Span, span_of
from ulysft.data.sources.records import BadRecord

SPLIT, LOST_THINKING = "split", "lost_thinking"  # as an account's notes
FEW_TURNS = 6  # up to here, checking some of a conversation's turns would save little over rendering all
MOST_FRAMES = 1000  # each record may have options of its own


class Chat:
    def __init__(self, template: ChatTemplate, *, whole: bool, find_context: bool) -> None:
        self.template, self.whole, self.find_context = template, whole, find_context
        self._frames: dict[tuple[Any, ...], Frame | None] = {}

    def examples(
        self, turns: list[Turn], options: Options, account: FieldUsage, context: str = ""
    ) -> list[RawTextExample]:
        """`context` is the text that may be trimmed, by default the longest before the first answer."""
        if not any(turn.role == "assistant" and turn.learned for turn in turns):
            raise BadRecord("nothing supervised", "The conversation has no assistant turn to learn.", "Add one.")
        found = self._framed(turns, options) or self._examples(turns, options, account)
        return [self._with_context(draft, turns, context) for draft in found] if self.find_context else found

    def _examples(self, turns: list[Turn], options: Options, account: FieldUsage) -> list[RawTextExample]:
        talk = Conversation(self.template, turns, options, account, as_written=self.whole)
        talk.check_tools()
        if self.whole:
            found = [rendered_once(talk)]
            account.notes[LOST_THINKING] += lost_thinking(talk, found[0])
        else:
            found = self._searched(talk) or self._by_rounds(talk) or self._turn_by_turn(talk, talk.answer)
            account.notes[SPLIT] += len(found) > 1
        return found

    def rewrites_earlier_turns(self) -> bool:
        """Whether some conversations make several examples, as those with thinking do under Qwen3's template."""
        for answer in ("Probe", THINK.around("Probe thought") + "Probe"):
            turns = [Turn("user", "Asked"), Turn("assistant", answer), Turn("user", "Again"), Turn("assistant", answer)]
            with suppress(BadRecord):
                if len(self._examples(turns, {}, FieldUsage(frozenset()))) > 1:
                    return True
        return False

    def options_for_all(self, talks: list[list[Turn]], options: Options, account: FieldUsage) -> Options:
        """If thinking has to be turned on for one of a prompt's answers, it is for all."""
        if not self.template.thinking_switch:
            return options
        each = (Conversation(self.template, turns, options, account, as_written=self.whole).options for turns in talks)
        return max(each, key=len)

    def scored(self, turns: list[Turn], options: Options, account: FieldUsage) -> RawTextExample:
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
        draft = RawTextExample(text, [], templated=True)
        return self._with_context(draft, turns, "") if self.find_context else draft

    def _with_context(self, draft: RawTextExample, turns: list[Turn], context: str) -> RawTextExample:
        first = next((at for at, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
        parts = (part for turn in turns[:first] for part in turn.parts)
        return draft._replace(context=span_of(draft.text, context or max(parts, key=len, default="")))

    def _turn_by_turn(self, talk: Conversation, answer: Answer) -> list[RawTextExample]:
        """From the last turn back: its text is the base, of which the others hold only what differs."""
        found: list[RawTextExample] = []
        base = text = ""
        spans: list[Span] = []
        for at, before in zip(talk.learned[::-1], [*talk.learned[-2::-1], -1], strict=True):
            context, target = answer(at)
            talk.check_written(context, before + 1, at)
            # With no token between them, the next turn would read as a part of this one, past its stop token.
            touches_next = bool(spans) and spans[-1][0] == len(context) + len(target)
            touches_next &= not talk.account.began_in_format_1
            if touches_next or not (text.startswith(context) and text.startswith(target, len(context))):
                found += [RawTextExample(text, spans[::-1], templated=True).on(base)] if text else []
                text, spans = context + target, []
                base = base or text
            spans.append((len(context), len(context) + len(target)))
        if found:
            return [RawTextExample(text, spans[::-1], templated=True).on(base), *found[::-1]]
        with suppress(BadRecord):  # what follows the last answer is not learned, and need not be rendered
            if (whole := talk.render()).startswith(text):
                text = whole
        return [RawTextExample(text, spans[::-1], templated=True)]

    def _framed(self, turns: list[Turn], options: Options) -> list[RawTextExample] | None:
        if "tools" in options or not (roles := probe_roles(turns, self.template)):
            return None
        key = (roles, json.dumps(options, default=str) if options else "")
        if key not in self._frames and len(self._frames) < MOST_FRAMES:
            frame, probe = None, probe_turns(roles)
            with suppress(BadRecord):
                drafts = self._examples(probe, options, FieldUsage(frozenset()))
                frame = Frame.of(probe, drafts, self.template, options)
            self._frames[key] = frame
        frame = self._frames.get(key)
        return frame.fill(turns, self.template, options) if frame else None

    def _searched(self, talk: Conversation) -> list[RawTextExample] | None:
        """The single rendering, if it holds all thinking and a sample of its turns are as they would be one by one."""
        if len(talk.learned) > FEW_TURNS:
            with suppress(BadRecord):  # the definition has the last word on what is wrong
                draft = rendered_once(talk)
                text, spans = draft.own, dict(zip(talk.learned, draft.answers or [], strict=True))
                sampled = (
                    talk.answer(at) == (text[: spans[at][0]], text[slice(*spans[at])]) for at in self._sample(talk)
                )
                if not lost_thinking(talk, draft) and all(sampled):
                    return [draft]
        return None

    def _by_rounds(self, talk: Conversation) -> list[RawTextExample] | None:
        with suppress(BadRecord):
            if (answer := by_rounds(talk)) and all(answer(at) == talk.answer(at) for at in self._sample(talk)):
                return self._turn_by_turn(talk, answer)
        return None

    def _sample(self, talk: Conversation) -> list[int]:
        """The first and the last turn of each kind, a kind being all that the template can see in it and around it."""
        looks = []
        for message, turn, said in zip(talk.messages, talk.turns, talk.said, strict=True):
            keywords = [word for word in self.template.keywords if word in turn.text]
            looks.append((turn.role, len(turn.calls[:2]), *map(bool, said), *message, *keywords))
        kinds = {at: tuple(looks[max(0, at - 2) : at + 2]) for at in talk.learned}
        firsts, lasts = ({kinds[at]: at for at in order} for order in (talk.learned[::-1], talk.learned))
        return sorted({*firsts.values(), *lasts.values()})
