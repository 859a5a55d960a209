"""A stream gives the same steps on any number of ranks, and resumes from any of them."""

import gzip
import json
import random
from collections import Counter
from pathlib import Path

import datasets
import pytest

from tests.data.support import BOS, EOS, answered, run_ranks, write_megatron
from ulysft import RowStream, UserError
from ulysft.data.streaming import windows


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 150)
    monkeypatch.setattr(windows, "WINDOW_BYTES_A_TOKEN", 1)


def documents_of(rng):
    """No token occurs twice, so a token says where it is from."""
    unused = iter(range(2, 600))
    return [[next(unused) for _ in range(rng.randint(1, rng.choice([5, 24])))] for _ in range(24)]


def save(desk, kind, name, documents):
    records, path = [{"token_ids": ids} for ids in documents], desk.folder / name
    if kind == "megatron":
        return write_megatron(path, [[ids] for ids in documents])
    if kind == "arrow":
        datasets.Dataset.from_list(records).save_to_disk(path)
        return str(path)
    return desk.write(records, f"{name}.jsonl")


def contents(steps):
    return [sorted(step.examples) for step in steps]


@pytest.mark.parametrize("seed", range(24))
def test_pretraining_meets_each_token_once_in_the_counted_steps(desk, seed):
    rng, kind = random.Random(seed), ("jsonl", "megatron", "arrow")[seed % 3]
    documents, seq_len = documents_of(rng), rng.randint(3, 50)
    sources = [save(desk, kind, "a", documents[:9]), save(desk, kind, "b", documents[9:])]
    settings = {"task": "pretrain", "seq_len": seq_len, "stride": rng.choice([None, rng.randint(2, seq_len)])}
    settings |= {"packing": rng.random() < 0.7, "shuffle": rng.random() < 0.7, "train__global_batch_size": 4}
    stored = desk.corpus(sources, **settings).plan(world_size=1, gpus_per_node=1)
    if kind == "jsonl":
        settings["train__max_steps"] = stored.max_steps
    else:
        assert desk.corpus(sources, streaming=True, **settings).rows == stored.rows

    def run(world, sp=1, **options):
        return run_ranks(
            desk.config(sources, streaming=True, train__sequence_parallel=sp, **settings), world, **options
        )

    steps = run(1)
    assert len(steps) == stored.max_steps and steps[-1].info.position["window"] > 0
    assert contents(run(2)) == contents(run(4, 2)) == contents(steps)
    predicted = Counter(
        (seen.ids[at], label) for step in steps for seen in step.examples for at, label in seen.predicts
    )
    assert predicted == Counter(pair for ids in documents for pair in zip([BOS, *ids], [*ids, EOS], strict=True))
    done = rng.randrange(len(steps))
    assert contents(run(1, position=json.loads(json.dumps(steps[done].info.position)))) == contents(steps[done + 1 :])


def test_a_stream_that_ends_early_ends_on_all_ranks_and_resumes_anywhere(desk):
    records = [answered([2 + n] * (1 + n % 5), [EOS]) for n in range(31)]
    sources = [desk.write(records[:20]), desk.write([]), desk.write(records[20:])]
    config = desk.config(sources, streaming=True, seq_len=8, train__max_steps=1000, train__epochs=2)
    steps = run_ranks(config, 3)
    met = [seen.ids for step in steps for seen in step.examples]
    assert sorted(met[:31]) == sorted(met[31:]) == [tuple(record["input_ids"]) for record in records]
    assert met[:31] != met[31:]
    for done, step in enumerate(steps, 1):
        assert contents(run_ranks(config, 1, position=step.info.position)) == contents(steps[done:])


def test_resuming_does_not_read_what_lies_before_its_window(desk):
    path = Path(desk.write([answered([n], [EOS]) for n in range(100, 160)]))
    config = desk.config(str(path), streaming=True, seq_len=2, train__max_steps=60)
    steps, lines = run_ranks(config), path.read_text().splitlines(True)
    path.write_text("".join(line.replace("{", "?") if 10 < n < 30 else line for n, line in enumerate(lines)))
    assert contents(run_ranks(config, position=steps[39].info.position)) == contents(steps[40:])


def test_all_ranks_meet_a_bad_record_at_the_same_step(desk):
    path = desk.write([answered([n], [EOS]) if n != 21 else {"oops": 1} for n in range(2, 40)])
    config, reached = desk.config(path, streaming=True, seq_len=2, train__max_steps=99), [[], []]
    for rank in range(2):
        with pytest.raises(UserError, match=r"jsonl:20: "):
            for batch in RowStream(config, rank=rank, world_size=2):
                reached[rank].append(batch["step"].number)
    assert reached[0] == reached[1] != []


def test_drops_are_told(desk, capsys):
    records = [answered([2] * length, [EOS]) for length in [1] * 10 + [9] + [1] * 10]
    steps = run_ranks(desk.config(records, streaming=True, seq_len=2, overlong="drop", train__max_steps=99))
    assert len(steps) == 20 and capsys.readouterr().err.count("Left out of the stream: 1 example (too long)") == 1


def test_the_length_comes_from_a_budget_or_a_count(desk):
    records = [answered([2] * 7, [EOS])] * 50
    datasets.Dataset.from_list(records).to_parquet(path := str(desk.folder / "a.parquet"))

    def steps(source, **settings):
        return desk.corpus(source, streaming=True, seq_len=16, **settings).plan(world_size=1, gpus_per_node=1).max_steps

    assert steps(records, train__token_budget=100) == 7
    assert steps(path, packing=False) == 50
    for source in (records, path):
        with pytest.raises(UserError, match="token_budget"):
            steps(source)


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz", "wide.jsonl", "a.parquet"])
def test_an_estimate_is_near(desk, monkeypatch, name):
    monkeypatch.setattr(windows, "WINDOW_BYTES", 2**20)
    rng = random.Random(0)
    records = [{"input_ids": rng.choices(range(600), k=500)} for _ in range(1500)]
    raw, path = Path(desk.write(records)).read_bytes(), str(desk.folder / name)
    if name == "a.parquet":
        datasets.Dataset.from_list(records).to_parquet(path)
    else:
        desk.write(
            {"a.jsonl": raw, "a.jsonl.gz": gzip.compress(raw, 1), "wide.jsonl": raw.decode().encode("utf-16")}[name],
            name,
        )
    corpus = desk.corpus(path, streaming=True, seq_len=1000)
    assert corpus.rows is None
    assert corpus.plan(world_size=1, gpus_per_node=1, estimate=True).rows == pytest.approx(750, rel=0.1)
