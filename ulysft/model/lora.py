"""Puts LoRA adapters on a model, with a config by which plain PEFT finds the same places again."""

import re
import warnings
from typing import Any

import torch
from torch import nn

from ulysft.config import Config
from ulysft.config.lora import EXPERTS, lora_in_effect
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, suggest
from ulysft.model.parts import Parts
from ulysft.model.projections import fused_experts, is_routed, linears
from ulysft.tasks import TASKS
from ulysft.versions import installed

_TASK_TYPES = {"lm_head": "CAUSAL_LM", "score": "SEQ_CLS"}


def add_lora(model: Any, config: Config, dtype: torch.dtype) -> Any:
    lora = lora_in_effect(config)[0]
    if not lora.r:
        return model
    from peft import LoraConfig, get_peft_model

    _check_saved_modules(model, lora.modules_to_save)
    modules = _chosen(model, lora)
    parameters = list(fused_experts(model)) if EXPERTS in lora.target_names() else []
    targets = _as_peft_takes_them(model, lora, modules)
    settings = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=targets,
        target_parameters=parameters or None,
        fan_in_fan_out=any(not isinstance(model.get_submodule(name), nn.Linear) for name in modules),
        modules_to_save=list(lora.modules_to_save) or None,
        task_type=_TASK_TYPES[TASKS[config.task].head],
    )
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, settings, autocast_adapter_dtype=False)
    if set(model.peft_config["default"].target_parameters or ()) != set(parameters):
        problem = (
            f"PEFT {installed('peft')} takes this model's dense MLPs in lora.target_modules for its routed experts."
        )
        raise UserError(problem, "Install peft 0.22 or later, or name only the attention's modules.")
    # PEFT shortens a long list, to names that it would take for the experts' when it loads the adapter.
    if not isinstance(targets, str):
        model.peft_config["default"].target_modules = set(targets)
    for parameter in model.parameters():  # ZeRO wants one type; the optimizer's copy is float32 all the same
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    return model


def end_names(model: Any) -> list[str]:
    """What `lora.modules_to_save` calls the embeddings and, if there are logits, the output head. Before PEFT."""
    parts = Parts.of(model)
    names = {module: name.rpartition(".")[2] for name, module in model.named_modules()}
    return [names[model.get_input_embeddings()], *[names[parts.head]] * parts.has_logits]


def _chosen(model: Any, lora: LoraSettings) -> list[str]:
    """The full names of the linear modules that `lora.target_modules` asks for."""
    every, regex = list(linears(model)), lora.target_pattern()
    groups = {"all-linear": [name for name in every if not is_routed(name)]}
    if (routed := [name for name in every if is_routed(name)]) or fused_experts(model):
        groups[EXPERTS] = routed
    chosen = []
    for wanted in [regex.pattern] if regex else lora.target_names():
        pattern = regex or re.compile(rf"(.*\.)?{re.escape(wanted)}")
        found = [name for name in groups["all-linear"] if pattern.fullmatch(name)]
        if not found and wanted not in groups:
            kinds = [*_kinds(groups["all-linear"]), *[EXPERTS] * (EXPERTS in groups)]
            ends = end_names(model)
            raise UserError(
                f"lora.target_modules has {wanted}, which is no linear module of a layer"
                f"{' outside its router and routed experts' * (EXPERTS in groups)}.{suggest(wanted, kinds)}",
                f"Choose from {', '.join(kinds)}. To train {' or '.join(ends)}, move {'them' if ends[1:] else 'it'} "
                "to lora.modules_to_save.",
            )
        chosen += groups.get(wanted, found)
    return list(dict.fromkeys(chosen))


def _as_peft_takes_them(model: Any, lora: LoraSettings, chosen: list[str]) -> str | list[str]:
    # With fused experts PEFT widens a pattern to all layers, and takes a bare gate_proj or down_proj for the experts'.
    if fused_experts(model):
        return chosen
    names = [one for name in lora.target_names() for one in (_kinds(chosen) if name == "all-linear" else [name])]
    matched = {name for name, _ in model.named_modules() if name.endswith(tuple(f".{one}" for one in names))}
    # A vision tower, which is gone by now, has a q_proj too.
    if matched == set(chosen) and model.config.get_text_config() is model.config:
        return names
    return "|".join(re.escape(name) for name in chosen)


def _kinds(names: list[str]) -> list[str]:
    return list(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _check_saved_modules(model: Any, asked: list[str]) -> None:
    owners = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    for wanted in asked:
        if not any(name.endswith(wanted) for name in owners):
            kinds = _kinds(owners)
            problem = f"lora.modules_to_save has {wanted}, which is no module with a weight.{suggest(wanted, kinds)}"
            raise UserError(problem, f"Choose from {', '.join(kinds)}.")
