"""Writes an evaluation's metrics as lines and tables for the terminal."""

from collections.abc import Sequence
from typing import Any

from ulysft.tasks import Task
from ulysft.units import format_count, is_percentage

_MAX_NAME_CHARACTERS = 40  # A table shows this much of a group's value or of a label.
_MAX_MATRIX_LABELS = 20  # A larger confusion matrix would not fit on a screen.


def format_metric(name: str, value: float) -> str:
    return f"{value:.1%}" if is_percentage(name) else f"{value:.4f}"


def describe_metric(name: str, value: float) -> str:
    return f"{_heading(name)} {format_metric(name, value)}"


def describe_metrics(task: Task, metrics: dict[str, Any]) -> str:
    return ", ".join(describe_metric(name, metrics[name]) for name in ("loss", *task.eval_metrics) if name in metrics)


def without_prefix(metrics: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Return the metrics whose names begin with `prefix` and an underscore, under the rest of their names."""
    return {name.removeprefix(f"{prefix}_"): value for name, value in metrics.items() if name.startswith(f"{prefix}_")}


def describe_evaluation(task: Task, metrics: dict[str, Any]) -> str:
    """Return the metrics of all the data with their breakdowns, and then a table of the named sets."""
    blocks = [[f"Evaluated {format_count(metrics['examples'], task.unit)}: {describe_metrics(task, metrics)}"]]
    if "sets" in metrics:
        rows = {name: without_prefix(metrics, name) for name in metrics["sets"]}
        blocks.append(_metrics_table(task, "set", list(rows.items())))
    by_length = [(_describe_range(bucket), bucket) for bucket in metrics["by_length"]]
    blocks.append(_metrics_table(task, "length in tokens", by_length))
    if len(metrics.get("by_position", ())) > 1:
        names = (task.cross_entropy_key, "token_accuracy")
        by_position = [(_describe_range(bucket), bucket) for bucket in metrics["by_position"]]
        blocks.append(_table("position", by_position, ("tokens", "tokens"), names))
    for field, groups in metrics.get("by_group", {}).items():
        rows_of_field = [(_as_cell(group["value"] or "(none)"), group) for group in groups]
        blocks.append(_metrics_table(task, _as_cell(field), rows_of_field))
    matrix = metrics.get("confusion_matrix")
    if matrix and len(matrix["labels"]) <= _MAX_MATRIX_LABELS:
        labels = [_as_cell(label) for label in matrix["labels"]]
        counts = [
            [label, *(f"{count:,}" for count in row)] for label, row in zip(labels, matrix["counts"], strict=True)
        ]
        blocks.append(align_columns([["expected \\ predicted", *labels], *counts]))
    return "\n\n".join("\n".join(lines) for lines in blocks)


def table_by_length(buckets: Sequence[dict[str, Any]], unit: str, names: Sequence[str]) -> list[str]:
    """Return the lines of a table with a row for each bucket of `by_length`, and a column for each named metric."""
    rows = [(_describe_range(bucket), bucket) for bucket in buckets]
    return _table("length in tokens", rows, ("examples", f"{unit}s"), names)


def _metrics_table(task: Task, heading: str, rows: Sequence[tuple[str, dict[str, Any]]]) -> list[str]:
    names = [name for name in ("loss", *task.eval_metrics) if any(name in metrics for _, metrics in rows)]
    return _table(heading, rows, ("examples", f"{task.unit}s"), names)


def _table(
    heading: str, rows: Sequence[tuple[str, dict[str, Any]]], count: tuple[str, str], names: Sequence[str]
) -> list[str]:
    """Each row is a label and its metrics. `count` is the key and the heading of the number that the metrics cover."""
    count_key, count_heading = count
    cells = [[heading, count_heading, *map(_heading, names)]]
    for label, metrics in rows:
        values = [format_metric(name, metrics[name]) if name in metrics else "" for name in names]
        cells.append([label, f"{metrics[count_key]:,}", *values])
    return align_columns(cells)


def align_columns(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["".join(f"  {cell:>{width}}" for cell, width in zip(row, widths, strict=True)) for row in rows]


def _heading(metric: str) -> str:
    return metric.replace("_", " ").replace(" f1", " F1")


def _describe_range(bucket: dict[str, Any]) -> str:
    first, last = bucket["up_to"] // 2 + 1, bucket["up_to"]
    return f"{last:,}" if first == last else f"{first:,} to {last:,}"


def _as_cell(text: str) -> str:
    """Shorten a user's text, and escape the characters that a terminal would interpret."""
    printable = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return printable if len(printable) <= _MAX_NAME_CHARACTERS else f"{printable[: _MAX_NAME_CHARACTERS - 3]}..."
