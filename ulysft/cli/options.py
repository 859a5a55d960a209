"""The arguments that several commands share."""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import TYPE_CHECKING

from ulysft.log import logger
from ulysft.shipped import shipped
from ulysft.versions import require_supported

if TYPE_CHECKING:
    from ulysft.config import Config


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="RUN.yaml", help="the run's settings")
    parser.add_argument(
        "--ds_config", "--ds-config", metavar="JSON", help="a DeepSpeed JSON's path, a shipped one's name, or auto"
    )
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="settings that override the file's")
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)  # passed by `deepspeed`


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and nothing else, on standard output")


def has_settings(args: argparse.Namespace) -> bool:
    return bool(args.config or args.ds_config or args.overrides)


def read_settings(args: argparse.Namespace, *, or_example: bool = True) -> Config:
    """The run's settings. With neither a file nor data they are the bundled example's, if `or_example`."""
    from ulysft.config import load_config

    names_data = any(one.startswith(("data.train=", "data.eval=", "data=")) for one in args.overrides)
    if args.config or names_data or not or_example:
        return load_config(args.config, args.overrides, args.ds_config)
    bundled = f"data.train={shipped('examples', 'demo.jsonl')}"
    config = load_config(shipped("examples", "demo.yaml"), [bundled, *args.overrides], args.ds_config)
    logger.info("Neither --config nor data.train is given: using the bundled example.")
    return config


def check_deepspeed(config: Config, *, aside: bool = False) -> None:
    """Importing DeepSpeed takes seconds, so the shipped configs are spared it.

    With `aside` it is imported in another process: it may take room on a GPU, which this one would keep from the ranks.
    """
    if config.deepspeed.is_shipped:
        return
    from ulysft.zero.schema_check import check_schema

    require_supported()
    if aside:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(check_schema, config).result()
    else:
        check_schema(config)
