"""The bundled haystack: an endless account of life in a valley, which is put together from sentence patterns.

It has no digits and no quotes, and nothing on the topics of the needles.
"""

import random
import re

_PATTERNS = (
    "{when}, {person} carried {load} up to {place} and {came_back}.",
    "{person} said that {thing} at {place} had been {state} for {duration}.",
    "Nobody in {group} could remember when {thing} was last {repaired}.",
    "The road to {place} was {road}, so {person} went round by {place}.",
    "{group} met {when} to talk about {matter}, but {outcome}.",
    "It took {person} {duration} to {chore}, mostly because {reason}.",
    "According to {person}, {matter} will have to wait until {event}.",
    "A letter about {matter} reached {place} {when}, and {outcome}.",
    "{person} offered to {chore} if {person} would {chore}.",
    "From {place} one can see {sight}, at least {when}.",
    "{thing} was {repaired} before {event}, although {reason}.",
    "Visitors often ask why {thing} is {state}, and are told that {reason}.",
    "After {event}, {group} found {load} left behind at {place}.",
    "{person} has been meaning to {chore} for {duration}.",
    "There was some talk of moving {thing} to {place}, but {outcome}.",
    "{when}, while {person} was trying to {chore}, {group} stood by and gave advice.",
    "The accounts show that {load} went to {place} shortly before {event}.",
    "Since {reason}, {group} agreed to {chore} themselves.",
    "{person} stopped at {place} to look at {sight}, and {came_back}.",
    "Anyone who needs {load} should ask {person}, who is usually at {place}.",
    "In earlier years the track beyond {place} was never so {road}.",
    "{person} and {person} have disagreed about {matter} ever since {event}.",
    "It is hoped that {thing} can be {repaired} within {duration}.",
    "Children on their way to {place} like to stop and watch {sight}.",
    "Would it have been wiser to {chore} before {event}? {person} thinks so.",
    "{group} borrowed {load} and kept quiet about it for {duration}.",
    "Although {thing} is {state}, {person} will not hear of replacing it.",
    "The notice at {place} asks everyone to be patient about {matter}.",
    "Once {event} was over, {person} had time to {chore}.",
    "{person} wrote to {group} about {matter}, adding that {reason}.",
)
_CHOICES = {
    "when": "early in the morning|late in the day|on market day|around noon|in clear weather|at the end of the week",
    "person": (
        "the miller|the innkeeper|a neighbor|the shepherd|the baker's son|an old farmer|the clerk|the ferryman|"
        "the weaver's daughter|a lodger|the carter|the beekeeper|a cousin from the hills|the gardener"
    ),
    "group": "the parish council|the tenants|the haymakers|the families downstream|the apprentices|the stallholders",
    "load": (
        "a sack of barley|some planks|a basket of turnips|several bundles of straw|a coil of twine|a crate of jars|"
        "a load of firewood|a pair of buckets|a heap of roof tiles|a barrow of sand"
    ),
    "place": (
        "the mill|the upper meadow|the quarry|the inn|the ford|the orchard|the village hall|the far barn|the weir|"
        "the crossroads|the bakery|the common|the sawpit|the lower farm"
    ),
    "came_back": "came back before supper|was not seen again that day|returned in a better mood|stayed for a chat",
    "thing": "the footbridge|the big gate|the water trough|the hay wagon|the stone wall|the signpost|the bread oven",
    "state": "in poor repair|leaning badly|covered in moss|out of use|half buried in nettles|held together with wire",
    "duration": "a fortnight|most of the summer|several weeks|the better part of a year|a few days|a whole winter",
    "repaired": "fixed|inspected|cleaned|rebuilt|put in order|strengthened",
    "road": "muddy|overgrown|crowded with carts|deeply rutted|slippery|dusty",
    "matter": (
        "the grazing rights|the price of seed|the new drain|the boundary hedge|the rent of the stalls|"
        "the upkeep of the lanes|the sharing of the well|the sale of the timber"
    ),
    "outcome": "nothing was decided|the matter was put off|opinions were divided|little came of it|few took notice",
    "chore": (
        "clear the ditch|stack the logs|trim the hedges|sweep the loft|sort the seed potatoes|sharpen the scythes|"
        "whitewash the cellar|patch the thatch|weed the beds|grease the axles"
    ),
    "reason": (
        "the ground was too wet|help is hard to find|the tools had been lent out|money is short|"
        "the days are getting shorter|the stream was high|everyone was busy elsewhere"
    ),
    "event": "the harvest|the spring fair|the great thaw|the shearing|the autumn storms|the plowing|the long drought",
    "sight": "the mist over the fields|the turning mill wheel|the chimney smoke|barges on the river|the far woods",
}
_SLOT = re.compile(r"\{(\w+)\}")
_SENTENCE_START = re.compile(r"^\w|(?<=\? )\w")
_SENTENCES_IN_A_PARAGRAPH = range(3, 9)


def generate_prose(rng: random.Random, characters: int) -> str:
    """Return whole paragraphs with at least this many characters."""
    choices = {slot: options.split("|") for slot, options in _CHOICES.items()}
    paragraphs = []
    while characters > 0:
        patterns = rng.sample(_PATTERNS, rng.choice(_SENTENCES_IN_A_PARAGRAPH))
        paragraphs.append(" ".join(_fill_in(pattern, choices, rng) for pattern in patterns))
        characters -= len(paragraphs[-1])
    return "\n\n".join(paragraphs)


def _fill_in(pattern: str, choices: dict[str, list[str]], rng: random.Random) -> str:
    """Make a sentence of a pattern. A slot that occurs twice gets two different choices."""
    drawn = {slot: rng.sample(choices[slot], 2) for slot in _SLOT.findall(pattern)}
    sentence = _SLOT.sub(lambda slot: drawn[slot[1]].pop(), pattern)
    return _SENTENCE_START.sub(lambda letter: letter[0].upper(), sentence)
