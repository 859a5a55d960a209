import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ulysft import UserError, plan_steps
from ulysft.steps import Schedule


@pytest.mark.parametrize(("sp", "steps"), [("auto", 10), (1, 10), (2, 20), (8, 77), ("node", 77)])
def test_ten_million_tokens_on_eight_ranks(sp, steps):
    plan = plan_steps(tokens="10M", seq_len=2048, micro_batch_size=64, world_size=8, sequence_parallel=sp)
    assert (plan.max_steps, plan.rows) == (steps, 4883)
    assert plan.tokens_per_step == 2048 * plan.rows_per_step == 2048 * 64 * 8 // plan.sequence_parallel


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(rows=st.integers(1, 500), sizes=st.tuples(*[st.integers(1, 4)] * 5))
def test_the_steps_are_those_that_dealing_out_the_rows_takes(rows, sizes):
    micro_batch_size, grad_accum, dp, sp, epochs = sizes
    batch = {"micro_batch_size": micro_batch_size, "grad_accum": grad_accum}
    plan = plan_steps(rows=rows, world_size=dp * sp, sequence_parallel=sp, epochs=epochs, **batch)
    assert plan.max_steps == sum(1 for _ in range(epochs) for _ in range(0, rows, micro_batch_size * grad_accum * dp))


@pytest.mark.parametrize(
    ("given_", "sp"),
    [
        ({"seq_len": 16_384, "world_size": 8}, 1),
        ({"seq_len": 16_385, "world_size": 8}, 2),
        ({"seq_len": 131_072, "world_size": 16}, 8),
        ({"seq_len": 10**6, "world_size": 16, "gpus_per_node": 4}, 4),
        ({"seq_len": 10**6, "world_size": 8, "heads": 6}, 4),
        ({"seq_len": 40_000, "world_size": 6}, 3),
    ],
)
def test_auto_takes_the_fewest_ranks_of_a_node_that_do(given_, sp):
    assert plan_steps(rows=10, **given_).sequence_parallel == sp


def test_max_steps_wins_over_a_budget_which_wins_over_epochs():
    data = {"rows": 10, "seq_len": 100, "epochs": 1.1}
    assert plan_steps(**data).max_steps == 11
    assert plan_steps(**data, token_budget=301).max_steps == 4
    assert plan_steps(**data, token_budget=301, max_steps=2).max_steps == 2


def test_a_global_batch_is_the_same_on_any_number_of_ranks():
    plans = [plan_steps(rows=100, global_batch_size=8, world_size=world) for world in (1, 2, 8)]
    assert [(plan.max_steps, plan.grad_accum) for plan in plans] == [(13, 8), (13, 4), (13, 1)]
    resumed = plan_steps(rows=100, world_size=3, resumed_rows_per_step=8)
    assert (resumed.max_steps, resumed.grad_accum) == (13, 3)


@pytest.mark.parametrize(
    ("given_", "said"),
    [
        ({}, "nothing to count"),
        ({"tokens": "10M"}, "--seq-len"),
        ({"tokens": "lots", "seq_len": 8}, "'lots'"),
        ({"tokens": 8, "rows": 1}, "only one of the two"),
        ({"rows": 0}, "rows is 0"),
        ({"rows": 1, "epochs": math.nan}, "epochs is nan"),
        ({"rows": 1, "world_size": 8, "sequence_parallel": 3}, "does not divide"),
        ({"rows": 1, "world_size": 2, "global_batch_size": 3}, "Set train.global_batch_size=4"),
        ({"rows": 1, "grad_accum": 2, "global_batch_size": 4}, "contradicts"),
    ],
)
def test_what_cannot_be_counted_is_refused(given_, said):
    with pytest.raises(UserError, match=said):
        plan_steps(**given_)


@pytest.mark.parametrize(
    ("decay", "after"),
    [("constant", [1, 1, 1, 1]), ("linear", [1, 0.75, 0.5, 0.25]), ("cosine", [1, 0.853553, 0.5, 0.146447])],
)
def test_no_step_has_a_rate_of_zero(decay, after):
    schedule = Schedule(peak=1, max_steps=6, warmup_steps=2, decay=decay)
    assert [schedule.rate(step) for step in range(1, 7)] == pytest.approx([0.5, 1, *after], abs=1e-6)


@pytest.mark.parametrize(("setting", "sp"), [(8, 8), ("auto", 4), ("node", 4)])
def test_only_a_number_gives_more_ranks_than_heads(setting, sp):
    assert plan_steps(rows=8, seq_len=2**20, world_size=8, sequence_parallel=setting, heads=4).sequence_parallel == sp
