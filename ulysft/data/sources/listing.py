"""Lists the files that one entry of `data.train` or `data.eval` stands for: a file, folder, glob or Hub dataset."""

import json
import os
import posixpath
import re
from collections.abc import Callable
from dataclasses import replace
from glob import has_magic
from typing import Any, NamedTuple

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import Address
from ulysft.data.sources.records import EVAL, SPLITS, TRAIN, UNMARKED
from ulysft.data.sources.selection import (
    COMPRESSION_SUFFIX,
    OutputFolders,
    format_of,
    in_natural_order,
    select_data_files,
    walk_folder,
)
from ulysft.errors import UserError, describe_error, suggest
from ulysft.redaction import public_url
from ulysft.remote.error_types import is_outage, is_transient
from ulysft.remote.file_systems import open_file_system
from ulysft.remote.retry import call_with_retries, unreadable_error
from ulysft.shipped import shipped

# A Hub id is org/name, optionally followed by @revision, :subset and :split.
_HUB_ID = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:@(?P<revision>[^:]+))?(:[^:]*){0,2}")
_CARD_WITH_CONFIGS = re.compile(rb"---.*?^configs:", re.DOTALL | re.MULTILINE)
# These keys of fsspec's file information identify a file's content, and the version keys at least change with it.
_CONTENT_KEYS = ("ETag", "etag", "blob_id", "md5Hash")
_VERSION_KEYS = (*_CONTENT_KEYS, "generation", "mtime", "LastModified", "Last-Modified")


class UnknownExtension(UserError):
    """A folder or a glob holds a file whose extension is not that of any format."""


class Listing(NamedTuple):
    """The files of one source, in the order in which they are read."""

    files: list[SourceFile]
    searched: bool  # Whether they are just what a folder or a glob holds, so that only their names can give a split.


def hub_address(name: str) -> Address | None:
    """Return the address of a source that is an hf:// URL, or a Hub id that cannot be a local path."""
    if "://" in name:
        return Address.parse(name)
    match = _HUB_ID.fullmatch(name)
    if not match or format_of(name) or os.path.isdir(name.partition("/")[0]):
        return None
    return Address("dataset", match["repository"], match["revision"])


