"""The file in which a command such as `ulysft eval` writes a result for each example."""

import os
import tempfile
from collections.abc import Iterator, Sequence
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
        path = next(path for path in default_paths(config, subfolder) if not path.exists())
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


def default_paths(config: Config, subfolder: str) -> Iterator[Path]:
    """Yield the endless series of paths for a result file in a subfolder of `output_dir`. They name the model."""
    folder, model_name = Path(config.output_dir, subfolder), model_path(config).name
    stem = f"checkpoint-{model_name}" if model_name.startswith("step-") else model_name  # A run writes step-N.jsonl.
    yield folder / f"{stem}.jsonl"
    for number in count(2):
        yield folder / f"{stem}-{number}.jsonl"
