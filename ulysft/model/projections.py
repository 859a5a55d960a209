"""Which of a model's weights adapters, quantization and weight decay reach."""

import re
from typing import Any

from torch import nn

from ulysft.model.submodules import Submodules, is_experts

_ROUTER = re.compile(r"(^|\.)(\w*router\w*|gate|shared_expert_gate)(\.|$)")
_ADDED_BY_PEFT = re.compile(r"\.(lora_[AB]|modules_to_save)\.")


def linears(model: Any) -> dict[str, Any]:
    """The linear modules of the layers, but for routers, by their names in the model."""
    from transformers.pytorch_utils import Conv1D

    inside = set()
    for layer in Submodules.of(model).layers:
        modules = dict(layer.named_modules())
        routes = any(name.rpartition(".")[2] == "experts" or is_experts(one) for name, one in modules.items())
        for name, module in modules.items():
            if isinstance(module, nn.Linear | Conv1D) and not (routes and _ROUTER.search(name)):
                inside.add(module)
    return {name: one for name, one in model.named_modules() if one in inside and not _ADDED_BY_PEFT.search(name)}


def is_routed(name: str) -> bool:
    """Whether a linear module is a routed expert's, in a model that keeps each as a module of its own."""
    return ".experts." in name


def fused_experts(model: Any) -> dict[str, nn.Parameter]:
    """The routed experts' matrices, each [experts, ..., ...], by their names in the model."""
    return {
        name: parameter
        for owner, module in model.named_modules()
        if is_experts(module)
        for name, parameter in module.named_parameters(owner, recurse=False)
        if _dimensions(parameter) == 3
    }


def decays(model: nn.Module, name: str) -> bool:
    """Matrices get weight decay. Experts' biases, and some norms and decay rates, have two dimensions too."""
    owner = type(model.get_submodule(name.rpartition(".")[0])).__name__
    matrix = _dimensions(model.get_parameter(name)) > 1
    return matrix and not name.endswith(("bias", "A_log", "sinks")) and "Norm" not in owner


def _dimensions(parameter: nn.Parameter) -> int:
    return len(getattr(parameter, "ds_shape", parameter.shape))
