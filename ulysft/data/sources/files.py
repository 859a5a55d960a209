"""One file of a source, and its bytes, wherever it lies."""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import re
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO, TypeVar

from ulysft.data.sources.records import UNMARKED, Columns
from ulysft.errors import UserError

Result = TypeVar("Result")

# Seconds before each new try. A run in progress sits out a longer outage than someone who has just typed a URL.
READ_PAUSES = (0.25, 1, 2, 4, 8, 15, 30, 60)
LIST_PAUSES = (0.25, 1)
REMOTE_BLOCK = 2**23
_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, ImportError, ValueError)


@dataclass(frozen=True)
class SourceFile:
    name: str  # as the user wrote it
    url: str  # an absolute path, or an fsspec URL
    format: str
    size: int = 0
    stamp: str = ""  # changes when the content does
    split: int = UNMARKED
    compressed: bool = False

    @property
    def is_local(self) -> bool:
        return "://" not in self.url

    @property
    def in_place(self) -> bool:
        """Its token ids can be read by row number, and need no copy."""
        return self.is_local and not self.compressed and self.format in ("arrow", "megatron", "mock")

    @property
    def is_plain_text(self) -> bool:
        return self.format in ("json", "csv", "text") and not self.compressed

    def identity(self) -> list[Any]:
        return [self.url, self.format, self.size, self.stamp, self.split]


@dataclass(frozen=True)
class Reading:
    """What a reader is asked for: a file's records, from the one that it once found at `line` and `offset`."""

    file: SourceFile
    number: int
    columns: Columns
    line: int = 1
    offset: int = 0


def without_queries(text: str) -> str:
    """A signed URL's query is a secret, and messages end up in logs."""
    return re.sub(r"(https?://[^\s?]*)\?\S*?(?=[:.]?(\s|$))", r"\1", text)


def retried(attempt: Callable[[], Result], name: str, pauses: tuple[float, ...]) -> Result:
    left = iter(pauses)
    while True:
        try:
            return attempt()
        except UserError:
            raise
        except Exception as error:  # each file system's client has errors of its own
            lasting = isinstance(error, _LASTING) or "Credentials" in type(error).__name__
            if lasting or (pause := next(left, None)) is None:
                mend = "Check the address, your access to it and the network."
                if isinstance(error, ImportError):
                    mend = "Install the package that it names; for S3, `pip install s3fs`."
                reason = " ".join(str(error).split())[:300].rstrip(".")
                raise UserError(
                    without_queries(f"Cannot read {name}: {type(error).__name__}: {reason}. {mend}")
                ) from None
            time.sleep(pause)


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
            stream = stack.enter_context(io.BufferedReader(_Zstd(stream), 2**16))
        yield stream


class _Remote(io.RawIOBase):
    """After a network error it opens the file again, and goes on at the same byte."""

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
        data = retried(lambda: self._read(len(buffer)), self.file.name, READ_PAUSES)
        buffer[: len(data)] = data
        self.at += len(data)
        return len(data)

    def _read(self, count: int) -> bytes:
        import fsspec

        try:
            if self.handle is not None and not self.ranges and self.handle.tell() > self.at:
                self._let_go()
            if self.handle is None:
                system, path = fsspec.url_to_fs(self.file.url)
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


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that is cut short for a whole one."""

    def __init__(self, source: BinaryIO) -> None:
        import zstandard

        self.source, self.library = source, zstandard.ZstdDecompressor(max_window_size=2**31)
        self.frame: Any = None
        self.unread, self.ready = b"", memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self.ready:
            # In small steps: a kilobyte can unpack to 32 MB.
            packed, self.unread = self.unread or self.source.read(2**11), b""
            if not packed:
                if self.frame is not None:
                    raise EOFError("the compressed data ends early")
                return 0
            self.frame = self.frame or self.library.decompressobj()
            self.ready = memoryview(self.frame.decompress(packed))
            if self.frame.eof:
                self.frame, self.unread = None, self.frame.unused_data
        count = min(len(buffer), len(self.ready))
        buffer[:count], self.ready = self.ready[:count], self.ready[count:]
        return count
