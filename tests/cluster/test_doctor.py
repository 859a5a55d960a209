"""`ulysft doctor` on real ranks. test_slurm_jobs.py runs it on a healthy cluster."""

import json
import os
import subprocess
import sys

import pytest

from ulysft.topology import free_port

DOCTOR = [sys.executable, "-m", "ulysft", "doctor"]
ON_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def test_under_torchrun_one_report_has_the_nodes_bandwidth(tmp_path):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"]
    command = [*torchrun, *DOCTOR[1:], "--json", "--size=1MB", "--ds_config=zero3_no_offload", "output_dir=a/b"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | ON_CPU, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    report = json.loads(done.stdout)
    found = {finding["check"]: finding for finding in report["findings"]}
    assert report["ok"] and found["ranks"]["figures"] == {"ranks": 2, "nodes": 1}
    assert "all 2 ranks see each other's files" in found["output_dir"]["text"]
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
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    nodes = []
    for rank, (name, compiler) in enumerate({"a": "false", "b": "no-such-compiler"}.items()):
        (tmp_path / name).mkdir()
        own = {"RANK": str(rank), "SLURMD_NODENAME": name, "CXX": compiler, "TORCH_EXTENSIONS_DIR": str(tmp_path)}
        env = os.environ | ON_CPU | meeting | own
        nodes.append(subprocess.Popen([*DOCTOR, "--json"], cwd=tmp_path / name, env=env, stdout=subprocess.PIPE))
    try:
        printed = [node.communicate(timeout=240)[0] for node in nodes]
    finally:
        for node in nodes:
            node.kill()

    assert [node.returncode for node in nodes] == [1, 0] and printed[1] == b""
    found = {(one["level"], one["check"], one["node"]): one for one in json.loads(printed[0])["findings"]}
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
    assert "FAIL network GLOO_SOCKET_IFNAME=nowhere0 names no interface that is up here. Mend: Set" in report
    assert "The remaining checks were not made." in report
