"""Reads a run's metrics.jsonl, which has a line for each step and each evaluation, when the run resumes."""

import contextlib
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

from ulysft.log import logger
from ulysft.runtime import disk

METRICS_FILE = "metrics.jsonl"

Metrics = dict[str, Any]  # One line of the file.


def read_metrics(folder: Path) -> list[Metrics]:
    """Return the lines that can be read.

    A kill can leave half a line, which always comes after the last checkpoint. `warn_if_changed` reports other damage.
    """
    path = folder / METRICS_FILE
    if not path.exists():
        return []
    lines = []
    for text in path.read_bytes().split(b"\n")[:-1]:
        with contextlib.suppress(ValueError):
            lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and isinstance(line.get("step"), int)]


def is_evaluation(metrics: Metrics) -> bool:
    return "eval_loss" in metrics


def read_metrics_up_to(folder: Path, step: int) -> list[Metrics]:
    """Return the lines that still hold for a run that starts after `step`. One that starts afresh keeps none."""
    return [line for line in read_metrics(folder) if line["step"] <= step] if step else []


def read_evaluations(folder: Path, step: int) -> list[Metrics]:
    """Return the evaluations among `read_metrics_up_to`."""
    return [line for line in read_metrics_up_to(folder, step) if is_evaluation(line)]


def length_and_checksum(folder: Path) -> tuple[int, int]:
    """Describe the file as it is now, for a checkpoint's manifest."""
    content = (folder / METRICS_FILE).read_bytes()
    return len(content), zlib.crc32(content)


def warn_if_changed(folder: Path, length: int, checksum: int) -> None:
    """Compare the file with what a checkpoint says of it. If it differs, keep a copy before the run rewrites it."""
    path = folder / METRICS_FILE
    if path.exists() and zlib.crc32(path.read_bytes()[:length]) != checksum:
        copy = shutil.copy(path, disk.unused_path(path.with_name(f"{METRICS_FILE}.damaged")))
        logger.warning(
            f"{path} has changed since the run wrote it, so the metrics of earlier steps may be wrong. "
            f"A copy of the changed file is kept as {copy}."
        )
