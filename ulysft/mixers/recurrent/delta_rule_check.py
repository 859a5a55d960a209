"""Compares a `DeltaRule`, forward and backward, with the rule by its definition."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import ScanShape

_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# Several chunks and a rest, a lone token, exactly one chunk, and less.
_LENGTHS = (131, 1, 64, 37)
_RESULTS = ("output", "last state", "dq", "dk", "dv", "dg", "dbeta", "first state's gradient")


def check_rule(rule: DeltaRule, device: torch.device, dtype: torch.dtype, shape: ScanShape) -> str | None:
    """Return what is wrong with the rule, or None if nothing is.

    The rule is called with all the heads of `shape`. flash-linear-attention tunes its kernels for each number of heads,
    so a check on fewer heads than the run's would have it tune them twice.
    """
    random, tokens, heads = torch.Generator().manual_seed(0), sum(_LENGTHS), min(2, shape.heads)
    value_heads = heads * shape.ratio
    q, k = torch.randn(2, tokens, heads, shape.key_dim, generator=random).to(dtype)
    v, dout = torch.randn(2, tokens, value_heads, shape.value_dim, generator=random).to(dtype)
    states, dstates = torch.randn(2, len(_LENGTHS), value_heads, shape.key_dim, shape.value_dim, generator=random)
    g, beta = torch.rand(2, tokens, value_heads, generator=random)
    # A state must outlast its chunk, or a rule that drops it would pass. Real heads also forget all at once.
    g = -0.02 * g
    g[100], g[-20:] = -100, -8
    given = (q, k, v, g, beta.to(dtype), states, dout, dstates)

    expected = _results(partial(by_definition, lengths=_LENGTHS), [one.double() for one in given])
    sequences = Sequences.of(_LENGTHS, rule.chunk, device)

    def on_all_heads(tensor: Tensor) -> Tensor:
        """Repeat the two heads that the slow definition was given."""
        given_heads = tensor.shape[1]
        return tensor[:, torch.arange(given_heads // heads * shape.heads) % given_heads]

    expected = [on_all_heads(result) for result in expected]
    found = _results(partial(rule, sequences=sequences), [on_all_heads(tensor).to(device) for tensor in given])
    for name, ours, right in zip(_RESULTS, found, expected, strict=True):
        error = float((ours.cpu().double() - right).norm() / right.norm())
        if not error <= _TOLERANCE[dtype]:
            return f"its {name} is off by {error:.1e}"
    return None


def by_definition(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Token by token, with the arguments of a `DeltaRule`. For checks only."""
    q, k = (one * (one.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for one in (q, k))
    q, k = (one.repeat_interleave(v.shape[1] // one.shape[1], dim=1) for one in (q * q.shape[-1] ** -0.5, k))
    tokens = zip(q[:, :, None], k[:, :, None], v[:, :, None], g.exp(), beta, strict=True)
    outs, ends = [], []
    for state, length in zip(states, lengths, strict=True):
        for _ in range(length):
            query, key, value, decay, rate = next(tokens)
            state = state * decay[:, None, None]
            state = state + key.mT @ ((value - key @ state) * rate[:, None, None])
            outs.append((query @ state)[:, 0])
        ends.append(state)
    return torch.stack(outs), torch.stack(ends)


def _results(rule: Callable[..., tuple[Tensor, Tensor]], given: Sequence[Tensor]) -> list[Tensor]:
    """`given` is the inputs, and then the gradients of the two results."""
    with torch.no_grad():  # as in a run's forward pass, for which a library may take another kernel
        results = rule(*given[:-2])
    with torch.enable_grad():
        inputs = [one.detach().requires_grad_() for one in given[:-2]]
        return [*results, *torch.autograd.grad(rule(*inputs), inputs, given[-2:])]
