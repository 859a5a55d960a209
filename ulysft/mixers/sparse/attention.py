"""Attends from each query to the keys that were selected for it, over a full micro-batch.

The queries stay on their rank, and every rank gets all keys and values. These models have few key/value heads, so that
moves less than dealing out the heads would. It also lets all query heads share the cost of fetching a query's keys.

In latent attention, every head's keys and values are linear functions of one latent vector for each token. Only that is
gathered. The queries are multiplied into its space, and the outputs out of it, one chunk of queries at a time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup
from ulysft.mixers.attention.calls import sinks_backward
from ulysft.mixers.base import Buffers, MixerShape, accum_dtype, ranges_on_rank
from ulysft.mixers.paths import Paths, chunks_of, tokens_of_ranges
from ulysft.mixers.sparse.kernels.base import NO_KEY, SparseKernel, SparseSizes

# The most elements in the queries of one chunk, and in their lists of keys.
_GPU_CHUNK_ELEMENTS = 2**26
_CPU_CHUNK_ELEMENTS = 2**18


@dataclass(frozen=True)
class SparseShape(MixerShape):
    """The sizes of a layer's indexed attention. `heads` counts its query heads."""

    query_dim: int
    output_dim: int
    # The next three describe what is gathered. In latent attention that is one head, whose values are the first
    # `value_dim` elements of its keys.
    kv_heads: int
    key_dim: int
    value_dim: int
    values_in_keys: bool
    is_latent: bool
    has_sinks: bool
    lists: int  # The lists of groups for each query: one for all heads, or one for each key/value head.
    list_length: int
    group_size: int

    @property
    def head_dim(self) -> int:
        return max(self.query_dim, self.output_dim)

    @property
    def output_size(self) -> int:
        return self.heads * self.output_dim

    @property
    def keys_per_query(self) -> int:
        return self.list_length * self.group_size

    def most_keys(self, tokens: int) -> int:
        """Return the length of the longest list of keys in a micro-batch of so many tokens."""
        return self.keys_per_query

    @property
    def gathered_dim(self) -> int:
        """The elements of a token's key and value together, for one key/value head."""
        return self.key_dim if self.values_in_keys else self.key_dim + self.value_dim

    @property
    def kernel_sizes(self) -> SparseSizes:
        return SparseSizes(
            self.heads,
            self.kv_heads,
            self.key_dim,
            self.value_dim,
            self.lists,
            self.keys_per_query,
            self.values_in_keys,
        )


class _Weights(NamedTuple):
    """The mixer's weights, or their gradients. Those that the layer does not have are None."""

    sinks: Tensor | None  # [heads]
    to_keys: Tensor | None  # From a latent vector to each head's key, as [heads, latent dim, query dim].
    to_values: Tensor | None  # From its first elements to each head's value, as [heads, those elements, output dim].


