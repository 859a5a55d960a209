"""Checkpoints that are independent of the run's layout. docs/reference/on-disk-formats.md describes the format.

Each rank writes the shard that it holds of each flattened parameter, and reads the parts that it needs from all the
shards. So any number of ranks, under either ZeRO stage, opens any checkpoint without a conversion.
"""

import math
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ulysft.checkpoint.records import FileEntry, Manifest, RunRecord, StoredRecord, read_record, record_text
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.runtime import checksummed_json, disk

MANIFEST = "checkpoint.json"
# State on a GPU passes through the host one file at a time, so a file is closed once it has this size.
_FILE_BYTES = 2**31


class DamagedCheckpoint(UserError):
    """A file of a checkpoint or an export is missing, or is not what was written."""


class ParamShard(NamedTuple):
    """This rank's shard of one flattened parameter, as views of the optimizer's float32 state."""

    name: str
    start: int
    tensors: dict[str, Tensor]  # `weight`, and after the first step also `exp_avg` and `exp_avg_sq`.


class _StoredShard(NamedTuple):
    file: str
    start: int
    stop: int


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's folder, from which tensors are read on demand."""

    path: Path
    manifest: Manifest

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the manifest. `verify` checks the other files."""
        return cls(path, read_record_in(path, MANIFEST, Manifest))

    @property
    def step(self) -> int:
        return self.manifest.step

    @property
    def run(self) -> RunRecord:
        return self.manifest.run

    @property
    def base(self) -> str:
        """The pretrained model, at the commit that the run used."""
        return f"{self.run.base}@{self.run.base_revision}" if self.run.base_revision else self.run.base

    @property
    def shapes(self) -> dict[str, list[int]]:
        return self.manifest.shapes

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check this rank's share of the files against their checksums."""
        verify_files(self.path, self.manifest.files, rank, world_size)

    def tensor(self, name: str, kind: str = "weight") -> Tensor:
        """Read one complete parameter, or its `exp_avg` or `exp_avg_sq`, in float32."""
        flat = torch.empty(math.prod(self.shapes[name]))
        self._read_into(flat, name, kind, 0)
        return flat.view(self.shapes[name])

    def fill(self, shard: ParamShard) -> None:
        """Overwrite the tensors of a shard with the saved values."""
        for kind, target in shard.tensors.items():
            self._read_into(target, shard.name, kind, shard.start)

    def _read_into(self, target: Tensor, name: str, kind: str, offset: int) -> None:
        """Fill `target` with the elements from `offset` on, which may be in the shards of several ranks."""
        filled = 0
        for shard in self._shards.get(name, ()):
            start, stop = max(offset, shard.start), min(offset + len(target), shard.stop)
            if start < stop:
                with safe_open(self.path / shard.file, "pt") as file:
                    stored = file.get_slice(f"{kind}/{name}")
                    target[start - offset : stop - offset] = stored[start - shard.start : stop - shard.start]
                filled += stop - start
        if filled != len(target):
            raise DamagedCheckpoint(
                f"{self.path} is damaged: a part of the parameter {name} is missing.", "Use an earlier checkpoint."
            )

    @cached_property
    def _shards(self) -> dict[str, list[_StoredShard]]:
        shards: dict[str, list[_StoredShard]] = {}
        for file, entry in self.manifest.files.items():
            for name, (start, length) in entry.runs.items():
                shards.setdefault(name, []).append(_StoredShard(file, start, start + length))
        return shards


