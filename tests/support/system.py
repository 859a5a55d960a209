"""For tests that need something of the machine: SLURM, a network namespace, or a small file system to fill."""

import contextlib
import os
import subprocess

import pytest


def unavailable(reason):
    """Skip the test. In CI, fail it instead, since a skip there would lose its coverage unnoticed."""
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI may not skip this test.")
    pytest.skip(reason)


@contextlib.contextmanager
def small_disk(folder, size):
    """Mount a file system of that size on `folder`."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True).returncode:
        unavailable("cannot mount a small file system here")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)
