"""A run's `output_dir`: who may write there, and where the same command goes on from."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from ulysft.checkpoint import format as checkpoints
from ulysft.checkpoint.format import Checkpoint, Damaged
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.runtime import disk
from ulysft.runtime.ranks import Ranks

FORMAT = 1
_LOGS = ("config.yaml", "ds_config.json", "metrics.jsonl", "tensorboard")


class RunFolder:
    """Inside `with`, this job alone writes there. The lock goes with the process, so a killed job leaves none."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks, self.path = config, ranks, Path(config.output_dir)
        self.checkpoints, self.final, self._record = (self.path / n for n in ("checkpoints", "final", "run.json"))
        self._lock: FileLock | None = None

    def __enter__(self) -> Self:
        try:
            token = self.ranks.on_first(self._claim)
            self.ranks.together(lambda: self._require_shared(token))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None:
            self._lock.release()

    def finished(self) -> dict[str, Any] | None:
        """The record of the run that has ended here, if one has."""
        return self.ranks.on_first(lambda: self._read_record() if self.final.exists() else None)

    def last_checkpoint(self) -> Checkpoint | None:
        """The one that `train.resume` stands for, with every file checked."""
        resume, ranks = self.ranks.on_first(self._resume), self.ranks
        own = ranks.on_first(lambda: checkpoints.committed(self.checkpoints))
        if resume != "auto" and resume != "never":
            chosen = self._open(Path(resume))
            before = ranks.on_first(self._read_record)
            if own and before and differences(before["identity"], chosen.run["identity"]):
                raise ranks.agreed(UserError(f"{self.path} holds another run than {resume}. Set another output_dir."))
            if own and checkpoints.step_of(own[0]) >= chosen.step and own[0].resolve() != chosen.path.resolve():
                raise ranks.agreed(
                    UserError(
                        f"{self.path} has got as far as {own[0].name} itself. Go on from there with train.resume=auto, "
                        f"or from {resume} in another output_dir."
                    )
                )
            return chosen
        for path in own:
            try:
                return self._open(path)
            except Damaged as damage:
                ranks.warn(f"{damage} Skipping it; it is kept as {ranks.on_first(lambda: _set_aside(path))}.")  # noqa: B023
        return None

    def begin(self, record: dict[str, Any]) -> None:
        """On the first rank. The logs of another attempt that saved no checkpoint are kept, out of the way."""
        before = self._read_record()
        with disk.writing(self.path):
            if before and differences(before["identity"], record["identity"]):
                old = _unused(self.path / "earlier")
                old.mkdir()
                for name in (*_LOGS, "eval"):
                    if (self.path / name).exists():
                        shutil.move(self.path / name, old)
            disk.write_text(
                self._record,
                json.dumps({"format": FORMAT, "resume": self.config.train.resume, **record}, indent=2) + "\n",
            )

    def _resume(self) -> str:
        """A command that is repeated, by hand or by a requeued job, goes on from the checkpoints that it has saved."""
        asked, before = self.config.train.resume, self._read_record() or {}
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        repeated = before.get("resume") == asked and (asked != "never" or requeued)
        return "auto" if repeated and checkpoints.committed(self.checkpoints) else asked

    def _open(self, path: Path) -> Checkpoint:
        checkpoint, launch = self.ranks.on_first(lambda: Checkpoint.read(path)), self.ranks.launch
        self.ranks.together(lambda: checkpoint.verify(launch.rank, launch.world_size))
        return checkpoint

    def _read_record(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            if record["format"] != FORMAT:
                raise UserError(f"{self._record} has format {record['format']}, which is newer. Upgrade ulysft.")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._record} is not a record of a ulysft run. Set another output_dir.") from None
        return record

    def _claim(self) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            lock.acquire(timeout=0)
            self._lock = lock
        except Timeout:
            raise UserError(f"Another job is writing to {self.path}. Wait for it, or set another output_dir.") from None
        except NotImplementedError:
            self.ranks.warn(f"The file system of {self.path} has no locks, so a second job there would go unnoticed.")
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}. Set another.") from None
        saved = checkpoints.committed(self.checkpoints)
        if self._read_record() is None:
            ours = any((path / checkpoints.MANIFEST).exists() for path in saved)
            for name in ("final", *(() if ours else _LOGS), *(["checkpoints"] if saved and not ours else [])):
                if (self.path / name).exists():
                    raise UserError(f"{self.path / name} is not from a ulysft run. Move it, or set another output_dir.")
        if self._resume() == "never" and (saved or self.final.exists()):
            raise UserError(
                f"{self.path} holds a run, and train.resume=never would overwrite it. Remove the folder, or set "
                "another output_dir."
            )
        if self.ranks.launch.world_size == self.ranks.launch.ranks_per_node:
            return ""
        with disk.writing(self.path):
            disk.write_text(self.path / ".job", token := os.urandom(8).hex())
        return token

    def _require_shared(self, token: str) -> None:
        try:
            # Listing the folder makes NFS forget that the file was not there.
            shared = not token or (".job" in os.listdir(self.path) and (self.path / ".job").read_text() == token)
        except OSError:
            shared = False
        if not shared:
            raise UserError(
                f"Rank {self.ranks.launch.rank} does not see the {self.path} that rank 0 does. Put output_dir on a "
                "file system that all nodes share."
            )


def differences(before: Any, now: Any) -> list[str]:
    """What has changed since `before` was stored. A key that it lacks is one that a later release has added."""
    return list(_differences(before, json.loads(json.dumps(now)), ()))


def _differences(before: Any, now: Any, place: tuple[str, ...]) -> Iterator[str]:
    if isinstance(before, dict) and isinstance(now, dict):
        for key in before:
            yield from _differences(before[key], now.get(key), (*place, key))
    elif before != now:
        yield f"{place[0]}: {' '.join(place[1:])} was {json.dumps(before)}, and is now {json.dumps(now)}"


def _set_aside(path: Path) -> str:
    return path.rename(_unused(path.with_name(f"{path.name}.damaged"))).name


def _unused(path: Path) -> Path:
    return next(one for n in count(1) if not (one := path.with_name(f"{path.name}-{n}")).exists())
