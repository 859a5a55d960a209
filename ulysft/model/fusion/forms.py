"""Recognizes the modules that a fused operation can replace, by what they compute on random inputs and not by type.

A form describes one such computation with its sizes and options. Its `plain` method states it in ordinary PyTorch.
"""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.model.fusion.operations import activation

# A module is probed on this many random rows, one for each of the scales that `_row_scales` gives.
_PROBE_ROWS = 5
_ROPE_FUNCTION = "apply_rotary_pos_emb"


class RmsNormForm(NamedTuple):
    """The form of an RMSNorm."""

    width: int
    eps: float
    offset: int  # This is added to the weight. It is 1 in Gemma, and 0 in most other models.

    def plain(self, x: Tensor, weight: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, (self.width,), weight + self.offset, self.eps)


class GatedMlpForm(NamedTuple):
    """The form of a gated MLP's `activation(gate) * up`."""

    width: int
    tanh: bool  # Whether the activation is the tanh approximation of GELU. Otherwise it is SiLU.

    def plain(self, gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate, self.tanh) * up


class RotaryForm(NamedTuple):
    """The form of Llama's rotary position embedding, for inputs of [tokens, heads, dim]."""

    heads: int
    dim: int

    def plain(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first_half, second_half = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second_half, first_half], -1) * sin[:, None]


def norm_form(module: nn.Module) -> RmsNormForm | None:
    """Return the form of a module that computes an RMSNorm, or None for any other module."""
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    has_only_a_weight = list(module._parameters) == ["weight"] and not module._modules and not module._buffers
    if not isinstance(eps, float) or not has_only_a_weight:
        return None
    (parameter,) = module._parameters.values()  # ZeRO-3 would gather the weight if it were looked up by its name.
    shape: Any = getattr(parameter, "ds_shape", getattr(parameter, "shape", ()))
    if len(shape) != 1 or not _takes_one_input(module):
        return None

    width = shape[0]
    x = seeded_randn(1, _PROBE_ROWS, width) * _row_scales(smallest=eps**0.5)
    weight = seeded_randn(width)
    forward = _forward_with(module, _parameters={"weight": weight})
    for offset in (0, 1):
        form = RmsNormForm(width, eps, offset)
        if _computes(lambda: forward(x), form.plain(x, weight)):
            return form
    return None


def gated_form(module: Any) -> GatedMlpForm | None:
    """Return the form of an MLP that computes `down_proj(activation(gate_proj(x)) * up_proj(x))`, or else None."""
    projection_names = {name for name in module._modules if name.endswith("_proj")}
    if projection_names != {"gate_proj", "up_proj", "down_proj"} or module._parameters:
        return None
    other_children = {name: child for name, child in module._modules.items() if name not in projection_names}
    if any(list(child.parameters()) for child in other_children.values()):
        return None
    width = getattr(module.up_proj, "out_features", None)
    if width is None or not _takes_one_input(module):
        return None

    x, gate, up = seeded_randn(3, 1, _PROBE_ROWS, width) * _row_scales(smallest=0.1)
    # These stand-ins need no weights. The first two return `gate` and `up` only if they are given x itself, and the
    # flip shows whether the last is applied.
    fake_projections = {
        "gate_proj": lambda inputs: gate + (inputs - x),
        "up_proj": lambda inputs: up + (inputs - x),
        "down_proj": lambda inputs: inputs.flip(-1),
    }
    # In training mode, an MLP with dropout gives a different result, and is left alone.
    forward = _forward_with(module, _modules=other_children | fake_projections, training=True)
    for tanh in (False, True):
        form = GatedMlpForm(width, tanh)
        if _computes(lambda: forward(x), form.plain(gate, up).flip(-1)):
            return form
    return None


def rotary_globals(module: nn.Module) -> dict[str, Any] | None:
    """Return the globals of an attention module's `forward`, if that calls Llama's form of `apply_rotary_pos_emb`.

    RoPE is a function and not a module, so it can only be replaced in those globals. For any other module, return None.
    """
    forward = inspect.unwrap(type(module).forward)
    names_used = getattr(getattr(forward, "__code__", None), "co_names", ())
    if _ROPE_FUNCTION not in names_used:
        return None
    apply_rope = forward.__globals__.get(_ROPE_FUNCTION)
    if not apply_rope:
        return None

    form = RotaryForm(heads=3, dim=16)
    # Transformers has q and k as [batch, heads, tokens, dim], and the form has [tokens, heads, dim].
    q, k = seeded_randn(2, 1, form.heads, _PROBE_ROWS, form.dim)
    cos, sin = seeded_randn(2, 1, _PROBE_ROWS, form.dim)
    expected = torch.cat([form.plain(x[0].transpose(0, 1), cos[0], sin[0]) for x in (q, k)], 1)
    if _computes(lambda: torch.cat(apply_rope(q, k, cos, sin), 1)[0].transpose(0, 1), expected):
        return forward.__globals__
    return None


def seeded_randn(*shape: int) -> Tensor:
    """Return normal random numbers on the host that depend only on the shape. The global generator is not used."""
    generator = torch.Generator().manual_seed(hash(shape) % 2**63)
    return torch.randn(shape, generator=generator, device="cpu")


def _row_scales(smallest: float) -> Tensor:
    """Return a factor for each probe row. Small rows show where an epsilon is added, and large ones show a clamp."""
    return torch.tensor([smallest, 1, 1, 10, 1000])[:, None]


def _takes_one_input(module: nn.Module) -> bool:
    """Whether the module's `forward` has just one parameter besides `self`."""
    return len(inspect.signature(type(module).forward).parameters) == 2


def _forward_with(module: nn.Module, **attributes: Any) -> Callable[[Tensor], Tensor]:
    """Return the `forward` of a shallow copy of the module, in which these attributes are replaced. No hooks run."""
    module_copy = copy.copy(module)
    vars(module_copy).update(attributes)
    return lambda x: type(module).forward(module_copy, x)


def _computes(function: Callable[[], Tensor], expected: Tensor) -> bool:
    """Whether the function returns the expected tensor, up to rounding."""
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            actual = function()
        return actual.shape == expected.shape and torch.allclose(actual, expected, rtol=1e-4, atol=1e-5)
    except Exception:  # A module that needs other inputs computes something else.
        return False
