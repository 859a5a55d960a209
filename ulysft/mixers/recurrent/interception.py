"""Hands the convolution and the rule of a Transformers module to the scan, while the rest of its `forward` runs as is.

Transformers has no interface to register with for these. But all its modeling files call them through global functions
with the same names, which are rebound for the length of a module's `forward`.
"""

import contextlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ulysft.errors import UnsupportedModelError
from ulysft.mixers.modeling_files import globals_of, rebound_globals
from ulysft.mixers.recurrent.shape import (
    GatedDeltaNet,
    KimiDeltaAttention,
    Mamba2,
    ScanKind,
    ScanShape,
    ShortConvolution,
)

_CONVOLUTIONS = {"causal_conv1d_fn", "causal_conv1d_forward"}  # The second handles the cache, and calls the first.
_DELTA_RULES = {"torch_chunk_gated_delta_rule": GatedDeltaNet(), "chunk_kimi_delta_attention": KimiDeltaAttention()}
_FUSED_MAMBA2 = "mamba2_split_conv1d_scan_combined"
# These hand their work to GPU kernels, where those are installed.
_DISPATCHING_FUNCTIONS = ("causal_conv1d_fn", *_DELTA_RULES, _FUSED_MAMBA2, "mamba2_chunk_scan")
# A convolution alone is dealt out to the ranks in heads of this many channels, if that divides them.
_CHANNELS_PER_HEAD = 8

# Takes a module, its scan's shape, inputs and weights, and returns the scan's output as [tokens, heads, value dim].
RunScan = Callable[[nn.Module, ScanShape, Sequence[Tensor], Sequence[Tensor]], Tensor]


def recurrent_modules(model: nn.Module) -> list[nn.Module]:
    """Return the modules whose own code calls Transformers' causal convolution."""
    return [module for module in model.modules() if _names_used_by(module) & _CONVOLUTIONS]


def intercepted_forward(module: nn.Module, run_scan: RunScan) -> Callable[..., Any]:
    """Return a `forward` for one of the `recurrent_modules`, in which `run_scan` does all that mixes tokens."""
    names = _names_used_by(module)
    if _FUSED_MAMBA2 in names:
        return partial(_mamba2_forward, module, run_scan)
    if rule_names := _DELTA_RULES.keys() & names:
        return partial(_delta_rule_forward, module, run_scan, rule_names.pop())
    if any(name.endswith("A_log") for name, _ in module.named_parameters()):  # It has decay rates, and so a state.
        raise UnsupportedModelError(
            f"its module {type(module).__name__} has a recurrence other than Gated DeltaNet, KDA and Mamba-2"
        )
    return partial(_convolution_forward, module, run_scan)


@contextlib.contextmanager
def without_gpu_kernels(model: nn.Module) -> Iterator[None]:
    """Bypass the GPU kernels. Where they are installed, Transformers 5.17 calls them on CPU tensors too."""
    with contextlib.ExitStack() as stack:
        for module in recurrent_modules(model):
            namespace = globals_of(module)
            plain = {name: _undecorated(namespace[name]) for name in _DISPATCHING_FUNCTIONS if name in namespace}
            stack.enter_context(rebound_globals(module, **plain))
        yield


class _Convolution(NamedTuple):
    """The arguments of a call of the causal convolution."""

    x: Tensor  # [tokens, channels]
    weight: Tensor  # [channels, kernel size]
    bias: Tensor
    has_silu: bool

    @classmethod
    def of(
        cls,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **_: Any,
    ) -> "_Convolution":
        """Take the arguments as Transformers' function does, with `hidden_states` as [1, channels, tokens]."""
        if activation not in (None, "silu", "swish"):
            raise UnsupportedModelError(f"its short convolutions have the activation {activation}, and not SiLU")
        if dilation > 1:  # That is the same as a longer kernel with zeros between the taps.
            weight = F.pad(weight[..., None], (dilation - 1, 0)).flatten(1)[:, dilation - 1 :]
        if bias is None:
            bias = weight.new_zeros(len(weight))
        return cls(hidden_states.squeeze(0).T, weight, bias, activation is not None)

    def scan(
        self,
        run_scan: Callable[[ScanShape, Sequence[Tensor], Sequence[Tensor]], Tensor],
        kind: ScanKind,
        *,
        heads: int,
        value_dim: int,
        key_dim: int = 0,
        other_inputs: Sequence[Tensor] = (),
        other_weights: Sequence[Tensor] = (),
    ) -> Tensor:
        """Run the scan that begins with this convolution. Its channels that are not values are queries and keys."""
        tokens, channels = self.x.shape
        key_heads = (channels - heads * value_dim) // (2 * key_dim) if key_dim else heads
        shape = ScanShape(heads, kind, key_heads, key_dim, value_dim, self.weight.shape[1], self.has_silu)
        inputs = [
            tensor.reshape(tokens, shape.heads_of(layout), layout.dim)
            for tensor, layout in zip([*self.x.split(shape.conv_channels, 1), *other_inputs], shape.inputs, strict=True)
        ]
        return run_scan(shape, inputs, [self.weight, self.bias, *other_weights])


