"""A run's `output_dir`: who may write there, and where the same command resumes from."""

import json
import os
import shutil
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, Self

from filelock import FileLock, Timeout

from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, committed, step_of
from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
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
        own = ranks.on_first(lambda: committed(self.checkpoints))
        if resume != "auto" and resume != "never":
            chosen = self._open(Path(resume))
            before = ranks.on_first(self._read_record)
            if own and before and differences(before["identity"], chosen.run["identity"]):
                raise ranks.agreed(
                    UserError(f"{self.path} holds another run than {resume}.", "Set another output_dir.")
                )
            if own and step_of(own[0]) >= chosen.step and own[0].resolve() != chosen.path.resolve():
                hint = f"Resume from there with train.resume=auto, or from {resume} in another output_dir."
                raise ranks.agreed(UserError(f"{self.path} has got as far as {own[0].name} itself.", hint))
            return chosen
        for path in own:
            try:
                return self._open(path)
            except DamagedCheckpoint as damage:
                kept = ranks.on_first(partial(_set_aside, path))
                logger.warning(f"{damage} Skipping it; it is kept as {kept}.")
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
            record = {"format": FORMAT, "resume": self.config.train.resume, **record}
            disk.write_text(self._record, json.dumps(record, indent=2) + "\n")

    def _resume(self) -> str:
        """A command that is repeated, by hand or by a requeued job, resumes from the checkpoints that it has saved."""
        asked, before = self.config.train.resume, self._read_record() or {}
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        repeated = before.get("resume") == asked and (asked != "never" or requeued)
        return "auto" if repeated and committed(self.checkpoints) else asked

    def _open(self, path: Path) -> Checkpoint:
        checkpoint, launch = self.ranks.on_first(lambda: Checkpoint.read(path)), self.ranks.launch
        self.ranks.together(lambda: checkpoint.verify(launch.rank, launch.world_size))
        return checkpoint

    def _read_record(self) -> dict[str, Any] | None:
        try:
            record = json.loads(self._record.read_text(encoding="utf-8"))
            if record["format"] != FORMAT:
                raise UserError(f"{self._record} has format {record['format']}, which is newer.", "Upgrade ulysft.")
        except FileNotFoundError:
            return None
        except (ValueError, KeyError, TypeError):
            raise UserError(f"{self._record} is not a record of a ulysft run.", "Set another output_dir.") from None
        return record

    def _claim(self) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock")
            lock.acquire(timeout=0)
            self._lock = lock
        except Timeout:
            hint = "Wait for it, or set another output_dir."
            raise UserError(f"Another job is writing to {self.path}.", hint) from None
        except NotImplementedError:
            logger.warning(f"The file system of {self.path} has no locks, so a second job there would go unnoticed.")
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.", "Set another.") from None
        saved = committed(self.checkpoints)
        if self._read_record() is None:
            ours = any((path / MANIFEST).exists() for path in saved)
            for name in ("final", *(() if ours else _LOGS), *(["checkpoints"] if saved and not ours else [])):
                if (self.path / name).exists():
                    hint = "Move it, or set another output_dir."
                    raise UserError(f"{self.path / name} is not from a ulysft run.", hint)
        if self._resume() == "never" and (saved or self.final.exists()):
            hint = "Remove the folder, or set another output_dir."
            raise UserError(f"{self.path} holds a run, and train.resume=never would overwrite it.", hint)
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
            hint = "Put output_dir on a file system that all nodes share."
            raise UserError(f"Rank {self.ranks.launch.rank} does not see the {self.path} that rank 0 does.", hint)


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
