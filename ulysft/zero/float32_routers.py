"""Lets routers compute with float32 weights in a bf16 run, although ZeRO holds all its parameters in one dtype.

A frozen router's tensors become buffers, which ZeRO leaves alone. A trained router stays a bf16 parameter, so that it
gets its gradient and its update like any other. But it computes with a copy of the optimizer's float32 master weight.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.patching import replace_forwards


class Float32Routers:
    """Make this before DeepSpeed takes the model. Loading has left only the routers' parameters in float32."""

    def __init__(self, model: SequenceParallelModel, *, trains: bool) -> None:
        # For each layer, this holds the float32 copy of each of its trained routers' parameters.
        self._copies: dict[nn.Module, dict[nn.Parameter, Tensor]] = {}
        self._stale_layers: set[nn.Module] = set()
        if model.dtype == torch.float32:
            return
        for layer in model.submodules.layers:
            for module in layer.modules():
                for name, parameter in list(module.named_parameters(recurse=False)):
                    if parameter.dtype != torch.float32:
                        continue
                    if trains and parameter.requires_grad:
                        self._compute_with_copy(layer, module, name, model.dtype)
                    else:
                        del module._parameters[name]
                        module.register_buffer(name, parameter.detach())

    def follow(self, read_master: Callable[[nn.Parameter, Tensor], None]) -> None:
        """From now on, refresh a layer's copies before it runs. `read_master` writes a master weight into a tensor."""

        def refresh(layer: nn.Module, inputs: Any) -> None:
            if layer in self._stale_layers:
                self._stale_layers.remove(layer)
                for parameter, copy in self._copies[layer].items():
                    read_master(parameter, copy)

        for layer in self._copies:
            layer.register_forward_pre_hook(refresh)
        self.mark_stale()

    def mark_stale(self) -> None:
        """Note that the master weights have changed."""
        self._stale_layers = set(self._copies)

    def _compute_with_copy(self, layer: nn.Module, module: nn.Module, name: str, dtype: torch.dtype) -> None:
        parameter = module.get_parameter(name)
        copy = parameter.detach().clone()
        parameter.data = parameter.data.to(dtype)
        self._copies.setdefault(layer, {})[parameter] = copy
        replace_forwards([(module, partial(_run_with_copy, module, module.forward, name, copy))])


def _run_with_copy(
    module: nn.Module, forward: Callable[..., Any], name: str, copy: Tensor, *args: Any, **kwargs: Any
) -> Any:
    # An entry in the instance's dict hides the registered parameter of that name.
    vars(module)[name] = _WithValueOf.apply(module._parameters[name], copy)
    try:
        return forward(*args, **kwargs)
    finally:
        del vars(module)[name]


class _WithValueOf(torch.autograd.Function):
    """Gives the value of `copy`, and passes its gradient to `parameter`."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None
