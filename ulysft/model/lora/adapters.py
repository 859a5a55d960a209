"""Puts LoRA adapters on a model, with a PEFT config by which plain PEFT finds the same modules again."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import nn

from ulysft.config import Config
from ulysft.config.lora import EXPERTS, lora_in_effect
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, describe_error, suggest
from ulysft.model.added_tokens import add_trainable_rows, embedding_modules
from ulysft.model.forward.prepare import prepare_adapters
from ulysft.model.lora.adapter_weights import PEFT_PREFIX, load_adapter_weights, with_wrapper_prefix
from ulysft.model.projections import fused_experts, is_routed_expert, layer_linears
from ulysft.pretrained.adapter import SavedAdapter
from ulysft.pretrained.model_config import Pretrained
from ulysft.versions import installed_version

_PEFT_TASK_TYPES = {"lm_head": "CAUSAL_LM", "score": "SEQ_CLS"}  # By the task's head.
_LORA_A_SUFFIX = ".lora_A.weight"
_ALL_LINEAR = "all-linear"


def add_lora(model: Any, config: Config, dtype: torch.dtype, start: Pretrained | None = None) -> Any:
    """Wrap the model in new adapters, or in the saved adapter of `start`, and give its added tokens trainable rows.

    With no `lora.r`, a saved adapter is loaded only to be scored. With no adapter either, the model is returned as is.
    """
    lora = lora_in_effect(config)[0]
    adapter = start.adapter if start else None
    token_ids = start.added_token_ids if start else ()
    if not lora.r and not adapter:
        return model

    peft_config = _saved_peft_config(adapter, model) if adapter else _new_peft_config(model, lora)
    peft_config.task_type = _PEFT_TASK_TYPES[config.get_task().head]
    peft_config.lora_dropout = lora.dropout
    model = _wrap_with_peft(model, peft_config, adapter)

    # ZeRO needs all parameters in one dtype. The optimizer's copy is float32 all the same. The copy of a module in
    # `lora.modules_to_save` has the dtype of its original, which is float32 for some routers.
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dtype != dtype and ".modules_to_save." not in name:
            parameter.data = parameter.data.to(dtype)
    if adapter and not next(model.parameters()).is_meta:
        load_adapter_weights(model, adapter, token_ids, trains=bool(lora.r))
    if lora.r:
        model.peft_config["default"].trainable_token_indices = add_trainable_rows(model, token_ids)
    prepare_adapters(model)
    return model


def embedding_module_names(model: Any) -> list[str]:
    """Return what `lora.modules_to_save` calls the embeddings and the LM head, if any, of a model without adapters."""
    return [_last_name(name) for name in embedding_modules(model)]


def _wrap_with_peft(model: Any, peft_config: Any, adapter: SavedAdapter | None) -> Any:
    """Call `get_peft_model`, and undo or refuse the changes that it makes to the config's targets."""
    from peft import get_peft_model

    target_modules = copy.copy(peft_config.target_modules)
    target_parameters = set(getattr(peft_config, "target_parameters", None) or ())
    try:
        with warnings.catch_warnings(action="ignore"):
            model = get_peft_model(model, peft_config, autocast_adapter_dtype=False)
    except ValueError as error:
        if adapter is None:
            raise
        problem = f"The adapter {adapter.source} does not fit the model: {describe_error(error)}"
        raise UserError(problem, "Check that model.name is the base model that the adapter was trained on.") from None

    applied_config = model.peft_config["default"]
    if not adapter and set(applied_config.target_parameters or ()) != target_parameters:
        problem = (
            f"PEFT {installed_version('peft')} mistakes the dense MLP modules in lora.target_modules for routed "
            "experts."
        )
        raise UserError(problem, "Install peft 0.22 or later, or list only attention modules in lora.target_modules.")
    # PEFT shortens a long list of modules, to names that it would mistake for the experts' when it loads the adapter.
    if isinstance(target_modules, set):
        applied_config.target_modules = target_modules
    return model


def _new_peft_config(model: Any, lora: LoraSettings) -> Any:
    """Translate the `lora` settings into PEFT's config."""
    from peft import LoraConfig

    _check_modules_to_save(model, lora.modules_to_save)
    targets = _resolve_target_modules(model, lora)
    expert_weights = list(fused_experts(model)) if EXPERTS in lora.target_names() else []
    return LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        use_rslora=lora.use_rslora,
        target_modules=_target_modules_for_peft(model, lora, targets),
        target_parameters=expert_weights or None,
        fan_in_fan_out=any(not isinstance(model.get_submodule(name), nn.Linear) for name in targets),
        modules_to_save=list(lora.modules_to_save) or None,
    )


def _saved_peft_config(adapter: SavedAdapter, model: Any) -> Any:
    """Read a saved adapter's PEFT config, and fit it to training on this model."""
    from peft import PeftConfig

    with warnings.catch_warnings(action="ignore"):
        peft_config = PeftConfig.from_pretrained(str(adapter.files[0].parent))
    peft_config.inference_mode = False
    peft_config.trainable_token_indices = None  # `added_tokens.py` takes the place of PEFT's wrapper.
    peft_config.modules_to_save = adapter.saved_modules or None
    if not _is_multimodal(model):
        return peft_config

    # An adapter of the text-only model names its modules without the prefix that they have in the multimodal one.
    lora_a_keys = [key for key in adapter.shapes if key.endswith(_LORA_A_SUFFIX)]
    saved_names = [key.removeprefix(PEFT_PREFIX).removesuffix(_LORA_A_SUFFIX) for key in lora_a_keys]
    full_names = [with_wrapper_prefix(name, model) for name in saved_names]
    if full_names != saved_names and not peft_config.target_parameters:
        # With full names, loading the export as a text-only model fails, rather than leaving the adapter out.
        peft_config.target_modules = set(full_names)
        peft_config.layers_to_transform = None
        peft_config.layers_pattern = None
        peft_config.modules_to_save = [with_wrapper_prefix(name, model) for name in adapter.saved_modules] or None
    return peft_config


