"""Each check on the kind of machine it is there to catch. test_doctor.py runs the command."""

import dataclasses
import resource
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

from ulysft.cluster.doctor import gpus, kernels, machine, network, software
from ulysft.cluster.doctor.findings import Finding, render, run_check
from ulysft.config import load_config
from ulysft.mixers.attention.kernel_choice import KernelVerdict, report_on_verdicts
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.units import GIB

INTERFACES = {"lo": "127.0.0.1", "eth0": "192.0.2.5", "ib0": "198.51.100.5"}
H100 = gpus.GpuInfo(0, "a", "NVIDIA H100 (sm_90)", "CUDA 13.0, NCCL 2.28.3", 80 * GIB, 79 * GIB, has_bf16=True)


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    names = "NCCL_SOCKET_IFNAME GLOO_SOCKET_IFNAME NCCL_IB_DISABLE MASTER_ADDR DS_PIN_MEMORY_BACKEND"
    for name in names.split():
        monkeypatch.delenv(name, raising=False)


def troubles(findings) -> str:
    """The findings that are not fine, each of which has a hint."""
    bad = [finding for finding in findings if finding.level != "ok"]
    assert all(finding.hint for finding in bad)
    return "\n".join(f"{finding.level}: {finding.text} {finding.hint}" for finding in bad)


def tree(root: Path, files: dict[str, str]) -> Path:
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")
    return root


def test_a_missing_or_unfit_library_comes_with_its_pip_command():
    found = troubles(software.check_versions(map(Requirement, ["torch>=2", "numpy<1", "not-here"])))
    unfit, missing = found.splitlines()
    assert "ulysft needs <1" in unfit and unfit.endswith("pip install 'numpy<1'`.")
    assert missing.startswith("fail: not-here is not installed")


def test_nodes_with_different_libraries_are_named():
    usual = {"torch": "2.13.0", "flash-attn": "2.8.3"}
    assert not troubles(software.compare_versions({"a": usual, "b": usual}))
    found = troubles(software.compare_versions({"a": usual, "b": usual, "c": {"torch": "2.13.0"}}))
    assert found.startswith("fail: The nodes have different versions of flash-attn: 2.8.3 on a, not installed on c.")
    assert "\n" not in found


@pytest.mark.parametrize(("switch", "domains", "warns"), [("1", 2, True), ("1", 1, False), ("0", 2, False)])
def test_numa_balancing_matters_with_several_memory_domains(tmp_path, switch, domains, warns):
    nodes = {f"sys/devices/system/node/node{number}/cpulist": "" for number in range(domains)}
    root = tree(tmp_path, nodes | {"proc/sys/kernel/numa_balancing": switch})
    assert ("sysctl -w kernel.numa_balancing=0" in troubles(machine.check_numa_balancing(root))) == warns


def test_too_little_memory_and_too_few_cores_for_the_ranks():
    assert "less than 4.0 GiB for each rank" in troubles(machine.check_host_memory(rank_count=100_000))
    assert "--cpus-per-task" in troubles(machine.check_cores(8, 8, threads=1, on_gpu=True))
    assert "OMP_NUM_THREADS=8" in troubles(machine.check_cores(64, 8, threads=1, on_gpu=True))
    assert not troubles(machine.check_cores(64, 8, threads=8, on_gpu=True))


def test_a_limit_on_locked_memory_matters_with_infiniband():
    soft, hard = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (0, hard))
    try:
        assert "memlock=-1" in troubles(machine.check_lock_limit(has_rdma=True))
        assert not troubles(machine.check_lock_limit(has_rdma=False))
    finally:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (soft, hard))


@pytest.mark.parametrize(
    ("nccl", "gloo", "trouble"),
    [
        ("ib", "eth0", ""),
        ("^lo,docker", "eth0,ib0", ""),
        ("=ib", "eth0", "NCCL_SOCKET_IFNAME==ib matches no active interface"),
        ("^eth,ib", "eth0", "NCCL_SOCKET_IFNAME=^eth,ib selects only the loopback"),
        ("ib0", "ib", "GLOO_SOCKET_IFNAME=ib matches no active interface"),  # Gloo takes no prefix
        ("ib0", "lo", "GLOO_SOCKET_IFNAME=lo selects only the loopback"),
    ],
)
def test_interfaces_are_matched_as_each_library_matches_them(monkeypatch, nccl, gloo, trouble):
    for name, value in {"NCCL_SOCKET_IFNAME": nccl, "GLOO_SOCKET_IFNAME": gloo, "MASTER_ADDR": "192.0.2.1"}.items():
        monkeypatch.setenv(name, value)
    found = troubles(network.check_interfaces(INTERFACES, several_nodes=True, on_gpu=True))
    assert (trouble in found and found.endswith("eth0 or ib0.")) if trouble else not found


