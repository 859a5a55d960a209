"""The files that a run writes in `output_dir/eval`. People keep their own there too, so a list says which are ours."""

import json
import zlib
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from ulysft.log import logger
from ulysft.runtime import disk

_LIST = ".evaluations"  # a line for each file: its name and its CRC-32


def as_lines(results: Iterable[object]) -> str:
    text = "".join(json.dumps(result, ensure_ascii=False) + "\n" for result in results)
    return text.encode(errors="backslashreplace").decode()  # a file's name need not be Unicode


def write(folder: Path, step: int, results: Iterable[object]) -> None:
    text = as_lines(results)
    names = (folder / "eval" / f"step-{step}{f'-{n}' if n > 1 else ''}.jsonl" for n in count(1))
    path = next(path for path in names if not path.exists() or path in own(folder, path.name))
    if path.stem != f"step-{step}":
        logger.warning(f"{path.with_stem(f'step-{step}')} is not this run's, so the results are in {path.name}.")
    path.parent.mkdir(exist_ok=True)
    _list(folder, path, zlib.crc32(text.encode()))  # first, or a kill could leave a file that passes for the user's
    disk.write_text(path, text)


def own(folder: Path, names: str = "step-*.jsonl") -> set[Path]:
    """Those that the run has written, and nobody has changed."""
    lines = (folder / _LIST).read_text(errors="replace").splitlines() if (folder / _LIST).exists() else []
    files = filter(Path.is_file, (folder / "eval").glob(names))
    return {path for path in files if f"{path.name} {disk.checksum(path)}" in lines}


def adopt(folder: Path, steps: Iterable[int]) -> None:
    """Release 0.1.0 kept no list. `steps` are those that its metrics say were evaluated."""
    if not (folder / _LIST).exists():
        for path in filter(Path.is_file, (folder / "eval" / f"step-{step}.jsonl" for step in steps)):
            _list(folder, path, disk.checksum(path))


def _list(folder: Path, path: Path, checksum: int) -> None:
    with (folder / _LIST).open("a") as file:
        file.write(f"\n{path.name} {checksum}")  # a cut line does not spoil the next
    disk.sync(folder / _LIST)
