"""Opens a source file as a stream of bytes, whether it is local or remote, compressed or not."""

import bz2
import gzip
import io
import lzma
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any, BinaryIO

from ulysft.data.sources.files import SourceFile
from ulysft.data.sources.hub_files import Address, HubFile
from ulysft.remote.file_systems import open_file_system
from ulysft.remote.retry import call_with_retries

zstd = import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

BUFFER_BYTES = 2**16
REMOTE_BLOCK_BYTES = 2**23


@contextmanager
def open_bytes(file: SourceFile) -> Iterator[BinaryIO]:
    """Open the file's content, decompressing it if necessary."""
    with open_raw(file) as raw:
        if file.format == "megatron":  # Token ids can begin with any bytes, even those of a compressed file.
            yield raw
        else:
            with decompressed(raw) as stream:
                yield stream


def open_raw(file: SourceFile) -> BinaryIO:
    """Open the file's bytes as they are stored."""
    unbuffered = io.FileIO(file.url) if file.is_local else _RemoteStream(file)
    return io.BufferedReader(unbuffered, BUFFER_BYTES)


def decompressed(stream: Any) -> AbstractContextManager[Any]:
    """Wrap a buffered stream in the decompressor that its first bytes call for, whatever the file's name says."""
    magic = stream.peek(10)[:10]
    if magic.startswith(b"\x1f\x8b"):
        return gzip.open(stream)
    if magic.startswith(b"BZh") and magic[4:] == b"1AY&SY":
        return bz2.open(stream)
    if magic.startswith(b"\xfd7zXZ\x00"):
        return lzma.open(stream)
    if magic.startswith((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")):
        long_window = {zstd.DecompressionParameter.window_log_max: 31}  # `zstd --long=31` writes such files.
        return zstd.open(stream, options=long_window)
    return nullcontext(stream)


class _RemoteStream(io.RawIOBase):
    """Reads a remote file. After a network error it opens the file again, and continues at the same byte."""

    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._position = 0
        self._handle: Any = None
        self._supports_ranges = True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = call_with_retries(lambda: self._read(len(buffer)), self._file.name)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def close(self) -> None:
        self._close_handle()
        super().close()

    def _read(self, count: int) -> bytes:
        """Make one attempt to read at the current position. After a failure, the next attempt connects again."""
        try:
            self._move_handle_to_position()
            data = self._handle.read(count)
            if count and not data and self._position < self._file.size:
                raise ConnectionError(f"the download ended at byte {self._position:,} of {self._file.size:,}")
            return data
        except Exception as error:
            self._close_handle()
            # A plain web server sends a file only from its beginning, which fsspec reports as a ValueError.
            if isinstance(error, ValueError) and self._supports_ranges and self._file.url.startswith("http"):
                self._supports_ranges = False
                return self._read(count)
            raise

    def _move_handle_to_position(self) -> None:
        """Seek to the current position or, on a server without range requests, read up to it."""
        if self._handle is not None and not self._supports_ranges and self._handle.tell() > self._position:
            self._close_handle()
        if self._handle is None:
            self._handle = self._open_handle()
        if self._supports_ranges and self._handle.tell() != self._position:
            self._handle.seek(self._position)
        while self._handle.tell() < self._position:
            if not self._handle.read(min(REMOTE_BLOCK_BYTES, self._position - self._handle.tell())):
                break

    def _open_handle(self) -> Any:
        file = self._file
        address = Address.parse(file.url) if file.commit else None
        if address:
            return HubFile(address.with_revision(file.commit), file.size, REMOTE_BLOCK_BYTES)
        file_system, path = open_file_system(file.url)
        return file_system.open(path, "rb", block_size=REMOTE_BLOCK_BYTES if self._supports_ranges else 0)

    def _close_handle(self) -> None:
        handle = self._handle
        self._handle = None
        if handle is not None:
            with suppress(Exception):  # A broken connection may fail to close as well.
                handle.close()
