"""From what `data.train` or `data.eval` names to a list of files."""

import os
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers.mock import mock_file
from ulysft.data.sources.records import EVAL
from ulysft.data.sources.remote import Listings, is_remote
from ulysft.data.sources.selection import OwnFolders, is_skipped_in_format_1_run
from ulysft.data.sources.splits import for_evaluation, for_training, held_out, listed
from ulysft.log import logger
from ulysft.pretrained.model_config import Pretrained
from ulysft.redaction import public_url
from ulysft.remote.hub import Commits


def list_remote(config: Config, commits: Commits, *, eval_only: bool = False) -> Listings:
    """Asks the servers now, so that whoever is given the result need not. `commits` is added to."""
    listings = Listings(_own_folders(config), commits)
    for key in ("eval",) if eval_only and config.data.eval else ("train", "eval"):
        for name in filter(is_remote, config.data.sources(key)):
            listings.of(name, key, stored=key == "eval" or not config.data.streaming)
    return listings


def find_files(config: Config, pretrained: Pretrained, key: str, listings: Listings | None = None) -> list[SourceFile]:
    """The files of `data.train` or `data.eval`, as `key` says, in the order in which they are read."""
    data, listings = config.data, listings or Listings(_own_folders(config))
    sources = []  # each one's files, and its setting if only their names can give their splits
    for name in data.sources(key):
        if name.startswith("mock:"):
            sources.append(([mock_file(name, config, pretrained, key)], ""))
        else:
            found, searched = listings.of(name, key, stored=key == "eval" or not data.streaming)
            if searched and config.began_in_format_1:
                found = [file for file in found if not is_skipped_in_format_1_run(file.name, name)]
            sources.append((found, f"data.{key}={public_url(name)}" if searched else ""))
    named = {file.url for found, setting in sources if not setting for file in found}
    wanted = {file.url for found, setting in sources for file in set(found) - (held_out(found) if setting else set())}
    files = []
    for entry, (found, setting) in enumerate(sources):
        if setting and key == "eval":
            found = for_evaluation(found, setting, named, lambda file: _takes_in(data.sources("train"), file))
        elif setting:
            found = for_training(found, setting, wanted, evaluates=not (data.eval or data.eval_fraction))
        # A set's own evaluation split serves unless the settings give another.
        if key == "eval":
            found = [file for file in found if file.split == EVAL] or found
        elif data.eval or data.eval_fraction:
            found = [file for file in found if file.split != EVAL] or found
        reading: dict[str, Any] = {"encoding": data.encoding, "began_in_format_1": config.began_in_format_1}
        files += [replace(file, entry=entry, **reading) for file in found]
    return files


def hold_out_evaluated_files(train_files: list[SourceFile], eval_files: list[SourceFile]) -> list[SourceFile]:
    """Mark the training files that data.eval names too, so that only their records marked `train` are trained on."""
    evaluated = {_canonical_location(file) for file in eval_files}
    shared = [file for file in train_files if _canonical_location(file) in evaluated]
    if shared:
        logger.info(f"These files are evaluated, and so are left out of data.train: {listed(shared)}.")
    return [replace(file, split=EVAL) if _canonical_location(file) in evaluated else file for file in train_files]


def are_same_files(train_files: list[SourceFile], eval_files: list[SourceFile]) -> bool:
    return set(map(_canonical_location, train_files)) == set(map(_canonical_location, eval_files))


def _canonical_location(file: SourceFile) -> str:
    """The same for all the paths, links and signed URLs that lead to one file."""
    if file.format == "mock":
        return file.stamp
    return os.path.realpath(file.url) if file.is_local else file.place_of_content


def _own_folders(config: Config) -> OwnFolders:
    return OwnFolders(Path(config.output_dir), config.data.cache_root())


def _takes_in(names: list[str], file: SourceFile) -> bool:
    """Known from the names alone: an evaluation may run where the training data is not."""
    places = (name.rstrip("/") if "://" in name else os.path.abspath(name) for name in names)
    return any(file.url.startswith(f"{place}/") or fnmatchcase(file.url, place) for place in places)
