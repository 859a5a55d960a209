"""Tells whether a file still has the content that it had, where neither a token cache nor a server vouches for it."""

import os
import re
from dataclasses import replace
from typing import NamedTuple, Self

import xxhash

from ulysft.data.sources.byte_streams import open_raw
from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.readers import reporting_read_errors
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.units import format_count

# A stream's files are read for their checksums at each start, up to this many bytes. Later files go by their mtimes.
CHECKSUM_BYTES = 2**30
_READ_BYTES = 2**23
# A stamp holds size:mtime for each part of a file. Any copy that keeps times keeps at least their whole seconds.
_WHOLE_SECONDS_IN_STAMP = re.compile(r"\d+:(\d+)\.\d+")


class _Version(NamedTuple):
    """A file's version, which a run's record stores as `kind=value`. Only values of one kind can be compared."""

    kind: str  # "checksum", or else "etag-" or "time-" and a hash of the file's location.
    value: str

    @classmethod
    def parse(cls, text: str) -> Self:
        kind, _, value = text.partition("=")
        return cls(kind, value)

    @property
    def is_time(self) -> bool:
        return self.kind.startswith("time")


def with_checksum(file: SourceFile) -> SourceFile:
    """Make a checksum the stamp of a remote file that has no reliable version for the token cache's key.

    A web server's size and date, if it gives one, can stay the same after an edit.
    """
    is_on_web_server = file.url.startswith(("http://", "https://"))
    if file.etag or file.is_local or (file.stamp and not is_on_web_server):
        return file
    if file.size > CHECKSUM_BYTES:
        logger.info(
            f"The server sends no ETag for {file.name}, so the file is downloaded at each start to check for changes. "
            "Use a local copy to avoid that."
        )
    return replace(file, stamp=_checksum(file))


def stream_file_versions(files: list[SourceFile]) -> list[str]:
    """Return the version of each streamed file as `kind=value`, for `require_unchanged` to compare at a resume."""
    versions = []
    checksum_budget = CHECKSUM_BYTES
    for file in files:
        location_hash = xxhash.xxh32_hexdigest(file.stable_url.encode(errors="surrogateescape"))
        is_size_known = file.size > 0 or file.is_local  # A web server may not say how long a file is.
        if file.etag or file.format == "mock":
            versions.append(f"etag-{location_hash}={file.etag}")
        elif is_size_known and file.size <= checksum_budget:
            checksum_budget -= file.size
            versions.append(f"checksum={_checksum(file)}")
        else:
            mtimes = _WHOLE_SECONDS_IN_STAMP.findall(file.stamp) or [file.stamp]
            if file.members:  # A repository may have any number of files.
                mtimes = [xxhash.xxh3_64_hexdigest(" ".join(mtimes).encode())]
            versions.append(f"time-{location_hash}={' '.join(mtimes)}")
    return versions


def require_unchanged(files: list[SourceFile], before: list[str], now: list[str], problem: str) -> None:
    """Refuse files whose versions have changed, with a message that begins with `problem`.

    A file whose two versions cannot be compared, because it has moved, only gets a warning.
    """
    changed: list[tuple[SourceFile, _Version]] = []
    moved: list[SourceFile] = []
    for file, old, new in zip(files, map(_Version.parse, before), map(_Version.parse, now), strict=True):
        if old.value == new.value:
            continue
        # A copy in another place can keep a file's time, but not its ETag.
        if old.kind == new.kind or (old.is_time and new.is_time):
            changed.append((file, old))
        else:
            moved.append(file)
    if changed:
        file, old = changed[0]
        others = f" (as well as {format_count(len(changed) - 1, 'other file')})" if len(changed) > 1 else ""
        hint = "Restore the original data to resume, or set a different output_dir to start a new run."
        if old.is_time and file.is_local and not file.members:
            mtime = old.value.split()[0]
            hint += (
                " The file is compared by its modification time. If it was only copied, restore that time with `touch "
                f"-d @{mtime}`."
            )
        raise UserError(f"{problem}: {file.name}{others} has changed since the run began.", hint)
    if moved:
        logger.warning(f"{moved[0].name} has moved since the run began, so only its size could be checked for changes.")


def _checksum(file: SourceFile) -> str:
    """Hash a file's stored bytes, and those of its index if it has one. For a repository, hash all its files."""
    parts = [file, file.megatron_index] if file.format == "megatron" else file.members or [file]
    digest = xxhash.xxh3_64()
    with reporting_read_errors(file):
        for part in parts:
            digest.update(os.fsencode(part.path_in_repository))
            with open_raw(part) as stream:
                while block := stream.read(_READ_BYTES):
                    digest.update(block)
    return digest.hexdigest()
