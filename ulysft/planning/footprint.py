"""The hardware of a run, what the run takes of its memory, and ZeRO's part of that."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ulysft.config.deepspeed.json_file import DeepSpeedJson
from ulysft.model.memory_config import MemoryConfig
from ulysft.planning.gpu_specs import GpuSpec
from ulysft.planning.parameters import ParameterCounts
from ulysft.runtime.environment import rounds_pinned_memory
from ulysft.units import format_size

# The share of a GPU's nominal memory that a run can count on, after the driver's part and fragmentation.
USABLE_GPU_SHARE = 0.95
# Keeping activations is only a gain in speed, so `auto` fills at most these shares of a GPU, or of host memory for CPU
# ranks. The rest is for what the plan does not see, such as a row with many more labels than the first.
_GPU_SHARE_TO_FILL = 0.85
_HOST_SHARE_TO_FILL = 0.5

FP32_BYTES = 4
# Each block of 64 quantized weights has a one-byte scale, and those scales have scales of their own.
_QUANTIZED_WEIGHTS_PER_SCALE_BYTE = 60


@dataclass(frozen=True)
class Hardware:
    """The ranks of a run and their resources, either measured or as the user describes them."""

    world_size: int
    ranks_per_node: int
    device_memory: int | None  # The bytes of one GPU. None for ranks that run on CPUs.
    host_memory: int | None  # The bytes of one node. None if they are not known.
    threads: int = 1
    started: bool = False  # The processes are running already, and `host_memory` is what is left beside them.
    gpu_spec: GpuSpec | None = None  # The speed of a GPU. Without it, no time is estimated.

    @property
    def has_gpus(self) -> bool:
        """Whether the ranks run on GPUs."""
        return self.device_memory is not None

    @property
    def device(self) -> torch.device:
        """The kind of device that the ranks run on. This machine need not have one."""
        return torch.device("cuda" if self.has_gpus else "cpu")


@dataclass(frozen=True)
class Footprint:
    """The peak memory of a run, part by part, and the settings that lead to it."""

    hardware: Hardware
    ds_config: str
    memory: MemoryConfig
    device: dict[str, int]  # The bytes of each part on one GPU. It is empty without GPUs.
    host: dict[str, int]  # The bytes of each part on one node.

    @property
    def device_bytes(self) -> int:
        return sum(self.device.values())

    @property
    def host_bytes(self) -> int:
        return sum(self.host.values())

    @property
    def device_excess(self) -> int:
        """The bytes by which a GPU is too small, or zero."""
        usable = int((self.hardware.device_memory or 0) * USABLE_GPU_SHARE)
        return max(0, self.device_bytes - usable)

    @property
    def host_excess(self) -> int:
        """The bytes by which a node's memory is too small, or zero."""
        available = self.hardware.host_memory
        return 0 if available is None else max(0, self.host_bytes - available)

    @property
    def excess(self) -> tuple[int, int]:
        """A sort key for how far the run is from fitting, in which the GPU counts before the host."""
        return self.device_excess, self.host_excess

    @property
    def fits(self) -> bool:
        return not self.device_excess and not self.host_excess

    @property
    def has_room_to_spare(self) -> bool:
        """Whether the run leaves the reserve that `memory.keep_activations=auto` must not touch."""
        hardware = self.hardware
        if hardware.device_memory is not None:
            return self.device_bytes <= _GPU_SHARE_TO_FILL * hardware.device_memory
        return hardware.host_memory is None or self.host_bytes <= _HOST_SHARE_TO_FILL * hardware.host_memory

    def describe(self) -> str:
        """Say how much of the GPU's and the host's memory the run needs, as a part of a sentence."""
        hardware = self.hardware
        on_host = f"{format_size(self.host_bytes)} of host memory per node"
        if hardware.host_memory is not None:
            on_host += f" ({format_size(hardware.host_memory)} available)"
        if not hardware.device_memory:
            return on_host
        available = f"{format_size(hardware.device_memory)} available"
        if self.device_excess:
            available += f", of which {USABLE_GPU_SHARE:.0%} is usable"
        return f"{format_size(self.device_bytes)} per GPU ({available}) and {on_host}"


