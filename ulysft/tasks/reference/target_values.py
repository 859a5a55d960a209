"""Stores a vector for each target of the data, which can be far more than fits in memory.

The unit of storage is a tree of a row: an example, or the examples that share a prefix. So a shared target is stored
once, and any layout of ranks finds it again. Each rank appends the vectors of its own targets to a file of its own, and
an entry says where some consecutive targets of one tree are.
"""

import shutil
import tempfile
import zlib
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from ulysft.batch import MicroBatch
from ulysft.errors import UserError
from ulysft.runtime import disk
from ulysft.tasks.reference.entries import ReferenceValues
from ulysft.training.run import Run

# An entry is verified, and so read, as a whole. This bounds what a rank reads beyond the targets that it needs.
_MAX_TARGETS_PER_ENTRY = 4096


class BatchTree(NamedTuple):
    key: int  # A hash of the tree's examples and of where their targets are.
    targets: range  # Its indexes into the micro-batch's `targets`.
    examples: np.ndarray  # Its indexes into the micro-batch's `examples`.


class TargetValues(ReferenceValues):
    """Vectors of `width` numbers for the targets. The ranks' files are in a folder that has the entries' `name`."""

    entry_dtype = np.dtype(
        [(field, "<i8") for field in ("key", "first_target", "targets", "rank", "offset", "crc32", "check")]
    )
    depends_on_rows = True

    def __init__(self, run: Run, folder: Path | None, width: int, dtype: torch.dtype) -> None:
        super().__init__(folder or _temporary_folder(run))
        assert self.folder is not None
        self.run = run
        self.values_folder = self.folder / self.name
        self._width = width
        self._dtype = dtype
        self._added_keys: set[int] = set()

    def needed_trees(self, batch: MicroBatch) -> list[BatchTree]:
        """Return the trees of the micro-batch whose values the loss needs."""
        return trees_of(batch)

    def is_known(self, batch: MicroBatch) -> bool:
        return not self._unknown_trees(batch)

    def add(self, fields: list[tuple[Any, ...]], *, saves: bool) -> None:
        super().add(fields, saves=saves)
        self._added_keys.update(key for key, *_ in fields)

    def keep_usable(self, entries: np.ndarray) -> np.ndarray:
        sizes = np.zeros(entries["rank"].max(initial=0) + 1, np.int64)
        for rank in range(len(sizes)):
            if self._file_of(rank).exists():
                sizes[rank] = self._file_of(rank).stat().st_size
        entries = entries[entries["offset"] + entries["targets"] * self._bytes_per_target <= sizes[entries["rank"]]]
        if not len(entries):  # Whatever the files hold is of another model.
            for file in self.values_folder.glob("rank-*.bin"):
                file.unlink()
        self.values_folder.mkdir(exist_ok=True)
        return entries

    def write(self, batch: MicroBatch, local_values: Tensor) -> list[tuple[Any, ...]]:
        """Append the values of this rank's targets to its file, as far as they are new, and return their entries."""
        local, rank = self.local_targets(batch), self.run.ranks.launch.rank
        as_bytes = local_values.to("cpu", self._dtype).contiguous().view(torch.uint8).numpy()
        entries = []
        path = self._file_of(rank)
        with disk.writing(path):
            with path.open("ab") as file:
                for tree in self._unknown_trees(batch):
                    targets = _overlap(tree.targets, local)
                    for start in targets[::_MAX_TARGETS_PER_ENTRY]:
                        stop = min(start + _MAX_TARGETS_PER_ENTRY, targets.stop)
                        content = as_bytes[start - local.start : stop - local.start].tobytes()
                        place = (rank, file.tell(), zlib.crc32(content))
                        entries.append((tree.key, start - tree.targets.start, stop - start, *place))
                        file.write(content)
            disk.sync(path)  # The values must be on the disk before their entries are.
        return entries

    def read(self, batch: MicroBatch, wanted: range) -> Tensor:
        """Return the values of a range of the micro-batch's targets. They are NaN in a tree that needs none."""
        values = torch.full((len(wanted), self._width), torch.nan, dtype=self._dtype)
        with ExitStack() as stack:
            files: dict[int, BinaryIO] = {}
            for tree in self.needed_trees(batch):
                if not self._is_stored(tree):
                    raise KeyError(tree.key)
                for _, first_target, count, rank, offset, crc32, _ in self._entries_of(tree).tolist():
                    stored = tree.targets[first_target : first_target + count]
                    if not (targets := _overlap(stored, wanted)):
                        continue
                    try:
                        if rank not in files:
                            files[rank] = stack.enter_context(self._file_of(rank).open("rb"))
                        files[rank].seek(offset)
                        content = bytearray(files[rank].read(count * self._bytes_per_target))
                    except OSError as error:
                        raise self.damage_error(self._file_of(rank), f"cannot be read ({error.strerror})") from None
                    if zlib.crc32(content) != crc32:
                        raise self.damage_error(self._file_of(rank), "has changed since it was written")
                    block = torch.frombuffer(content, dtype=self._dtype).view(count, self._width)
                    block = block[targets.start - stored.start : targets.stop - stored.start]
                    values[targets.start - wanted.start : targets.stop - wanted.start] = block
        return values

    def local_targets(self, batch: MicroBatch) -> range:
        """Return the indexes of the micro-batch's targets that are in this rank's slice."""
        tokens_per_rank, sp_rank = batch["input_ids"].shape[1], self.run.spec.topology.sp_rank
        edges = [sp_rank * tokens_per_rank, (sp_rank + 1) * tokens_per_rank]
        return range(*batch["targets"].numpy().searchsorted(edges))

    def damage_error(self, path: Path, what_happened: str) -> UserError:
        hint = f"Delete the folder {self.values_folder}, and run the same command again to compute its contents anew."
        return UserError(f"{path} {what_happened}.", hint)

    @property
    def _bytes_per_target(self) -> int:
        return self._width * self._dtype.itemsize

    def _file_of(self, rank: int) -> Path:
        return self.values_folder / f"rank-{rank:05}.bin"

    def _unknown_trees(self, batch: MicroBatch) -> list[BatchTree]:
        trees = self.needed_trees(batch)
        return [tree for tree in trees if tree.key not in self._added_keys and not self._is_stored(tree)]

    def _entries_of(self, tree: BatchTree) -> np.ndarray:
        return self.entries[self.keys.searchsorted(tree.key) : self.keys.searchsorted(tree.key, side="right")]

    def _is_stored(self, tree: BatchTree) -> bool:
        """Whether the entries cover all of a tree's targets. A kill may have left only some of them."""
        covered = 0
        for first_target, count in sorted(self._entries_of(tree)[["first_target", "targets"]].tolist()):
            if first_target <= covered:
                covered = max(covered, first_target + count)
        return covered == len(tree.targets)


