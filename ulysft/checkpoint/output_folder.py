"""A run's `output_dir`: who may write there, and where the same command resumes from."""

import contextlib
import os
import shutil
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

from ulysft.checkpoint import evaluations, export_record, metrics
from ulysft.checkpoint.finding import behind_export
from ulysft.checkpoint.format import MANIFEST, Checkpoint, DamagedCheckpoint, list_checkpoints, prune, step_of
from ulysft.checkpoint.identity import differences
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.export.exporter import export
from ulysft.log import logger
from ulysft.runtime import checksummed_json, disk, locks
from ulysft.tracking.sender import RESOLVED_SETTINGS, STATE
from ulysft.training import best_export

FORMAT = 2
_LOGS = ("config.yaml", RESOLVED_SETTINGS, "ds_config.json", metrics.NAME, "tensorboard")
EVENT_FILES = "events.out.tfevents.*.ulysft"


class OutputFolder:
    """Inside `with`, this job alone writes there. The lock goes with the process, so a killed job leaves none."""

    def __init__(self, config: Config, ranks: Ranks) -> None:
        self.config, self.ranks, self.path = config, ranks, Path(config.output_dir)
        self.checkpoints, self.final, self._record = (self.path / n for n in ("checkpoints", "final", "run.json"))
        self.best = self.path / best_export.NAME
        self._held = contextlib.ExitStack()
        self._damaged_record = False
        self.exported: int | None = None  # the step that final/ holds, if it is whole and this run's

    def __enter__(self) -> Self:
        try:
            token = self.ranks.run_on_rank0(self._claim)
            self.ranks.run_on_all_ranks(lambda: self._require_shared(token))
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._held.close()

    def finished(self) -> tuple[dict[str, Any], int] | None:
        """The record and the last step of the run that has ended here: final/ is that step's export, and whole."""
        ranks, launch = self.ranks, self.ranks.launch
        run, saved = ranks.run_on_rank0(
            lambda: (self.final.exists() and self._before, list_checkpoints(self.checkpoints))
        )
        if not run:
            return None
        try:
            made = ranks.run_on_rank0(lambda: export_record.read_record(self.final))
            ranks.run_on_all_ranks(
                lambda: export_record.verify_weights(self.final, made, launch.rank, launch.world_size)
            )
        except DamagedCheckpoint as damage:
            problem = damage.problem
        else:
            step, steps = made["step"], run["identity"]["schedule"]["max_steps"]
            problem = f"{self.final} is the export of another run."
            if not differences(made.get("run", run)["identity"], run["identity"]):
                self.exported = step
                # Release 0.1.0 did not mark a stream's early end. It removed the checkpoints only at the end, though.
                if step == steps or made.get("last", not saved and run["identity"]["data"]["data.streaming"]):
                    return run, step
                problem = f"{self.final} holds step {step} of {steps}."
        if not saved and self.config.train.resume == "auto":
            hint = f"Restore it, or move {self.final} away to train from the beginning."
            raise ranks.agreed(UserError(f"{problem} No checkpoint is left to make the last step's from.", hint))
        logger.warning(f"{problem} The run is not finished. At its end, that folder is kept under another name.")
        return None

    def export(self, checkpoint: Checkpoint) -> None:
        """On the first rank, with the last step's."""
        if self.exported == checkpoint.step:  # it has ended early there
            return export_record.mark(self.final, last=True)
        if self.final.exists():
            logger.warning(f"What was in {self.final} is kept as {disk.set_aside(self.final, 'earlier')}.")
        export(checkpoint, self.final, last=True)

    def best_by(self, figure: str | None) -> Path | None:
        """On the first rank: best/, if it was chosen by that figure."""
        return (
            self.best if figure and best_export.record_of(self.best).get("best", {}).get("figure") == figure else None
        )

    def prune(self) -> None:
        """On the first rank. The checkpoint of best/ stays."""
        prune(self.checkpoints, self.config.train.keep_checkpoints, best_export.record_of(self.best).get("step"))

    def holds(self, checkpoint: Checkpoint) -> bool:
        return checkpoint.path.parent.resolve() == self.checkpoints.resolve()

    def last_checkpoint(self) -> Checkpoint | None:
        """The one that `train.resume` stands for, with every file checked."""
        resume, ranks = self.ranks.run_on_rank0(self._resume), self.ranks
        own = ranks.run_on_rank0(lambda: list_checkpoints(self.checkpoints))
        if resume != "auto" and resume != "never":
            try:
                chosen = self._open(ranks.run_on_rank0(lambda: behind_export(Path(resume))))
            except DamagedCheckpoint as damage:
                raise ranks.agreed(UserError(damage.problem, "Set train.resume to a whole checkpoint.")) from None
            before = ranks.run_on_rank0(lambda: self._before)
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
                kept = ranks.run_on_rank0(partial(disk.set_aside, path, "damaged"))
                logger.warning(f"{damage} Skipping it; it is kept as {kept}.")
        if own and self.config.train.resume not in ("auto", "never"):  # not from step 0: it began with that one
            return self.last_checkpoint()
        return None

    def begin(self, record: dict[str, Any]) -> None:
        """On the first rank. The logs of another attempt that saved no checkpoint are kept, out of the way."""
        with disk.writing(self.path):
            if self._before and "commits" not in self._before:
                evaluations.adopt(self.path, (one["step"] for one in metrics.records(self.path) if "eval_loss" in one))
            if self._before and differences(self._before["identity"], record["identity"]):
                old, events = disk.unused_path(self.path / "earlier"), (self.path / "tensorboard").glob(EVENT_FILES)
                logs = [*(self.path / name for name in _LOGS), *self.path.glob(STATE)]
                for path in [*logs, *events, *evaluations.own(self.path)]:
                    if path.is_file():
                        (target := old / path.relative_to(self.path)).parent.mkdir(parents=True, exist_ok=True)
                        shutil.move(path, target)
            if self.exported is not None:  # the run goes on from there
                export_record.mark(self.final, last=False)
            if self._damaged_record:
                shutil.copy(self._record, disk.unused_path(self.path / "run.json.damaged"))
            disk.write_text(self._record, checksummed_json.dumps({"format": FORMAT, **record}))

    def _resume(self) -> str:
        """A command that is repeated, by hand or by a requeued job, resumes from the checkpoints that it has saved."""
        asked, before = self.config.train.resume, self._before or {}
        requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
        repeated = before.get("resume") == asked and (asked != "never" or requeued)
        return "auto" if repeated and list_checkpoints(self.checkpoints) else asked

    def _open(self, path: Path) -> Checkpoint:
        checkpoint, launch = self.ranks.run_on_rank0(lambda: Checkpoint.read(path)), self.ranks.launch
        self.ranks.run_on_all_ranks(lambda: checkpoint.verify(launch.rank, launch.world_size))
        return checkpoint

    @cached_property
    def _before(self) -> dict[str, Any] | None:
        """On the first rank: the run that was here when this job came. Each checkpoint has a copy of its record."""
        try:
            record = checksummed_json.read(self._record, FORMAT)
            if record.keys() >= {"identity", "batch_settings"}:
                return record
        except FileNotFoundError:
            return self._copy_of_record()
        except checksummed_json.Damaged:
            pass
        except OSError as error:
            raise UserError(f"Cannot read {self._record}: {error.strerror}.", "Fix that, and run again.") from None
        if (copy := self._copy_of_record()) is None:
            problem = f"{self._record} is damaged or not a record of a ulysft run, and no checkpoint has a copy."
            raise UserError(problem, "Empty the folder, or set another output_dir.")
        self._damaged_record = True
        logger.warning(f"{self._record} is damaged. Going by the copy of it that the run has saved.")
        return copy

    def _copy_of_record(self) -> dict[str, Any] | None:
        for path in list_checkpoints(self.checkpoints):
            with contextlib.suppress(DamagedCheckpoint):
                return Checkpoint.read(path).run
        with contextlib.suppress(DamagedCheckpoint):  # alone, it may be an export that someone has put here
            return export_record.read_record(self.final).get("run") if (self.path / metrics.NAME).exists() else None
        return None

    def _claim(self) -> str:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self._held.enter_context(locks.locked(self.path / ".lock"))
            os.listdir(self.path)  # NFS then forgets what it knew before the last job ended
        except locks.Taken:
            hint = "Wait for it, or set another output_dir."
            raise UserError(f"Another job is writing to {self.path}.", hint) from None
        except OSError as error:
            raise UserError(f"Cannot write to output_dir {self.path}: {error.strerror}.", "Set another.") from None
        saved = list_checkpoints(self.checkpoints)
        foreign = ["eval"] if (self.path / "eval").is_file() else []
        if self._before is None:
            ours = any((path / MANIFEST).exists() for path in saved)
            foreign += [best_export.NAME] if self.config.train.keep_best and not ours else []
            foreign += ["final", *(() if ours else _LOGS), *(["checkpoints"] if saved and not ours else [])]
        for name in foreign:
            if (self.path / name).exists():
                raise UserError(f"{self.path / name} is not from a ulysft run.", "Move it, or set another output_dir.")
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
