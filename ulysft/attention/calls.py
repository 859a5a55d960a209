"""Gathers blocks into kernel calls, and merges the calls' results through the log-sum-exp.

Tensors are [tokens, heads, dim], and a log-sum-exp is [tokens, heads].
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Protocol

import torch
from torch import Tensor

from ulysft.attention.blocks import Block

# Blocks up to this long share a variable-length call, whose tokens are copied together first. A longer one fills a
# GPU alone, and is read in place.
_SMALL = 4096


@dataclass(frozen=True)
class Call:
    """One block, or several of one shape laid end to end. No query appears twice."""

    queries: slice | Tensor
    keys: slice | Tensor
    causal: bool
    window: int | None
    blocks: int
    query_starts: Tensor | None  # int32 [blocks + 1], for kernels that batch
    key_starts: Tensor | None
    most_queries: int  # in one block
    most_keys: int


class Kernel(Protocol):
    """Attention over one call. Query heads are a multiple of key/value heads."""

    name: str  # its `model.attention`
    title: str
    batches: bool  # takes several blocks in a call, and windows

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> tuple[Tensor, Tensor]:
        """The output and its log-sum-exp."""

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        """This call's part of dq, dk and dv, given the output and log-sum-exp merged over all calls."""


def plan_calls(blocks: Sequence[Block], *, batches: bool, longest: int, device: torch.device) -> list[Call]:
    """All indexes are on the device when this returns, so the layers never wait for the host."""
    groups: list[list[Block]] = []
    filling: dict[tuple[str, int | None], list[_Batch]] = {}
    for block in sorted(blocks, key=lambda block: block.queries.start):
        size = max(len(block.queries), len(block.keys))
        if not batches or size > _SMALL:
            groups.append([block])
            continue
        alike = filling.setdefault((block.shape, block.window), [])
        batch = next((one for one in alike if one.blocks[-1].queries.stop <= block.queries.start), None)
        if batch is not None and batch.size + size > longest:
            alike.remove(batch)
            batch = None
        if batch is None:
            alike.append(batch := _Batch([]))
            groups.append(batch.blocks)
        batch.blocks.append(block)
        batch.size += size
    return [_call(group, batches, device) for group in groups]


def attend(
    kernel: Kernel, calls: Sequence[Call], q: Tensor, k: Tensor, v: Tensor, scale: float
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of all calls together. Queries in no call, which are padding, give zeros."""
    if _is_everything(calls, q, k):
        return kernel.forward(q, k, v, calls[0], scale)
    out = torch.zeros_like(q, dtype=wide(q.dtype))
    lse = torch.full_like(out[..., 0], -torch.inf)
    for call in calls:
        rows = call.queries
        new_out, new_lse = kernel.forward(q[rows], k[call.keys], v[call.keys], call, scale)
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
    dq = torch.zeros_like(q, dtype=wide(q.dtype))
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


def wide(dtype: torch.dtype) -> torch.dtype:
    """The type that sums of `dtype` are kept in."""
    return torch.promote_types(dtype, torch.float32)


@dataclass(eq=False)
class _Batch:
    blocks: list[Block]
    size: int = 0


def _is_everything(calls: Sequence[Call], q: Tensor, k: Tensor) -> bool:
    if len(calls) != 1 or not isinstance(calls[0].queries, slice) or not isinstance(calls[0].keys, slice):
        return False
    return (calls[0].queries, calls[0].keys) == (slice(0, len(q)), slice(0, len(k)))


def _call(blocks: list[Block], batches: bool, device: torch.device) -> Call:
    first = blocks[0]
    order = -1 if first.shape == "reversed" else 1  # read backwards, a reversed triangle is a causal one
    queries, keys = [block.queries[::order] for block in blocks], [block.keys[::order] for block in blocks]

    def starts(ranges: list[range]) -> Tensor | None:
        return torch.tensor([0, *accumulate(map(len, ranges))], dtype=torch.int32).to(device) if batches else None

    def index(ranges: list[range]) -> slice | Tensor:
        if order == 1 and all(a.stop == b.start for a, b in pairwise(ranges)):
            return slice(ranges[0].start, ranges[-1].stop)
        return torch.cat([torch.arange(one.start, one.stop, one.step) for one in ranges]).to(device)

    return Call(
        queries=index(queries),
        keys=index(keys),
        causal=first.shape != "full",
        window=first.window,
        blocks=len(blocks),
        query_starts=starts(queries),
        key_starts=starts(keys),
        most_queries=max(map(len, queries)),
        most_keys=max(map(len, keys)),
    )
