"""What to change when a run does not fit: before it starts, and once it has run out."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ulysft.errors import Failure
from ulysft.model.forward.recompute import leanest_count
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.memory import MemoryModel
from ulysft.planning.parameters import ParameterCounts

# Where memory has run out: on a GPU, on the host beside it, or in a run that has no GPU.
GPU, HOST, CPU = "gpu", "host", "cpu"


class Change(NamedTuple):
    key: str
    value: Any
    frees: tuple[str, ...] = ()  # where it surely helps. The others are advised only when the plan shows a gain.

    def __str__(self) -> str:
        return f"{self.key}={'null' if self.value is None else str(self.value).lower()}"


def remedy(model: MemoryModel) -> tuple[list[str], MemoryModel] | None:
    """Overrides that make it fit on this hardware."""
    taken: list[Change] = []
    best = model.footprint()
    for change in _changes(model, best.memory):
        found = changed(model, [*taken, change]).footprint()
        if (found.device_excess, found.host_excess) < (best.device_excess, best.host_excess):
            taken, best = [*taken, change], found
        if best.fits:
            for earlier in taken[:-1]:  # the last change may have made it needless
                if changed(model, fewer := [one for one in taken if one is not earlier]).footprint().fits:
                    taken = fewer
            return [*map(str, taken), *map(str, batch_changes(final := changed(model, taken), model))], final
    return None


def batch_changes(new: MemoryModel, old: MemoryModel) -> list[Change]:
    """What another `sp` needs beside it: where both batch sizes are set, they hold for one `sp` only."""
    train = old.config.train
    return [Change("train.grad_accum", None)] * bool(new.sp != old.sp and train.global_batch_size and train.grad_accum)


def hint_to_fit(model: MemoryModel) -> str:
    found = remedy(model)
    return f"It would fit with {' '.join(found[0])}" if found else "It needs more memory or nodes, or shorter rows"


def out_of_memory(model: MemoryModel, memory: MemoryConfig, *, on_gpu: bool) -> Failure:
    place = GPU if on_gpu else HOST if model.hardware.gpu else CPU
    options = [*(str(one) for one in _changes(model, memory) if place in one.frees), "a shorter data.seq_len"]
    hint = f"Try, in this order: {', '.join(options)}. `ulysft plan` shows what takes the room."
    return Failure(f"Out of {'GPU' if on_gpu else 'host'} memory.", hint)


def _changes(model: MemoryModel, memory: MemoryConfig) -> Iterator[Change]:
    """The cheapest first, and those that keep the result before LoRA and 4 bits."""
    config, heads, zero = model.config, model.pretrained.heads, model.config.deepspeed
    if memory.keep_activations:
        yield Change("memory.keep_activations", False, (GPU, CPU))
    if config.train.micro_batch_size > 1:
        yield Change("train.micro_batch_size", 1, (GPU, HOST, CPU))
    for sp in sorted({n for n in (model.hardware.ranks_per_node, model.hardware.world_size) if model.sp < n}):
        yield Change("train.sequence_parallel", sp, (GPU, HOST, CPU))
    if config.memory.offload_activations != "auto":
        yield Change("memory.offload_activations", "auto", (HOST,) * memory.offload)
    if model.hardware.gpu and not memory.offload:
        yield Change("memory.offload_activations", True, (GPU,))
    yield Change("ds_config", "zero3_ulysses", (GPU,) * (not zero.offloads_parameters))
    yield Change("ds_config", "zero3_no_offload", (HOST,) * zero.offloads_optimizer)
    if memory.head_groups < -(-heads // model.sp):
        yield Change("memory.head_groups", heads, (GPU, CPU))
    if memory.tile > 1:
        yield Change("memory.tile", max(1, memory.tile // 4), (GPU, CPU))
    kept = (HOST if memory.offload else GPU, CPU)
    if config.memory.recompute_layers != "auto":
        yield Change("memory.recompute_layers", "auto")
    if memory.recompute < leanest_count(model.model_spec, model.trained_layers, memory.keep_attention):
        yield Change("memory.recompute_layers", True, kept)
    if memory.keep_attention:
        yield Change("memory.keep_attention", False, kept)
    if config.model.init == "pretrained" and not config.model.freeze:
        if not config.lora.r:
            yield Change("lora.r", 16)
        yield Change("model.load_in_4bit", True)


def changed(model: MemoryModel, changes: list[Change]) -> MemoryModel:
    for key, value, _ in changes:
        section, _, name = key.partition(".")
        config = model.config.with_(**{section: {name: value} if name else value})
        model = replace(model, config=config, sp=value if name == "sequence_parallel" else model.sp)
        if section in ("lora", "model"):
            model = replace(model, sizes=ParameterCounts.of(config, model.pretrained))
    return model
