"""Longrope turns a long example by other frequencies than a short one, so the two never share a trunk."""

from collections import Counter

import pytest

from tests.data.support import answered, run_ranks
from ulysft import RowStream

SWITCH = 20
FACTORS = {"short_factor": [1.0], "long_factor": [2.0]}
LONGROPE = {"rope_type": "longrope", "factor": 32, "original_max_position_embeddings": SWITCH, **FACTORS}


def layout(config):
    """The examples' lengths on each trunk, and each example that has none."""
    found = []
    for segments in (batch["segments"] for batch in RowStream(config, rank=0, world_size=1)):
        for at, one in enumerate(segments):
            lengths = sorted(one.length + branch.length for branch in segments if branch.trunk == at)
            found += [lengths or [one.length]] if one.trunk is None else []
    return sorted(found)


def pair(prompt, chosen, *rejected):
    others = [[4 + number] * length for number, length in enumerate(rejected)]
    return {"prompt": [2] * prompt, "chosen": [3] * chosen, "rejected": others}


@pytest.mark.parametrize("streaming", [False, True])
def test_a_document_is_shared_on_each_side_of_the_switch(desk, streaming):
    path = desk.write([answered([2] * 16, [3 + length] * length) for length in (3, 5, 4, 6)])
    settings = {"share_context": True, "seq_len": 64, "streaming": streaming, "train__max_steps": 1}
    assert layout(desk.config(path, **settings)) == [[19, 20, 21, 22]]
    assert layout(desk.config(path, model__rope=LONGROPE, **settings)) == [[19, 20], [21, 22]]


@pytest.mark.parametrize("streaming", [False, True])
def test_a_pair_across_the_switch_has_no_trunk(desk, streaming):
    records = [pair(16, 3, 4), pair(16, 4, 2, 5), pair(16, 6, 7)]
    settings = {"share_context": True, "seq_len": 41, "streaming": streaming, "model__rope": LONGROPE}
    config = desk.config(records, task="reward", **settings)
    assert layout(config) == [[18], [19, 20], [20], [20], [21], [22, 23]]
    met = Counter((len(chosen), len(other)) for step in run_ranks(config) for chosen, other in step.pairs)
    assert met == Counter([(19, 20), (20, 18), (20, 21), (22, 23)])


def test_a_pair_that_needs_its_prompt_twice_is_refused_or_trimmed(desk):
    path, settings = desk.write([pair(16, 2, 10)]), {"task": "reward", "model__rope": LONGROPE}
    refusal = desk.refusal(path, seq_len=40, **settings)
    assert "prompt counts twice" in refusal and "data.seq_len=44" in refusal
    assert layout(desk.config(path, seq_len=39, overlong="trim_context", **settings)) == [[15], [23]]
    assert layout(desk.config(path, seq_len=28, overlong="trim_context", **settings)) == [[12, 20]]
