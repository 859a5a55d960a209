"""A run's settings as it has resolved them, which are shown at its start and saved in its folder."""

import json
from collections.abc import Iterator
from pathlib import Path

from ulysft.config import Config, to_yaml
from ulysft.config.loading import to_public_yaml
from ulysft.data import report
from ulysft.planning.plan import describe_adapters_and_experts
from ulysft.runtime import disk
from ulysft.steps import Schedule, StepPlan
from ulysft.tracking.sender import RESOLVED_SETTINGS
from ulysft.training.run import Run
from ulysft.units import format_count


def summary(run: Run) -> str:
    """Return the lines that a run prints before it loads the model."""
    lines = [
        *_describe_model(run),
        *report.describe_data(run.spec.corpus),
        *run.spec.task.describe_settings(),
        _describe_steps(run.plan),
        _describe_learning_rate(run.spec.schedule),
        *_describe_layout(run),
        *_describe_computation(run),
        f"Output: {run.config.output_dir}",
    ]
    return "\n".join(report.align_labels(lines))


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
    initialization = ", with randomly initialized weights" if config.model.init == "random" else ""
    yield f"Model: {pretrained.name}{initialization}"
    facts = [f"Parameters: {sizes.total:,} in total"]
    if sizes.active < sizes.total:
        facts.append(f"{sizes.active:,} active for each token")
    if config.lora.r:
        facts.append(f"{sizes.trained:,} trained with LoRA")
    elif sizes.trained < sizes.total:
        facts.append(f"{sizes.total - sizes.trained:,} frozen")
    yield ", ".join(facts)
    for label, fact in describe_adapters_and_experts(run.setup.memory_model, run.setup.memory).items():
        yield f"{label}: {fact}"

    if config.model.adapter:
        yield f"Adapter: {config.model.adapter}, with LoRA rank {config.lora.r}"
    added_tokens = len(pretrained.added_token_ids) - len(pretrained.stop_token_ids)
    if added_tokens:
        old_size = pretrained.stored_vocab_size
        growth = f"; the vocabulary grows from {old_size:,} to {pretrained.vocab_size:,} tokens" if old_size else ""
        yield f"Added tokens: {added_tokens:,}{growth}"
    for token_id in pretrained.stop_token_ids:
        token = run.spec.corpus.vocabulary.describe(token_id)
        yield f"Stop token: {token} is new to the model, so its embedding rows are trained too"


def _describe_steps(plan: StepPlan) -> str:
    text = f"Steps: {format_count(plan.max_steps, 'step')}, with {format_count(plan.rows_per_step, 'row')} per step"
    if _empty_rows(plan):
        text += f", plus {format_count(_empty_rows(plan), 'empty row')} to fill the micro-batches"
    return text


def _describe_learning_rate(schedule: Schedule) -> str:
    warmup = format_count(schedule.warmup_steps, "warm-up step")
    if schedule.highest_learning_rate == schedule.peak:
        return f"Learning rate: {schedule.peak:g}, on a {schedule.decay} schedule with {warmup}"
    return (
        f"Learning rate: rises only to {schedule.highest_learning_rate:g} instead of {schedule.peak:g}, "
        f"because the run is shorter than its {warmup}"
    )


def _describe_layout(run: Run) -> Iterator[str]:
    plan, zero = run.plan, run.config.deepspeed
    ranks = format_count(run.ranks.launch.world_size, "GPU" if run.ranks.device.type == "cuda" else "CPU rank")
    yield f"Parallelism: {plan.data_parallel} data parallel x {plan.sequence_parallel} sequence parallel, on {ranks}"
    yield f"DeepSpeed: ZeRO-{zero.stage} (ds_config={run.config.ds_config})"
    is_offloaded = {
        "optimizer state": zero.offloads_optimizer,
        "weights": zero.offloads_parameters,
        "activations": run.setup.memory.offload,
    }
    if offloaded := ", ".join(part for part in is_offloaded if is_offloaded[part]):
        yield f"Offloaded: {offloaded}"


def _describe_computation(run: Run) -> Iterator[str]:
    setup, memory = run.setup, run.setup.memory
    kernels = " and ".join(dict.fromkeys(kernel.title for kernel in setup.kernels.values() if kernel))
    fused = ", fused element-wise operations" if memory.fuse else ""
    yield f"Kernels: {kernels}, in {run.setup.memory_model.precision} precision{fused}"
    head_groups = f", and attention in {memory.head_groups} groups of heads" if memory.head_groups > 1 else ""
    yield f"Tiling: {format_count(memory.tile, 'token')} at a time in each layer (memory.tile){head_groups}"
    if setup.footprint:
        layers = len(setup.param_counts.layers)
        recomputed = f", with recomputation of {format_count(memory.recompute, 'layer')}" if memory.recompute else ""
        verb = "keeps all its" if memory.keep_activations == 1 else "keep all their"
        yield f"Layers: {memory.keep_activations} of {layers} {verb} activations for the backward pass{recomputed}"
        yield f"Memory: an estimated {setup.footprint.describe()}"


def _resolved_config(run: Run) -> Config:
    plan = run.plan
    return run.config.with_(
        train={
            "max_steps": plan.max_steps,
            "grad_accum": None if _empty_rows(plan) else plan.grad_accum,
            "global_batch_size": plan.rows_per_step,
            "sequence_parallel": plan.sequence_parallel,
            "precision": run.setup.memory_model.precision,
            "router_aux_loss": run.spec.router_aux_loss,
            "lr": run.spec.schedule.peak,
        },
        lora=run.config.lora.model_dump(),
        memory=run.setup.memory.settings(),
    )


def _empty_rows(plan: StepPlan) -> int:
    """Return how many places in a step's micro-batches hold no row, as after a resume on more ranks."""
    return plan.micro_batch_size * plan.grad_accum * plan.data_parallel - plan.rows_per_step
