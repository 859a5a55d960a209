"""`data.weights`: how often each source's rows are taken, and that the count says so beforehand."""

import json
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.support import answered, run_ranks, ulysft
from ulysft import RowStream, UserError
from ulysft.data.packing.mixture import Mixture, Share

WEIGHTED = {"weights": [2, 0.25], "seq_len": 12, "train__global_batch_size": 4, "train__epochs": 4}


def sources(desk):
    """Two examples fill a row: 3 rows and 8. An example's first token tells its source."""
    return [
        desk.write([answered([first, n, 5, 6, 7], [8]) for n in range(count)]) for first, count in ((3, 6), (4, 16))
    ]


@pytest.mark.parametrize("more", [{}, {"shuffle": False}, {"share_context": "tree", "repeated_turns": "once"}])
def test_each_epoch_has_its_share_and_a_fraction_reaches_every_row(desk, more):
    config = desk.config(sources(desk), **WEIGHTED | more)
    steps = run_ranks(config, 2)
    assert len(steps) == 4 * 2
    for first in range(0, 8, 2):
        epoch = Counter(one.ids[:2] for step in steps[first : first + 2] for one in step.examples)
        assert sorted((ids[0], times) for ids, times in epoch.items()) == [(3, 2)] * 6 + [(4, 1)] * 4
    assert len({one.ids for step in steps for one in step.examples}) == 6 + 16
    assert run_ranks(config, 1, position=steps[2].info.position) == run_ranks(config, 1)[3:]


def test_the_count_and_the_summary(desk):
    files = sources(desk)
    argv = desk.argv(f"[{','.join(files)}]", **WEIGHTED)
    said = ulysft("steps", *argv).out
    assert "ceil(8 rows / 4 rows per step) = 2" in said and "8 steps of 4 rows" in said
    assert f"{files[1]} has 8 rows and weight 0.25, so it adds 2 rows to each epoch (25.0% of the supervised" in said
    assert [one["rows_per_epoch"] for one in json.loads(ulysft("prepare", "--json", *argv).out)["weights"]] == [6, 2]


def test_evaluation_is_not_weighted_and_other_weights_are_another_run(desk):
    files = sources(desk)
    plain, weighted = (desk.corpus(files, eval_fraction=0.25, **WEIGHTED | more) for more in ({"weights": None}, {}))
    held_out = (RowStream(one.config, rank=0, world_size=1, split="eval", corpus=one) for one in (plain, weighted))
    first, second = ([example for batch in rows for example in batch["examples"]] for rows in held_out)
    assert first == second != [] and plain.fingerprint != weighted.fingerprint


def test_mistakes(desk):
    files = sources(desk)
    with pytest.raises(UserError, match=r"data\.weights has 1 entry, but data\.train has 2"):
        desk.config(files, weights=[1])
    held_out = desk.write([answered([3, 4], [5]) | {"split": "test"}])
    assert f"{held_out} has no example to train on" in desk.refusal([files[0], held_out], **WEIGHTED)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 20)), min_size=1, max_size=3), st.integers(1, 40))
def test_the_rows_that_a_reference_scores_are_those_that_the_run_takes(sizes, steps):
    shares = [Share(range(10 * n, 10 * n + rows), taken) for n, (rows, taken) in enumerate(sizes)]
    mixture = Mixture(shares, 0)
    each = [epoch[at : at + 3] for epoch in map(mixture.epoch, range(steps)) for at in range(0, mixture.size, 3)]
    assert mixture.distinct_rows(steps, 3).tolist() == sorted({row for step in each[:steps] for row in step.tolist()})
