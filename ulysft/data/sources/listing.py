"""The files that one name in `data.train` or `data.eval` stands for."""

import json
import os
import posixpath
import re
from dataclasses import replace
from glob import has_magic
from typing import Any, NamedTuple

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import Address
from ulysft.data.sources.records import EVAL, SPLITS, TRAIN, UNMARKED
from ulysft.data.sources.selection import COMPRESSED, FORMATS, OwnFolders, data_files, format_of, walk
from ulysft.errors import UserError, brief, suggest
from ulysft.redaction import public_url
from ulysft.remote.file_systems import open_file_system
from ulysft.remote.retry import is_outage, may_pass, retried, unreadable

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(:[^:]*){0,2}")
_CONTENT_KEYS = ("ETag", "etag", "blob_id", "md5Hash")
_VERSION_KEYS = (*_CONTENT_KEYS, "generation", "mtime", "LastModified", "Last-Modified")


class Listing(NamedTuple):
    files: list[SourceFile]
    searched: bool  # they are whatever a folder or a glob holds, and only their names give a split


def hub_address(name: str) -> Address | None:
    """Of an hf:// URL, or of an id that is no path here."""
    if "://" in name:
        return Address.of(name)
    found = _HUB_ID.fullmatch(name)
    if not found or format_of(name) or os.path.isdir(name.partition("/")[0]):
        return None
    return Address("dataset", found[1], found[2])


