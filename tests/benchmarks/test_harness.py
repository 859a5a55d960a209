"""The benchmark's own arithmetic and refusals. The arms are checked against each other in every run."""

import json
import math

import pytest

from benchmarks import plot, rank, run
from benchmarks.checks import agreement, measure, speed_up
from benchmarks.group import run_arms
from benchmarks.workload import Shape, Trial, Workload, write_files
from ulysft.data.row_stream import RowStream
from ulysft.errors import Failure
from ulysft.zero import cpu_adam

SMALL = Shape(hidden=32, mlp=64, heads=2, kv_heads=2, layers=1, vocabulary=64)


def steps(*seconds, loss=7.0, grad_norm=2.0):
    return [
        {"seconds": one, "loss": loss, "grad_norm": grad_norm, "warm_up": at == 0} for at, one in enumerate(seconds)
    ]


@pytest.mark.parametrize(
    ("peer", "agree"),
    [({"loss": 7.00001}, True), ({"loss": 7.01}, False), ({"grad_norm": 4.0}, False), ({"loss": math.nan}, False)],
)
def test_a_peer_that_computes_something_else_gives_no_result(peer, agree):
    runs = {"ulysft": steps(1, 1), "peer": steps(1) + steps(1, 1, **peer)[1:]}
    result = {"agreement": agreement(runs, "fp32"), "measures": [measure("speed", 1.2, "at least", 1.25)]}
    assert result["agreement"]["agree"] is agree
    assert run.table({"speed": result}).endswith("at least 1.25: MISSED" if agree else "the arms disagree")


def test_the_ratio_ignores_the_warm_up_and_a_drift_that_hits_both_arms():
    assert speed_up(steps(9, 1, 4, 2), steps(1, 2, 8, 10)) == (2, [2, 2, 5])


@pytest.mark.parametrize(
    ("kind", "examples", "tokens"),
    [
        ({}, 1, 512),
        ({"questions": 8}, 8, 512 + 7 * 129),
        ({"task": "reward"}, 2, 1280),
        ({"task": "dpo"}, 2, 1282),
        ({"task": "grpo", "questions": 8}, 8, 512 + 7 * 129),
        ({"questions": 16, "forks": 4}, 16, 344 + 30 * 42 + 15),
        ({"peer_splits": False}, 2, 1024),
    ],
)
def test_ulysft_takes_the_examples_in_file_order_as_the_peers_do(tmp_path, kind, examples, tokens):
    work = Workload(SMALL, (512,), ranks=2, device="cpu", ds_config="zero3_ulysses", **kind)
    write_files(work, tmp_path)
    batches = list(RowStream(Trial("ulysft", work, tmp_path).config(), rank=0, world_size=2))
    lines = [int(one.source.rpartition(":")[2]) for batch in batches for one in batch["examples"] if one.part == 0]
    assert lines == list(range(1, 3 * examples + 1))
    assert batches[-1]["step"].examples == examples
    assert batches[-1]["step"].tokens == pytest.approx(tokens, abs=2)  # two answers may begin alike


def test_a_rank_that_dies_is_reported_with_its_last_output(tmp_path):
    work = Workload(SMALL, (512,), ranks=1, device="cpu", ds_config="zero3_ulysses")
    with pytest.raises(Failure, match=r"(?s)peer failed.*status is 1.*no such arm"):
        run_arms({"peer": Trial("no such arm", work, tmp_path)}, alternate=True, weigh=False, say=print)


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        (["sped"], "Did you mean speed?"),
        (["--length", "1001", "--ranks", "2"], "--length"),
        (["against"], "Give --against"),
        (["--against", "no-such-commit"], "neither a checkout"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(tmp_path, capsys, flags, hint):
    with pytest.raises(SystemExit) as stop:
        run.main([*flags, "--out", str(tmp_path / "out.json")])
    assert stop.value.code == 2
    assert hint in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


def test_results_are_kept_and_only_sound_parts_are_drawn(tmp_path, capsys):
    sound = {"agreement": {"agree": True}, "measures": [{"value": 1.5}]}
    parts = {"speed": sound, "reward": sound | {"agreement": {"agree": False}}, "memory": {"error": "It failed."}}
    results = tmp_path / "results.json"
    results.write_text(json.dumps({"machine": {"name": "a CPU", "ranks": 2, "precision": "fp32"}, "parts": parts}))
    with pytest.raises(SystemExit):
        run.main(["--out", str(results)])
    assert "--overwrite" in capsys.readouterr().err
    assert list(plot.read([results])[1]) == ["speed"]
    plot.main([str(results), "--out", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.skipif(not cpu_adam.torch_can_hang(), reason="torch's lock ends with its process")
def test_the_build_lock_of_a_killed_peer_is_removed(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    (tmp_path / "fused_adam").mkdir()
    (lock := tmp_path / "fused_adam/lock").touch()
    rank.remove_stale_build_locks()
    assert not lock.exists()
