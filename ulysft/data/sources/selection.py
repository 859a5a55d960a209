"""Which of the files that a folder or a glob holds are data, and which are notes, litter or a run's own output."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fsspec.utils import glob_translate

from ulysft.errors import UserError

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
    ".feather": "feather",
    **dict.fromkeys((".bin", ".idx"), "megatron"),
}
COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
# Hidden files, Excel's lock files, the metadata of `datasets`, and the keys that stand for folders on S3.
_NEVER_DATA = re.compile(r"(^|/)(\.|~\$|dataset_infos?\.json$)|/$", re.IGNORECASE)
# Files with these names are read only if they hold records, or have the extension of the other documents.
_RARELY_DATA = re.compile(r"(^|/)(__|_SUCCESS$|(readme|licen[cs]e)(\.\w+)?$|thumbs\.db$)", re.IGNORECASE)
# A folder with all of these is a run's.
_RUN_FILES = ("run.json", "config.yaml", "ds_config.json")
# Files of a run that have a data format.
_READABLE_OUTPUT = ("metrics.jsonl", "run.json", "eval/step-1.jsonl")


def format_of(path: str) -> str | None:
    return FORMATS.get(_extension(path))


def data_files(paths: list[str], folder: str | None = None) -> list[str]:
    """Select among the paths that were found below `folder`, or else by a glob.

    A README or a licence is a document only among documents of its own kind, as `license.txt` is among contracts.
    """
    names = {path: path[len(folder) :] if folder else path.rpartition("/")[2] or "/" for path in paths}
    visible = [path for path in paths if not _NEVER_DATA.search(names[path])]
    doubtful = {path for path in visible if _RARELY_DATA.search(names[path])}
    extensions = {_extension(path.lower()) for path in visible if path not in doubtful}

    def is_data(path: str) -> bool:
        kind = format_of(path.lower())
        if kind != "text":
            return kind is not None
        return _extension(path.lower()) in extensions or not (extensions or folder)

    return [path for path in visible if path not in doubtful or is_data(path)]


def is_skipped_in_format_1_run(name: str, source: str) -> bool:
    """Release 0.1.0 skipped these files of a folder or a glob whatever their format, and its runs resume without."""
    return any(_RARELY_DATA.search(part) for part in set(name.split("/")) - set(source.split("/")))


def walk(folder: str) -> list[str]:
    """List a local folder's files, but not those of runs inside it.

    Unlike fsspec's `find`, this follows links to folders, and stops at one that it may not read.
    """

    def refuse(error: OSError) -> None:
        raise error

    seen, paths = set(), []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        real = os.path.realpath(parent)
        if real in seen or (parent != folder and all(name in names for name in _RUN_FILES)):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [f"{parent}/{name}" for name in names]
    return paths


@dataclass(frozen=True)
class OwnFolders:
    """The folders that a run writes to. It must not find its own output among its data when it resumes."""

    output_dir: Path
    cache_dir: Path

    def exclude_from(self, paths: Iterable[str], pattern: str, setting: str) -> list[str]:
        """Leave out the local `paths` in these folders. `pattern` is the absolute glob that found them.

        The `setting` is refused if the data lies in `output_dir` itself, where the pattern would match the run's files.
        """
        fixed_part = re.split(r"[*?\[]", pattern)[0].rpartition("/")[0]
        root, output_dir = Path(fixed_part or "/").resolve(), self.output_dir.resolve()
        if root.is_relative_to(output_dir):
            below_root = re.compile(glob_translate(pattern[len(fixed_part) + 1 :]))
            for written in (output_dir / name for name in _READABLE_OUTPUT):
                if written.is_relative_to(root) and below_root.match(str(written.relative_to(root))):
                    problem = f"{setting} would also read files that the run writes, such as {written}."
                    raise UserError(problem, "Set output_dir to a folder of its own.")
        own = [folder for folder in (output_dir, self.cache_dir.resolve()) if not root.is_relative_to(folder)]
        prefixes = tuple(f"{folder}/" for folder in own)
        return [path for path in paths if not f"{os.path.realpath(path)}/".startswith(prefixes)]


def _extension(path: str) -> str:
    return os.path.splitext(COMPRESSED.sub("", path))[1]
