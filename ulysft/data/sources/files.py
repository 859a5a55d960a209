"""One file of a source, and its bytes, wherever it lies."""

import bz2
import gzip
import io
import lzma
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, BinaryIO, TypeVar

from tenacity import Retrying, retry_if_exception, stop_after_attempt, wait_exponential

from ulysft.data.sources.records import UNMARKED, Columns
from ulysft.errors import UserError, brief
from ulysft.log import logger

Result = TypeVar("Result")

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

# A run in progress sits out a longer outage, two minutes, than someone who has just typed a URL.
READ_TRIES, LIST_TRIES, FIRST_PAUSE = 10, 3, 0.25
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
    encoding: str | None = None  # of text, as data.encoding gives it
    warnings: list[str] = field(default_factory=list, compare=False)  # what reading it has had to guess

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

    def place(self, line: int) -> str:
        """A record's name in messages, from its `line`."""
        return f"{self.name}:{line}" if line > 0 else f"{self.name}, record {-line}"

    def identity(self) -> list[Any]:
        return [self.url, self.format, self.size, self.stamp, self.split, *filter(None, [self.encoding])]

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


def without_queries(text: str) -> str:
    """A signed URL's query is a secret, and messages end up in logs."""
    return re.sub(r"(https?://[^\s?]*)\?\S*?(?=[:.]?(\s|$))", r"\1", text)


def retried(attempt: Callable[[], Result], name: str, tries: int) -> Result:
    def may_pass(error: BaseException) -> bool:
        lasting = isinstance(error, _LASTING) or "Credentials" in type(error).__name__
        return isinstance(error, Exception) and not lasting

    pauses, limit = wait_exponential(FIRST_PAUSE, max=60), stop_after_attempt(tries)
    try:
        return Retrying(retry=retry_if_exception(may_pass), wait=pauses, stop=limit, reraise=True)(attempt)
    except UserError:
        raise
    except Exception as error:  # each file system's client has errors of its own
        hint = "Check the address, your access to it and the network."
        if isinstance(error, ImportError):
            hint = "Install the package that it names; for S3, `pip install s3fs`."
        raise UserError(without_queries(f"Cannot read {name}: {brief(error)}"), hint) from None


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
        data = retried(lambda: self._read(len(buffer)), self.file.name, READ_TRIES)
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
