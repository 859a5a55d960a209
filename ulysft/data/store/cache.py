"""Folders that are built once, by whoever asks first, and are whole or absent."""

import json
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from ulysft.errors import UserError
from ulysft.log import logger

# Raise it with any change to the files' layout, or to the rows that the same examples give.
FORMAT = 1


def cache_root(setting: str | None) -> Path:
    from huggingface_hub.constants import HF_HOME

    return Path(setting or Path(HF_HOME) / "ulysft").absolute()


def key_of(*identity: Any) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps([FORMAT, identity], sort_keys=True, default=str).encode())


def built(folder: Path, build: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
    """What `build` returned when it filled `folder`, now or earlier."""
    if (meta := _read_meta(folder)) is not None:
        return meta
    partial, lock = folder.with_suffix(".partial"), FileLock(folder.with_suffix(".lock"))
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1)
        except Timeout:
            logger.info(f"Waiting for another job that is preparing {folder}")
            lock.acquire()
        try:
            if (meta := _read_meta(folder)) is None:
                for stale in (partial, folder):
                    shutil.rmtree(stale, ignore_errors=True)
                partial.mkdir()
                meta = _commit(partial, build(partial))
                partial.rename(folder)
            return meta
        finally:
            shutil.rmtree(partial, ignore_errors=True)
            lock.release()
    except OSError as error:
        hint = "Set data.cache_dir to a folder with room that you can write to."
        raise UserError(f"Cannot write the store {folder}: {error.strerror or error}.", hint) from None


def mapped(path: Path, dtype: Any, *, writable: bool = False) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    # As a plain array: slicing the memmap subclass costs ten times as much.
    return np.asarray(np.memmap(path, dtype, "r+" if writable else "r"))


def _commit(folder: Path, meta: dict[str, Any]) -> dict[str, Any]:
    meta = {"format": FORMAT, **meta, "sizes": {path.name: path.stat().st_size for path in folder.iterdir()}}
    (folder / "meta.json").write_text(json.dumps(meta, indent=1))
    # After a power cut, a rename can be on the disk when the data is not.
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
    return meta


def _read_meta(folder: Path) -> dict[str, Any] | None:
    """None too for a folder that has lost a file, as scratch file systems purge old ones."""
    try:
        meta = json.loads((folder / "meta.json").read_text())
        whole = all((folder / name).stat().st_size == size for name, size in meta["sizes"].items())
        return meta if whole and meta["format"] == FORMAT else None
    except (OSError, ValueError, KeyError):
        return None
