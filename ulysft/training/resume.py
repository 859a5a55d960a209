"""Where a command takes a run up: at its beginning, at a checkpoint, past its former end, or not at all."""

from pathlib import Path
from typing import Any, NamedTuple

from ulysft.checkpoint.format import FORMAT, Checkpoint
from ulysft.checkpoint.format_1 import began_in_format_1
from ulysft.checkpoint.identity import differences
from ulysft.checkpoint.output_folder import OutputFolder
from ulysft.config import Config
from ulysft.data import report
from ulysft.data.sources import versions
from ulysft.distributed.ranks import Ranks
from ulysft.errors import UserError
from ulysft.export.model_files import export_record
from ulysft.log import logger
from ulysft.training.identity import run_identity
from ulysft.training.run import Run
from ulysft.training.setup import RunSpec


class Start(NamedTuple):
    spec: RunSpec
    checkpoint: Checkpoint | None = None
    finished_at: int | None = None  # the last step, if there is nothing left to do


def find_start(config: Config, ranks: Ranks, folder: OutputFolder) -> Start:
    if (finished := folder.finished()) is None:
        if (checkpoint := folder.last_checkpoint()) is None:
            return Start(RunSpec.count(config, ranks))
        problem, own = f"Cannot resume from {checkpoint.path}", folder.holds(checkpoint)
        where = "with another output_dir" if own else "without train.resume"
        anew = f"run `ulysft export {checkpoint.path} FOLDER`, and set {_start_from(checkpoint.run, 'FOLDER')}, {where}"
        spec = _count_again(config, ranks, checkpoint.run, checkpoint.step, problem, anew, own=own)
        return Start(spec, checkpoint)

    before, step = finished
    problem = f"The run in {folder.path} is finished"
    anew = f"set {_start_from(before, folder.final)}, with another output_dir"
    spec = _count_again(config, ranks, before, step, problem, anew, own=True)
    # A run that has ended early goes on only with more patience, or with more passes over its stream.
    early = step < before["identity"]["schedule"]["max_steps"]
    if step == spec.plan.max_steps or (early and before.get("limits", _limits(config)) == _limits(config)):
        return Start(spec, finished_at=step)
    if (checkpoint := folder.last_checkpoint()) is None:
        hint = f"To train on from its weights, start a new run: {anew}."
        raise ranks.agreed(UserError(f"{problem}, and no checkpoint is left to extend it from.", hint))
    logger.info(f"{problem} at step {step}. Extending it to {spec.plan.max_steps} steps.")
    return Start(spec, checkpoint)


def restore(run: Run, checkpoint: Checkpoint) -> None:
    run.engine.restore(checkpoint.step, checkpoint.fill)
    run.step, run.position = checkpoint.step, checkpoint.run["position"]
    dp, sp = checkpoint.run["layout"]
    same = (dp, sp) == (run.plan.data_parallel, run.plan.sequence_parallel)
    moved = "" if same else f", which was saved at {dp} data x {sp} sequence parallel"
    logger.info(f"Resuming from {checkpoint.path}{moved}.")


def run_record(run: Run, resumed: Checkpoint | None) -> dict[str, Any]:
    """What the run's folder and each checkpoint say about the run."""
    # Figures compare only from the step `since` which the evaluation data has been the same.
    evaluation = {"data": run.spec.eval_content, "since": 0}
    if resumed and (before := resumed.run.get("evaluation", evaluation)) != evaluation:
        evaluation["since"] = before["since"] if before["data"] == evaluation["data"] else resumed.step + 1
    return {
        "identity": run_identity(run.spec),
        "first_format": 1 if run.config.began_in_format_1 else FORMAT,
        "resume": run.config.train.resume,
        "commits": run.spec.commits,
        "streamed_files": run.spec.streamed_files,
        "batch_settings": _batch_settings(run.config),
        "warmup_ratio": run.config.train.warmup_ratio,
        "limits": _limits(run.config),
        "evaluation": evaluation,
        "layout": [run.plan.data_parallel, run.plan.sequence_parallel],
        "template_options": report.template_options(run.spec.corpus),
        **export_record(run.config, run.spec.pretrained, run.setup.dtype),
    }


