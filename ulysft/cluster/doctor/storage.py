"""Whether every node sees the same `output_dir`. Each rank saves its own shard there, and any may read any back."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ulysft.cluster.doctor.findings import Finding, guarded
from ulysft.distributed.ranks import Ranks
from ulysft.runtime.host import mount_of
from ulysft.runtime.locks import LEASE
from ulysft.units import GIB, format_size

# NFS may keep denying a new file for a few seconds.
_PATIENCE = 5.0
_LITTLE_SPACE = 20 * GIB
_SHARE = "Set output_dir to an absolute path on a file system that every node mounts and can write to."


def check_output_dir(ranks: Ranks, output_dir: Path, node: str) -> list[Finding]:
    """All ranks call this, and the first has the findings. `output_dir` is not made, and no file is left."""
    parent = next((path for path in (output_dir, *output_dir.parents) if os.path.lexists(path)), output_dir)
    found, probe = [], None
    if ranks.is_rank0:
        try:
            # Relative where output_dir is: each rank then starts from its own working folder, as in a run.
            probe = parent / Path(tempfile.mkdtemp(prefix=".ulysft-doctor-", dir=parent)).name
        except OSError as error:
            found.append(Finding("output_dir", "fail", f"Cannot write in {parent}: {error.strerror}.", _SHARE))
    probe = ranks.gather(probe)[0]
    if probe is None:
        return found

    try:
        problems = ranks.gather((node, _sign(probe / str(ranks.launch.rank))))
        if not ranks.is_rank0:
            return []
        deadline = time.monotonic() + _PATIENCE
        for rank, (name, problem) in enumerate(problems):
            if problem is None and not _appears(probe / str(rank), deadline):
                problem = "what it writes does not reach the first node"
            if problem:
                text = f"{output_dir} is not shared with this node: {problem}."
                found.append(Finding("output_dir", "fail", text, _SHARE, node=name))
        if not found:
            kind, count = mount_of(probe).kind, ranks.launch.world_size
            seen = f", and all {count} ranks see each other's files" if count > 1 else ""
            found.append(Finding("output_dir", "ok", f"{output_dir} ({kind}) can be written{seen}."))
        return found + guarded("output_dir", lambda: _check_disk(probe))
    finally:
        if ranks.is_rank0:
            shutil.rmtree(probe, ignore_errors=True)


def _sign(file: Path) -> str | None:
    if not _appears(file.parent, time.monotonic() + _PATIENCE):
        return "it does not see what the first node writes"
    try:
        file.write_text("seen")
    except OSError as error:
        return f"it cannot write there ({error.strerror})"
    return None


def _appears(path: Path, deadline: float) -> bool:
    while True:
        try:
            if path.name in os.listdir(path.parent):  # unlike a look-up, this makes NFS ask the server
                return True
        except OSError:
            return False
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)


def _check_disk(folder: Path) -> Iterator[Finding]:
    free = shutil.disk_usage(folder).free
    text, figures = f"{format_size(free)} is free under output_dir.", {"free": float(free)}
    if free < _LITTLE_SPACE:
        hint = "Make room, or move output_dir. A checkpoint takes 12 bytes or more for each trained parameter."
        yield Finding("disk", "warn", f"Only {text}", hint, figures=figures)
    else:
        yield Finding("disk", "ok", text, figures=figures)
    if mount_of(folder).kind in ("tmpfs", "ramfs"):
        yield Finding("disk", "warn", "output_dir is in memory, and checkpoints would go with the node.", _SHARE)
    with (folder / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            hint = f"Have it mounted with locks (Lustre: -o flock). Until then, a killed job's last for {LEASE:g} s."
            yield Finding("disk", "warn", f"The file system has no locks: {error.strerror}.", hint)
