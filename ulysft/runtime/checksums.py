"""Computes the checksums of large files, and caches them on disk so that a restart does not read a 140 GB model again.

A checksum is cached with the file's size, mtime and ctime. Any write changes the ctime, which cannot be set back.
"""

import contextlib
import hashlib
import os
import re
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from ulysft.errors import UserError
from ulysft.log import logger, waiting_for
from ulysft.runtime import checksummed_json
from ulysft.units import GIB, format_size

# The checksums of smaller files are not cached, since those are quick to read again.
MIN_CACHED_BYTES = 2**24
# Nor are those of a file that has changed within this many seconds. File systems round their times, so a second write
# this soon after the first could leave the same ctime.
SETTLING_SECONDS = 2.0

_CACHE_FORMAT = 1
_CHUNK_BYTES = 2**24
_THREADS = 8


class Checksums(NamedTuple):
    sha256: str
    crc32: int


def sha256_of_files(files: list[Path]) -> list[str]:
    """Return each file's SHA-256. A file in the hub's cache is not read, because the hub names it by that hash."""
    from_names = {file: _sha256_from_hub_cache(file) for file in files}
    other_files = [file for file in files if not from_names[file]]
    computed = dict(zip(other_files, checksums_of_files(other_files), strict=True))
    return [from_names[file] or computed[file].sha256 for file in files]


def checksums_of_files(files: list[Path]) -> list[Checksums]:
    """Return each file's checksums. The files whose checksums are not cached are read in parallel."""
    try:
        cached = {file: _read_cached(file) for file in files}
        to_read = [file for file in files if cached[file] is None]
        size = sum(file.stat().st_size for file in to_read)
        if size >= GIB:
            logger.info(
                f"Computing the checksums of {format_size(size)} of files in {to_read[0].parent}. "
                "They are cached for later runs."
            )
        with ThreadPoolExecutor(_THREADS) as pool, waiting_for("the checksums of the weights"):
            computed = dict(zip(to_read, pool.map(_compute_checksums, to_read), strict=True))
    except OSError as error:
        raise UserError(
            f"Cannot read {error.filename}: {error.strerror}.", "Check that the file exists and is readable."
        ) from None
    return [cached[file] or computed[file] for file in files]


def _sha256_from_hub_cache(file: Path) -> str | None:
    blob = file.resolve()
    is_hub_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
    return blob.name if is_hub_blob else None


def _compute_checksums(file: Path) -> Checksums:
    """Read a file for its checksums, and cache them if that is safe and worthwhile."""
    file_version = _file_version(file)  # This is taken first, so that a write during the read invalidates the entry.
    is_settled = time.time() - file.stat().st_ctime > SETTLING_SECONDS
    sha256 = hashlib.sha256()
    crc32 = 0
    with file.open("rb") as stream:
        while chunk := stream.read(_CHUNK_BYTES):
            sha256.update(chunk)
            crc32 = zlib.crc32(chunk, crc32)
    checksums = Checksums(sha256.hexdigest(), crc32)
    if is_settled and file.stat().st_size >= MIN_CACHED_BYTES:
        _write_cached(file, file_version, checksums)
    return checksums


def _write_cached(file: Path, file_version: list[int], checksums: Checksums) -> None:
    entry = {"format": _CACHE_FORMAT, "version": file_version, "checksums": checksums}
    with contextlib.suppress(OSError):  # With a read-only cache, the file is read at each start.
        entry_path = _cache_entry_path(file)
        entry_path.parent.mkdir(parents=True, exist_ok=True)
        # If two jobs write at once, the entry's own checksum shows it, and the file is read again.
        entry_path.write_text(checksummed_json.dumps(entry))


def _read_cached(file: Path) -> Checksums | None:
    try:
        entry = checksummed_json.read(_cache_entry_path(file), _CACHE_FORMAT)
    except (OSError, checksummed_json.Damaged, UserError):
        return None
    return Checksums(*entry["checksums"]) if entry["version"] == _file_version(file) else None


def _file_version(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _cache_entry_path(file: Path) -> Path:
    from huggingface_hub import constants

    path_hash = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:32]
    return Path(constants.HF_HOME, "ulysft", "checksums", f"{path_hash}.json")