class SparsePlan:
    """The `MixerPlan` of indexed attention.

    Its inputs are the queries, the keys with the values after them, and the selection, which has rows for all of this
    rank's tokens. Its weights are the sinks, if any, and then the two matrices of latent attention, if any.
    """

    def __init__(
        self,
        shape: SparseShape,
        kernel: SparseKernel,
        segments: Sequence[Segment],
        tokens_per_rank: int,
        query_ranges: Sequence[range] | None,
        sp_group: SequenceParallelGroup,
        device: torch.device,
        gpu: bool,
    ) -> None:
        self.shape = shape
        self.kernel = kernel
        self.tokens_per_rank = tokens_per_rank
        self.sp_group = sp_group
        self.paths = Paths(segments, tokens_per_rank * sp_group.size, device)
        self.local_ranges = [range(tokens_per_rank)]
        if query_ranges is not None:
            self.local_ranges = ranges_on_rank(query_ranges, sp_group.rank, tokens_per_rank)
        self.local_queries = tokens_of_ranges(self.local_ranges, device)  # They count from this rank's first token.

        elements_per_query = max(
            shape.heads * shape.key_dim, shape.lists * shape.most_keys(tokens_per_rank * sp_group.size)
        )
        chunk_length = max(1, (_GPU_CHUNK_ELEMENTS if gpu else _CPU_CHUNK_ELEMENTS) // elements_per_query)
        self.chunks = chunks_of(len(self.local_queries), chunk_length, device)

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        shape = self.shape
        queries = like.new_empty(len(self.local_queries), shape.heads, shape.query_dim)
        keys_and_values = like.new_empty(self.tokens_per_rank, shape.kv_heads, shape.gathered_dim)
        selection = like.new_empty(self.tokens_per_rank, shape.lists, shape.list_length, dtype=torch.int32)
        return [[ExchangeBuffer.of(tensor)] for tensor in (queries, keys_and_values, selection)]

    def output_buffers(self, like: Tensor) -> Buffers:
        return [ExchangeBuffer.of(like.new_empty(len(self.local_queries), self.shape.heads, self.shape.output_dim))]

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        q, local_kv, selection = (buffers.pop().unwrap() for buffers in inputs)
        return self.attend(q, self.sp_group.gather(local_kv), selection, weights, scale)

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
        q, local_kv, selection = (buffers.pop().unwrap() for buffers in inputs)
        dkv, dweights = self.attend_backward(
            douts, q, self.sp_group.gather(local_kv), selection, outs, saved, weights, scale
        )
        before_last_round()
        return [[ExchangeBuffer.of(q)], [ExchangeBuffer.of(self.sp_group.sum_and_split(dkv))]], dweights

    def keys_of_chunk(self, rows: slice, selection: Tensor) -> Tensor:
        """Return the lists of keys for a chunk of queries, as the kernel takes them."""
        last_tokens = selection[self.local_queries[rows]]
        size = self.shape.group_size
        if size == 1:
            return last_tokens
        # A query's own group may be incomplete, and the tokens before it belong to another group.
        steps_back = torch.arange(size, dtype=torch.int32, device=selection.device)
        is_outside_group = steps_back > (self.paths.positions[last_tokens] % size)[..., None]
        return self.paths.last_tokens(last_tokens, size).masked_fill_(is_outside_group, NO_KEY).flatten(-2)

    def attend(
        self, q: Tensor, kv: Tensor, selection: Tensor, weights: Sequence[Tensor], scale: float
    ) -> tuple[Buffers, list[Tensor]]:
        """Return the output and its log-sum-exp. `kv` has the keys and values of all tokens."""
        sinks, to_keys, to_values = self._named(weights)
        outs = self.output_buffers(q)
        out = outs[0].unwrap()
        lse = q.new_empty(q.shape[:2], dtype=accum_dtype(q.dtype))
        for rows in self.chunks:
            chunk_q = _times_matrices(q[rows], to_keys, transposed=True)
            chunk_out, lse[rows] = self._attend_chunk(chunk_q, kv, self.keys_of_chunk(rows, selection), sinks, scale)
            out[rows] = _times_matrices(chunk_out, to_values)
        return outs, [lse]

    def attend_backward(
        self,
        douts: Buffers,
        q: Tensor,
        kv: Tensor,
        selection: Tensor,
        outs: Buffers,
        saved: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
    ) -> tuple[Tensor, list[Tensor]]:
        """Overwrite `q` with its gradient, and return this rank's part of the gradients of `kv` and of the weights."""
        dout, out, lse = douts.pop().unwrap(), outs.pop().unwrap(), saved.pop()
        sum_dtype = accum_dtype(q.dtype)
        dkv = torch.zeros_like(kv, dtype=sum_dtype)
        dweights = [torch.zeros_like(weight, dtype=sum_dtype) for weight in weights]
        sinks, to_keys, to_values = self._named(weights)
        dsinks, dto_keys, dto_values = self._named(dweights)
        for rows in self.chunks:
            keys = self.keys_of_chunk(rows, selection)
            chunk_q = _times_matrices(q[rows], to_keys, transposed=True)
            chunk_dout = _times_matrices(dout[rows], to_values, transposed=True)
            chunk_out = out[rows]
            if dto_values is not None:  # The output in the latent space is several times larger, and was not saved.
                chunk_out = self._attend_chunk(chunk_q, kv, keys, sinks, scale)[0]
                dto_values += torch.einsum("thl,thd->hld", chunk_out, dout[rows])
            if sinks is not None and dsinks is not None:
                dsinks += sinks_backward(chunk_dout, chunk_out, lse[rows], sinks)
            chunk_dq = self.kernel.backward(
                chunk_dout, chunk_q, *self._split(kv), keys, chunk_out, lse[rows], scale, *self._split(dkv)
            )
            if dto_keys is not None:
                dto_keys += torch.einsum("thl,thd->hld", chunk_dq, q[rows])
            q[rows] = _times_matrices(chunk_dq, to_keys)
        return dkv, dweights

    def _attend_chunk(
        self, q: Tensor, kv: Tensor, keys: Tensor, sinks: Tensor | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        out, lse = self.kernel.forward(q, *self._split(kv), keys, scale)
        if sinks is None:
            return out, lse
        # A sink acts as one more score, whose value is zero.
        lse_with_sinks = torch.logaddexp(lse, sinks.to(lse.dtype))
        return out.mul_((lse - lse_with_sinks).exp()[..., None]), lse_with_sinks

    def _split(self, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Return views of the keys and of the values."""
        shape = self.shape
        values = kv[..., : shape.value_dim] if shape.values_in_keys else kv[..., shape.key_dim :]
        return kv[..., : shape.key_dim], values

    def _named(self, weights: Sequence[Tensor]) -> _Weights:
        sinks = weights[0] if self.shape.has_sinks else None
        return _Weights(sinks, weights[-2], weights[-1]) if self.shape.is_latent else _Weights(sinks, None, None)


def _times_matrices(values: Tensor, matrices: Tensor | None, transposed: bool = False) -> Tensor:
    """Multiply each head of `values`, [tokens, heads, dim], with its matrix. Without matrices, return the values."""
    if matrices is None:
        return values
    return (values.transpose(0, 1) @ (matrices.mT if transposed else matrices)).transpose(0, 1)
