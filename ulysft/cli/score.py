"""Run a model over each record of data.eval, and write one line of scores for each, in the order of the input.

A reward model gives a score, a classifier a label and the probability of each class, and a language model the
log-probability of the record's answer. The records need no labels.

    ulysft score model.name=runs/my-run/final data.eval=answers.jsonl --output scores.jsonl

The command uses sequence parallelism as training does. If it is killed, run it again to resume.
"""

import argparse
import json

from ulysft.cli.common import launch, options, paths
from ulysft.topology import Launch
from ulysft.units import format_count


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    launch.add_nproc(parser)
    options.add_output(parser, "the new JSONL file to write the scores to (default: a new file in output_dir/score)")
    parser.add_argument(
        "--best",
        action="store_true",
        help="write the highest-scoring record of each group, with all of its fields, so that it can be trained on",
    )


def run(args: argparse.Namespace) -> int:
    def score_on_this_rank() -> int:
        config = launch.read_checked_settings(args, paths.check_for_generation)
        from ulysft.scoring.score import score

        summary = score(config, output=args.output, best=args.best)
        if Launch.from_environment().rank == 0:
            written = "The best record of each group is" if args.best else "The scores are"
            text = f"Scored {format_count(summary['records'], 'record')}. {written} in {summary['results']}."
            print(json.dumps(summary) if args.json else text, file=args.stdout)
        return 0

    return launch.launch_or_run(args, score_on_this_rank, paths.check_for_generation)
