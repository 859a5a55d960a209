"""Estimates what a run writes to its `output_dir`, and how long a checkpoint takes to write."""

import math
from typing import NamedTuple

from ulysft.config.schema import TrainSettings
from ulysft.planning.footprint import FP32_BYTES
from ulysft.planning.memory import MemoryModel
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.resolved_run import ResolvedRun
from ulysft.steps import StepPlan

# A save is assumed to take this long beside its writing, and to write at this speed.
SAVE_LATENCY_SECONDS = 5.0
_SAVE_BYTES_PER_SECOND = 200e6
# In a file of rollouts, each token has an id and a mask. A sampled one also has its text and its log-probability.
_BYTES_PER_PROMPT_TOKEN = 8
_BYTES_PER_SAMPLED_TOKEN = 34


class Storage(NamedTuple):
    checkpoint: int  # The bytes of one checkpoint.
    peak: int  # The most bytes that the checkpoints and the exports take at any time.


def checkpoint_bytes(sizes: ParameterCounts) -> int:
    """Return the size of a checkpoint, which holds each trained weight and its two Adam moments in float32."""
    return 3 * FP32_BYTES * sizes.trained


def estimate_save_seconds(sizes: ParameterCounts) -> float:
    """Estimate how long a checkpoint takes to save, for a run that has not timed a save yet."""
    return SAVE_LATENCY_SECONDS + checkpoint_bytes(sizes) / _SAVE_BYTES_PER_SECOND


def estimate_storage(model: MemoryModel, plan: StepPlan | None, step_seconds: float | None) -> Storage:
    """Estimate the disk space of a run's checkpoints and exports. Without a `plan`, the run is assumed to be long."""
    train, sizes = model.config.train, model.param_counts
    checkpoint = checkpoint_bytes(sizes)
    export = _export_bytes(model)
    saves = _count_saves(train, plan, step_seconds)

    retained = min(saves, train.keep_checkpoints) * checkpoint
    if train.keep_best:  # The best evaluation's checkpoint stays beside its export.
        retained += checkpoint + export
    # The oldest checkpoint is deleted only once a new one is complete. The final export comes after the last save.
    being_written = checkpoint if saves > train.keep_checkpoints else 0
    return Storage(checkpoint, retained + max(export, being_written))


def storage_of_task(run: ResolvedRun) -> dict[str, int]:
    """Estimate the further disk space that only some tasks need, by what it holds."""
    model, work, sampling = run.fit.model, run.work, run.config.get_task().sampling
    if model.teacher is not None:
        targets = run.scored_steps * min(work.step_supervised_tokens, work.step_tokens)
        if run.corpus and run.corpus.evaluation:
            targets += int(run.corpus.evaluation.row_plan.eval.pieces["targets"].sum(dtype="int64"))
        vectors = math.ceil(targets) + model.teacher.vocab_size  # The head has a vector for each token.
        return {"the teacher's hidden states": vectors * model.teacher.text_config.hidden_size * model.dtype.itemsize}
    if sampling is None:
        return {}
    # The next policy is made from a float32 copy of the weights. A server lags a step, and so holds on to one more.
    policies = (2 if sampling.is_in_job else 3) * _export_bytes(model) + FP32_BYTES * model.param_counts.trained
    rollouts = run.plan.max_steps * run.plan.rows_per_step * sampling.rollouts if run.plan else 0
    prompt_tokens = (work.tokens - work.targets) / model.config.train.micro_batch_size
    rollout_bytes = prompt_tokens * _BYTES_PER_PROMPT_TOKEN + sampling.max_new_tokens * _BYTES_PER_SAMPLED_TOKEN
    return {"the published policies": policies, "the saved rollouts": math.ceil(rollouts * rollout_bytes)}


def _export_bytes(model: MemoryModel) -> int:
    sizes = model.param_counts
    return FP32_BYTES * sizes.trained if model.config.lora.r else sizes.total * model.dtype.itemsize


def _count_saves(train: TrainSettings, plan: StepPlan | None, step_seconds: float | None) -> int:
    """Count a run's saves. Where their number is not known, return enough to make it delete an old checkpoint."""
    many = train.keep_checkpoints + 1
    if train.keep_best:  # Any evaluation may save.
        return many
    if train.save_every is None:  # Only the end of the run is saved.
        return 1
    if plan is None:
        return many
    steps_between_saves: float = train.steps_between("save_every", plan) or 1
    if train.seconds_between_saves and step_seconds:
        steps_between_saves = max(1, train.seconds_between_saves / step_seconds)
    saves = math.ceil(plan.max_steps / steps_between_saves)
    if train.eval_every is not None:  # The run also saves before its first evaluation.
        saves += 1
    return saves
