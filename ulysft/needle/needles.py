"""The three kinds of needle: the facts that are hidden in a document, and the questions about them.

The model's answer is begun for it, so that the value is the only sensible continuation, whichever wording the model
would have chosen.
"""

import random
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple

from ulysft.needle.topics import TOPICS

# A model may put this many characters of white space and markup before the value, as in ` **"Lisbon"**`.
MAX_MARKUP = 4


class Needle(NamedTuple):
    fact: str  # The sentence that has the value. Its place in the document is the needle's depth.
    question: str
    answer_opening: str  # The words of the answer that come before the value.
    value: str
    other_sentences: tuple[str, ...] = ()  # Distractors and the links of a chain. They go to random places.

    @property
    def max_value_tokens(self) -> int:
        """The most tokens that a right answer can take, whichever tokens the model spells it with."""
        return MAX_MARKUP + len(self.value)


_ADJECTIVES = (
    "amber brave calm dusty eager faint gentle hasty idle jolly keen lucky merry noble odd proud quick rusty shy tidy "
    "upper vivid witty young"
)
_NOUNS = (
    "acorn beacon candle drum engine fossil globe hammer island jacket kite lemon marble needle oyster pencil quilt "
    "rocket saddle tunnel urchin valve whistle zebra"
)
_CHAIN_LINKS = 2
_CODES = range(100_000, 1_000_000)


def _single_needles(rng: random.Random) -> Iterator[Needle]:
    """Each needle is on a topic of its own."""
    for topic in rng.sample(TOPICS, len(TOPICS)):
        value = rng.choice(topic.values.split())
        yield Needle(f"{topic.opening} {value}.", topic.question, f"{topic.opening} ", value)


def _multi_needles(rng: random.Random) -> Iterator[Needle]:
    return _locker_needles(rng, links=0)


def _chain_needles(rng: random.Random) -> Iterator[Needle]:
    return _locker_needles(rng, links=_CHAIN_LINKS)


def _locker_needles(rng: random.Random, links: int) -> Iterator[Needle]:
    """Each needle is a locker's code, with two distractors: the codes of lockers that share a word of its name.

    With `links`, the question is about another locker, from which that many references lead to the one with the code.
    """
    unused_names = list(product(_ADJECTIVES.split(), _NOUNS.split()))
    rng.shuffle(unused_names)
    unused_codes = rng.sample(_CODES, len(unused_names))

    def take_name(with_word: str | None = None) -> str:
        name = next(name for name in unused_names if with_word is None or with_word in name)
        unused_names.remove(name)
        return "-".join(name)

    def opening_for(name: str) -> str:
        return f'The code of locker {name} is "'

    for _ in TOPICS:  # A document has room for as many needles of one kind as of another.
        name, code = take_name(), str(unused_codes.pop())
        fact = f'{opening_for(name)}{code}".'
        other_sentences = [f'{opening_for(take_name(word))}{unused_codes.pop()}".' for word in name.split("-")]
        for _ in range(links):
            referring_name = take_name()
            other_sentences.append(f"Locker {referring_name} has the same code as locker {name}.")
            name = referring_name
        yield Needle(fact, f"What is the code of locker {name}?", opening_for(name), code, tuple(other_sentences))


# Each kind's function yields, in a random order, as many needles as may be in one document together.
KINDS: dict[str, Callable[[random.Random], Iterator[Needle]]] = {
    "single": _single_needles,
    "multi": _multi_needles,
    "chain": _chain_needles,
}
