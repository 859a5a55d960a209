"""The result files that a run writes in `output_dir/eval`.

People keep files of their own there too, so the run keeps a list of those that it wrote, and touches no others.
"""

import json
import zlib
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from ulysft.log import logger
from ulysft.runtime import disk

_LIST = ".evaluations"  # It has a line for each file, with its name and its CRC-32.


def as_json_lines(results: Iterable[object]) -> str:
    text = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
    return text.encode(errors="backslashreplace").decode()  # The name of a data file need not be valid Unicode.


def write_step_results(folder: Path, step: int, results: Iterable[object]) -> None:
    """Write `eval/step-N.jsonl` in a run's folder, or use a different name if the user has a file of that name."""
    text = as_json_lines(results)
    usual = path = _usual_path(folder, step)
    numbers = count(2)
    while path.exists() and path not in files_written_by_run(folder, path.name):
        path = usual.with_stem(f"{usual.stem}-{next(numbers)}")
    if path != usual:
        logger.warning(f"{usual} was not written by this run, so the evaluation results are in {path.name} instead.")
    path.parent.mkdir(exist_ok=True)
    # It is listed first, or a kill could leave a file that passes for the user's.
    _add_to_list(folder, path, zlib.crc32(text.encode()))
    disk.write_text(path, text)


def files_written_by_run(folder: Path, pattern: str = "step-*.jsonl") -> set[Path]:
    """Return the files that the run has written and nobody has changed."""
    if not (folder / _LIST).exists():
        return set()
    listed = (folder / _LIST).read_text(errors="replace").splitlines()
    files = filter(Path.is_file, (folder / "eval").glob(pattern))
    return {path for path in files if f"{path.name} {disk.checksum(path)}" in listed}


def list_existing_files(folder: Path, evaluated_steps: Iterable[int]) -> None:
    """Begin the list for a run that has kept none, with the files of the steps that it evaluated."""
    if (folder / _LIST).exists():
        return
    for step in evaluated_steps:
        path = _usual_path(folder, step)
        if path.is_file():
            _add_to_list(folder, path, disk.checksum(path))


def _usual_path(folder: Path, step: int) -> Path:
    return folder / "eval" / f"step-{step}.jsonl"


def _add_to_list(folder: Path, path: Path, checksum: int) -> None:
    with (folder / _LIST).open("a") as file:
        file.write(f"\n{path.name} {checksum}")  # The line break comes first, so that a cut line spoils no other.
    disk.sync(folder / _LIST)
