"""A run's settings as it has resolved them: shown at its start, and saved in its folder."""

import json
from collections.abc import Iterator
from itertools import compress
from pathlib import Path

from ulysft.config import Config, to_yaml
from ulysft.config.loading import to_public_yaml
from ulysft.data import report
from ulysft.data.tokenization.vocabulary import Vocabulary
from ulysft.pretrained.model_config import Pretrained
from ulysft.runtime import disk
from ulysft.steps import Schedule
from ulysft.tracking.sender import RESOLVED_SETTINGS
from ulysft.training.run import Run


def summary(run: Run) -> str:
    config, plan, setup, spec = run.config, run.plan, run.setup, run.spec
    zero, memory, sizes = config.deepspeed, setup.memory, setup.sizes
    offloaded = (zero.offloads_optimizer, zero.offloads_parameters, memory.offload)
    on_host = ", ".join(compress(("optimizer", "weights", "activations"), offloaded))
    empty = plan.micro_batch_size * plan.grad_accum * plan.data_parallel - plan.rows_per_step
    kernels = " and ".join(dict.fromkeys(kernel.title for kernel in setup.kernels.values()))
    lines = [
        f"Model: {spec.pretrained.name}, {sizes.total:,} parameters"
        + ", from random weights" * (config.model.init == "random")
        + (f", {sizes.active:,} active for each token" if sizes.active < sizes.total else "")
        + (f", of which LoRA trains {sizes.trained:,}" if config.lora.r else "")
        + (f", of which {sizes.total - sizes.trained:,} are frozen" if config.model.freeze else ""),
        *([f"Adapter: {config.model.adapter}, of rank {config.lora.r}"] if config.model.adapter else []),
        *_tokens(spec.pretrained, spec.corpus.vocabulary),
        *report.summary(spec.corpus),
        *([_dpo(config)] if spec.task.has_reference else []),
        f"Steps: {plan.max_steps:,} of {plan.rows_per_step:,} row{'s' * (plan.rows_per_step > 1)} each"
        + (f", filled up with {empty} empty" if empty else "")
        + f"; {_learning_rate(spec.schedule)}",
        f"Layout: {plan.data_parallel} data parallel x {plan.sequence_parallel} sequence parallel on "
        f"{run.ranks.device.type}; ZeRO-{zero.stage} (ds_config={config.ds_config})"
        + (f", offloading {on_host}" if on_host else ""),
        f"Kernel: {kernels}, {'bf16' if setup.dtype.itemsize == 2 else 'fp32'}; tiles of "
        f"{memory.tile:,} tokens, head groups {memory.head_groups}" + ", fused" * memory.fuse,
        *([_activations(run)] if setup.footprint else []),
        *([f"Memory: about {setup.footprint.describe()}"] if setup.footprint else []),
        f"Output: {config.output_dir}",
    ]
    return "\n".join(lines)


def _learning_rate(schedule: Schedule) -> str:
    if schedule.highest_rate == schedule.peak:
        return f"learning rate {schedule.peak:g}, {schedule.decay}"
    return (
        f"learning rate up to {schedule.highest_rate:g} and not {schedule.peak:g}, because the run is shorter than its "
        f"{schedule.warmup_steps:,} warm-up steps"
    )


def _activations(run: Run) -> str:
    memory, layers = run.setup.memory, len(run.setup.sizes.layers)
    recomputed = f", and {memory.recompute} are recomputed" if memory.recompute else ""
    return f"Layers: {memory.keep_activations} of {layers} keep all their activations{recomputed}"


def _tokens(model: Pretrained, vocabulary: Vocabulary) -> Iterator[str]:
    if added := len(model.token_ids) - len(model.stop_token_ids):
        size = model.stored_vocab_size
        yield f"Added tokens: {added:,}" + (
            f"; the vocabulary grows from {size:,} to {model.vocab_size:,}" if size else ""
        )
    for token in model.stop_token_ids:
        yield f"Stop token: {vocabulary.describe(token)} is new to the model, so its embedding rows are trained too"


def _dpo(config: Config) -> str:
    dpo = config.dpo
    supervised = f", supervised term x {dpo.sft_weight:g}" if dpo.sft_weight else ""
    return f"DPO: {dpo.loss} loss, beta {dpo.beta:g}{supervised}; reference: {dpo.reference or 'the starting model'}"


def write_settings(given: Config, run: Run, folder: Path) -> None:
    """Save the settings as they were `given`, for reuse, and as this run has resolved them, for the record."""
    given = given.with_(data={"turns": run.config.data.turns})  # The first release's runs are from before this setting.
    text, public_text = to_yaml(given), to_public_yaml(given)
    if text == public_text or not disk.write_private_text(folder / "config.yaml", text):
        disk.write_text(folder / "config.yaml", public_text)
    disk.write_text(folder / RESOLVED_SETTINGS, to_public_yaml(_resolved(run)))
    disk.write_text(folder / "ds_config.json", json.dumps(run.ds_config, indent=2) + "\n")


def _resolved(run: Run) -> Config:
    plan = run.plan
    exact = plan.rows_per_step == plan.micro_batch_size * plan.grad_accum * plan.data_parallel
    return run.config.with_(
        train={
            "max_steps": plan.max_steps,
            "grad_accum": plan.grad_accum if exact else None,
            "global_batch_size": plan.rows_per_step,
            "sequence_parallel": plan.sequence_parallel,
            "precision": "bf16" if run.setup.dtype.itemsize == 2 else "fp32",
            "lr": run.spec.schedule.peak,
        },
        lora=run.config.lora.model_dump(),
        memory=run.setup.memory.settings(),
    )
