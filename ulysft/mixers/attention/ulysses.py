"""Runs attention over a full micro-batch, from ranks that each hold a shard of its tokens.

The heads go through the all-to-all in rounds. While one round is in the kernel, the next is on its way in and the
previous one on its way out. The `del` statements free each round's tensors before the next round's are allocated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup, StripeExchange, to_heads, to_tokens
from ulysft.mixers.attention.calls import Kernel, KernelCall, attend, attend_backward, sinks_backward
from ulysft.mixers.attention.temperature import TemperatureTuning, scale_rows
from ulysft.mixers.base import Buffers, MixerShape, Rounds, accum_dtype
from ulysft.mixers.head_groups import HeadGroup


@dataclass(frozen=True)
class AttentionShape(MixerShape):
    """The sizes of a layer's attention. `heads` counts its query heads."""

    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None  # How many positions a token sees, including itself.
    chunk: int | None = None  # If it is set, a token sees only its own chunk of this many positions.
    softcap: float | None = None  # If it is set, each score s becomes softcap * tanh(s / softcap).
    temperature: TemperatureTuning | None = None

    @property
    def head_dim(self) -> int:
        """The head size that the kernel sees. GPU kernels take only one size for all inputs, and a multiple of 8."""
        return math.ceil(max(self.key_dim, self.value_dim) / 8) * 8

    @property
    def output_size(self) -> int:
        return self.heads * self.value_dim