def test_a_host_name_that_means_loopback_fails_on_several_nodes_only(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", "192.0.2.1")
    monkeypatch.setattr("socket.gethostname", lambda: "localhost")
    found = troubles(network.check_interfaces(INTERFACES, several_nodes=True, on_gpu=True))
    assert "Gloo will listen on the loopback interface" in found
    assert not troubles(network.check_interfaces(INTERFACES, several_nodes=False, on_gpu=True))


def test_infiniband_that_nccl_would_not_use(tmp_path, monkeypatch):
    port = "sys/class/infiniband/mlx5_0/ports/1/state"
    assert "port is active (mlx5_0:1)" in troubles(network.check_rdma(tree(tmp_path, {port: "1: DOWN"})))
    assert "--device /dev/infiniband" in troubles(network.check_rdma(tree(tmp_path, {port: "4: ACTIVE"})))
    assert not troubles(network.check_rdma(tree(tmp_path, {"dev/infiniband/uverbs0": ""})))
    monkeypatch.setenv("NCCL_IB_DISABLE", "1")
    assert "NCCL_IB_DISABLE=1" in troubles(network.check_rdma(tmp_path))


@pytest.mark.parametrize(
    ("driver", "cuda", "hip", "trouble"),
    [
        ("null", "13.0", None, "warn: No GPU driver"),
        ("nvidiactl", None, None, "built without CUDA"),
        ("nvidiactl", "13.0", None, "CUDA 13 or later"),
        ("kfd", "13.0", None, "built without ROCm"),
        ("kfd", None, "7.1", "render and video groups"),
    ],
)
def test_why_pytorch_sees_no_gpu(tmp_path, monkeypatch, driver, cuda, hip, trouble):
    for name in ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    assert trouble in troubles(gpus.explain_no_gpu(cuda, hip, tree(tmp_path, {f"dev/{driver}": ""})))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES hides" in troubles(gpus.explain_no_gpu(cuda, hip, tmp_path))


@pytest.mark.parametrize(
    ("change", "trouble"),
    [
        ({}, ""),
        ({"identity": "b"}, "fail: Several ranks use the same GPU"),
        ({"free_memory": 20 * GIB}, "has only 20.0 GiB of free memory"),
        ({"has_bf16": False}, "does not support bf16"),
        ({"unreachable": (1,)}, "passes through host memory: 0-1"),
        ({"matmul_problem": "no kernel image."}, "cannot multiply matrices: no kernel image"),
    ],
)
def test_what_can_be_wrong_with_a_gpu(change, trouble):
    node_gpus = [dataclasses.replace(H100, **change), dataclasses.replace(H100, index=1, identity="b")]
    found = troubles(gpus.check_gpus(node_gpus, visible=2))
    assert trouble in found if trouble else not found
    assert "torchrun --nproc-per-node 8" in troubles(gpus.check_gpus(node_gpus, visible=8))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_computes_pins_and_has_a_kernel():
    device = torch.device("cuda", 0)
    gpu = gpus.GpuInfo.read(device)
    assert gpu.matmul_problem is None and 0 < gpu.free_memory <= gpu.total_memory
    (pinned,) = gpus.check_pinned_memory(device)
    assert pinned.metrics["to_gpu"] > 0 and pinned.metrics["to_host"] > 0
    assert any("Training uses this kernel" in finding.text for finding in kernels.check_kernels(load_config(), device))


def test_a_wrong_kernel_fails_only_if_no_other_is_right():
    wrong = KernelVerdict("cuDNN", "its dq has a relative error of 3.0e-01")
    absent = KernelVerdict("flash-attn", "it is not installed", installed=False)
    slow, fast = (KernelVerdict(title, None, CpuKernel(), seconds) for title, seconds in (("slow", 2), ("fast", 1)))
    found = list(report_on_verdicts([absent, wrong, slow, fast], "bf16"))
    assert [finding.level for finding in found] == ["ok", "warn", "ok", "ok"]
    assert ["Training uses this kernel" in finding.text for finding in found] == [False, False, False, True]
    assert [finding.level for finding in report_on_verdicts([absent, wrong], "bf16")] == ["fail", "fail"]


def test_a_setting_that_the_device_cannot_honour_is_a_finding():
    config = load_config(overrides=["model.attention=cudnn"])
    (found,) = run_check("attention", lambda: kernels.check_kernels(config, torch.device("cpu")))
    assert (found.level, found.hint) == ("fail", "Set model.attention=auto.")


def test_a_check_that_raises_keeps_what_it_had_found():
    def look():
        yield Finding("disk", "ok", "Fine so far.")
        raise OSError("Stale file handle")

    first, second = run_check("disk", look)
    assert first.level == "ok" and "OSError: Stale file handle" in troubles([second])


def test_the_node_that_differs_stands_out():
    found = [Finding("attention", "ok", f"{kernel} matches.", node=node) for node in "abc" for kernel in ("X", "Y")]
    found += [Finding("disk", "ok", "1 GiB.", node="a"), Finding("disk", "ok", "2 GiB.", node="b")]
    assert render([*found, Finding("disk", "fail", "Full.", "Make room.", node="c")]).splitlines() == [
        "ok    attention  [a, b, c] X matches.",
        "ok    attention  [a, b, c] Y matches.",
        "ok    disk       [a] 1 GiB. (Pass --json to see 1 more result.)",
        "FAIL  disk       [c] Full.",
        "                 Fix: Make room.",
        "",
        "Failures: 1. Warnings: 0.",
    ]
