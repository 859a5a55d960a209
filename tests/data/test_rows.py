"""On any layout of ranks, the model meets each example once an epoch, exactly as it would alone."""

import json
import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests.data.support import BOS, EOS, PROSE, answered, run_ranks
from ulysft import RowStream, UserError
from ulysft.batch import IGNORE
from ulysft.data import report
from ulysft.data.corpus import open_corpus
from ulysft.data.packing.bin_packing import pack_tightly

LAYOUTS = [(1, 1), (2, 1), (1, 2), (1, 3), (2, 2), (3, 2)]


def tokens(rng, low, high):
    return [rng.randrange(2, 40) for _ in range(rng.randint(low, high))]


def alone(ids, labels):
    return tuple(ids), tuple((at, label) for at, label in enumerate(labels[1:]) if label != IGNORE)


def met(steps):
    return Counter(example[:2] for step in steps for example in step.examples)


def random_settings(rng):
    dp, sp = rng.choice(LAYOUTS)
    flags = {name: rng.random() < 0.6 for name in ("packing", "shuffle", "share_context")}
    batch = {"train__micro_batch_size": rng.randint(1, 3), "train__grad_accum": rng.randint(1, 3)}
    return dp * sp, flags | batch | {"train__sequence_parallel": sp}


def numbered(count, length=8):
    return [answered([2 + number] * (length - 1), [EOS]) for number in range(count)]


@pytest.mark.parametrize("seed", range(40))
def test_every_example_is_met_once_as_it_would_be_alone(desk, seed):
    rng = random.Random(seed)
    preamble, records = tokens(rng, 0, 6), []
    documents = [preamble + tokens(rng, 1, 24) for _ in range(rng.randint(1, 4))]
    for _ in range(rng.randint(1, 25)):
        record = answered(rng.choice(documents) + tokens(rng, 0, 3), tokens(rng, 1, 6))
        if len(record["labels"]) > 2 and rng.random() < 0.3:
            record["labels"][rng.randrange(len(record["labels"]) - 1)] = rng.choice([IGNORE, 3])
        records.append(record)
    world, settings = random_settings(rng)
    config = desk.config(records, seq_len=rng.choice([None, 39, 45, 100]), train__epochs=2, **settings)
    steps, plan = run_ranks(config, world), open_corpus(config).plan(world_size=world, gpus_per_node=None)
    assert len(steps) == plan.max_steps
    expected = Counter(alone(record["input_ids"], record["labels"]) for record in records)
    assert met(steps[: plan.steps_per_epoch]) == met(steps[plan.steps_per_epoch :]) == expected


@pytest.mark.parametrize("seed", range(40))
def test_every_pair_is_met_once_in_one_row(desk, seed):
    rng = random.Random(seed)
    prompts, records = [tokens(rng, 1, 20) for _ in range(3)], []
    for _ in range(rng.randint(1, 10)):
        rejected = [tokens(rng, 1, 8) for _ in range(rng.randint(1, 5))]
        prompt = rng.choice(prompts) + tokens(rng, 0, 4)
        chosen = rng.choice([tokens(rng, 1, 8), [*rejected[0][:7], 3]])  # It may be a continuation of a rejected one.
        records.append({"prompt": prompt, "chosen": chosen, "rejected": [one for one in rejected if one != chosen]})
    records = [record for record in records if record["rejected"]]
    world, settings = random_settings(rng)
    steps = run_ranks(desk.config(records, task="reward", seq_len=rng.choice([None, 40, 44, 90]), **settings), world)
    pairs = [(one["prompt"] + one["chosen"], one["prompt"] + other) for one in records for other in one["rejected"]]
    assert Counter(pair for step in steps for pair in step.pairs) == Counter((tuple(a), tuple(b)) for a, b in pairs)
    assert all(seen.predicts[0][0] == len(seen.ids) - 1 for step in steps for seen in step.examples)


def test_dropping_a_long_answer_keeps_the_other_pairs_whole(desk):
    records = [
        {"prompt": [2] * 8, "chosen": [3], "rejected": [[4] * 30, [5]]},
        {"prompt": [6] * 8, "chosen": [3] * 30, "rejected": [[4]]},
        {"prompt": [7] * 8, "chosen": [3], "rejected": [[4] * 30]},
    ]
    (step,) = run_ranks(desk.config(records, task="reward", seq_len=16, overlong="drop"))
    assert step.pairs == [((*[2] * 8, 3), (*[2] * 8, 5))] and step.info.tokens == 10


