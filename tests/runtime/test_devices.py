"""What a rank does about its GPU before it trains. The GPUs, and the files that show them, are simulated."""

import os

import pytest
import torch

from tests.support.ranks import Job, command
from tests.support.tiny import example, tiny_config, tiny_model, write_jsonl
from ulysft import load_config, versions
from ulysft.distributed import ranks
from ulysft.errors import UserError
from ulysft.planning.footprint import Hardware
from ulysft.planning.plan import LongestRow, make_plan
from ulysft.runtime import no_gpu
from ulysft.runtime.environment import configure_allocator
from ulysft.topology import Launch

CUDA, HIP, GENERIC = (f"PYTORCH_{kind}ALLOC_CONF" for kind in ("CUDA_", "HIP_", ""))
SEGMENTS, PINNED = "expandable_segments:True", "pinned_max_round_threshold_mb:32,pinned_max_cached_size_mb:32"
DIVISIONS = "roundup_power2_divisions:[256:1,>:4]"


@pytest.mark.parametrize(
    ("version", "given", "expected"),
    [
        ("2.13.0", {}, f"{SEGMENTS},{PINNED}"),
        ("2.9.1", {}, SEGMENTS),
        ("2.12.1+cu130", {GENERIC: "max_split_size_mb:512"}, f"max_split_size_mb:512,{SEGMENTS}"),
        ("2.13.0", {CUDA: "expandable_segments:False"}, f"expandable_segments:False,{PINNED}"),
        ("2.16.0", {HIP: f"{DIVISIONS},", GENERIC: "not_read:1"}, f"{DIVISIONS},{SEGMENTS},{PINNED}"),
    ],
)
def test_the_allocator_gets_the_users_keys_and_those_of_ours_that_it_knows(monkeypatch, version, given, expected):
    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(versions, "installed_version", lambda name: version)
    for _ in range(2):  # the ranks do it again
        configure_allocator()
        assert os.environ[CUDA] == os.environ[GENERIC] == expected


def test_the_plan_allows_for_a_torch_that_rounds_pinned_buffers_up(tmp_path, monkeypatch):
    tiny_config().save_pretrained(tmp_path)
    config, hosts = load_config(None, [f"model.name={tmp_path}", "data.seq_len=256"]), {}
    monkeypatch.setattr("ulysft.planning.plan.longest_row", lambda *_: LongestRow(0, []))
    for version in ("2.11.0", "2.13.0"):
        monkeypatch.setattr(versions, "installed_version", lambda name, version=version: version)
        hosts[version] = make_plan(config, Hardware(1, 1, 2**36, None, started=True)).footprint.host
    assert sum(hosts["2.11.0"].values()) == pytest.approx(sum(hosts["2.13.0"].values()) * 4 / 3, abs=1)


@pytest.fixture
def claim(monkeypatch):
    def on(gpus, tasks, launch):
        threads = []
        monkeypatch.setattr(os, "environ", {"SLURM_STEP_NUM_TASKS": str(tasks), "SLURM_CPUS_PER_TASK": "64"})
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64))
        monkeypatch.setattr(torch, "get_num_threads", lambda: 64)
        monkeypatch.setattr(torch, "set_num_threads", threads.append)
        for name, value in {"is_available": True, "device_count": gpus, "set_device": None}.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
        return ranks._claim_device(launch).index, *threads

    return on


def test_ranks_that_an_interactive_shell_starts_share_its_cores_and_take_a_gpu_each(claim):
    fourth = Launch(rank=3, world_size=8, local_rank=3, ranks_per_node=8)
    assert claim(gpus=8, tasks=1, launch=fourth) == (3, 8)
    assert claim(gpus=1, tasks=8, launch=fourth) == (0, 64)  # srun has given each its own
    with pytest.raises(UserError, match="8 ranks but only 1 GPU"):
        claim(gpus=1, tasks=1, launch=fourth)


def test_a_gpu_without_its_driver_is_seen_on_the_bus(tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    for slot, (vendor, kind) in enumerate([("0x1002", "0x030000"), ("0x10de", "0x030200")]):
        assert not no_gpu.explain_no_gpu("13.0", None, tmp_path).has_gpus
        (device := tmp_path / f"sys/bus/pci/devices/{slot}").mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        (device / "class").write_text(kind + "\n")
    found = no_gpu.explain_no_gpu("13.0", None, tmp_path)
    assert found.has_gpus and "NVIDIA GPU, but its driver is not loaded" in found.cause


def beside_an_nvidia_driver(argv):
    no_gpu.drivers = lambda root: ["NVIDIA"]
    torch.version.cuda = torch.version.hip = None
    torch.cuda.is_available = lambda: False
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    command(argv)


def test_a_run_that_falls_back_to_the_cpu_says_so_once_with_the_cause(tmp_path):
    data = write_jsonl(tmp_path / "data.jsonl", [example(9, 2, 0)])
    argv = ["train", f"model.name={tiny_model(tmp_path / 'model')}", f"data.train={data}", "ds_config=zero2"]
    argv += [f"data.cache_dir={tmp_path}/cache", f"output_dir={tmp_path}/run"]
    said = Job(2, beside_an_nvidia_driver, argv).wait().expect(0).stderr
    assert said.startswith("=====") and said.count("has GPUs, but this run is on its CPU") == 1
    assert "the installed PyTorch is built without CUDA" in said and "docs/getting-started/installation.md" in said
