"""data.share_context=tree: each label is met in its own context, as often as it should be, and no token twice."""

import random
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
import torch

from tests.data.support import EOS, PROSE, answered, stock_template, ulysft
from tests.data.test_rope_switch import LONGROPE, SWITCH
from tests.data.test_rows import random_settings
from tests.support.trees import each_turn_once, random_pairs, random_tree
from ulysft import RowStream, UserError
from ulysft.batch import IGNORE
from ulysft.data import report
from ulysft.data.cache import prefixes
from ulysft.data.corpus import open_corpus
from ulysft.data.sources.records import EVAL
from ulysft.data.streaming import windows
from ulysft.mixers.attention.blocks import all_token_spans, target_spans, tokens_from_root
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.torch_kernels import CpuKernel, TorchFlashKernel
from ulysft.mixers.recurrent.pieces import choose_saved_states, group_pieces

TREE = {"share_context": "tree"}


def predictions(record):
    ids, labels = record["input_ids"], record["labels"]
    return [(tuple(ids[:at]), label) for at, label in enumerate(labels) if at and label != IGNORE]


def whole_batches(config, world=1, **options):
    """Each micro-batch with its ranks' slices joined, and under "met" each target's context and label."""
    corpus = open_corpus(config)
    streams = [RowStream(config, rank=rank, world_size=world, corpus=corpus, **options) for rank in range(world)]
    plan, found = streams[0].plan, []
    for batches in zip(*streams, strict=True):
        for group in range(0, world, sp := plan.sequence_parallel):
            batch, keys = batches[group], ("input_ids", "position_ids", "shift_labels")
            ids, positions, labels = (torch.cat([one[key][0] for one in batches[group : group + sp]]) for key in keys)
            segments, targets, met = batch["segments"], batch["targets"].tolist(), []
            assert sum(one.length for one in segments) <= plan.micro_batch_size * plan.seq_len
            assert (labels != IGNORE).nonzero()[:, 0].tolist() == ([] if config.task == "reward" else targets)
            for index, one in enumerate(segments):
                path = tokens_from_root(segments, index)
                assert positions[path].tolist() == list(range(len(path)))
                assert one.trunk is None or segments[one.trunk].start in tokens_from_root(
                    segments, index - 1
                )  # depth first
                own = (at for at in targets if one.start <= at < one.stop)
                met += [(tuple(ids[path[: path.index(at) + 1]].tolist()), int(labels[at])) for at in own]
            found.append(batch | {"met": met})
    return found


def weighted(batches):
    total = Counter()
    for batch in batches:
        for met, weight in zip(batch["met"], batch["target_weights"].tolist(), strict=True):
            total[met] += weight
    return total


def by_example(batch):
    found = [[] for _ in batch["examples"]]
    for example, start, stop in batch["example_targets"].tolist():
        found[example] += batch["met"][start:stop]
    assert all(met in found[one] for met, one in zip(batch["met"], batch["target_examples"].tolist(), strict=True))
    return found


def line_of(example):
    return int(example.source.rpartition(":")[2]) - 1


