"""Compute a model's loss and its task's other metrics on the evaluation data. Nothing is trained or generated.

Set model.name to the model to evaluate: a Hugging Face model, a LoRA adapter, a checkpoint, or a run's output folder.

    ulysft eval --config run.yaml model.name=runs/my-run/final

The command prints the metrics for all examples together, and broken down by named set, by length, by position and by
the fields of train.eval_group_by. It also writes the result for each example to a JSONL file.
"""

import argparse
import json
from typing import Any

from ulysft.cli.common import launch, options, paths
from ulysft.tasks import Task
from ulysft.topology import Launch


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_settings(parser)
    options.add_json(parser)
    launch.add_nproc(parser)
    options.add_output(
        parser, "the new JSONL file to write each example's result to (default: a new file in output_dir/eval)"
    )


def run(args: argparse.Namespace) -> int:
    def evaluate_on_this_rank() -> int:
        config = launch.read_checked_settings(args, paths.check_for_evaluation)
        from ulysft.training.standalone_evaluation import evaluate_model

        task, metrics = evaluate_model(config, args.output)
        if Launch.from_environment().rank == 0:
            print(json.dumps(metrics) if args.json else _report(task, metrics), file=args.stdout)
        return 0

    return launch.launch_or_run(args, evaluate_on_this_rank, paths.check_for_evaluation)


def _report(task: Task, metrics: dict[str, Any]) -> str:
    from ulysft.training.metrics.text import describe_evaluation

    return f"{describe_evaluation(task, metrics)}\n\nThe result for each {task.unit} is in {metrics['results']}."
