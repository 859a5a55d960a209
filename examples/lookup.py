"""A small task for online GRPO: the model reads where four people live, and must say where one of them lives.

The settings are in examples/lookup.yaml. They use `make_prompt` as the data's transform, so that a prompt needs nothing
but a number in examples/lookup.jsonl, and `reward` as the reward function.
"""

from __future__ import annotations

import random
from typing import Any

NAMES = ("Anna", "Ben", "Carla", "David", "Emma", "Felix", "Grace", "Henry", "Irene", "Jack", "Kate", "Leo", "Maria")
CITIES = ("Athens", "Berlin", "Cairo", "Dublin", "Lima", "London", "Madrid", "Oslo", "Paris", "Rome", "Tokyo", "Vienna")
PEOPLE = 4


def make_prompt(record: dict[str, Any]) -> list[dict[str, Any]]:
    """Turn a range of seeds into prompts. Each has the right answer in its field `city`."""
    prompts = []
    for seed in range(record["first_seed"], record["first_seed"] + record["prompts"]):
        generator = random.Random(seed)
        homes = dict(zip(generator.sample(NAMES, PEOPLE), generator.sample(CITIES, PEOPLE), strict=True))
        name = generator.choice(list(homes))
        facts = " ".join(f"{person} lives in {city}." for person, city in homes.items())
        question = {"role": "user", "content": f"{facts} Where does {name} live?"}
        prompts.append({"prompt": [question], "city": homes[name], "split": record["split"]})
    return prompts


def reward(completions: list[list[dict[str, str]]], city: list[str]) -> list[float]:
    """Give 1 to each answer that names the right city and no other."""
    rewards = []
    for messages, right_city in zip(completions, city, strict=True):
        named_cities = [candidate for candidate in CITIES if candidate in messages[-1]["content"]]
        rewards.append(float(named_cities == [right_city]))
    return rewards