def save_checkpoint(
    path: Path, ranks: Ranks, shards: Iterable[ParamShard], manifest: Manifest, model_files: Mapping[str, bytes]
) -> Checkpoint:
    """Save a checkpoint. All ranks write to a temporary directory, and rank 0 renames it once all have finished.

    `manifest` is saved with the list of files added. `model_files` are the config, the tokenizer and so on, by name.
    """
    folder = disk.temporary_path(path)
    writing = disk.writing(path, " Earlier checkpoints are untouched.")

    @writing
    def write_model_files() -> dict[str, FileEntry]:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "model").mkdir(parents=True)
        for name, content in model_files.items():
            file = folder / "model" / name
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        return describe_files(folder)

    @writing
    def write_shards() -> dict[str, FileEntry]:
        return dict(_write_shards(folder, ranks.launch.rank, shards))

    @writing
    def commit() -> None:
        (folder / MANIFEST).write_text(record_text(manifest, indent=None), encoding="utf-8")
        disk.commit(path)

    try:
        files = ranks.run_on_rank0(write_model_files)
        for files_of_rank in ranks.gather(ranks.run_on_all_ranks(write_shards)):
            files |= files_of_rank
        manifest = manifest.model_copy(update={"files": files})
        ranks.run_on_rank0(commit)
    finally:
        if ranks.is_rank0:  # A failed save must not keep the disk full.
            shutil.rmtree(folder, ignore_errors=True)
    return Checkpoint(path, manifest)


def read_record_in(folder: Path, name: str, kind: type[StoredRecord]) -> StoredRecord:
    """Read the record of a checkpoint or an export, and report a missing or changed one as damage to `folder`."""
    try:
        return read_record(folder / name, kind)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.") from None
    except checksummed_json.Damaged:
        raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.") from None
    except OSError as error:
        raise _unreadable(error) from None


def describe_files(folder: Path) -> dict[str, FileEntry]:
    """Return the size and the checksum of every file under `folder`."""
    files = [file for file in sorted(folder.rglob("*")) if file.is_file()]
    return {str(file.relative_to(folder)): _file_entry(file) for file in files}


def verify_files(folder: Path, files: Mapping[str, FileEntry], rank: int = 0, world_size: int = 1) -> None:
    """Check this rank's share of `files` against their sizes and checksums."""
    for name, entry in list(files.items())[rank::world_size]:
        file = folder / name
        try:
            if file.stat().st_size != entry.bytes or disk.checksum(file) != entry.crc32:
                raise DamagedCheckpoint(f"{folder} is damaged: {name} does not match its checksum.")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.") from None
        except OSError as error:
            raise _unreadable(error) from None


def list_checkpoints(folder: Path) -> list[Path]:
    """List the checkpoints in a run's `checkpoints` folder, the newest first."""
    paths = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def prune_checkpoints(folder: Path, keep: int, spared_step: int | None = None) -> None:
    """Delete all checkpoints but the newest `keep` and that of `spared_step`."""
    for path in list_checkpoints(folder)[keep:]:
        if step_of(path) != spared_step:
            # It is renamed first, because it would look damaged if it were half deleted under its own name.
            shutil.rmtree(disk.temporary_path(path), ignore_errors=True)
            with disk.writing(folder):
                path.rename(disk.temporary_path(path))
    for leftover in folder.glob(".step-*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def _write_shards(folder: Path, rank: int, shards: Iterable[ParamShard]) -> Iterator[tuple[str, FileEntry]]:
    for number, group in enumerate(_group_into_files(shards)):
        file = folder / f"rank-{rank:05}-{number:03}.safetensors"
        save_file(_on_host(group), file)
        disk.sync(file)
        extents = {shard.name: (shard.start, len(shard.tensors["weight"])) for shard in group}
        yield file.name, _file_entry(file).model_copy(update={"runs": extents})


def _group_into_files(shards: Iterable[ParamShard]) -> list[list[ParamShard]]:
    groups: list[list[ParamShard]] = []
    size = _FILE_BYTES
    for shard in shards:
        if size >= _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(shard)
        size += sum(tensor.nbytes for tensor in shard.tensors.values())
    return groups


def _on_host(shards: list[ParamShard]) -> dict[str, Tensor]:
    return {f"{kind}/{shard.name}": tensor.cpu() for shard in shards for kind, tensor in shard.tensors.items()}


def _file_entry(file: Path) -> FileEntry:
    return FileEntry(bytes=file.stat().st_size, crc32=disk.checksum(file))


def _unreadable(error: OSError) -> UserError:
    """This is no `DamagedCheckpoint`: a file system that is away for a moment must not cost the run its checkpoints."""
    hint = "Make the file readable and run the command again, or delete the checkpoint or export that contains it."
    return UserError(f"Cannot read a file that the run saved: {error}.", hint)
