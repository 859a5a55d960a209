"""Memory-mapped arrays that are verified as they are read.

Tokens and labels are too many to verify at each start. So each block of such a file has a checksum, which is compared
whenever the block is read.
"""

from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from ulysft.errors import Failure

BLOCK = 4096  # The number of values that one checksum covers.
CHECKSUMS_SUFFIX = ".sums"
# An empty file with this ending, beside a damaged file, makes the next command rebuild the whole folder.
DAMAGE_MARKER_SUFFIX = ".damaged"


def map_array(path: Path, dtype: Any, *, writable: bool = False) -> np.ndarray:
    """Memory-map a file as a flat array, without verifying it."""
    if not path.stat().st_size:  # An empty file cannot be mapped.
        return np.empty(0, dtype)
    # Slicing the memmap subclass costs ten times as much as slicing a plain array.
    return np.asarray(np.memmap(path, dtype, "r+" if writable else "r"))


def write_block_checksums(path: Path, dtype: Any) -> None:
    """Write the checksums that `CheckedArray` needs to a file beside `path`."""
    block_bytes = BLOCK * np.dtype(dtype).itemsize
    with path.open("rb") as values, path.with_suffix(CHECKSUMS_SUFFIX).open("wb") as checksums:
        while block := values.read(block_bytes):
            checksums.write(xxhash.xxh3_64_intdigest(block).to_bytes(8, "little"))


class CheckedArray:
    """A memory-mapped array that is read by slices. Reading a damaged block stops the command."""

    def __init__(self, path: Path, dtype: Any) -> None:
        self._path = path
        self._values = map_array(path, dtype)
        self._checksums = map_array(path.with_suffix(CHECKSUMS_SUFFIX), "<u8")

    def __len__(self) -> int:
        return len(self._values)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        return self[:]

    def __getitem__(self, span: slice) -> np.ndarray:
        start, stop, _ = span.indices(len(self))
        blocks = range(start // BLOCK, (stop + BLOCK - 1) // BLOCK)
        checksums = [
            xxhash.xxh3_64_intdigest(self._values[block * BLOCK : (block + 1) * BLOCK].data) for block in blocks
        ]
        if checksums != self._checksums[blocks.start : blocks.stop].tolist():
            raise self._mark_as_damaged()
        return self._values[span]

    def _mark_as_damaged(self) -> Failure:
        """Mark the folder for rebuilding, and return the error to raise.

        The folder is not removed here, because other ranks and jobs have its files mapped.
        """
        hint = (
            "Run the same command again. It rebuilds the token cache, and a training run resumes from its last "
            "checkpoint."
        )
        try:
            self._path.with_name(self._path.name + DAMAGE_MARKER_SUFFIX).touch()
        except OSError:  # The cache is another user's, or on a read-only disk.
            hint = (
                "Remove that folder or set data.cache_dir to a different folder, and then run the same command again."
            )
        return Failure(
            f"The token cache {self._path.parent} is damaged: {self._path.name} has changed since it was written.", hint
        )
