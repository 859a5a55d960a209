"""Compares a kernel, forward and backward, with attention by its definition."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import lineage, target_spans, whole_spans
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Kernel, attend, attend_backward

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# exp() of 88.7 overflows float32. Some heads of real models score beyond that; random inputs never do.
_LARGE_SCORE = 120
# A product of that size, summed in float32 on tensor cores, is itself only this exact.
_LARGE_SCORE_ROUNDING = 1e-3


class _Case(NamedTuple):
    what: str  # ends the sentence that reports a failure
    segments: tuple[Segment, ...]
    targets: tuple[int, ...] | None = None  # the queries; None for all tokens
    window: int | None = None
    large: bool = False


# A packed example, a trunk with two branches, and a lone token: every shape of block, at lengths that nothing divides.
_MIXED = (Segment(0, 37), Segment(37, 150), Segment(187, 21, 1), Segment(208, 1, 1), Segment(209, 1))
_CASES = (
    _Case("", _MIXED),
    _Case(" under a window", _MIXED, window=30),
    _Case(" on one block of an odd length", (Segment(0, 131),)),
    _Case(" with one query", (Segment(0, 129),), targets=(128,)),
    _Case(" with few queries on many keys", (Segment(0, 2503),), targets=(700, 2498, 2499, 2502)),
    # The trunk ends half-way through a tile of 128 keys, which a kernel must mask and not just fill with zeros.
    _Case(" with large scores", (Segment(0, 192), Segment(192, 131, 0)), large=True),
)
# What a kernel with buckets gets: a triangle and a rectangle of several tiles each way.
_TILES = (Segment(0, 704), Segment(704, 300, 0))
_BUCKET_CASES = (
    _Case(" on long blocks", _TILES),
    _Case(" on long blocks with large scores", _TILES, large=True),
    _Case(" on long blocks under a window", _TILES, window=300),
)


def check(kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int) -> str | None:
    """What is wrong with the kernel; None if nothing is."""
    scale, random = 0.8 * dim**-0.5, torch.Generator().manual_seed(0)
    in_buckets = kernel.buckets_from is not None and kernel.buckets_from <= _TILES[-1].length
    for case in (*_CASES, *_BUCKET_CASES * in_buckets):
        segments, tokens = case.segments, case.segments[-1].stop
        spans = whole_spans(segments) if case.targets is None else target_spans(segments, case.targets)
        rows = [token for span in spans for token in span.tokens]
        dout, q = torch.randn(2, len(rows), heads, dim, generator=random)
        k, v = torch.randn(2, tokens, kv_heads, dim, generator=random)
        if case.large:  # all the scores of a query move up, or all down
            k[..., 0], q[0::2, :, 0], q[1::2, :, 0] = 4, _LARGE_SCORE / 4 / scale, -_LARGE_SCORE / 4 / scale
        mask = visible(segments, case.window, rows)
        dout, q, k, v = (tensor.to(dtype) for tensor in (dout, q, k, v))
        expected = masked_attention(dout.double(), q.double(), k.double(), v.double(), mask, scale)

        dout, q, k, v = (tensor.to(device) for tensor in (dout, q, k, v))
        calls = plan_calls(kernel, segments, spans, case.window, heads=heads, longest=tokens, device=device)
        out, lse = attend(kernel, calls, q, k, v, scale)
        found = (out, *attend_backward(kernel, calls, dout, q, k, v, out, lse, scale))
        for name, ours, right in zip(("output", "dq", "dk", "dv"), found, expected, strict=True):
            error = float((ours.cpu().double() - right).norm() / right.norm())
            if not error <= max(_TOLERANCE[dtype], case.large * _LARGE_SCORE_ROUNDING):
                return f"its {name} is off by {error:.1e}{case.what}"
    return None


def visible(segments: Sequence[Segment], window: int | None, rows: Sequence[int]) -> Tensor:
    """Which tokens each of the tokens `rows` attends to: the mask that blocks stand for. For checks only."""
    mask = torch.zeros(len(rows), segments[-1].stop, dtype=torch.bool)
    for row, token in enumerate(rows):
        own = next(segment for segment in segments if token < segment.stop)
        mask[row, [*lineage(segments, own.trunk), *range(own.start, token + 1)][-(window or 0) :]] = True
    return mask


def masked_attention(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float) -> list[Tensor]:
    """The output, dq, dk and dv, by the definition."""
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        keys, values = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for tensor in (k, v))
        weights = (torch.einsum("qhd,khd->hqk", q, keys) * scale).masked_fill(~mask, -torch.inf).softmax(-1)
        out = torch.einsum("hqk,khd->qhd", weights, values)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), dout)]
