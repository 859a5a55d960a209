"""Puts LoRA adapters on a model, with a config by which plain PEFT finds the same places again."""

import copy
import re
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from ulysft.config import Config
from ulysft.config.lora import EXPERTS, lora_in_effect
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, brief, suggest
from ulysft.model.added_tokens import embedding_modules, train_rows
from ulysft.model.lora.adapter_weights import PREFIX, load_adapter_weights, with_wrapper_prefix
from ulysft.model.projections import fused_experts, is_routed, linears
from ulysft.pretrained.adapter import SavedAdapter
from ulysft.pretrained.model_config import Pretrained
from ulysft.versions import installed

_TASK_TYPES = {"lm_head": "CAUSAL_LM", "score": "SEQ_CLS"}
_FACTOR = ".lora_A.weight"


def add_lora(model: Any, config: Config, dtype: torch.dtype, start: Pretrained | None = None) -> Any:
    """New adapters, or the one of `start`, and the rows of its added tokens. With no `lora.r` it is only scored."""
    lora = lora_in_effect(config)[0]
    adapter, token_ids = (start.adapter, start.token_ids) if start else (None, ())
    if not lora.r and not adapter:
        return model
    from peft import get_peft_model
    from peft.tuners.lora import ParamWrapper

    settings = _saved_settings(adapter, model) if adapter else _new_settings(model, lora)
    settings.task_type, settings.lora_dropout = _TASK_TYPES[config.get_task().head], lora.dropout
    targets, parameters = copy.copy(settings.target_modules), set(getattr(settings, "target_parameters", None) or ())
    try:
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(model, settings, autocast_adapter_dtype=False)
    except ValueError as error:
        if adapter is None:
            raise
        problem = f"The adapter {adapter.source} does not fit the model: {brief(error)}"
        raise UserError(problem, "Check model.name.") from None
    settings = model.peft_config["default"]
    if not adapter and set(settings.target_parameters or ()) != parameters:
        problem = f"PEFT {installed('peft')} takes the dense MLPs in lora.target_modules for routed experts."
        raise UserError(problem, "Install peft 0.22 or later, or name only the attention's modules.")
    # PEFT shortens a long list, to names that it would take for the experts' when it loads the adapter.
    if isinstance(targets, set):
        settings.target_modules = targets
    for parameter in model.parameters():  # ZeRO wants one type; the optimizer's copy is float32 all the same
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    if adapter and not next(model.parameters()).is_meta:
        load_adapter_weights(model, adapter, token_ids, trains=bool(lora.r))
    if lora.r:
        settings.trainable_token_indices = train_rows(model, token_ids)
    for module in model.modules():
        if isinstance(module, ParamWrapper):
            module.forward = partial(_run_experts, module)
    return model


def _new_settings(model: Any, lora: LoraSettings) -> Any:
    from peft import LoraConfig

    _check_saved_modules(model, lora.modules_to_save)
    modules = _chosen(model, lora)
    return LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        use_rslora=lora.use_rslora,
        target_modules=_as_peft_takes_them(model, lora, modules),
        target_parameters=(list(fused_experts(model)) if EXPERTS in lora.target_names() else []) or None,
        fan_in_fan_out=any(not isinstance(model.get_submodule(name), nn.Linear) for name in modules),
        modules_to_save=list(lora.modules_to_save) or None,
    )


def _saved_settings(adapter: SavedAdapter, model: Any) -> Any:
    from peft import PeftConfig

    with warnings.catch_warnings(action="ignore"):
        settings = PeftConfig.from_pretrained(str(adapter.files[0].parent))
    settings.inference_mode, settings.trainable_token_indices = False, None
    settings.modules_to_save = adapter.saved_modules or None
    if model.config.get_text_config() is not model.config:
        adapted = [key.removeprefix(PREFIX).removesuffix(_FACTOR) for key in adapter.shapes if key.endswith(_FACTOR)]
        renamed = [with_wrapper_prefix(name, model) for name in adapted]
        if renamed != adapted and not settings.target_parameters:
            # With full names, loading the export as a text-only model fails, rather than leaving the adapter out.
            settings.target_modules, settings.layers_to_transform, settings.layers_pattern = set(renamed), None, None
            settings.modules_to_save = [with_wrapper_prefix(name, model) for name in adapter.saved_modules] or None
    return settings


def _run_experts(wrapper: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """As PEFT's `forward`, which sums the weights twice for each call, and cannot run on the plan's meta device."""
    experts, name = wrapper.get_base_layer(), wrapper.parameter_name
    weight = getattr(experts, name)
    a = wrapper.lora_A["default"].weight.unflatten(0, (len(weight), -1))
    b = wrapper.lora_B["default"].weight.unflatten(1, (-1, len(weight))).permute(2, 0, 1)
    factors = (a.mT, b.mT) if experts.is_transposed else (b, a)
    scaling = 0 if wrapper.disable_adapters else wrapper.scaling["default"]
    vars(experts)[name] = torch.baddbmm(weight, *factors, alpha=scaling)
    try:
        return wrapper.base_layer(*args, **kwargs)
    finally:
        del vars(experts)[name]


def embedding_module_names(model: Any) -> list[str]:
    """What `lora.modules_to_save` calls the embeddings and, if there are logits, the output head. Before PEFT."""
    return [name.rpartition(".")[2] for name in embedding_modules(model)]


def _chosen(model: Any, lora: LoraSettings) -> list[str]:
    """The full names of the linear modules that `lora.target_modules` asks for."""
    every, regex = list(linears(model)), lora.target_pattern()
    dense = [name for name in every if not is_routed(name)]
    groups = {"all-linear": [name for kind in _kinds(dense) for name in dense if name.endswith(f".{kind}")]}
    if (routed := [name for name in every if is_routed(name)]) or fused_experts(model):
        groups[EXPERTS] = routed
    chosen = []
    for wanted in [regex.pattern] if regex else lora.target_names():
        pattern = regex or re.compile(rf"(.*\.)?{re.escape(wanted)}")
        found = [name for name in dense if pattern.fullmatch(name)]
        if not found and wanted not in groups:
            kinds = [*_kinds(dense), *[EXPERTS] * (EXPERTS in groups)]
            whole = embedding_module_names(model)
            raise UserError(
                f"lora.target_modules has {wanted}, which is no linear module of a layer"
                f"{' outside its router and routed experts' * (EXPERTS in groups)}.{suggest(wanted, kinds)}",
                f"Choose from {', '.join(kinds)}. To train {' or '.join(whole)}, move {'them' if whole[1:] else 'it'} "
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
