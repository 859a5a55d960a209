"""Decides which files of a folder or a glob are data, and which are notes, litter or a run's own output."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fsspec.utils import glob_translate

from ulysft.errors import UserError

# The format of each file extension. A format's name selects its reader.
FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
    ".feather": "feather",
    **dict.fromkeys((".bin", ".idx"), "megatron"),
}
COMPRESSION_SUFFIX = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# These are hidden files, Excel's lock files, the metadata of `datasets`, and the keys that stand for folders on S3.
_NEVER_DATA = re.compile(r"(^|/)(\.|~\$|dataset_infos?\.json$)|/$", re.IGNORECASE)
# Files with these names are read only if they hold records, or have the extension of the other documents.
_RARELY_DATA = re.compile(r"(^|/)(__|_SUCCESS$|(readme|licen[cs]e)(\.\w+)?$|thumbs\.db$)", re.IGNORECASE)
# A folder that has all of these files is a run's output folder.
_RUN_FILES = ("run.json", "config.yaml", "ds_config.json")
# A run writes files like these, which would pass for data.
_OUTPUT_IN_DATA_FORMATS = ("metrics.jsonl", "run.json", "eval/step-1.jsonl")


def format_of(path: str) -> str | None:
    """Return the format that a path's extension stands for, or None if ulysft reads no such format."""
    return FORMATS.get(_extension(path))


def select_data_files(paths: list[str], folder: str | None = None) -> list[str]:
    """Select the data files among the paths that were found below `folder`, or else by a glob.

    A README or a license is a document only among documents of its own kind, as `license.txt` is among contracts.
    """
    names = {path: _name_to_judge(path, folder) for path in paths}
    candidates = [path for path in paths if not _NEVER_DATA.search(names[path])]
    doubtful_paths = {path for path in candidates if _RARELY_DATA.search(names[path])}
    data_extensions = {_extension(path.lower()) for path in candidates if path not in doubtful_paths}
    glob_matches_nothing_else = not folder and not data_extensions

    def is_data_despite_name(path: str) -> bool:
        file_format = format_of(path.lower())
        if file_format != "text":
            return file_format is not None
        return _extension(path.lower()) in data_extensions or glob_matches_nothing_else

    return [path for path in candidates if path not in doubtful_paths or is_data_despite_name(path)]


def _name_to_judge(path: str, folder: str | None) -> str:
    """Return the part of a path that the user did not choose: all below the folder, or a glob match's last name."""
    if folder:
        return path[len(folder) :]
    return path.rpartition("/")[2] or "/"


def walk_folder(folder: str) -> list[str]:
    """List all files below a local folder, except those in hidden folders and in the output folders of runs.

    Unlike fsspec's `find`, this follows links to folders, and fails on a folder that it may not read.
    """
    visited = set()
    paths = []
    for parent, subfolders, file_names in os.walk(folder, followlinks=True, onerror=raise_error):
        real_path = os.path.realpath(parent)
        if real_path in visited or (parent != folder and is_run_folder(file_names)):
            subfolders.clear()
            continue
        visited.add(real_path)
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths += [f"{parent}/{name}" for name in file_names]
    return paths


def raise_error(error: OSError) -> None:
    """Make `os.walk` fail on a folder that it cannot read, which it would otherwise skip silently."""
    raise error


def is_run_folder(file_names: list[str]) -> bool:
    """Whether a folder with these files is the output folder of a run."""
    return all(name in file_names for name in _RUN_FILES)


def in_natural_order(paths: list[str]) -> list[str]:
    """Sort paths with their numbers compared by value, so that part-2 comes before part-10."""

    def with_padded_numbers(path: str) -> str:
        return re.sub(r"\d+", lambda number: number[0].zfill(20), path)

    return sorted(paths, key=lambda path: (with_padded_numbers(path), path))


@dataclass(frozen=True)
class OutputFolders:
    """The folders that a run writes to. It must not find its own output among its data when it resumes."""

    output_dir: Path
    cache_dir: Path

    def exclude_from(self, paths: Iterable[str], pattern: str, setting: str) -> list[str]:
        """Leave out the local `paths` that are in these folders. `pattern` is the absolute glob that found them.

        A folder that contains all of the data is not left out. If that is `output_dir`, and the pattern would match
        the run's files, the `setting` is refused.
        """
        fixed_prefix = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        search_root = Path(fixed_prefix or "/").resolve()
        if search_root.is_relative_to(self.output_dir.resolve()):
            self._require_no_output_matches(search_root, pattern[len(fixed_prefix) + 1 :], setting)
        folders = (self.output_dir.resolve(), self.cache_dir.resolve())
        excluded_prefixes = tuple(f"{folder}/" for folder in folders if not search_root.is_relative_to(folder))
        return [path for path in paths if not f"{os.path.realpath(path)}/".startswith(excluded_prefixes)]

    def _require_no_output_matches(self, search_root: Path, relative_pattern: str, setting: str) -> None:
        pattern = re.compile(glob_translate(relative_pattern))
        for name in _OUTPUT_IN_DATA_FORMATS:
            output_file = self.output_dir.resolve() / name
            if output_file.is_relative_to(search_root) and pattern.match(str(output_file.relative_to(search_root))):
                problem = f"{setting} would also read files that the run writes, such as {output_file}."
                raise UserError(problem, "Set output_dir to a separate folder.")


def _extension(path: str) -> str:
    """Return a path's extension, looking past that of its compression."""
    return os.path.splitext(COMPRESSION_SUFFIX.sub("", path))[1]
