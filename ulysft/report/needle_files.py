"""Reads the files that `ulysft needle` has written to a run's folder."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, Field, PositiveInt

from ulysft.redaction import public_url

_FORMAT = 1


class NeedleCell(BaseModel):
    kind: str
    length: PositiveInt
    depth: float = Field(ge=0, le=1)
    accuracy: float = Field(ge=0, le=1)
    questions: PositiveInt


class _NeedleFile(BaseModel):
    model: str
    cells: list[NeedleCell]
    complete: bool = True


class NeedleResults(NamedTuple):
    name: str  # The name of the file, without its extension.
    model: str
    cells: list[NeedleCell]


def read_needle_results(folder: Path, starting_model: str | None, notices: list[str]) -> list[NeedleResults]:
    """Read every file in `folder/needle`. Those of the starting model come first, and checkpoints in their order."""
    results = []
    for path in sorted(folder.glob("needle/*.json")):
        try:
            content = json.loads(path.read_bytes())
            if content["format"] > _FORMAT:
                notices.append(f"The report leaves out {path}, which a newer version wrote. Upgrade ulysft to show it.")
                continue
            file = _NeedleFile.model_validate(content)
        except (ValueError, KeyError, TypeError, RecursionError):
            notices.append(f"The report leaves out {path}, which is damaged or is not from `ulysft needle`.")
            continue
        if not file.complete:
            notices.append(f"{path} lacks some lengths, because `ulysft needle` is still running or was stopped.")
        results.append(NeedleResults(path.stem, public_url(file.model), file.cells))
    return sorted(results, key=lambda result: (result.model != starting_model, _with_padded_numbers(result.name)))


def _with_padded_numbers(name: str) -> str:
    """Make step-8 sort before step-12."""
    return re.sub(r"\d+", lambda match: match[0].zfill(20), name)
