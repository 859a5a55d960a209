"""From what `data.train` or `data.eval` names to a list of files."""

import json
import os
import re
from dataclasses import replace
from fnmatch import fnmatchcase
from glob import has_magic
from typing import Any

import fsspec

from ulysft.config import Config
from ulysft.data.sources.files import LIST_TRIES, SourceFile, retried, without_queries
from ulysft.data.sources.readers.mock import mock_file
from ulysft.data.sources.records import EVAL, SPLITS, TRAIN, UNMARKED
from ulysft.data.sources.splits import for_evaluation, for_training, held_out
from ulysft.errors import UserError, brief, suggest
from ulysft.pretrained import Pretrained

FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "json"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    ".arrow": "arrow",
    ".feather": "feather",
    **dict.fromkeys((".bin", ".idx"), "megatron"),
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_NOT_DATA = re.compile(
    r"(^|/)(\.|__|~\$|_SUCCESS$|(readme|licen[cs]e)(\.\w+)?$|dataset_infos?\.json$|thumbs\.db$)", re.I
)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[^:]*){0,2}")
_VERSION_KEYS = ("ETag", "etag", "blob_id", "md5Hash", "generation", "mtime", "LastModified", "Last-Modified")


def find_files(config: Config, pretrained: Pretrained, key: str) -> list[SourceFile]:
    """The files of `data.train` or `data.eval`, as `key` says, in the order in which they are read."""
    data = config.data
    sources = []  # each one's files, and its setting if only their names can give their splits
    for name in _as_list(getattr(data, key)):
        if name.startswith("mock:"):
            sources.append(([mock_file(name, config, pretrained, key)], ""))
        else:
            found = (source := _Source(name, key)).files()
            sources.append((found, source.setting if source.searched else ""))
    named = {file.url for found, setting in sources if not setting for file in found}
    wanted = {file.url for found, setting in sources for file in set(found) - (held_out(found) if setting else set())}
    files = []
    for found, setting in sources:
        if setting and key == "eval":
            found = for_evaluation(found, setting, named, lambda file: _takes_in(data.train, file))
        elif setting:
            found = for_training(found, setting, wanted, evaluates=not (data.eval or data.eval_fraction))
        # A set's own evaluation split serves unless the settings give another.
        if key == "eval":
            found = [file for file in found if file.split == EVAL] or found
        elif data.eval or data.eval_fraction:
            found = [file for file in found if file.split != EVAL] or found
        files += [replace(file, encoding=data.encoding) for file in found]
    return files


def _as_list(names: str | list[str] | None) -> list[str]:
    return [names] if isinstance(names, str) else names or []


def _takes_in(names: str | list[str] | None, file: SourceFile) -> bool:
    """Known from the names alone: an evaluation may run where the training data is not."""
    places = (name.rstrip("/") if "://" in name else os.path.abspath(name) for name in _as_list(names))
    return any(file.url.startswith(f"{place}/") or fnmatchcase(file.url, place) for place in places)