@pytest.mark.parametrize("seed", range(30))
def test_pretraining_predicts_each_token_once_from_its_own_document(desk, seed):
    rng = random.Random(seed)
    unused = iter(range(2, 600))
    documents = [[next(unused) for _ in range(rng.randint(1, 45))] for _ in range(rng.randint(1, 12))]
    world, settings = random_settings(rng)
    seq_len = rng.randint(2, 24)
    settings |= {"seq_len": seq_len, "stride": rng.choice([None, rng.randint(1, seq_len)])}
    steps = run_ranks(desk.config([{"token_ids": ids} for ids in documents], task="pretrain", **settings), world)
    wholes, predicted = [[BOS, *ids, EOS] for ids in documents], Counter()
    for seen in (seen for step in steps for seen in step.examples):
        whole = wholes[int(seen.source.rpartition(":")[2]) - 1]
        start = whole.index(seen.ids[0])
        assert list(seen.ids) == whole[start : start + len(seen.ids)]
        predicted.update((seen.ids[at], label) for at, label in seen.predicts)
    assert predicted == Counter(pair for whole in wholes for pair in pairwise(whole))


def test_questions_share_a_trunk_and_overflow_into_another_row(desk):
    desk.use_model()
    records = [{"context": PROSE * 4, "qa": [{"question": f"{n}?", "answer": "yes"} for n in range(9)]}]
    examples = desk.examples(records)
    longest = max(len(ids) for ids, _ in examples)
    whole, split = run_ranks(desk.config(records)), run_ranks(desk.config(records, seq_len=longest + 30))
    assert len(whole) == 1 < len(split) < 9
    assert met(whole) == met(split) == Counter(alone(*example) for example in examples)
    assert len(desk.corpus(records).training.cache.tokens) == whole[0].info.tokens < 3 * longest


def test_the_summary_says_what_sharing_saves_or_would(desk):
    records = [answered([document] * 100 + [50 + n], [9, EOS]) for n in range(4) for document in (2, 3)]
    assert "share_context=true would save up to 600 tokens" in "".join(report.describe_data(desk.corpus(records)))
    shared = desk.corpus(records, share_context=True)
    assert "saves 600 tokens" in "".join(report.describe_data(shared))
    assert len(shared.training.cache.tokens) == 8 * 103 - 600
    only_a_header = [answered([2] * 25 + [50 + n], [9, EOS]) for n in range(8)]
    assert "would save" not in "".join(report.describe_data(desk.corpus(only_a_header)))


def test_steps_hold_the_same_rows_on_any_layout(desk):
    path = desk.write(numbered(21))

    def steps(dp, sp, micro_batch_size, **more):
        batch = {"train__sequence_parallel": sp, "train__micro_batch_size": micro_batch_size}
        config = desk.config(path, train__global_batch_size=4, train__epochs=2, **batch, **more)
        return [sorted(step.examples) for step in run_ranks(config, dp * sp)]

    one = steps(1, 1, 4)
    assert steps(1, 2, 2) == steps(4, 1, 1) == steps(2, 2, 1) == one
    assert [len(step) for step in one] == [4, 4, 4, 4, 4, 1] * 2
    assert one[:6] != one[6:] and steps(1, 1, 4, train__seed=1) != one
    assert [seen.ids[0] for step in steps(1, 1, 1, shuffle=False)[:6] for seen in step] == list(range(2, 23))


def test_eight_rows_on_two_ranks_that_share_them(desk):
    steps = run_ranks(desk.config(numbered(8), train__sequence_parallel=2, train__grad_accum=2), 2)
    assert [step.info.examples for step in steps] == [2] * 4


@pytest.mark.parametrize(("sizes", "counts"), [([8], [4, 4]), ([3, 5], [4, 4]), ([3, 0, 2], [4, 1]), ([1], [1])])
def test_files_of_any_size_feed_four_ranks(desk, sizes, counts):
    records = iter(numbered(8))
    steps = run_ranks(desk.config([desk.write([next(records) for _ in range(size)]) for size in sizes]), 4)
    assert [len(step.examples) for step in steps] == counts and len(met(steps)) == sum(sizes)


