"""Applies PEFT's `ParamWrapper`s, each of which holds the LoRA adapter of one weight of routed experts."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.patching import Replacement
from ulysft.model.submodules import has_transposed_matrices, is_dense_experts

# A grouped product needs rows of a multiple of 16 bytes, so an adapter's rank is padded to a multiple of this.
_RANK_MULTIPLE = 8


def stacked_adapters(module: Any) -> dict[str, Tensor]:
    """Return A and B of each adapter around an experts module, as [experts, r, inputs] and [experts, outputs, r].

    The keys are such as `down_proj.lora_A`. A includes the adapter's scaling. Disabled adapters are left out.
    """
    factors = {}
    for wrapper in _wrappers_around(module):
        if wrapper.disable_adapters:
            continue
        lora_a, lora_b = _factors(wrapper)
        padding = -lora_a.shape[1] % _RANK_MULTIPLE
        name = wrapper.parameter_name
        factors[f"{name}.lora_A"] = nn.functional.pad(
            lora_a * wrapper.scaling["default"], (0, 0, 0, padding)
        ).contiguous()
        factors[f"{name}.lora_B"] = nn.functional.pad(lora_b, (0, padding)).contiguous()
    return factors


def pass_through_forwards(module: Any) -> list[Replacement]:
    """Return forwards with which the wrappers around an experts module only call it, and apply no adapter."""
    return [(wrapper, wrapper.base_layer.__call__) for wrapper in _wrappers_around(module)]


def merging_forwards(model: nn.Module) -> list[Replacement]:
    """Return a `forward` for each of the model's wrappers, for experts that do not run in slices, as in generation.

    PEFT's own `forward` adds the adapter to the weight twice in each call, and cannot run on the plan's meta device.
    """
    from peft.tuners.lora import ParamWrapper

    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    return [(wrapper, partial(_run_adapted_experts, wrapper)) for wrapper in wrappers]


def _wrappers_around(module: Any) -> list[Any]:
    """Return the nested wrappers of an experts module, from the outermost."""
    wrappers = []
    while hasattr(module, "parameter_name"):
        wrappers.append(module)
        module = module.base_layer
    return wrappers


def _factors(wrapper: Any) -> tuple[Tensor, Tensor]:
    """Return views of a wrapper's A and B, as [experts, r, inputs] and [experts, outputs, r]."""
    lora_a = wrapper.lora_A["default"].weight.unflatten(0, (wrapper.num_experts, -1))
    lora_b = wrapper.lora_B["default"].weight.unflatten(1, (-1, wrapper.num_experts)).permute(2, 0, 1)
    if is_dense_experts(wrapper.get_base_layer()):
        # PEFT does not know that Llama 4's matrices are transposed, and so takes their inputs for their outputs.
        return lora_b.mT, lora_a.mT
    return lora_a, lora_b


def _run_adapted_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run the wrapped module, while the experts' weight is hidden by its sum with the adapter."""
    experts = wrapper.get_base_layer()
    lora_a, lora_b = _factors(wrapper)
    left, right = (lora_a.mT, lora_b.mT) if has_transposed_matrices(experts) else (lora_b, lora_a)
    scaling = 0 if wrapper.disable_adapters else wrapper.scaling["default"]
    adapted = torch.baddbmm(getattr(experts, wrapper.parameter_name), left, right, alpha=scaling)

    # An entry in the instance's dict hides the registered parameter of that name.
    vars(experts)[wrapper.parameter_name] = adapted
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del vars(experts)[wrapper.parameter_name]