class RankParts(NamedTuple):
    """The bytes of each part that one rank holds on its device and on the host."""

    device: dict[str, int]
    host: dict[str, int]


def model_state_parts(zero: DeepSpeedJson, sizes: ParameterCounts, dtype: torch.dtype, hardware: Hardware) -> RankParts:
    """Return one rank's share of the weights, the gradients and the optimizer's state, where ZeRO puts them."""
    parts = RankParts(device={}, host={})
    world_size = hardware.world_size

    weight_parts = parts.host if zero.offloads_parameters else parts.device
    weight_shards = world_size if zero.stage == 3 else 1
    weight_parts["weights"] = sizes.weight_bytes(dtype) // weight_shards
    if sizes.packed:
        weight_parts["packed experts"] = sizes.packed_bytes(dtype) // weight_shards
    if sizes.float32_routers and dtype != torch.float32:
        parts.device["float32 routers"] = sizes.float32_routers * FP32_BYTES
    if sizes.quantized:
        parts.device["4-bit scales"] = sizes.quantized // _QUANTIZED_WEIGHTS_PER_SCALE_BYTE

    optimizer_parts = parts.host if zero.offloads_optimizer else parts.device
    fp32_copy = sizes.trained * FP32_BYTES
    # An offloaded optimizer has a gradient buffer of its own, beside the one in which ZeRO accumulates.
    gradient_copies = 2 if zero.offloads_optimizer else 1
    optimizer_parts["gradients"] = gradient_copies * fp32_copy // world_size
    optimizer_parts["master weights"] = fp32_copy // world_size
    optimizer_parts["Adam's moments"] = 2 * fp32_copy // world_size

    if hardware.has_gpus and parts.host and rounds_pinned_memory():
        pinned_by_deepspeed = sum(parts.host.values()) - parts.host.get("packed experts", 0)
        parts.host["pinned buffers' slack"] = pinned_by_deepspeed // 3  # This is an allowance.
    return parts


def zero_buffer_bytes(
    zero: DeepSpeedJson, sizes: ParameterCounts, dtype: torch.dtype, hardware: Hardware, hidden: int, working: int
) -> int:
    """Return what ZeRO's temporary buffers add to the peak, beside `working` bytes of working activations.

    The buffers are largest inside a layer, between two layers, or at the embeddings. The working activations are freed
    at the last two, and the buffers can then take their room.
    """
    itemsize = dtype.itemsize
    gathered = _gathered_weight_bytes(zero, sizes, dtype)

    # A gradient is reduced in float32, from a flattened copy.
    layer_gradients = max(layer.trained for layer in sizes.layers) * FP32_BYTES
    reduce_bucket = int(zero.get("zero_optimization.reduce_bucket_size") or hidden**2) * itemsize
    dequantized_matrix = sizes.largest_quantized * itemsize
    in_layer = gathered + layer_gradients + reduce_bucket + dequantized_matrix

    # Between two layers, when nothing else is at work, gathered weights are copied out of the all-gather's buffers.
    between_layers = 2 * gathered if hardware.world_size > 1 and hardware.has_gpus else 0

    at_embeddings = sizes.embedding * itemsize if zero.stage == 3 else 0
    if sizes.embedding_trained:  # Its gradient exists once in the run's precision, and twice in float32.
        at_embeddings += sizes.embedding * (itemsize + 2 * FP32_BYTES)
    if not hardware.has_gpus:  # On a GPU, the plan does not count on the room of the working activations here.
        at_embeddings -= working
    return max(in_layer, between_layers - working, at_embeddings)


def _gathered_weight_bytes(zero: DeepSpeedJson, sizes: ParameterCounts, dtype: torch.dtype) -> int:
    """Return the weights that ZeRO-3 has gathered: the running layer and the next unit, or more if allowed."""
    if zero.stage != 3:
        return 0
    layer = sizes.layer_elements(dtype)
    two_units = (layer + max(layer, sizes.embedding)) * dtype.itemsize
    live_limit = int(zero.get("zero_optimization.stage3_max_live_parameters") or 0) * dtype.itemsize
    return max(two_units, min(live_limit, sizes.weight_bytes(dtype)))
