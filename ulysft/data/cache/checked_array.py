"""Tokens and labels are too many to check at each start, so each block has a checksum, compared whenever it is read."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ulysft.errors import UserError

BLOCK = 4096  # values of four bytes
SUMS = ".sums"


def mapped(path: Path, dtype: Any, *, writable: bool = False) -> np.ndarray:
    if not path.stat().st_size:  # an empty file cannot be mapped
        return np.empty(0, dtype)
    # As a plain array: slicing the memmap subclass costs ten times as much.
    return np.asarray(np.memmap(path, dtype, "r+" if writable else "r"))


def write_sums(path: Path) -> None:
    with path.open("rb") as file, path.with_suffix(SUMS).open("wb") as out:
        while block := file.read(4 * BLOCK):
            out.write(xxhash.xxh3_64_intdigest(block).to_bytes(8, "little"))


class CheckedArray:
    """A mapped file of int32, read by slices.

    `repair` is given a test of whether the damage is still there, since another rank may have been quicker.
    """

    def __init__(self, path: Path, repair: Callable[[Path, Callable[[], bool]], None]) -> None:
        self._path, self._repair = path, repair
        self._map()

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, *options: Any, **more: Any) -> np.ndarray:
        return self[:]

    def __getitem__(self, part: slice) -> np.ndarray:
        start, stop, _ = part.indices(len(self))
        blocks = range(start // BLOCK, -(-stop // BLOCK))

        def still_damaged() -> bool:
            self._map()  # on NFS, opening it again is what shows another node's writes
            return not self._whole(blocks)

        if not self._whole(blocks):
            self._repair(self._path, still_damaged)
            if still_damaged():
                hint = "Check that disk, or set data.cache_dir to another."
                raise UserError(f"{self._path} does not read back as it was just written.", hint)
        return self._values[part]

    def _map(self) -> None:
        self._values, self._sums = mapped(self._path, "<i4"), mapped(self._path.with_suffix(SUMS), "<u8")

    def _whole(self, blocks: range) -> bool:
        found = [xxhash.xxh3_64_intdigest(self._values[n * BLOCK : (n + 1) * BLOCK].data) for n in blocks]
        return found == self._sums[blocks.start : blocks.stop].tolist()
