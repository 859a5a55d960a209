"""Mounts and cgroups are read from files laid out as the kernel's documentation shows them."""

import mmap
import sys
from pathlib import Path

import psutil
import pytest

from ulysft.runtime import host
from ulysft.units import GIB


def write(folder: Path, files: dict[str, object]) -> Path:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return folder


@pytest.fixture(autouse=True)
def proc(monkeypatch, tmp_path):
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    return monkeypatch


MOUNTS = r"""/dev/sda1 / ext4 rw,relatime 0 0
auto.net /net autofs rw,fd=6 0 0
server:/export /net nfs4 rw,vers=4.2 0 0
/dev/nvme0n1 /net/fast\040disk xfs rw,noexec 0 0
s3fs /bucket fuse.s3fs rw 0 0"""


@pytest.mark.parametrize(
    ("path", "kind", "is_network"),
    [
        ("/net/ann/not/made/yet", "nfs4", True),
        ("/net/fast disk/x", "xfs", False),
        ("/network", "ext4", False),
        ("/bucket", "fuse.s3fs", True),
    ],
)
def test_a_path_belongs_to_the_deepest_and_latest_mount(tmp_path, path, kind, is_network):
    write(tmp_path, {"self/mounts": MOUNTS})
    mount = host.mount_of(Path(path))
    assert (mount.fs_type, mount.is_network) == (kind, is_network)
    assert ("noexec" in mount.options) == (kind == "xfs")


def test_a_link_into_a_network_disk_is_followed(tmp_path):
    (tmp_path / "cache").symlink_to("/net/ann/cache")
    write(tmp_path, {"self/mounts": MOUNTS})
    assert host.mount_of(tmp_path / "cache" / "torch").is_network


def test_without_proc_nothing_is_known(tmp_path):
    assert host.mount_of(Path("/")).fs_type == "unknown"
    assert list(host.cgroup_headroom()) == []


def test_a_jobs_limit_counts_from_the_tasks_cgroup_and_page_cache_is_free(tmp_path):
    files = {
        "self/mounts": f"cgroup2 {tmp_path}/cg cgroup2 rw 0 0",
        "self/cgroup": "0::/job_7/step_0/task_1",
        "cg/job_7/memory.max": 64 * GIB,
        "cg/job_7/memory.high": "max",
        "cg/job_7/memory.current": 40 * GIB,
        "cg/job_7/memory.stat": f"anon {10 * GIB}\nactive_file {12 * GIB}\ninactive_file {18 * GIB}",
        "cg/job_7/step_0/task_1/memory.max": "max",
    }
    write(tmp_path, files)
    assert list(host.cgroup_headroom()) == [54 * GIB]


@pytest.mark.parametrize(("inner", "own_limit"), [("", []), ("/inner", [GIB])])
def test_a_containers_version_1_cgroup_is_the_top_of_its_mount(tmp_path, inner, own_limit):
    files = {
        "self/mounts": f"cgroup {tmp_path}/cpu cgroup rw,cpu 0 0\ncgroup {tmp_path}/memory cgroup rw,memory 0 0",
        "self/cgroup": f"5:cpu:/other\n4:memory:/docker/abc{inner}",
        "memory/inner/memory.limit_in_bytes": GIB,
        "memory/memory.limit_in_bytes": 8 * GIB,
        "memory/memory.usage_in_bytes": 5 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    }
    write(tmp_path, files)
    assert list(host.cgroup_headroom()) == [*own_limit, 5 * GIB]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux resets the peak")
def test_the_peak_outlives_an_allocation_until_it_is_reset(proc):
    proc.undo()
    size = 2**27
    host.reset_peak_rss()
    before = psutil.Process().memory_info().rss
    # The pages come straight from the kernel. `malloc` could reuse some that earlier tests have left resident.
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as block:
        block[:: mmap.PAGESIZE] = b"x" * (size // mmap.PAGESIZE)
    assert host.peak_rss() > before + size * 0.9
    host.reset_peak_rss()
    assert host.peak_rss() < before + size / 2
