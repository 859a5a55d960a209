import json
import subprocess
import sys

import pytest

from tests.data.support import Desk, answered, run_ranks, ulysft
from ulysft.data.streaming import windows

TEN_MILLION = ["steps", "--tokens", "10M", "--seq-len", "2048", "--micro-batch-size", "64", "--world-size", "8"]


def counted(*argv):
    outcome = ulysft(*argv, "--json")
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_plain_numbers():
    assert (
        counted(*TEN_MILLION, "--sequence-parallel", "2").items()
        >= {
            "max_steps": 20,
            "steps_per_epoch": 20,
            "rows": 4883,
            "rows_per_step": 256,
            "tokens_per_step": 524_288,
            "data_parallel": 4,
            "sequence_parallel": 2,
        }.items()
    )
    assert counted(*TEN_MILLION, "--sequence-parallel", "node")["max_steps"] == 77
    assert "ceil(4,883 rows / 512 rows per step) = 10" in ulysft(*TEN_MILLION).out


def test_plain_numbers_import_nothing_heavy():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "ulysft", *TEN_MILLION], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "10 steps" in done.stdout and "ulysft.steps" in imported
    assert not imported & {"torch", "transformers", "numpy", "pydantic"}


@pytest.mark.parametrize("world", [1, 4])
def test_a_runs_settings_give_the_steps_that_its_ranks_take(tmp_path, world):
    desk = Desk(tmp_path)
    path = desk.write([answered([2] * (1 + n % 13), [3]) for n in range(50)])
    found = counted("steps", *desk.argv(path, train__epochs=2), "--world-size", world, "--grad-accum", 3)
    assert found["max_steps"] == len(run_ranks(desk.config(path, train__epochs=2, train__grad_accum=3), world))
    assert found["estimate"] is False


def test_numbers_and_settings_combine_without_reading_data(tmp_path):
    argv = Desk(tmp_path).argv("nowhere.jsonl", seq_len="1Mi", train__micro_batch_size=2)
    found = counted("steps", *argv, "--rows", "1k", "--world-size", 16, "--gpus-per-node", 16)
    assert (found["sequence_parallel"], found["max_steps"]) == (8, 250)  # the model has 8 heads


def test_an_estimate_says_that_it_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "WINDOW_RECORDS", 10)
    argv = Desk(tmp_path).argv([answered([2] * 7, [3])] * 100, streaming=True, seq_len=8)
    assert counted("steps", *argv).items() >= {"estimate": True, "max_steps": 100}.items()
    assert "This is an estimate" in ulysft("steps", *argv).out
    assert counted("steps", *argv, "train.token_budget=80").items() >= {"estimate": False, "max_steps": 10}.items()


@pytest.mark.parametrize(
    ("argv", "said"),
    [
        ([], "--tokens or --rows"),
        (["--tokens", "10M"], "--seq-len"),
        (["--rows", "0"], "--rows is '0'"),
        (["--rows", "8", "--world-size", "8", "--sequence-parallel", "3"], "does not divide"),
        (["--rows", "8", "--sequence-parallel", "all"], "auto or node"),
        (["--rows", "8", "train.epoch=2"], "train.epochs"),
    ],
)
def test_a_mistake_is_one_line(argv, said):
    status, out, err = ulysft("steps", *argv)
    assert (status, out, err.count("\n")) == (2, "", 1) and said in err
