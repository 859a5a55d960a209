"""The topics of the `single` needles, which share a document and must not distract from each other.

No two topics have values of the same sort, so no needle has a plausible answer to another's question. No two have the
same form of sentence either: after several sentences of one form, a model expects a new word there, and not a copy.
The values are not those that a model would guess first, and none has a longer name that would be right too, as "Mount
Etna" would be for "Etna".
"""

from typing import NamedTuple


class Topic(NamedTuple):
    opening: str  # The value completes this sentence.
    question: str
    values: str  # The possible values, with spaces between them.


TOPICS = (
    Topic(
        "The ambassador was born in",
        "In which city was the ambassador born?",
        "Lisbon Nairobi Helsinki Santiago Hanoi Krakow",
    ),
    Topic(
        "Every Sunday the mayor plays the",
        "Which instrument does the mayor play?",
        "trombone cello bassoon banjo accordion clarinet",
    ),
    Topic(
        "Our new flag will be dyed",
        "What color will the new flag be dyed?",
        "turquoise maroon magenta indigo beige lavender",
    ),
    Topic(
        "Jewelers say the old crown consists of pure",
        "Of which metal does the old crown consist?",
        "titanium nickel zinc cobalt tungsten platinum",
    ),
    Topic(
        "Of all fruits, the queen prefers",
        "Which fruit does the queen prefer?",
        "papaya apricot guava lychee pomegranate tangerine",
    ),
    Topic(
        "On the school badge stands a golden",
        "Which animal stands on the school badge?",
        "giraffe walrus panther kangaroo armadillo antelope",
    ),
    Topic(
        "The captured spy speaks fluent",
        "Which language does the spy speak?",
        "Hungarian Swahili Tamil Basque Icelandic Mongolian",
    ),
    Topic(
        "Next year a space probe will orbit",
        "Which planet will the space probe orbit?",
        "Neptune Uranus Saturn Mercury Venus Pluto",
    ),
    Topic(
        "The bishop is a national champion at",
        "In which sport is the bishop a champion?",
        "fencing archery badminton judo lacrosse curling",
    ),
    Topic(
        "The secret recipe calls for ground",
        "Which spice does the secret recipe call for?",
        "cardamom nutmeg paprika turmeric coriander cumin",
    ),
    Topic(
        "The stolen ring was set with one large",
        "With which gemstone was the stolen ring set?",
        "topaz opal garnet amethyst onyx jasper",
    ),
    Topic(
        "The royal wedding takes place next",
        "In which month is the royal wedding?",
        "February October November August December January",
    ),
    Topic(
        "Tonight's ball opens with a lively",
        "With which dance does the ball open?",
        "tango polka foxtrot rumba mazurka samba",
    ),
    Topic(
        "To mark his jubilee, the king planted a young",
        "Which tree did the king plant?",
        "sycamore eucalyptus juniper baobab cypress mahogany",
    ),
    Topic(
        "In his portrait, the general wears a white",
        "Which flower does the general wear?",
        "orchid tulip magnolia dahlia hyacinth carnation",
    ),
    Topic(
        "The magic mirror is shaped like a perfect",
        "What is the magic mirror shaped like?",
        "hexagon pentagon trapezoid octagon rhombus crescent",
    ),
    Topic(
        "Pilgrims built the ruined temple to honor",
        "Which god does the ruined temple honor?",
        "Osiris Poseidon Odin Anubis Hermes Horus",
    ),
    Topic(
        "After the trial, the judge drank some",
        "What did the judge drink?",
        "lemonade espresso cider cocoa vermouth cappuccino",
    ),
    Topic(
        "The gold medal for cheese went to a smoked",
        "Which cheese won the gold medal?",
        "gouda feta mozzarella ricotta gorgonzola parmesan",
    ),
    Topic(
        "At university the prince studies",
        "Which subject does the prince study?",
        "geology linguistics economics chemistry sociology calculus",
    ),
    Topic(
        "The glass case displays a giant",
        "Which insect does the glass case display?",
        "dragonfly cricket termite hornet mantis cicada",
    ),
    Topic(
        "Astronauts spend their free time playing",
        "Which game do the astronauts play?",
        "backgammon dominoes mahjong poker bingo checkers",
    ),
    Topic(
        "The wizard wears a robe of thick",
        "Of which fabric is the wizard's robe?",
        "denim corduroy flannel satin tweed cashmere",
    ),
    Topic(
        "The museum has bought the skeleton of a baby",
        "Which dinosaur's skeleton has the museum bought?",
        "Stegosaurus Diplodocus Iguanodon Allosaurus Velociraptor Ankylosaurus",
    ),
)
