"""Suggests settings that save memory, for a run that does not fit and for one that has run out."""

from collections.abc import Iterator
from dataclasses import replace
from enum import Flag, auto
from typing import Any, NamedTuple

from ulysft.errors import Failure
from ulysft.model.forward.recompute import recompute_count_for_least_memory
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.memory import MemoryModel
from ulysft.planning.parameters import ParameterCounts

_SUGGESTED_LORA_RANK = 16


class Pool(Flag):
    """The kinds of memory that a run can run out of."""

    NONE = 0
    GPU = auto()
    HOST = auto()  # The host's memory, in a run on GPUs.
    CPU = auto()  # The host's memory, in a run that has no GPU.
    ALL = GPU | HOST | CPU


class Change(NamedTuple):
    """An override of one setting. It prints as the user would type it."""

    key: str
    value: Any
    frees: Pool = Pool.NONE  # Where it surely helps. Elsewhere it is advised only if the plan shows a gain.

    def __str__(self) -> str:
        value = "null" if self.value is None else str(self.value).lower()
        return f"{self.key}={value}"


class Remedy(NamedTuple):
    overrides: list[str]
    model: MemoryModel  # The run with these overrides.


def apply_changes(model: MemoryModel, changes: list[Change]) -> MemoryModel:
    """Return the memory model of the same run with these settings changed."""
    for change in changes:
        section, _, name = change.key.partition(".")
        config = model.config.with_(**{section: {name: change.value} if name else change.value})
        model = replace(model, config=config)
        if name == "sequence_parallel":
            model = replace(model, sp=change.value)
        if section in ("lora", "model"):
            model = replace(model, param_counts=ParameterCounts.of(config, model.pretrained, trains=model.trains))
    return model


def find_remedy(model: MemoryModel) -> Remedy | None:
    """Find overrides that make the run fit on its hardware, by adding the cheapest savings until it does."""
    changes: list[Change] = []
    best = model.footprint()
    for change in _savings(model, best.memory):
        footprint = apply_changes(model, [*changes, change]).footprint()
        if footprint.excess < best.excess:
            changes.append(change)
            best = footprint
        if best.fits:
            changes = _without_needless_changes(model, changes)
            fitting_model = apply_changes(model, changes)
            changes += batch_changes(fitting_model, model)
            return Remedy([str(change) for change in changes], fitting_model)
    return None


def batch_changes(new: MemoryModel, old: MemoryModel) -> list[Change]:
    """Return what must change along with `sp`. Where both batch sizes are set, they agree for one `sp` only."""
    train = old.config.train
    if new.sp != old.sp and train.global_batch_size and train.grad_accum:
        return [Change("train.grad_accum", None)]
    return []


def hint_to_fit(model: MemoryModel) -> str:
    """Say what would make the run fit, in a sentence without its full stop."""
    remedy = find_remedy(model)
    if remedy is None:
        return "No settings make the run fit, so use more nodes, more memory or a shorter data.seq_len"
    return f"The run fits with these overrides: {' '.join(remedy.overrides)}"


def out_of_memory(model: MemoryModel, memory: MemoryConfig, *, on_gpu: bool) -> Failure:
    """Build the error for a run that has run out of memory, with the settings that surely free some."""
    host_pool = Pool.HOST if model.hardware.has_gpus else Pool.CPU
    pool = Pool.GPU if on_gpu else host_pool
    options = [str(change) for change in _savings(model, memory) if pool in change.frees]
    options.append("a shorter data.seq_len")
    hint = f"Try these settings, in this order: {', '.join(options)}. `ulysft plan` shows what uses the memory."
    return Failure(f"Out of {'GPU' if on_gpu else 'host'} memory.", hint)


def _without_needless_changes(model: MemoryModel, changes: list[Change]) -> list[Change]:
    """Drop each earlier change without which the run still fits. The last one, which made it fit, always stays."""
    for candidate in changes[:-1]:
        fewer = [change for change in changes if change is not candidate]
        if apply_changes(model, fewer).footprint().fits:
            changes = fewer
    return changes


def _savings(model: MemoryModel, memory: MemoryConfig) -> Iterator[Change]:
    """Yield the changes that may save memory, cheapest first. LoRA and 4 bits change the result, and come last."""
    config, hardware = model.config, model.hardware
    if memory.keep_activations:
        yield Change("memory.keep_activations", False, Pool.GPU | Pool.CPU)

    # Give each rank fewer tokens.
    if config.train.micro_batch_size > 1:
        yield Change("train.micro_batch_size", 1, Pool.ALL)
    for sp in sorted({hardware.ranks_per_node, hardware.world_size}):
        if sp > model.sp:
            yield Change("train.sequence_parallel", sp, Pool.ALL)

    # Move tensors between the GPU and the host.
    if config.memory.offload_activations != "auto":
        yield Change("memory.offload_activations", "auto", Pool.HOST if memory.offload else Pool.NONE)
    if hardware.has_gpus and not memory.offload:
        yield Change("memory.offload_activations", True, Pool.GPU)
    yield Change("ds_config", "zero3_ulysses", Pool.NONE if config.deepspeed.offloads_parameters else Pool.GPU)
    yield Change("ds_config", "zero3_no_offload", Pool.HOST if config.deepspeed.offloads_optimizer else Pool.NONE)

    # Work in smaller chunks.
    heads = model.pretrained.query_heads
    heads_per_rank = -(-heads // model.sp)
    if memory.head_groups < heads_per_rank:
        yield Change("memory.head_groups", heads, Pool.GPU | Pool.CPU)
    if memory.tile > 1:
        yield Change("memory.tile", max(1, memory.tile // 4), Pool.GPU | Pool.CPU)
    if memory.experts_per_slice > 1 and model.param_counts.packed:
        yield Change("memory.experts_per_slice", max(1, memory.experts_per_slice // 4), Pool.GPU | Pool.CPU)

    # Keep less for the backward pass.
    activation_pools = (Pool.HOST if memory.offload else Pool.GPU) | Pool.CPU
    if config.memory.recompute_layers != "auto":
        yield Change("memory.recompute_layers", "auto")
    if memory.recompute < recompute_count_for_least_memory(
        model.model_spec, model.trained_layers, memory.keep_attention
    ):
        yield Change("memory.recompute_layers", True, activation_pools)
    if memory.keep_attention:
        yield Change("memory.keep_attention", False, activation_pools)

    # Train and store fewer weights.
    if config.model.init == "pretrained" and not config.model.freeze:
        if not config.lora.r:
            yield Change("lora.r", _SUGGESTED_LORA_RANK)
        yield Change("model.load_in_4bit", True)
