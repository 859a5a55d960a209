"""The Ulysses all-to-all, with uneven splits: [local tokens, all heads, dim] <-> [all tokens, local heads, dim].

Every exchange is asynchronous. The function that starts one returns a `wait` function, which must be called exactly
once and gives the result. A `wait` function must not refer to the tensors that it was made from, or it would keep their
memory alive.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor

from ulysft.mixers.head_patterns import HeadPattern, head_patterns

# No group of heads may have more elements than this, because attention kernels index with 32 bits in places.
MAX_TENSOR_ELEMENTS = 2**31 - 1
# PyTorch 2.13 renamed these two collectives.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


@dataclass(frozen=True)
class SequenceParallelGroup:
    """The ranks that share a micro-batch, and this rank's place among them.

    Without a process `group`, buffers are allocated but nothing is sent. The memory plan traces a rank that way.
    """

    size: int = 1
    rank: int = 0
    group: Any = None

    def sum(self, tensor: Tensor) -> Tensor:
        """Sum a tensor over the ranks in place, and return it."""
        if self.group is not None:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, local: Tensor) -> Tensor:
        """Join all ranks' tensors of [local tokens, ...] into one of [all tokens, ...] on every rank."""
        if self.size == 1:
            return local
        gathered = local.new_empty(self.size * len(local), *local.shape[1:])
        if self.group is not None:
            _all_gather(gathered, local.contiguous(), group=self.group)
        return gathered

    def sum_and_split(self, values: Tensor) -> Tensor:
        """Sum all ranks' tensors of [all tokens, ...], and return this rank's tokens. It reverses `gather`."""
        if self.size == 1:
            return values
        local = values.new_empty(len(values) // self.size, *values.shape[1:])
        if self.group is not None:
            _reduce_scatter(local, values.contiguous(), group=self.group)
        return local


@dataclass(frozen=True)
class ExchangeBuffer:
    """This rank's tokens, laid out as the all-to-all sends and receives them.

    `flat` has one piece of [tokens, heads, dim] for each rank, with the heads that go to that rank. The layers read and
    write these pieces directly, so no tensor is ever copied just to change its layout.
    """

    flat: Tensor
    heads: Sequence[range]  # The heads of each rank, or of each team where teams of ranks share heads.
    tokens: int
    dim: int

    @classmethod
    def empty(cls, like: Tensor, heads: Sequence[range], tokens: int, dim: int) -> Self:
        """Allocate an uninitialized buffer with the dtype and device of `like`."""
        return cls(like.new_empty(tokens * dim * sum(map(len, heads))), heads, tokens, dim)

    @classmethod
    def of(cls, values: Tensor) -> Self:
        """Wrap [tokens, heads, dim] as a buffer with a single piece, for a mixer that deals out no heads."""
        tokens, heads, dim = values.shape
        return cls(values.flatten(), [range(heads)], tokens, dim)

    def unwrap(self) -> Tensor:
        """Return the only piece of a buffer, as [tokens, heads, dim]. This reverses `of`."""
        (heads,) = self.heads
        return self.flat.view(self.tokens, len(heads), self.dim)

    @property
    def sizes(self) -> list[int]:
        """The number of elements in each piece."""
        return [self.tokens * len(heads) * self.dim for heads in self.heads]

    def pieces(self) -> list[tuple[slice, Tensor]]:
        """Return each piece that has any heads, as those heads and a view of [tokens, heads, dim]."""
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


def write_buffers(buffers: Sequence[ExchangeBuffer], tokens: slice, values: Tensor) -> None:
    """Copy `values`, [tokens, all heads, dim], to these local `tokens` of every piece of the buffers."""
    for buffer in buffers:
        for pattern, pieces in buffer.patterned_pieces():
            pieces[:, :, tokens] = pattern.select(values).unsqueeze(1)


def read_buffers(buffers: Sequence[ExchangeBuffer], tokens: slice) -> Tensor:
    """Collect these local `tokens` from the buffers as [tokens, all heads, dim]. The result may be a view.

    A key/value head that several ranks hold is summed, since each of them returns a part of its gradient.
    """
    parts = [(pattern, pieces[:, :, tokens]) for buffer in buffers for pattern, pieces in buffer.patterned_pieces()]
    if len(parts) == 1:
        pattern, pieces = parts[0]
        if pattern.ranges == 1 and pattern.copies == 1:
            return pieces[0, 0]  # One piece has all heads, so nothing needs to be copied.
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


def to_heads(
    sp_group: SequenceParallelGroup, buffer: ExchangeBuffer, tokens_by_rank: Sequence[int]
) -> Callable[[], Tensor]:
    """Start sending each rank its heads. The returned function waits, and gives [all tokens, local heads, dim]."""
    local_heads = len(buffer.heads[sp_group.rank])
    dim = buffer.dim
    receive_sizes = [tokens * local_heads * dim for tokens in tokens_by_rank]
    wait = _start_all_to_all(sp_group, buffer.flat, buffer.sizes, receive_sizes, any_rank_has_heads=any(buffer.heads))
    return lambda: wait().view(sum(tokens_by_rank), local_heads, dim)


def to_tokens(
    sp_group: SequenceParallelGroup, values: Tensor, heads_by_rank: Sequence[range], tokens_by_rank: Sequence[int]
) -> Callable[[], ExchangeBuffer]:
    """Start sending each rank its tokens of `values`, [all tokens, local heads, dim]. This reverses `to_heads`.

    The returned function waits, and gives the buffer of this rank's tokens.
    """
    _, local_heads, dim = values.shape
    local_tokens = tokens_by_rank[sp_group.rank]
    send_sizes = [tokens * local_heads * dim for tokens in tokens_by_rank]
    receive_sizes = [local_tokens * len(heads) * dim for heads in heads_by_rank]
    wait = _start_all_to_all(
        sp_group, values.contiguous().view(-1), send_sizes, receive_sizes, any_rank_has_heads=any(heads_by_rank)
    )
    return lambda: ExchangeBuffer(wait(), heads_by_rank, local_tokens, dim)


@dataclass(frozen=True)
class StripeExchange:
    """The exchange of queries for heads that a team of consecutive ranks shares.

    Each member of a team attends with only some of the queries, its stripes, which `attention/stripes.py` chooses.
    The buffers of this exchange have one piece for each team, and not for each rank.
    """

    order: Tensor  # The rows of this rank's queries, sorted by the member of a team that attends with them.
    sent: Sequence[int]  # How many of this rank's queries go to each member of a team.
    received: Sequence[int]  # How many queries this rank gets from each rank.

    def to_heads(self, sp_group: SequenceParallelGroup, buffer: ExchangeBuffer) -> Callable[[], Tensor]:
        """Start the exchange as the function `to_heads` does, but receive only the queries of this rank's stripes."""
        team_size = len(self.sent)
        local_heads = len(buffer.heads[sp_group.rank // team_size])
        by_member = replace(buffer, flat=torch.empty_like(buffer.flat))
        for (_, source), (_, target) in zip(buffer.pieces(), by_member.pieces(), strict=True):
            torch.index_select(source, 0, self.order, out=target)
        send_sizes = self._token_side_sizes(buffer.heads, buffer.dim)
        receive_sizes = self._head_side_sizes(local_heads, buffer.dim)
        wait = _start_all_to_all(sp_group, by_member.flat, send_sizes, receive_sizes)
        shape = (sum(self.received), local_heads, buffer.dim)
        return lambda: wait().view(shape)

    def to_tokens(
        self, sp_group: SequenceParallelGroup, values: Tensor, heads_by_team: Sequence[range]
    ) -> Callable[[], ExchangeBuffer]:
        """Start sending back `values`, [queries of this rank's stripes, local heads, dim]. This reverses `to_heads`."""
        _, local_heads, dim = values.shape
        send_sizes = self._head_side_sizes(local_heads, dim)
        receive_sizes = self._token_side_sizes(heads_by_team, dim)
        wait = _start_all_to_all(sp_group, values.contiguous().view(-1), send_sizes, receive_sizes)

        def wait_and_restore_order() -> ExchangeBuffer:
            by_member = ExchangeBuffer(wait(), heads_by_team, len(self.order), dim)
            buffer = replace(by_member, flat=torch.empty_like(by_member.flat))
            for (_, source), (_, target) in zip(by_member.pieces(), buffer.pieces(), strict=True):
                target.index_copy_(0, self.order, source)
            return buffer

        return wait_and_restore_order

    def _token_side_sizes(self, heads_by_team: Sequence[range], dim: int) -> list[int]:
        """Return how many elements of this rank's queries each rank attends with."""
        return [queries * len(heads) * dim for heads in heads_by_team for queries in self.sent]

    def _head_side_sizes(self, local_heads: int, dim: int) -> list[int]:
        """Return how many elements of each rank's queries this rank attends with."""
        return [queries * local_heads * dim for queries in self.received]


def _start_all_to_all(
    sp_group: SequenceParallelGroup,
    flat: Tensor,
    send_sizes: list[int],
    receive_sizes: list[int],
    *,
    any_rank_has_heads: bool = True,
) -> Callable[[], Tensor]:
    """Start an all-to-all of `flat`, and return the function that waits for it and gives what was received.

    The collective is skipped only if it would be empty on all ranks, so that they all make the same calls.
    """
    if sp_group.size == 1 or not any_rank_has_heads:
        return lambda: flat
    received = flat.new_empty(sum(receive_sizes))
    work = None
    if sp_group.group is not None:
        work = dist.all_to_all_single(received, flat, receive_sizes, send_sizes, group=sp_group.group, async_op=True)
    # This list keeps the sent tensor alive until `wait` empties it, and no longer, even if `wait` itself lives on.
    in_flight = [(flat, work)]

    def wait() -> Tensor:
        pending_work = in_flight.pop()[1]
        if pending_work is not None:
            pending_work.wait()
        return received

    return wait
