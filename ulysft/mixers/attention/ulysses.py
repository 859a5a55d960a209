"""Attention over a whole micro-batch, from ranks that each hold a slice of it.

Heads pass through in groups. While one group is in the kernel, the next is on its way in and the last on its way out.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup, Stripes, to_heads, to_tokens
from ulysft.mixers.attention.calls import Call, Kernel, accum_dtype, attend, attend_backward, sinks_backward
from ulysft.mixers.base import Buffers
from ulysft.mixers.head_groups import HeadGroup


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    window: int | None  # how many positions a token sees, itself included

    @property
    def dim(self) -> int:
        """The head size that the kernel sees. GPU kernels take only one size for all inputs, and a multiple of 8."""
        return math.ceil(max(self.key_dim, self.value_dim) / 8) * 8


@dataclass(frozen=True)
class Attention:
    """The `Mixer` of softmax attention. Its inputs are q, k and v, and its one weight, if any, the heads' sinks."""

    kernel: Kernel
    calls: Sequence[Call]
    peers: SequenceParallelGroup
    turns: Sequence[Sequence[HeadGroup]]
    queries: Sequence[int]  # how many each peer holds
    keys: Sequence[int]
    shape: AttentionShape
    stripes: Stripes | None = None  # for the turns in which teams share heads
    striped_calls: Sequence[Call] = ()

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        tokens, dims = self.keys[self.peers.rank], (self.shape.key_dim, self.shape.value_dim)
        heads = [[group.kv if group.opens else range(0) for group in turn] for turn in self.turns]
        at_keys = [[ExchangeBuffer.empty(like, some, tokens, dim) for some in heads] for dim in dims]
        return [self._at_queries(like, self.shape.key_dim), *at_keys]

    def output_buffers(self, like: Tensor) -> Buffers:
        return self._at_queries(like, self.shape.value_dim)

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """For each turn, the output at this rank's tokens, and the log-sum-exp of its heads at all tokens."""
        qs, ks, vs = inputs
        outs: list[ExchangeBuffer] = []
        lses: list[Tensor] = []
        leaving: list[Callable[[], ExchangeBuffer]] = []
        kv: list[Tensor] = []
        coming = self._send([qs], [ks, vs])
        for turn in self.turns:
            own = turn[self.peers.rank]
            q, *new = (arrive() for arrive in coming)
            kv = new if own.opens else kv
            coming = self._send([qs], [ks, vs])
            out, lse = q.new_empty(len(q), 0, self.shape.value_dim), q.new_empty(0)
            if own.q:
                sinks = weights[0][own.q.start : own.q.stop] if weights else None
                out, lse = attend(self.kernel, self.calls_of(own), q, kv[0], kv[1], scale, sinks)
            outs += [arrive() for arrive in leaving]
            leaving = [self._send_back(out, turn)]
            lses.append(lse)
            kv = [] if own.closes else kv
            del q, new, out
        return [*outs, leaving[0]()], lses

    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        kept: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_turn: Callable[[], None],
    ) -> tuple[list[Buffers], list[Tensor]]:
        qs, ks, vs = inputs
        dtype = qs[0].flat.dtype
        dweights = [torch.zeros_like(sinks, dtype=accum_dtype(dtype)) for sinks in weights]
        opened = [head for turn in self.turns for group in turn if group.opens for head in group.kv]
        # Where peers share a key/value head, their parts of its gradient are still to be summed.
        kv_dtype = dtype if len(opened) == len(set(opened)) else accum_dtype(dtype)
        arrived: list[ExchangeBuffer] = []
        leaving: list[Callable[[], ExchangeBuffer]] = []
        kv: list[Tensor] = []
        sums: tuple[Tensor, Tensor] | None = None
        coming = self._send([douts, qs, outs], [ks, vs])
        for turn in self.turns:
            own, lse = turn[self.peers.rank], kept.pop(0)
            dout, q, out, *new = (arrive() for arrive in coming)
            kv = new if own.opens else kv
            coming = self._send([douts, qs, outs], [ks, vs])
            if not coming:
                before_last_turn()
            dq = q
            dk, dv = (q.new_empty(sum(self.keys), 0, dim) for dim in (self.shape.key_dim, self.shape.value_dim))
            if own.q:
                heads = slice(own.q.start, own.q.stop)
                if weights:
                    dweights[0][heads] = sinks_backward(dout, out, lse, weights[0][heads])
                calls = self.calls_of(own)
                dq, *grads = attend_backward(self.kernel, calls, dout, q, kv[0], kv[1], out, lse, scale, sums)
                if own.closes:
                    (dk, dv), kv, sums = grads, [], None
                else:
                    sums = (grads[0].to(accum_dtype(dtype)), grads[1].to(accum_dtype(dtype)))
                del grads
            del dout, q, out, new
            arrived += [arrive() for arrive in leaving]
            closed = [group.kv if group.closes else range(0) for group in turn]
            leaving = [
                self._send_back(dq.to(dtype), turn),
                to_tokens(self.peers, dk.to(kv_dtype), closed, self.keys),
                to_tokens(self.peers, dv.to(kv_dtype), closed, self.keys),
            ]
            del dq, dk, dv
        arrived += [arrive() for arrive in leaving]
        return [arrived[0::3], arrived[1::3], arrived[2::3]], dweights

    def calls_of(self, group: HeadGroup) -> Sequence[Call]:
        return self.striped_calls if group.team > 1 else self.calls

    def _at_queries(self, like: Tensor, dim: int) -> Buffers:
        tokens = self.queries[self.peers.rank]
        return [ExchangeBuffer.empty(like, _query_heads(turn), tokens, dim) for turn in self.turns]

    def _send(
        self, at_queries: list[list[ExchangeBuffer]], at_keys: list[list[ExchangeBuffer]]
    ) -> list[Callable[[], Tensor]]:
        """Start the next turn's exchanges; there are none after the last."""
        if not at_queries[0]:
            return []
        peers, stripes = self.peers, self.stripes if self.turns[-len(at_queries[0])][0].team > 1 else None
        queries = [
            stripes.to_heads(peers, buffers.pop(0)) if stripes else to_heads(peers, buffers.pop(0), self.queries)
            for buffers in at_queries
        ]
        return queries + [to_heads(peers, buffers.pop(0), self.keys) for buffers in at_keys]

    def _send_back(self, values: Tensor, turn: Sequence[HeadGroup]) -> Callable[[], ExchangeBuffer]:
        if self.stripes and turn[0].team > 1:
            return self.stripes.to_tokens(self.peers, values, _query_heads(turn))
        return to_tokens(self.peers, values, _query_heads(turn), self.queries)


def _query_heads(turn: Sequence[HeadGroup]) -> list[range]:
    return [group.q for group in turn[:: turn[0].team]]
