"""Estimates a run's peak memory, and chooses the `memory` settings that are on `auto` so that the run fits."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import torch

from ulysft.config import Config
from ulysft.config.deepspeed.json_file import AUTO
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.registry import Mixers, mixer_for
from ulysft.model.experts.packed import Placement
from ulysft.model.forward.recompute import (
    RecomputeGroups,
    SavedSizes,
    plan_recompute_groups,
    recompute_count_for_least_memory,
    saved_bytes_by_layer,
)
from ulysft.model.hf.loading import choose_dtype, model_spec_of
from ulysft.model.hf.router_loss import router_aux_loss_weight
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.planning.footprint import FP32_BYTES, Footprint, Hardware, model_state_parts, zero_buffer_bytes
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.trace import StepShape, activation_bytes, working_bytes
from ulysft.pretrained.model_config import Pretrained
from ulysft.sampling.in_job import sampling_bytes
from ulysft.steps import StepPlan
from ulysft.topology import choose_sequence_parallel
from ulysft.units import GIB

T = TypeVar("T")

# These two are allowances, not measurements.
_CUDA_CONTEXT_BYTES = 2 * GIB  # It includes NCCL's and cuBLAS's buffers.
_PROCESS_BYTES = 3 * GIB  # A rank's Python and libraries take this much of the host.
_ACTIVATION_PARTS = ("kept activations", "activations inside layers", "working activations")


@dataclass(frozen=True)
class MemoryModel:
    """Everything that a run's memory depends on. `footprint()` gives the estimate.

    The activations are measured by tracing the model on the meta device, which takes about a second. So the searches
    here first try a lower bound that needs no trace.
    """

    config: Config
    pretrained: Pretrained
    hardware: Hardware
    seq_len: int
    sp: int
    dtype: torch.dtype
    supervised_share: float  # The share of a row's tokens that have labels.
    param_counts: ParameterCounts
    teacher: Pretrained | None = None
    trains: bool = True
    # Changed copies share this cache. They may differ in the hardware, the ZeRO settings and all that its keys hold.
    traces: dict[Any, Any] = field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def of(
        cls,
        config: Config,
        pretrained: Pretrained,
        hardware: Hardware,
        seq_len: int,
        supervised: float,
        *,
        trains: bool = True,
    ) -> Self:
        """Build the model for these settings, which give the precision and the sequence-parallel size."""
        dtype = choose_dtype(config, hardware.device, is_planned=not hardware.started)
        sizes = ParameterCounts.of(config, pretrained, trains=trains)
        return cls(config, pretrained, hardware, seq_len, 1, dtype, supervised, sizes, trains=trains).with_seq_len(
            seq_len
        )

    @cached_property
    def model_spec(self) -> ModelSpec:
        return model_spec_of(self.config, self.pretrained)

    @cached_property
    def router_aux_loss(self) -> float:
        """The weight of the routers' load-balancing loss, which is zero if that is not trained."""
        return router_aux_loss_weight(self.config, self.pretrained) if self.trains else 0.0

    @property
    def precision(self) -> str:
        """`train.precision`, with `auto` resolved."""
        if self.config.train.precision == "fp8":
            return "fp8"
        return "bf16" if self.dtype == torch.bfloat16 else "fp32"

    @property
    def trained_layers(self) -> range:
        """The layers that have a backward pass."""
        return range(self.param_counts.lowest_trained_layer, len(self.model_spec.layers))

    @property
    def micro_batch_tokens(self) -> int:
        return self.seq_len * self.config.train.micro_batch_size

    def with_seq_len(self, seq_len: int) -> Self:
        """Return a copy with a new row length, and with the sequence-parallel size that the settings give for it."""
        setting, hardware = self.config.train.sequence_parallel, self.hardware
        sp = choose_sequence_parallel(
            setting, hardware.world_size, hardware.ranks_per_node, seq_len, self.pretrained.query_heads
        )
        return replace(self, seq_len=seq_len, sp=sp)

    def with_ds_config(self, name: str) -> Self:
        return replace(self, config=self.config.with_(ds_config=name))

    def ds_config_options(self) -> list[Self]:
        """Return this run under each JSON that it may use: the one that it names, or those that `auto` chooses from."""
        if self.config.ds_config != AUTO:
            return [self]
        if not self.hardware.has_gpus:  # There is nowhere to offload to, and ZeRO-3 needs the least memory.
            return [self.with_ds_config("zero3_no_offload")]
        return [self.with_ds_config(name) for name in ("zero3_no_offload", "zero2", "zero3_ulysses")]

    def step_layout(self, rows: int | None = None) -> StepPlan:
        """Return the batch sizes of one step, for data with this many `rows`. The run's length need not be known."""
        world_size = self.hardware.world_size
        return self.config.plan(
            rows=rows, seq_len=self.seq_len, max_steps=1, world_size=world_size, sequence_parallel=self.sp
        )

    def footprint(self) -> Footprint:
        """Estimate the memory, with every setting that is on `auto` resolved so that the run fits if it can.

        Of several JSONs, this takes the first that fits, or else the closest. `ds_choice.py` finds the fastest.
        """
        if self.config.ds_config != AUTO:
            return self._keep_activations_if_room(self._footprint_with_needed_savings())
        footprints = (option.footprint() for option in self.ds_config_options())
        return self.footprint_if_fits() or min(footprints, key=lambda footprint: footprint.excess)

    def footprint_if_fits(self) -> Footprint | None:
        """Return the footprint, or None if the run does not fit. A hopeless run is ruled out without a trace."""
        if self.config.ds_config == AUTO:
            footprints = (option.footprint_if_fits() for option in self.ds_config_options())
            return next(filter(None, footprints), None)
        leanest = replace(self.memory_config(), recompute=self._recompute_counts()[-1])
        offloaded = replace(leanest, offload=self.hardware.has_gpus)
        if not self._lower_bound(leanest).fits and not self._lower_bound(offloaded).fits:
            return None
        footprint = self.footprint()
        return footprint if footprint.fits else None

    def memory_config(self) -> MemoryConfig:
        """Return the memory settings before any search: nothing is kept, offloaded or recomputed for `auto`."""
        memory = MemoryConfig.choose(
            self.config.memory,
            self.model_spec,
            tokens=self.micro_batch_tokens,
            sp=self.sp,
            gpu=self.hardware.has_gpus,
            threads=self.hardware.threads,
        )
        return replace(memory, keep_activations=self._layers_asked_to_keep(), fp8=self.config.train.precision == "fp8")

    def expert_placement(self, memory: MemoryConfig, rank: int = 0) -> Placement | None:
        """Return where a rank keeps the packed experts, if there are any. They go where ZeRO puts the other weights."""
        if self.param_counts.expert_format is None:
            return None
        zero = self.config.deepspeed
        if zero.stage != 3:
            return Placement(memory.experts_per_slice)
        on_host = zero.offloads_parameters and self.hardware.has_gpus
        return Placement(memory.experts_per_slice, self.hardware.world_size, rank, on_host)

    def recompute_groups(self, memory: MemoryConfig) -> RecomputeGroups:
        """Return the groups of layers that are recomputed together."""
        return plan_recompute_groups(self.model_spec, self.trained_layers, memory.recompute, memory.keep_attention)

    def mixers(self, memory: MemoryConfig) -> Mixers:
        """Return the mixers of rank 0, which has the most heads. They have no kernels, and serve only for counting."""
        return {
            shape: mixer_for(shape, None, SequenceParallelGroup(self.sp), memory, torch.device("meta"))
            for shape in self.model_spec.mixer_shapes
        }

    def _layers_asked_to_keep(self) -> int:
        """Return the number of layers that `memory.keep_activations` explicitly asks for."""
        setting = self.config.memory.keep_activations
        if setting == "auto":
            return 0
        if setting is True:
            return len(self.trained_layers)
        return min(setting, len(self.trained_layers))

    def _recompute_counts(self) -> range:
        """Return the numbers of recomputed layers that `memory.recompute_layers` allows."""
        setting, layers = self.config.memory.recompute_layers, self.trained_layers
        if setting != "auto" and setting is not True:
            count = min(setting, len(layers))
            return range(count, count + 1)
        leanest = recompute_count_for_least_memory(self.model_spec, layers, self.config.memory.keep_attention)
        if setting is True:
            return range(leanest, leanest + 1)
        return range(min(leanest, len(layers) - self._layers_asked_to_keep()) + 1)

    def _footprint_with_needed_savings(self) -> Footprint:
        """Resolve offloading and recomputation: offload only if the GPU needs it, and recompute as little as fits."""
        memory, counts = self.memory_config(), self._recompute_counts()
        if not self.hardware.has_gpus or self.config.memory.offload_activations != "auto":
            return self._recompute_fewest_layers(memory, counts)

        fastest = replace(memory, recompute=counts[0])
        if not self._lower_bound(fastest).device_excess:
            footprint = self._traced_footprint(fastest)
            if not footprint.device_excess:
                return footprint

        offloaded = self._recompute_fewest_layers(replace(memory, offload=True), counts)
        if offloaded.fits and offloaded.memory.recompute == counts[0]:
            return offloaded
        # Offloading alone is not enough. With a small host, recomputing on the GPU may do better.
        if self._lower_bound(replace(memory, recompute=counts[-1])).device_excess:
            return offloaded
        on_gpu = self._recompute_fewest_layers(memory, counts)
        return min(on_gpu, offloaded, key=lambda footprint: (footprint.excess, footprint.memory.recompute))

    def _recompute_fewest_layers(self, memory: MemoryConfig, counts: range) -> Footprint:
        """Return the footprint for the first of `counts` at which the kept activations have room, or for the last."""
        keeps_on_gpu = self.hardware.has_gpus and not memory.offload

        def has_room(estimate: Callable[[MemoryConfig], Footprint], count: int) -> bool:
            footprint = estimate(replace(memory, recompute=count))
            return not (footprint.device_excess if keeps_on_gpu else footprint.host_excess)

        index = bisect_left(counts[:-1], True, key=lambda count: has_room(self._lower_bound, count))
        if not has_room(self._traced_footprint, counts[index]):
            index = bisect_left(counts[:-1], True, lo=index, key=lambda count: has_room(self._traced_footprint, count))
        return self._traced_footprint(replace(memory, recompute=counts[index]))

    def _keep_activations_if_room(self, footprint: Footprint) -> Footprint:
        """Resolve `memory.keep_activations=auto`: as many layers as there is room for, unless memory is being saved."""
        memory = footprint.memory
        saves_memory = memory.offload or memory.recompute or not memory.keep_attention
        if self.config.memory.keep_activations != "auto" or saves_memory or not footprint.has_room_to_spare:
            return footprint

        def footprint_keeping(count: int) -> Footprint:
            return self._traced_footprint(replace(memory, keep_activations=count))

        # The counts start at 1, so the index of the first that is too large equals the last that has room.
        counts = range(1, len(self.trained_layers) + 1)
        best_count = bisect_left(counts, True, key=lambda count: not footprint_keeping(count).has_room_to_spare)
        return footprint_keeping(best_count)

    def _lower_bound(self, memory: MemoryConfig) -> Footprint:
        """Return the footprint without the working activations, which would need a trace."""
        return self._sum_parts(memory, working=0)

    def _traced_footprint(self, memory: MemoryConfig) -> Footprint:
        """Return the full footprint for these exact settings."""
        # The working activations depend only on whether any layer is recomputed, so many settings share one trace.
        traced_settings = replace(memory, keep_activations=0, recompute=min(1, memory.recompute))
        return self._sum_parts(memory, working=self._trace(working_bytes, traced_settings))

    def _trace(self, measure: Callable[[Config, Pretrained, MemoryConfig, StepShape], T], memory: MemoryConfig) -> T:
        """Call a function of `trace.py`, unless its result is in the cache."""
        shape = StepShape(
            self.micro_batch_tokens,
            self.supervised_share,
            self.sp,
            self.dtype,
            self.hardware.has_gpus,
            expert_format=self.param_counts.expert_format,
            expert_placement=self.expert_placement(memory),
            has_balance_loss=self.router_aux_loss > 0,
        )
        key = (measure, memory, shape, self.config.lora.model_dump_json())
        if key not in self.traces:
            self.traces[key] = measure(self.config, self.pretrained, memory, shape)
        return self.traces[key]

    def _sum_parts(self, memory: MemoryConfig, working: int) -> Footprint:
        """Assemble the footprint from all its parts, with `working` bytes of working activations."""
        hardware, zero = self.hardware, self.config.deepspeed
        tokens_per_rank = -(-self.micro_batch_tokens // self.sp)
        checkpoints = saved_bytes_by_layer(self.model_spec, self.mixers(memory), tokens_per_rank, self.dtype)
        groups = self.recompute_groups(memory)
        # Recomputed layers keep no activations, whatever was asked for.
        keeping_layers = groups.layers_keeping_activations(memory.keep_activations)
        memory = replace(memory, keep_activations=len(keeping_layers))

        device, host = model_state_parts(zero, self.param_counts, self.dtype, hardware)
        checkpoint_parts = host if memory.offload else device
        checkpoint_parts["kept activations"] = groups.peak(checkpoints)
        if keeping_layers:
            device["activations inside layers"] = self._inner_activation_bytes(keeping_layers, memory, checkpoints)
        device["working activations"] = working
        self._add_parts_of_task(device, host, tokens_per_rank)
        hidden = self.model_spec.hidden_size
        device["ZeRO's buffers"] = zero_buffer_bytes(zero, self.param_counts, self.dtype, hardware, hidden, working)
        if hardware.has_gpus:
            device["CUDA context"] = _CUDA_CONTEXT_BYTES
        else:  # A CPU rank's device is the host.
            host |= device
            device = {}
        if not hardware.started:
            host["processes"] = _PROCESS_BYTES
        node = {part: size * hardware.ranks_per_node for part, size in host.items()}
        return Footprint(hardware, self.config.ds_config, memory, device, node)

    def _add_parts_of_task(self, device: dict[str, int], host: dict[str, int], tokens_per_rank: int) -> None:
        """Add what a task holds beside the trained model. The parts must have the step's activations already."""
        sampling, itemsize = self.config.get_task().sampling, self.dtype.itemsize
        if self.teacher is not None:
            targets = min(tokens_per_rank, math.ceil(self.micro_batch_tokens * self.supervised_share))
            device["teacher"] = (self.teacher.vocab_size + targets) * self.teacher.text_config.hidden_size * itemsize
        if sampling and sampling.keeps_starting_weights:
            host["starting weights"] = self.param_counts.trained * FP32_BYTES // self.hardware.world_size
        if sampling and sampling.is_in_job:  # It runs between two steps, and so can use the room of the activations.
            longest = min(self.seq_len, self.pretrained.max_positions)
            counts = self.param_counts
            # The sampler expands the experts, unless the run is in 4 bits.
            experts = counts.packed_bytes(self.dtype) if self.config.model.load_in_4bit else counts.packed * itemsize
            needed = counts.weight_bytes(self.dtype) + experts + sampling_bytes(self.pretrained, longest, itemsize)
            device["sampler"] = max(0, needed - sum(device.get(part, 0) for part in _ACTIVATION_PARTS))

    def _inner_activation_bytes(
        self, layers: list[int], memory: MemoryConfig, checkpoints: Sequence[SavedSizes]
    ) -> int:
        """Return how many more bytes these layers hold on the device because they keep their activations."""
        by_layer = self._trace(activation_bytes, replace(memory, keep_activations=0, recompute=0, offload=False))
        total = sum(by_layer[index] for index in layers)
        if memory.offload:  # Their graphs hold on to the tensors that are also copied to the host.
            total += sum(sum(checkpoints[index]) for index in layers)
        if self.config.deepspeed.stage == 3:  # bitsandbytes' graphs hold on to the gathered 4-bit weights.
            total += sum(self.param_counts.layers[index].quantized // 2 for index in layers)
        return total
