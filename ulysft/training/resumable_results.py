"""A result file that `ulysft generate` and `ulysft score` can continue after they were killed.

The work is divided into numbered items, each of which gives some lines of the file. A finished item is appended to a
progress file, which lies beside the result file until all items are done. Its first line identifies the job.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.runtime import disk, locks
from ulysft.tasks.base import Result
from ulysft.training import result_files

PROGRESS_FORMAT = 1

# Everything that decides a job's results, as JSON values. Each key is shown to the user if its value has changed.
Job = Mapping[str, Any]


class ResumableResults:
    """The results of a job so far. Create it with `resumable_results`, in one process only."""

    def __init__(self, path: Path, done: dict[int, list[Result]]) -> None:
        self.path = path
        self.done = done  # The lines of each finished item, including those of earlier attempts.

    def add(self, items: Mapping[int, Sequence[Result]]) -> None:
        """Record finished items, by their numbers. They are on disk when this returns."""
        progress = progress_path(self.path)
        with disk.writing(progress), progress.open("a", encoding="ascii") as file:
            # Each line break comes first, so that a line that a kill has cut short spoils no other.
            file.writelines("\n" + json.dumps([number, lines]) for number, lines in items.items())
            file.flush()
            os.fsync(file.fileno())
        self.done |= {number: list(lines) for number, lines in items.items()}

    def in_order(self) -> list[Result]:
        """Return the lines of the finished items, in the order of the items' numbers."""
        return [line for number in sorted(self.done) for line in self.done[number]]


def progress_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.progress")


def require_resumable_or_new(config: Config, output: str | os.PathLike[str] | None, subfolder: str) -> None:
    """Refuse a file that is finished or cannot be written. This is quick, whereas describing a job may not be."""
    if output is None or not progress_path(Path(output)).exists():
        result_files.choose_results_file(config, output, subfolder)


def choose_resumable_file(config: Config, output: str | os.PathLike[str] | None, subfolder: str, job: Job) -> Path:
    """Return the file that an unfinished attempt at this job was writing, or else a new one that can be written."""
    if output is not None:
        require_resumable_or_new(config, output, subfolder)
        if progress_path(Path(output)).exists():
            _require_same_job(Path(output), job)
        return Path(output)
    for path in result_files.default_paths(config, subfolder):
        if _read_header(path) == _header(job):
            return path
        if not path.exists() and not progress_path(path).exists():
            return result_files.choose_results_file(config, path, subfolder)
    raise AssertionError("There is always another default path.")


@contextmanager
def resumable_results(
    path: Path, job: Job, make_lines: Callable[[ResumableResults], list[Result]] = ResumableResults.in_order
) -> Iterator[ResumableResults]:
    """Begin or continue a job at a path from `choose_resumable_file`, and write its result file as the block ends.

    If the block raises, the file gets the results so far, and the progress file is kept for the next attempt.
    `make_lines` turns the finished items into the file's lines, for a job that stores less than it writes.
    """
    progress, lock = progress_path(path), path.with_name(f".{path.name}.lock")
    with ExitStack() as stack:
        with disk.writing(progress):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(locks.locked(lock))
            except locks.LockTaken:
                hint = "Wait until it has finished, or pass a different path to --output."
                raise UserError(f"Another command is writing {path}.", hint) from None
            stack.callback(lock.unlink, missing_ok=True)
            if not progress.exists():
                disk.write_text(progress, json.dumps(_header(job)))
        _require_same_job(path, job)
        results = ResumableResults(path, _read_items(progress))
        try:
            yield results
        except BaseException:
            if results.done:
                result_files.write_results(path, make_lines(results))
                logger.warning(f"{path} is incomplete. Run the same command again to resume.")
            else:
                progress.unlink()
            raise
        result_files.write_results(path, make_lines(results))
        progress.unlink()


def _header(job: Job) -> dict[str, Any]:
    return {"format": PROGRESS_FORMAT, "job": json.loads(json.dumps(job))}  # Tuples become lists, as in the file.


def _read_header(path: Path) -> Any:
    """Return the first line of a result file's progress file, or None if there is no such line."""
    with suppress(FileNotFoundError, ValueError), progress_path(path).open("rb") as file:
        return json.loads(file.readline())
    return None


def _require_same_job(path: Path, job: Job) -> None:
    stored, current = _read_header(path), _header(job)
    if stored == current:
        return
    start_again = f"delete {progress_path(path)} and any {path}, or pass a different path to --output."
    if not isinstance(stored, dict) or stored.get("format") != PROGRESS_FORMAT:
        problem = f"{progress_path(path)} is not a progress file that this version of ulysft can read."
        raise UserError(problem, f"To start again, {start_again}")
    names = sorted(stored["job"].keys() | current["job"].keys())
    changed = ", ".join(name for name in names if stored["job"].get(name) != current["job"].get(name))
    problem = f"An unfinished command was writing {path}, and these have changed since: {changed}."
    raise UserError(problem, f"To resume, undo the change. To start again, {start_again}")


def _read_items(progress: Path) -> dict[int, list[Result]]:
    items = {}
    with progress.open("rb") as file:
        file.readline()
        for text in file:
            with suppress(ValueError):  # A kill has cut this line short, so its item is done again.
                number, lines = json.loads(text)
                items[number] = lines
    return items
