"""The three kinds of needle: the facts that are hidden in a document, and the questions about them.

Every value stands in quotes. The model's answer is begun for it, up to the opening quote, so that the value is the only
sensible continuation, whichever wording or markup the model would have chosen.
"""

import random
from collections.abc import Callable, Iterator
from itertools import product
from typing import NamedTuple


class Needle(NamedTuple):
    fact: str  # The sentence that has the value. Its place in the document is the needle's depth.
    question: str
    answer_opening: str  # The words of the answer that come before the value.
    value: str
    other_sentences: tuple[str, ...] = ()  # Distractors and the links of a chain. They go to random places.


# A topic is a subject with its possible values. No two topics have values of the same sort, so no needle has a
# plausible answer to another's question. The values are not those that a model would guess first, and none has a
# longer name that would be right too, as "Mount Etna" would be for "Etna".
_TOPICS = (
    ("the city where the ambassador was born", "Lisbon Nairobi Helsinki Santiago Hanoi Krakow"),
    ("the instrument that the mayor plays", "trombone cello bassoon banjo accordion clarinet"),
    ("the color of the new flag", "turquoise maroon magenta indigo beige lavender"),
    ("the metal in the old crown", "titanium nickel zinc cobalt tungsten platinum"),
    ("the fruit that the queen likes best", "papaya apricot guava lychee pomegranate tangerine"),
    ("the animal on the school badge", "giraffe walrus panther kangaroo armadillo antelope"),
    ("the language that the spy speaks", "Hungarian Swahili Tamil Basque Icelandic Mongolian"),
    ("the planet that the probe will visit", "Neptune Uranus Saturn Mercury Venus Pluto"),
    ("the sport that the bishop practices", "fencing archery badminton judo lacrosse curling"),
    ("the spice in the secret recipe", "cardamom nutmeg paprika turmeric coriander cumin"),
    ("the gemstone in the stolen ring", "topaz opal garnet amethyst onyx jasper"),
    ("the month of the royal wedding", "February October November August December January"),
    ("the dance that opens the ball", "tango polka foxtrot rumba mazurka samba"),
    ("the tree that the king planted", "sycamore eucalyptus juniper baobab cypress mahogany"),
    ("the flower in the general's portrait", "orchid tulip magnolia dahlia hyacinth carnation"),
    ("the shape of the magic mirror", "hexagon pentagon trapezoid octagon rhombus crescent"),
    ("the god of the ruined temple", "Osiris Poseidon Odin Anubis Hermes Horus"),
    ("the drink that the judge ordered", "lemonade espresso cider cocoa vermouth cappuccino"),
    ("the cheese that won the medal", "gouda feta mozzarella ricotta gorgonzola parmesan"),
    ("the subject that the prince studies", "geology linguistics economics chemistry sociology calculus"),
    ("the insect in the glass case", "dragonfly cricket termite hornet mantis cicada"),
    ("the game that the astronauts prefer", "backgammon dominoes mahjong poker bingo checkers"),
    ("the fabric of the wizard's robe", "denim corduroy flannel satin tweed cashmere"),
    ("the dinosaur in the museum", "Stegosaurus Diplodocus Iguanodon Allosaurus Velociraptor Ankylosaurus"),
)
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
    for subject, values in rng.sample(_TOPICS, len(_TOPICS)):
        opening = f'{subject.capitalize()} is "'
        value = rng.choice(values.split())
        yield Needle(f'{opening}{value}".', f"What is {subject}?", opening, value)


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

    for _ in _TOPICS:  # A document has room for as many needles of one kind as of another.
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
