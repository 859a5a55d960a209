"""List the token stores in data.cache_dir, with their size and last use, and remove old ones."""

import argparse
import json
import time
from datetime import datetime
from typing import Any

from ulysft.cli import options
from ulysft.data.cache import usage
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.units import format_size, parse_duration


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    parser.add_argument(
        "--prune", metavar="AGE", help="remove those unused for so long, such as 30d, that no run holds"
    )


def run(args: argparse.Namespace) -> None:
    age = parse_duration(args.prune, "--prune") if args.prune is not None else None
    data = options.read_settings(args, or_example=False).data
    if not (root := data.cache_root()).is_dir() and data.cache_dir:
        raise UserError(f"data.cache_dir={data.cache_dir} is no folder.", "Give the one that the runs use.")
    stores: list[dict[str, Any]] = []
    freed = 0
    for entry in usage.entries(root):
        state = "unfinished" if entry.unfinished else "kept"
        if age is not None and time.time() - entry.last_use >= age:
            try:
                state = "removed" if usage.prune(entry) else "in use"
            except UserError as error:  # a colleague's store is no reason to keep the others
                logger.warning(error)
        freed += entry.bytes * (state == "removed")
        used = datetime.fromtimestamp(entry.last_use).astimezone()
        found = {"path": str(entry.path), "bytes": entry.bytes, "last_use": used.isoformat(timespec="seconds")}
        stores.append(found | {"state": state, "sources": entry.sources})
        if not args.json:
            more = f" and {len(entry.sources) - 1:,} more" if entry.sources[1:] else ""
            source = "".join(name if name.isprintable() else ascii(name) for name in entry.sources[:1])
            mark = f"({state}) " * (state != "kept")
            print(
                f"{entry.path.name[:32]}  {format_size(entry.bytes):>11}  {used:%Y-%m-%d %H:%M}  {mark}{source}{more}"
            )
    left = [store for store in stores if store["state"] != "removed"]
    total = sum(store["bytes"] for store in left)
    if args.json:
        print(json.dumps({"cache_dir": str(root), "bytes": total, "freed_bytes": freed, "stores": stores}))
        return
    removed = f"Removed {len(stores) - len(left):,}, which frees {format_size(freed)}. " * (age is not None)
    print(f"{removed}{root} holds {len(left):,} store{'s' * (len(left) != 1)}, {format_size(total)} in all.")
