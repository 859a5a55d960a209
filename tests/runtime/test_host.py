"""Mounts and cgroups are read from files laid out as the kernel's documentation shows them."""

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


MOUNTS = r"""22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw
30 22 0:40 / /net rw,relatime - autofs auto.net rw,fd=6
31 30 0:41 /export /net rw,relatime master:7 - nfs4 server:/export rw,vers=4.2
32 31 0:42 / /net/fast\040disk rw,noexec - xfs /dev/nvme0n1 rw
33 22 0:43 / /bucket rw - fuse.s3fs s3fs rw"""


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
    mount = host.mount_of(Path(path), write(tmp_path, {"mountinfo": MOUNTS}))
    assert (mount.kind, mount.is_network) == (kind, is_network)
    assert ("noexec" in mount.options) == (kind == "xfs")


def test_a_link_into_a_network_disk_is_followed(tmp_path):
    (tmp_path / "cache").symlink_to("/net/ann/cache")
    assert host.mount_of(tmp_path / "cache" / "torch", write(tmp_path, {"mountinfo": MOUNTS})).is_network


def test_without_proc_nothing_is_known(tmp_path):
    assert host.mount_of(Path("/"), tmp_path).kind == "unknown"
    assert list(host.cgroup_headroom(tmp_path)) == []


def test_a_jobs_limit_counts_from_the_tasks_cgroup_and_page_cache_is_free(tmp_path):
    files = {
        "mountinfo": f"40 22 0:30 / {tmp_path}/cg rw - cgroup2 cgroup2 rw",
        "cgroup": "0::/job_7/step_0/task_1",
        "cg/job_7/memory.max": 64 * GIB,
        "cg/job_7/memory.high": "max",
        "cg/job_7/memory.current": 40 * GIB,
        "cg/job_7/memory.stat": f"anon {10 * GIB}\nactive_file {12 * GIB}\ninactive_file {18 * GIB}",
        "cg/job_7/step_0/task_1/memory.max": "max",
    }
    assert list(host.cgroup_headroom(write(tmp_path, files))) == [54 * GIB]


def test_a_containers_version_1_cgroup_is_the_top_of_its_mount(tmp_path):
    files = {
        "mountinfo": f"41 22 0:31 /docker/abc {tmp_path}/cpu rw - cgroup cgroup rw,cpu\n"
        f"42 22 0:32 /docker/abc {tmp_path}/memory rw - cgroup cgroup rw,memory",
        "cgroup": "5:cpu:/other\n4:memory:/docker/abc",
        "memory/memory.limit_in_bytes": 8 * GIB,
        "memory/memory.usage_in_bytes": 5 * GIB,
        "memory/memory.stat": f"inactive_file 0\ntotal_inactive_file {2 * GIB}",
    }
    assert list(host.cgroup_headroom(write(tmp_path, files))) == [5 * GIB]


def test_available_memory_is_within_the_hosts():
    assert 0 < host.available_memory() < psutil.virtual_memory().total


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux resets the peak")
def test_the_peak_outlives_an_allocation_until_it_is_reset():
    size = 2**27
    host.reset_peak()
    before = host.resident()
    block = b"x" * size
    del block
    assert host.peak_resident() > before + size * 0.9
    host.reset_peak()
    assert host.peak_resident() < before + size / 2
