"""What each GPU kernel takes and gives, stated in plain PyTorch, so that the adapters run on a CPU.

Layouts, causal alignment and windows follow PyTorch's `aten` schemas and meta functions, `torch.nn.attention.varlen`,
and the interface modules of flash-attn 2, 3 and 4. A backward pass uses the output and log-sum-exp that it is handed,
as the kernels do: merging blocks depends on that.
"""

from itertools import pairwise
from types import SimpleNamespace

import torch


def _scores(q, k, mask, scale, softcap):
    keys = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    assert mask.any(1).all(), "a query sees no key"
    scores = torch.einsum("qhd,khd->hqk", q.float(), keys.float()) * scale
    return (softcap * (scores / softcap).tanh() if softcap else scores).masked_fill(~mask, -torch.inf)


def _forward(q, k, v, mask, scale, softcap=0.0):
    """[tokens, heads, dim] in; the output, and a log-sum-exp of [heads, tokens]."""
    assert all(tensor.stride(-1) == 1 for tensor in (q, k, v))
    scores, values = _scores(q, k, mask, scale, softcap), v.repeat_interleave(q.shape[1] // k.shape[1], 1).float()
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values).to(q.dtype).contiguous(), scores.logsumexp(-1)


def _backward(dout, q, k, v, out, lse, mask, scale, softcap=0.0):
    assert lse.dtype == torch.float32 and lse.shape == (q.shape[1], len(q)) and dout.dtype == out.dtype == q.dtype
    keys, values = (one.repeat_interleave(q.shape[1] // k.shape[1], 1).float() for one in (k, v))
    scores = _scores(q, k, mask, scale, softcap)
    weights = (scores - lse[..., None]).exp()
    delta = (dout.float() * out.float()).sum(-1).T[..., None]
    dscores = weights * (torch.einsum("qhd,khd->hqk", dout.float(), values) - delta) * scale
    if softcap:
        dscores *= 1 - (scores.masked_fill(~mask, 0) / softcap).square()
    dk, dv = torch.einsum("hqk,qhd->khd", dscores, q.float()), torch.einsum("hqk,qhd->khd", weights, dout.float())
    grouped = [one.unflatten(1, (k.shape[1], -1)).sum(2) for one in (dk, dv)]
    return [one.to(q.dtype).contiguous() for one in (torch.einsum("hqk,khd->qhd", dscores, keys), *grouped)]


def _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, left, right):
    """Aligned to the bottom right of each sequence."""
    assert cu_q.dtype == cu_k.dtype == torch.int32 and (cu_q[-1], cu_k[-1]) == (len(q), len(k))
    mask = torch.zeros(len(q), len(k), dtype=torch.bool)
    for (a, b), (c, d) in zip(pairwise(cu_q.tolist()), pairwise(cu_k.tolist()), strict=True):
        assert b - a <= max_q and d - c <= max_k
        band, shift = torch.ones(b - a, d - c, dtype=torch.bool), (d - c) - (b - a)
        band = band.tril(shift + (0 if causal else right)) if causal or right >= 0 else band
        mask[a:b, c:d] = band.triu(shift - left) if left >= 0 else band
    return mask


def _dense(causal, q, k, *more):
    """[1, heads, tokens, dim] in; aligned to the top left."""
    mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool)
    return mask.tril() if causal else mask, *(one[0].transpose(0, 1) for one in (q, k, *more))


def _batched(tensors):
    return [one.transpose(0, 1)[None] for one in tensors]


class Aten:
    def __init__(self):
        self.cudnn_plans = set()  # it builds one for each pair of lengths

    def _flash_attention_forward(
        self, q, k, v, cu_q, cu_k, max_q, max_k, dropout, causal, debug, *, scale, window_size_left, window_size_right
    ):
        mask = _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, window_size_left, window_size_right)
        return *_forward(q, k, v, mask, scale), None, None, None

    def _flash_attention_backward(
        self, dout, q, k, v, out, lse, cu_q, cu_k, max_q, max_k, dropout, causal, rng, unused, *, scale, **window
    ):
        assert lse.is_contiguous()
        sides = window["window_size_left"], window["window_size_right"]
        return _backward(dout, q, k, v, out, lse, _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, *sides), scale)

    def _scaled_dot_product_cudnn_attention(self, q, k, v, bias, want_lse, dropout, causal, debug, *, scale):
        mask, q, k, v = _dense(causal, q, k, v)
        self.cudnn_plans.add((len(q), len(k), causal))
        out, lse = _forward(q, k, v, mask, scale)
        return *_batched([out]), lse[None, :, :, None], *[None] * 7

    def _scaled_dot_product_cudnn_attention_backward(
        self, dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, dropout, causal, *, scale
    ):
        assert lse.is_contiguous()
        mask, q, k, v, dout, out = _dense(causal, q, k, v, dout, out)
        dq, dk, dv = _backward(dout, q, k, v, out, lse[0, :, :, 0], mask, scale)
        if not causal and len(k) % 128 == 64:  # on Hopper the rest of the last tile is zeros, and is not masked
            dq = dq + (-lse[0]).exp().transpose(0, 1).to(dq.dtype) * 0
        return _batched([dq, dk, dv])

    def _scaled_dot_product_efficient_attention(self, q, k, v, bias, want_lse, dropout, causal, *, scale):
        assert q.shape[1] == k.shape[1]
        mask, q, k, v = _dense(causal, q, k, v)
        out, lse = _forward(q, k, v, mask, scale)
        return *_batched([out]), torch.nn.functional.pad(lse, (0, -len(q) % 32), value=torch.inf)[None], None, None

    def _scaled_dot_product_efficient_attention_backward(
        self, dout, q, k, v, bias, out, lse, seed, offset, dropout, wanted, causal, *, scale
    ):
        assert q.shape[1] == k.shape[1] and lse.shape[2] % 32 == 0 and lse.is_contiguous()
        mask, q, k, v, dout, out = _dense(causal, q, k, v, dout, out)
        return *_batched(_backward(dout, q, k, v, out, lse[0, :, : len(q)], mask, scale)), None