def _batch_settings(config: Config) -> list[int | None]:
    return [config.train.grad_accum, config.train.global_batch_size]


def _limits(config: Config) -> list[Any]:
    """The settings that can end a run before its last step."""
    train = config.train
    return [train.patience, train.patience and train.keep_best, config.data.streaming and train.epochs]


def _start_from(run: dict[str, Any], folder: Path | str) -> str:
    setting = f"model.{'adapter' if run['identity']['lora']['r'] else 'name'}={folder}"
    return setting + " and model.init=pretrained" * (run["identity"]["model"]["weights"] is None)


def _as_it_began(config: Config, before: dict[str, Any]) -> Config:
    """What the settings leave open stays as the run had it."""
    identity, train, rope = before["identity"], config.train, config.model.rope
    if began_in_format_1(before):
        config = config.for_format_1_run()
    if "turns" not in config.data.model_fields_set:  # a run that does not name the setting is from before it
        config = config.with_(data={"turns": identity["data"].get("data.turns", "whole")})
    schedule = identity["schedule"]
    if train.lr_schedule == "constant" and train.warmup_steps is None:  # a longer run warms up no longer
        same = config.schedule(schedule["max_steps"]).warmup_steps == schedule["warmup_steps"]
        if same or before.get("warmup_ratio") == train.warmup_ratio:
            config = config.with_(train={"warmup_steps": schedule["warmup_steps"]})
    key = "original_max_position_embeddings"  # release 0.1.0 took Qwen3's from its config
    if rope and key not in rope and (length := (identity["model"].get("rope_parameters") or {}).get(key)):
        config = config.with_(model={"rope": rope | {key: length}})
    return config


def _count_again(
    config: Config, ranks: Ranks, before: dict[str, Any], step: int, problem: str, anew: str, *, own: bool
) -> RunSpec:
    """Count the run with the rows of a step as they were, and refuse it if it is no longer the same run.

    `anew` says how a new run starts from its weights. It is the `own` run of this `output_dir`, or another folder's.
    """
    identity = before["identity"]
    rows = identity["schedule"]["rows_per_step"]
    # The same batch settings on other ranks mean the same steps. Others must come to the same steps by themselves.
    unchanged = before["batch_settings"] == _batch_settings(config) or config.train.global_batch_size == rows
    kept = {"resumed_rows_per_step": rows if unchanged else None, "commits": before.get("commits")}
    spec = RunSpec.count(_as_it_began(config, before), ranks, **kept)
    if (stream := spec.corpus.stream) and len(earlier := before.get("streamed_files", [])) == len(stream.files):
        ranks.run_on_rank0(lambda: versions.require_unchanged(stream.files, earlier, spec.streamed_files, problem))
    if changes := differences(identity, run_identity(spec)):
        listed = "".join(f"\n  {change}" for change in changes)
        hint = f"Undo that, or {'set another output_dir' if own else 'remove train.resume'} to start afresh."
        if all(change.startswith("schedule") for change in changes) and changes[0].startswith("schedule: max_steps"):
            hint = (
                f"Its {identity['schedule']['decay']} schedule spans {identity['schedule']['max_steps']:,} steps, and "
                "only a run that began with train.lr_schedule=constant can change its length."
            )
        hint += f" To train on from its weights, start a new run: {anew}."
        if "data.turns" not in identity["data"] and any(change.startswith("data: content") for change in changes):
            hint += (
                " If the data is unchanged, this release has corrected how it is read: the run began without some "
                "field, row or flag. Name such a field in data.ignore_fields, or take the model with `ulysft export`."
            )
        raise ranks.agreed(UserError(f"{problem}, and this is another run:{listed}\n", hint))
    if step > spec.plan.max_steps:
        problem = f"{problem}: it has taken {step:,} steps, and these settings come to {spec.plan.max_steps:,}."
        raise ranks.agreed(UserError(problem, f"Set train.max_steps={step} or more."))
    return spec
