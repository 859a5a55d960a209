"""What remote sources hold. One rank asks for the whole job, and a hub set's answer is kept for nodes that cannot."""

import contextlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

import xxhash

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import needs_the_hub
from ulysft.data.sources.listing import Listing, Source, hub_address
from ulysft.data.sources.versions import with_checksum
from ulysft.errors import UserError
from ulysft.remote import hub
from ulysft.runtime import disk, sealed

FORMAT = 1


@dataclass
class Listings:
    cache: Path  # data.cache_dir
    commits: hub.Commits = field(default_factory=dict)  # those that a resumed run began with, and any asked for since
    _remote: dict[tuple[str, bool], Listing] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._resumed = set(self.commits)  # an old run's commit is not the last that was seen

    def of(self, name: str, key: str, *, stored: bool) -> Listing:
        """`key` is train or eval. Each node lists its own disks: their files have times of their own."""
        if not is_remote(name):
            return Source(name, key).listing()
        if (name, stored) not in self._remote:
            files, searched = self._on_the_hub(name, key) if hub_address(name) else Source(name, key).listing()
            self._remote[name, stored] = Listing([*map(with_checksum, files)] if stored else files, searched)
        return self._remote[name, stored]

    def _on_the_hub(self, name: str, key: str) -> Listing:
        address = hub_address(name)
        assert address is not None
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
        if (listing := self._read(name, commit)) is None:
            if hub.is_offline():
                raise needs_the_hub(f"data.{key}={name}" + (f" at commit {commit}" if commit else ""))
            self._write(name, commit, listing := Source(name, key, commit).listing())
        if not hub.is_offline() and address.key not in self._resumed:
            self._write(name, None, listing)
        self.commits[address.key] = listing.files[0].commit
        return listing

    def _path(self, name: str, commit: str | None) -> Path:
        """With no commit, that of the last listing."""
        return self.cache / "listings" / f"{xxhash.xxh3_128_hexdigest(f'{name} {commit}'.encode())}.json"

    def _read(self, name: str, commit: str | None) -> Listing | None:
        try:
            saved = sealed.read(self._path(name, commit), FORMAT)
        except (OSError, sealed.Damaged):
            return None
        return Listing([SourceFile(**file) for file in saved["files"]], saved["searched"])

    def _write(self, name: str, commit: str | None, listing: Listing) -> None:
        saved = {"format": FORMAT, "files": [asdict(file) for file in listing.files], "searched": listing.searched}
        with contextlib.suppress(OSError):  # a stream needs no cache, and a store says so itself
            (path := self._path(name, commit)).parent.mkdir(parents=True, exist_ok=True)
            disk.write_text(path, sealed.dumps(saved, indent=None))


def is_remote(name: str) -> bool:
    return ("://" in name and not name.startswith(("file://", "local://"))) or hub_address(name) is not None