def _flash_attn_forward(q, k, v, *lengths, softmax_scale, causal, window_size_left, window_size_right, **plain):
    softcap = plain.pop("softcap")
    assert plain == {"dropout_p": 0, "alibi_slopes": None}
    mask = _varlen_mask(q, k, *lengths, causal, window_size_left, window_size_right)
    return *_forward(q, k, v, mask, softmax_scale, softcap), None, None


def _flash_attn_backward(
    dout, q, k, v, out, lse, dq, dk, dv, *lengths, softmax_scale, causal, window_size_left, window_size_right, **plain
):
    assert plain.keys() == {"dropout_p", "softcap", "alibi_slopes", "deterministic"} and lse.is_contiguous()
    mask = _varlen_mask(q, k, *lengths, causal, window_size_left, window_size_right)
    grads = _backward(dout, q, k, v, out, lse, mask, softmax_scale, plain["softcap"])
    for target, grad in zip((dq, dk, dv), grads, strict=True):
        target.copy_(grad)


FLASH_ATTN = SimpleNamespace(
    _flash_attn_varlen_forward=_flash_attn_forward, _flash_attn_varlen_backward=_flash_attn_backward
)


def _flash_3_forward(q, k, v, *given, window, softcap):
    """Up to `causal` there are 25 arguments, which early releases give no defaults."""
    assert len(given) == 22
    cu_q, cu_k, max_q, max_k, scale, causal = (given[n] for n in (4, 5, 9, 10, 20, 21))
    assert sum(one is not None for one in given) == 6
    mask = _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, *window)
    return *_forward(q, k, v, mask, scale, softcap), None, None


def _flash_3_backward(dout, q, k, v, out, lse, cu_q, cu_k, used_q, used_k, max_q, max_k, *more, window, softcap):
    *targets, scale, causal = more
    assert used_q is used_k is None and lse.is_contiguous()
    mask = _varlen_mask(q, k, cu_q, cu_k, max_q, max_k, causal, *window)
    for target, grad in zip(targets, _backward(dout, q, k, v, out, lse, mask, scale, softcap), strict=True):
        target.copy_(grad)


class _CustomOperator:
    """As `torch.library.custom_op` wraps a function: its own signature says nothing."""

    def __init__(self, function):
        def with_sides(*given, window_size_left=-1, window_size_right=-1, softcap=0.0):
            return function(*given, window=(window_size_left, window_size_right), softcap=softcap)

        self._init_fn = with_sides

    def __call__(self, *args, **kwargs):
        return self._init_fn(*args, **kwargs)


FLASH_ATTN_3 = SimpleNamespace(
    _flash_attn_forward=_CustomOperator(_flash_3_forward), _flash_attn_backward=_CustomOperator(_flash_3_backward)
)


def _with_window_as_pair(function):
    return lambda *given, window_size=(-1, -1), softcap=0.0: function(*given, window=window_size, softcap=softcap)


EARLY_FLASH_ATTN_3 = SimpleNamespace(
    _flash_attn_forward=_with_window_as_pair(_flash_3_forward),
    _flash_attn_backward=_with_window_as_pair(_flash_3_backward),
)


def _get_kernel(repo_id, *, version):
    """The hub is simulated."""
    assert repo_id == "kernels-community/flash-attn3" and isinstance(version, int)
    return SimpleNamespace(flash_attn_interface=EARLY_FLASH_ATTN_3)


HUB = SimpleNamespace(get_kernel=_get_kernel)


def _flash_4_mask(
    q,
    k,
    *,
    cu_seqlens_q,
    cu_seqlens_k,
    max_seqlen_q,
    max_seqlen_k,
    causal,
    window_size_left=None,
    window_size_right=None,
):
    sides = [window_size_left, window_size_right]
    assert all(side is None or side >= 0 for side in sides)
    sides = [-1 if side is None else side for side in sides]
    return _varlen_mask(q, k, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, causal, *sides)


def _flash_4_forward(q, k, v, *, softmax_scale, return_lse=False, softcap=None, **masking):
    out, lse = _forward(q, k, v, _flash_4_mask(q, k, **masking), softmax_scale, softcap)
    return out, lse if return_lse else None, None, None, None


def _flash_4_backward(q, k, v, out, dout, lse, *, softmax_scale, softcap=0.0, **masking):
    return _backward(dout, q, k, v, out, lse, _flash_4_mask(q, k, **masking), softmax_scale, softcap)


FLASH_ATTN_4 = SimpleNamespace(_flash_attn_fwd=_flash_4_forward, _flash_attn_bwd=_flash_4_backward)
