"""The fields that a task declares as columns reach its batches, matched with their examples and tokens."""

import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.data.support import PROSE, answered, stock_template
from ulysft import RowStream, UserError
from ulysft.batch import IGNORE
from ulysft.data import report
from ulysft.data.streaming import windows
from ulysft.tasks.base import Column, tokens_by_example
from ulysft.tasks.dpo import Dpo
from ulysft.tasks.pretrain import Pretrain
from ulysft.tasks.reward import Reward
from ulysft.tasks.sft import Sft


class Weighted(Sft):
    columns = (Column("weight"), Column("advantages", per="token", default=0.5))


class WeightedPairs(Dpo):
    columns = Weighted.columns


class WeightedDocuments(Pretrain):
    columns = (Column("weight"),)


class TokenScores(Reward):
    columns = Weighted.columns


class TokenDocuments(Pretrain):
    columns = Weighted.columns


def task(name):
    return f"{__name__}:{name}"


WEIGHTED = task("Weighted")


def conversation(n):
    """Its first turn is shared with other records. Each token's advantage tells the record's line and the label."""
    ids = [*range(2, 22), 30 + n % 2, 40, 41, 50, 51, *range(60 + n, 62 + 2 * n)]
    labels = [IGNORE] * 21 + [40, 41, IGNORE, IGNORE, *ids[25:]]
    advantages = [1000 * (n + 1) + label for label in labels if label != IGNORE]
    return {"input_ids": ids, "labels": labels, "weight": (n + 1) / 4, "advantages": advantages}


RECORDS = [conversation(n) for n in range(9)]


def batches(desk, data, task=WEIGHTED, split="train", **settings):
    return list(RowStream(desk.config(data, task=task, **settings), world_size=1, split=split))


def values(desk, data, name, **settings):
    return torch.cat([batch["columns"][name] for batch in batches(desk, data, shuffle=False, **settings)]).tolist()


def check_lines(batches):
    """Check the columns of `conversation` records, and return the lines that were seen."""
    seen = []
    for batch in batches:
        lines = [int(example.source.rpartition(":")[2]) for example in batch["examples"]]
        labels = tokens_by_example(batch, batch["shift_labels"][0, batch["targets"]].tolist())
        expected = [1000 * line + label for line, ids in zip(lines, labels, strict=True) for label in ids]
        assert {column.dtype for column in batch["columns"].values()} == {torch.float64}
        assert batch["columns"]["weight"].tolist() == [line / 4 for line in lines]
        assert batch["columns"]["advantages"].tolist() == expected
        seen += lines
    return sorted(seen)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("sharing", [False, True, "tree"])
def test_values_follow_their_examples_and_tokens(desk, monkeypatch, sharing, streaming):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 4)
    settings = {"seq_len": 80, "packing": True, "train__micro_batch_size": 2, "train__max_steps": 9}
    seen = check_lines(batches(desk, RECORDS, share_context=sharing, streaming=streaming, **settings))
    assert set(seen) == set(range(1, 10))


def test_weights_trimming_evaluation_and_empty_micro_batches(desk):
    sources = [desk.write(RECORDS[:2]), desk.write(RECORDS[:3])]
    assert check_lines(batches(desk, sources, weights=[2, 1])) == [1, 1, 1, 2, 2, 2, 3]
    assert len(check_lines(batches(desk, RECORDS, overlong="trim_context", seq_len=24))) == 9
    assert check_lines(batches(desk, RECORDS, overlong="drop", seq_len=29)) == [1, 2, 3]
    evaluated = batches(desk, RECORDS[5:], eval=sources[1], split="eval", train__grad_accum=4)
    assert check_lines(evaluated) == [1, 2, 3] and not evaluated[-1]["examples"]


def test_a_record_divides_its_list_among_its_examples_before_any_is_left_out(desk):
    desk.use_model(template=stock_template("qwen2_5"))
    record = {"prompt": PROSE, "chosen": "yes", "rejected": ["yes", "The lamp was dark"], "weight": 3}
    pairs = task("WeightedPairs")
    chosen, rejected = desk.corpus([record], task=pairs).training.cache.table["targets"].tolist()
    listed = [record | {"advantages": list(range(2 * chosen + rejected))}]
    assert values(desk, listed, "weight", task=pairs) == [3, 3]
    assert values(desk, listed, "advantages", task=pairs) == [*range(chosen), *range(2 * chosen, 2 * chosen + rejected)]