class SourceLister:
    """Lists the source `name` of data.train or data.eval, as `key` says, on whichever file system it lies.

    A source on the Hub comes with its `commit`, and a local one with the run's `output_folders`.
    """

    def __init__(
        self, name: str, key: str, commit: str | None = None, output_folders: OutputFolders | None = None
    ) -> None:
        self._name = name
        self._key = key
        self._setting = f"data.{key}={public_url(name)}"
        self._commit = commit or ""
        self._output_folders = output_folders
        self._hub = hub_address(name) if commit else None
        self._searched = False

        if self._hub:
            url = self._hub.with_revision(commit).url
            split_suffix = ""
        else:
            # fsspec would take folder::split for a chain of file systems.
            url = name if "://" in name else name.partition("::")[0]
            split_suffix = name[len(url) :]
        try:
            self._fs, root = open_file_system(url)
        except Exception as error:  # Each file system's client has different errors.
            raise unreadable_error(name, error) from None
        self._root = root + split_suffix
        self._is_local = "file" in self._fs.protocol and "::" not in url
        if not self._is_local and not self._hub:
            self._fs.invalidate_cache()

    def list_files(self) -> Listing:
        """Return the source's files. There is at least one."""
        try:
            files = (
                self._list_root()
                if self._is_local
                else call_with_retries(self._list_root, self._name, first_contact=True)
            )
        except (OSError, ValueError) as error:
            raise unreadable_error(self._name, error) from None
        if not files:
            raise UserError(
                f"{self._setting} holds no data files.",
                f"Check the path (the supported formats are listed in {_sources_page()}).",
            )
        return Listing(files, self._searched)

    def _list_root(self) -> list[SourceFile]:
        """Try each meaning that the name can have, in order of precedence."""
        root = self._root
        if self._hub and "://" not in self._name:
            return self._list_repository(self._hub.repository, *self._name.split(":")[1:])
        if self._is_file(root):
            return [self._describe_file(root)]
        can_be_megatron_prefix = "/" in root.rstrip("/")  # A bucket's name cannot.
        if can_be_megatron_prefix and self._is_file(f"{root}.idx"):
            return [self._describe_file(f"{root}.idx")]
        if self._is_folder(root):
            return self._list_folder(root.rstrip("/"))
        if has_magic(public_url(root)):
            return self._list_glob(root)

        suggestion = ""
        if self._is_local:
            folder, *subset_and_split = root.split(":")
            if subset_and_split and os.path.isdir(folder):
                return self._list_repository(folder, *subset_and_split[:2])
            if os.path.exists(root):
                raise UserError(
                    f"{self._setting} is not a regular file.",
                    "Save the data to a file first, because ulysft cannot read from a pipe or a device.",
                )
            parent = os.path.dirname(root)
            if os.path.isdir(parent):
                suggestion = suggest(os.path.basename(root), os.listdir(parent))
        else:
            self._fs.info(root)  # This raises the cause, such as missing access.
        hint = f"Set data.{self._key} to a file, a folder, a glob, a URL or a dataset on the Hub."
        raise UserError(f"{self._setting} does not exist.{suggestion}", hint)

    def _list_glob(self, pattern: str) -> list[SourceFile]:
        matches = self._without_run_output(self._fs.glob(pattern), pattern)
        paths = select_data_files(in_natural_order(matches))
        if not paths:
            raise UserError(f"{self._setting} matches no file.", "Check the glob pattern.")
        self._searched = True
        files = []
        for path in paths:
            files += self._list_folder(path) if self._is_folder(path) else [self._describe_file(path)]
        return list(dict.fromkeys(files))

    def _list_folder(self, folder: str) -> list[SourceFile]:
        """List a folder by the metadata of `datasets` if it has any, and otherwise by searching it."""
        if self._is_file(f"{folder}/dataset_dict.json"):
            return self._list_dataset_dict(folder)
        if self._is_file(f"{folder}/state.json"):
            # Searching would also find the shards that an earlier save left behind.
            shards = self._read_metadata(
                f"{folder}/state.json", lambda state: [shard["filename"] for shard in state["_data_files"]]
            )
            return [self._describe_file(f"{folder}/{shard}") for shard in shards]
        card = f"{folder}/README.md"
        if self._is_local and os.path.isfile(card) and _CARD_WITH_CONFIGS.match(self._fs.cat_file(card)):
            return self._list_repository(folder)
        return self._search_folder(folder)

    def _search_folder(self, folder: str) -> list[SourceFile]:
        paths = walk_folder(folder) if self._is_local else self._fs.find(folder)
        paths = self._without_run_output(paths, f"{folder}/**")
        paths = select_data_files(in_natural_order(paths), folder)
        self._require_known_extensions(paths)
        files = list(dict.fromkeys(map(self._describe_file, paths)))  # A .bin and its .idx are one file.
        documents = [file for file in files if file.format == "text"]
        record_files = [file for file in files if file.format != "text"]
        if documents and record_files:
            extension = os.path.splitext(record_files[0].name)[1]
            raise UserError(
                f"{self._setting} holds both text documents, such as {documents[0].name}, and files of records, such "
                f"as {record_files[0].name}.",
                f"Select one kind with a glob, such as '{self._display_name(folder)}/*{extension}'. To read "
                "every file as a document, set data.documents=files.",
            )
        self._searched = True
        return files

    def _list_dataset_dict(self, folder: str) -> list[SourceFile]:
        split_names = self._read_metadata(
            f"{folder}/dataset_dict.json", lambda metadata: [str(name) for name in metadata["splits"]]
        )
        files = []
        for split_name, split in self._assign_splits(split_names, f"{self._display_name(folder)}/").items():
            files += [replace(file, split=split) for file in self._list_folder(f"{folder}/{split_name}")]
        return files

    def _list_repository(self, path: str, subset: str = "", split_name: str = "") -> list[SourceFile]:
        """List a subset of a Hub dataset, or of a folder that is laid out like one. Without a split, list them all."""
        urls_by_split = self._resolve_data_files(path, subset)
        if not split_name:
            repository = self._name.partition(":")[0] if self._hub else path
            splits = self._assign_splits(list(urls_by_split), f"{repository}:{subset}:")
        elif split_name in urls_by_split:
            splits = {split_name: UNMARKED}
        else:
            raise UserError(f"{self._setting} has no split {split_name}.", f"Choose one of {', '.join(urls_by_split)}.")
        urls_with_splits = [(url, split) for name, split in splits.items() for url in urls_by_split[name]]

        # A dataset card may also name files outside its own repository, which are listed as separate sources.
        repository_paths = {
            url: url.removeprefix("hf://")
            for url, _ in urls_with_splits
            if self._hub and url.startswith(f"hf://{self._root}/")
        }
        if len(repository_paths) > 1:
            # This fills fsspec's cache with one request for every thousand files, instead of one for each folder.
            self._fs.find(posixpath.commonpath([posixpath.dirname(path) for path in repository_paths.values()]))
        files = []
        for url, split in urls_with_splits:
            if url in repository_paths:
                url_files = [self._describe_file(repository_paths[url])]
            else:
                url_files = SourceLister(url, self._key).list_files().files
            files += [replace(file, split=split) for file in url_files]
        return files

    def _resolve_data_files(self, path: str, subset: str) -> dict[str, list[str]]:
        """Ask `datasets` for the URLs of the files that make up each split of a subset."""
        from datasets import load_dataset_builder

        try:
            builder = load_dataset_builder(path, subset or None, revision=self._commit or None)
            return {str(split_name): urls for split_name, urls in builder.config.data_files.items()}
        except Exception as error:  # The errors of the Hub, the network and the dataset card have no common class.
            if self._hub and is_outage(error):
                raise
            raise UserError(
                f"{self._setting} is not a local file, and the `datasets` library cannot open it: "
                f"{describe_error(error)}",
                "Check the path or the id. To choose a subset or a split, write org/name:subset or "
                "org/name:subset:split.",
            ) from None

    def _assign_splits(self, split_names: list[str], prefix: str) -> dict[str, int]:
        """Mark each of a dataset's splits as EVAL, or leave it UNMARKED. `prefix` plus a split's name is a source."""
        if len(split_names) == 1:
            return {split_names[0]: UNMARKED}
        unknown_names = [name for name in split_names if name not in SPLITS]
        if unknown_names:
            raise UserError(
                f"{self._setting} has the splits {', '.join(split_names)}, and it is not clear whether "
                f"{unknown_names[0]} is for training or for evaluation.",
                f"Choose one split, as in {prefix}{split_names[0]}.",
            )
        return {name: UNMARKED if SPLITS[name] == TRAIN else EVAL for name in split_names}

    def _read_metadata(self, path: str, extract: Callable[[Any], list[str]]) -> list[str]:
        """Extract a list of names from a JSON file that `save_to_disk` wrote."""
        try:
            return extract(json.loads(self._fs.cat_file(path)))
        except (ValueError, KeyError, TypeError):
            problem = f"{self._display_name(path)} is damaged, or was not written by `save_to_disk`."
            raise UserError(problem, "Save the dataset again with `save_to_disk`.") from None

    def _describe_file(self, path: str) -> SourceFile:
        """Collect a file's format, size and version. Either file of a Megatron pair stands for both."""
        self._require_known_extensions([path])
        file_format = str(format_of(self._name_for_extension(path)))
        parts = [path[: -len(".bin")] + ending for ending in (".bin", ".idx")] if file_format == "megatron" else [path]
        for part in parts:
            if (file_format == "megatron" or self._is_local) and not self._is_file(part):
                raise UserError(
                    f"{self._display_name(part)} is missing, and {self._setting} needs it.", "Restore the missing file."
                )
        if file_format == "arrow" and self._is_local and self._fs.cat_file(path, 0, 6) == b"ARROW1":
            file_format = "feather"  # Such a file is often compressed inside, so it cannot be read in place.
        return self._describe_parts(parts, file_format)

    def _describe_parts(self, parts: list[str], file_format: str) -> SourceFile:
        """Collect the size and the version of a file, which for Megatron is a pair of files."""
        infos = [self._fs.info(os.path.realpath(part) if self._is_local else part) for part in parts]
        return SourceFile(
            name=self._display_name(parts[0]),
            url=parts[0] if self._is_local else self._url(parts[0]),
            format=file_format,
            size=infos[0]["size"] or 0,
            stamp=" ".join(f"{info['size']}:{info[key]}" for info in infos for key in _VERSION_KEYS if key in info),
            compressed=bool(COMPRESSION_SUFFIX.search(self._name_for_extension(parts[0]))),
            etag=" ".join(str(info[key]) for info in infos for key in _CONTENT_KEYS if info.get(key)),
            commit=self._commit,
            index_size=infos[-1]["size"] or 0,
            times=_mtimes_and_ctimes(parts) if self._is_local else (),
        )

    def _name_for_extension(self, path: str) -> str:
        """Return a path in lower case, and without the query of a URL."""
        return path.lower().partition("?")[0] if "http" in self._fs.protocol else path.lower()

    def _require_known_extensions(self, paths: list[str]) -> None:
        path = next((path for path in paths if not format_of(self._name_for_extension(path))), None)
        if path is None:
            return
        formats = f"(the formats are listed in {_sources_page()})"
        as_documents = "To train on text or source code as it is, set data.documents=files."
        if path != self._root:
            raise UnknownExtension(
                f"{self._setting} includes {self._display_name(path)}, which does not have the file extension of a "
                "supported format.",
                f"Move that file elsewhere, or set data.{self._key} to a glob that leaves it out {formats}. "
                f"{as_documents}",
            )
        hint = f"Convert the file to JSONL, with the extension .jsonl {formats}. {as_documents}"
        if path.lower().endswith((".xlsx", ".xls")):
            hint = f'In Excel, save the sheet as "CSV UTF-8" {formats}.'
        raise UserError(f"{self._setting} does not have the file extension of a supported format.", hint)

    def _without_run_output(self, paths: list[str], pattern: str) -> list[str]:
        return self._output_folders.exclude_from(paths, pattern, self._setting) if self._output_folders else paths

    def _is_file(self, path: str) -> bool:
        return self._fs.isfile(path) if self._is_local else self._remote_type(path) == "file"

    def _is_folder(self, path: str) -> bool:
        if self._is_local or "http" in self._fs.protocol:
            return self._fs.isdir(path)
        return self._remote_type(path) == "directory"

    def _remote_type(self, path: str) -> str | None:
        """Return a path's type, or None if it is missing. fsspec's `isfile` and `isdir` return False in an outage."""
        try:
            return self._fs.info(path)["type"]
        except Exception as error:
            if is_transient(error):
                raise
            return None

    def _url(self, path: str) -> str:
        """Return the URL of a path on the remote file system. On the Hub, it has the revision that the user gave."""
        address = Address.parse(f"hf://{path}")
        if self._hub and address:
            return address.with_revision(self._hub.revision).url
        _, separator, outer_url = self._name.partition("::")  # An example is zip://*.jsonl::s3://bucket/all.zip.
        return self._fs.unstrip_protocol(path) + separator + outer_url

    def _display_name(self, path: str) -> str:
        """Return a path for messages: without secrets, and relative if the source's name is."""
        if not self._is_local:
            return public_url(self._url(path))
        return path if os.path.isabs(self._name) or "://" in self._name else os.path.relpath(path)


def _sources_page() -> str:
    return str(shipped("docs", "reference", "data-sources.md"))


def _mtimes_and_ctimes(paths: list[str]) -> tuple[int, ...]:
    times: list[int] = []
    for path in paths:
        status = os.stat(path)
        times += [status.st_mtime_ns, status.st_ctime_ns]
    return tuple(times)
