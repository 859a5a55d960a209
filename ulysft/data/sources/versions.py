"""Tells whether a file still has its content, where no store stands for it and no server's word does."""

import re
from collections.abc import Iterator
from dataclasses import replace

import xxhash

from ulysft.data.sources.files import SourceFile, open_raw
from ulysft.data.sources.readers import naming_faults
from ulysft.errors import UserError
from ulysft.log import logger

# A stream's files are read for their checksums at each start, up to so many bytes. Those beyond go by their times.
CHECKSUM_BYTES = 2**30


def checksum(file: SourceFile) -> str:
    digest = xxhash.xxh3_64()
    with naming_faults(file):
        for part in (file, *([file.index] if file.format == "megatron" else [])):
            with open_raw(part) as raw:
                while chunk := raw.read(2**23):
                    digest.update(chunk)
    return digest.hexdigest()


def with_checksum(file: SourceFile) -> SourceFile:
    """For a store's name. A web server's size and date, if it gives one, can outlast an edit."""
    if file.etag or file.is_local or (file.stamp and not file.url.startswith(("http://", "https://"))):
        return file
    if file.size > CHECKSUM_BYTES:
        logger.info(f"{file.name} has no ETag, so it is read at each start. A local copy would not be.")
    return replace(file, stamp=checksum(file))


def of_stream(files: list[SourceFile]) -> list[str]:
    """For each file, `kind=value`. Values of one kind can be compared."""

    def each() -> Iterator[str]:
        left = CHECKSUM_BYTES
        for file in files:
            place = xxhash.xxh32_hexdigest(file.place_of_content.encode(errors="surrogateescape"))
            if file.etag or file.format == "mock":
                yield f"etag-{place}={file.etag}"
            elif file.size <= left and (file.size or file.is_local):  # a web server may not say how long it is
                left -= file.size
                yield f"checksum={checksum(file)}"
            else:  # whole seconds, which any copy that keeps times keeps
                yield f"time-{place}=" + " ".join(re.findall(r"\d+:(\d+)\.\d+", file.stamp) or [file.stamp])

    return list(each())


def require_unchanged(files: list[SourceFile], before: list[str], now: list[str], problem: str) -> None:
    changed, unknown = [], []
    for file, old, new in zip(files, before, now, strict=True):
        (kind, _, value), (new_kind, _, new_value) = old.partition("="), new.partition("=")
        if value == new_value:
            continue
        # A copy can keep a file's time, but not its ETag.
        if kind == new_kind or (kind.startswith("time") and new_kind.startswith("time")):
            changed.append((file, kind, value))
        else:
            unknown.append(file)
    if changed:
        (file, kind, value), more = changed[0], f", like {len(changed) - 1:,} more files," * (len(changed) > 1)
        hint = "Undo that, or set another output_dir."
        if kind.startswith("time") and file.is_local:
            hint += (
                f" It is known by its time: if it was only copied, set that back with `touch -d @{value.split()[0]}`."
            )
        raise UserError(f"{problem}: {file.name}{more} has changed since the run began.", hint)
    if unknown:
        logger.warning(f"{unknown[0].name} has moved since the run began, so only its size could be compared.")
