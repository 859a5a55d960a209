"""A shortcut for plain conversations, whose turns are only text in which the template has nothing to look for.

A probe with the same roles takes the slow path once. That gives a `TurnLayout`: the text that the template writes
around each turn, and how much of it is learned. With ChatML, and the learned span in brackets:

    <|im_start|>user\\nProbe0<|im_end|>\\n<|im_start|>assistant\\n[Probe1<|im_end|>]\\n

A real conversation is then rendered only once. If that rendering is the same layout around its own turns, its answers
lie where the probe's do. If not, it takes the slow path too.
"""

from typing import NamedTuple, Self

from ulysft.data.chat.conversation import Turn
from ulysft.data.chat.renderer import TemplateOptions
from ulysft.data.chat.template import PLACEHOLDER, ChatTemplate
from ulysft.data.raw_examples import RawTextExample
from ulysft.data.sources.records import BadRecord

# This many turns, or one more, show how a template treats a longer conversation whose roles alternate.
PROBED_TURNS = 7
# These two turns are far from both ends of such a probe, and stand for all further pairs of turns.
_MIDDLE_PAIR = slice(4, 6)


def probe_roles(turns: list[Turn], template: ChatTemplate) -> tuple[str, ...]:
    """Return the roles of the probe that stands for a conversation, or () if the conversation is not plain."""
    for turn in turns:
        if not turn.is_text_only or not isinstance(turn.content, str) or not turn.content or turn.content.isspace():
            return ()
    all_text = "\0".join([turn.text for turn in turns])
    if any(word in all_text for word in (template.stop_token, *template.keywords, *template.sanitized_tokens)):
        return ()

    roles = tuple([turn.role for turn in turns])
    if len(roles) <= PROBED_TURNS:
        return roles
    roles_alternate = roles[2:-2] == roles[4:]
    if not roles_alternate:
        return ()
    # The probe leaves out whole pairs of turns, so that it ends in the same role.
    return roles[: PROBED_TURNS + (len(roles) - PROBED_TURNS) % 2]


def make_probe(roles: tuple[str, ...]) -> list[Turn]:
    return [Turn(role, f"Probe{number}") for number, role in enumerate(roles)]


class TurnSlot(NamedTuple):
    """The template's text around one turn's text."""

    before: str  # Everything since the text of the previous turn.
    after: str  # Everything up to the text of the next turn, or to the end.
    learned_before: int  # For an assistant turn, how many characters at the end of `before` are learned.
    learned_after: int  # How many characters after its text are learned, which include the stop token.


class TurnLayout(NamedTuple):
    """What a template writes around the turns of any plain conversation with certain roles."""

    slots: list[TurnSlot]
    appended_stop_token: str  # The last stop token, if the template would write it only with the next turn.

    @classmethod
    def from_probe(
        cls, probe: list[Turn], examples: list[RawTextExample], template: ChatTemplate, options: TemplateOptions
    ) -> Self | None:
        """Derive the layout from the examples that the slow path has made of a probe.

        The result is None unless the probe made a single example, which is its rendering and has each turn in order.
        """
        text = _render(probe, template, options)
        example = examples[0]
        placeholders = list(PLACEHOLDER.finditer(text))
        if len(examples) > 1 or not example.own_text.startswith(text):
            return None
        if [match[0] for match in placeholders] != [turn.text for turn in probe]:
            return None

        surrounding_texts = PLACEHOLDER.split(text)
        answer_spans = iter(example.answers or ())
        slots = []
        for index, (turn, match) in enumerate(zip(probe, placeholders, strict=True)):
            start, stop = next(answer_spans) if turn.role == "assistant" else match.span()
            before, after = surrounding_texts[index : index + 2]
            slots.append(TurnSlot(before, after, match.start() - start, stop - match.end()))
        return cls(slots, appended_stop_token=example.own_text[len(text) :])

    def apply(self, turns: list[Turn], template: ChatTemplate, options: TemplateOptions) -> RawTextExample | None:
        """Render a conversation and mark its answers. Return None if the rendering does not follow this layout."""
        try:
            text = _render(turns, template, options)
        except BadRecord:
            return None

        slots = self._slots_for(len(turns))
        spans = []
        position = 0
        for turn, slot in zip(turns, slots, strict=True):
            if not text.startswith(slot.before, position):
                return None
            position += len(slot.before)
            content = turn.text
            if not (text.startswith(content, position) and text.startswith(slot.after, position + len(content))):
                content = content.strip()  # Many templates trim a turn's text.
                if not text.startswith(content, position):
                    return None
            if turn.role == "assistant" and turn.learned:
                spans.append((position - slot.learned_before, position + len(content) + slot.learned_after))
            position += len(content)
        if text[position:] != slots[-1].after:
            return None
        return RawTextExample(text + self.appended_stop_token, spans, templated=True)

    def _slots_for(self, turn_count: int) -> list[TurnSlot]:
        """Return a slot for each turn of a conversation, which may have more pairs of turns than the probe."""
        extra_pairs = (turn_count - len(self.slots)) // 2
        if not extra_pairs:
            return self.slots
        first, second = self.slots[_MIDDLE_PAIR]
        repeated_pair = [first, second._replace(after=first.before)]
        return self.slots[: _MIDDLE_PAIR.start] + repeated_pair * extra_pairs + self.slots[_MIDDLE_PAIR.start :]


def _render(turns: list[Turn], template: ChatTemplate, options: TemplateOptions) -> str:
    return template.render_plain([{"role": turn.role, "content": turn.content} for turn in turns], options)
