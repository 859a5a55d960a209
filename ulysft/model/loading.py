"""From the settings to a Transformers model with its adapters. Under ZeRO-3 it is born partitioned."""

import copy
import re
import warnings
from typing import Any

import torch
from torch import nn

from ulysft.config import Config
from ulysft.config.lora import lora_in_effect
from ulysft.config.schema import LoraSettings
from ulysft.errors import UserError, suggest
from ulysft.model.parts import Parts
from ulysft.model.quantized import keep_trainable_layout, partitioned_as_quantized, quantization
from ulysft.model.skeleton import model_class, text_only
from ulysft.pretrained import Pretrained
from ulysft.tasks import TASKS

DEQUANTIZED = ("mxfp4", "fp8")

# A task's head -> PEFT's task type, and what the model's config needs.
_HEADS = {
    "lm_head": ("CAUSAL_LM", {}),
    "score": ("SEQ_CLS", {"num_labels": 1}),
}


def choose_dtype(config: Config, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = config.train.precision
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def model_config(config: Config, pretrained: Pretrained) -> Any:
    """The Transformers config of the model that is trained."""
    result = copy.deepcopy(pretrained.text if config.model.init == "random" else pretrained.config)
    result.update(_HEADS[TASKS[config.task].head][1])
    return result


def check_loadable(config: Config, pretrained: Pretrained) -> None:
    stored = getattr(pretrained.config, "quantization_config", None)
    if stored and config.model.init == "pretrained" and stored.get("quant_method") not in DEQUANTIZED:
        problem = f"model.name={pretrained.name} is stored quantized, as {stored.get('quant_method')}."
        raise UserError(problem, "Name the unquantized model. For QLoRA, add model.load_in_4bit=true.")


def load_model(config: Config, pretrained: Pretrained, dtype: torch.dtype, adapter: str | None = None) -> Any:
    """With `adapter`, that saved one is put on instead of a new one."""
    torch.manual_seed(config.train.seed)
    if config.model.init == "random":
        described = model_config(config, pretrained)
        model = model_class(described, TASKS[config.task].head)._from_config(described, dtype=dtype)
    else:
        model = _read_weights(config, pretrained, dtype)
    model = text_only(model)
    if adapter is not None:
        from peft import PeftModel

        return PeftModel.from_pretrained(model, adapter, is_trainable=True, autocast_adapter_dtype=False).train()
    # Loading draws random numbers on some ranks only. The adapters are to be the same on any layout.
    torch.manual_seed(config.train.seed)
    return add_lora(model, config, dtype).train()


def empty_model(config: Config, transformers_config: Any, dtype: torch.dtype, device: str = "meta") -> Any:
    """The model's structure, adapters included, with no weights read."""
    with torch.device(device):
        cls = model_class(transformers_config, TASKS[config.task].head)
        model = cls._from_config(copy.deepcopy(transformers_config), dtype=dtype)
        return add_lora(text_only(model), config, dtype).train()


def add_lora(model: Any, config: Config, dtype: torch.dtype) -> Any:
    lora, head = lora_in_effect(config)[0], TASKS[config.task].head
    if not lora.r:
        return model
    from peft import LoraConfig, get_peft_model

    _check_saved_modules(model, lora.modules_to_save)
    settings = LoraConfig(
        r=lora.r,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=_targets(model, lora, head),
        modules_to_save=list(lora.modules_to_save) or None,
        task_type=_HEADS[head][0],
    )
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, settings, autocast_adapter_dtype=False)
    for parameter in model.parameters():  # ZeRO wants one type; the optimizer's copy is float32 all the same
        if parameter.requires_grad and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    return model


def _read_weights(config: Config, pretrained: Pretrained, dtype: torch.dtype) -> Any:
    from transformers.utils import logging

    options: dict[str, Any] = {"config": model_config(config, pretrained), "dtype": dtype, "output_loading_info": True}
    if config.model.load_in_4bit:
        options["quantization_config"] = quantization(dtype)
    # The download had its progress bar. This one would come from every rank.
    before = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        with partitioned_as_quantized():
            cls = model_class(pretrained.config, TASKS[config.task].head)
            model, report = cls.from_pretrained(pretrained.name, **options)
    finally:
        logging.set_tqdm_hook(before)
    keep_trainable_layout(model)
    if missing := sorted(name for name in report["missing_keys"] if name != "score.weight"):
        raise UserError(
            f"{pretrained.name} has no weights for {missing[0]}{f' and {len(missing) - 1} more' if missing[1:] else ''}"
            ", which would start at random.",
            "Check that its config.json belongs to its weights, and to this task.",
        )
    return model


def _targets(model: Any, lora: LoraSettings, head: str) -> str | list[str]:
    """`lora.target_modules` as PEFT takes it: names, or a regular expression."""
    layers = Parts.of(model).layers
    inside = {id(module) for module in layers.modules() if isinstance(module, nn.Linear)}
    names = [name for name, module in model.named_modules() if id(module) in inside]
    kinds = list(dict.fromkeys(name.rsplit(".", 1)[1] for name in names))
    asked, regex = lora.target_modules, lora.target_pattern()
    if regex is None:
        asked = [one for name in lora.target_names() for one in (kinds if name == "all-linear" else [name])]
    whole = "embed_tokens or lm_head, move them" if head == "lm_head" else "embed_tokens, move it"
    chosen = []
    for wanted in [asked] if isinstance(asked, str) else asked:
        pattern = regex or re.compile(rf"(.*\.)?{re.escape(wanted)}")
        if not (found := [name for name in names if pattern.fullmatch(name)]):
            raise UserError(
                f"lora.target_modules has {wanted}, which is no linear module of a layer.{suggest(wanted, kinds)}",
                f"Choose from {', '.join(kinds)}. To train {whole} to lora.modules_to_save.",
            )
        chosen += found
    # A vision tower has a q_proj too, and a pattern may match more than layers: spell those cases out.
    plain = isinstance(asked, list) and model.config.get_text_config() is model.config
    return asked if plain else "|".join(re.escape(name) for name in dict.fromkeys(chosen))


def _check_saved_modules(model: Any, asked: list[str]) -> None:
    owners = [name for name, module in model.named_modules() if list(module.parameters(recurse=False))]
    for wanted in asked:
        if not any(name.endswith(wanted) for name in owners):
            kinds = list(dict.fromkeys(name.rsplit(".", 1)[-1] for name in owners))
            problem = f"lora.modules_to_save has {wanted}, which is no module with a weight.{suggest(wanted, kinds)}"
            raise UserError(problem, f"Choose from {', '.join(kinds)}.")
