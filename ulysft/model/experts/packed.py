"""Holds the frozen experts of one layer outside ZeRO, packed in their format, and gathers them one slice at a time.

A *slice* is a few consecutive experts. Their packed bytes lie end to end, expert after expert, and each rank keeps an
equal part of those bytes. So every slice takes one all-gather, whatever the format and the number of ranks.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.model.pinned_memory import PinnedBlock
from ulysft.model.weight_formats import Unquantized, WeightFormat

# Each field starts at a multiple of this many bytes, so that kernels can use it where it lies.
_ALIGNMENT = 64


class Placement(NamedTuple):
    """How the packed experts are cut into slices, and where they are kept."""

    experts_per_slice: int
    shards: int = 1  # The number of ranks that divide each slice among them. It is 1, or the world size.
    rank: int = 0  # Which of the shards is this rank's.
    on_host: bool = False  # Whether a GPU's shards are kept in pinned host memory.


class Field(NamedTuple):
    """One of the tensors that a format holds for a single expert."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class MatrixPart(NamedTuple):
    """Some rows of an expert's matrix that are packed together. Most checkpoints store `gate_up_proj` as two parts."""

    format: WeightFormat
    shape: tuple[int, int]
    fields: Sequence[Field]


class PackedExperts:
    """This rank's shards of a layer's frozen matrices. `matrices` gives the parts of each by its parameter's name."""

    def __init__(
        self,
        matrices: Mapping[str, Sequence[MatrixPart]],
        expert_count: int,
        placement: Placement,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.matrices = matrices
        self.placement = placement
        self.slices = expert_slices(expert_count, placement.experts_per_slice)
        self._device = device
        self._dtype = dtype
        self._fields = [field for parts in matrices.values() for part in parts for field in part.fields]
        self._expert_bytes = sum(_aligned(field.nbytes) for field in self._fields)

        shard_sizes = [
            _aligned(math.ceil(len(experts) * self._expert_bytes / placement.shards)) for experts in self.slices
        ]
        if placement.on_host and device.type == "cuda":
            hint = "Request more host memory for the job, or more nodes."
            self._pinned = PinnedBlock(sum(shard_sizes), device, "the routed experts", hint, _gather_stream(device))
            memory = self._pinned.bytes
        else:
            memory = torch.empty(sum(shard_sizes), dtype=torch.uint8, device=device)
        self._shards = dict(zip(self.slices, memory.split(shard_sizes), strict=True))

    def fill(self, experts: range, read_fields: Callable[[int], Sequence[Tensor]]) -> None:
        """Fill this rank's shard of a slice. `read_fields` is called only for the experts that reach into the shard."""
        shard = self._shards[experts]
        shard_start = self.placement.rank * len(shard)
        for position, expert in enumerate(experts):
            start = position * self._expert_bytes - shard_start  # Counted from the beginning of the shard.
            if start >= len(shard) or start + self._expert_bytes <= 0:
                continue
            for field, tensor in zip(self._fields, read_fields(expert), strict=True):
                first, stop = max(0, start), min(len(shard), start + field.nbytes)
                if first < stop:
                    field_bytes = tensor.to(field.dtype).reshape(-1).view(torch.uint8)
                    shard[first:stop] = field_bytes[first - start : stop - start]
                start += _aligned(field.nbytes)

    def gather_slices(self) -> Iterator[Tensor]:
        """Yield the packed bytes of each slice, while the next one is already on its way. All ranks must take all."""
        arriving = self._start_gather(self.slices[0])
        for next_experts in [*self.slices[1:], None]:
            packed, event = arriving
            if event is not None:
                torch.cuda.current_stream(self._device).wait_event(event)
            if next_experts is not None:
                arriving = self._start_gather(next_experts)
            yield packed

    def expand(self, packed: Tensor, expert_count: int) -> dict[str, Tensor]:
        """Return each matrix of a gathered slice as [experts, rows, columns], by its parameter's name."""
        by_expert = packed[: expert_count * self._expert_bytes].view(expert_count, -1)
        field_bytes = iter(by_expert.split([_aligned(field.nbytes) for field in self._fields], dim=1))

        def expand_part(part: MatrixPart) -> Tensor:
            if packed.is_meta and part.format != Unquantized():
                return self._allocate_as_if_expanded(part, expert_count)
            fields = [
                next(field_bytes)[:, : field.nbytes].view(field.dtype).view(expert_count, *field.shape)
                for field in part.fields
            ]
            return part.format.expand(fields, self._dtype)

        def expand_matrix(parts: Sequence[MatrixPart]) -> Tensor:
            return expand_part(parts[0]) if len(parts) == 1 else torch.cat([expand_part(part) for part in parts], dim=1)

        return {name: expand_matrix(parts) for name, parts in self.matrices.items()}

    def _allocate_as_if_expanded(self, part: MatrixPart, expert_count: int) -> Tensor:
        """Take the memory that the format's library would, for the plan, which must work without that library."""
        matrix = torch.empty(expert_count, *part.shape, dtype=self._dtype, device="meta")
        matrix.new_empty(round(matrix.numel() * part.format.scratch_bytes), dtype=torch.uint8)
        return matrix

    def _start_gather(self, experts: range) -> tuple[Tensor, Any]:
        """Return the room for a slice on the device, and on a GPU the event after which the slice is in it."""
        shard, placement = self._shards[experts], self.placement
        if placement.shards == 1 and not placement.on_host:
            return shard, None
        packed = torch.empty(placement.shards * len(shard), dtype=torch.uint8, device=self._device)
        if self._device.type == "meta":
            return packed, None
        if self._device.type != "cuda":
            self._gather_into(packed, shard)
            return packed, None
        stream = _gather_stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))  # Queued work may still use the memory of `packed`.
        with torch.cuda.stream(stream):
            self._gather_into(packed, shard)
        return packed, stream.record_event()

    def _gather_into(self, packed: Tensor, shard: Tensor) -> None:
        own_part = packed.view(self.placement.shards, -1)[self.placement.rank]
        own_part.copy_(shard, non_blocking=True)
        if self.placement.shards > 1:
            torch.distributed.all_gather_into_tensor(packed, own_part)


def expert_slices(expert_count: int, experts_per_slice: int) -> list[range]:
    """Return the experts of each slice. The last slice may have fewer than the others."""
    starts = range(0, expert_count, experts_per_slice)
    return [range(start, min(start + experts_per_slice, expert_count)) for start in starts]


def _aligned(size: int) -> int:
    return math.ceil(size / _ALIGNMENT) * _ALIGNMENT


@functools.cache
def _gather_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the stream on which the slices of all layers are gathered, beside the computation."""
    return torch.cuda.Stream(device)
