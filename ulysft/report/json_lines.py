"""Reads the JSONL files of a run that may still be writing them."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ulysft.units import format_count


def read_json_lines(path: Path, required_key: str, notices: list[str]) -> Iterator[dict[str, Any]]:
    """Yield each line that is a JSON object with an integer under `required_key`, and add a notice about the others.

    A last line that is only half written is normal for a run in progress, and gets no notice.
    """
    damaged_lines = []
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                line = None
            if isinstance(line, dict) and isinstance(line.get(required_key), int):
                yield line
            elif not text.endswith(b"\n"):
                break  # The rest of this line may arrive at any moment, and would look like a damaged line.
            elif text.strip():
                damaged_lines.append(number)
    if damaged_lines:
        count = format_count(len(damaged_lines), "damaged line")
        notices.append(f"The report leaves out {count} of {path}, beginning with line {damaged_lines[0]:,}.")
