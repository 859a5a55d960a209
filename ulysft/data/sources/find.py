"""From what `data.train` or `data.eval` names to a list of files."""

import os
from dataclasses import replace
from fnmatch import fnmatchcase

from ulysft.config import Config
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers.mock import mock_file
from ulysft.data.sources.records import EVAL
from ulysft.data.sources.remote import Listings, is_remote
from ulysft.data.sources.splits import for_evaluation, for_training, held_out
from ulysft.pretrained import Pretrained
from ulysft.remote.hub import Commits
from ulysft.remote.retry import without_queries


def list_remote(config: Config, commits: Commits, *, eval_only: bool = False) -> Listings:
    """Asks the servers now, so that whoever is given the result need not. `commits` is added to."""
    listings = Listings(config.data.cache_root(), commits)
    for key in ("eval",) if eval_only and config.data.eval else ("train", "eval"):
        for name in filter(is_remote, config.data.sources(key)):
            listings.of(name, key, stored=key == "eval" or not config.data.streaming)
    return listings


def find_files(config: Config, pretrained: Pretrained, key: str, listings: Listings | None = None) -> list[SourceFile]:
    """The files of `data.train` or `data.eval`, as `key` says, in the order in which they are read."""
    data, listings = config.data, listings or Listings(config.data.cache_root())
    sources = []  # each one's files, and its setting if only their names can give their splits
    for name in data.sources(key):
        if name.startswith("mock:"):
            sources.append(([mock_file(name, config, pretrained, key)], ""))
        else:
            found, searched = listings.of(name, key, stored=key == "eval" or not data.streaming)
            sources.append((found, f"data.{key}={without_queries(name)}" if searched else ""))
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
        files += [replace(file, encoding=data.encoding, entry=entry) for file in found]
    return files


def _takes_in(names: list[str], file: SourceFile) -> bool:
    """Known from the names alone: an evaluation may run where the training data is not."""
    places = (name.rstrip("/") if "://" in name else os.path.abspath(name) for name in names)
    return any(file.url.startswith(f"{place}/") or fnmatchcase(file.url, place) for place in places)
