"""Finds out whether a job starts its run, resumes it, extends it, or has nothing to do.

The rules are in `checkpoint/resume_policy.py`. This module gathers the facts for them, and acts on their answers.
"""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ulysft import migrations
from ulysft.checkpoint import resume_policy
from ulysft.checkpoint.format import Checkpoint, DamagedCheckpoint
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.checkpoint.records import RunSummary
from ulysft.checkpoint.resume_policy import FolderState, StoredRun
from ulysft.config import Config
from ulysft.data.sources import versions
from ulysft.distributed.ranks import Ranks
from ulysft.log import logger
from ulysft.runtime import disk
from ulysft.training.run import Run
from ulysft.training.run_record import batch_settings, early_end_settings, run_identity
from ulysft.training.setup import RunSpec


class Start(NamedTuple):
    spec: RunSpec
    checkpoint: Checkpoint | None = None
    exported_step: int | None = None  # The step in final/, if that is an undamaged export of this run.
    finished_at: int | None = None  # The last step, if there is nothing left to do.


def find_start(config: Config, ranks: Ranks, folder: OutputFolder) -> Start:
    """Plan the run, and find the checkpoint to resume from. Refuse if the folder holds a different run."""
    state, resume = folder.inspect(), config.train.resume
    decision = ranks.run_on_all_ranks(lambda: resume_policy.decide_start(state, resume))
    if decision.warning:
        logger.warning(decision.warning)
    if decision.finished_at is not None:
        return _start_of_finished_run(config, ranks, folder, state, decision.finished_at)

    checkpoint = _open_undamaged(decision.checkpoint, ranks, folder, state, resume)
    if checkpoint is None:
        return Start(RunSpec.resolve(config, ranks), exported_step=state.exported_step)
    stored = StoredRun.at_checkpoint(checkpoint, in_output_dir=folder.holds(checkpoint))
    return Start(_plan_continuation(config, ranks, stored), checkpoint, state.exported_step)


def restore_checkpoint(run: Run, checkpoint: Checkpoint) -> None:
    """Set the weights, the optimizer's state and the position in the data to those of a checkpoint."""
    run.engine.restore(checkpoint.step, checkpoint.fill)
    run.step, run.position = checkpoint.step, checkpoint.run.position
    dp, sp = checkpoint.run.layout
    if (dp, sp) == (run.plan.data_parallel, run.plan.sequence_parallel):
        logger.info(f"Resuming from {checkpoint.path}.")
    else:
        layout = f"{dp} data parallel x {sp} sequence parallel"
        logger.info(f"Resuming from {checkpoint.path}, which was saved with a different layout: {layout}.")


def _start_of_finished_run(config: Config, ranks: Ranks, folder: OutputFolder, state: FolderState, step: int) -> Start:
    """Leave a finished run as it is, or extend it if the settings now give it more steps."""
    assert state.previous_run is not None
    stored = StoredRun.finished(state.previous_run, step, folder.path)
    spec = _plan_continuation(config, ranks, stored)
    if resume_policy.has_nothing_left_to_do(stored.record, step, spec.plan.max_steps, early_end_settings(config)):
        return Start(spec, finished_at=step)

    resume = config.train.resume
    path = ranks.run_on_all_ranks(lambda: resume_policy.choose_checkpoint(state, resume))
    checkpoint = _open_undamaged(path, ranks, folder, state, resume)
    if checkpoint is None:
        raise ranks.shared_failure(stored.no_checkpoint_to_extend())
    logger.info(f"The run in {folder.path} finished at step {step}. Extending it to {spec.plan.max_steps} steps.")
    return Start(spec, checkpoint, exported_step=step)


def _open_undamaged(
    path: Path | None, ranks: Ranks, folder: OutputFolder, state: FolderState, resume: str
) -> Checkpoint | None:
    """Open the chosen checkpoint. While that is damaged, rename it and choose again."""
    while path is not None:
        try:
            return folder.open_checkpoint(path)
        except DamagedCheckpoint as damage:
            if not resume_policy.may_skip_if_damaged(state, resume):
                raise ranks.shared_failure(resume_policy.named_checkpoint_is_damaged(damage)) from None
            new_name = ranks.run_on_rank0(partial(disk.set_aside, path, "damaged"))
            logger.warning(f"{damage} Skipping this checkpoint, which is kept as {new_name}.")
        state = replace(state, checkpoints=state.checkpoints[1:])
        path = ranks.run_on_all_ranks(partial(resume_policy.choose_checkpoint, state, resume))
    return None


def _plan_continuation(config: Config, ranks: Ranks, stored: StoredRun) -> RunSpec:
    """Plan a stored run again under today's settings, and refuse if it is then no longer the same run."""
    record = stored.record
    rows_per_step = record.identity.schedule.rows_per_step
    # The same batch settings mean the same steps on any number of ranks. Others must come to those by themselves.
    keeps_steps = record.batch_settings == batch_settings(config) or config.train.global_batch_size == rows_per_step
    spec = RunSpec.resolve(
        _with_choices_of(record, config),
        ranks,
        resumed_rows_per_step=rows_per_step if keeps_steps else None,
        commits=record.commits,
    )
    stream = spec.corpus.stream
    if stream and len(record.streamed_files) == len(stream.files):
        before, now = record.streamed_files, spec.streamed_file_versions
        ranks.run_on_rank0(lambda: versions.require_unchanged(stream.files, before, now, stored.refusal))
    ranks.run_on_all_ranks(lambda: stored.require_same_run(run_identity(spec)))
    return spec


def _with_choices_of(record: RunSummary, config: Config) -> Config:
    """Where the settings leave something open, keep what the stored run had."""
    identity, train = record.identity, config.train
    if record.began_in_format_1:
        config = migrations.config_for_format_1_run(config, rope_parameters=identity.model.rope_parameters)
    if "turns" not in config.data.model_fields_set:
        config = config.with_(data={"turns": migrations.turns_of_run(identity.data)})
    if config.data.share_context == "auto" and identity.data.get("data.share_context") is False:
        config = config.with_(data={"share_context": False})
    if identity.model.load_in_4bit and "quantize_experts" not in config.model.model_fields_set:
        config = config.with_(model={"quantize_experts": identity.model.quantize_experts})
    if train.router_aux_loss == "auto":
        config = config.with_(train={"router_aux_loss": identity.optimizer.get("router_aux_loss", 0.0)})
    # A run with a constant learning rate may be made longer, and its warm-up must not grow with it.
    if train.lr_schedule == "constant" and train.warmup_steps is None:
        schedule = identity.schedule
        has_same_warmup = config.schedule(schedule.max_steps).warmup_steps == schedule.warmup_steps
        if has_same_warmup or record.warmup_ratio == train.warmup_ratio:
            config = config.with_(train={"warmup_steps": schedule.warmup_steps})
    return config
