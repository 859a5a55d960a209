"""What a run needs of device and host memory, by part."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ulysft.config import Config
from ulysft.model.anatomy import Anatomy
from ulysft.model.loading import anatomy_of
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.parameters import ParameterCounts
from ulysft.planning.trace import StepShape, trace_step
from ulysft.pretrained import Pretrained
from ulysft.runtime.environment import rounds_pinned_memory
from ulysft.units import GIB, format_size

# Allowances, not measurements: the CUDA context with NCCL's and cuBLAS's buffers, and a rank's Python and libraries.
CONTEXT, PROCESS = 2 * GIB, 3 * GIB
# The share of a card's nominal memory that a run can count on, after the driver's part and fragmentation.
USABLE = 0.95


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

    def describe(self) -> str:
        hardware, parts = self.hardware, []
        if hardware.device_memory:
            parts.append(f"{format_size(sum(self.device.values()))} of {format_size(hardware.device_memory)} on a GPU")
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

    @cached_property
    def anatomy(self) -> Anatomy:
        return anatomy_of(self.config, self.pretrained)

    def footprint(self, sizes: ParameterCounts | None = None) -> Footprint:
        """`offload_activations=auto` offloads only where the device needs it."""
        config, hardware = self.config, self.hardware
        sizes = sizes or ParameterCounts.of(config, self.pretrained)
        memory = self.memory_config()
        result = self._with(memory, sizes)
        if result.device_excess and config.memory.offload_activations == "auto":
            result = self._with(replace(memory, offload=hardware.gpu), sizes)
        return result

    def memory_config(self) -> MemoryConfig:
        hardware, tokens = self.hardware, self.seq_len * self.config.train.micro_batch_size
        return MemoryConfig.choose(
            self.config.memory, self.anatomy, tokens=tokens, sp=self.sp, gpu=hardware.gpu, threads=hardware.threads
        )

    def _with(self, memory: MemoryConfig, sizes: ParameterCounts) -> Footprint:
        config, hardware = self.config, self.hardware
        zero, size, world = config.deepspeed, self.dtype.itemsize, hardware.world_size
        tokens = self.seq_len * config.train.micro_batch_size
        shape = StepShape(tokens, self.supervised, self.sp, self.dtype, hardware.gpu)
        step = trace_step(config, self.pretrained, memory, shape)

        quantized = sum(layer.quantized for layer in sizes.layers)
        weights = (sizes.total - quantized) * size + quantized // 2
        # ZeRO-3 holds the layer that runs and the next unit, and runs further ahead if the JSON lets it.
        layer, live = sizes.layer_elements(self.dtype), zero.get("zero_optimization.stage3_max_live_parameters") or 0
        gathered = max((layer + max(layer, sizes.embedding)) * size, min(int(live) * size, weights))
        bucket = zero.get("zero_optimization.reduce_bucket_size") or self.anatomy.hidden**2
        # A gradient is reduced in float32, from a flattened copy.
        in_layer = (
            max(one.trained for one in sizes.layers) * 4 + int(bucket) * size + (gathered if zero.stage == 3 else 0)
        )
        in_layer += sizes.largest_quantized * size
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
        (host if memory.offload else device)["kept activations"] = step.kept
        device["working activations"] = step.working
        device["ZeRO's buffers"] = max(in_layer, at_ends - (0 if hardware.gpu else step.working))
        if hardware.gpu:
            device["CUDA context"] = CONTEXT
        else:
            host, device = host | device, {}
        if not hardware.started:
            host["processes"] = PROCESS
        return Footprint(hardware, memory, device, {part: n * hardware.ranks_per_node for part, n in host.items()})
