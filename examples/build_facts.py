"""Build a synthetic dataset of logbooks. Each is filler prose with a few facts in it, and has a question on each fact.

    python examples/build_facts.py --out data/facts.jsonl

Held-out documents (`split: test`) use names and values that no training document has, so a model can only answer
their questions by reading. Facts come in pairs of the same kind, so the model must also pick the right one of the two.

This command built examples/demo.jsonl:

    python examples/build_facts.py --out examples/demo.jsonl --documents 12 --held-out 0 --questions 4 \\
        --min-tokens 520 --max-tokens 580 --answer-format "The log says: {}. Over."
"""

from __future__ import annotations

import argparse
import json
import random
import string
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MOST_QUESTIONS = 40  # a held-out document draws its names from about 150 of each kind

FIRST_WORDS = (
    "Arctic Autumn Bitter Black Blue Bright Broken Copper Crooked Distant Eastern Golden Green Hidden Hollow Iron "
    "Little Lonely Midnight Narrow Northern Painted Quiet Red Salt Silver Southern Western White Winter"
)
SHIP_WORDS = (
    "Anchor Arrow Badger Comet Compass Dolphin Eagle Falcon Feather Gull Heron Horizon Kettle Lantern Otter Pelican "
    "Sparrow Spindle Thistle Walrus"
)
PLACE_WORDS = (
    "Bank Bay Bluff Cape Cliff Cove Creek Ferry Harbor Inlet Island Landing Ledge Marsh Point Reef Ridge Rock Shoal "
    "Sound"
)
FILLER = (
    "The wind backed to the {side} {time} and brought {weather} with it.",
    "{Crew} spent the {spell} mending {gear} in the lee of the {building}.",
    "Nothing passed the outer buoy {time} except a raft of {birds}.",
    "A delivery of {goods} was counted twice and stored in the {building}.",
    "The roof of the {building} leaks again on the {side} side, and a bucket now stands under it.",
    "There was {weather} for most of the {spell}, so little was done outdoors.",
    "{Crew} walked the shore {time} and found only weed and driftwood.",
    "The glass fell slowly through the {spell}, though the sea stayed {sea}.",
    "We are short of {goods}, and more has been ordered with the next mail.",
    "Some {birds} have settled behind the {building} and will not be moved.",
    "The tide turned {time}, leaving the channel {sea} for about an hour.",
    "{Crew} gave the door of the {building} a second coat of paint.",
    "Smoke was seen far to the {side} {time}, but no vessel came of it.",
    "The spare {gear} had been put away damp and had to be laid out in the yard.",
    "Supper was late because {crew} would not leave the {gear} half finished.",
    "The path to the {building} is under water at high tide and should be raised with gravel.",
    "After a whole {spell} of {weather}, the hills to the {side} stood out very clearly.",
    "The stove in the {building} draws badly whenever the wind is in the {side}.",
    "{Crew} traded some {goods} for fresh fish and thought it a fair bargain.",
    "It was agreed {time} that the old {gear} will serve for one more season.",
    "The clock in the {building} lost a few minutes and was set right {time}.",
    "The water was so {sea} that {crew} stopped work for a while to look at it.",
    "Mice have been at the {goods}, and the cat shows no interest in the matter.",
    "A long line of {birds} went over {time}, heading {side} and flying low.",
)
SLOTS = {
    "birds": ["ducks", "geese", "terns", "gannets", "puffins", "cormorants"],
    "building": ["boathouse", "workshop", "storeroom", "pump house", "kitchen", "watch hut", "coal shed"],
    "crew": ["the deck hands", "the night watch", "the carpenters", "the relief crew", "the pilots", "the cooks"],
    "gear": ["nets", "ropes", "sails", "oars", "ladders", "tarpaulins", "fenders"],
    "goods": ["flour", "lamp oil", "coal", "tea", "rice", "soap", "tar", "oatmeal"],
    "sea": ["calm", "smooth", "choppy", "dark", "rough", "clear"],
    "side": ["north", "south", "east", "west", "northwest", "southeast"],
    "spell": ["morning", "afternoon", "evening", "night", "week"],
    "time": ["at dawn", "before noon", "toward dusk", "after dark", "at midday", "soon after breakfast"],
    "weather": ["thin rain", "sleet", "heavy fog", "hail", "low cloud", "steady drizzle"],
}

Draw = Callable[[random.Random], str]


def ship(rng: random.Random) -> str:
    return f"{rng.choice(FIRST_WORDS.split())} {rng.choice(SHIP_WORDS.split())}"


def place(rng: random.Random) -> str:
    return f"{rng.choice(FIRST_WORDS.split())} {rng.choice(PLACE_WORDS.split())}"


def number(rng: random.Random) -> str:
    return str(rng.randrange(100, 1000))


def code(rng: random.Random) -> str:
    return f"{rng.choice(string.ascii_uppercase)}{rng.randrange(10, 100)}"


class Kind(NamedTuple):
    fact: str
    question: str
    name: Draw
    value: Draw


KINDS = (
    Kind("The {name} is bound for {value}.", "Where is the {name} bound?", ship, place),
    Kind("The {name} carries {value} barrels.", "How many barrels does the {name} carry?", ship, number),
    Kind("The station at {name} has the call sign {value}.", "What is the call sign of {name}?", place, code),
    Kind("The well at {name} is {value} feet deep.", "How many feet deep is the well at {name}?", place, number),
    Kind("Mail for {name} goes by the {value}.", "Which ship takes the mail for {name}?", place, ship),
    Kind("The {name} is moored at berth {value}.", "At which berth is the {name} moored?", ship, code),
)


