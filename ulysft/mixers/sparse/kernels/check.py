"""The start-up checks of the kernels of indexed attention, against their definitions in float64.

A kernel is called with all the heads of the model, because Triton compiles a program for each number of heads.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.mixers.base import accum_dtype
from ulysft.mixers.check_results import describe_first_error
from ulysft.mixers.sparse.kernels.base import NO_KEY, ScoreKernel, ScoreSizes, SparseKernel, SparseSizes

# The largest error of a result that passes, relative to the result's norm.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 2.5e-3, torch.bfloat16: 2e-2}
# Scores are summed and returned in float32 whatever the inputs' dtype, since rounding them would change the top k.
_SCORE_TOLERANCE = 1e-4
# exp() of 88.7 overflows float32. Some heads of real models score beyond that, but random inputs never do.
_LARGE_SCORE = 120
# A product of that size, summed in float32 on tensor cores, is itself only this exact.
_LARGE_SCORE_TOLERANCE = 1e-3
# To get large scores, all keys are given this value in their first dimension.
_LARGE_SCORE_KEY = 4

_QUERIES = 4
# A list has several tiles of keys and a remainder. It names most of the keys, so the queries share many of theirs.
_KEYS, _LIST_LENGTH = 181, 147
# The indexer's queries and keys are several tiles and a remainder too.
_SCORED_QUERIES, _SCORED_KEYS, _SCORED_BLOCKS = 71, 301, 35
# A view's rows are this much further apart than their length. That keeps them aligned, so Triton reuses its programs.
_VIEW_MARGIN = 16
_RESULT_NAMES = ("output", "log-sum-exp", "dq", "dk", "dv")


class _Case(NamedTuple):
    description: str  # This ends the sentence that reports a failure.
    list_length: int = _LIST_LENGTH
    large_scores: bool = False
    strided: bool = False
    sink: float = -torch.inf  # One more score in every softmax, without a value.


_CASES = (
    _Case(""),
    _Case(" with short lists of keys", list_length=3),
    _Case(" with large attention scores", large_scores=True),
    _Case(" on views of larger tensors", strided=True),
    _Case(" with an attention sink", sink=4.0),
)


def check_sparse_kernel(
    kernel: SparseKernel, device: torch.device, dtype: torch.dtype, sizes: SparseSizes
) -> str | None:
    """Run the kernel on each case. Return a clause that describes its first wrong result, or None if all are right."""
    scale = 0.8 * sizes.key_dim**-0.5  # It differs from the usual default, to expose a kernel that ignores it.
    generator = torch.Generator().manual_seed(0)
    for case in _CASES:
        q = torch.randn(_QUERIES, sizes.heads, sizes.key_dim, generator=generator)
        k = torch.randn(_KEYS, sizes.kv_heads, sizes.key_dim, generator=generator)
        v = torch.randn(_KEYS, sizes.kv_heads, sizes.value_dim, generator=generator)
        dout = torch.randn(_QUERIES, sizes.heads, sizes.value_dim, generator=generator)
        if case.large_scores:
            k[..., 0] = _LARGE_SCORE_KEY
            q[0::2, :, 0] = _LARGE_SCORE / _LARGE_SCORE_KEY / scale
            q[1::2, :, 0] = -_LARGE_SCORE / _LARGE_SCORE_KEY / scale
        inputs = [tensor.to(dtype) for tensor in (dout, q, k, v)]
        indexes = _random_lists(sizes.lists, case.list_length, generator)

        expected = _expected_results([tensor.double() for tensor in inputs], indexes, scale, sizes, case)
        actual = _kernel_results(kernel, [tensor.to(device) for tensor in inputs], indexes, scale, sizes, case)
        tolerance = max(_TOLERANCE[dtype], _LARGE_SCORE_TOLERANCE) if case.large_scores else _TOLERANCE[dtype]
        if problem := _describe_attention_error(actual, expected, tolerance):
            return problem + case.description
    return None


def _random_lists(lists: int, length: int, generator: torch.Generator) -> Tensor:
    """Return lists in random order with gaps. One query has no keys, and two lack a whole tile at one end."""
    indexes = torch.rand(_QUERIES, lists, _KEYS, generator=generator).argsort(-1)[..., :length].int()
    indexes[..., 1::5] = NO_KEY
    indexes[0, :, : length // 2] = NO_KEY
    indexes[1, :, length // 2 :] = NO_KEY
    indexes[2] = NO_KEY
    return indexes


def _expected_results(
    inputs: list[Tensor], indexes: Tensor, scale: float, sizes: SparseSizes, case: _Case
) -> list[Tensor]:
    dout, *leaves = inputs
    with torch.enable_grad():
        q, k, v = (tensor.requires_grad_() for tensor in leaves)
        values = k[..., : sizes.value_dim] if sizes.values_in_keys else v
        out, lse = attention_by_definition(q, k, values, indexes, scale)
        merged_out, _ = _merge_sink(out, lse, case.sink)
        gradients = torch.autograd.grad(merged_out, (q, k) if sizes.values_in_keys else (q, k, v), dout)
    return [out.detach(), lse.detach(), *gradients]


def _kernel_results(
    kernel: SparseKernel, inputs: list[Tensor], indexes: Tensor, scale: float, sizes: SparseSizes, case: _Case
) -> list[Tensor]:
    def lay_out(tensor: Tensor) -> Tensor:
        return _as_view_of_larger(tensor) if case.strided else tensor

    dout, q, k, v = map(lay_out, inputs)
    indexes = lay_out(indexes.to(q.device))
    # The gradients do not start at zero, to expose a kernel that overwrites them.
    dk, dv = (lay_out(torch.ones(tensor.shape, dtype=accum_dtype(q.dtype), device=q.device)) for tensor in (k, v))
    if sizes.values_in_keys:
        v, dv = k[..., : sizes.value_dim], dk[..., : sizes.value_dim]

    out, lse = kernel.forward(q, k, v, indexes, scale)
    merged_out, merged_lse = map(lay_out, _merge_sink(out, lse, case.sink))
    dq = kernel.backward(dout, q, k, v, indexes, merged_out, merged_lse, scale, dk, dv)
    return [out, lse, dq, dk - 1] if sizes.values_in_keys else [out, lse, dq, dk - 1, dv - 1]


def _as_view_of_larger(tensor: Tensor) -> Tensor:
    """Return a copy in which only the last dimension is contiguous. The gaps hold a value that spoils any result."""
    filler = torch.nan if tensor.is_floating_point() else 0
    larger = tensor.new_full([length + 1 for length in tensor.shape[:-1]] + [tensor.shape[-1] + _VIEW_MARGIN], filler)
    return larger[tuple(slice(-length, None) for length in tensor.shape)].copy_(tensor)


def _merge_sink(out: Tensor, lse: Tensor, sink: float) -> tuple[Tensor, Tensor]:
    if sink == -torch.inf:
        return out, lse
    return (out * torch.sigmoid(lse - sink)[..., None]).to(out.dtype), torch.logaddexp(lse, torch.full_like(lse, sink))


def _describe_attention_error(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> str | None:
    actual_lse, expected_lse = actual[1].cpu(), expected[1]
    without_keys = expected_lse == -torch.inf
    if not (actual_lse[without_keys] == -torch.inf).all():
        return "its log-sum-exp is not minus infinity for a query without keys"
    actual = [actual[0], actual_lse[~without_keys], *actual[2:]]
    expected = [expected[0], expected_lse[~without_keys], *expected[2:]]
    return describe_first_error(_RESULT_NAMES[: len(expected)], actual, expected, tolerance)


def attention_by_definition(q: Tensor, k: Tensor, v: Tensor, indexes: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """Compute what `SparseKernel.forward` does, as dense attention under a mask. It is slow, and only for checks."""
    is_listed = (indexes[..., None] == torch.arange(len(k))).any(-2)[:, :, None]
    has_keys = is_listed.any(-1)
    scores = torch.einsum("qvhd,kvd->qvhk", q.unflatten(1, (k.shape[1], -1)), k) * scale
    # A query without keys attends to all of them, which keeps NaN out of the gradients. Its results are then replaced.
    scores = scores.masked_fill(~is_listed & has_keys[..., None], -torch.inf)
    out = torch.einsum("qvhk,kvd->qvhd", scores.softmax(-1), v).where(has_keys[..., None], 0)
    lse = scores.logsumexp(-1).where(has_keys, -torch.inf)
    return out.flatten(1, 2), lse.flatten(1)


def check_score_kernel(kernel: ScoreKernel, device: torch.device, dtype: torch.dtype, sizes: ScoreSizes) -> str | None:
    """Return a clause that describes the error of the kernel's scores, or None if they are right."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(_SCORED_QUERIES, sizes.heads, sizes.dim, generator=generator).to(dtype)
    if sizes.block_size is None:
        keys = torch.randn(_SCORED_KEYS, sizes.dim, generator=generator).to(dtype)
        weights = torch.randn(_SCORED_QUERIES, sizes.heads, generator=generator)
        expected = torch.einsum("qh,qhk->qk", weights.double(), (q.double() @ keys.double().T).relu())
        actual = kernel.relu_scores(*(_as_view_of_larger(tensor.to(device)) for tensor in (q, weights, keys)))
    else:
        blocks = torch.randn(_SCORED_BLOCKS, sizes.block_size, sizes.dim, generator=generator).to(dtype)
        # All of this query's scores in this block are negative, so a key of zeros that pads the block would win.
        q[0], blocks[0] = -q[0].abs(), blocks[0].abs()
        expected = torch.einsum("qhd,bkd->qhbk", q.double(), blocks.double()).amax(-1)
        actual = kernel.block_scores(*(_as_view_of_larger(tensor.to(device)) for tensor in (q, blocks)))
    return describe_first_error(["result"], [actual], [expected], _SCORE_TOLERANCE)
