"""Checks that every node sees the same `output_dir`. Each rank saves its shard there, and may read back any other."""

import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ulysft.cluster.doctor.findings import Finding, run_check
from ulysft.distributed.ranks import Ranks
from ulysft.runtime.host import mount_of
from ulysft.runtime.locks import LEASE_SECONDS
from ulysft.units import GIB, format_size

# NFS may keep denying that a new file exists for a few seconds.
_VISIBILITY_SECONDS = 5.0
_POLL_SECONDS = 0.2
_MIN_FREE_SPACE = 20 * GIB
_SHARED_DISK_HINT = "Set output_dir to an absolute path on a file system that every node mounts and can write to."


class _WriteAttempt(NamedTuple):
    node: str
    problem: str | None  # Why the rank could not write its file, as a clause.


def check_output_dir(ranks: Ranks, output_dir: Path, node: str) -> list[Finding]:
    """Have each rank write a file into a temporary folder created by rank 0, and look for those files on rank 0.

    All ranks call this, and rank 0 gets the findings. `output_dir` is not created, and no file is left behind.
    """
    parent = next((path for path in (output_dir, *output_dir.parents) if os.path.lexists(path)), output_dir)
    findings = []
    folder = None
    if ranks.is_rank0:
        try:
            # If output_dir is relative, so is this path. Each rank then starts from its current directory, as in a run.
            folder = parent / Path(tempfile.mkdtemp(prefix=".ulysft-doctor-", dir=parent)).name
        except OSError as error:
            text = f"Cannot write to {parent}: {error.strerror}."
            findings.append(Finding("output_dir", "fail", text, _SHARED_DISK_HINT))
    folder = ranks.gather(folder)[0]
    if folder is None:
        return findings

    try:
        attempts = ranks.gather(_WriteAttempt(node, _try_to_write(folder / str(ranks.launch.rank))))
        if not ranks.is_rank0:
            return []
        return _check_sharing(output_dir, folder, attempts) + run_check("output_dir", lambda: _check_disk(folder))
    finally:
        if ranks.is_rank0:
            shutil.rmtree(folder, ignore_errors=True)


def _try_to_write(file: Path) -> str | None:
    """Write a file into rank 0's folder, and return what went wrong, if anything."""
    if not _wait_until_visible(file.parent, time.monotonic() + _VISIBILITY_SECONDS):
        return "the node cannot see the files that rank 0 writes there"
    try:
        file.write_text("seen")
    except OSError as error:
        return f"the node cannot write there ({error.strerror})"
    return None


def _check_sharing(output_dir: Path, folder: Path, attempts: list[_WriteAttempt]) -> list[Finding]:
    """Check on rank 0 that each rank has written its file, and that the file is visible in `folder`."""
    findings = []
    deadline = time.monotonic() + _VISIBILITY_SECONDS
    for rank, (node, problem) in enumerate(attempts):
        if problem is None and not _wait_until_visible(folder / str(rank), deadline):
            problem = "rank 0 cannot see the files that the node writes there"
        if problem:
            text = f"{output_dir} is not shared with this node: {problem}."
            findings.append(Finding("output_dir", "fail", text, _SHARED_DISK_HINT, node=node))
    if findings:
        return findings
    sharing = f", and all {len(attempts)} ranks see each other's files" if len(attempts) > 1 else ""
    return [
        Finding("output_dir", "ok", f"{output_dir} is writable (file system: {mount_of(folder).fs_type}){sharing}.")
    ]


def _wait_until_visible(path: Path, deadline: float) -> bool:
    """Return whether `path` appears in its folder by the deadline."""
    while True:
        try:
            if path.name in os.listdir(path.parent):  # Unlike a look-up, a listing makes NFS ask the server.
                return True
        except OSError:
            return False
        if time.monotonic() > deadline:
            return False
        time.sleep(_POLL_SECONDS)


def _check_disk(folder: Path) -> Iterator[Finding]:
    """Check that the file system of `folder` has room, outlasts the node, and supports file locks."""
    free = shutil.disk_usage(folder).free
    text = f"{format_size(free)} is free on the disk that holds output_dir."
    measured = {"free": float(free)}
    if free < _MIN_FREE_SPACE:
        hint = (
            "Free up space, or set output_dir to a folder on a larger disk. "
            "A checkpoint takes at least 12 bytes for each trained parameter."
        )
        yield Finding("disk", "warn", f"Only {text}", hint, metrics=measured)
    else:
        yield Finding("disk", "ok", text, metrics=measured)
    if mount_of(folder).fs_type in ("tmpfs", "ramfs"):
        text = "output_dir is on an in-memory file system, so the checkpoints would be lost if the node restarted."
        yield Finding("disk", "warn", text, _SHARED_DISK_HINT)
    with (folder / "lock").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            hint = (
                "Ask the cluster's administrator to mount it with lock support (on Lustre, `-o flock`). "
                f"Until then, a job that is killed leaves its locks behind for {LEASE_SECONDS:g} seconds."
            )
            text = f"The file system of output_dir does not support file locks: {error.strerror}."
            yield Finding("disk", "warn", text, hint)
