"""Finds the modules that compute what a fused operation does: by what they give on random inputs, not by their type."""

import copy
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.model.fusion.operations import activation

_ROWS = 5


class Norm(NamedTuple):
    width: int
    eps: float
    offset: int  # is added to the weight, as in Gemma

    def plain(self, x: Tensor, weight: Tensor) -> Tensor:
        return nn.functional.rms_norm(x, (self.width,), weight + self.offset, self.eps)


class Gated(NamedTuple):
    width: int
    tanh: bool

    def plain(self, gate: Tensor, up: Tensor) -> Tensor:
        return activation(gate, self.tanh) * up


class Turned(NamedTuple):
    heads: int
    dim: int

    def plain(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        first, second = x.chunk(2, -1)
        return x * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]


def norm_form(module: nn.Module) -> Norm | None:
    eps = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(eps, float) or list(module._parameters) != ["weight"] or module._modules or module._buffers:
        return None
    own = next(iter(module._parameters.values()))  # ZeRO-3 would gather it if it were asked for by name
    shape: Any = getattr(own, "ds_shape", getattr(own, "shape", ()))
    if len(shape) != 1 or not _takes(type(module).forward, 2):
        return None
    x, weight = draw(1, _ROWS, shape[0]) * _sizes(eps**0.5), draw(shape[0])
    found = _stand_in(module, _parameters={"weight": weight})
    forms = [Norm(shape[0], eps, offset) for offset in (0, 1)]
    return next((form for form in forms if _gives(lambda: found(x), form.plain(x, weight))), None)


def gated_form(module: Any) -> Gated | None:
    """Of an MLP with the projections `gate_proj`, `up_proj` and `down_proj`."""
    others = {name: child for name, child in module._modules.items() if not name.endswith("_proj")}
    named = module._modules.keys() - others.keys() == {"gate_proj", "up_proj", "down_proj"}
    if not named or module._parameters or any(True for child in others.values() for _ in child.parameters()):
        return None
    width = getattr(module.up_proj, "out_features", None)
    if width is None or not _takes(type(module).forward, 2):
        return None
    x, gate, up = draw(3, 1, _ROWS, width) * _sizes(0.1)
    projections = {
        "gate_proj": lambda given: gate + (given - x),
        "up_proj": lambda given: up + (given - x),
        "down_proj": lambda given: given.flip(-1),
    }
    found = _stand_in(module, _modules=others | projections, training=True)
    forms = [Gated(width, tanh) for tanh in (False, True)]
    return next((form for form in forms if _gives(lambda: found(x), form.plain(gate, up).flip(-1))), None)


def rotary_globals(module: nn.Module) -> dict[str, Any] | None:
    """Those of an attention module's `forward`, if its `apply_rotary_pos_emb` is Llama's."""
    forward = inspect.unwrap(type(module).forward)
    if "apply_rotary_pos_emb" not in getattr(getattr(forward, "__code__", None), "co_names", ()):
        return None
    (q, k), (cos, sin) = draw(2, 1, 3, _ROWS, 16), draw(2, 1, _ROWS, 16)
    expected = torch.cat([Turned(3, 16).plain(one[0].transpose(0, 1), cos[0], sin[0]) for one in (q, k)], 1)
    apply = forward.__globals__.get("apply_rotary_pos_emb")
    same = apply and _gives(lambda: torch.cat(apply(q, k, cos, sin), 1)[0].transpose(0, 1), expected)
    return forward.__globals__ if same else None


def draw(*shape: int) -> Tensor:
    """The global generator is left alone."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(hash(shape) % 2**63), device="cpu")


def _sizes(least: float) -> Tensor:
    """Small rows show where an epsilon is added, and large ones a clamp."""
    return torch.tensor([least, 1, 1, 10, 1000])[:, None]


def _takes(function: Callable[..., Any], arguments: int) -> bool:
    return len(inspect.signature(function).parameters) == arguments


def _stand_in(module: nn.Module, **attributes: Any) -> Callable[[Tensor], Tensor]:
    """The module's `forward`, with other weights or submodules."""
    other = copy.copy(module)
    vars(other).update(attributes)
    return lambda x: type(module).forward(other, x)


def _gives(compute: Callable[[], Tensor], expected: Tensor) -> bool:
    try:
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            found = compute()
        return found.shape == expected.shape and torch.allclose(found, expected, rtol=1e-4, atol=1e-5)
    except Exception:  # it wants other inputs, so it is something else
        return False
