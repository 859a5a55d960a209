"""Copy the examples/, launchers/ and ds_configs/ folders that come with ulysft into a folder.

The commands in the manual refer to these files, so run this once if you installed ulysft without a checkout. No file is
overwritten: if a file exists with different content, nothing is copied.

    ulysft examples my-project
"""

import argparse
import filecmp
import shutil
from collections.abc import Iterator
from pathlib import Path

from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.shipped import shipped

_FOLDERS = ("examples", "launchers", "ds_configs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path(), help="the folder to copy into (default: the current directory)"
    )


def run(args: argparse.Namespace) -> None:
    destinations = {source: args.folder / source.relative_to(shipped()) for source in _shipped_files()}
    try:
        # All files are checked before any is copied, so that a conflict leaves the folder as it was.
        for source, destination in destinations.items():
            if destination.exists() and not filecmp.cmp(source, destination, shallow=False):
                problem = f"{destination} already exists with different content, so nothing was copied."
                raise UserError(problem, "Move that file away, or pass a different folder.")
        for source, destination in destinations.items():
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, destination)
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename}: {error.strerror}.", "Pass a folder that you can write to."
        ) from None
    logger.info(f"Copied examples/, launchers/ and ds_configs/ to {args.folder.resolve()}.")
    logger.info("To start a first run, use this command in that folder: ulysft train --config examples/quickstart.yaml")


def _shipped_files() -> Iterator[Path]:
    for folder in _FOLDERS:
        for path in shipped(folder).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                yield path