@dataclass(frozen=True)
class AttentionPlan:
    """The `MixerPlan` of softmax attention. Its inputs are q, k and v, and its only weight, if any, is the sinks.

    A key/value head may serve query heads of several rounds. It arrives with the first of them, and its gradients
    leave with the last.
    """

    shape: AttentionShape
    kernel: Kernel
    sp_group: SequenceParallelGroup
    rounds: Rounds
    queries_by_rank: Sequence[int]
    keys_by_rank: Sequence[int]
    calls: Sequence[KernelCall]  # The kernel calls for heads that a rank has to itself.
    # In the rounds in which a team of ranks shares heads, each member takes some stripes of the queries.
    stripes: StripeExchange | None
    striped_calls: Sequence[KernelCall]
    # With temperature tuning, these have a factor for each query of `calls` and of `striped_calls`.
    query_scales: Tensor | None = None
    striped_query_scales: Tensor | None = None

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        key_buffers = self._kv_buffers(like, self.shape.key_dim)
        value_buffers = self._kv_buffers(like, self.shape.value_dim)
        return [self._query_buffers(like, self.shape.key_dim), key_buffers, value_buffers]

    def output_buffers(self, like: Tensor) -> Buffers:
        return self._query_buffers(like, self.shape.value_dim)

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """Return, for each round, the output at this rank's queries and the log-sum-exp of its heads at all queries."""
        qs, ks, vs = inputs
        outs: Buffers = []
        lses: list[Tensor] = []
        kv: list[Tensor] = []
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round([qs], [ks, vs])
        for groups in self.rounds:
            group = groups[self.sp_group.rank]
            q, *received_kv = (wait() for wait in incoming)
            if group.opens_kv:
                kv = received_kv
            incoming = self._start_next_round([qs], [ks, vs])

            if group.q:
                sinks = weights[0][group.q.start : group.q.stop] if weights else None
                q = scale_rows(q, self._query_scales_of(group))
                out, lse = attend(self.kernel, self.calls_of(group), q, kv[0], kv[1], scale, sinks)
            else:  # This rank has no heads in this round, but it must still take part in the all-to-all.
                out = q.new_empty(len(q), 0, self.shape.value_dim)
                lse = q.new_empty(0)

            outs += [wait() for wait in outgoing]
            outgoing = [self._send_back_to_queries(out, groups)]
            lses.append(lse)
            if group.closes_kv:
                kv = []
            del q, received_kv, out
        outs += [wait() for wait in outgoing]
        return outs, lses

    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        saved: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_round: Callable[[], None],
    ) -> tuple[list[Buffers], list[Tensor]]:
        qs, ks, vs = inputs
        dtype = qs[0].flat.dtype
        sum_dtype = accum_dtype(dtype)
        # Where several ranks hold a key/value head, their parts of its gradient are still to be summed.
        dkv_dtype = sum_dtype if self._replicates_kv_heads() else dtype
        dweights = [torch.zeros_like(sinks, dtype=sum_dtype) for sinks in weights]
        dinputs: Buffers = []  # It gets dq, dk and dv of each round in turn.
        kv: list[Tensor] = []
        dkv_sums: tuple[Tensor, Tensor] | None = None  # From the earlier rounds that have used `kv`.
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round([douts, qs, outs], [ks, vs])
        for groups in self.rounds:
            group = groups[self.sp_group.rank]
            lse = saved.pop(0)
            dout, q, out, *received_kv = (wait() for wait in incoming)
            if group.opens_kv:
                kv = received_kv
            incoming = self._start_next_round([douts, qs, outs], [ks, vs])
            if not incoming:
                before_last_round()

            # A rank with no gradient to send in this round sends tensors without heads, as `q` then is one.
            dq = q
            dk = q.new_empty(sum(self.keys_by_rank), 0, self.shape.key_dim)
            dv = q.new_empty(sum(self.keys_by_rank), 0, self.shape.value_dim)
            if group.q:
                if weights:
                    heads = slice(group.q.start, group.q.stop)
                    dweights[0][heads] = sinks_backward(dout, out, lse, weights[0][heads])
                calls, query_scales = self.calls_of(group), self._query_scales_of(group)
                q = scale_rows(q, query_scales)
                dq, *dkv = attend_backward(self.kernel, calls, dout, q, kv[0], kv[1], out, lse, scale, dkv_sums)
                if query_scales is not None:
                    dq.mul_(query_scales)
                if group.closes_kv:
                    dk, dv = dkv
                    kv = []
                    dkv_sums = None
                else:
                    dkv_sums = (dkv[0].to(sum_dtype), dkv[1].to(sum_dtype))
                del dkv
            del dout, q, out, received_kv

            dinputs += [wait() for wait in outgoing]
            outgoing = [
                self._send_back_to_queries(dq.to(dtype), groups),
                self._send_back_to_keys(dk.to(dkv_dtype), groups),
                self._send_back_to_keys(dv.to(dkv_dtype), groups),
            ]
            del dq, dk, dv
        dinputs += [wait() for wait in outgoing]
        return [dinputs[0::3], dinputs[1::3], dinputs[2::3]], dweights

    def calls_of(self, group: HeadGroup) -> Sequence[KernelCall]:
        """Return the kernel calls that this rank makes for a group of heads."""
        return self.striped_calls if group.team_size > 1 else self.calls

    def _query_scales_of(self, group: HeadGroup) -> Tensor | None:
        return self.striped_query_scales if group.team_size > 1 else self.query_scales

    def _replicates_kv_heads(self) -> bool:
        """Whether any key/value head is received more than once."""
        received: list[int] = []
        for groups in self.rounds:
            for heads in _arriving_kv_heads(groups):
                received += heads
        return len(received) > len(set(received))

    def _query_buffers(self, like: Tensor, dim: int) -> Buffers:
        tokens = self.queries_by_rank[self.sp_group.rank]
        return [ExchangeBuffer.empty(like, _query_heads_by_team(groups), tokens, dim) for groups in self.rounds]

    def _kv_buffers(self, like: Tensor, dim: int) -> Buffers:
        tokens = self.keys_by_rank[self.sp_group.rank]
        return [ExchangeBuffer.empty(like, _arriving_kv_heads(groups), tokens, dim) for groups in self.rounds]

    def _start_next_round(self, at_queries: list[Buffers], at_keys: list[Buffers]) -> list[Callable[[], Tensor]]:
        """Start the all-to-all of each tensor's next buffer, and return the functions that wait for the results.

        The buffers are removed from their lists. After the last round there is nothing to start.
        """
        rounds_left = len(at_queries[0])
        if not rounds_left:
            return []
        is_shared_by_teams = self.rounds[-rounds_left][0].team_size > 1
        if self.stripes and is_shared_by_teams:
            waits = [self.stripes.to_heads(self.sp_group, buffers.pop(0)) for buffers in at_queries]
        else:
            waits = [to_heads(self.sp_group, buffers.pop(0), self.queries_by_rank) for buffers in at_queries]
        return waits + [to_heads(self.sp_group, buffers.pop(0), self.keys_by_rank) for buffers in at_keys]

    def _send_back_to_queries(self, values: Tensor, groups: Sequence[HeadGroup]) -> Callable[[], ExchangeBuffer]:
        """Start returning a round's output or dq to the ranks that hold the queries."""
        if self.stripes and groups[0].team_size > 1:
            return self.stripes.to_tokens(self.sp_group, values, _query_heads_by_team(groups))
        return to_tokens(self.sp_group, values, _query_heads_by_team(groups), self.queries_by_rank)

    def _send_back_to_keys(self, values: Tensor, groups: Sequence[HeadGroup]) -> Callable[[], ExchangeBuffer]:
        """Start returning dk or dv, for the key/value heads that this round is the last to use."""
        finished_heads = [group.kv if group.closes_kv else range(0) for group in groups]
        return to_tokens(self.sp_group, values, finished_heads, self.keys_by_rank)


def _query_heads_by_team(groups: Sequence[HeadGroup]) -> list[range]:
    """Return a round's query heads for each team. Where heads are not shared, each rank is a team of one."""
    return [group.q for group in groups[:: groups[0].team_size]]


def _arriving_kv_heads(groups: Sequence[HeadGroup]) -> list[range]:
    """Return the key/value heads that each rank receives in a round."""
    return [group.kv if group.opens_kv else range(0) for group in groups]
