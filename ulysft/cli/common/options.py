"""The arguments that several commands share, and the loading of the settings that they give."""

from __future__ import annotations

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING

from ulysft.log import logger
from ulysft.shipped import shipped
from ulysft.versions import require_supported

if TYPE_CHECKING:
    from ulysft.config import Config


def add_settings(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that `read_settings` reads."""
    parser.add_argument("--config", metavar="RUN.yaml", help="the YAML file with the run's settings")
    parser.add_argument(
        "--ds_config",
        "--ds-config",
        metavar="JSON",
        help="the DeepSpeed JSON: a path, zero2, zero3_no_offload, zero3_ulysses, or auto for the fastest of those "
        "three that fits (default: the ds_config setting, which defaults to auto)",
    )
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="settings such as train.lr=1e-5, which override those in the --config file",
    )
    # DeepSpeed's launcher passes this argument. The value that is used comes from the environment.
    parser.add_argument("--local_rank", "--local-rank", type=int, help=argparse.SUPPRESS)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--json", action="store_true", help="print the result as JSON, and nothing else, on standard output"
    )


def add_output(parser: argparse.ArgumentParser, description: str, default: Path | None = None) -> None:
    parser.add_argument("--output", type=Path, default=default, metavar="FILE", help=description)


def has_settings(args: argparse.Namespace) -> bool:
    """Return whether any of the arguments of `add_settings` was given."""
    return bool(args.config or args.ds_config or args.overrides)


def read_settings(args: argparse.Namespace, *, or_example: bool = True) -> Config:
    """Load the settings that the arguments give.

    If they name neither a settings file nor any data, the bundled example is used, unless `or_example` is false.
    """
    from ulysft.config import load_config

    names_data = any(override.startswith(("data.train=", "data.eval=", "data=")) for override in args.overrides)
    if args.config or names_data or not or_example:
        return load_config(args.config, args.overrides, args.ds_config)
    example_data = f"data.train={shipped('examples', 'demo.jsonl')}"
    config = load_config(shipped("examples", "demo.yaml"), [example_data, *args.overrides], args.ds_config)
    logger.info("Neither --config nor data.train is given, so this command uses the bundled example, demo.yaml.")
    return config


def check_deepspeed(config: Config, *, in_subprocess: bool = False) -> None:
    """Have DeepSpeed validate the run's JSON. The shipped ones are skipped, since importing DeepSpeed takes seconds.

    A process that will then start the ranks passes `in_subprocess`: the import may take memory on a GPU, which that
    process would then keep from the ranks.
    """
    if config.deepspeed.is_shipped:
        return
    from ulysft.zero.schema_check import check_schema

    require_supported()
    if in_subprocess:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            pool.submit(check_schema, config).result()
    else:
        check_schema(config)
