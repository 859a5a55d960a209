"""Copies another version of ulysft, to compare this one with.

Its benchmarks are copied too, because the code that runs on its ranks uses its internal names. This version's harness
still makes the workload, starts those ranks and lets them take turns.
"""

import subprocess
from pathlib import Path

from ulysft.errors import UserError

PACKAGE = ("ulysft", "benchmarks", "ds_configs", "pyproject.toml")


def copy_tree(source: str, into: Path) -> Path:
    """`source` is a checkout's folder, or a commit of this repository."""
    into.mkdir()
    if (Path(source) / "ulysft").is_dir():
        command = ["tar", "-c", "-C", source, *PACKAGE]
    else:
        command = ["git", "-C", str(Path(__file__).parents[1]), "archive", "--end-of-options", source, *PACKAGE]
    archive = subprocess.run(command, capture_output=True, check=False)
    if archive.returncode:
        problem = f"--against {source} is neither a checkout of ulysft nor a commit."
        raise UserError(f"{problem} {archive.stderr.decode(errors='replace').strip()}")
    subprocess.run(["tar", "-x", "-C", into], input=archive.stdout, check=True)
    return into
