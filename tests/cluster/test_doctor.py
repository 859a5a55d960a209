"""`ulysft doctor` on real ranks. test_slurm_jobs.py runs it under srun, and test_gpu_report.py under torchrun."""

import json
import os
import subprocess
import sys
import time

import pytest

from tests.support.ranks import Job, command

pytestmark = pytest.mark.slow

DOCTOR = [sys.executable, "-m", "ulysft", "doctor"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def in_folder(folder, own, argv):
    """`own` has each rank's variables. A rank with a node's name starts in that node's folder."""
    variables = own[int(os.environ["RANK"])]
    os.environ.update(variables)
    os.chdir(folder / variables.get("SLURMD_NODENAME", ""))
    command(argv)


def test_one_report_has_the_nodes_bandwidth(tmp_path):
    argv = ["doctor", "--json", "--size=1MB", "--ds_config=zero3_no_offload", "output_dir=a/b"]
    done = Job(2, in_folder, tmp_path, [{}, {}], argv).wait().expect(0)
    report = json.loads(done.stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert report["ok"] and found["ranks"]["figures"] == {"ranks": 2, "nodes": 1}
    assert "all 2 ranks see each other's files" in found["output_dir"]["text"]
    assert found["training"]["level"] == "ok" and "in bf16" in found["training"]["text"]
    assert "sequence-parallel size of 2" in found["training"]["text"]
    assert 0 < found["training"]["figures"]["error"] < 0.05
    assert "activations offloaded" in found["training"]["text"] and "activations kept" in found["training"]["text"]
    assert "compiler" not in found  # nothing is offloaded
    # On two ranks, an all-reduce puts the whole message on the bus, and an all-to-all half.
    for name, share in {"all-reduce": 1, "all-to-all": 0.5}.items():
        figures = found[name]["figures"]
        assert figures["bus_gb_per_s"] == pytest.approx(share * 2**20 / figures["seconds"] / 1e9)
    assert not list(tmp_path.iterdir())


def test_each_nodes_own_troubles_are_named(tmp_path):
    """Two nodes of one rank each. output_dir is relative, and they start in different folders."""
    (tmp_path / "cpu_adam").mkdir()
    (tmp_path / "cpu_adam" / "lock").touch()
    own = []
    for name, compiler in {"a": "false", "b": "no-such-compiler"}.items():
        (tmp_path / name).mkdir()
        own.append({"SLURMD_NODENAME": name, "CXX": compiler, "TORCH_EXTENSIONS_DIR": str(tmp_path)})
    ended = Job(2, in_folder, tmp_path, own, ["doctor", "--json"], env={"LOCAL_WORLD_SIZE": 1}).wait()

    assert ended.statuses == [1, 0], ended.stderr
    report = json.loads(ended.stdout)  # of both nodes: anything from the second would break it
    found = {(one["level"], one["check"], one["node"]): one for one in report["findings"]}
    assert {key[1:] for key in found if key[0] == "fail"} == {("cpu_adam", "a"), ("compiler", "b"), ("output_dir", "b")}
    assert "Removed the build lock" in found["warn", "cpu_adam", "a"]["text"]
    assert "Set CXX to a compiler" in found["fail", "cpu_adam", "a"]["mend"]
    assert found["fail", "compiler", "b"]["mend"].startswith("Install g++")
    assert "a file system that every node mounts" in found["fail", "output_dir", "b"]["mend"]
    assert not list(tmp_path.glob("[ab]/*"))


def test_ranks_that_cannot_meet_say_why(tmp_path):
    env = os.environ | ON_CPU | {"GLOO_SOCKET_IFNAME": "nowhere0"}
    done = subprocess.run(DOCTOR, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=240)
    report = " ".join(done.stdout.split())
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "FAIL network GLOO_SOCKET_IFNAME=nowhere0 matches no active interface of this node. Fix: Set" in report
    assert "The remaining checks were skipped." in report


def with_a_fault(fault, argv):
    """On the last rank."""
    from ulysft.mixers.attention import ulysses
    from ulysft.model.forward.offload import ActivationOffloader
    from ulysft.zero.engine import Engine

    load, to_tokens = ActivationOffloader.load, ulysses.to_tokens
    faults = {
        "exchange": (
            ulysses,
            "to_tokens",
            lambda peers, values, *rest: to_tokens(peers, values.roll(peers.rank, 0), *rest),
        ),
        "arena": (ActivationOffloader, "load", lambda self, place: load(self, place * 1.25)),
        "crash": (Engine, "backward", lambda self, loss: 1 / 0),
        "hang": (Engine, "backward", lambda self, loss: time.sleep(600)),
    }
    if os.environ["RANK"] == "1":
        setattr(*faults[fault])
    command(argv)


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("exchange", "in step 1 has a relative error of"),
        ("arena", "in step 1 has a relative error of"),
        ("crash", "failed on rank 1. ZeroDivisionError"),
        ("hang", "did not finish within --timeout"),
    ],
)
def test_the_trial_run_finds_a_fault_in_the_engine_and_the_report_survives_it(tmp_path, fault, said):
    timeout = "15s" if fault == "hang" else "2m"
    argv = ["doctor", "--json", "--size=1MB", f"--timeout={timeout}", "--ds_config=zero2", f"output_dir={tmp_path}"]
    ended = Job(2, with_a_fault, fault, argv).wait()
    assert ended.statuses == [1, 0], ended.stderr
    found = {finding["check"]: finding for finding in json.loads(ended.stdout)["findings"]}
    assert found["training"]["level"] == "fail" and said in found["training"]["text"]
    assert found["training"]["mend"].startswith("Pass a longer --timeout" if fault == "hang" else "Do not train here")
    assert found["all-to-all"]["level"] == "ok"
