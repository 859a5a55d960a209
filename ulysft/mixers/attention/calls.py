"""Runs an attention kernel on a list of calls, and merges their results through the log-sum-exp.

Tensors are [tokens, heads, dim], and a log-sum-exp (`lse`) of the scores is [tokens, heads]. The gradient of a tensor
`x` is called `dx`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.base import accum_dtype

OutputAndLse = tuple[Tensor, Tensor]
Gradients = tuple[Tensor, Tensor, Tensor]  # These are dq, dk and dv.


class RepeatedQueries(NamedTuple):
    """Describes a call in which a query is part of several blocks, as `Tensor.unique` does."""

    distinct: Tensor  # The rows of the distinct queries.
    inverse: Tensor  # For each of the call's queries, its index in `distinct`.


@dataclass(frozen=True)
class KernelCall:
    """The arguments of one kernel call: one block, or several blocks with the same mask, laid end to end."""

    queries: slice | Tensor  # The rows of q. A slice is read in place, and an index tensor makes a copy.
    keys: slice | Tensor  # The rows of k and v.
    causal: bool
    window: int | None
    blocks: int  # The number of blocks.
    cu_seqlens_q: Tensor | None  # Each block's start, as int32 [blocks + 1]. None unless the kernel `batches`.
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int  # The largest number of queries in one block.
    max_seqlen_k: int
    repeats: RepeatedQueries | None = None
    softcap: float | None = None  # If it is set, each score s becomes softcap * tanh(s / softcap).


class Kernel(ABC):
    """An attention implementation that can run one call. The query heads are a multiple of the key/value heads."""

    title: str  # Its name in messages.
    names: tuple[str, ...] = ()  # The values of `model.attention` that select it.
    install: str | None = None  # If it is optional, the words that follow "to install it," in a message.
    batches = False  # Whether it takes several blocks in one call, and sliding windows.
    buckets_from: int | None = None  # From this length up, it wants blocks of the sizes in `buckets.py`.
    caps_scores = False  # Whether it applies a call's `softcap`.
    only_allocates = False  # Whether it computes nothing, because it only serves to trace the memory.

    def for_capped_scores(self) -> "Kernel":
        """Return the kernel that runs in place of this one, in a layer that soft-caps its scores."""
        return self

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        """Return the output and its log-sum-exp. `q`, `k` and `v` hold only the call's rows."""

    @abstractmethod
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        """Return this call's part of dq, dk and dv, given the output and log-sum-exp merged over all calls."""


class PaddedKernel(Kernel):
    """Wraps a kernel, and pads the heads with zeros to a size that it takes. The zeros change no score."""

    def __init__(self, kernel: Kernel, dim: int) -> None:
        self.title = kernel.title
        self.batches = kernel.batches
        self.buckets_from = kernel.buckets_from
        self.caps_scores = kernel.caps_scores
        self.only_allocates = kernel.only_allocates
        self._kernel = kernel
        self._dim = dim

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: KernelCall, scale: float) -> OutputAndLse:
        out, lse = self._kernel.forward(self._pad(q), self._pad(k), self._pad(v), call, scale)
        return out[..., : v.shape[2]], lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: KernelCall, scale: float
    ) -> Gradients:
        pad = self._pad
        dq, dk, dv = self._kernel.backward(pad(dout), pad(q), pad(k), pad(v), pad(out), lse, call, scale)
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]

    def _pad(self, tensor: Tensor) -> Tensor:
        missing = self._dim - tensor.shape[2]
        return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def attend(
    kernel: Kernel,
    calls: Sequence[KernelCall],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    sinks: Tensor | None = None,
) -> OutputAndLse:
    """Return the output and log-sum-exp of all calls together. Queries in no call, which are padding, give zeros.

    `sinks` has one attention sink for each head, which acts as one more score whose value is zero.
    """
    if sinks is None and _is_one_call_on_all_rows(calls, q, k):
        return kernel.forward(q, k, v, calls[0], scale)
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=accum_dtype(q.dtype))
    lse = torch.full_like(out[..., 0], -torch.inf)
    if sinks is not None:
        lse[:] = sinks
    for call in calls:
        rows = call.queries
        call_out, call_lse = kernel.forward(q[rows], k[call.keys], v[call.keys], call, scale)
        if call.repeats is not None:
            rows = call.repeats.distinct
            call_out, call_lse = _merge_repeated_queries(call_out, call_lse, call.repeats)
        # The merged output is the mean of the two outputs, weighted by their shares of the softmax.
        old_lse = lse[rows]
        merged_lse = torch.logaddexp(old_lse, call_lse)
        out[rows] = out[rows].mul_(_share(old_lse, merged_lse)).addcmul_(call_out, _share(call_lse, merged_lse))
        lse[rows] = merged_lse
    return out.to(q.dtype), lse