class Source:
    def __init__(self, name: str, key: str, commit: str | None = None, own: OwnFolders | None = None) -> None:
        """A source on the hub comes with its `commit`, and a local one with the run's `own` folders."""
        self.own = own
        self.name, self.key, self.setting = name, key, f"data.{key}={public_url(name)}"
        self.searched, self.hub, self.commit = False, hub_address(name) if commit else None, commit or ""
        # fsspec would take org/name::split for a chain of file systems.
        place, colons, split = name.partition("::") if "://" not in name else (name, "", "")
        if self.hub:
            place, colons, split = self.hub.at(commit).url, "", ""
        try:
            self.system, root = open_file_system(place)
        except Exception as error:  # each file system's client has errors of its own
            raise unreadable(name, error) from None
        self.root = root + colons + split
        self.local = "file" in self.system.protocol and "::" not in place
        if not self.local and not self.hub:
            self.system.invalidate_cache()

    def listing(self) -> Listing:
        try:
            found = self._find() if self.local else retried(self._find, self.name, first_contact=True)
        except (OSError, ValueError) as error:
            raise unreadable(self.name, error) from None
        if not found:
            raise UserError(f"{self.setting} holds no data files.", f"The formats are {', '.join(FORMATS)}.")
        return Listing(found, self.searched)

    def _is(self, kind: str, path: str) -> bool:
        """fsspec's own `isfile` and `isdir` take an outage for a no."""
        if self.local or (kind == "directory" and "http" in self.system.protocol):
            return self.system.isfile(path) if kind == "file" else self.system.isdir(path)
        try:
            return self.system.info(path)["type"] == kind
        except Exception as error:
            if may_pass(error):
                raise
            return False

    def _find(self) -> list[SourceFile]:
        system, root = self.system, self.root
        if self.hub and "://" not in self.name:
            return self._repository(self.hub.repository, *self.name.split(":")[1:])
        if self._is("file", root):
            return [self._file(root)]
        if "/" in root.rstrip("/") and self._is("file", f"{root}.idx"):  # A bucket's name is no prefix of files.
            return [self._file(f"{root}.idx")]
        if self._is("directory", root):
            return self._folder(root.rstrip("/"))
        if has_magic(public_url(root)):
            paths = data_files(_in_order(self._without_own_output(system.glob(root), root)))
            if not paths:
                raise UserError(f"{self.setting} matches no file.", "Check the pattern.")
            self.searched = True
            each = (self._folder(path) if self._is("directory", path) else [self._file(path)] for path in paths)
            return list(dict.fromkeys(file for files in each for file in files))
        if self.local:
            folder, *choice = root.split(":")
            if choice and os.path.isdir(folder):
                return self._repository(folder, *choice[:2])
            if os.path.exists(root):
                raise UserError(f"{self.setting} is not a regular file.", "Save the data to a file first.")
        else:
            system.info(root)  # for the cause, such as missing access
        parent = os.path.dirname(root)
        near = suggest(os.path.basename(root), os.listdir(parent)) if self.local and os.path.isdir(parent) else ""
        raise UserError(f"{self.setting} does not exist.{near}", "Give a file, a glob, a folder, a URL or a hub id.")

    def _folder(self, folder: str) -> list[SourceFile]:
        system = self.system
        if self._is("file", f"{folder}/dataset_dict.json"):
            splits = self._listed(f"{folder}/dataset_dict.json", lambda saved: [*map(str, saved["splits"])])
            sides = self._sides(splits, f"{self._shown(folder)}/")
            return [
                replace(file, split=side) for name, side in sides.items() for file in self._folder(f"{folder}/{name}")
            ]
        if self._is("file", f"{folder}/state.json"):
            # A glob would also find the shards that an earlier save left behind.
            shards = self._listed(
                f"{folder}/state.json", lambda saved: [one["filename"] for one in saved["_data_files"]]
            )
            return [self._file(f"{folder}/{shard}") for shard in shards]
        card = f"{folder}/README.md"
        if self.local and os.path.isfile(card) and re.match(rb"---.*?^configs:", system.cat_file(card), re.S | re.M):
            return self._repository(folder)

        everything = self._without_own_output(walk(folder) if self.local else system.find(folder), f"{folder}/**")
        paths = data_files(_in_order(everything), folder)
        files = list(dict.fromkeys(map(self._file, paths)))
        if len({file.format == "text" for file in files}) > 1:
            text, other = (next(file for file in files if (file.format == "text") == kind) for kind in (True, False))
            raise UserError(
                f"{self.setting} holds both documents, such as {text.name}, and records, such as {other.name}.",
                f"Choose with a glob, such as '{self._shown(folder)}/*{os.path.splitext(other.name)[1]}'.",
            )
        self.searched = True
        return files

    def _without_own_output(self, paths: list[str], pattern: str) -> list[str]:
        return self.own.exclude_from(paths, pattern, self.setting) if self.own else paths

    def _repository(self, path: str, subset: str = "", split: str = "") -> list[SourceFile]:
        """`datasets` knows which files make each subset and split of a hub set, or of a folder laid out like one."""
        from datasets import load_dataset_builder

        try:
            builder = load_dataset_builder(path, subset or None, revision=self.commit or None)
            splits = {str(name): urls for name, urls in builder.config.data_files.items()}
        except Exception as error:  # the hub's, the network's and the card's errors share no class
            if self.hub and is_outage(error):
                raise
            raise UserError(
                f"{self.setting} is no file here, and `datasets` cannot open it: {brief(error)}",
                "Check the path or id; write org/name:subset or org/name:subset:split to choose.",
            ) from None
        if split and split not in splits:
            raise UserError(f"{self.setting} has no split {split}.", f"Choose one of {', '.join(splits)}.")
        shown = self.name.partition(":")[0] if self.hub else path
        sides = {split: UNMARKED} if split else self._sides(list(splits), f"{shown}:{subset}:")
        each = [(url, side) for name, side in sides.items() for url in splits[name]]
        own = {url: url.removeprefix("hf://") for url, _ in each if self.hub and url.startswith(f"hf://{self.root}/")}
        if len(own) > 1:  # one request for every thousand files, and not one for each folder
            self.system.find(posixpath.commonpath([posixpath.dirname(path) for path in own.values()]))
        return [
            replace(file, split=side)
            for url, side in each
            for file in ([self._file(own[url])] if url in own else Source(url, self.key).listing().files)
        ]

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
        kind = format_of(plain)
        if kind is None:
            hint = "Rename or convert it, or leave it out with a glob."
            raise UserError(f"{self._shown(path)} is in no format that ulysft reads: {', '.join(FORMATS)}.", hint)
        parts = [path[:-4] + ending for ending in (".bin", ".idx")] if kind == "megatron" else [path]
        for part in parts:
            if (kind == "megatron" or self.local) and not self._is("file", part):
                raise UserError(f"{self._shown(part)} is missing, and {self.setting} needs it.", "Put it back.")
        infos = [self.system.info(os.path.realpath(part) if self.local else part) for part in parts]
        stamp = " ".join(f"{info['size']}:{info.get(key)}" for info in infos for key in _VERSION_KEYS if key in info)
        url = parts[0] if self.local else self._url(parts[0])
        compressed = bool(COMPRESSED.search(plain))
        if kind == "arrow" and self.local and self.system.cat_file(path, 0, 6) == b"ARROW1":
            kind = "feather"  # often compressed inside, so it cannot be read in place
        etag = " ".join(str(info[key]) for info in infos for key in _CONTENT_KEYS if info.get(key))
        known: Any = {"etag": etag, "commit": self.commit, "index_size": infos[-1]["size"] or 0}
        if self.local:
            known["times"] = tuple(ns for found in map(os.stat, parts) for ns in (found.st_mtime_ns, found.st_ctime_ns))
        return SourceFile(
            self._shown(parts[0]), url, kind, infos[0]["size"] or 0, stamp, compressed=compressed, **known
        )

    def _url(self, path: str) -> str:
        if self.hub and (address := Address.of(f"hf://{path}")):
            return address.at(self.hub.revision).url
        _, chain, outer = self.name.partition("::")  # as in zip://*.jsonl::s3://bucket/all.zip
        return self.system.unstrip_protocol(path) + chain + outer

    def _shown(self, path: str) -> str:
        if not self.local:
            return public_url(self._url(path))
        return path if os.path.isabs(self.name) or "://" in self.name else os.path.relpath(path)


def _in_order(paths: list[str]) -> list[str]:
    """part-2 comes before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda number: number[0].zfill(20), path), path))