def fresh(draw: Draw, rng: random.Random, used: set[str], held_out: bool) -> str:
    """A name or value that this document has not used. A quarter of them all, by hash, are only ever held out."""
    while True:
        text = draw(rng)
        if text not in used and (zlib.crc32(text.encode()) % 4 == 0) == held_out:
            used.add(text)
            return text


def filler(rng: random.Random) -> Iterator[str]:
    while True:
        for sentence in rng.sample(FILLER, len(FILLER)):
            words = {slot: rng.choice(choices) for slot, choices in SLOTS.items()}
            yield sentence.format(**words, Crew=words["crew"].capitalize())


def document(
    rng: random.Random, count: Callable[[str], int], tokens: int, questions: int, answer_format: str, held_out: bool
) -> dict[str, Any]:
    """A record whose context has at most `tokens` tokens, and is at most a sentence short of them."""
    used: set[str] = set()
    kinds, facts, qa = rng.sample(KINDS, len(KINDS)), [], []
    for index in range(questions):
        kind = kinds[index // 2 % len(kinds)]
        name, value = (fresh(draw, rng, used, held_out) for draw in (kind.name, kind.value))
        facts.append(kind.fact.format(name=name, value=value))
        qa.append({"question": kind.question.format(name=name), "answer": answer_format.replace("{}", value)})

    room = tokens - sum(count(" " + fact) for fact in facts) - 1  # the first word has no space before it
    if room < 0:
        raise ValueError(f"{questions} facts do not fit in {tokens} tokens. Raise --min-tokens, or lower --questions.")
    sentences = []
    for sentence in filler(rng):
        if (room := room - count(" " + sentence)) < 0:
            break
        sentences.append(sentence)
    for fact in facts:
        sentences.insert(rng.randint(0, len(sentences)), fact)
    rng.shuffle(qa)
    return {"context": " ".join(sentences), "qa": qa}


def as_pairs(record: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For each question, the rejected answers are those of the others that ask the same kind of thing."""

    def kind(item: dict[str, str]) -> int:
        return next(n for n, one in enumerate(KINDS) if item["question"].startswith(one.question.partition("{")[0]))

    rest = {key: value for key, value in record.items() if key != "qa"}
    for item in record["qa"]:
        if others := [other["answer"] for other in record["qa"] if other is not item and kind(other) == kind(item)]:
            yield rest | {"question": item["question"], "chosen": item["answer"], "rejected": others}


def records(args: argparse.Namespace, count: Callable[[str], int]) -> Iterator[dict[str, Any]]:
    for split, documents in (("train", args.documents), ("test", args.held_out)):
        # A generator for each split: more training documents leave the held-out ones as they were.
        # Pairs are of other training documents, and of the same held-out ones.
        rng = random.Random(f"{args.seed} {split}{' pairs' * (args.pairs and split == 'train')}")
        # Evenly spread in ratio, so that each doubling of the length has as many documents.
        ratio = args.max_tokens / args.min_tokens
        lengths = [round(args.min_tokens * ratio ** (index / max(documents - 1, 1))) for index in range(documents)]
        rng.shuffle(lengths)
        for tokens in lengths:
            record = document(rng, count, tokens, args.questions, args.answer_format, held_out=split == "test")
            record |= {"split": split} if args.held_out else {}
            yield from as_pairs(record) if args.pairs else [record]


def build(args: argparse.Namespace) -> str:
    if args.out.exists() and not args.overwrite:
        raise ValueError(f"{args.out} already exists. Pass --overwrite to replace it.")
    if min(args.documents, args.held_out) < 0 or args.documents + args.held_out == 0:
        raise ValueError("--documents and --held-out must not be negative, and at least one of them must be above 0.")
    if not 0 < args.min_tokens <= args.max_tokens:
        raise ValueError("--min-tokens must be above 0, and --max-tokens must be at least --min-tokens.")
    if not 1 <= args.questions <= MOST_QUESTIONS:
        raise ValueError(f"--questions is {args.questions}. Expected a number from 1 to {MOST_QUESTIONS}.")
    if args.pairs and args.questions % 2:
        raise ValueError("--pairs needs an even number of --questions, because facts come in pairs of the same kind.")
    if "{}" not in args.answer_format:
        raise ValueError("--answer-format must contain {}, which is replaced by the fact's value.")
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)
    except (OSError, ValueError) as error:
        raise ValueError(f"Cannot load --tokenizer {args.tokenizer}: {str(error).splitlines()[0]}") from None
    made = list(records(args, lambda text: len(tokenizer.encode(text, add_special_tokens=False))))
    args.out.parent.mkdir(parents=True, exist_ok=True)
    with args.out.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(record) + "\n" for record in made)
    return f"Wrote {args.documents:,} training and {args.held_out:,} held-out documents to {args.out}."


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--out", type=Path, required=True, help="the JSONL file to write")
    add("--overwrite", action="store_true", help="replace --out if it exists")
    add("--documents", type=int, default=64, help="the number of training documents (default: %(default)s)")
    add("--held-out", type=int, default=24, help="the number of evaluation documents (default: %(default)s)")
    add("--questions", type=int, default=6, help="the facts and questions per document (default: %(default)s)")
    add("--min-tokens", type=int, default=256, help="the tokens in the shortest document (default: %(default)s)")
    add("--max-tokens", type=int, default=1900, help="the tokens in the longest document (default: %(default)s)")
    add("--answer-format", default="{}", help="the answer's text, with {} for the value (default: the value alone)")
    add(
        "--pairs",
        action="store_true",
        help="write preference pairs, whose rejected answers are the values of the document's other facts of that kind",
    )
    add(
        "--tokenizer",
        default="HuggingFaceTB/SmolLM2-135M",
        help="the Hub id or folder of the tokenizer that measures the lengths (default: %(default)s)",
    )
    add("--seed", type=int, default=0, help="the random seed (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        print(build(args))
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
