"""The node's memory and file systems, as this process sees them."""

import contextlib
import os
import re
import resource
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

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


@dataclass(frozen=True)
class Mount:
    point: Path = Path("/")
    kind: str = "unknown"
    options: tuple[str, ...] = ()
    root: Path = Path("/")  # the file system's own name for the folder that appears at `point`

    @property
    def is_network(self) -> bool:
        return bool(_NETWORK.fullmatch(self.kind))


def mount_of(path: Path, proc: Path = Path("/proc/self")) -> Mount:
    """The mount that holds `path`, or would hold it once made."""
    real = Path(os.path.realpath(path))
    holding = [mount for mount in _mounts(proc) if real.is_relative_to(mount.point)]
    # Of two mounts on one point the later covers the earlier, as NFS covers the automounter's stub.
    return max(reversed(holding), key=lambda mount: len(mount.point.parts), default=Mount())


def available_memory() -> int:
    """Bytes that this process and its children can still take before the host or a cgroup runs out."""
    return min([psutil.virtual_memory().available, *cgroup_headroom()])


def cgroup_headroom(proc: Path = Path("/proc/self")) -> Iterator[int]:
    """What each memory limit above this process leaves. SLURM sets its limit on the job, levels above the task."""
    for folder, kind in _memory_cgroups(proc):
        limit_files, usage_file, prefix = _CGROUP_FILES[kind]
        limits = [int(text) for name in limit_files if (text := _read(folder / name).strip()).isdigit()]
        if not limits:
            continue
        stats = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
        # Use includes the page cache, which reading a model fills, and which the kernel gives back on demand.
        cache = sum(int(stats.get(prefix + key, 0)) for key in ("active_file", "inactive_file"))
        yield max(0, min(limits) - max(0, int(_read(folder / usage_file) or 0) - cache))


def resident() -> int:
    return psutil.Process().memory_info().rss


def reset_peak() -> None:
    """Begin `peak_resident` anew. Where the kernel cannot, it stays the peak since the process started."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_resident() -> int:
    if found := re.search(r"^VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status")), re.MULTILINE):
        return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _memory_cgroups(proc: Path) -> Iterator[tuple[Path, str]]:
    """This process's cgroup folders and their visible ancestors, each with its kind."""
    own = {}
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(name)
    for mount in _mounts(proc):
        if mount.kind in own and (mount.kind == "cgroup2" or "memory" in mount.options):
            # A container mounts its own cgroup as the top, while the name may still be the host's.
            inside = own[mount.kind].is_relative_to(mount.root)
            below = own[mount.kind].relative_to(mount.root) if inside else Path()
            yield from ((mount.point / part, mount.kind) for part in (below, *below.parents))


def _mounts(proc: Path) -> Iterator[Mount]:
    def path(field: str) -> Path:
        return Path(re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), field))

    for line in _read(proc / "mountinfo").splitlines():
        before, _, after = line.partition(" - ")
        _, _, _, root, point, options, *_ = before.split(" ")
        kind, *_, own_options = after.split(" ")
        yield Mount(path(point), kind, (*options.split(","), *own_options.split(",")), path(root))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
