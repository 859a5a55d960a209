"""The checksums of large files, remembered on disk so that a restart does not read a 140 GB model again.

A checksum is remembered with the file's size, mtime and ctime. Any write changes the ctime, which cannot be set back.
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

FORMAT = 1
# Smaller files are quick to read again.
REMEMBERED_BYTES = 2**24
# File systems round their times, so a second write this soon after the first could leave the same ctime.
SETTLING_SECONDS = 2.0
_THREADS = 8


class Checksums(NamedTuple):
    sha256: str
    crc32: int


def sha256_of_files(files: list[Path]) -> list[str]:
    """A file in the hub's cache is not read, because the hub names it by its SHA-256."""
    named = {file: _name_in_hub_cache(file) for file in files}
    others = [file for file in files if not named[file]]
    computed = dict(zip(others, checksums_of_files(others), strict=True))
    return [named[file] or computed[file].sha256 for file in files]


def checksums_of_files(files: list[Path]) -> list[Checksums]:
    try:
        known = {file: _remembered(file) for file in files}
        unknown = [file for file in files if known[file] is None]
        size = sum(file.stat().st_size for file in unknown)
        if size >= GIB:
            logger.info(f"Reading {format_size(size)} in {unknown[0].parent} for its checksums. Later starts will not.")
        with ThreadPoolExecutor(_THREADS) as threads, waiting_for("the checksums of the weights"):
            computed = dict(zip(unknown, threads.map(_compute, unknown), strict=True))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.", "Fix that, and run again.") from None
    return [known[file] or computed[file] for file in files]


def _name_in_hub_cache(file: Path) -> str | None:
    blob = file.resolve()
    return blob.name if blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name) else None


def _compute(file: Path) -> Checksums:
    version, sha256, crc32 = _version(file), hashlib.sha256(), 0
    is_settled = time.time() - file.stat().st_ctime > SETTLING_SECONDS
    with file.open("rb") as opened:
        while chunk := opened.read(2**24):
            sha256.update(chunk)
            crc32 = zlib.crc32(chunk, crc32)
    checksums = Checksums(sha256.hexdigest(), crc32)
    if is_settled and file.stat().st_size >= REMEMBERED_BYTES:
        with contextlib.suppress(OSError):  # With a read-only cache, the file is read at each start.
            entry = _entry(file)
            entry.parent.mkdir(parents=True, exist_ok=True)
            # If two jobs write at once, the entry's own checksum shows it, and the file is read again.
            entry.write_text(checksummed_json.dumps({"format": FORMAT, "version": version, "checksums": checksums}))
    return checksums


def _remembered(file: Path) -> Checksums | None:
    try:
        entry = checksummed_json.read(_entry(file), FORMAT)
    except (OSError, checksummed_json.Damaged, UserError):
        return None
    return Checksums(*entry["checksums"]) if entry["version"] == _version(file) else None


def _version(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _entry(file: Path) -> Path:
    from huggingface_hub import constants

    name = hashlib.sha256(os.fsencode(file.resolve())).hexdigest()[:32]
    return Path(constants.HF_HOME, "ulysft", "checksums", f"{name}.json")
