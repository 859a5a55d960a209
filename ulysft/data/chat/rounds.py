"""The turns of a long conversation, without rendering its whole history again for each.

A round is a user's turn with all that answers it. Templates rewrite the last round or two, and write each earlier one
the same wherever it stands. So a turn is rendered after the first round and the one before its own, and the rounds
between them are taken from the last turn's context.
"""

from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

from ulysft.data.chat.conversation import MARK, Conversation

MANY_ROUNDS = 24  # fewer are as quick to render whole

Answer = Callable[[int], tuple[str, str]]


def by_rounds(talk: Conversation) -> Answer | None:
    """In place of `talk.answer`. None unless each round is seen to be written as it is in the whole conversation."""
    roles = [turn.role for turn in talk.turns[: talk.learned[-1]]]
    starts = [at for at, pair in enumerate(pairwise(roles), 1) if pair == ("assistant", "user")]
    if len(starts) < MANY_ROUNDS:
        return None

    def as_history(start: int, stop: int) -> str:
        """Up to where the next user's text begins."""
        messages = [*talk.messages[: starts[0]], *talk.messages[start:stop], {"role": "user", "content": MARK}]
        return talk.template.render(messages, talk.options, prompt=True).rpartition(MARK)[0]

    whole, first = talk.context(talk.learned[-1]), as_history(0, 0)
    places = [len(first)]  # where each of `starts` lies in `whole`
    for start, stop in pairwise(starts):
        text = as_history(start, stop)
        if not (first and text.startswith(first) and whole.startswith(text[len(first) :], places[-1])):
            return None
        places.append(places[-1] + len(text) - len(first))

    def answer(at: int) -> tuple[str, str]:
        if (before := bisect_right(starts, at) - 2) > 0:
            excerpt = talk.excerpt([*range(starts[0]), *range(starts[before], at + 1)])
            context, target = excerpt.answer(len(excerpt.turns) - 1)
            if context.startswith(first + whole[places[before] : places[before + 1]]):
                return whole[: places[before]] + context[len(first) :], target
        return talk.answer(at)

    return answer if whole.startswith(first) else None