def assert_counted(batches):
    for step in {batch["step"].number: batch["step"] for batch in batches}.values():
        own = [batch for batch in batches if batch["step"] == step]
        segments = [(one.length, len(tokens_from_root(b["segments"], one.trunk))) for b in own for one in b["segments"]]
        assert step.tokens == sum(length for length, _ in segments)
        assert step.attended == sum(length * (length + 1) // 2 + length * depth for length, depth in segments)
        assert step.supervised_tokens == sum(batch["target_weights"].sum() for batch in own)
        assert step.examples == sum(len(batch["pairs"]) or len(batch["examples"]) for batch in own)


@pytest.mark.parametrize("seed", range(60))
def test_each_label_is_met_in_its_context_for_each_example_or_once(desk, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(prefixes, "FIRST_BLOCK", rng.choice([1, 32]))
    records = random_tree(rng, records=25, vocabulary=rng.choice([5, 97]))
    longest = max(len(record["labels"]) for record in records)
    world, settings = random_settings(rng)
    settings |= TREE | {"seq_len": rng.choice([longest, longest + 9, 1000]), "streaming": rng.random() < 0.3}
    settings |= {"model__rope": LONGROPE} if rng.random() < 0.2 else {}
    path = desk.write(records)

    once = whole_batches(desk.config(path, repeated_turns="once", **settings), world)
    assert weighted(once) == Counter(met for turn in each_turn_once(records) for met in predictions(turn))
    assert_counted(once)

    for record in rng.sample(records, 2):  # a label that is not the token
        record["labels"][rng.randrange(len(record["labels"]))] = 2
    batches = whole_batches(desk.config(records, **settings), world)
    assert weighted(batches) == Counter(met for record in records for met in predictions(record))
    assert_counted(batches)
    each = sorted((line_of(one), met) for b in batches for one, met in zip(b["examples"], by_example(b), strict=True))
    assert [met for _, met in each] == [*map(predictions, records)]
    assert desk.examples(records, **settings) == [(record["input_ids"], record["labels"]) for record in records]


@pytest.mark.parametrize("seed", range(10))
def test_a_tree_that_fits_is_stored_and_computed_once(desk, seed):
    records = random_tree(random.Random(seed), records=25, vocabulary=6)
    distinct = {tuple(record["input_ids"][:at]) for record in records for at in range(1, len(record["labels"]) + 1)}
    # A position before a fork is there for each branch, as it has another label in each.
    forks = Counter(prefix[:-1] for prefix in distinct if prefix[1:])
    store = (corpus := desk.corpus(records, seq_len=500, **TREE)).training.cache
    assert (len(store.tokens), len(store.labels)) == (len(distinct), 0)
    assert report.corpus_statistics(corpus)["train"]["tokens"] == len(distinct) + forks.total() - len(forks)


@pytest.mark.parametrize("seed", range(30))
def test_each_pair_is_met_once_in_one_row(desk, seed):
    rng = random.Random(seed)
    task, records = rng.choice(["dpo", "reward"]), random_pairs(rng, records=10, vocabulary=rng.choice([5, 97]))
    pairs = [(one["prompt"], one["chosen"], other) for one in records for other in one["rejected"]]
    pairs = [(prompt, chosen, rejected) for prompt, chosen, rejected in pairs if chosen != rejected]
    world, settings = random_settings(rng)
    settings |= {"share_context": rng.choice([False, True, "auto", "tree", "tree"])}
    settings |= {"seq_len": rng.choice([None, max(sum(map(len, pair)) for pair in pairs) + (task == "dpo")])}
    batches = whole_batches(desk.config(records, task=task, **settings), world)

    def expected(prompt, answer):
        return predictions(answered(prompt, answer)) if task == "dpo" else [((*prompt, *answer), IGNORE)]

    met = [[by_example(batch)[one] for one in pair] for batch in batches for pair in batch["pairs"].tolist()]
    assert sorted(met) == sorted([expected(prompt, one) for one in answers] for prompt, *answers in pairs)
    assert_counted(batches)
    chosen = {batch["step"].number: batch["step_chosen_tokens"] for batch in batches}
    assert sum(chosen.values()) == sum(len(chosen) for chosen, _ in met)


def rollouts(depth, prompt=40, run=10):
    """Two-way forks, each with its last four tokens supervised."""
    records = [{"input_ids": [2] * prompt, "labels": [IGNORE] * prompt}]
    for _ in range(depth):
        turns = [answered([token] * (run - 4), [token] * 4) for token in (3, 4)]
        records = [{key: one[key] + turn[key] for key in one} for one in records for turn in turns]
    return records


@pytest.mark.parametrize(("seq_len", "rows"), [(None, [187]), (186, [113] * 2), (112, [81] * 4), (80, [70] * 8)])
def test_a_tree_that_overflows_is_split_where_the_least_is_repeated(desk, seq_len, rows):
    records = rollouts(3)
    random.Random(0).shuffle(records)
    assert [batch["step"].tokens for batch in RowStream(desk.config(records, seq_len=seq_len, **TREE))] == rows


def test_opening_words_tie_no_records_together(desk):
    records = [answered([2] * 5 + [10 + number] * 200, [EOS]) for number in (3, 1, 2)]
    config = desk.config(records, packing=False, shuffle=False, seq_len=500, **TREE)
    assert [[line_of(one) for one in batch["examples"]] for batch in RowStream(config)] == [[0], [1], [2]]


def test_examples_on_two_sides_of_the_rope_switch_share_nothing(desk):
    records = [answered([2] * 16, [3 + length] * length) for length in (3, 5, 4, 6)]
    (batch,) = RowStream(desk.config(records, seq_len=64, model__rope=LONGROPE, **TREE))
    depths = {}
    for index in set(range(len(segments := batch["segments"]))) - {one.trunk for one in segments}:
        depths.setdefault(tokens_from_root(segments, index)[0], set()).add(len(tokens_from_root(segments, index)))
    assert sorted(map(sorted, depths.values())) == [[19, SWITCH], [21, 22]]


def test_once_leaves_evaluation_whole_and_learns_a_turn_that_a_held_out_record_has_too(desk):
    records = [record | {"split": "test" if number < 3 else "train"} for number, record in enumerate(rollouts(3))]
    config = desk.config(records, repeated_turns="once", **TREE)
    for split, own in (("eval", records[:3]), ("train", each_turn_once(records[3:]))):
        assert weighted(whole_batches(config, split=split)) == Counter(met for one in own for met in predictions(one))


def test_once_makes_no_step_of_examples_that_only_repeat(desk):
    head = answered([2] * 9, [3, EOS])
    records = [{"input_ids": head["input_ids"] + [n] * 20, "labels": head["labels"] + [IGNORE] * 20} for n in (4, 5, 6)]
    config = desk.config(records, repeated_turns="once", seq_len=31, **TREE)
    assert [batch["step"][:4] for batch in RowStream(config)] == [(1, 1, 31, 2)]
    assert "4 repeated supervised tokens, and 2 examples in which every turn is a repeat" in "".join(
        report.describe_data(open_corpus(config))
    )


@pytest.mark.parametrize("labelled", [True, False])
def test_eval_fraction_holds_out_whole_trees(desk, labelled):
    records = [{key: [tree, *one[key][1:]] for key in one} for tree in range(10, 14) for one in rollouts(2)]
    for record in records:
        record.update(labels=[IGNORE, *record["labels"][1:]]) if labelled else record.pop("labels")
    held_out = desk.corpus(records, eval_fraction=0.5, **TREE).training.row_plan.splits.reshape(4, 4) == EVAL
    assert sorted(held_out.sum(1)) == [0, 0, 4, 4]


def test_a_stream_shares_within_each_window_and_resumes(desk, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 4)
    config = desk.config(rollouts(3), streaming=True, seq_len=200, train__max_steps=9, **TREE)
    first, second = (batch["step"] for batch in RowStream(config))
    assert (first.tokens, second.tokens) == (113, 113)
    assert [batch["step"] for batch in RowStream(config, position=first.position)] == [second]


def test_records_that_are_left_out_leave_no_gap_in_the_tree(desk, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 2)
    records = [{"broken": 1}] * 2 + rollouts(2)[:2] + rollouts(1)
    settings = TREE | {"bad_records": "skip", "overlong": "drop"}
    for streaming in (False, True):
        batches = whole_batches(desk.config(records, seq_len=55, streaming=streaming, train__max_steps=2, **settings))
        assert weighted(batches) == Counter(met for record in rollouts(1) for met in predictions(record))
    assert "no example left" in desk.refusal([answered([2] * 600, [3])], **settings)


def test_token_ids_that_are_read_in_place_form_a_tree(desk):
    records, path = rollouts(3), desk.folder / "data.arrow"
    with pa.ipc.new_stream(path, (table := pa.Table.from_pylist(records)).schema) as file:
        file.write(table)
    (batch,) = whole_batches(desk.config(str(path), **TREE))
    assert weighted([batch]) == Counter(met for record in records for met in predictions(record))
    assert (batch["step"].tokens, len(desk.corpus(str(path), **TREE).training.cache.tokens)) == (187, 0)


def test_a_reasoning_chat_computes_its_history_once(desk):
    desk.use_model(template=stock_template("qwen3"))
    answers = ({"role": "assistant", "content": f"{n} {PROSE}", "reasoning_content": "Hm."} for n in range(8))
    path = desk.write([{"messages": [turn for one in answers for turn in ({"role": "user", "content": "?"}, one)]}])
    (flat,), (tree,) = (whole_batches(desk.config(path, seq_len=4000, share_context=how)) for how in (True, "tree"))
    assert weighted([tree]) == weighted([flat]) and len(tree["examples"]) == 8
    assert tree["step"].tokens < 2 * flat["examples"][-1].tokens < flat["step"].tokens / 2


def test_the_summary_says_what_the_tree_saves_or_would(desk):
    path = desk.write(rollouts(3))

    def said(**settings):
        return [
            line
            for line in report.describe_data(desk.corpus(path, seq_len=400, **settings))
            if "Prefix sharing" in line
        ]

    assert said(**TREE) == ["Prefix sharing: the tree of shared prefixes saves 373 tokens (3.0x fewer to compute)"]
    assert "leaves out 40 repeated supervised tokens" in said(repeated_turns="once", **TREE)[1]
    assert said() == said(streaming=True) == ["Prefix sharing: data.share_context=tree would save up to 373 tokens"]
    assert said(share_context=True)[1] == "Prefix sharing: data.share_context=tree would save up to 93 more tokens"


def test_no_tree_is_advised_where_held_out_documents_share_all_that_they_can(desk):
    desk.use_model()
    qa = [{"question": f"{number}?", "answer": "No."} for number in range(8)]
    splits = {"lamp": "train", "door": "train", "tide": "test"}
    records = [{"context": f"{word} " * 80, "qa": qa, "split": split} for word, split in splits.items()]
    statistics = report.corpus_statistics(desk.corpus(records))
    assert statistics["eval"]["saved_by_sharing"] > 1000
    assert statistics["could_save_by_tree"] < 0.1 * statistics["train"]["tokens"]


def test_inspect_draws_the_tree(desk):
    path = desk.write(rollouts(2, prompt=6, run=5)[:3])
    out = ulysft("inspect", *desk.argv(path, **TREE)).out
    drawn = out.partition("--- A tree ")[2].partition("\n\n")[0].replace(path, "f").replace(" ]]", "]] ")
    assert [line.rstrip() for line in drawn.splitlines()] == [
        "of 3 examples: 48 tokens in total, 33 after prefix sharing",
        "5 tokens: 2 2 2 2 2 2",
        "|- 11 tokens, 8 supervised, f:3: 4 [[4 4 4 4]] 3 [[3 3 3 3]]",
        "`- 5 tokens, 4 supervised (counted 2 times): 3 [[3 3 3 3]]",
        "   |- 6 tokens, 4 supervised, f:2: 4 [[4 4 4 4]]",
        "   `- 6 tokens, 4 supervised, f:1: 3 [[3 3 3 3]]",
    ]


@pytest.mark.parametrize(
    ("settings", "said"),
    [({}, "data.share_context=tree"), ({"task": "dpo"} | TREE, "does not apply to task=dpo")],
)
def test_once_is_refused_where_it_would_do_nothing(desk, settings, said):
    with pytest.raises(UserError, match=said):
        desk.config(rollouts(1), repeated_turns="once", **settings)


def chain(turns):
    """Each record has the history so far, and an answer that the next one has in another form."""
    history = np.random.RandomState(0).randint(3, 500, 2 * turns + 8).tolist()
    return [answered(history[: 8 + 2 * turn], [2, EOS]) for turn in range(turns)]


def fan(branches):
    return [answered([2] * 50 + [3 + number % 500, 3 + number // 500], [EOS]) for number in range(branches)]


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "count"), [(chain, 1000), (fan, 10_000)])
def test_calls_grow_no_faster_than_a_deep_or_wide_tree(desk, shape, count):
    config = desk.config(shape(count), seq_len=2**16, model__rope={"rope_type": "yarn", "factor": 128}, **TREE)
    (batch,) = RowStream(config)
    segments, tokens = batch["segments"], batch["step"].tokens
    assert len(batch["example_targets"]) == count and tokens < 6 * count
    for spans in (all_token_spans(segments), target_spans(segments, batch["targets"].tolist())):
        for kernel, window, most in ((CpuKernel, None, 2.2), (TorchFlashKernel, None, 0.02), (CpuKernel, 64, 5)):
            calls = plan_calls(kernel(), segments, spans, window, heads=2, longest=2**20, device=torch.device("cpu"))
            assert len(calls) <= most * count
            # What is merged, too: a block from each fork to all that follows it would make this quadratic.
            merged = sum(
                call.max_seqlen_q if call.blocks == 1 else len(torch.arange(tokens)[call.queries]) for call in calls
            )
            assert merged <= 15 * tokens

    groups = group_pieces(segments, 256, 1, 0)
    calls = {piece: number for number, group in enumerate(groups) for piece in group}
    last_read = {calls[piece.parent]: number for piece, number in calls.items() if piece.parent}
    held = max(sum(first < number <= last for first, last in last_read.items()) for number in range(len(groups)))
    assert len(groups) <= 1.1 * count and held <= 4
    kept, again = choose_saved_states(groups, tokens // 256, 256), {None: 0}
    for piece, number in calls.items():
        again[piece] = 0 if number in kept else again[piece.parent] + piece.length
    assert max(again.values()) <= 2 * 256
