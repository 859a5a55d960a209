"""A run's settings as it has resolved them, which are shown at its start and saved in its folder."""

import json
from collections.abc import Iterator
from pathlib import Path

import torch

from ulysft.config import Config, to_yaml
from ulysft.config.loading import to_public_yaml
from ulysft.data import report
from ulysft.runtime import disk
from ulysft.steps import Schedule, StepPlan
from ulysft.tracking.sender import RESOLVED_SETTINGS
from ulysft.training.run import Run


def summary(run: Run) -> str:
    """Return the lines that a run prints before it loads the model."""
    lines = [
        *_describe_model(run),
        *report.describe_data(run.spec.corpus),
        *run.spec.task.describe_settings(),
        _describe_steps(run.plan, run.spec.schedule),
        _describe_layout(run),
        *_describe_computation(run),
        f"Output: {run.config.output_dir}",
    ]
    return "\n".join(lines)


def write_settings(given: Config, run: Run, folder: Path) -> None:
    """Save the settings as they were `given`, for reuse, and as this run has resolved them, for the record."""
    given = given.with_(data={"turns": run.config.data.turns})  # A resumed run may have taken this from its record.
    text, text_without_secrets = to_yaml(given), to_public_yaml(given)
    has_secrets = text != text_without_secrets
    if not (has_secrets and disk.write_private_text(folder / "config.yaml", text)):
        disk.write_text(folder / "config.yaml", text_without_secrets)
    disk.write_text(folder / RESOLVED_SETTINGS, to_public_yaml(_resolved_config(run)))
    disk.write_text(folder / "ds_config.json", json.dumps(run.ds_config, indent=2) + "\n")


def _describe_model(run: Run) -> Iterator[str]:
    config, sizes, pretrained = run.config, run.setup.param_counts, run.spec.pretrained
    facts = [f"Model: {pretrained.name}", f"{sizes.total:,} parameters"]
    if config.model.init == "random":
        facts.append("from random weights")
    if sizes.active < sizes.total:
        facts.append(f"{sizes.active:,} active for each token")
    if config.lora.r:
        facts.append(f"of which LoRA trains {sizes.trained:,}")
    if config.model.freeze:
        facts.append(f"of which {sizes.total - sizes.trained:,} are frozen")
    yield ", ".join(facts)

    if config.model.adapter:
        yield f"Adapter: {config.model.adapter}, of rank {config.lora.r}"
    added_tokens = len(pretrained.added_token_ids) - len(pretrained.stop_token_ids)
    if added_tokens:
        old_size = pretrained.stored_vocab_size
        growth = f"; the vocabulary grows from {old_size:,} to {pretrained.vocab_size:,}" if old_size else ""
        yield f"Added tokens: {added_tokens:,}{growth}"
    for token_id in pretrained.stop_token_ids:
        token = run.spec.corpus.vocabulary.describe(token_id)
        yield f"Stop token: {token} is new to the model, so its embedding rows are trained too"


def _describe_steps(plan: StepPlan, schedule: Schedule) -> str:
    text = f"Steps: {plan.max_steps:,} of {plan.rows_per_step:,} {'rows' if plan.rows_per_step > 1 else 'row'} each"
    if _empty_rows(plan):
        text += f", filled up with {_empty_rows(plan)} empty"
    if schedule.highest_learning_rate == schedule.peak:
        return f"{text}; learning rate {schedule.peak:g}, {schedule.decay}"
    return (
        f"{text}; learning rate up to {schedule.highest_learning_rate:g} and not {schedule.peak:g}, "
        f"because the run is shorter than its {schedule.warmup_steps:,} warm-up steps"
    )


def _describe_layout(run: Run) -> str:
    plan, zero = run.plan, run.config.deepspeed
    is_offloaded = {
        "optimizer": zero.offloads_optimizer,
        "weights": zero.offloads_parameters,
        "activations": run.setup.memory.offload,
    }
    offloaded = ", ".join(part for part in is_offloaded if is_offloaded[part])
    text = (
        f"Layout: {plan.data_parallel} data parallel x {plan.sequence_parallel} sequence parallel on "
        f"{run.ranks.device.type}; ZeRO-{zero.stage} (ds_config={run.config.ds_config})"
    )
    return f"{text}, offloading {offloaded}" if offloaded else text


def _describe_computation(run: Run) -> Iterator[str]:
    setup, memory = run.setup, run.setup.memory
    kernels = " and ".join(dict.fromkeys(kernel.title for kernel in setup.kernels.values()))
    fused = ", fused" if memory.fuse else ""
    tiling = f"tiles of {memory.tile:,} tokens, head groups {memory.head_groups}"
    yield f"Kernel: {kernels}, {_precision(run)}; {tiling}{fused}"
    if setup.footprint:
        recomputed = f", and {memory.recompute} are recomputed" if memory.recompute else ""
        layers = len(setup.param_counts.layers)
        yield f"Layers: {memory.keep_activations} of {layers} keep all their activations{recomputed}"
        yield f"Memory: about {setup.footprint.describe()}"


def _resolved_config(run: Run) -> Config:
    plan = run.plan
    return run.config.with_(
        train={
            "max_steps": plan.max_steps,
            "grad_accum": None if _empty_rows(plan) else plan.grad_accum,
            "global_batch_size": plan.rows_per_step,
            "sequence_parallel": plan.sequence_parallel,
            "precision": _precision(run),
            "lr": run.spec.schedule.peak,
        },
        lora=run.config.lora.model_dump(),
        memory=run.setup.memory.settings(),
    )


def _empty_rows(plan: StepPlan) -> int:
    """Return how many places in a step's micro-batches hold no row, as after a resume on more ranks."""
    return plan.micro_batch_size * plan.grad_accum * plan.data_parallel - plan.rows_per_step


def _precision(run: Run) -> str:
    return "bf16" if run.setup.dtype == torch.bfloat16 else "fp32"