def _convolution_forward(module: nn.Module, run_scan: RunScan, *args: Any, **kwargs: Any) -> Any:
    def convolve(*arguments: Any, **options: Any) -> Tensor:
        convolution = _Convolution.of(*arguments, **options)
        channels = len(convolution.weight)
        dim = math.gcd(channels, _CHANNELS_PER_HEAD)
        out = convolution.scan(partial(run_scan, module), ShortConvolution(), heads=channels // dim, value_dim=dim)
        return out.flatten(1).T[None]

    with rebound_globals(module, causal_conv1d_fn=convolve):
        return type(module).forward(module, *args, **kwargs)


def _delta_rule_forward(module: nn.Module, run_scan: RunScan, rule_name: str, *args: Any, **kwargs: Any) -> Any:
    """The convolution is put off until the module calls its rule, by which time the module has computed the gates."""
    convolutions: list[_Convolution] = []

    def put_off_convolution(hidden_states: Tensor, *arguments: Any, **options: Any) -> Tensor:
        convolutions.append(_Convolution.of(hidden_states, *arguments, **options))
        return hidden_states

    def delta_rule(query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **_: Any) -> tuple[Tensor, None]:
        out = convolutions.pop().scan(
            partial(run_scan, module),
            _DELTA_RULES[rule_name],
            heads=value.shape[2],
            value_dim=value.shape[3],
            key_dim=key.shape[3],
            other_inputs=[g, beta],
        )
        return out[None], None

    with rebound_globals(module, causal_conv1d_fn=put_off_convolution, **{rule_name: delta_rule}):
        return type(module).forward(module, *args, **kwargs)


def _mamba2_forward(module: Any, run_scan: RunScan, *args: Any, **kwargs: Any) -> Any:
    """Take the place of the fused kernel, to which a Mamba-2 module leaves everything after its input projection."""

    def fused_kernel(
        projected: Tensor, conv_weight: Tensor, conv_bias: Tensor | None, dt_bias: Tensor, A: Tensor, **options: Any
    ) -> Tensor:
        heads, value_dim = len(A), options["headdim"]
        gate, convolved, time_step = projected.split([heads * value_dim, len(conv_weight), heads], dim=-1)
        min_time_step, max_time_step = options.get("dt_limit") or Mamba2.time_step_limit
        out = _Convolution.of(convolved.mT, conv_weight, conv_bias, options["activation"]).scan(
            partial(run_scan, module),
            Mamba2((min_time_step, max_time_step)),
            heads=heads,
            value_dim=value_dim,
            key_dim=module.ssm_state_size,
            other_inputs=[time_step, gate],
            other_weights=[A, dt_bias, options["D"]],
        )
        out = out.flatten(1)[None]
        # The kernel would read the weights of these two. They are called as modules, so that their adapters apply.
        if options["rmsnorm_weight"] is not None:
            if getattr(module.norm, "norm_before_gate", False):
                raise UnsupportedModelError("its Mamba-2 layers normalize their output before they gate it")
            out = module.norm(out)
        return module.out_proj(out)

    was_training = module.training
    module.training = True  # Only then does the module call the fused kernel. Its submodules keep their mode.
    try:
        with rebound_globals(module, **{_FUSED_MAMBA2: fused_kernel}):
            return type(module).forward(module, *args, **kwargs)
    finally:
        module.training = was_training


def _names_used_by(module: nn.Module) -> set[str]:
    """Return the global names and the attributes that the code of the module's methods mentions."""
    members = map(inspect.unwrap, [type(module).forward, *vars(type(module)).values()])
    return {name for method in filter(inspect.isfunction, members) for name in method.__code__.co_names}


def _undecorated(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return the plain Python function beneath the decorators with which Transformers swaps in other kernels."""
    # If the `kernels` package is installed, its decorator makes a module whose `forward` closes over the function.
    if isinstance(function, nn.Module):
        closure_values = inspect.getclosurevars(type(function).forward).nonlocals.values()
        function = next(filter(inspect.isfunction, closure_values), function)
    return inspect.unwrap(function)
