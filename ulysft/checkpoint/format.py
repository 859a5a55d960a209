"""Checkpoints that belong to no layout. docs/checkpoints.md describes the format.

Each rank writes the runs of each flattened parameter that it holds, and reads the runs that it needs. So any number of
ranks, and either ZeRO stage, opens any checkpoint as it is.
"""

import math
import re
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.export.tokenizer_files import Files, write_files
from ulysft.runtime import checksummed_json, disk

FORMAT = 2
MANIFEST = "checkpoint.json"
# State on a GPU passes through the host one file at a time.
_FILE_BYTES = 2**31
_RUN_KEYS = {"identity", "batch_settings", "layout", "base", "dtype", "extends_rope"}


class DamagedCheckpoint(UserError):
    """A file of a checkpoint or an export is missing, or is not what was written."""


class ParamShard(NamedTuple):
    """This rank's run of one flattened parameter, as views of the optimizer's float32 state."""

    name: str
    start: int
    tensors: dict[str, Tensor]  # weight, and once there has been a step, exp_avg and exp_avg_sq


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    manifest: dict[str, Any]

    @classmethod
    def read(cls, path: Path) -> Self:
        manifest = read_checksummed(path, MANIFEST, FORMAT)
        try:  # for those without a checksum
            run, files = manifest["run"], manifest["files"].values()
            sound = manifest["shapes"] and manifest["step"] == run["position"]["step"]
            sound = sound and run.keys() >= _RUN_KEYS and all(entry.keys() >= {"bytes", "crc32"} for entry in files)
        except (KeyError, TypeError, AttributeError):
            sound = False
        if not sound:
            raise DamagedCheckpoint(f"{path} is damaged: {MANIFEST} is changed.")
        return cls(path, manifest)

    @property
    def step(self) -> int:
        return self.manifest["step"]

    @property
    def run(self) -> dict[str, Any]:
        return self.manifest["run"]

    @property
    def base(self) -> str:
        """The pretrained model, at the commit that the run used."""
        return "@".join(filter(None, (self.run["base"], self.run.get("base_revision"))))

    @property
    def shapes(self) -> dict[str, list[int]]:
        return self.manifest["shapes"]

    def verify(self, rank: int = 0, world_size: int = 1) -> None:
        """Check this rank's share of the files."""
        verify_files(self.path, self.manifest["files"], rank, world_size)

    def tensor(self, name: str, kind: str = "weight") -> Tensor:
        """One whole parameter, or its `exp_avg` or `exp_avg_sq`, in float32."""
        whole = torch.empty(math.prod(self.shapes[name]))
        self._read_into(whole, name, kind, 0)
        return whole.view(self.shapes[name])

    def fill(self, fragment: ParamShard) -> None:
        for kind, target in fragment.tensors.items():
            self._read_into(target, fragment.name, kind, fragment.start)

    def _read_into(self, target: Tensor, name: str, kind: str, start: int) -> None:
        filled = 0
        for file, first, count in self._runs.get(name, ()):
            low, high = max(start, first), min(start + len(target), first + count)
            if low < high:
                with safe_open(self.path / file, "pt") as opened:
                    target[low - start : high - start] = opened.get_slice(f"{kind}/{name}")[low - first : high - first]
                filled += high - low
        if filled != len(target):
            raise DamagedCheckpoint(f"{self.path} does not hold all of {name}.", "Use an earlier checkpoint.")

    @cached_property
    def _runs(self) -> dict[str, list[tuple[str, int, int]]]:
        runs: dict[str, list[tuple[str, int, int]]] = {}
        for file, entry in self.manifest["files"].items():
            for name, (start, count) in entry.get("runs", {}).items():
                runs.setdefault(name, []).append((file, start, count))
        return runs


