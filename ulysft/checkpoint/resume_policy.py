"""Decides where a run starts, from what its output folder holds. These are pure functions: they write nothing.

`training/resume.py` inspects the folder, asks them, and acts on the answer.
"""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ulysft import migrations
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint, step_of
from ulysft.checkpoint.records import Difference, ExportRecord, RunIdentity, RunSummary
from ulysft.errors import UserError
from ulysft.units import format_count

_TO_TRAIN_FURTHER = "To train further from the run's weights, start a new run:"


@dataclass(frozen=True)
class FolderState:
    """What a job finds in its `output_dir`."""

    path: Path
    previous_run: RunSummary | None = None
    checkpoints: list[Path] = field(default_factory=list)  # The newest first. Their files have not been verified.
    final: ExportRecord | DamagedCheckpoint | None = None  # The record of final/, or what is wrong with that folder.
    named_checkpoint: Checkpoint | UserError | None = None  # What train.resume=PATH names, or why it cannot be read.
    is_requeued: bool = False  # SLURM has started this job before.

    @property
    def exported_step(self) -> int | None:
        """The step in final/, if that is an undamaged export of the previous run."""
        if self.previous_run and isinstance(self.final, ExportRecord):
            return self.final.step if self.final.is_of_run(self.previous_run.identity) else None
        return None


@dataclass(frozen=True)
class Decision:
    """Where to start. With neither `checkpoint` nor `finished_at`, the run starts at its first step."""

    checkpoint: Path | None = None
    finished_at: int | None = None  # The previous run has ended at this step, and final/ is its export.
    warning: str | None = None


def decide_start(state: FolderState, resume: str) -> Decision:
    """Decide where to start under the setting `train.resume`, or raise `UserError`."""
    if _effective_resume(state, resume) == "never" and (state.checkpoints or state.final):
        hint = "Delete the folder, or set a different output_dir."
        raise UserError(f"{state.path} already holds a run, and train.resume=never would overwrite it.", hint)
    if state.final is None or state.previous_run is None:
        return Decision(choose_checkpoint(state, resume))

    problem = _why_final_is_not_the_end(state, state.previous_run.identity)
    if problem is None:
        return Decision(finished_at=state.exported_step)
    if not state.checkpoints and resume == "auto":
        hint = f"Restore {state.path / 'final'} from a backup, or move it away to train from the beginning."
        raise UserError(f"{problem} No checkpoint is left from which to export the last step again.", hint)
    warning = (
        f"{problem} The run is not finished, so it continues. "
        f"When the run ends, the existing {state.path / 'final'} is renamed, and a new export is written."
    )
    return Decision(choose_checkpoint(state, resume), warning=warning)


def choose_checkpoint(state: FolderState, resume: str) -> Path | None:
    """Return the checkpoint that `train.resume` stands for, or None if there is none."""
    newest = state.checkpoints[0] if state.checkpoints else None
    named = state.named_checkpoint
    if named is None or _effective_resume(state, resume) == "auto":
        return newest
    if isinstance(named, DamagedCheckpoint):
        raise named_checkpoint_is_damaged(named)
    if isinstance(named, UserError):
        raise named
    if newest and state.previous_run and state.previous_run.identity.differences(named.run.identity):
        problem = f"{state.path} already holds a different run than the checkpoint train.resume={resume}."
        raise UserError(problem, "Set a different output_dir.")
    if newest and step_of(newest) >= named.step and newest.resolve() != named.path.resolve():
        problem = f"{state.path} already has the checkpoint {newest.name}, which is at or past train.resume={resume}."
        hint = f"To resume from {newest.name}, set train.resume=auto. Otherwise, set a different output_dir."
        raise UserError(problem, hint)
    return named.path


def may_skip_if_damaged(state: FolderState, resume: str) -> bool:
    """Tell whether an earlier checkpoint may take the place of the chosen one. It may not if the user named that."""
    return _effective_resume(state, resume) in ("auto", "never")


def named_checkpoint_is_damaged(damage: DamagedCheckpoint) -> UserError:
    return UserError(damage.problem, "Set train.resume to an undamaged checkpoint.")


def has_nothing_left_to_do(run: RunSummary, finished_at: int, max_steps: int, limits: list[Any]) -> bool:
    """Tell whether a finished run stays finished under today's `max_steps` and `limits`.

    A run that ended early continues only with more patience, or with more passes over its stream.
    """
    ended_early = finished_at < run.identity.schedule.max_steps
    return finished_at == max_steps or (ended_early and run.limits in (None, limits))


