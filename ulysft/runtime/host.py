"""The node's cores, memory and file systems, as this process sees them."""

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

_NETWORK = re.compile(
    r"nfs\d?|lustre|gpfs|beegfs|cifs|smb\w*|ceph|wekafs|panfs|afs|9p|virtiofs|dvs|glusterfs|pvfs2|ocfs2|gfs2"
    r"|fuse\.(sshfs|glusterfs|ceph-fuse|juicefs|s3fs|gcsfuse|rclone|daos|quobyte|mfs|blobfuse2?|mountpoint-s3)"
)
# The files that hold a cgroup's limit and its use, and the prefix of the memory.stat keys that count its children too.
_CGROUP_FILES = {
    "cgroup": (["memory.limit_in_bytes"], "memory.usage_in_bytes", "total_"),
    "cgroup2": (["memory.max", "memory.high"], "memory.current", ""),
}


class Mount(NamedTuple):
    point: Path = Path("/")
    kind: str = "unknown"
    options: tuple[str, ...] = ()

    @property
    def is_network(self) -> bool:
        return bool(_NETWORK.fullmatch(self.kind))


def mount_of(path: Path) -> Mount:
    """The mount that holds `path`, or would hold it once made."""
    real = Path(os.path.realpath(path))
    holding = [mount for mount in _mounts() if real.is_relative_to(mount.point)]
    # Of two mounts on one point the later covers the earlier, as NFS covers the automounter's stub.
    return max(reversed(holding), key=lambda mount: len(mount.point.parts), default=Mount())


def available_memory() -> int:
    """Bytes that this process and its children can still take before the host or a cgroup runs out."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom() -> Iterator[int]:
    """What each memory limit above this process leaves. SLURM sets its limit on the job, levels above the task."""
    for folder, kind in _memory_cgroups():
        limit_files, usage_file, prefix = _CGROUP_FILES[kind]
        limits = [int(text) for name in limit_files if (text := _read(folder / name).strip()).isdigit()]
        if not limits:
            continue
        stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Use includes the page cache, which reading a model fills, and which the kernel gives back on demand.
        cache = sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
        yield max(0, min(limits) - max(0, int(_read(folder / usage_file) or 0) - cache))


def usable_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def end_with_parent() -> None:
    """Have the kernel kill this process when the one that started it ends, even by SIGKILL."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def reset_peak() -> None:
    """Begin `peak_resident` anew. Where the kernel cannot, it stays the peak since the process started."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident() -> int:
    if found := re.search(r"^VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status")), re.MULTILINE):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_cgroups() -> Iterator[tuple[Path, str]]:
    """This process's cgroup folders and their ancestors, each with its kind."""
    own = {}
    for line in _read(Path(getattr(psutil, "PROCFS_PATH", "/proc"), "self/cgroup")).splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(name).parts[1:]
    for mount in _mounts():
        if mount.kind in own and (mount.kind == "cgroup2" or "memory" in mount.options):
            # A container mounts its own cgroup as the top, while the name may still begin with the host's levels.
            endings = (Path(*own[mount.kind][start:]) for start in range(len(own[mount.kind])))
            below = next((ending for ending in endings if os.path.isdir(mount.point / ending)), Path())
            yield from ((mount.point / part, mount.kind) for part in (below, *below.parents))


def _mounts() -> Iterator[Mount]:
    with contextlib.suppress(OSError):  # a sandbox may have no /proc
        for one in psutil.disk_partitions(all=True):
            yield Mount(Path(one.mountpoint), one.fstype, tuple(one.opts.split(",")))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
