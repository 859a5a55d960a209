"""The start-up check of a `DeltaRule`, forward and backward, against the rule's definition in float64."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from ulysft.mixers.check_results import describe_first_error
from ulysft.mixers.recurrent.pieces import Sequences
from ulysft.mixers.recurrent.recurrence import DeltaRule
from ulysft.mixers.recurrent.scan import ScanShape

# The largest error of a result that passes, relative to the result's norm.
_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 2e-2}
# The sequences are several chunks and a remainder, a lone token, exactly one chunk, and less than one.
_LENGTHS = (131, 1, 64, 37)
_RESULT_NAMES = ("output", "last state", "dq", "dk", "dv", "dg", "dbeta", "first state's gradient")
# The definition is slow, so it is computed for this many key heads, which are then repeated.
_MAX_DISTINCT_HEADS = 2
_L2_NORM_EPS = 1e-6


def check_rule(rule: DeltaRule, device: torch.device, dtype: torch.dtype, shape: ScanShape) -> str | None:
    """Return a clause that describes the rule's first wrong result, or None if all are right.

    The rule is called with all the heads of `shape`. flash-linear-attention tunes its kernels for each number of heads,
    so a check on fewer heads than the run's would have it tune them twice.
    """
    distinct_heads = min(_MAX_DISTINCT_HEADS, shape.heads)
    inputs, output_grads = _random_case(dtype, shape, distinct_heads)

    def on_all_heads(tensor: Tensor) -> Tensor:
        """Repeat a tensor's key heads or value heads until it has as many as `shape` does."""
        given_heads = tensor.shape[1]
        wanted_heads = given_heads // distinct_heads * shape.heads
        return tensor[:, torch.arange(wanted_heads) % given_heads]

    expected = _outputs_and_gradients(
        partial(delta_rule_by_definition, lengths=_LENGTHS),
        [tensor.double() for tensor in inputs],
        [grad.double() for grad in output_grads],
    )
    expected = [on_all_heads(result) for result in expected]
    actual = _outputs_and_gradients(
        partial(rule, sequences=Sequences.of(_LENGTHS, rule.chunk, device)),
        [on_all_heads(tensor).to(device) for tensor in inputs],
        [on_all_heads(grad).to(device) for grad in output_grads],
    )
    return describe_first_error(_RESULT_NAMES, actual, expected, _TOLERANCE[dtype])


def delta_rule_by_definition(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, lengths: Sequence[int]
) -> tuple[Tensor, Tensor]:
    """Compute what a `DeltaRule` does, one token at a time. It is slow, and only for checks."""
    q, k = (tensor * (tensor.square().sum(-1, keepdim=True) + _L2_NORM_EPS).rsqrt() for tensor in (q, k))
    q = q * q.shape[-1] ** -0.5
    values_per_key = v.shape[1] // k.shape[1]
    q, k = (tensor.repeat_interleave(values_per_key, dim=1) for tensor in (q, k))
    # Each token's query, key and value is a row vector for each head, [heads, 1, dim].
    tokens = zip(q[:, :, None], k[:, :, None], v[:, :, None], g.exp(), beta, strict=True)
    outs, last_states = [], []
    for state, length in zip(states, lengths, strict=True):
        for _ in range(length):
            query, key, value, decay, write_strength = next(tokens)
            state = state * decay[:, None, None]
            delta = (value - key @ state) * write_strength[:, None, None]
            state = state + key.mT @ delta
            outs.append((query @ state)[:, 0])
        last_states.append(state)
    return torch.stack(outs), torch.stack(last_states)


def _random_case(dtype: torch.dtype, shape: ScanShape, heads: int) -> tuple[list[Tensor], list[Tensor]]:
    """Return random inputs for a rule with this many key heads, and random gradients for its two results."""
    generator = torch.Generator().manual_seed(0)
    tokens = sum(_LENGTHS)
    value_heads = heads * shape.value_heads_per_key
    q, k = torch.randn(2, tokens, heads, shape.key_dim, generator=generator).to(dtype)
    v, dout = torch.randn(2, tokens, value_heads, shape.value_dim, generator=generator).to(dtype)
    states, dstates = torch.randn(2, len(_LENGTHS), value_heads, shape.key_dim, shape.value_dim, generator=generator)
    g, beta = torch.rand(2, tokens, value_heads, generator=generator)
    # The decay is slow, so that a state outlasts its chunk. Otherwise a rule that drops the state would pass.
    g = -0.02 * g
    # Real heads also forget everything at one token, or quickly over many.
    g[100] = -100
    g[-20:] = -8
    return [q, k, v, g, beta.to(dtype), states], [dout, dstates]


def _outputs_and_gradients(
    rule: Callable[..., tuple[Tensor, Tensor]], inputs: Sequence[Tensor], output_grads: Sequence[Tensor]
) -> list[Tensor]:
    """Return the rule's two results and the gradients of its inputs, in the order of `_RESULT_NAMES`."""
    # A run's forward pass has gradients off, and a library may then take a different kernel.
    with torch.no_grad():
        outputs = rule(*inputs)
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        return [*outputs, *torch.autograd.grad(rule(*leaves), leaves, output_grads)]
