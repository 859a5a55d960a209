"""The start-up check of an attention kernel, forward and backward, against masked attention in float64."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.attention.blocks import all_token_spans, target_spans, tokens_from_root
from ulysft.mixers.attention.call_planning import plan_calls
from ulysft.mixers.attention.calls import Kernel, attend, attend_backward
from ulysft.mixers.check_results import describe_first_error

# The largest error of a result that passes, relative to the result's norm.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# exp() of 88.7 overflows float32. Some heads of real models score beyond that, but random inputs never do.
_LARGE_SCORE = 120
# A product of that size, summed in float32 on tensor cores, is itself only this exact.
_LARGE_SCORE_TOLERANCE = 1e-3
# To get large scores, all keys are given this value in their first dimension.
_LARGE_SCORE_KEY = 4
# A model's own soft cap, such as 50, would hardly change the scores of random inputs. This one does.
_SOFTCAP = 2.0


class _Case(NamedTuple):
    """One micro-batch on which the kernel is checked."""

    description: str  # This ends the sentence that reports a failure.
    segments: tuple[Segment, ...]
    targets: tuple[int, ...] | None = None  # The tokens that are queries, or None for all.
    window: int | None = None
    large_scores: bool = False


# A packed example, a shared prefix with two branches, and a lone token. These give every kind of block, at lengths
# that no tile size divides.
_MIXED_SEGMENTS = (Segment(0, 37), Segment(37, 150), Segment(187, 21, 1), Segment(208, 1, 1), Segment(209, 1))
_CASES = (
    _Case("", _MIXED_SEGMENTS),
    _Case(" with a sliding window", _MIXED_SEGMENTS, window=30),
    _Case(" on a sequence of odd length", (Segment(0, 131),)),
    _Case(" with a single query", (Segment(0, 129),), targets=(128,)),
    _Case(" with few queries and many keys", (Segment(0, 2503),), targets=(700, 2498, 2499, 2502)),
    # The prefix ends half-way through a tile of 128 keys, which a kernel must mask and not just fill with zeros.
    _Case(" with large attention scores", (Segment(0, 192), Segment(192, 131, 0)), large_scores=True),
)
# A kernel with buckets is also checked on a triangle and a rectangle of several tiles each way.
_LONG_SEGMENTS = (Segment(0, 704), Segment(704, 300, 0))
_BUCKET_CASES = (
    _Case(" on long sequences", _LONG_SEGMENTS),
    _Case(" on long sequences with large attention scores", _LONG_SEGMENTS, large_scores=True),
    _Case(" on long sequences with a sliding window", _LONG_SEGMENTS, window=300),
)


def check_kernel(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int, dim: int, capped: bool = False
) -> str | None:
    """Run the kernel on each case. Return a clause that describes its first wrong result, or None if all are right.

    `capped` says that the kernel is to serve layers that soft-cap their scores.
    """
    scale = 0.8 * dim**-0.5  # It differs from the usual default, to expose a kernel that ignores the argument.
    generator = torch.Generator().manual_seed(0)
    cases = list(_CASES)
    if kernel.buckets_from is not None and kernel.buckets_from <= _LONG_SEGMENTS[-1].length:
        cases += _BUCKET_CASES

    for case in cases:
        segments = case.segments
        tokens = segments[-1].stop
        spans = all_token_spans(segments) if case.targets is None else target_spans(segments, case.targets)
        query_tokens = [token for span in spans for token in span.tokens]
        dout, q = torch.randn(2, len(query_tokens), heads, dim, generator=generator)
        k, v = torch.randn(2, tokens, kv_heads, dim, generator=generator)
        if case.large_scores:
            _make_scores_large(q, k, scale)
        # The cap would make all large scores equal, and leave no gradient to compare.
        softcap = _SOFTCAP if capped and not case.large_scores else None
        mask = attention_mask(segments, case.window, query_tokens)
        dout, q, k, v = (tensor.to(dtype) for tensor in (dout, q, k, v))
        expected = masked_attention(dout.double(), q.double(), k.double(), v.double(), mask, scale, softcap)

        dout, q, k, v = (tensor.to(device) for tensor in (dout, q, k, v))
        calls = plan_calls(
            kernel, segments, spans, case.window, heads=heads, longest=tokens, device=device, softcap=softcap
        )
        out, lse = attend(kernel, calls, q, k, v, scale)
        actual = (out, *attend_backward(kernel, calls, dout, q, k, v, out, lse, scale))
        tolerance = max(_TOLERANCE[dtype], _LARGE_SCORE_TOLERANCE) if case.large_scores else _TOLERANCE[dtype]
        if problem := describe_first_error(("output", "dq", "dk", "dv"), actual, expected, tolerance):
            return problem + case.description
    return None


def _make_scores_large(q: Tensor, k: Tensor, scale: float) -> None:
    """Change q and k in place, so that all scores of the even queries move up, and those of the odd queries down."""
    k[..., 0] = _LARGE_SCORE_KEY
    q[0::2, :, 0] = _LARGE_SCORE / _LARGE_SCORE_KEY / scale
    q[1::2, :, 0] = -_LARGE_SCORE / _LARGE_SCORE_KEY / scale


def attention_mask(segments: Sequence[Segment], window: int | None, query_tokens: Sequence[int]) -> Tensor:
    """Return the boolean mask that the blocks stand for, as [queries, all tokens]. It is slow, and only for checks."""
    mask = torch.zeros(len(query_tokens), segments[-1].stop, dtype=torch.bool)
    for row, token in enumerate(query_tokens):
        segment = next(segment for segment in segments if token < segment.stop)
        visible_tokens = [*tokens_from_root(segments, segment.trunk), *range(segment.start, token + 1)]
        if window:
            visible_tokens = visible_tokens[-window:]
        mask[row, visible_tokens] = True
    return mask


def masked_attention(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, softcap: float | None = None
) -> list[Tensor]:
    """Return the output, dq, dk and dv of attention, computed by its definition."""
    with torch.enable_grad():
        q, k, v = (tensor.detach().requires_grad_() for tensor in (q, k, v))
        queries_per_kv = q.shape[1] // k.shape[1]
        keys, values = (tensor.repeat_interleave(queries_per_kv, dim=1) for tensor in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
        out = torch.einsum("hqk,khd->qhd", weights, values)
        return [out.detach(), *torch.autograd.grad(out, (q, k, v), dout)]
