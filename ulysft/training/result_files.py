"""The file in which `ulysft eval` and `ulysft generate` write a result for each example."""

import os
import tempfile
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from ulysft.checkpoint.evaluation_files import as_json_lines
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.runtime import disk
from ulysft.tasks.base import Result
from ulysft.training.model_source import model_path


def choose_results_file(config: Config, output: str | os.PathLike[str] | None, subfolder: str) -> Path:
    """Return `output`, or a new name in a subfolder of `output_dir`. Check before the work that it can be written."""
    if output is None:
        path = _unused_name(Path(config.output_dir, subfolder), model_path(config).name)
    else:
        path = Path(output)
        if path.exists():
            raise UserError(
                f"The output file {path} already exists.", "Delete it, or pass a different path to --output."
            )
    nearest_folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=nearest_folder).close()
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}.", "Pass a different path to --output.") from None
    return path


def write_results(path: Path, results: Sequence[Result]) -> None:
    with disk.writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        disk.write_text(path, as_json_lines(results))


def _unused_name(folder: Path, model_name: str) -> Path:
    stem = f"checkpoint-{model_name}" if model_name.startswith("step-") else model_name  # A run writes step-N.jsonl.
    path, numbers = folder / f"{stem}.jsonl", count(2)
    while path.exists():
        path = folder / f"{stem}-{next(numbers)}.jsonl"
    return path
