"""Finds the weights of a model that adapters, quantization and weight decay apply to."""

import re
from typing import Any

from torch import nn

from ulysft.mixers.registry import untrained_modules
from ulysft.model.submodules import Submodules, is_experts

_ROUTER = re.compile(r"(^|\.)(\w*router\w*|gate|shared_expert_gate)(\.|$)")
_ADDED_BY_PEFT = re.compile(r"\.(lora_[AB]|modules_to_save)\.")


def layer_linears(model: Any) -> dict[str, Any]:
    """Return the linear modules of the decoder layers by name.

    Routers are left out, and so are the modules that get no gradient, and those that PEFT adds.
    """
    from transformers.pytorch_utils import Conv1D

    selected = set()
    for layer in Submodules.of(model).layers:
        modules = dict(layer.named_modules())
        # In a layer without experts, a module whose name sounds like a router's is an ordinary projection.
        has_experts = any(
            name.rpartition(".")[2] == "experts" or is_experts(module) for name, module in modules.items()
        )
        for name, module in modules.items():
            is_router = has_experts and _ROUTER.search(name)
            # A grouped linear module has a matrix for each part of its input, which PEFT and bitsandbytes do not know.
            is_grouped = hasattr(module, "n_groups")
            if isinstance(module, nn.Linear | Conv1D) and not is_router and not is_grouped:
                selected.add(module)
        for untrained in untrained_modules(layer):
            selected -= set(untrained.modules())
    return {
        name: module for name, module in model.named_modules() if module in selected and not _ADDED_BY_PEFT.search(name)
    }


def float32_router_names(meta_model: Any) -> set[str]:
    """Return the routers' parameters that a bf16 run computes with in float32. The model must have no adapters.

    They are those that Transformers keeps in float32, and the biases that the model itself never trains.
    """
    patterns = [pattern.replace("*", ".*") for pattern in meta_model._keep_in_fp32_modules_strict or ()]
    in_routers: set[nn.Parameter] = set()
    in_layers_with_experts: set[nn.Parameter] = set()
    for layer in Submodules.of(meta_model).layers:
        if any(map(is_experts, layer.modules())):
            in_layers_with_experts.update(layer.parameters())
            in_routers.update(parameter for name, parameter in layer.named_parameters() if _ROUTER.search(name))
    return {
        name
        for name, parameter in meta_model.named_parameters()
        if (parameter in in_layers_with_experts and parameter.is_floating_point() and not parameter.requires_grad)
        or (parameter in in_routers and any(re.search(pattern, name) for pattern in patterns))
    }


def is_routed_expert(name: str) -> bool:
    """Whether a linear module belongs to a routed expert, in a model that keeps each expert as a separate module."""
    return ".experts." in name


def fused_experts(model: Any) -> dict[str, nn.Parameter]:
    """Return, by name, the parameters that hold one matrix for each routed expert, as [experts, rows, columns]."""
    matrices = {}
    for module_name, module in model.named_modules():
        if not is_experts(module):
            continue
        for name, parameter in module.named_parameters(prefix=module_name, recurse=False):
            if len(full_shape(parameter)) == 3:
                matrices[name] = parameter
    return matrices


def gets_weight_decay(model: nn.Module, name: str) -> bool:
    """Whether the parameter of this name gets weight decay, which only weight matrices do.

    Counting dimensions is not enough, because experts' biases and some norms and decay rates have two as well.
    """
    module_class = type(model.get_submodule(name.rpartition(".")[0])).__name__
    is_matrix = len(full_shape(model.get_parameter(name))) > 1
    return is_matrix and not name.endswith(("bias", "A_log", "sinks")) and "Norm" not in module_class


def full_shape(parameter: nn.Parameter) -> tuple[int, ...]:
    """Return a parameter's shape, also while ZeRO-3 has partitioned it and left its tensor empty."""
    return tuple(getattr(parameter, "ds_shape", parameter.shape))
