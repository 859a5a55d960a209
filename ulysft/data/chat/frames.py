"""What a template writes around the turns of a plain conversation, learned once from a probe with the same roles.

A conversation is plain if its turns are text alone, in which the template has nothing to find. If it is rendered as
its turns in the probe's frame, then its answers lie where the probe's do.
"""

import re
from contextlib import suppress
from typing import NamedTuple, Self

from ulysft.data.chat.messages import Turn
from ulysft.data.chat.template import ChatTemplate, Options
from ulysft.data.raw_examples import RawTextExample, Span
from ulysft.data.sources.records import BadRecord

PROBED = 7  # turns; of a longer conversation whose roles alternate, so many show how the template treats it
_REPEATED = slice(4, 6)


def probe_roles(turns: list[Turn], template: ChatTemplate) -> tuple[str, ...]:
    """The roles of the probe that stands for the conversation; none if it is not plain."""
    for turn in turns:
        if turn.calls or turn.thinking or turn.rest or turn.role == "tool" or not isinstance(turn.content, str):
            return ()
        if not turn.content or turn.content.isspace():
            return ()
    said = "\0".join([turn.text for turn in turns])
    if any(word in said for word in (template.stop, *template.keywords, *template.spelled_out)):
        return ()
    roles = tuple([turn.role for turn in turns])
    if len(roles) <= PROBED:
        return roles
    return roles[: PROBED + (len(roles) - PROBED) % 2] if roles[2:-2] == roles[4:] else ()


def probe_turns(roles: tuple[str, ...]) -> list[Turn]:
    return [Turn(role, f"Probe{number}") for number, role in enumerate(roles)]


class Frame(NamedTuple):
    # For each turn: the text before it, and how far its answer reaches before its start and after its end.
    places: list[tuple[str, Span]]
    ending: str
    added: str  # the stop token, where the template leaves that to the next turn

    @classmethod
    def of(
        cls, probe: list[Turn], drafts: list[RawTextExample], template: ChatTemplate, options: Options
    ) -> Self | None:
        """None unless the probe's one example is its rendering."""
        text = _render(probe, template, options)
        found = list(re.finditer(r"Probe\d", text))
        if drafts[1:] or not drafts[0].own.startswith(text) or [one[0] for one in found] != [t.text for t in probe]:
            return None
        places, spans, at = [], iter(drafts[0].answers or ()), 0
        for turn, said in zip(probe, found, strict=True):
            start, stop = next(spans) if turn.role == "assistant" else said.span()
            places.append((text[at : said.start()], (said.start() - start, stop - said.end())))
            at = said.end()
        return cls(places, text[at:], drafts[0].own[len(text) :])

    def fill(self, turns: list[Turn], template: ChatTemplate, options: Options) -> list[RawTextExample] | None:
        more = self.places[_REPEATED] * ((len(turns) - len(self.places)) // 2)
        places = self.places[: _REPEATED.start] + more + self.places[_REPEATED.start :]
        with suppress(BadRecord):
            text, spans, at = _render(turns, template, options), [], 0
            for turn, (before, reach), (after, _) in zip(turns, places, [*places[1:], (self.ending, ())], strict=True):
                if not text.startswith(before, at):
                    return None
                at, said = at + len(before), turn.text
                as_it_is = text.startswith(said, at) and text.startswith(after, at + len(said))
                if not (as_it_is or text.startswith(said := said.strip(), at)):  # many templates trim
                    return None
                if turn.role == "assistant" and turn.learned:
                    spans.append((at - reach[0], at + len(said) + reach[1]))
                at += len(said)
            if text[at:] == self.ending:
                return [RawTextExample(text + self.added, spans, templated=True)]
        return None


def _render(turns: list[Turn], template: ChatTemplate, options: Options) -> str:
    return template.render_plain([{"role": turn.role, "content": turn.content} for turn in turns], options)
