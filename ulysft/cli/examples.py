"""Copy examples/, launchers/ and ds_configs/ into a folder, where the manual's commands then work as in a checkout."""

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
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: the present one")


def run(args: argparse.Namespace) -> None:
    destinations = {source: args.folder / source.relative_to(shipped()) for source in _shipped_files()}
    try:
        # All files are checked before any is copied, so that a conflict leaves the folder as it was.
        for source, destination in destinations.items():
            if destination.exists() and not filecmp.cmp(source, destination, shallow=False):
                raise UserError(f"{destination} exists, and has other content.", "Move it, or name another folder.")
        for source, destination in destinations.items():
            if not destination.exists():
                destination.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(source, destination)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.", "Name another folder.") from None
    logger.info(f"{', '.join(_FOLDERS)} are in {args.folder.resolve()}.")


def _shipped_files() -> Iterator[Path]:
    for folder in _FOLDERS:
        for path in shipped(folder).rglob("*"):
            if path.is_file() and path.suffix != ".pyc":
                yield path
