"""Copy examples/, launchers/ and ds_configs/ into a folder, where the manual's commands then work as in a checkout."""

import argparse
import filecmp
import shutil
from pathlib import Path

from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.shipped import shipped

FOLDERS = ("examples", "launchers", "ds_configs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path, nargs="?", default=Path(), help="default: the present one")


def run(args: argparse.Namespace) -> None:
    files = [path for name in FOLDERS for path in shipped(name).rglob("*") if path.is_file() and path.suffix != ".pyc"]
    copies = {path: args.folder / path.relative_to(shipped()) for path in files}
    try:
        for path, copy in copies.items():
            if copy.exists() and not filecmp.cmp(path, copy, shallow=False):
                raise UserError(f"{copy} exists, and has other content.", "Move it, or name another folder.")
        for path, copy in copies.items():
            if not copy.exists():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, copy)
    except OSError as error:
        raise UserError(f"Cannot write {error.filename}: {error.strerror}.", "Name another folder.") from None
    logger.info(f"{', '.join(FOLDERS)} are in {args.folder.resolve()}.")
