"""A shortcut that renders the turns of a long conversation without rendering all of its history again for each.

A round is a user's turn with all that answers it. Templates rewrite the last round or two, for example by keeping
their thinking, but write each earlier round the same wherever it stands. So a turn of round 30 is rendered in an
excerpt of rounds 0, 29 and 30. The text of rounds 1 to 28 is copied from the context of the conversation's last turn,
which is rendered only once. Round 0 is in every excerpt because templates write the system text and tools with it.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

from ulysft.data.chat.templated_conversation import POSITION_MARKER, RenderedTurn, TemplatedConversation

MIN_ROUNDS = 24  # A conversation with fewer rounds is as quick to render in full for each turn.


@dataclass(frozen=True)
class ExcerptRenderer:
    """Renders the turns of one long conversation from excerpts."""

    conversation: TemplatedConversation
    round_starts: list[int]  # The index of the first turn of each round but round 0.
    last_context: str  # The context of the last learned turn, which holds all earlier rounds as history.
    round_positions: list[int]  # Where the user's text of each of `round_starts` begins in `last_context`.

    @classmethod
    def create(cls, conversation: TemplatedConversation) -> Self | None:
        """Return None if the conversation is short, or if the text of any round depends on where the round stands."""
        roles = [turn.role for turn in conversation.turns[: conversation.learned_indexes[-1]]]
        round_starts = [index for index, pair in enumerate(pairwise(roles), 1) if pair == ("assistant", "user")]
        if len(round_starts) < MIN_ROUNDS:
            return None

        def render_as_history(start: int, stop: int) -> str:
            """Render round 0 and the turns from `start` to `stop`, up to where the next user's text would begin."""
            next_question = {"role": "user", "content": POSITION_MARKER}
            messages = [*conversation.messages[: round_starts[0]], *conversation.messages[start:stop], next_question]
            text = conversation.template.render(messages, conversation.options, generation_prompt=True)
            return text.rpartition(POSITION_MARKER)[0]

        last_context = conversation.render_context(conversation.learned_indexes[-1])
        first_round = render_as_history(0, 0)
        if not first_round or not last_context.startswith(first_round):
            return None
        round_positions = [len(first_round)]
        for start, stop in pairwise(round_starts):
            history = render_as_history(start, stop)
            round_text = history[len(first_round) :]
            if not history.startswith(first_round) or not last_context.startswith(round_text, round_positions[-1]):
                return None
            round_positions.append(round_positions[-1] + len(round_text))
        return cls(conversation, round_starts, last_context, round_positions)

    def render_turn(self, index: int) -> RenderedTurn:
        """Return what `TemplatedConversation.render_turn` would, and fall back on it where an excerpt does not fit."""
        current_round = bisect_right(self.round_starts, index) - 1  # This counts the entries of `round_starts`.
        previous_round = current_round - 1
        if previous_round <= 0:  # An excerpt would leave nothing out.
            return self.conversation.render_turn(index)

        turn_indexes = [*range(self.round_starts[0]), *range(self.round_starts[previous_round], index + 1)]
        context, target = self.conversation.excerpt(turn_indexes).render_turn(len(turn_indexes) - 1)

        first_round = self.last_context[: self.round_positions[0]]
        previous_start, previous_stop = self.round_positions[previous_round], self.round_positions[current_round]
        if not context.startswith(first_round + self.last_context[previous_start:previous_stop]):
            return self.conversation.render_turn(index)
        return RenderedTurn(self.last_context[:previous_start] + context[len(first_round) :], target)
