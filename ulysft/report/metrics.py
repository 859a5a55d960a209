"""How the page names and formats a metric, and whether its highest or its lowest value is the best."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from ulysft.tasks import Task
from ulysft.units import is_percentage

_NAMES = {
    "lr": "learning rate",
    "grad_norm": "gradient norm",
    "kl": "KL",
    "macro_f1": "macro F1",
    "cross_entropy": "cross-entropy",
    "flops_per_second": "FLOPs per second",
    "peak_memory": "peak memory in GiB",
}


def _built_in_tasks(task: Any) -> Iterator[type[Task]]:
    """Yield a class and all its subclasses in ulysft, including the variants that only a task's settings choose."""
    if task.__module__.startswith("ulysft."):
        yield task
    for subclass in task.__subclasses__():
        yield from _built_in_tasks(subclass)


# A custom task's own metrics are missing here, since only its code knows their direction, and a report never runs it.
IS_LOWER_BETTER = {"loss": True} | {
    name: direction == "min" for task in _built_in_tasks(Task) for name, direction in task.eval_metrics.items()
}


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def loss_first(metrics: Iterable[str]) -> list[str]:
    return sorted(metrics, key=lambda metric: metric != "loss")


def metric_name(metric: str) -> str:
    """Return a metric's name as it stands within a sentence."""
    return _NAMES.get(metric, metric.replace("_", " "))


def metric_title(metric: str) -> str:
    name = metric_name(metric)
    return name[:1].upper() + name[1:]


def format_value(metric: str, value: float) -> str:
    if math.isnan(value):
        return "NaN"
    if is_percentage(metric):
        return f"{value:.1%}"
    if isinstance(value, int):
        return f"{value:,}"
    # Four decimals, as on the console, unless they would show a small value as zero or a huge one in full.
    return f"{value:,.4f}" if value == 0 or 1e-3 <= abs(value) < 1e9 else f"{value:.2e}"


def format_tokens(tokens: int) -> str:
    """Format a length as the settings take it: 32,768 is `32Ki`."""
    for suffix, unit in (("Mi", 2**20), ("Ki", 2**10)):
        if tokens >= unit and tokens % unit == 0:
            return f"{tokens // unit}{suffix}"
    return f"{tokens:,}"


def shorten(text: str, max_characters: int) -> str:
    """Cut the middle out of a long text. Names that share their beginning often differ at their end."""
    if len(text) <= max_characters:
        return text
    kept = (max_characters - 1) // 2
    return f"{text[:kept]}…{text[-kept:]}"
