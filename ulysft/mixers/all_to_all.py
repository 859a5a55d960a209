"""The Ulysses all-to-all, with uneven splits: [own tokens, all heads, dim] <-> [all tokens, own heads, dim]."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ulysft.mixers.head_patterns import HeadPattern, head_patterns

# Kernels and collectives index with 32 bits in places.
MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class SequenceParallelGroup:
    """The ranks that share a micro-batch. Without a process group nothing is sent, which serves to trace memory."""

    size: int = 1
    rank: int = 0
    group: Any = None

    def sum(self, tensor: Tensor) -> Tensor:
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor


@dataclass(frozen=True)
class ExchangeBuffer:
    """This rank's tokens, for some heads of each peer, laid out as the all-to-all sends and receives them.

    The layers read and write its pieces directly, so no tensor is ever copied just to change its layout.
    """

    flat: Tensor
    heads: Sequence[range]  # by peer, or by team
    tokens: int
    dim: int

    @classmethod
    def empty(cls, like: Tensor, heads: Sequence[range], tokens: int, dim: int) -> Self:
        return cls(like.new_empty(tokens * dim * sum(map(len, heads))), heads, tokens, dim)

    @property
    def sizes(self) -> list[int]:
        return [self.tokens * len(heads) * self.dim for heads in self.heads]

    def pieces(self) -> list[tuple[slice, Tensor]]:
        """Each peer's heads, and the [tokens, heads, dim] that holds them."""
        return [
            (slice(heads.start, heads.stop), piece.view(self.tokens, len(heads), self.dim))
            for heads, piece in zip(self.heads, self.flat.split(self.sizes), strict=True)
            if heads
        ]

    def patterned_pieces(self) -> list[tuple[HeadPattern, Tensor]]:
        """Return the pieces grouped by pattern, each group as one tensor of [ranges, copies, tokens, heads, dim]."""
        patterns = head_patterns(tuple(self.heads))
        shapes = [(pattern.ranges, pattern.copies, self.tokens, len(pattern.first), self.dim) for pattern in patterns]
        groups = self.flat.split([math.prod(shape) for shape in shapes]) if patterns else ()
        return [(pattern, group.view(shape)) for pattern, group, shape in zip(patterns, groups, shapes, strict=True)]


@dataclass(frozen=True)
class Stripes:
    """Where this rank's queries go, for heads that a team of ranks shares. A buffer has a piece for each team."""

    order: Tensor  # their rows, sorted by the member of a team that attends with them
    sent: Sequence[int]  # how many go to each member
    received: Sequence[int]  # how many come from each peer

    def to_heads(self, peers: SequenceParallelGroup, buffer: ExchangeBuffer) -> Callable[[], Tensor]:
        """As the function of this name, but it gives only this rank's stripes."""
        own = len(buffer.heads[peers.rank // len(self.sent)])
        ordered = replace(buffer, flat=torch.empty_like(buffer.flat))
        for (_, source), (_, target) in zip(buffer.pieces(), ordered.pieces(), strict=True):
            torch.index_select(source, 0, self.order, out=target)
        shape = (sum(self.received), own, buffer.dim)
        arrive = _start(peers, ordered.flat, *self._sizes(buffer.heads, own, buffer.dim), True)
        return lambda: arrive().view(shape)

    def to_tokens(
        self, peers: SequenceParallelGroup, values: Tensor, heads: Sequence[range]
    ) -> Callable[[], ExchangeBuffer]:
        _, own, dim = values.shape
        expected, sent = self._sizes(heads, own, dim)
        arrive = _start(peers, values.contiguous().view(-1), sent, expected, True)

        def wait() -> ExchangeBuffer:
            ordered = ExchangeBuffer(arrive(), heads, len(self.order), dim)
            buffer = replace(ordered, flat=torch.empty_like(ordered.flat))
            for (_, source), (_, target) in zip(ordered.pieces(), buffer.pieces(), strict=True):
                target.index_copy_(0, self.order, source)
            return buffer

        return wait

    def _sizes(self, heads: Sequence[range], own: int, dim: int) -> tuple[list[int], list[int]]:
        """The elements for each peer: of this rank's tokens, and of its heads."""
        return [n * len(some) * dim for some in heads for n in self.sent], [n * own * dim for n in self.received]


def write(buffers: Sequence[ExchangeBuffer], tokens: slice, values: Tensor) -> None:
    """Spread `values`, [tokens, all heads, dim], over the buffers."""
    for buffer in buffers:
        for pattern, pieces in buffer.patterned_pieces():
            pieces[:, :, tokens] = pattern.select(values).unsqueeze(1)


def read(buffers: Sequence[ExchangeBuffer], tokens: slice) -> Tensor:
    """[tokens, all heads, dim], perhaps as a view. A key/value head that several peers hold is summed."""
    parts = [(pattern, pieces[:, :, tokens]) for buffer in buffers for pattern, pieces in buffer.patterned_pieces()]
    if len(parts) == 1 and parts[0][1].shape[:2] == (1, 1):
        return parts[0][1][0, 0]
    heads = max(pattern.stop for pattern, _ in parts)
    patterns_overlap = sum(pattern.ranges * len(pattern.first) for pattern, _ in parts) > heads
    allocate = buffers[0].flat.new_zeros if patterns_overlap else buffers[0].flat.new_empty
    values = allocate(tokens.stop - tokens.start, heads, buffers[0].dim)
    for pattern, pieces in parts:
        summed = pieces.sum(1) if pattern.copies > 1 else pieces.squeeze(1)
        if patterns_overlap:
            pattern.select(values).add_(summed)
        else:
            pattern.select(values).copy_(summed)
    return values


def to_heads(peers: SequenceParallelGroup, buffer: ExchangeBuffer, counts: Sequence[int]) -> Callable[[], Tensor]:
    """Start sending. The result waits, and gives [all tokens, own heads, dim]. `counts` are each peer's tokens."""
    own, dim = len(buffer.heads[peers.rank]), buffer.dim
    arrive = _start(peers, buffer.flat, buffer.sizes, [count * own * dim for count in counts], any(buffer.heads))
    return lambda: arrive().view(sum(counts), own, dim)


def to_tokens(
    peers: SequenceParallelGroup, values: Tensor, heads: Sequence[range], counts: Sequence[int]
) -> Callable[[], ExchangeBuffer]:
    """The way back: start sending [all tokens, own heads, dim]. The result waits, and gives this rank's buffer."""
    _, own, dim = values.shape
    tokens = counts[peers.rank]
    sent, expected = [count * own * dim for count in counts], [tokens * len(some) * dim for some in heads]
    arrive = _start(peers, values.contiguous().view(-1), sent, expected, any(heads))
    return lambda: ExchangeBuffer(arrive(), heads, tokens, dim)


def _start(
    peers: SequenceParallelGroup, flat: Tensor, sent: list[int], expected: list[int], anyone: bool
) -> Callable[[], Tensor]:
    if peers.size == 1 or not anyone:
        return lambda: flat
    received = flat.new_empty(sum(expected))
    work = None
    if peers.group is not None:
        work = dist.all_to_all_single(received, flat, expected, sent, group=peers.group, async_op=True)
    in_flight = [(flat, work)]

    def wait() -> Tensor:
        if (pending := in_flight.pop()[1]) is not None:  # lets go of what was sent
            pending.wait()
        return received

    return wait
