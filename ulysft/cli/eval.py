"""Score the evaluation data. model.name= may be a model, an adapter or a checkpoint, such as a run's final folder."""

import argparse
import json
from pathlib import Path

from ulysft.cli import launch, options
from ulysft.topology import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    launch.add_nproc(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="for each example's result (default: a new file in output_dir/eval)"
    )


def run(args: argparse.Namespace) -> int:
    def work() -> int:
        with launch.one_message():
            config = options.read_settings(args)
        from ulysft.training.evaluation import describe
        from ulysft.training.scoring import score

        task, metrics = score(config, args.output)
        if Launch.from_environment().rank:
            return 0
        if args.json:
            print(json.dumps(metrics))
            return 0
        print(f"{metrics['examples']:,} {task.unit}s: {describe(task, metrics)}")
        for some in metrics["by_length"]:
            print(f"  {some['examples']:>7,} up to {some['up_to']:>9,} tokens: {describe(task, some)}")
        print(f"Each one's result is in {metrics['results']}.")
        return 0

    return launch.on_ranks(args, work)