def test_max_steps_repeats_the_data(desk):
    steps = run_ranks(desk.config(numbered(3), train__max_steps=7))
    assert len(steps) == 7 and sorted(met(steps).values()) == [2, 2, 3]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_loader_workers_keep_the_order(desk):
    stream = RowStream(desk.config(numbered(7), train__grad_accum=2), rank=0, world_size=1)
    loaded = [batch["input_ids"].tolist() for batch in DataLoader(stream, batch_size=None, num_workers=2)]
    assert loaded == [batch["input_ids"].tolist() for batch in stream] and len(loaded) == 8


def test_a_position_resumes_with_the_next_step_on_other_ranks(desk):
    config = desk.config(numbered(10), train__epochs=2)
    steps = run_ranks(config, 3)
    position = json.loads(json.dumps(steps[2].info.position))
    resumed = run_ranks(config, 2, position=position)
    assert [sorted(step.examples) for step in resumed] == [sorted(step.examples) for step in steps[3:]]
    with pytest.raises(UserError, match="not a position"):
        RowStream(config, position={"step": 3})


def test_groups_get_rows_of_like_cost(desk):
    records = [answered([2] * (length - 1), [3]) for length in (100, 10, 100, 10, 90, 20, 20, 90)]
    config = desk.config(records, packing=False, shuffle=False, train__micro_batch_size=2, train__grad_accum=2)
    for rank in range(2):
        batches = RowStream(config, rank=rank, world_size=2)
        assert [sorted(segment.length for segment in one["segments"]) for one in batches] == [[90, 100], [10, 20]]


def test_packing_is_tight_and_never_overfull():
    lengths = np.random.RandomState(0).randint(20, 400, 20_000)
    loads = np.bincount(pack_tightly(lengths, 2048), lengths)
    assert loads.max() <= 2048 and loads.mean() > 0.99 * 2048


def test_evaluation_makes_one_pass_on_every_group(desk):
    records = [record | {"split": "Validation" if n < 3 else "train"} for n, record in enumerate(numbered(7))]
    config = desk.config(records, train__epochs=3)
    assert [[seen.ids[0] for seen in step.examples] for step in run_ranks(config, 2, split="eval")] == [[2, 3], [4]]
    assert {ids[0] for ids, _ in met(run_ranks(config, 2))} == {5, 6, 7, 8}


def test_evaluation_data_may_be_longer_and_may_stand_alone(desk):
    held_out = desk.write(numbered(2, length=20))
    assert len(met(run_ranks(desk.config(numbered(3), eval=held_out), split="eval"))) == 2
    assert len(list(RowStream(desk.config(None, eval=held_out), split="eval"))) == 2
    with pytest.raises(UserError, match="no evaluation data"):
        open_corpus(desk.config(numbered(3)), eval_only=True)


@pytest.mark.parametrize("shape", ["fields", "text"])
def test_eval_fraction_keeps_a_documents_questions_together(desk, shape):
    desk.use_model()
    records = [
        {"context": f"{document} {PROSE * 3}", "question": f"{n}?", "answer": "yes"}
        for n in range(3)
        for document in range(10)
    ]
    if shape == "text":
        records = [{"text": "{context}{question} ### Answer: {answer}".format(**record)} for record in records]
    config = desk.config(records, eval_fraction=0.2)
    sides = [met(run_ranks(config, split=split)) for split in ("train", "eval")]
    train, held_out = ({ids[:2] for ids, _ in side} for side in sides)
    assert (sides[1].total(), len(held_out), len(train), train & held_out) == (6, 2, 8, set())


@pytest.mark.parametrize("task", ["sft", "pretrain", "reward", "dpo"])
@pytest.mark.parametrize("streaming", [False, True])
def test_mock_data_makes_as_many_full_rows_as_asked(desk, task, streaming):
    steps = run_ranks(desk.config("mock:5", task=task, seq_len=32, streaming=streaming))
    assert len(steps) == 5 and all(step.info.tokens >= 31 and step.info.examples == 1 for step in steps)
