"""Rollouts from files: their groups and advantages, the split into training and evaluation, and bad records."""

import json
import math
from statistics import fmean, stdev

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.data import templates
from tests.data.support import Desk, answered, ulysft
from ulysft import RowStream, UserError, load_config
from ulysft.data.sources.records import EVAL, TRAIN


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


def group_of(prompt, rewards, **fields):
    """One rollout for each reward, on a prompt of ten tokens that the number `prompt` tells apart."""
    return [
        answered([prompt + 10] * 10, [100 + index, 3]) | {"reward": reward, **fields}
        for index, reward in enumerate(rewards)
    ]


def standardized(rewards):
    return [(reward - fmean(rewards)) / (stdev(rewards) + 1e-4) for reward in rewards]


def inspected(desk, data, **settings):
    outcome = ulysft("inspect", "--json", *desk.argv(data, task="grpo", **settings))
    assert outcome.status == 0, outcome.err
    return [json.loads(line) for line in outcome.out.splitlines()]


def advantages(desk, data, **settings):
    return [line["advantage"] for line in inspected(desk, data, **settings)]


def test_rollouts_are_compared_by_their_prompt_wherever_they_are_in_the_file(desk):
    first, second = group_of(1, [1, 0, 0.5]), group_of(2, [10, 30])
    records = [first[0], second[0], first[1], second[1], first[2]]
    a, b = standardized([1, 0, 0.5]), standardized([10, 30])
    assert advantages(desk, records) == pytest.approx([a[0], b[0], a[1], b[1], a[2]])
    assert advantages(desk, records, grpo__scale_rewards=False) == [0.5, -10, -0.5, 10, 0]


def test_a_named_group_joins_different_prompts_and_parts_equal_ones(desk):
    records = [*group_of(1, [1], group=7), *group_of(2, [3], group="7"), *group_of(3, [5], group=7.0)]
    records += group_of(1, [0, 1], group="other")
    assert advantages(desk, records, grpo__scale_rewards=False) == [-2, 0, 2, -0.5, 0.5]


def test_a_text_prompt_is_one_group_even_if_its_last_token_merges_with_some_answers(desk):
    desk.use_model()
    records = [{"prompt": "The keeper ro", "completion": text, "reward": n} for n, text in enumerate(["wed", "#"])]
    lines = inspected(desk, records, grpo__scale_rewards=False)
    assert len({line["labels"].count(-100) for line in lines}) == 2
    assert [line["advantage"] for line in lines] == [-0.5, 0.5]


def test_a_rollout_that_becomes_several_examples_counts_once_in_its_group(desk):
    templates.use_any_template(desk)

    def chat(turns, reward):
        messages = []
        for turn in range(turns):
            answer = f"<think>\nThought {reward}\n</think>\n\nReply {turn}"
            messages += [{"role": "user", "content": f"Ask {turn}"}, {"role": "assistant", "content": answer}]
        return {"messages": messages, "reward": reward}

    found = advantages(desk, [chat(3, 1), chat(1, 0)], grpo__scale_rewards=False, **templates.template("qwen3"))
    assert found == [0.5, 0.5, 0.5, -0.5]


def test_a_given_advantage_is_used_as_it_is_and_inspect_shows_it(desk):
    records = [
        answered([5, 6], [7, 8]) | {"advantage": 0.25, "reward": 9},
        answered([5, 6], [9, 8]) | {"advantage": [1, -2]},
    ]
    assert advantages(desk, records) == [0.25, [1, -2]]
    shown = ulysft("inspect", *desk.argv(records, task="grpo")).out
    assert "2 supervised, reward 9, advantage 0.25" in shown and "2 supervised, advantage -2 to 1" in shown


def test_groups_with_equal_rewards_are_not_computed_unless_the_kl_term_needs_them(desk):
    records = [*group_of(1, [0.1, 0.1, 0.1]), *group_of(2, [0, 1]), *group_of(3, [4])]
    assert len(advantages(desk, records)) == 2
    assert (
        "4 examples (no other rollout of the group scored differently)"
        in ulysft("steps", *desk.argv(records, task="grpo")).out
    )
    assert advantages(desk, records, grpo__beta=0.1, grpo__scale_rewards=False) == [0, 0, 0, -0.5, 0.5, 0]
    assert "several rollouts that scored differently" in desk.refusal(records[:3], task="grpo")