def test_each_piece_of_a_cut_document_has_its_value(desk):
    documents = [{"input_ids": [5] * 12, "weight": 2}, {"input_ids": [6] * 8, "weight": 3}]
    assert values(desk, documents, "weight", task=task("WeightedDocuments"), seq_len=8, packing=True) == [2, 2, 3, 3]


def test_renamed_fields_are_read_from_json_parquet_and_csv(desk):
    plain = answered([2, 3], [4, 5])
    records = [plain | {"Score": 0.25, "adv": [1.5, -2.0]}, plain | {"Score": 2.0, "adv": None}]
    pq.write_table(pa.Table.from_pylist(records), parquet := str(desk.folder / "data.parquet"))
    row = ",".join(f'"{json.dumps(ids)}"' for ids in plain.values())
    csv = desk.write(f'input_ids,labels,Score,adv\n{row},0.25,"[1.5, -2]"\n{row},2,\n', "data.csv")
    renamed = {"data__columns__weight": "score", "data__columns__advantages": "adv"}
    for data in (records, parquet, csv):
        assert values(desk, data, "weight", **renamed) == [0.25, 2]
        assert values(desk, data, "advantages", **renamed) == [1.5, -2, 0.5, 0.5]
        assert not report.corpus_statistics(desk.corpus(data, task=WEIGHTED, **renamed))["unused_fields"]
    assert "data.columns.weight" not in desk.refusal([{"score": 1, "other": 2}], task=WEIGHTED, **renamed)


def test_booleans_and_mock_data(desk):
    assert values(desk, [answered([2], [3]) | {"weight": flag} for flag in (True, "False")], "weight") == [1, 0]
    assert values(desk, "mock:2", "weight", seq_len=8) == [1, 1]
    assert values(desk, "mock:2", "advantages", seq_len=8) == [0.5] * 4


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "no value for the field 'weight'"),
        ({"weight": None}, "data.columns.weight=FIELD"),
        ({"weight": "heavy"}, "'weight' is 'heavy'"),
        ({"weight": float("nan")}, "finite number"),
        ({"weight": 10**400}, "finite number"),
        ({"weight": [1]}, "finite number"),
        ({"weight": 1, "advantages": 2}, "needs a list"),
        ({"weight": 1, "advantages": [1, None]}, "Item 2 of the field 'advantages'"),
        ({"weight": 1, "advantages": [1, 2, 3]}, "has 3 numbers, but the record has 2 supervised tokens"),
    ],
)
def test_bad_values_are_bad_records(desk, fields, message):
    path = desk.write([RECORDS[0], answered([2], [3, 4]) | fields, RECORDS[2]])
    refusal = desk.refusal(path, task=WEIGHTED)
    assert refusal.startswith(f"{path}:2") and message in refusal
    assert check_lines(batches(desk, path, bad_records="skip")) == [1, 3]


def test_combinations_that_cannot_be_right_are_refused(desk):
    assert "score head" in desk.refusal("mock:2", task=task("TokenScores"))
    assert "cuts documents" in desk.refusal("mock:2", task=task("TokenDocuments"), seq_len=8)
    with pytest.raises(UserError, match="repeated_turns=once"):
        desk.corpus(RECORDS, task=WEIGHTED, share_context="tree", repeated_turns="once")


@pytest.mark.parametrize("streaming", [False, True])
def test_the_fingerprint_follows_the_values_and_the_cache_follows_the_declaration(desk, monkeypatch, streaming):
    def content(data):
        return desk.corpus(data, task=WEIGHTED, streaming=streaming, seq_len=8).fingerprint["content"]

    path = desk.write([answered([2], [3]) | {"weight": 1}])
    usual = content(path)
    assert content([answered([2], [3]) | {"weight": 1}]) == usual != content([answered([2], [3]) | {"weight": 2}])
    monkeypatch.setattr(Weighted, "columns", (Column("weight"), Column("advantages", per="token", default=0.75)))
    assert content(path) != usual


def test_worker_processes_get_a_task_that_is_defined_in_the_main_script():
    script = """
import os, time
from ulysft.data.cache import parallel
from ulysft.tasks.sft import Sft

class Mine(Sft):
    def __call__(self, batch):
        return os.getpid()

parallel.PROCESSES_AFTER_SECONDS, parallel.usable_cores = 0, lambda: {0, 1}
batches = (time.sleep(0.01) or "" for _ in range(5000))
assert any(pid != os.getpid() for _, pid in parallel.map_in_order(Mine(), batches, len))
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=90)