@dataclass(frozen=True)
class StoredRun:
    """A run that this job is to continue, with the words by which a refusal refers to it."""

    record: RunSummary
    step: int
    refusal: str  # How the message of a refusal begins.
    changes_hint: str  # What to do if the settings or the data have changed.
    new_run_hint: str  # How to start a new run from its weights instead.
    in_output_dir: bool

    @classmethod
    def finished(cls, record: RunSummary, step: int, folder: Path) -> "StoredRun":
        settings = _settings_to_start_from(record.identity, folder / "final")
        return cls(
            record,
            step,
            refusal=f"The run in {folder} is finished",
            changes_hint=f"Set a different output_dir. To start from the finished run's weights, also set {settings}.",
            new_run_hint=f"{_TO_TRAIN_FURTHER} set {settings}, with a different output_dir.",
            in_output_dir=True,
        )

    @classmethod
    def at_checkpoint(cls, checkpoint: Checkpoint, *, in_output_dir: bool) -> "StoredRun":
        settings = _settings_to_start_from(checkpoint.run.identity, Path("FOLDER"))
        start_over = "set a different output_dir" if in_output_dir else "remove train.resume"
        where = "with a different output_dir" if in_output_dir else "without train.resume"
        export = f"`ulysft export {checkpoint.path} FOLDER`"
        return cls(
            checkpoint.run,
            checkpoint.step,
            refusal=f"Cannot resume from {checkpoint.path}",
            changes_hint=f"To resume, undo these changes. To train from the beginning, {start_over}.",
            new_run_hint=f"{_TO_TRAIN_FURTHER} run {export}, and set {settings}, {where}.",
            in_output_dir=in_output_dir,
        )

    def require_same_run(self, identity: RunIdentity) -> None:
        """Raise `UserError`, with the differences, unless today's settings and data continue this run."""
        differences = self.record.identity.differences(identity)
        for difference in differences:
            if (difference.section, difference.key) == ("data", "task"):  # The other differences follow from this one.
                problem = (
                    f"{self.refusal}. That run has task={difference.before}, but this run has task={difference.now}."
                )
                raise UserError(problem, "Set a different output_dir." if self.in_output_dir else self.new_run_hint)
        if differences:
            listed = "".join(f"\n  {difference}" for difference in differences)
            problem = f"{self.refusal}. The settings or the data have changed since that run began:{listed}\n"
            raise UserError(problem, self._hint(differences))
        max_steps = identity.schedule.max_steps
        if self.step > max_steps:
            problem = (
                f"{self.refusal}. That run has already taken {self.step:,} steps, "
                f"but the current settings allow only {max_steps:,}."
            )
            raise UserError(problem, f"Set train.max_steps={self.step} or more.")

    def no_checkpoint_to_extend(self) -> UserError:
        problem = f"{self.refusal}, and cannot be extended, because it has no checkpoint left."
        return UserError(problem, self.new_run_hint)

    def _hint(self, differences: list[Difference]) -> str:
        changed = {(difference.section, difference.key) for difference in differences}
        schedule = self.record.identity.schedule
        if ("schedule", "max_steps") in changed and changed <= {
            ("schedule", "max_steps"),
            ("schedule", "warmup_steps"),
        }:
            hint = (
                f"The run's {schedule.decay} learning-rate schedule spans {format_count(schedule.max_steps, 'step')}. "
                f"Only a run that began with train.lr_schedule=constant can change its length. {self.new_run_hint}"
            )
        else:
            hint = self.changes_hint
        if self.record.is_early_format_1 and ("data", "content") in changed:
            hint += migrations.EARLY_DATA_HINT
        return hint


def _effective_resume(state: FolderState, resume: str) -> str:
    """A command that is repeated, by hand or by a requeued job, resumes from the checkpoints that it has saved."""
    is_repeated = state.previous_run is not None and state.previous_run.resume == resume
    if is_repeated and state.checkpoints and (resume != "never" or state.is_requeued):
        return "auto"
    return resume


def _why_final_is_not_the_end(state: FolderState, identity: RunIdentity) -> str | None:
    """Return why final/ does not show that the run is finished, or None if it does."""
    final = state.final
    if isinstance(final, DamagedCheckpoint):
        return final.problem
    if final is None or state.exported_step is None:
        return f"{state.path / 'final'} is the export of a different run."
    is_last = final.last
    if is_last is None:
        is_stream = identity.data["data.streaming"]
        is_last = migrations.unmarked_export_ends_run(is_stream=is_stream, has_checkpoints=bool(state.checkpoints))
    if is_last or final.step == identity.schedule.max_steps:
        return None
    return f"{state.path / 'final'} holds only step {final.step} of {identity.schedule.max_steps}."


def _settings_to_start_from(identity: RunIdentity, folder: Path) -> str:
    setting = f"model.adapter={folder}" if identity.lora.r else f"model.name={folder}"
    return setting if identity.model.weights else f"{setting} and model.init=pretrained"
