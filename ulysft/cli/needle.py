"""Measure how well a model retrieves facts from a long document, by the document's length and the fact's depth in it.

Set model.name to a Hugging Face model, a LoRA adapter, a checkpoint, or a run's output folder. No data is needed.

    ulysft needle --lengths 32Ki,128Ki model.name=runs/my-run/final

The command hides facts, called needles, in a document of each length, and asks a question about each. All questions
about a document share one forward pass. It prints the accuracy of each cell of the grid, and saves the grid with every
answer to a JSON file.
"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from ulysft.cli.common import launch, options, paths
from ulysft.needle.grid import parse_grid
from ulysft.topology import Launch

if TYPE_CHECKING:
    from ulysft.config import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    launch.add_nproc(parser)
    add = parser.add_argument
    add("--lengths", required=True, metavar="N,...", help="the lengths in tokens, such as 4096,32Ki,128Ki")
    add(
        "--depths",
        default="11",
        metavar="N|DEPTH,...",
        help="the number of evenly spaced depths, or a list of depths from 0 (the document's start) to 1 (its end), "
        "such as 0,0.5,1 (default: %(default)s)",
    )
    add(
        "--kinds",
        default="single",
        metavar="KIND,...",
        help="the kinds of needle: single for one key, multi for many keys with look-alike distractors, and chain for "
        "a chain of references (default: %(default)s)",
    )
    add(
        "--repeats",
        type=int,
        default=3,
        metavar="N",
        help="the number of questions in each cell, each about a different document (default: %(default)s)",
    )
    add("--seed", type=int, default=0, metavar="N", help="the seed of the documents (default: %(default)s)")
    add(
        "--haystack",
        metavar="SOURCE",
        help="your own documents to hide the needles in: a file, a folder, a glob, a URL or a dataset's Hub id "
        "(default: bundled text)",
    )
    options.add_output(
        parser, "the new JSON file to write the result to (default: a new file in the run's folder needle/)"
    )


def run(args: argparse.Namespace) -> int:
    with launch.report_failure_once():
        grid = parse_grid(
            lengths=args.lengths,
            depths=args.depths,
            kinds=args.kinds,
            repeats=args.repeats,
            seed=args.seed,
            haystack=args.haystack,
        )
    if not args.config:  # Settings that say nothing about data would be completed from the bundled example.
        args.overrides = ["data.eval=null", *args.overrides]

    def measure_on_this_rank() -> int:
        config = launch.read_checked_settings(args, _check_model)
        if not args.config and not any(override.startswith("output_dir=") for override in args.overrides):
            config = _with_folder_of_its_run(config)
        from ulysft.needle.measurement import measure_grid
        from ulysft.needle.results import format_tables

        summary = measure_grid(config, grid, args.output)
        if Launch.from_environment().rank == 0:
            print(json.dumps(summary) if args.json else format_tables(summary), file=args.stdout)
        return 0

    return launch.launch_or_run(args, measure_on_this_rank, _check_model)


def _with_folder_of_its_run(config: "Config") -> "Config":
    """If the model is a run, or an export or a checkpoint of one, save the result where that run's report finds it."""
    model = Path(config.model.adapter or config.model.required_name())
    run_folder = next((path for path in (model, *model.parents[:2]) if (path / "run.json").is_file()), None)
    return config.with_(output_dir=str(run_folder)) if run_folder and model.exists() else config


def _check_model(config: "Config") -> None:
    """Refuse a missing or mistyped model before torch is imported. The run's data need not exist."""
    if not config.model.adapter:
        config.model.required_name()
    paths.check_finished_model(config)
