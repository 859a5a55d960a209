"""What a run needs of device and host memory, by part."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

import torch

from ulysft.config import Config
from ulysft.config.ds_json import AUTO
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.registry import Mixers, mixer_for
from ulysft.model.forward.recompute import Groups, Kept, kept_bytes, leanest_count, plan_groups
from ulysft.model.hf.loading import model_spec_of
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.trace import StepShape, activation_bytes, working_bytes
from ulysft.pretrained.model_config import Pretrained
from ulysft.runtime.environment import rounds_pinned_memory
from ulysft.units import GIB, format_size

T = TypeVar("T")

# Allowances, not measurements: the CUDA context with NCCL's and cuBLAS's buffers, and a rank's Python and libraries.
CONTEXT, PROCESS = 2 * GIB, 3 * GIB
# The share of a card's nominal memory that a run can count on, after the driver's part and fragmentation.
USABLE = 0.95
# Keeping activations is only a gain in speed, so `auto` fills at most these shares of a GPU, or of host memory for CPU
# ranks. The rest is for what the plan does not see, such as a row with many more labels than the first.
_FILL_GPU, _FILL_HOST = 0.85, 0.5


@dataclass(frozen=True)
class Hardware:
    world_size: int
    ranks_per_node: int
    device_memory: int | None  # of one GPU; None for ranks that run on CPUs
    host_memory: int | None  # of one node; None if it is not known
    threads: int = 1
    started: bool = False  # the processes run already, and `host_memory` is what is left beside them

    @property
    def gpu(self) -> bool:
        return self.device_memory is not None


@dataclass(frozen=True)
class Footprint:
    hardware: Hardware
    ds_config: str
    memory: MemoryConfig
    device: dict[str, int]  # of one GPU; empty without GPUs
    host: dict[str, int]  # of one node

    @property
    def device_excess(self) -> int:
        return max(0, sum(self.device.values()) - int((self.hardware.device_memory or 0) * USABLE))

    @property
    def host_excess(self) -> int:
        memory = self.hardware.host_memory
        return 0 if memory is None else max(0, sum(self.host.values()) - memory)

    @property
    def fits(self) -> bool:
        return not self.device_excess and not self.host_excess

    @property
    def has_room_to_spare(self) -> bool:
        device, host = self.hardware.device_memory, self.hardware.host_memory
        if device is not None:
            return sum(self.device.values()) <= _FILL_GPU * device
        return host is None or sum(self.host.values()) <= _FILL_HOST * host

    def describe(self) -> str:
        hardware, parts = self.hardware, []
        if hardware.device_memory:
            size, usable = sum(self.device.values()), f" ({USABLE:.0%} can be used)" * bool(self.device_excess)
            parts.append(f"{format_size(size)} of {format_size(hardware.device_memory)} on a GPU{usable}")
        available = f" of {format_size(hardware.host_memory)}" if hardware.host_memory is not None else ""
        return ", ".join([*parts, f"{format_size(sum(self.host.values()))}{available} on the host"])


@dataclass(frozen=True)
class MemoryModel:
    """All that memory depends on, and the estimate from it."""

    config: Config
    pretrained: Pretrained
    hardware: Hardware
    seq_len: int
    sp: int
    dtype: torch.dtype
    supervised: float  # the share of a row's tokens that have labels
    sizes: ParameterCounts
    # Changed copies share these. They may differ in the hardware, the ZeRO settings and all that the keys hold.
    traces: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @cached_property
    def model_spec(self) -> ModelSpec:
        return model_spec_of(self.config, self.pretrained)

    @property
    def trained_layers(self) -> range:
        return range(self.sizes.lowest, len(self.model_spec.layers))

    def with_ds_config(self, name: str) -> "MemoryModel":
        return replace(self, config=self.config.with_(ds_config=name))

    def ds_config_options(self) -> list["MemoryModel"]:
        """Return this run under each JSON that it may use: the one that it names, or those that `auto` chooses from."""
        if self.config.ds_config != AUTO:
            return [self]
        if not self.hardware.gpu:  # There is nowhere to offload to, and ZeRO-3 needs the least memory.
            return [self.with_ds_config("zero3_no_offload")]
        return [self.with_ds_config(name) for name in ("zero3_no_offload", "zero2", "zero3_ulysses")]

    def footprint(self) -> Footprint:
        """Resolve every setting that is on `auto`, so that the run fits if it can.

        Of several JSONs, this takes the first that fits. `ds_choice.py` finds the fastest.
        """
        if self.config.ds_config != AUTO:
            return self._with_kept_activations(self._footprint_with_needed_savings())
        closest = (option.footprint() for option in self.ds_config_options())
        return self.fitting() or min(closest, key=lambda footprint: (footprint.device_excess, footprint.host_excess))

    def _with_kept_activations(self, footprint: Footprint) -> Footprint:
        """On `auto`, as many layers keep their activations as there is room for, unless memory is being saved."""
        memory = footprint.memory
        saves_memory = memory.offload or memory.recompute or not memory.keep_attention
        if self.config.memory.keep_activations != "auto" or saves_memory or not footprint.has_room_to_spare:
            return footprint

        def keeping(count: int) -> Footprint:
            return self._traced(replace(memory, keep_activations=count))

        counts = range(1, len(self.trained_layers) + 1)
        return keeping(bisect_left(counts, True, key=lambda count: not keeping(count).has_room_to_spare))

    def _footprint_with_needed_savings(self) -> Footprint:
        """On `auto`, activations are offloaded only if the device needs it, and as few layers as fit are recomputed."""
        memory, counts = self.memory_config(), self.recompute_counts()
        if not self.hardware.gpu or self.config.memory.offload_activations != "auto":
            return self._with_fewest(memory, counts)
        # A trace takes a second, so what cannot fit even with no working activations is not traced.
        if not self._with(replace(memory, recompute=counts[0]), 0).device_excess:
            plain = self._traced(replace(memory, recompute=counts[0]))
            if not plain.device_excess:
                return plain
        options = [self._with_fewest(replace(memory, offload=True), counts)]
        enough = options[0].fits and options[0].memory.recompute == counts[0]
        if not enough and not self._with(replace(memory, recompute=counts[-1]), 0).device_excess:
            options.insert(0, self._with_fewest(memory, counts))
        return min(options, key=lambda one: (one.device_excess, one.host_excess, one.memory.recompute))

    def fitting(self) -> Footprint | None:
        """The footprint if it fits. This is quicker where even the leanest settings leave no room to work in."""
        if self.config.ds_config == AUTO:
            return next(filter(None, (option.fitting() for option in self.ds_config_options())), None)
        memory = replace(self.memory_config(), recompute=self.recompute_counts()[-1])
        if not any(self._with(replace(memory, offload=one), 0).fits for one in (memory.offload, self.hardware.gpu)):
            return None
        return found if (found := self.footprint()).fits else None

    def memory_config(self) -> MemoryConfig:
        hardware, tokens = self.hardware, self.seq_len * self.config.train.micro_batch_size
        memory = MemoryConfig.choose(
            self.config.memory, self.model_spec, tokens=tokens, sp=self.sp, gpu=hardware.gpu, threads=hardware.threads
        )
        return replace(memory, keep_activations=self._layers_asked_to_keep)

    @property
    def _layers_asked_to_keep(self) -> int:
        asked, layers = self.config.memory.keep_activations, len(self.trained_layers)
        return 0 if asked == "auto" else layers if asked is True else min(asked, layers)

    def recompute_counts(self) -> range:
        """The numbers of layers that `memory.recompute_layers` allows."""
        asked, layers = self.config.memory.recompute_layers, self.trained_layers
        if asked != "auto" and asked is not True:
            return range(count := min(asked, len(layers)), count + 1)
        leanest = leanest_count(self.model_spec, layers, self.config.memory.keep_attention)
        if asked is True:
            return range(leanest, leanest + 1)
        return range(min(leanest, len(layers) - self._layers_asked_to_keep) + 1)

    def groups(self, memory: MemoryConfig) -> Groups:
        return plan_groups(self.model_spec, self.trained_layers, memory.recompute, memory.keep_attention)

    def mixers(self, memory: MemoryConfig) -> Mixers:
        """On rank 0, which has the most heads."""
        return {
            one: mixer_for(one, None, SequenceParallelGroup(self.sp), memory, torch.device("meta"))
            for one in self.model_spec.mixers
        }

    def _with_fewest(self, memory: MemoryConfig, counts: range) -> Footprint:
        """The first of the `counts` for which the kept activations have room, or else the last."""
        on_device = self.hardware.gpu and not memory.offload

        def has_room(count: int, traced: bool) -> bool:
            changed = replace(memory, recompute=count)
            found = self._traced(changed) if traced else self._with(changed, 0)
            return not (found.device_excess if on_device else found.host_excess)

        first = bisect_left(counts[:-1], True, key=lambda count: has_room(count, False))
        if not has_room(counts[first], True):
            first = bisect_left(counts[:-1], True, lo=first, key=lambda count: has_room(count, True))
        return self._traced(replace(memory, recompute=counts[first]))

    def _traced(self, memory: MemoryConfig) -> Footprint:
        plain = replace(memory, keep_activations=0, recompute=min(1, memory.recompute))
        return self._with(memory, self._trace(working_bytes, plain))

    def _trace(self, measure: Callable[[Config, Pretrained, MemoryConfig, StepShape], T], memory: MemoryConfig) -> T:
        tokens = self.seq_len * self.config.train.micro_batch_size
        shape = StepShape(tokens, self.supervised, self.sp, self.dtype, self.hardware.gpu)
        key = measure, memory, shape, self.config.lora.model_dump_json()
        if key not in self.traces:
            self.traces[key] = measure(self.config, self.pretrained, memory, shape)
        return self.traces[key]

    def _layer_activations(self, layers: list[int], memory: MemoryConfig, checkpoints: Sequence[Kept]) -> int:
        """Return how many more bytes these layers hold on the device because they keep their activations."""
        by_layer = self._trace(activation_bytes, replace(memory, keep_activations=0, recompute=0, offload=False))
        total = sum(by_layer[index] for index in layers)
        if memory.offload:  # Their graphs hold on to the tensors that are also copied to the host.
            total += sum(sum(checkpoints[index]) for index in layers)
        if self.config.deepspeed.stage == 3:  # bitsandbytes' graphs hold on to the gathered 4-bit weights.
            total += sum(self.sizes.layers[index].quantized // 2 for index in layers)
        return total

    def _with(self, memory: MemoryConfig, working: int) -> Footprint:
        config, hardware, sizes = self.config, self.hardware, self.sizes
        zero, size, world = config.deepspeed, self.dtype.itemsize, hardware.world_size
        width = -(-self.seq_len * config.train.micro_batch_size // self.sp)
        checkpoints, groups = kept_bytes(self.model_spec, self.mixers(memory), width, self.dtype), self.groups(memory)
        kept = groups.peak(checkpoints)
        # Recomputed layers keep no activations, whatever was asked for.
        keeping = groups.layers_keeping_activations(memory.keep_activations)
        memory = replace(memory, keep_activations=len(keeping))

        quantized = sum(layer.quantized for layer in sizes.layers)
        weights = (sizes.total - quantized) * size + quantized // 2
        # ZeRO-3 holds the layer that runs and the next unit, and runs further ahead if the JSON lets it.
        layer, live = sizes.layer_elements(self.dtype), zero.get("zero_optimization.stage3_max_live_parameters") or 0
        gathered = max((layer + max(layer, sizes.embedding)) * size, min(int(live) * size, weights))
        bucket = zero.get("zero_optimization.reduce_bucket_size") or self.model_spec.hidden**2
        # A gradient is reduced in float32, from a flattened copy.
        in_layer = (
            max(one.trained for one in sizes.layers) * 4 + int(bucket) * size + (gathered if zero.stage == 3 else 0)
        )
        in_layer += sizes.largest_quantized * size
        # Between two layers, when nothing else is at work, gathered weights are copied out of the all-gather's buffers.
        between_layers = 2 * gathered if zero.stage == 3 and world > 1 and hardware.gpu else 0
        at_ends = sizes.embedding * ((size if zero.stage == 3 else 0) + (size + 8 if sizes.embedding_trained else 0))

        device: dict[str, int] = {}
        host: dict[str, int] = {}
        (host if zero.offloads_parameters else device)["weights"] = weights // (world if zero.stage == 3 else 1)
        if quantized:
            device["4-bit scales"] = quantized // 60  # a byte for each 64 weights, and their own scales
        optimizer = host if zero.offloads_optimizer else device
        optimizer["gradients"] = sizes.trained * (8 if zero.offloads_optimizer else 4) // world
        optimizer["master weights"] = sizes.trained * 4 // world
        optimizer["Adam's moments"] = sizes.trained * 8 // world
        if hardware.gpu and host and rounds_pinned_memory():
            host["pinned buffers' slack"] = sum(host.values()) // 3  # an allowance
        (host if memory.offload else device)["kept activations"] = kept
        if keeping:
            device["activations inside layers"] = self._layer_activations(keeping, memory, checkpoints)
        device["working activations"] = working
        device["ZeRO's buffers"] = max(in_layer, between_layers - working, at_ends - (0 if hardware.gpu else working))
        if hardware.gpu:
            device["CUDA context"] = CONTEXT
        else:
            host, device = host | device, {}
        if not hardware.started:
            host["processes"] = PROCESS
        on_node = {part: size * hardware.ranks_per_node for part, size in host.items()}
        return Footprint(hardware, config.ds_config, memory, device, on_node)
