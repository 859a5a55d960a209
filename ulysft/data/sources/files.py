"""Describes one file of a source, local or remote, and what a reader is asked to read from it."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ulysft.config.data_settings import DataSettings
from ulysft.data.sources.columns import Columns
from ulysft.data.sources.hub_files import Address
from ulysft.data.sources.records import UNMARKED
from ulysft.data.sources.transform import Transform
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.redaction import without_credentials
from ulysft.tasks import Task

# These query parameters grant access and select no content: S3's, Google's, CloudFront's, Azure's, and common ones.
_SIGNING_PARAMETER = re.compile(
    r"(x-\w+-[\w-]+|[\w-]*(signature|token|expires|expiry|credential|key-?(pair-)?id|accessid)|policy|sig|key|exp|hmac"
    r"|auth|nonce|s[etpvri]|spr|sk\w{1,3}|response-[\w-]+)=",
    re.IGNORECASE,
)
# The extension of a Megatron file. In a chained fsspec URL it comes before the `::`.
_BIN_EXTENSION = re.compile(r"\.bin(?=::|$)")


class SourceOptions(NamedTuple):
    """How the records of one entry of data.train or data.eval are read. All files of the entry share this."""

    data: DataSettings  # The `data` section, with the entry's own settings in place of the general ones.
    columns: Columns  # This knows of the task's columns too, since a reader shortens the fields that nobody asks for.
    transform: Transform | None = None

    def identity(self) -> list[Any]:
        """Return the source's part of a token cache's key."""
        data = self.data
        transform = self.transform.digest if self.transform else None
        return [data.columns, sorted(self.columns.ignored), data.marker, data.prompt_marker, data.documents, transform]


DEFAULT_OPTIONS = SourceOptions(DataSettings(), Columns({}))


@dataclass(frozen=True)
class SourceFile:
    """One data file: where it is, how to read it, and which version of it was found.

    Saved Hub listings use the names of these fields as their keys (see `remote.py`).
    """

    name: str  # The name for messages, spelled as the user wrote it.
    url: str  # An absolute path or an fsspec URL.
    format: str
    size: int = 0
    stamp: str = ""  # Any text that changes when the content does.
    split: int = UNMARKED
    compressed: bool = False
    encoding: str | None = None  # The value of data.encoding.
    warnings: list[str] = field(default_factory=list, compare=False)  # What reading the file has warned of so far.
    etag: str = ""  # The server's identifier for the content.
    commit: str = field(default="", compare=False)  # The commit at which a file on the Hub is read.
    index_size: int = 0  # The size of a Megatron file's .idx.
    entry: int = field(default=0, compare=False)  # The position of the file's source in data.train or data.eval.
    # A local file's mtime and ctime, in nanoseconds. An edit can keep the mtime, but never the ctime.
    times: tuple[int, ...] = ()
    began_in_format_1: bool = False  # See `Config.began_in_format_1`.
    task: Task | None = field(default=None, compare=False)  # The task that makes the records of a `mock:N` source.
    options: SourceOptions = field(default=DEFAULT_OPTIONS, compare=False)
    # A file in the format "document" has its path inside its repository. The format "repository" joins such files.
    path_in_repository: str = ""
    members: tuple["SourceFile", ...] = field(default=(), compare=False)

    @property
    def columns(self) -> Columns:
        return self.options.columns

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def in_place(self) -> bool:
        """Whether token ids can be read from the file by row number, so that the token cache needs no copy."""
        is_mappable = self.is_local and not self.compressed and self.format in ("arrow", "megatron", "mock")
        return is_mappable and not self.options.transform and not self.columns.dotted_paths

    @property
    def has_fields(self) -> bool:
        """Whether the records have named fields, and are not just token ids."""
        return self.format not in ("mock", "megatron")

    @property
    def is_text(self) -> bool:
        return self.format in ("json", "csv") or self.is_document

    @property
    def is_document(self) -> bool:
        """Whether all of the file is one record."""
        return self.format == "text" or self.is_from_repository

    @property
    def is_from_repository(self) -> bool:
        """Whether data.documents has made a document of this file, or has joined several files into it."""
        return self.format in ("document", "repository")

    @property
    def megatron_index(self) -> "SourceFile":
        """The .idx file that belongs to this Megatron .bin file."""
        name = _BIN_EXTENSION.sub(".idx", self.name, count=1)
        url = _BIN_EXTENSION.sub(".idx", self.url, count=1)
        return replace(self, name=name, url=url, size=self.index_size)

    @property
    def stable_url(self) -> str:
        """The URL without the parts that can change while the content stays: a revision, a password or a signature."""
        address = Address.parse(self.url) if self.commit else None
        if address:
            return address.with_revision(None).url
        if not self.url.startswith(("http://", "https://")):
            return self.url
        path, _, query = without_credentials(self.url).partition("?")
        query = "&".join(parameter for parameter in query.split("&") if not _SIGNING_PARAMETER.match(parameter))
        return f"{path}?{query}" if query else path

    def record_location(self, line: int) -> str:
        """Return how messages name the record whose `Record.line` is `line`."""
        if self.format == "repository":  # Its files are numbered as lines are, and the joined document follows them.
            return self.members[line - 1].name if line <= len(self.members) else self.name
        return f"{self.name}:{line}" if line > 0 else f"{self.name}, record {-line}"

    def identity(self) -> list[Any]:
        """Return the file's part of a token cache's key."""
        identity: list[Any] = [self.stable_url, self.format, self.size, self.stamp, self.split]
        if self.encoding:
            identity.append(self.encoding)
        if self.times:
            identity.append(self.times)
        if self.path_in_repository:
            identity.append(self.path_in_repository)
        identity += [member.identity() for member in self.members]
        return identity

    def require_unmodified(self) -> None:
        """Refuse a file that is read in place and has changed: its tokens were checked only for the token cache."""
        if not self.times:
            return
        try:
            mtime = os.stat(self.url).st_mtime_ns
        except OSError:
            return  # A file that was removed stays readable where it is mapped.
        if mtime != self.times[0]:
            problem = f"{self.name} was modified during the run, but the run reads its tokens directly from that file."
            raise UserError(problem, "Restore the file, and run the same command to resume.")

    def warn(self, text: str) -> None:
        """Log a warning about the file once, however often the file is read."""
        if text not in self.warnings:
            self.warnings.append(text)
            logger.warning(text)


@dataclass(frozen=True)
class Reading:
    """A request to a reader: yield a file's records, from the one that it earlier gave this `line` and `offset`."""

    file: SourceFile
    file_index: int  # The position of the file among those of its split, which becomes `Record.file`.
    line: int = 1
    offset: int = 0

    @property
    def columns(self) -> Columns:
        return self.file.columns


def with_changed_columns(files: list[SourceFile], change: Callable[[Columns], Columns]) -> list[SourceFile]:
    """Return the files with `change` applied to their `Columns`. Files that shared their options still do."""
    old_options = {id(file.options): file.options for file in files}
    new_options = {key: options._replace(columns=change(options.columns)) for key, options in old_options.items()}
    return [replace(file, options=new_options[id(file.options)]) for file in files]