def save(
    path: Path, ranks: Ranks, fragments: Iterable[ParamShard], manifest: dict[str, Any], model: Files
) -> Checkpoint:
    """All ranks write aside; the first commits once every one of them has finished."""
    folder, writing = disk.temporary_path(path), disk.writing(path, " Earlier checkpoints are untouched.")

    @writing
    def begin() -> dict[str, Any]:
        shutil.rmtree(folder, ignore_errors=True)
        (folder / "model").mkdir(parents=True)
        write_files(folder / "model", model)
        return describe_files(folder)

    @writing
    def finish() -> None:
        (folder / MANIFEST).write_text(checksummed_json.dumps(whole, indent=None), encoding="utf-8")
        disk.commit(path)

    try:
        files = ranks.run_on_rank0(begin)
        own = ranks.run_on_all_ranks(writing(lambda: dict(_write_shards(folder, ranks.launch.rank, fragments))))
        files |= {name: entry for some in ranks.gather(own) for name, entry in some.items()}
        whole = {"format": FORMAT, **manifest, "files": files}
        ranks.run_on_rank0(finish)
    finally:
        if ranks.is_rank0:  # a failed save must not keep the disk full
            shutil.rmtree(folder, ignore_errors=True)
    return Checkpoint(path, whole)


def read_checksummed(folder: Path, name: str, version: int) -> dict[str, Any]:
    try:
        return checksummed_json.read(folder / name, version)
    except (FileNotFoundError, NotADirectoryError):
        raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.") from None
    except checksummed_json.Damaged:
        raise DamagedCheckpoint(f"{folder} is damaged: {name} is changed.") from None
    except OSError as error:
        raise _unreadable(error) from None


def describe_files(folder: Path) -> dict[str, Any]:
    return {str(file.relative_to(folder)): _entry(file) for file in sorted(folder.rglob("*")) if file.is_file()}


def verify_files(folder: Path, files: dict[str, Any], rank: int, world_size: int) -> None:
    for name, entry in list(files.items())[rank::world_size]:
        file = folder / name
        try:
            if file.stat().st_size != entry["bytes"] or disk.checksum(file) != entry["crc32"]:
                raise DamagedCheckpoint(f"{folder} is damaged: {name} is changed.")
        except FileNotFoundError:
            raise DamagedCheckpoint(f"{folder} is damaged: {name} is missing.") from None
        except OSError as error:
            raise _unreadable(error) from None


def list_checkpoints(folder: Path) -> list[Path]:
    """The checkpoints in a run's `checkpoints` folder, the newest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(path: Path) -> int:
    return int(path.name.removeprefix("step-"))


def prune(folder: Path, keep: int, spared: int | None = None) -> None:
    """All but the newest `keep`, and that of the step `spared`."""
    for path in (one for one in list_checkpoints(folder)[keep:] if step_of(one) != spared):
        shutil.rmtree(disk.temporary_path(path), ignore_errors=True)
        with disk.writing(folder):
            path.rename(disk.temporary_path(path))  # half deleted under its own name, it would look damaged
    for leftover in folder.glob(".step-*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)


def _write_shards(folder: Path, rank: int, fragments: Iterable[ParamShard]) -> Iterator[tuple[str, dict[str, Any]]]:
    groups: list[list[ParamShard]] = []
    size = _FILE_BYTES
    for fragment in fragments:
        if size >= _FILE_BYTES:
            groups.append([])
            size = 0
        groups[-1].append(fragment)
        size += sum(tensor.nbytes for tensor in fragment.tensors.values())
    for number, group in enumerate(groups):
        file = folder / f"rank-{rank:05}-{number:03}.safetensors"
        save_file({f"{kind}/{one.name}": tensor.cpu() for one in group for kind, tensor in one.tensors.items()}, file)
        disk.sync(file)
        yield file.name, _entry(file) | {"runs": {one.name: [one.start, len(one.tensors["weight"])] for one in group}}


def _entry(file: Path) -> dict[str, Any]:
    return {"bytes": file.stat().st_size, "crc32": disk.checksum(file)}


def _unreadable(error: OSError) -> UserError:
    """Not `DamagedCheckpoint`: a file system that is away for a moment must not cost the run its checkpoints."""
    return UserError(f"Cannot read what the run saved: {error}.", "Fix that and run again, or remove that folder.")
