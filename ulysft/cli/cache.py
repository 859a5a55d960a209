"""List the token caches in data.cache_dir, and optionally remove the old ones.

The list shows the folder of each token cache, its size, when it was last used, and the data that it was built from.
Nothing is removed unless you pass --prune. A run that needs a removed token cache builds it again.

    ulysft cache
    ulysft cache --prune 30d data.cache_dir=/scratch/ulysft
"""

import argparse
import json
import time
from datetime import datetime
from pathlib import Path
from typing import Any, Literal, NamedTuple, TextIO

from ulysft.cli.common import options
from ulysft.data.cache import usage
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.units import format_count, format_size, parse_duration

_DIGEST_LENGTH = 32  # A cache's folder is named by a digest, which is followed by a suffix while it is unfinished.

_TABLE_HEADER = f"{'Folder':<{_DIGEST_LENGTH}}  {'Size':>11}  {'Last used':<16}  Data"

State = Literal["kept", "unfinished", "removed", "in use"]


class _ListedCache(NamedTuple):
    """A token cache, and what became of it."""

    entry: usage.CacheEntry
    state: State

    @property
    def last_use(self) -> datetime:
        return datetime.fromtimestamp(self.entry.last_use).astimezone()

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.entry.path),
            "bytes": self.entry.bytes,
            "last_use": self.last_use.isoformat(timespec="seconds"),
            "state": self.state,
            "sources": self.entry.sources,
        }

    def to_line(self) -> str:
        digest = self.entry.path.name[:_DIGEST_LENGTH]
        size = format_size(self.entry.bytes)
        state = "" if self.state == "kept" else f"({self.state}) "
        return f"{digest}  {size:>11}  {self.last_use:%Y-%m-%d %H:%M}  {state}{_describe_sources(self.entry.sources)}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument(
        "--prune",
        metavar="AGE",
        help=(
            "remove the token caches that have not been used for this long, such as 30d or 12h, except those that a "
            "running job is using (default: remove nothing)"
        ),
    )


def run(args: argparse.Namespace) -> None:
    prune_age = None if args.prune is None else parse_duration(args.prune, "--prune")
    data = options.read_settings(args, or_example=False).data
    root = data.cache_root()
    if data.cache_dir and not root.is_dir():
        raise UserError(
            f"data.cache_dir={data.cache_dir} is not an existing folder.", "Set it to the folder that your runs use."
        )

    entries = usage.list_caches(root)
    if entries and not args.json:
        print(_TABLE_HEADER)
    caches = []
    for entry in entries:
        cache = _ListedCache(entry, _prune_if_old(entry, prune_age))
        caches.append(cache)
        if not args.json:
            print(cache.to_line())
    _print_totals(root, caches, args.stdout, as_json=args.json, pruned=prune_age is not None)


def _prune_if_old(entry: usage.CacheEntry, prune_age: float | None) -> State:
    """Remove a cache that has been unused for `prune_age` seconds, unless a run holds it. Returns its state."""
    if prune_age is not None and time.time() - entry.last_use >= prune_age:
        try:
            return "removed" if usage.prune(entry) else "in use"
        except UserError as error:  # A colleague's cache that cannot be removed is no reason to keep the others.
            logger.warning(error)
    return "unfinished" if entry.unfinished else "kept"


def _describe_sources(sources: list[str]) -> str:
    """Name the first source and count the rest. Characters that a terminal would obey are escaped."""
    if not sources:
        return ""
    first_source = sources[0] if sources[0].isprintable() else ascii(sources[0])
    if len(sources) == 1:
        return first_source
    return f"{first_source} and {format_count(len(sources) - 1, 'more file')}"


def _print_totals(root: Path, caches: list[_ListedCache], stdout: TextIO, *, as_json: bool, pruned: bool) -> None:
    """Print what is left and what was freed. The JSON lists each cache too."""
    removed = [cache.entry for cache in caches if cache.state == "removed"]
    remaining = [cache.entry for cache in caches if cache.state != "removed"]
    freed_bytes = sum(entry.bytes for entry in removed)
    remaining_bytes = sum(entry.bytes for entry in remaining)
    if as_json:
        totals = {"cache_dir": str(root), "bytes": remaining_bytes, "freed_bytes": freed_bytes}
        print(json.dumps(totals | {"stores": [cache.to_json() for cache in caches]}), file=stdout)
        return
    if pruned:
        print(f"Removed {format_count(len(removed), 'token cache')}, which freed {format_size(freed_bytes)}.")
    print(f"{root} holds {format_count(len(remaining), 'token cache')}, {format_size(remaining_bytes)} in total.")
