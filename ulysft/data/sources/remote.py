"""Remembers what remote sources hold.

One rank lists them for the entire job. A Hub dataset's listing is also saved in data.cache_dir, for offline nodes.
"""

import contextlib
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ulysft.data.sources.documents import AsDocuments, list_source
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import Address, offline_error
from ulysft.data.sources.listing import Listing, hub_address
from ulysft.data.sources.selection import OutputFolders
from ulysft.data.sources.splits import files_named_for_evaluation
from ulysft.data.sources.versions import with_checksum
from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.runtime import checksummed_json, disk
from ulysft.shipped import shipped

SAVED_LISTING_FORMAT = 1


class _HubListing(NamedTuple):
    commit: str
    listing: Listing


class _Request(NamedTuple):
    """A source, and the way in which it is to be listed."""

    name: str
    as_documents: AsDocuments


def is_remote(name: str) -> bool:
    """Whether a source lies on a server or on the Hub."""
    is_remote_url = "://" in name and not name.startswith(("file://", "local://"))
    return is_remote_url or hub_address(name) is not None


@dataclass
class Listings:
    """Lists sources, and asks about each remote one only once. It can be pickled, and so be sent to other ranks."""

    output_folders: OutputFolders
    # The commits that a resumed run began with, and those that have been resolved since.
    commits: hub.Commits = field(default_factory=dict)
    # The listings of remote sources, by their request and `for_token_cache`.
    _remote_listings: dict[tuple[_Request, bool], Listing] = field(default_factory=dict)
    # The keys of `commits` that the Hub has just resolved, and the listings at those commits.
    _resolved_now: set[str] = field(default_factory=set)
    _latest_listings: dict[_Request, _HubListing] = field(default_factory=dict)

    def list_source(self, name: str, key: str, as_documents: AsDocuments, *, for_token_cache: bool) -> Listing:
        """List a source of data.train or data.eval, as `key` says. The token cache needs a version of each file.

        A local source is listed at each call, since each node's files have times of their own.
        """
        if not is_remote(name):
            return list_source(name, key, as_documents, output_folders=self.output_folders)
        request = _Request(name, as_documents)
        if (request, for_token_cache) not in self._remote_listings:
            address = hub_address(name)
            listing = self._list_hub_source(request, key, address) if address else list_source(name, key, as_documents)
            # A stream's evaluation files go into the token cache too.
            cached_files = set(listing.files) if for_token_cache else files_named_for_evaluation(listing.files)
            files = [with_checksum(file) if file in cached_files else file for file in listing.files]
            self._remote_listings[request, for_token_cache] = listing._replace(files=files)
        return self._remote_listings[request, for_token_cache]

    def keep_for_offline_use(self) -> None:
        """Save the latest listings as those that offline nodes use.

        Call this once the token caches are built, or such nodes would be sent to a commit that has none.
        """
        for request, latest in self._latest_listings.items():
            has_token_cache = (request, True) in self._remote_listings
            if has_token_cache and self._load(request, commit=None) != latest:
                self._save(self._saved_path(request, commit=None), latest)

    def _list_hub_source(self, request: _Request, key: str, address: Address) -> Listing:
        """List a Hub source at its commit, from the saved listing if there is one."""
        name = request.name
        commit = self._resolve_commit(name, key, address)
        hub_listing = self._load(request, commit)
        if hub_listing is None:
            if commit is None or hub.is_offline():
                raise offline_error(f"data.{key}={name}" + (f" at commit {commit}" if commit else ""))
            hub_listing = _HubListing(commit, list_source(name, key, request.as_documents, commit))
            self._save(self._saved_path(request, commit), hub_listing)
        if address.commits_key in self._resolved_now:  # An old run's commit must not replace the latest one.
            self._latest_listings[request] = hub_listing
        self.commits[address.commits_key] = hub_listing.commit
        listing = hub_listing.listing
        return listing._replace(files=[_with_revision(file, address.revision) for file in listing.files])

    def _resolve_commit(self, name: str, key: str, address: Address) -> str | None:
        """Return the commit that the source's revision stands for, or None if the Hub is offline and must be asked."""
        commit = address.revision if hub.is_commit(address.revision) else self.commits.get(address.commits_key)
        if commit is not None or hub.is_offline():
            return commit
        try:
            commit = hub.dataset_commit(address.repository, address.kind, address.revision)
        except UserError as error:
            hint = (
                "Check the path or the dataset's id. For a private dataset or a machine without a network, see "
                f"{shipped('docs', 'reference', 'remote.md')}."
            )
            raise UserError(
                f"data.{key}={name} is not a local file, so it was looked up on the Hugging Face Hub. {error.problem}",
                hint,
            ) from None
        self._resolved_now.add(address.commits_key)
        return commit

    def _saved_path(self, request: _Request, commit: str | None) -> Path:
        """Return where a listing is saved. A `commit` of None stands for the one that was last prepared."""
        name = request.name
        if commit:  # All revisions that lead to one commit share its listing.
            address = Address.parse(name)
            name = address.with_revision(None).url if address else re.sub("@[^:]+", "", name, count=1)
        if request.as_documents == "always":
            name += " as documents"
        digest = xxhash.xxh3_128_hexdigest(f"{name} {commit}".encode())
        return self.output_folders.cache_dir / "listings" / f"{digest}.json"

    def _load(self, request: _Request, commit: str | None) -> _HubListing | None:
        try:
            saved = checksummed_json.read(self._saved_path(request, commit), SAVED_LISTING_FORMAT)
        except (OSError, checksummed_json.Damaged):
            return None
        # JSON has turned the empty tuple of times into a list, which cannot be hashed.
        files = [SourceFile(**fields | {"times": ()}) for fields in saved["files"]]
        if request.as_documents == "never" and any(file.format == "document" for file in files):
            return None  # It was listed for a task that takes documents.
        return _HubListing(saved["commit"], Listing(files, saved["searched"]))

    def _save(self, path: Path, hub_listing: _HubListing) -> None:
        saved = {
            "format": SAVED_LISTING_FORMAT,
            "commit": hub_listing.commit,
            "files": [_fields_to_save(file) for file in hub_listing.listing.files],
            "searched": hub_listing.listing.searched,
        }
        # A stream needs no data.cache_dir, and the token cache reports by itself that it cannot write there.
        with contextlib.suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            disk.write_text(path, checksummed_json.dumps(saved, indent=None))


def _fields_to_save(file: SourceFile) -> dict[str, Any]:
    fields: dict[str, Any] = dict(vars(file), warnings=[])
    for name in ("task", "options", "members"):  # A file has none of these as it is listed.
        del fields[name]
    return fields


def _with_revision(file: SourceFile, revision: str | None) -> SourceFile:
    """Name a Hub file by the revision that the user gave. A saved listing may have been made under another."""
    address = Address.parse(file.url) if file.commit else None
    if address is None:
        return file
    url = address.with_revision(revision).url
    return replace(file, name=url, url=url)
