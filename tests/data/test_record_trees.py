"""data.share_context=auto: a record's own examples share as a tree, and separate records share nothing."""

import random
from collections import Counter

import pytest

from tests.data.support import ulysft
from tests.data.templates import chat, template, use_any_template
from tests.data.test_rows import random_settings
from tests.data.test_trees import assert_counted, by_example, predictions, weighted, whole_batches
from ulysft.data import report
from ulysft.data.packing import record_trees

QWEN = template("qwen3")


@pytest.fixture
def desk(desk):
    return use_any_template(desk)


def statistics(desk, records, **settings):
    return report.corpus_statistics(desk.corpus(records, **settings))["train"]


def test_a_long_reasoning_chat_computes_its_tree_with_no_setting(desk):
    records = [chat(120, "field")]
    ids = [ids for ids, _ in desk.examples(records, **QWEN)]
    trie = {}
    for example in ids:
        node = 0
        for token in example:
            node = trie.setdefault((node, token), len(trie) + 1)
    assert len(trie) <= statistics(desk, records, **QWEN)["tokens"] <= 1.05 * len(trie)
    assert statistics(desk, records, share_context=False, **QWEN)["tokens"] > 20 * len(trie)


@pytest.mark.parametrize("seed", range(12))
def test_each_label_is_met_once_in_its_own_context(desk, seed):
    rng = random.Random(seed)
    records = [chat(rng.randint(1, 4), rng.choice(["field", None]), calls=0) for _ in range(3)] + [chat(3, "field")]
    records.append({"context": "The lamp was dark.", "qa": [{"question": f"{n}?", "answer": "No."} for n in range(3)]})
    examples = [{"input_ids": ids, "labels": labels} for ids, labels in desk.examples(records, **QWEN)]
    longest = max(len(example["labels"]) for example in examples)
    world, settings = random_settings(rng)
    settings |= QWEN | {"seq_len": rng.choice([longest, longest + 40, 4000]), "streaming": rng.random() < 0.3}
    batches = whole_batches(desk.config(records, **settings | {"share_context": "auto"}), world)
    assert weighted(batches) == Counter(met for example in examples for met in predictions(example))
    assert sorted(met for batch in batches for met in by_example(batch)) == sorted(map(predictions, examples))
    assert_counted(batches)


def test_separate_records_share_nothing(desk):
    once, twice = (statistics(desk, [chat(4, "field")] * count, packing=False, **QWEN) for count in (1, 2))
    assert (twice["rows"], twice["tokens"]) == (2, 2 * once["tokens"])


def test_questions_on_a_document_stay_in_one_row_beside_a_tree(desk):
    questions = {
        "context": "The lamp was dark. " * 200,
        "qa": [{"question": f"{n}?", "answer": "No."} for n in range(9)],
    }
    alone = statistics(desk, [questions], **QWEN)
    assert alone == statistics(desk, [questions], share_context=False, **QWEN) and not alone["shares_as_tree"]
    together = statistics(desk, [questions, chat(4, "field")], packing=False, **QWEN)
    assert together["shares_as_tree"] and (together["rows"], together["seq_len"]) == (2, alone["seq_len"])


def test_examples_share_what_the_last_of_their_record_lacks(desk, monkeypatch):
    long_start = list(range(10, 60))
    record = {"prompt": [5, 6, 7, 8], "chosen": [*long_start, 3], "rejected": [[*long_start, 4], [9]]}
    apart = statistics(desk, [record], task="dpo")["tokens"]
    monkeypatch.setattr(record_trees, "MIN_TOKENS_TO_COMPARE", 10)
    assert statistics(desk, [record], task="dpo")["tokens"] == apart - len(long_start)


def test_inspect_draws_the_tree(desk):
    shown = ulysft("inspect", *desk.argv([chat(3, "field")], **QWEN)).out
    assert "A tree of 3 examples" in shown and "the tree of shared prefixes saves" in shown