def test_rollouts_share_their_prompt_by_default(desk):
    def tokens(**settings):
        return sum(batch["step"].tokens for batch in RowStream(desk.config(records, task="grpo", **settings)))

    records = group_of(1, range(6))
    assert (tokens(), tokens(share_context=False)) == (9 + 6 * 3, 6 * 12)


def test_a_rollout_that_is_too_long_still_counts_for_its_groups_mean(desk):
    records = [*group_of(1, [0, 1]), answered([11] * 10, [50] * 40) | {"reward": 5}]
    assert advantages(desk, records, seq_len=20, overlong="drop", grpo__scale_rewards=False) == [-2, -1]


@pytest.mark.parametrize("fraction", [0.1, 0.3, 0.5])
def test_eval_fraction_never_splits_a_group_or_a_prompt(desk, fraction):
    records = []
    for number in range(20):  # Each group has two prompts, and every fourth group shares one with the next.
        records += [
            *group_of(2 * number, [0], group=number),
            *group_of(2 * number + 1 + (number % 4 == 0), [1], group=number),
        ]
    splits = desk.corpus(records, task="grpo", eval_fraction=fraction).training.row_plan.splits
    assert set(splits) == {TRAIN, EVAL}
    for key in (lambda record: record["group"], lambda record: record["input_ids"][0]):
        assert len({(key(record), split) for record, split in zip(records, splits, strict=True)}) == len(
            set(map(key, records))
        )


def test_a_group_that_is_partly_marked_for_evaluation_is_not_trained_on(desk):
    marked = group_of(1, [0, 1, 2])
    marked[0]["split"] = "test"
    assert [line.get("split") for line in inspected(desk, [*marked, *group_of(2, [0, 1])])] == ["eval", None, None]


def test_a_group_of_the_evaluation_file_is_not_trained_on_but_one_that_only_has_its_number_is(desk):
    training = [*group_of(1, [0, 1], group=0), *group_of(2, [0, 1], group=1)]
    evaluation = [*group_of(9, [0, 1], group=0), *group_of(2, [0, 1, 2, 3], group=1)[2:]]
    lines = inspected(desk, training, eval=desk.write(evaluation))
    assert [line["input_ids"][0] for line in lines if "split" not in line] == [11, 11]


def test_files_that_number_their_own_groups_are_refused_but_a_group_may_span_shards(desk):
    shards = group_of(1, [0, 1, 2], group=0)
    desk.write(shards[:1], "shards/a.jsonl"), desk.write(shards[1:], "shards/b.jsonl")
    assert advantages(desk, str(desk.folder / "shards"), grpo__scale_rewards=False) == [-1, 0, 1]

    desk.write(shards, "rounds/a.jsonl"), desk.write(group_of(2, [5, 7], group=0), "rounds/b.jsonl")
    rounds = str(desk.folder / "rounds")
    refusal = desk.refusal(rounds, task="grpo")
    assert "b.jsonl:1" in refusal and "a.jsonl:1" in refusal and "data.ignore_fields=[group]" in refusal
    assert advantages(desk, rounds, ignore_fields="[group]", grpo__scale_rewards=False) == [-1, 0, 1, -1, 1]


