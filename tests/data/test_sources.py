"""Globs, folders, splits and URLs. The servers run on loopback."""

import gzip
import json
import pickle
import threading
from dataclasses import replace
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import pytest

from tests.data.support import answered, run_ranks, write_megatron
from ulysft.data.sources import byte_streams
from ulysft.data.sources.find import find_files
from ulysft.data.sources.readers import read_records
from ulysft.pretrained.model_config import Pretrained
from ulysft.remote import retry


def numbered(*numbers):
    return [answered([number], [9]) for number in numbers]


def firsts(desk, source, split="train", **settings):
    steps = run_ranks(desk.config(source, shuffle=False, **settings), split=split)
    return [seen.ids[0] for step in steps for seen in step.examples]


def test_globs_folders_and_lists_keep_a_natural_order(desk):
    paths = [desk.write(numbered(n), f"set [1]/part-{n}.jsonl") for n in (2, 10)]
    desk.write(numbered(5), "set [1]/.ipynb_checkpoints/part-5.jsonl")
    assert firsts(desk, str(desk.folder / "set [1]")) == firsts(desk, f"{desk.folder}/set*/*.jsonl") == [2, 10]
    assert firsts(desk, paths[::-1]) == [10, 2]


def test_a_mock_file_carries_its_task_and_never_looks_it_up_by_name(desk):
    config = desk.config("mock:2", task="reward", seq_len=16)
    (file,) = find_files(config, Pretrained.read(config.model), "train")
    assert file.stamp == '[2, 16, 600, "reward", 0]'
    renamed = replace(file, stamp=file.stamp.replace("reward", "missing.py:Task"))
    records = read_records([pickle.loads(pickle.dumps(renamed))])
    assert [list(record.data) for record in records] == [["prompt", "chosen", "rejected"]] * 2


def test_what_is_missing_is_named(desk):
    path = desk.write(numbered(2), "train.jsonl")
    assert "does not exist. Did you mean train.jsonl?" in desk.refusal(path.replace("train.", "trian."))
    assert "matches no file" in desk.refusal(f"{desk.folder}/*.parquet")
    assert desk.refusal(path, eval=f"{desk.folder}/no.jsonl").startswith("data.eval=")
    assert "No data is given" in desk.refusal(None)
    assert not (desk.folder / "cache").exists()


@pytest.mark.parametrize("streaming", [False, True])
def test_a_sets_own_splits_are_kept(desk, streaming):
    splits = {"train": numbered(2, 3), "validation": numbered(4)}
    rows = {name: datasets.Dataset.from_list(records) for name, records in splits.items()}
    datasets.DatasetDict(rows).save_to_disk(desk.folder / "dict")
    for name, records in splits.items():
        desk.write(records, f"folder/{name}.jsonl")
    for source in (str(desk.folder / "dict"), str(desk.folder / "folder")):
        assert firsts(desk, source, streaming=streaming, seq_len=2) == [2, 3]
        assert firsts(desk, source, "eval", streaming=streaming, seq_len=2) == [4]


def test_subsets_and_splits_of_a_hub_repository(desk):
    card = """---
configs:
- config_name: short
  data_files: [{split: train, path: a.jsonl}, {split: test, path: b.jsonl}]
- config_name: long
  data_files: [{split: train_sft, path: c.jsonl}, {split: train_gen, path: b.jsonl}]
---
"""
    folder = str(Path(desk.write(card, "repository/README.md")).parent)
    for number, name in enumerate("abc", 2):
        desk.write(numbered(number), f"repository/{name}.jsonl")
    assert (firsts(desk, f"{folder}:short"), firsts(desk, f"{folder}:short", "eval")) == ([2], [3])
    assert firsts(desk, f"{folder}:long:train_sft") == [4]
    assert f"{folder}:long:train_sft" in desk.refusal(f"{folder}:long")
    assert "org/name:subset" in desk.refusal(folder)
    desk.write(card.replace("name: long", "name: long\n  default: true"), "repository/README.md")
    assert f"{folder}::train_sft" in desk.refusal(folder) and firsts(desk, f"{folder}::train_sft") == [4]


def test_s3_gives_the_same_examples(desk, bucket):
    documents = [[5, 6, 7], [8, 9], [10]]
    records, up = [{"token_ids": ids} for ids in documents], desk.folder / "up"
    desk.write(gzip.compress(Path(desk.write(records, "up/a.jsonl")).read_bytes()), "up/packed/a.jsonl.gz")
    desk.write("token_ids\n" + "".join(f'"{ids}"\n' for ids in documents), "up/a.csv")
    datasets.Dataset.from_list(records).save_to_disk(up / "saved", num_shards=2)
    datasets.Dataset.from_list(records).to_parquet(up / "a.parquet")
    write_megatron(up / "m", [[ids] for ids in documents])
    for path in filter(Path.is_file, up.rglob("*")):
        bucket.upload_file(str(path), "logs", str(path.relative_to(up)))

    settings = {"task": "pretrain", "seq_len": 4}
    expected = desk.examples(records, **settings)
    for name in ("a.jsonl", "*.jsonl", "packed", "a.csv", "saved", "a.parquet", "m"):
        assert desk.examples(f"s3://logs/{name}", **settings) == expected
        assert desk.examples(f"s3://logs/{name}", streaming=True, **settings) == expected

    bucket.put_object(Bucket="logs", Key="a.jsonl", Body=json.dumps({"token_ids": [3]}))
    assert len(desk.examples("s3://logs/a.jsonl", **settings)) == 1
    assert "matches no file" in desk.refusal("s3://logs/*.tsv")
    assert "s3://logs/no.jsonl" in desk.refusal("s3://logs/no.jsonl")


@pytest.fixture
def website(desk, monkeypatch):
    """Python's own web server, which knows no ranges. Each number in `cuts` breaks off one reply at that byte."""
    cuts = []

    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=desk.folder)

        def copyfile(self, source, out):
            out.write(source.read(cuts.pop() if cuts else -1))

        def log_message(self, *arguments):
            pass

    monkeypatch.setattr(byte_streams, "REMOTE_BLOCK_BYTES", 2**16)
    monkeypatch.setattr(retry, "FIRST_PAUSE_SECONDS", 0.0001)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.handle_error = lambda *arguments: None  # a client may hang up early
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield f"http://127.0.0.1:{server.server_port}", cuts
    server.shutdown()
    server.server_close()


def test_a_broken_connection_is_taken_up_again(desk, website):
    address, cuts = website
    records = [answered([2 + n % 500] * 100, [9]) for n in range(400)]
    desk.write(records, "a.jsonl")
    cuts += [300_000, 200_000, 100_000, 100, 100, 100, 100, 100]
    assert desk.examples(f"{address}/a.jsonl?key=secret") == desk.examples(records) and not cuts


def test_a_lasting_outage_is_an_error_that_hides_the_urls_query(desk, website, monkeypatch):
    monkeypatch.setattr(retry, "OUTAGE_SECONDS", 1.0)
    address, cuts = website
    desk.write(numbered(*range(2, 500)), "a.jsonl")
    cuts += [100] * 100
    message = desk.refusal(f"{address}/a.jsonl?key=secret")
    assert message.startswith(f"Cannot read {address}/a.jsonl") and "secret" not in message
    assert "secret" not in desk.refusal(f"{address}/missing.jsonl?key=secret")
