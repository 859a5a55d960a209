"""Each shape of token mixer on this rank: which heads it takes, what it keeps, and its plan for a micro-batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.blocks import QuerySpan
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Call, Kernel, Padded
from ulysft.mixers.attention.kernel_choice import KernelShapes
from ulysft.mixers.attention.stripes import divide, route
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.mixers.attention.ulysses import Attention, AttentionShape
from ulysft.mixers.base import Mixer
from ulysft.mixers.head_groups import HeadGroup, share_heads
from ulysft.mixers.recurrent.delta_rule import TorchRule
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import Scan, ScanShape, piece_tokens
from ulysft.model.forward.offload import ALIGNMENT
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.layer_spec import MixerShape

Kernels = Mapping[MixerShape, Kernel | DeltaRule]


def cpu_kernels(shapes: Sequence[MixerShape]) -> Kernels:
    return {shape: TorchRule() if isinstance(shape, ScanShape) else CpuKernel() for shape in shapes}


def turns_of(shape: MixerShape, ranks: int, memory: MemoryConfig) -> list[list[HeadGroup]]:
    if isinstance(shape, ScanShape):
        return share_heads(shape.heads, shape.heads, ranks, memory.head_groups)
    return share_heads(shape.heads, shape.kv_heads, ranks, memory.head_groups, memory.split_heads)


def kernel_shapes(shape: AttentionShape, segments: Sequence[Segment], ranks: int, memory: MemoryConfig) -> KernelShapes:
    """What such a layer asks of its kernel, in its widest head group."""
    group = max((one for turn in turns_of(shape, ranks, memory) for one in turn), key=lambda one: len(one.q))
    return KernelShapes(len(group.q), len(group.kv), shape.dim, segments, shape.window)


def scan_call_shape(shape: ScanShape, ranks: int, memory: MemoryConfig) -> ScanShape:
    """Return the heads that such a layer gives its delta rule in one call, in its widest head group."""
    heads = max(len(group.q) for turn in turns_of(shape, ranks, memory) for group in turn)
    return shape._replace(heads=heads, value_heads=heads * shape.ratio)


@dataclass
class _OnRank:
    shape: Any
    kernel: Any
    peers: SequenceParallelGroup
    turns: list[list[HeadGroup]]
    memory: MemoryConfig
    device: torch.device

    @property
    def widest(self) -> int:
        return max(len(group.q) for turn in self.turns for group in turn)

    @property
    def busiest(self) -> float:
        """The share of the work that the rank with the most has."""
        own = (sum(len(group.q) / group.team for group in groups) for groups in zip(*self.turns, strict=True))
        return max(own) / self.shape.heads


class AttentionOnRank(_OnRank):
    prunes = True  # it can take some tokens alone as queries

    def kept_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        """The most, for `tokens` on this rank."""
        own_heads = sum(len(turn[self.peers.rank].q) for turn in self.turns)
        out = tokens * self.shape.heads * self.shape.value_dim * dtype.itemsize
        return out + tokens * self.peers.size * own_heads * max(4, dtype.itemsize) + 2 * len(self.turns) * ALIGNMENT

    def flops(self, tokens: int, pairs: int) -> int:
        """Forward and backward, for so many (query, key) pairs of full causal attention."""
        shape = self.shape
        return 6 * min(pairs, tokens * (shape.window or pairs)) * shape.heads * (shape.key_dim + shape.value_dim)

    def exchanged(self) -> float:
        """The elements of each token that the busiest rank gets and gives in a forward pass."""
        shape, dims = self.shape, self.shape.key_dim + self.shape.value_dim
        kv = max(sum(len(one.kv) for one in groups if one.opens) for groups in zip(*self.turns, strict=True))
        return (self.busiest * shape.heads + kv) * dims

    def plan(self, segments: Sequence[Segment], spans: Sequence[QuerySpan], queries: list[int], width: int) -> Mixer:
        shape = self.shape
        kernel = self.kernel if shape.key_dim == shape.value_dim == shape.dim else Padded(self.kernel, shape.dim)
        longest = max(1, self.memory.call_elements // (self.widest * shape.dim))
        peers, team = self.peers, self.turns[-1][0].team

        def calls(some: Sequence[QuerySpan]) -> list[Call]:
            return plan_calls(
                kernel, segments, some, shape.window, heads=self.widest, longest=longest, device=self.device
            )

        stripes, own = None, list[QuerySpan]()
        if team > 1:
            stripes, own = route(divide(segments, spans, shape.window, team), peers, queries, self.device)
        whole = calls(spans) if self.turns[0][0].team == 1 else []
        return Attention(kernel, whole, peers, self.turns, queries, [width] * peers.size, shape, stripes, calls(own))


class ScanOnRank(_OnRank):
    prunes = False
    scan: type[Scan] = Scan

    @property
    def piece(self) -> int:
        return self.memory.piece or piece_tokens(self.shape, self.widest, self.memory.gpu)

    def kept_bytes(self, tokens: int, dtype: torch.dtype) -> int:
        states = Scan.kept_bytes(self.shape, self.turns, self.peers.rank, tokens * self.peers.size, self.piece, dtype)
        out = tokens * self.shape.value_heads * self.shape.value_dim * dtype.itemsize
        return out + states + 2 * len(self.turns) * ALIGNMENT

    def flops(self, tokens: int, pairs: int) -> int:
        """A token reads the state with its key, writes it, and reads it with its query."""
        return 18 * tokens * self.shape.value_heads * self.shape.key_dim * self.shape.value_dim

    def exchanged(self) -> float:
        return self.busiest * self.shape.heads * (sum(self.shape.input_dims) + self.shape.input_dims[2])

    def plan(self, segments: Sequence[Segment], spans: Sequence[QuerySpan], queries: list[int], width: int) -> Mixer:
        return self.scan.plan(self.kernel, segments, self.peers, self.turns, width, self.shape, self.piece, self.device)


Mixers = Mapping[MixerShape, AttentionOnRank | ScanOnRank]


def mixer_for(
    shape: MixerShape,
    kernel: Kernel | DeltaRule | None,
    peers: SequenceParallelGroup,
    memory: MemoryConfig,
    device: torch.device,
) -> AttentionOnRank | ScanOnRank:
    kind = ScanOnRank if isinstance(shape, ScanShape) else AttentionOnRank
    return kind(shape, kernel, peers, turns_of(shape, peers.size, memory), memory, device)
