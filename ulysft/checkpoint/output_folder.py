"""A run's `output_dir`: who may write there, and what is in it. `resume_policy.py` decides what to do with that."""

import contextlib
import os
import shutil
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Self, TypeVar

from ulysft.checkpoint import evaluation_files
from ulysft.checkpoint.export_record import export_record_or_none, read_export_record, verify_weights
from ulysft.checkpoint.finding import checkpoint_behind_export
from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints, prune_checkpoints
from ulysft.checkpoint.metrics_file import METRICS_FILE, is_evaluation, read_metrics
from ulysft.checkpoint.records import ExportRecord, RunRecord, RunSummary, read_record, record_text
from ulysft.checkpoint.resume_policy import FolderState
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.runtime import checksummed_json, disk, locks
from ulysft.tracking.sender import RESOLVED_SETTINGS, TRACKER_STATE_GLOB

T = TypeVar("T")

TENSORBOARD_EVENT_FILES = "events.out.tfevents.*.ulysft"
# What a run writes from its start on, and so before any checkpoint shows that the folder is a run's.
_LOG_FILES = ("config.yaml", RESOLVED_SETTINGS, "ds_config.json", METRICS_FILE, "tensorboard")
_JOB_TOKEN_FILE = ".job"


class OutputFolder:
    """Inside `with`, only this job writes to the folder. The lock ends with the process, so a kill leaves none."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._settings = config.train
        self._ranks = ranks
        self.path = Path(config.output_dir)
        self.checkpoints = self.path / "checkpoints"
        self.final = self.path / "final"
        self.best = self.path / "best"
        self._record_file = self.path / "run.json"
        self._record_is_damaged = False
        self._lock = contextlib.ExitStack()

    def __enter__(self) -> Self:
        try:
            token = self._ranks.run_on_rank0(self._claim)
            if token:
                self._ranks.run_on_all_ranks(lambda: self._require_shared(token))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def inspect(self) -> FolderState:
        """Describe what the folder holds. All ranks call this, and share the work of verifying the final export."""
        ranks = self._ranks
        previous_run, has_final = ranks.run_on_rank0(lambda: (self._previous_run, self.final.exists()))
        return FolderState(
            path=self.path,
            previous_run=previous_run,
            checkpoints=ranks.run_on_rank0(lambda: list_checkpoints(self.checkpoints)),
            final=self._verified_final() if has_final else None,
            named_checkpoint=ranks.run_on_rank0(self._named_checkpoint),
            is_requeued=ranks.run_on_rank0(lambda: os.environ.get("SLURM_RESTART_COUNT", "0") != "0"),
        )

    def open_checkpoint(self, path: Path) -> Checkpoint:
        """Read a checkpoint and verify all its files. All ranks call this."""
        checkpoint = self._ranks.run_on_rank0(lambda: Checkpoint.read(path))
        launch = self._ranks.launch
        self._ranks.run_on_all_ranks(lambda: checkpoint.verify(launch.rank, launch.world_size))
        return checkpoint

    def write_on_rank0(self, write: Callable[[], T]) -> T | None:
        """Call `write` on rank 0, which alone gets its result. All ranks call this, so that a full disk stops all."""
        if self._ranks.is_rank0:
            return self._ranks.run_on_all_ranks(disk.writing(self.path)(write))
        return self._ranks.run_on_all_ranks(lambda: None)

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.parent.resolve() == self.checkpoints.resolve()

    def best_chosen_by(self, metric: str | None) -> Path | None:
        """Return best/, if it exists and was chosen by that metric."""
        record = export_record_or_none(self.best)
        return self.best if record and record.best and record.best.figure == metric else None

    def prune(self) -> None:
        """Delete the checkpoints beyond train.keep_checkpoints, except that of best/. Only rank 0 calls this."""
        best = export_record_or_none(self.best)
        prune_checkpoints(self.checkpoints, self._settings.keep_checkpoints, best.step if best else None)

    def begin_run(self, record: RunRecord) -> None:
        """Write run.json. Only rank 0 calls this."""
        previous = self._previous_run
        with disk.writing(self.path):
            if previous and previous.is_early_format_1:
                evaluated_steps = [line["step"] for line in read_metrics(self.path) if is_evaluation(line)]
                evaluation_files.list_existing_files(self.path, evaluated_steps)
            if previous and previous.identity.differences(record.identity):
                self._move_earlier_logs()
            if self._record_is_damaged:
                shutil.copy(self._record_file, disk.unused_path(self.path / "run.json.damaged"))
            disk.write_text(self._record_file, record_text(record))

    def _move_earlier_logs(self) -> None:
        """Keep, out of the way, the logs of a different attempt that saved no checkpoint."""
        earlier = disk.unused_path(self.path / "earlier")
        logs = [
            *(self.path / name for name in _LOG_FILES),
            *self.path.glob(TRACKER_STATE_GLOB),
            *(self.path / "tensorboard").glob(TENSORBOARD_EVENT_FILES),
            *evaluation_files.files_written_by_run(self.path),
        ]
        for path in filter(Path.is_file, logs):
            target = earlier / path.relative_to(self.path)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)

    def _verified_final(self) -> ExportRecord | DamagedCheckpoint:
        ranks = self._ranks
        try:
            record = ranks.run_on_rank0(lambda: read_export_record(self.final))
            ranks.run_on_all_ranks(
                lambda: verify_weights(self.final, record, ranks.launch.rank, ranks.launch.world_size)
            )
        except DamagedCheckpoint as damage:
            return damage
        return record

    def _named_checkpoint(self) -> Checkpoint | UserError | None:
        """Read the checkpoint that train.resume names. An error is returned, since the run may not need it any more."""
        if self._settings.resume in ("auto", "never"):
            return None
        try:
            return Checkpoint.read(checkpoint_behind_export(Path(self._settings.resume)))
        except UserError as error:
            return error

    @cached_property
    def _previous_run(self) -> RunSummary | None:
        """The run that was here when this job began. Only rank 0 reads it."""
        try:
            return read_record(self._record_file, RunRecord)
        except FileNotFoundError:
            return self._copy_of_record()
        except checksummed_json.Damaged:
            pass
        except OSError as error:
            problem = f"Cannot read {self._record_file}: {error.strerror}."
            raise UserError(problem, "Make the file readable, and run the command again.") from None
        copy = self._copy_of_record()
        if copy is None:
            problem = f"{self._record_file} is damaged or was not written by ulysft, and no checkpoint has a copy."
            raise UserError(problem, f"Empty {self.path}, or set a different output_dir.")
        self._record_is_damaged = True
        logger.warning(f"{self._record_file} is damaged. Using the copy in the run's checkpoint or export instead.")
        return copy

    def _copy_of_record(self) -> RunSummary | None:
        for path in list_checkpoints(self.checkpoints):
            with contextlib.suppress(DamagedCheckpoint):
                return Checkpoint.read(path).run
        if not (self.path / METRICS_FILE).exists():  # Then final/ may be an export that someone has put here.
            return None
        final = export_record_or_none(self.final)
        return final.run if final else None

    def _claim(self) -> str | None:
        """Lock the folder. In a job on several nodes, return a token by which the others can tell that they see it."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock.enter_context(locks.locked(self.path / ".lock"))
            os.listdir(self.path)  # This makes NFS forget what it knew before the last job ended.
        except locks.LockTaken:
            hint = "Wait for that job to end, or set a different output_dir."
            raise UserError(f"Another job is writing to {self.path}.", hint) from None
        except OSError as error:
            problem = f"Cannot write to output_dir={self.path}: {error.strerror}."
            raise UserError(problem, "Set output_dir to a folder that you can write to.") from None
        self._refuse_foreign_files()
        if self._ranks.launch.world_size == self._ranks.launch.ranks_per_node:
            return None
        token = os.urandom(8).hex()
        with disk.writing(self.path):
            disk.write_text(self.path / _JOB_TOKEN_FILE, token)
        return token

    def _refuse_foreign_files(self) -> None:
        """Refuse a folder in which the run would overwrite something that ulysft did not write."""
        reserved = ["eval"] if (self.path / "eval").is_file() else []
        if self._previous_run is None:
            checkpoints = list_checkpoints(self.checkpoints)
            reserved.append(self.final.name)
            if not any((path / MANIFEST).exists() for path in checkpoints):
                reserved += _LOG_FILES
                if self._settings.keep_best:
                    reserved.append(self.best.name)
                if checkpoints:
                    reserved.append(self.checkpoints.name)
        for name in reserved:
            if (self.path / name).exists():
                problem = f"{self.path / name} is not from a ulysft run, and this run would overwrite it."
                raise UserError(problem, "Move it away, or set a different output_dir.")

    def _require_shared(self, token: str) -> None:
        try:
            # Listing the folder makes NFS forget that the file was not there.
            is_shared = _JOB_TOKEN_FILE in os.listdir(self.path) and (self.path / _JOB_TOKEN_FILE).read_text() == token
        except OSError:
            is_shared = False
        if not is_shared:
            hint = "Put output_dir on a file system that all nodes share."
            problem = f"Rank {self._ranks.launch.rank} cannot see the files that rank 0 writes to {self.path}."
            raise UserError(problem, hint)
