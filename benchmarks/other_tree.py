"""Copies another version of ulysft without its benchmarks, so that one harness measures both."""

import shutil
import subprocess
from pathlib import Path

from ulysft.errors import UserError

PACKAGE = ("ulysft", "ds_configs")


def copy_tree(source: str, into: Path) -> Path:
    """`source` is a checkout's folder, or a commit of this repository."""
    into.mkdir()
    if all((Path(source) / name).is_dir() for name in PACKAGE):
        for name in PACKAGE:
            shutil.copytree(Path(source) / name, into / name)
        return into
    command = ["git", "archive", "--end-of-options", source, *PACKAGE]
    archive = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, check=False)
    if archive.returncode:
        problem = f"--against {source} is neither a checkout of ulysft nor a commit."
        raise UserError(f"{problem} Git says: {archive.stderr.decode(errors='replace').strip()}")
    subprocess.run(["tar", "-x", "-C", into], input=archive.stdout, check=True)
    return into
