"""Runs kernel calls, and merges their results through the log-sum-exp.

Tensors are [tokens, heads, dim], and a log-sum-exp is [tokens, heads].
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Call:
    """One block, or several of one shape laid end to end."""

    queries: slice | Tensor
    keys: slice | Tensor
    causal: bool
    window: int | None
    blocks: int
    cu_seqlens_q: Tensor | None  # int32 [blocks + 1], for kernels that batch
    cu_seqlens_k: Tensor | None
    max_seqlen_q: int  # in one block
    max_seqlen_k: int
    # Where a query is in several of the blocks: the distinct queries, and each row's place among them.
    repeats: tuple[Tensor, Tensor] | None = None


class Kernel(ABC):
    """Attention over one call. Query heads are a multiple of key/value heads."""

    title: str
    names: tuple[str, ...] = ()  # the values of `model.attention` that stand for it
    install: str | None = None  # how to get it, if it is optional
    batches = False  # takes several blocks in a call, and windows
    buckets_from: int | None = None  # from this length up, it wants blocks whose sides are among a few lengths

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""

    @abstractmethod
    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This call's part of dq, dk and dv, given the output and log-sum-exp merged over all calls."""


def attend(
    kernel: Kernel, calls: Sequence[Call], q: Tensor, k: Tensor, v: Tensor, scale: float, sinks: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of all calls together. Queries in no call, which are padding, give zeros.

    A head's sink is one more score, whose value is zero.
    """
    if sinks is None and _is_everything(calls, q, k):
        return kernel.forward(q, k, v, calls[0], scale)
    out = q.new_zeros(*q.shape[:2], v.shape[2], dtype=accum_dtype(q.dtype))
    lse = torch.full_like(out[..., 0], -torch.inf)
    if sinks is not None:
        lse[:] = sinks
    for call in calls:
        rows = call.queries
        new_out, new_lse = kernel.forward(q[rows], k[call.keys], v[call.keys], call, scale)
        if call.repeats is not None:
            rows, places = call.repeats
            new_out, new_lse = _merge_repeats(new_out, new_lse, places, len(rows))
        old_lse = lse[rows]
        merged = torch.logaddexp(old_lse, new_lse)
        out[rows] = (
            out[rows].mul_((old_lse - merged).exp()[..., None]).addcmul_(new_out, (new_lse - merged).exp()[..., None])
        )
        lse[rows] = merged
    return out.to(q.dtype), lse


def attend_backward(
    kernel: Kernel,
    calls: Sequence[Call],
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    sums: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """dq, and dk and dv added to `sums`, which holds those of earlier query heads. Sums are in float32."""
    if _is_everything(calls, q, k):
        dq, dk, dv = kernel.backward(dout, q, k, v, out, lse, calls[0], scale)
        return (dq, dk, dv) if sums is None else (dq, sums[0].add_(dk), sums[1].add_(dv))
    dq = torch.zeros_like(q, dtype=accum_dtype(q.dtype))
    dk, dv = sums or (torch.zeros_like(k, dtype=dq.dtype), torch.zeros_like(v, dtype=dq.dtype))
    for call in calls:
        rows, keys = call.queries, call.keys
        parts = kernel.backward(dout[rows], q[rows], k[keys], v[keys], out[rows], lse[rows], call, scale)
        for total, index, part in zip((dq, dk, dv), (rows, keys, keys), parts, strict=True):
            if isinstance(index, slice):
                total[index].add_(part)
            else:
                total.index_add_(0, index, part.to(total.dtype))
        del parts, part
    return dq, dk, dv


def sinks_backward(dout: Tensor, out: Tensor, lse: Tensor, sinks: Tensor) -> Tensor:
    """The kernels' backward pass needs no change for sinks, as the merged log-sum-exp has them."""
    return -((sinks - lse).exp() * (dout * out).sum(-1, dtype=lse.dtype)).sum(0)


class Padded(Kernel):
    """Pads heads with zeros to a size that the kernel takes. The zeros change no score."""

    def __init__(self, kernel: Kernel, dim: int) -> None:
        self.title, self.batches, self.buckets_from = kernel.title, kernel.batches, kernel.buckets_from
        self._kernel, self._dim = kernel, dim

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = self._kernel.forward(self._pad(q), self._pad(k), self._pad(v), call, scale)
        return out[..., : v.shape[2]], lse

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        pad = self._pad
        dq, dk, dv = self._kernel.backward(pad(dout), pad(q), pad(k), pad(v), pad(out), lse, call, scale)
        return dq[..., : q.shape[2]], dk[..., : k.shape[2]], dv[..., : v.shape[2]]

    def _pad(self, tensor: Tensor) -> Tensor:
        missing = self._dim - tensor.shape[2]
        return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def accum_dtype(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in."""
    return torch.promote_types(dtype, torch.float32)


def _merge_repeats(out: Tensor, lse: Tensor, places: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """One row for each of the `count` distinct queries."""
    top = lse.new_full((count, lse.shape[1]), -torch.inf)
    top.scatter_reduce_(0, places[:, None].expand_as(lse), lse, "amax")
    weights = (lse - top[places]).exp()
    total = torch.zeros_like(top).index_add_(0, places, weights)
    summed = top.new_zeros(count, *out.shape[1:]).index_add_(0, places, out * weights[..., None])
    return summed.div_(total[..., None]), top + total.log()


def _is_everything(calls: Sequence[Call], q: Tensor, k: Tensor) -> bool:
    if len(calls) != 1 or not isinstance(calls[0].queries, slice) or not isinstance(calls[0].keys, slice):
        return False
    return (calls[0].queries, calls[0].keys) == (slice(0, len(q)), slice(0, len(k)))
