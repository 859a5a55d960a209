"""A `forward` for PEFT's `ParamWrapper`, which puts a LoRA adapter on the [experts, ...] weight of routed experts.

PEFT's own `forward` adds the adapter to the weight twice in each call, and cannot run on the plan's meta device.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.model.patching import Replacement


def expert_wrapper_forwards(model: nn.Module) -> list[Replacement]:
    """Return our `forward` for each of the model's `ParamWrapper`s."""
    from peft.tuners.lora import ParamWrapper

    wrappers = [module for module in model.modules() if isinstance(module, ParamWrapper)]
    return [(wrapper, partial(_run_adapted_experts, wrapper)) for wrapper in wrappers]


def _run_adapted_experts(wrapper: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Run the wrapped module, while the experts' weight is hidden by its sum with the adapter."""
    experts = wrapper.get_base_layer()
    weight = getattr(experts, wrapper.parameter_name)
    expert_count = len(weight)
    lora_a = wrapper.lora_A["default"].weight.unflatten(0, (expert_count, -1))  # [experts, r, in]
    lora_b = wrapper.lora_B["default"].weight.unflatten(1, (-1, expert_count)).permute(2, 0, 1)  # [experts, out, r]
    is_transposed = getattr(experts, "is_transposed", False)  # PEFT has the same default.
    left, right = (lora_a.mT, lora_b.mT) if is_transposed else (lora_b, lora_a)
    scaling = 0 if wrapper.disable_adapters else wrapper.scaling["default"]

    # An entry in the instance's dict hides the registered parameter of that name.
    vars(experts)[wrapper.parameter_name] = torch.baddbmm(weight, left, right, alpha=scaling)
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del vars(experts)[wrapper.parameter_name]