def trees_of(batch: MicroBatch) -> list[BatchTree]:
    """Return the trees of a micro-batch that have targets."""
    targets, digests = batch["targets"].numpy(), batch["digests"].numpy()
    roots = [segment.start for segment in batch["segments"] if segment.trunk is None]
    target_edges = np.append(targets.searchsorted(roots), len(targets))
    example_targets = batch["example_targets"].numpy()
    example_targets = example_targets[np.argsort(example_targets[:, 1], kind="stable")]
    range_edges = example_targets[:, 1].searchsorted(target_edges)
    trees = []
    for index, root in enumerate(roots):
        start, stop = target_edges[index : index + 2].tolist()
        if start == stop:
            continue
        ranges = example_targets[range_edges[index] : range_edges[index + 1]]
        content = (digests[ranges[:, 0]], ranges[:, 1:] - start, targets[start:stop] - root)
        key = xxhash.xxh3_64_intdigest(b"".join(array.tobytes() for array in content)) >> 1  # It must fit an int64.
        trees.append(BatchTree(key, range(start, stop), np.unique(ranges[:, 0])))
    return trees


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _temporary_folder(run: Run) -> Path:
    """Make a folder that all ranks see, for an evaluation outside a run. It is deleted when the evaluation ends."""
    output_dir = Path(run.config.output_dir)

    @disk.writing(output_dir)
    def make() -> Path:
        output_dir.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=".reference-", dir=output_dir))
        run.on_close(partial(shutil.rmtree, folder, ignore_errors=True))
        return folder

    return run.ranks.run_on_rank0(make)
