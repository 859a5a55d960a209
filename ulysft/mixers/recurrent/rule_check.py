"""The start-up check of a `Rule`, forward and backward, against the rule's definition in float64."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ulysft.mixers.check_results import describe_first_error
from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.shape import Rule, ScanShape
from ulysft.mixers.recurrent.torch_rule import L2_NORM_EPS

# The largest error of a result that passes, relative to the result's norm.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# The sequences are several chunks and a remainder, a lone token, exactly one chunk, and less than one.
_LENGTHS = (131, 1, 64, 37)
_RESULT_NAMES = ("output", "last state", "dq", "dk", "dv", "dg", "first state's gradient", "dbeta")
# The definition is slow, so it is computed for a few heads, which are then repeated.
_MAX_DISTINCT_KEY_HEADS = 2
_MAX_DISTINCT_HEADS_PER_KEY = 2


def check_rule(rule: Rule, device: torch.device, dtype: torch.dtype, shape: ScanShape) -> str | None:
    """Return a clause that describes the rule's first wrong result, or None if all are right.

    The rule is called with all the heads of `shape`. flash-linear-attention tunes its kernels for each number of heads,
    so a check on fewer heads than the run's would have it tune them twice.
    """
    heads_per_key = shape.heads // shape.key_heads
    distinct_keys = min(_MAX_DISTINCT_KEY_HEADS, shape.key_heads)
    # Each distinct head is repeated equally often, so that the gradients of q and k only grow by that factor.
    distinct_per_key = math.gcd(_MAX_DISTINCT_HEADS_PER_KEY, heads_per_key)
    repeats = heads_per_key // distinct_per_key
    inputs, output_grads = _random_case(dtype, shape, distinct_keys, distinct_keys * distinct_per_key)

    def on_all_heads(name: str, tensor: Tensor) -> Tensor:
        """Repeat a tensor's key heads or heads until it has as many as `shape` does."""
        by_key_head = tensor.unflatten(1, (distinct_keys, -1))[:, torch.arange(shape.key_heads) % distinct_keys]
        if name in ("dq", "dk"):
            return by_key_head.flatten(1, 2)
        return by_key_head.repeat_interleave(repeats, dim=2).flatten(1, 2)

    expected = _outputs_and_gradients(
        partial(rule_by_definition, lengths=_LENGTHS),
        [tensor.double() for tensor in inputs],
        [grad.double() for grad in output_grads],
    )
    names = _RESULT_NAMES[: len(expected)]
    expected[2:4] = [grad * repeats for grad in expected[2:4]]
    actual = _outputs_and_gradients(
        partial(rule, sequences=Sequences.of(_LENGTHS, rule.chunk, device)),
        [on_all_heads(name, tensor).to(device) for name, tensor in zip(names[2:], inputs, strict=True)],
        [on_all_heads(name, grad).to(device) for name, grad in zip(names[:2], output_grads, strict=True)],
    )
    expected = [on_all_heads(name, result) for name, result in zip(names, expected, strict=True)]
    return describe_first_error(names, actual, expected, _TOLERANCE[dtype])


def rule_by_definition(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor | None, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Compute what a `Rule` does, one token at a time. It is slow, and only for checks."""
    if beta is not None:
        q, k = (tensor * (tensor.square().sum(-1, keepdim=True) + L2_NORM_EPS).rsqrt() for tensor in (q, k))
        q = q * q.shape[-1] ** -0.5
    q, k = (tensor.repeat_interleave(v.shape[1] // k.shape[1], dim=1) for tensor in (q, k))
    write_strengths = [None] * len(v) if beta is None else beta[:, :, None].unbind()
    # Each token's query, key and value is a row vector for each head, [heads, 1, dim].
    tokens = zip(q[:, :, None], k[:, :, None], v[:, :, None], g.exp()[..., None], write_strengths, strict=True)
    outs, last_states = [], []
    for state, length in zip(states, lengths, strict=True):
        for _ in range(length):
            query, key, value, decay, write_strength = next(tokens)
            state = state * decay
            written = value if write_strength is None else (value - key @ state) * write_strength
            state = state + key.mT @ written
            outs.append((query @ state)[:, 0])
        last_states.append(state)
    return torch.stack(outs), torch.stack(last_states)


def _random_case(dtype: torch.dtype, shape: ScanShape, key_heads: int, heads: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return random inputs for a rule, in the order of their gradients, and random gradients for its two results."""
    generator = torch.Generator().manual_seed(0)
    tokens = sum(_LENGTHS)
    q, k = torch.randn(2, tokens, key_heads, shape.key_dim, generator=generator).to(dtype)
    v, dout = torch.randn(2, tokens, heads, shape.value_dim, generator=generator).to(dtype)
    states, dstates = torch.randn(2, len(_LENGTHS), heads, shape.key_dim, shape.value_dim, generator=generator)
    g = torch.rand(tokens, heads, shape.kind.decay_dim(shape.key_dim), generator=generator)
    # The decay is slow, so that a state outlasts its chunk. Otherwise a rule that drops the state would pass.
    g = -0.02 * g
    # Real heads also forget everything at one token, or quickly over many.
    g[100] = -100
    g[-20:] = -8
    inputs = [q, k, v, g, states]
    if shape.kind.has_beta:
        inputs.append(torch.rand(tokens, heads, 1, generator=generator).to(dtype))
    return inputs, [dout, dstates]


def _outputs_and_gradients(
    rule: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> list[Tensor]:
    """Return the rule's two results and the gradients of its inputs, in the order of `_RESULT_NAMES`."""

    def run(q: Tensor, k: Tensor, v: Tensor, g: Tensor, states: Tensor, beta: Tensor | None = None) -> Sequence[Tensor]:
        return rule(q, k, v, g, beta, states)

    # A run's forward pass has gradients off, and a library may then take a different kernel.
    with torch.no_grad():
        outputs = run(*inputs)
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return [*outputs, *torch.autograd.grad(run(*leaves), leaves, output_grads)]
