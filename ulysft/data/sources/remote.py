"""What remote sources hold. One rank asks for the whole job, and a hub set's answer is kept for nodes that cannot."""

import contextlib
import re
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

import xxhash

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import Address, needs_the_hub
from ulysft.data.sources.listing import Listing, Source, hub_address
from ulysft.data.sources.selection import OwnFolders
from ulysft.data.sources.splits import held_out
from ulysft.data.sources.versions import with_checksum
from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.runtime import checksummed_json, disk

FORMAT = 1


@dataclass
class Listings:
    own: OwnFolders
    commits: hub.Commits = field(default_factory=dict)  # those that a resumed run began with, and any asked for since
    _remote: dict[tuple[str, bool], Listing] = field(default_factory=dict)
    _asked: set[str] = field(default_factory=set)  # the keys of `commits` that the hub has just answered
    _newest: dict[str, tuple[str, Listing]] = field(default_factory=dict)

    def of(self, name: str, key: str, *, stored: bool) -> Listing:
        """`key` is train or eval. Each node lists its own disks: their files have times of their own."""
        if not is_remote(name):
            return Source(name, key, own=self.own).listing()
        if (name, stored) not in self._remote:
            address = hub_address(name)
            files, searched = self._on_the_hub(name, key, address) if address else Source(name, key).listing()
            to_store = set(files) if stored else held_out(files)  # a stream's evaluation files are stored too
            files = [with_checksum(file) if file in to_store else file for file in files]
            self._remote[name, stored] = Listing(files, searched)
        return self._remote[name, stored]

    def keep_for_offline_use(self) -> None:
        """Once the stores are made: a listing alone would send offline nodes to a commit that has none."""
        for name, (commit, listing) in self._newest.items():
            if (name, True) in self._remote and self._read(name, None) != (commit, listing):
                self._write(name, None, commit, listing)

    def _on_the_hub(self, name: str, key: str, address: Address) -> Listing:
        commit = address.revision if hub.is_commit(address.revision) else self.commits.get(address.key)
        if commit is None and not hub.is_offline():
            try:
                commit = hub.dataset_commit(address.repository, address.kind, address.revision)
            except UserError as error:
                hint = (
                    "Check the path, or the id and its revision; for a private set run `hf auth login`. Without a "
                    "network, HF_HUB_OFFLINE=1 uses what `ulysft prepare` has stored."
                )
                raise UserError(f"data.{key}={name} is no file here. {error.problem}", hint) from None
            self._asked.add(address.key)
        if (found := self._read(name, commit)) is None:
            if commit is None or hub.is_offline():
                raise needs_the_hub(f"data.{key}={name}" + (f" at commit {commit}" if commit else ""))
            self._write(name, commit, *(found := (commit, Source(name, key, commit).listing())))
        if address.key in self._asked:  # and not an old run's commit
            self._newest[name] = found
        self.commits[address.key], (files, searched) = found
        return Listing([_as_asked(file, address.revision) for file in files], searched)

    def _path(self, name: str, at: str | None) -> Path:
        """`at` is a commit, or None for the one that was last prepared."""
        if at:  # however that commit was asked for
            name = address.at(None).url if (address := Address.of(name)) else re.sub("@[^:]+", "", name, count=1)
        return self.own.cache_dir / "listings" / f"{xxhash.xxh3_128_hexdigest(f'{name} {at}'.encode())}.json"

    def _read(self, name: str, at: str | None) -> tuple[str, Listing] | None:
        try:
            saved = checksummed_json.read(self._path(name, at), FORMAT)
        except (OSError, checksummed_json.Damaged):
            return None
        return saved["commit"], Listing(
            [SourceFile(**file | {"times": ()}) for file in saved["files"]], saved["searched"]
        )

    def _write(self, name: str, at: str | None, commit: str, listing: Listing) -> None:
        files = [asdict(replace(file, warnings=[])) for file in listing.files]
        saved = {"format": FORMAT, "commit": commit, "files": files, "searched": listing.searched}
        with contextlib.suppress(OSError):  # a stream needs no cache, and a store says so itself
            (path := self._path(name, at)).parent.mkdir(parents=True, exist_ok=True)
            disk.write_text(path, checksummed_json.dumps(saved, indent=None))


def _as_asked(file: SourceFile, revision: str | None) -> SourceFile:
    address = Address.of(file.url) if file.commit else None
    return replace(file, name=address.at(revision).url, url=address.at(revision).url) if address else file


def is_remote(name: str) -> bool:
    return ("://" in name and not name.startswith(("file://", "local://"))) or hub_address(name) is not None