def _resolve_target_modules(model: Any, lora: LoraSettings) -> list[str]:
    """Return the full names of the linear modules that `lora.target_modules` asks for."""
    linear_names = list(layer_linears(model))
    dense = [name for name in linear_names if not is_routed_expert(name)]
    routed = [name for name in linear_names if is_routed_expert(name)]
    has_experts = bool(routed or fused_experts(model))

    # The keywords that stand for many modules. `all-linear` lists all q_proj modules, then all k_proj, and so on.
    keywords: dict[str, list[str]] = {_ALL_LINEAR: []}
    refused = {last_name for last_name in _distinct_last_names(dense) if _peft_refuses(model, last_name)}
    for last_name in _distinct_last_names([name for name in dense if _last_name(name) not in refused]):
        keywords[_ALL_LINEAR] += [name for name in dense if name.endswith(f".{last_name}")]
    if has_experts:
        keywords[EXPERTS] = routed

    regex = lora.target_pattern()
    requests = [regex.pattern] if regex else lora.target_names()
    targets: list[str] = []
    for request in requests:
        if request in keywords:
            targets += keywords[request]
            continue
        pattern = regex or re.compile(rf"(.*\.)?{re.escape(request)}")
        matches = [name for name in dense if pattern.fullmatch(name)]
        if not matches:
            raise _unknown_target_error(model, request, dense, has_experts)
        if refused_matches := sorted(refused.intersection(map(_last_name, matches))):
            raise UserError(
                f"lora.target_modules has {request}, but PEFT can neither add nor load an adapter on "
                f"{refused_matches[0]} in a model of the type {model.config.model_type}.",
                f"Leave {refused_matches[0]} out, as {_ALL_LINEAR} does.",
            )
        targets += matches
    return list(dict.fromkeys(targets))


def _peft_refuses(model: Any, last_name: str) -> bool:
    """Whether PEFT refuses adapters on the modules of this name, as it does for `out_proj` in some Mamba models."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, last_name)
    except ValueError:
        return True
    return False


def _unknown_target_error(model: Any, request: str, dense: list[str], has_experts: bool) -> UserError:
    choices = _distinct_last_names(dense)
    where = ""
    if has_experts:
        choices.append(EXPERTS)
        where = " (not counting routers and routed experts)"
    embeddings = embedding_module_names(model)
    pronoun = "them" if len(embeddings) > 1 else "it"
    problem = f"lora.target_modules has {request}, which matches no linear module in the model's layers{where}."
    hint = f"Choose from {', '.join(choices)}. "
    hint += f"To train {' or '.join(embeddings)}, list {pronoun} in lora.modules_to_save."
    return UserError(problem + suggest(request, choices), hint)


def _target_modules_for_peft(model: Any, lora: LoraSettings, targets: list[str]) -> str | list[str]:
    """Return a `target_modules` by which PEFT matches exactly `targets`, with short names where those are enough."""
    # With fused experts PEFT widens a pattern to all layers, and reads a bare gate_proj or down_proj as the experts'.
    if fused_experts(model):
        return targets

    short_names: list[str] = []
    for request in lora.target_names():
        short_names += _distinct_last_names(targets) if request == _ALL_LINEAR else [request]
    suffixes = tuple(f".{name}" for name in short_names)
    matches = {name for name, _ in model.named_modules() if name.endswith(suffixes)}
    # A multimodal model's vision tower, which we have removed by now, has a q_proj too.
    if matches == set(targets) and not _is_multimodal(model):
        return short_names
    return "|".join(re.escape(name) for name in targets)


def _check_modules_to_save(model: Any, requests: list[str]) -> None:
    """Refuse an entry of `lora.modules_to_save` that matches no module with weights, or two nested modules."""
    with_weights = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    for request in requests:
        if not any(name.endswith(request) for name in with_weights):
            choices = _distinct_last_names(with_weights)
            suggestion = suggest(request, choices)
            problem = f"lora.modules_to_save has {request}, which matches no module that has weights.{suggestion}"
            raise UserError(problem, f"Choose from {', '.join(choices)}.")
        matches = {name for name, _ in model.named_modules() if name.endswith(request)}
        if nested := sorted(name for name in matches if name.rpartition(".")[0] in matches):
            problem = f"lora.modules_to_save has {request}, which matches both {nested[0]} and the module around it."
            raise UserError(problem, f"Name only the inner module, as {'.'.join(nested[0].split('.')[-2:])}.")


def _is_multimodal(model: Any) -> bool:
    return model.config.get_text_config() is not model.config


def _last_name(module_name: str) -> str:
    """Return the last part of a module's name, such as q_proj."""
    return module_name.rpartition(".")[2]


def _distinct_last_names(module_names: list[str]) -> list[str]:
    return list(dict.fromkeys(_last_name(name) for name in module_names))
