"""Score the evaluation data. model.name= may be a model, an adapter or a checkpoint, such as a run's final folder."""

import argparse
import json
from pathlib import Path
from typing import Any

from ulysft.cli import launch, options
from ulysft.tasks import Task
from ulysft.topology import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    launch.add_nproc(parser)
    parser.add_argument(
        "--output", type=Path, metavar="FILE", help="for each example's result (default: a new file in output_dir/eval)"
    )


def run(args: argparse.Namespace) -> int:
    def evaluate_on_this_rank() -> int:
        with launch.report_failure_once():
            config = options.read_settings(args)
        from ulysft.training.standalone_evaluation import evaluate_model

        task, metrics = evaluate_model(config, args.output)
        if Launch.from_environment().rank == 0:
            print(json.dumps(metrics) if args.json else _report(task, metrics))
        return 0

    return launch.launch_or_run(args, evaluate_on_this_rank)


def _report(task: Task, metrics: dict[str, Any]) -> str:
    from ulysft.training.evaluation import describe_metrics

    lines = [f"{metrics['examples']:,} {task.unit}s: {describe_metrics(task, metrics)}"]
    for bucket in metrics["by_length"]:
        lines.append(f"  {bucket['examples']:>7,} up to {bucket['up_to']:>9,} tokens: {describe_metrics(task, bucket)}")
    lines.append(f"Each one's result is in {metrics['results']}.")
    return "\n".join(lines)