def test_tables_and_renamed_fields_read_like_json(desk):
    records = [record | {"logprobs": [-1.0, -2.0], "group": "g"} for record in group_of(1, [0.0, 1.0])]
    renamed = [
        {{"reward": "score", "group": "task"}.get(key, key): value for key, value in one.items()} for one in records
    ]
    pq.write_table(pa.Table.from_pylist(renamed), desk.folder / "rollouts.parquet")
    columns = {"data__columns__reward": "score", "data__columns__group": "task"}
    assert advantages(desk, str(desk.folder / "rollouts.parquet"), **columns) == advantages(desk, records)
    desk.use_model()
    table = desk.write("prompt,completion,reward,group,advantage\nThe, lamp,1,a,\nThe, door,0,a,\nA, B,,b,2\n", "t.csv")
    assert advantages(desk, table, grpo__scale_rewards=False) == [0.5, -0.5, 2]


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"reward": math.nan}, "needs a finite number"),
        ({"reward": math.inf}, "needs a finite number"),
        ({"reward": "good"}, "needs a finite number"),
        ({"reward": None}, "neither a reward nor an advantage"),
        ({"logprobs": [-1.0]}, "has 1 number, but the record has 2 supervised tokens"),
        ({"logprobs": []}, "has 0 numbers"),
        ({"logprobs": -3.0}, "needs a list of numbers"),
        ({"logprobs": [-1.0, -math.inf]}, "Item 2"),
        ({"logprobs": [0.5, 0.9]}, "cannot be above 0"),
        ({"advantage": [1, 2, 3]}, "has 3 numbers"),
        ({"group": ["a"]}, "needs text or a number"),
    ],
)
def test_a_bad_rollout_is_named_by_its_file_and_line(desk, fields, expected):
    records = group_of(1, [0, 1, 2])
    records[1] |= fields
    path = desk.write(records)
    refusal = desk.refusal(path, task="grpo")
    assert f"{path}:2" in refusal and expected in refusal
    assert advantages(desk, path, bad_records="skip", grpo__scale_rewards=False) == [-1, 1]


@pytest.mark.parametrize(
    "rollout",
    [
        lambda answer: {"messages": [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": answer}]},
        lambda answer: {"prompt": "Why?", "completion": answer},
        lambda answer: {"question": "Why?", "answer": answer},
    ],
    ids=["messages", "completion", "question"],
)
def test_a_rollout_may_stop_at_once_and_may_be_labeled_as_bad(desk, rollout):
    templates.use_any_template(desk)
    records = [rollout("So.") | {"reward": 1}, rollout("") | {"reward": 0, "label": False}]
    good, empty = inspected(desk, records, **templates.template("qwen2_5"))
    assert [good["advantage"], empty["advantage"]] == pytest.approx(standardized([1, 0]))
    good_answer, empty_answer = ([label for label in line["labels"] if label != -100] for line in (good, empty))
    assert empty_answer == good_answer[-1:]


def test_history_that_is_not_learned_belongs_to_the_prompt(desk):
    templates.use_any_template(desk)
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello", "train": False}]
    records = [
        {"messages": [*history, *templates.talk(question, answer)["messages"]], "reward": reward}
        for question, answer, reward in [("Why?", "So.", 1), ("Why?", "No.", 0), ("How?", "So.", 5), ("How?", "No.", 7)]
    ]
    expected = standardized([1, 0]) + standardized([5, 7])
    assert advantages(desk, records, **templates.template("qwen2_5")) == pytest.approx(expected)


def test_a_stream_needs_advantages(desk):
    records = group_of(1, [0, 1])
    assert "a stream cannot compare it" in desk.refusal(records, task="grpo", streaming=True, seq_len=64)
    assert advantages(desk, [record | {"advantage": 2} for record in records], streaming=True, seq_len=64) == [2, 2]


def test_steps_mentions_the_reference_pass_only_if_the_run_makes_one(desk):
    def mentions_pass(records, **settings):
        return "Reference:" in ulysft("steps", *desk.argv(records, task="grpo", **settings)).out

    records = [record | {"logprobs": [-1, -1]} for record in group_of(1, [0, 1])]
    assert not mentions_pass(records)
    assert mentions_pass(records, grpo__beta=0.1) and mentions_pass([*records, *group_of(1, [3])])


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["grpo.beta=0.1"], "Set task=grpo"),
        (["task=grpo", "sampling.temperature=0"], "pass --greedy"),
        (["task=grpo", "grpo.loss=cispo", "grpo.clip=[0.2,0.3]"], "Set a cap above 1"),
        (["task=grpo", "grpo.num_generations=4"], "grpo.reward is not set"),
        (["task=grpo", "grpo.reward=a.py:b", "grpo.reference=other"], "cannot be used in online training"),
        (["task=grpo", "grpo.reward=a.py:b", "data.streaming=true", "data.seq_len=9"], "cannot be used in online"),
        (["task=grpo", "data.repeated_turns=once", "data.share_context=tree"], "does not apply to task=grpo"),
    ],
)
def test_settings_that_would_have_no_effect_or_a_wrong_one_are_refused(settings, expected):
    with pytest.raises(UserError, match=expected):
        load_config(None, settings)
