"""Turns a line of metrics.jsonl into the named numbers that the trackers take.

TensorBoard and W&B put the names that agree up to the first slash into one section, so each breakdown gets its own.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Any

_COUNTS = ("up_to", "examples", "tokens")  # These describe a bucket, and are the same in every evaluation.
_MAX_NAME_CHARACTERS = 48  # MLflow allows 250 for a whole name, which may have two of the user's texts in it.


def as_scalars(line: dict[str, Any]) -> dict[str, float]:
    """Return the line's breakdowns under names such as `eval_by_length/loss/up_to_4096`, and then its own numbers."""
    scalars = {name: value for key, entries in line.items() for name, value in _breakdown(key, entries)}
    return scalars | {name: value for name, value in line.items() if isinstance(value, int | float)}


def _breakdown(key: str, entries: Any) -> Iterator[tuple[str, float]]:
    if key.endswith(("_by_length", "_by_position")) and isinstance(entries, list):
        for bucket in entries:
            yield from _metrics_of(bucket, key, f"up_to_{bucket['up_to']}")
    elif key.endswith("_by_group") and isinstance(entries, dict):
        for field, groups in entries.items():
            for group in groups:
                value = "no value" if group["value"] is None else _as_name(group["value"])
                yield from _metrics_of(group, f"{key}.{_as_name(field)}", value)


def _metrics_of(entry: dict[str, Any], section: str, label: str) -> Iterator[tuple[str, float]]:
    for metric, value in entry.items():
        if metric not in _COUNTS and isinstance(value, int | float):
            yield f"{section}/{metric}/{label}", value


def _as_name(text: str) -> str:
    """Keep the characters that every tracker allows. If any are lost, a checksum keeps different texts apart."""
    name = re.sub(r"[^\w-]", "_", text)[:_MAX_NAME_CHARACTERS]
    return name if name == text else f"{name}.{zlib.crc32(text.encode(errors='backslashreplace')):08x}"
