"""Rollouts for the tests of GRPO: groups that share a prompt, and whole turns within it."""

import random

import torch

from tests.support import reference

IGNORE = -100


def rollout(*turns, **fields):
    """Join turns that alternate between the environment's and the model's."""
    labels = [token if index % 2 else IGNORE for index, turn in enumerate(turns) for token in turn]
    return {"input_ids": [token for turn in turns for token in turn], "labels": labels, **fields}


def branching_rollouts():
    """Three groups. In the first two, rollouts with opposite advantages share turns, and one is repeated."""
    rng = random.Random(0)

    def tokens(count):
        return [rng.randrange(3, 97) for _ in range(count)]

    records = []
    for group in range(2):
        prompt, first_turn, result = tokens(11 + 6 * group), tokens(4), tokens(3)
        last_turn = tokens(5)
        records += [
            rollout(prompt, first_turn, result, last_turn, reward=1.0, group=group),
            rollout(prompt, first_turn, result, last_turn[:2] + tokens(4), reward=-0.5, group=group),
            rollout(prompt, first_turn, reward=0.0, group=group),
            rollout(prompt, tokens(7), reward=2.0 * group, group=group),
            rollout(prompt, first_turn, result, last_turn, reward=-1.0, group=group),
        ]
    prompt = tokens(9)
    records.append(rollout(prompt, tokens(3), advantage=[0.5, -1.5, 0.25]))
    return [*records, rollout(prompt, tokens(6), advantage=-0.75)]


def with_log_probs(records, model, temperature=1.0, missing=()):
    """Add the log-probabilities of a sampler that differs from `model`, by token and by rollout."""
    generator = torch.Generator().manual_seed(0)
    completed = []
    for index, record in enumerate(records):
        log_probs = reference.token_log_probs(model, record, temperature).detach()
        noise = 0.3 * torch.randn(len(log_probs), generator=generator) + 0.5 * (index % 3 - 1)
        completed.append(
            record if index in missing else record | {"logprobs": (log_probs + noise).clamp(max=0).tolist()}
        )
    return completed
