"""One file of a source, and its bytes, wherever it lies."""

import bz2
import gzip
import io
import lzma
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any, BinaryIO

from ulysft.data.sources.hub_files import Address, HubFile
from ulysft.data.sources.records import UNMARKED, Columns
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.redaction import without_credentials
from ulysft.remote.file_systems import open_file_system
from ulysft.remote.retry import retried

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

REMOTE_BLOCK = 2**23
# The parts of a query that give access, and choose no content: S3's, Google's, CloudFront's, Azure's, and common ones.
_SIGNING = re.compile(
    r"(x-\w+-[\w-]+|[\w-]*(signature|token|expires|expiry|credential|key-?(pair-)?id|accessid)|policy|sig|key|exp|hmac"
    r"|auth|nonce|s[etpvri]|spr|sk\w{1,3}|response-[\w-]+)=",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class SourceFile:
    name: str  # as the user wrote it
    url: str  # an absolute path, or an fsspec URL
    format: str
    size: int = 0
    stamp: str = ""  # changes when the content does
    split: int = UNMARKED
    compressed: bool = False
    encoding: str | None = None  # of text, as data.encoding gives it
    warnings: list[str] = field(default_factory=list, compare=False)  # what reading it has had to guess
    etag: str = ""  # a server's name for the content
    commit: str = field(default="", compare=False)  # at which a file on the hub is read
    index_size: int = 0  # of a Megatron file's .idx
    entry: int = field(default=0, compare=False)  # its source's place in data.train or data.eval
    # A local file's mtime and ctime, in nanoseconds. An edit can keep the mtime, but never the ctime.
    times: tuple[int, ...] = ()
    began_in_format_1: bool = False  # see `Config.began_in_format_1`

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def in_place(self) -> bool:
        """Its token ids can be read by row number, and need no copy."""
        return self.is_local and not self.compressed and self.format in ("arrow", "megatron", "mock")

    @property
    def is_text(self) -> bool:
        return self.format in ("json", "csv", "text")

    @property
    def index(self) -> "SourceFile":
        """A Megatron file's .idx."""
        name, url = (re.sub(r"\.bin(?=::|$)", ".idx", path, count=1) for path in (self.name, self.url))
        return replace(self, name=name, url=url, size=self.index_size)

    @property
    def place_of_content(self) -> str:
        """The URL without what changes while the content stays: a revision, a password or a signature."""
        if self.commit and (address := Address.of(self.url)):
            return address.at(None).url
        if not self.url.startswith(("http://", "https://")):
            return self.url
        path, _, query = without_credentials(self.url).partition("?")
        return "?".join(filter(None, [path, "&".join(one for one in query.split("&") if not _SIGNING.match(one))]))

    def place(self, line: int) -> str:
        """A record's name in messages, from its `line`."""
        return f"{self.name}:{line}" if line > 0 else f"{self.name}, record {-line}"

    def identity(self) -> list[Any]:
        optional = filter(None, [self.encoding, self.times])
        return [self.place_of_content, self.format, self.size, self.stamp, self.split, *optional]

    def require_unmodified(self) -> None:
        """For a file that is read in place, whose tokens were checked only when the store was made."""
        with suppress(OSError):  # A file that was removed stays readable where it is mapped.
            if self.times and os.stat(self.url).st_mtime_ns != self.times[0]:
                problem = f"{self.name} was modified during the run, which reads its tokens in place."
                raise UserError(problem, "Restore the file, and run the same command to resume.")

    def warn(self, text: str) -> None:
        """Once, however often the file is read."""
        if text not in self.warnings:
            self.warnings.append(text)
            logger.warning(text)


@dataclass(frozen=True)
class Reading:
    """What a reader is asked for: a file's records, from the one that it once found at `line` and `offset`."""

    file: SourceFile
    number: int
    columns: Columns
    line: int = 1
    offset: int = 0


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[BinaryIO]:
    """The file's content. Compression is known by the first bytes, whatever the name says."""
    with open_raw(file) as raw, nullcontext(raw) if file.format == "megatron" else unpacked(raw) as stream:
        yield stream


def open_raw(file: SourceFile) -> BinaryIO:
    return io.BufferedReader(io.FileIO(file.url) if file.is_local else _Remote(file), 2**16)


@contextmanager
def unpacked(stream: Any) -> Iterator[BinaryIO]:
    with ExitStack() as stack:
        magic = stream.peek(10)[:10]
        if magic.startswith(b"\x1f\x8b"):
            stream = stack.enter_context(gzip.open(stream))
        elif magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
            stream = stack.enter_context(bz2.open(stream))
        elif magic.startswith(b"\xfd7zXZ\x00"):
            stream = stack.enter_context(lzma.open(stream))
        elif magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
            long_window = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
            stream = stack.enter_context(zstd.open(stream, options=long_window))
        yield stream


class _Remote(io.RawIOBase):
    """After a network error it opens the file again, and continues at the same byte."""

    def __init__(self, file: SourceFile) -> None:
        self.file, self.at = file, 0
        self.handle: Any = None
        self.ranges = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.at = offset + (0, self.at, self.file.size)[whence]
        return self.at

    def readinto(self, buffer: Any) -> int:
        data = retried(lambda: self._read(len(buffer)), self.file.name)
        buffer[: len(data)] = data
        self.at += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        try:
            if self.handle is not None and not self.ranges and self.handle.tell() > self.at:
                self._let_go()
            if self.handle is None and self.file.commit and (address := Address.of(self.file.url)):
                self.handle = HubFile(address.at(self.file.commit), self.file.size, REMOTE_BLOCK)
            elif self.handle is None:
                system, path = open_file_system(self.file.url)
                self.handle = system.open(path, "rb", block_size=REMOTE_BLOCK if self.ranges else 0)
            if self.ranges and self.handle.tell() != self.at:
                self.handle.seek(self.at)
            while self.handle.tell() < self.at and self.handle.read(min(REMOTE_BLOCK, self.at - self.handle.tell())):
                pass
            data = self.handle.read(count)
            if count and not data and self.at < self.file.size:
                raise ConnectionError(f"it ended at byte {self.at:,} of {self.file.size:,}")
            return data
        except Exception as error:
            self._let_go()
            # A plain web server sends a file only from its beginning, which fsspec reports in this way.
            if isinstance(error, ValueError) and self.ranges and self.file.url.startswith("http"):
                self.ranges = False
                return self._read(count)
            raise

    def _let_go(self) -> None:
        handle, self.handle = self.handle, None
        with suppress(Exception):
            handle.close()

    def close(self) -> None:
        self._let_go()
        super().close()