class _Source:
    def __init__(self, name: str, key: str) -> None:
        self.name, self.key, self.setting = name, key, f"data.{key}={without_queries(name)}"
        self.searched = False  # its files are whatever a folder or a glob holds, and only their names give a split
        self.system: Any
        # fsspec would take org/name::split for a chain of file systems.
        place, colons, split = name.partition("::") if "://" not in name else (name, "", "")
        self.system, root = retried(lambda: fsspec.url_to_fs(place), name, 1)
        self.root = root + colons + split
        self.local = "file" in self.system.protocol and "::" not in place
        if not self.local:
            self.system.invalidate_cache()

    def files(self) -> list[SourceFile]:
        found = retried(self._find, self.name, 1 if self.local else LIST_TRIES)
        if not found:
            raise UserError(f"{self.setting} holds no data files.", f"The formats are {', '.join(FORMATS)}.")
        return found

    def _find(self) -> list[SourceFile]:
        system, root = self.system, self.root
        if system.isfile(root):
            return [self._file(root)]
        if system.isfile(f"{root}.idx"):
            return [self._file(f"{root}.idx")]
        if system.isdir(root):
            return self._folder(root.rstrip("/"))
        if has_magic(without_queries(root)):
            paths = [path for path in _in_order(system.glob(root)) if not _NOT_DATA.search(os.path.basename(path))]
            if not paths:
                raise UserError(f"{self.setting} matches no file.", "Check the pattern.")
            self.searched = True
            each = (self._folder(path) if system.isdir(path) else [self._file(path)] for path in paths)
            return list(dict.fromkeys(file for files in each for file in files))
        if self.local:
            folder, *choice = root.split(":")
            if choice and os.path.isdir(folder):
                return self._repository(folder, *choice[:2])
            if _HUB_ID.fullmatch(self.name) and not _format_of(root) and not os.path.isdir(os.path.dirname(root)):
                return self._repository(*self.name.split(":"))
            if os.path.exists(root):
                raise UserError(f"{self.setting} is not a regular file.", "Save the data to a file first.")
        else:
            system.info(root)  # isfile and isdir hide the cause, such as missing access
        parent = os.path.dirname(root)
        near = suggest(os.path.basename(root), os.listdir(parent)) if self.local and os.path.isdir(parent) else ""
        raise UserError(f"{self.setting} does not exist.{near}", "Give a file, a glob, a folder, a URL or a hub id.")

    def _folder(self, folder: str) -> list[SourceFile]:
        system = self.system
        if system.isfile(f"{folder}/dataset_dict.json"):
            splits = self._listed(f"{folder}/dataset_dict.json", lambda saved: [*map(str, saved["splits"])])
            sides = self._sides(splits, f"{self._shown(folder)}/")
            return [
                replace(file, split=side) for name, side in sides.items() for file in self._folder(f"{folder}/{name}")
            ]
        if system.isfile(f"{folder}/state.json"):
            # A glob would also find the shards that an earlier save left behind.
            shards = self._listed(
                f"{folder}/state.json", lambda saved: [one["filename"] for one in saved["_data_files"]]
            )
            return [self._file(f"{folder}/{shard}") for shard in shards]
        card = f"{folder}/README.md"
        if self.local and os.path.isfile(card) and re.match(rb"---.*?^configs:", system.cat_file(card), re.S | re.M):
            return self._repository(folder)

        everything = _walk(folder) if self.local else system.find(folder)
        paths = [path for path in _in_order(everything) if not _NOT_DATA.search(path[len(folder) :])]
        files = list(dict.fromkeys(map(self._file, paths)))
        if len({file.format == "text" for file in files}) > 1:
            text, other = (next(file for file in files if (file.format == "text") == kind) for kind in (True, False))
            raise UserError(
                f"{self.setting} holds both documents, such as {text.name}, and records, such as {other.name}.",
                f"Choose with a glob, such as '{self._shown(folder)}/*{os.path.splitext(other.name)[1]}'.",
            )
        self.searched = True
        return files

    def _repository(self, path: str, subset: str = "", split: str = "") -> list[SourceFile]:
        """`datasets` knows which files make each subset and split of a hub set, or of a folder laid out like one."""
        from datasets import load_dataset_builder

        try:
            splits = {
                str(name): urls for name, urls in load_dataset_builder(path, subset or None).config.data_files.items()
            }
        except Exception as error:  # the hub's, the network's and the card's errors share no class
            raise UserError(
                f"{self.setting} is no file here, and `datasets` cannot open it: {brief(error)}",
                "Check the path or id; write org/name:subset or org/name:subset:split to choose.",
            ) from None
        if split and split not in splits:
            raise UserError(f"{self.setting} has no split {split}.", f"Choose one of {', '.join(splits)}.")
        sides = {split: UNMARKED} if split else self._sides(list(splits), f"{path}:{subset}:")
        each = ((url, side) for name, side in sides.items() for url in splits[name])
        return [replace(file, split=side) for url, side in each for file in _Source(url, self.key).files()]

    def _sides(self, splits: list[str], prefix: str) -> dict[str, int]:
        if len(splits) == 1:
            return {splits[0]: UNMARKED}
        if unknown := [name for name in splits if name not in SPLITS]:
            problem = f"{self.setting} has the splits {', '.join(splits)}, and the use of {unknown[0]} is not clear."
            raise UserError(problem, f"Name one, as in {prefix}{splits[0]}.")
        return {name: UNMARKED if SPLITS[name] == TRAIN else EVAL for name in splits}

    def _listed(self, path: str, pick: Any) -> list[str]:
        try:
            return pick(json.loads(self.system.cat_file(path)))
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._shown(path)} is not as `save_to_disk` writes it.", "Save the set again.") from None

    def _file(self, path: str) -> SourceFile:
        plain = path.lower().partition("?")[0] if "http" in self.system.protocol else path.lower()
        kind = _format_of(plain)
        if kind is None:
            hint = "Rename or convert it, or leave it out with a glob."
            raise UserError(f"{self._shown(path)} is in no format that ulysft reads: {', '.join(FORMATS)}.", hint)
        parts = [path[:-4] + ending for ending in (".bin", ".idx")] if kind == "megatron" else [path]
        for part in parts:
            if (kind == "megatron" or self.local) and not self.system.isfile(part):
                raise UserError(f"{self._shown(part)} is missing, and {self.setting} needs it.", "Put it back.")
        infos = [self.system.info(os.path.realpath(part) if self.local else part) for part in parts]
        stamp = " ".join(f"{info['size']}:{info.get(key)}" for info in infos for key in _VERSION_KEYS if key in info)
        url = parts[0] if self.local else self._url(parts[0])
        compressed = bool(_COMPRESSED.search(plain))
        if kind == "arrow" and self.local and self.system.cat_file(path, 0, 6) == b"ARROW1":
            kind = "feather"  # often compressed inside, so it cannot be read in place
        return SourceFile(self._shown(parts[0]), url, kind, infos[0]["size"] or 0, stamp, compressed=compressed)

    def _url(self, path: str) -> str:
        _, chain, outer = self.name.partition("::")  # as in zip://*.jsonl::s3://bucket/all.zip
        return self.system.unstrip_protocol(path) + chain + outer

    def _shown(self, path: str) -> str:
        if not self.local:
            return without_queries(self._url(path))
        return path if os.path.isabs(self.name) or "://" in self.name else os.path.relpath(path)


def _format_of(path: str) -> str | None:
    return FORMATS.get(os.path.splitext(_COMPRESSED.sub("", path))[1])


def _walk(folder: str) -> list[str]:
    """Unlike fsspec's, this follows links to folders, and stops at one that it may not read."""

    def refuse(error: OSError) -> None:
        raise error

    seen, paths = set(), []
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=refuse):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        paths += [f"{parent}/{name}" for name in names]
    return paths


def _in_order(paths: list[str]) -> list[str]:
    """part-2 comes before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(20), path), path))
