"""Reports the node's cores, memory and file systems, as this process sees them."""

import contextlib
import ctypes
import os
import re
import resource
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

_NETWORK_FILE_SYSTEMS = re.compile(
    r"nfs\d?|lustre|gpfs|beegfs|cifs|smb\w*|ceph|wekafs|panfs|afs|9p|virtiofs|dvs|glusterfs|pvfs2|ocfs2|gfs2"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|s3fs|gcsfuse|rclone|daos|quobyte|mfs|blobfuse2?|mountpoint-s3)"
)
_PR_SET_PDEATHSIG = 1  # This is from linux/prctl.h.
_RESET_PEAK_RSS = "5"  # This is the command for /proc/self/clear_refs.


class _CgroupFiles(NamedTuple):
    """Where one version of cgroups keeps its memory accounts."""

    limits: tuple[str, ...]
    usage: str
    stat_prefix: str  # The keys of memory.stat that have this prefix count the cgroup's children too.


# The keys are the file system types of cgroups version 1 and version 2.
_CGROUP_FILES = {
    "cgroup": _CgroupFiles(("memory.limit_in_bytes",), "memory.usage_in_bytes", "total_"),
    "cgroup2": _CgroupFiles(("memory.max", "memory.high"), "memory.current", ""),
}


class Mount(NamedTuple):
    """A mounted file system. The defaults stand for a host whose mounts cannot be read."""

    point: Path = Path("/")
    fs_type: str = "unknown"  # The file system's type, such as ext4.
    options: tuple[str, ...] = ()

    @property
    def is_network(self) -> bool:
        return bool(_NETWORK_FILE_SYSTEMS.fullmatch(self.fs_type))


def mount_of(path: Path) -> Mount:
    """Return the mount that holds `path`, or that would hold it once it is made."""
    real_path = Path(os.path.realpath(path))
    enclosing_mounts = [mount for mount in _list_mounts() if real_path.is_relative_to(mount.point)]
    # Of two mounts on one point the later covers the earlier, as NFS covers the automounter's stub.
    return max(reversed(enclosing_mounts), key=lambda mount: len(mount.point.parts), default=Mount())


def available_memory() -> int:
    """Return the bytes that this process and its children can still take before the host or a cgroup runs out."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom() -> Iterator[int]:
    """Yield the bytes that are left under each memory limit that applies to this process.

    There may be several: SLURM sets its limit on the job's cgroup, which is some levels above the task's.
    """
    for folder, files in _memory_cgroups():
        limit_texts = [_read_or_empty(folder / name).strip() for name in files.limits]
        limits = [int(text) for text in limit_texts if text.isdigit()]  # Without a limit, the file says "max".
        if not limits:
            continue
        usage = int(_read_or_empty(folder / files.usage) or 0)
        # The usage includes the page cache, which reading a model fills, and which the kernel gives back on demand.
        stats = dict(line.split() for line in _read_or_empty(folder / "memory.stat").splitlines())
        page_cache = sum(int(stats.get(files.stat_prefix + key, 0)) for key in ("active_file", "inactive_file"))
        unreclaimable = max(0, usage - page_cache)
        yield max(0, min(limits) - unreclaimable)


def usable_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def end_with_parent() -> None:
    """Have the kernel kill this process when the one that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def reset_peak_rss() -> None:
    """Start measuring `peak_rss` anew. Where the kernel cannot, it stays the peak since the process started."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text(_RESET_PEAK_RSS)


def peak_rss() -> int:
    """Return this process's peak resident memory in bytes."""
    if match := re.search(r"^VmHWM:\s*(\d+) kB", _read_or_empty(Path("/proc/self/status")), re.MULTILINE):
        return int(match[1]) * 1024
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def _memory_cgroups() -> Iterator[tuple[Path, _CgroupFiles]]:
    """Yield the folders of this process's memory cgroups and of their ancestors, each with the names of its files."""
    cgroup_names = _memory_cgroup_names()
    for mount in _list_mounts():
        accounts_memory = mount.fs_type == "cgroup2" or "memory" in mount.options
        if mount.fs_type in cgroup_names and accounts_memory:
            cgroup = _locate_cgroup(mount.point, cgroup_names[mount.fs_type])
            for level in (cgroup, *cgroup.parents):
                yield mount.point / level, _CGROUP_FILES[mount.fs_type]


def _memory_cgroup_names() -> dict[str, Path]:
    """Return the name of this process's memory cgroup, by the file system type of its version of cgroups."""
    proc = Path(getattr(psutil, "PROCFS_PATH", "/proc"))
    names = {}
    for line in _read_or_empty(proc / "self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            names["cgroup2"] = Path(name)
        elif "memory" in controllers.split(","):
            names["cgroup"] = Path(name)
    return names


def _locate_cgroup(mount_point: Path, name: Path) -> Path:
    """Return a cgroup's folder, relative to `mount_point`.

    A container mounts its own cgroup as the top, while the name may still begin with the host's levels. So this takes
    the longest ending of the name that exists.
    """
    levels = name.parts[1:]
    for start in range(len(levels)):
        ending = Path(*levels[start:])
        if os.path.isdir(mount_point / ending):
            return ending
    return Path()


def _list_mounts() -> Iterator[Mount]:
    with contextlib.suppress(OSError):  # A sandbox may have no /proc.
        for partition in psutil.disk_partitions(all=True):
            yield Mount(Path(partition.mountpoint), partition.fstype, tuple(partition.opts.split(",")))


def _read_or_empty(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
