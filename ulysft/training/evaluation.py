"""Scores the evaluation data on the same path that training takes. Nothing is generated, and nothing is changed."""

import string
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.batch import ExampleInfo, MicroBatch
from ulysft.errors import UserError
from ulysft.tasks.base import TOKEN_ID_KEYS, Result, Task
from ulysft.training.run import Run

_PERCENTAGE_SUFFIXES = ("accuracy", "exact_match", "fraction")


class Evaluation(NamedTuple):
    metrics: dict[str, Any]
    results: list[Result]  # One for each example or pair, in the order of the files.


def evaluate_run(run: Run) -> Evaluation:
    """Evaluate the model as it is now. All ranks call this, and all get the same answer."""
    if run.rollouts is not None:
        results = run.rollouts.evaluate()
        return Evaluation(summarize_by_length(run.rollouts.summarize, results), results)
    task, decode = run.spec.task, run.spec.corpus.vocabulary.decode
    local_results: list[Result] = []
    local_loss, denominator = 0.0, 0
    run.engine.train(False)
    with torch.no_grad(), run.explaining_out_of_memory():
        for batch in run.micro_batches("eval"):
            loss, outputs = run.engine(batch=batch, scale=1.0)
            local_loss += loss.item()
            if batch["ends_step"]:
                denominator += task.denominator(batch["step"])
            if run.spec.topology.sp_rank == 0:
                for result in task_results(task, batch, outputs):
                    local_results.append(result | {key: decode(result[key]) for key in TOKEN_ID_KEYS if key in result})
    run.engine.train(True)

    results = [result for results_of_rank in run.ranks.gather(local_results) for result in results_of_rank]
    results.sort(key=_file_order)
    metrics = summarize_by_length(partial(summarize_task, task), results)
    if "loss" not in metrics:  # The task cannot say what each example's share of its loss is.
        metrics["loss"] = sum(run.ranks.gather(local_loss)) / max(1, denominator)
    return Evaluation(metrics, results)


def task_results(task: Task, batch: MicroBatch, outputs: dict[str, Tensor]) -> list[Result]:
    """Copy the head's outputs to the host, and have the task turn them into results."""
    results = list(task.results(batch, {name: values.tolist() for name, values in outputs.items()}))
    if any(key not in result for result in results for key in ExampleInfo._fields):
        keys = ", ".join(ExampleInfo._fields)
        problem = f"{type(task).__name__}.results yielded a result that lacks one of the required keys {keys}."
        raise UserError(problem, 'Start each result from example._asdict(), where example is in batch["examples"].')
    return results


def summarize_task(task: Task, results: Sequence[Result], required: Sequence[str] | None = None) -> dict[str, float]:
    """Reduce results to the task's metrics, which must include the `required` ones, or else all that it declares."""
    metrics = task.summarize(results)
    for name in required or (*task.eval_metrics, *task.step_metrics):
        if name not in metrics and name not in task.optional_metrics:
            problem = f"{type(task).__name__}.summarize did not return the metric {name}, which the task declares."
            raise UserError(problem, f"Return {name}, or remove it from the task's eval_metrics and step_metrics.")
    return metrics


def summarize_by_length(
    summarize: Callable[[Sequence[Result]], dict[str, float]], results: Sequence[Result]
) -> dict[str, Any]:
    """Return the metrics of all results, and under `by_length` those of the examples up to each power of two."""
    buckets: dict[int, list[Result]] = {}
    for result in results:
        next_power_of_two = 2 ** (result["tokens"] - 1).bit_length()
        buckets.setdefault(next_power_of_two, []).append(result)
    by_length = [
        {"up_to": length, "examples": len(bucket), **summarize(bucket)} for length, bucket in sorted(buckets.items())
    ]
    return {"examples": len(results), **summarize(results), "by_length": by_length}


def describe_metrics(task: Task, metrics: dict[str, Any]) -> str:
    return ", ".join(describe_metric(name, metrics[name]) for name in ("loss", *task.eval_metrics) if name in metrics)


def describe_metric(name: str, value: float) -> str:
    return f"{name.replace('_', ' ')} {format_metric(name, value)}"


def format_metric(name: str, value: float) -> str:
    return f"{value:.1%}" if name.endswith(_PERCENTAGE_SUFFIXES) else f"{value:.4f}"


def table_by_length(
    buckets: Sequence[dict[str, Any]], unit: str, columns: dict[str, str], format_value: Callable[[str, float], str]
) -> list[str]:
    """Return the lines of a table with a row for each bucket of `by_length`. `columns` maps metrics to headings."""
    rows = [["length in tokens", f"{unit}s", *columns.values()]]
    for bucket in buckets:
        lengths = f"{bucket['up_to'] // 2 + 1:,} to {bucket['up_to']:,}"
        rows.append([lengths, f"{bucket['examples']:,}", *(format_value(name, bucket[name]) for name in columns)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["".join(f"  {cell:>{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows]


def _file_order(result: Result) -> tuple[str, int, int]:
    """Sort by a source such as `data.jsonl:12`, with the line as a number."""
    file = result["source"].rstrip(string.digits)
    line = result["source"].removeprefix(file)
    return file, int(line or 0), result["part"]