def attend_backward(
    kernel: Kernel,
    calls: Sequence[KernelCall],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    sums: tuple[Tensor, Tensor] | None = None,
) -> Gradients:
    """Return dq, dk and dv of all calls together, given what `attend` returned. Several calls are summed in float32.

    `sums` holds dk and dv from earlier query heads of the same key/value heads. If it is given, this adds to it.
    """
    if _is_one_call_on_all_rows(calls, q, k):
        dq, dk, dv = kernel.backward(dout, q, k, v, out, lse, calls[0], scale)
        if sums is None:
            return dq, dk, dv
        return dq, sums[0].add_(dk), sums[1].add_(dv)
    dq = torch.zeros_like(q, dtype=accum_dtype(q.dtype))
    dk, dv = sums or (torch.zeros_like(k, dtype=dq.dtype), torch.zeros_like(v, dtype=dq.dtype))
    for call in calls:
        rows, keys = call.queries, call.keys
        call_dq, call_dk, call_dv = kernel.backward(
            dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], call, scale
        )
        _add_to_rows(dq, rows, call_dq)
        _add_to_rows(dk, keys, call_dk)
        _add_to_rows(dv, keys, call_dv)
        del call_dq, call_dk, call_dv  # Free them before the next call allocates new ones.
    return dq, dk, dv


def sinks_backward(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """Return the gradient of each head's sink.

    The kernels' own backward pass needs no change for sinks, because the merged log-sum-exp includes them.
    """
    return -((sinks - lse).exp() * (dout * out).sum(-1, dtype=lse.dtype)).sum(0)


def _share(part_lse: Tensor, total_lse: Tensor) -> Tensor:
    """Return the share of the softmax that falls on some of the keys, as [tokens, heads, 1]."""
    return (part_lse - total_lse).exp()[..., None]


def _add_to_rows(total: Tensor, rows: slice | Tensor, values: Tensor) -> None:
    """Add `values` to these rows of `total` in place. An index tensor may name a row several times."""
    if isinstance(rows, slice):
        total[rows].add_(values)
    else:
        total.index_add_(0, rows, values.to(total.dtype))


def _merge_repeated_queries(out: Tensor, lse: Tensor, repeats: RepeatedQueries) -> OutputAndLse:
    """Merge the results of a call's blocks into one output and log-sum-exp for each distinct query."""
    count, inverse = len(repeats.distinct), repeats.inverse
    # Each query's largest log-sum-exp is subtracted before exp(), so that nothing overflows.
    max_lse = lse.new_full((count, lse.shape[1]), -torch.inf)
    max_lse.scatter_reduce_(0, inverse[:, None].expand_as(lse), lse, "amax")
    weights = (lse - max_lse[inverse]).exp()
    total_weights = torch.zeros_like(max_lse).index_add_(0, inverse, weights)
    weighted_sum = max_lse.new_zeros(count, *out.shape[1:]).index_add_(0, inverse, out * weights[..., None])
    return weighted_sum.div_(total_weights[..., None]), max_lse + total_weights.log()


def _is_one_call_on_all_rows(calls: Sequence[KernelCall], q: Tensor, k: Tensor) -> bool:
    """Whether the kernel's result is already the final one, so that nothing has to be allocated for merging."""
    if len(calls) != 1:
        return False
    queries, keys = calls[0].queries, calls[0].keys
    if not isinstance(queries, slice) or not isinstance(keys, slice):
        return False
    return queries == slice(0, len(q)) and keys == slice(0, len(k))
