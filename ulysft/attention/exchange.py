"""The Ulysses all-to-all, with uneven splits: [own tokens, all heads, dim] <-> [all tokens, own heads, dim]."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor

# Kernels and collectives index with 32 bits in places.
MOST_ELEMENTS = 2**31 - 1


@dataclass(frozen=True)
class Peers:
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
    heads: Sequence[range]  # by peer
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


def write(buffers: Sequence[ExchangeBuffer], tokens: slice, values: Tensor) -> None:
    """Spread `values`, [tokens, all heads, dim], over the buffers."""
    for buffer in buffers:
        for heads, piece in buffer.pieces():
            piece[tokens] = values[:, heads]


def read(buffers: Sequence[ExchangeBuffer], tokens: slice) -> Tensor:
    """[tokens, all heads, dim]. A head that several peers hold, as a key/value head can be, is summed."""
    heads = max(some.stop for buffer in buffers for some in buffer.heads)
    values = buffers[0].flat.new_zeros(tokens.stop - tokens.start, heads, buffers[0].dim)
    for buffer in buffers:
        for some, piece in buffer.pieces():
            values[:, some].add_(piece[tokens])
    return values


def to_heads(peers: Peers, buffer: ExchangeBuffer, counts: Sequence[int]) -> Callable[[], Tensor]:
    """Start sending. The result waits, and gives [all tokens, own heads, dim]. `counts` are each peer's tokens."""
    own, dim = len(buffer.heads[peers.rank]), buffer.dim
    arrive = _start(peers, buffer.flat, buffer.sizes, [count * own * dim for count in counts], any(buffer.heads))
    return lambda: arrive().view(sum(counts), own, dim)


def to_tokens(
    peers: Peers, values: Tensor, heads: Sequence[range], counts: Sequence[int]
) -> Callable[[], ExchangeBuffer]:
    """The way back: start sending [all tokens, own heads, dim]. The result waits, and gives this rank's buffer."""
    _, own, dim = values.shape
    tokens = counts[peers.rank]
    sent, expected = [count * own * dim for count in counts], [tokens * len(some) * dim for some in heads]
    arrive = _start(peers, values.contiguous().view(-1), sent, expected, any(heads))
    return lambda: ExchangeBuffer(arrive(), heads, tokens, dim)


def _start(peers: Peers, flat: Tensor, sent: list[int], expected: list[int], anyone: bool) -> Callable[[], Tensor]:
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
