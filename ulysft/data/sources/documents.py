"""Lists the files of a source that is read as documents, such as a folder of source code, and joins repositories."""

import os
import posixpath
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from glob import has_magic
from pathlib import Path
from typing import Literal

import xxhash
from pathspec import GitIgnoreSpec

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.listing import Listing, SourceLister, UnknownExtension
from ulysft.data.sources.selection import OutputFolders, format_of, in_natural_order, is_run_folder, raise_error
from ulysft.data.sources.splits import are_named_for_splits
from ulysft.errors import UserError
from ulysft.redaction import public_url

# When the files of a source are read as documents, whatever their extensions.
AsDocuments = Literal["never", "unless it holds records", "always"]


def list_source(
    name: str,
    key: str,
    as_documents: AsDocuments,
    commit: str | None = None,
    output_folders: OutputFolders | None = None,
) -> Listing:
    """List a source by the extensions of its files, or as documents. The other arguments are `SourceLister`'s."""
    if as_documents != "always":
        try:
            return SourceLister(name, key, commit, output_folders).list_files()
        except UnknownExtension:
            if as_documents == "never":
                raise
    listing = _DocumentLister(name, key, commit, output_folders).list_files()
    if as_documents == "unless it holds records":
        _refuse_files_of_records(listing.files, f"data.{key}={public_url(name)}")
    # Only the files of a `searched` listing are divided into training and evaluation data by their names.
    return listing._replace(searched=are_named_for_splits(listing.files))


def join_repositories(files: list[SourceFile]) -> list[SourceFile]:
    """Replace the files of each repository by one that stands for them all, where data.documents asks for that."""
    groups: dict[object, list[SourceFile]] = defaultdict(list)
    for index, file in enumerate(files):
        is_joined = file.format == "document" and file.options.data.documents == "repository"
        groups[(file.entry, _repository_of(file.url, file), file.split) if is_joined else index].append(file)
    return [_join(group) if isinstance(key, tuple) else group[0] for key, group in groups.items()]


def _join(members: list[SourceFile]) -> SourceFile:
    first = members[0]
    return replace(
        first,
        name=_repository_of(first.name, first) or ".",
        url=_repository_of(first.url, first),
        format="repository",
        size=sum(member.size for member in members),
        stamp=" ".join(member.stamp for member in members),
        etag=xxhash.xxh3_128_hexdigest(ascii([member.etag for member in members]).encode()) if first.etag else "",
        compressed=any(member.compressed for member in members),
        times=(),
        warnings=[],
        path_in_repository="",
        members=tuple(members),
    )


def _repository_of(location: str, file: SourceFile) -> str:
    """Return a file's name or URL, which is `location`, without the file's path inside its repository."""
    return location.rpartition(file.path_in_repository)[0].rstrip("/")


def _refuse_files_of_records(files: list[SourceFile], setting: str) -> None:
    """Refuse to guess whether JSON or a table among other files is the data itself, or is a part of a repository."""
    formats = {file.name: format_of(file.name.lower()) for file in files}
    records_name = next((name for name, file_format in formats.items() if file_format not in (None, "text")), None)
    if records_name:
        other_name = next((name for name, file_format in formats.items() if file_format is None), "")
        raise UserError(
            f"{setting} holds both files that may be records, such as {records_name}, and other files"
            f"{', such as ' + other_name if other_name else ''}.",
            "To read every file as a document, as for source code, set data.documents=files. To read the records, "
            "use a glob that selects only their files.",
        )


class _DocumentLister(SourceLister):
    """Lists every file that is not hidden. Each folder that the source names or matches is a repository."""

    def _list_root(self) -> list[SourceFile]:
        root = self._root.rstrip("/")
        if self._is_file(root):
            return [self._describe_document(root, posixpath.dirname(root))]
        if self._is_folder(root):
            return self._list_folder(root)
        if has_magic(public_url(root)):
            return self._list_glob(root)
        return super()._list_root()  # It explains what is wrong with the path.

    def _list_folder(self, folder: str) -> list[SourceFile]:
        paths = _walk_repository(folder) if self._is_local else self._fs.find(folder)
        paths = self._without_run_output(paths, f"{folder}/**")
        visible_paths = [path for path in paths if not _is_hidden(path, folder)]
        return [self._describe_document(path, folder) for path in in_natural_order(visible_paths)]

    def _list_glob(self, pattern: str) -> list[SourceFile]:
        """List a glob's matches. With `**` in it, each folder that the part before the `**` matches is a repository."""
        before_recursion, is_recursive, _ = pattern.partition("/**")
        paths = in_natural_order(self._without_run_output(self._fs.glob(pattern), pattern))
        if self._is_local:  # As in `_walk_repository`, links to files are read only if there is nothing else.
            paths = [path for path in paths if os.path.isdir(path) or not os.path.islink(path)] or paths
        files = []
        for path in paths:
            folder = posixpath.dirname(path)
            if is_recursive:
                folder = "/".join(path.split("/")[: before_recursion.count("/") + 1])
            if _is_hidden(path, folder):
                continue
            if self._is_file(path):
                files.append(self._describe_document(path, folder))
            elif not is_recursive and self._is_folder(path):
                files += self._list_folder(path)
        return files

    def _describe_document(self, path: str, folder: str) -> SourceFile:
        return replace(self._describe_parts([path], "document"), path_in_repository=path[len(folder) :].lstrip("/"))


def _is_hidden(path: str, folder: str) -> bool:
    """Whether a path below `folder` is hidden, is in a hidden folder, or is a key that stands for a folder on S3."""
    return "/." in path[len(folder) :] or path.endswith("/")


def _walk_repository(repository: str) -> list[str]:
    """List the regular files below a local folder, except for those that a .gitignore file excludes.

    Links are left out, because one in a downloaded repository may lead to any private file. The exception is a folder
    that has nothing but links and is no Git checkout, as Hugging Face's cache is.
    """
    paths = []
    rules_by_folder: dict[str, list[tuple[str, GitIgnoreSpec]]] = {}
    for folder, subfolders, file_names in os.walk(repository, onerror=raise_error):
        if folder != repository and is_run_folder(file_names):
            subfolders.clear()
            continue
        rules = rules_by_folder.get(os.path.dirname(folder), [])
        if os.path.isfile(f"{folder}/.gitignore"):
            rules = [*rules, (folder, _read_gitignore(Path(folder, ".gitignore")))]
        rules_by_folder[folder] = rules
        subfolders[:] = [
            name for name in subfolders if not name.startswith(".") and not _is_ignored(f"{folder}/{name}/", rules)
        ]
        candidates = (f"{folder}/{name}" for name in file_names if not name.startswith("."))
        paths += [path for path in candidates if os.path.isfile(path) and not _is_ignored(path, rules)]
    real_files = [path for path in paths if not os.path.islink(path)]
    return real_files if real_files or os.path.exists(f"{repository}/.git") else paths


def _read_gitignore(path: Path) -> GitIgnoreSpec:
    valid_lines = []
    for line in path.read_text("utf-8-sig", "surrogateescape").splitlines():
        with suppress(ValueError):  # For Git, an invalid pattern matches nothing.
            GitIgnoreSpec.from_lines([line])
            valid_lines.append(line)
    return GitIgnoreSpec.from_lines(valid_lines)


def _is_ignored(path: str, rules: list[tuple[str, GitIgnoreSpec]]) -> bool:
    """Apply the rules of the folders above a path. The nearest .gitignore that mentions the path decides."""
    for folder, spec in reversed(rules):
        is_ignored = spec.check_file(path[len(folder) + 1 :]).include
        if is_ignored is not None:
            return is_ignored
    return False
