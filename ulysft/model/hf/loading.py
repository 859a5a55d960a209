"""From the settings to a Transformers model with its adapters. Under ZeRO-3, `partition.py` is at work meanwhile."""

import copy
import math
from functools import partial
from typing import Any

import torch
from torch import nn

from ulysft.config import Config
from ulysft.errors import UserError
from ulysft.log import logger
from ulysft.model.added_tokens import grow
from ulysft.model.hf.dequantize import DEQUANTIZED, dequantized, stored_quantization
from ulysft.model.hf.freezing import freeze
from ulysft.model.hf.quantization import keep_trainable_layout, quantization, skipped_modules, unquantized_experts
from ulysft.model.hf.unused_weights import refuse_unused_weights
from ulysft.model.lora.adapters import add_lora
from ulysft.model.parity_check import check_parity
from ulysft.model.skeleton import model_class, skeleton, text_only
from ulysft.model.submodules import Submodules
from ulysft.model.tracing.model_spec import ModelSpec, check_precision, refusing, trace_model
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.weights import weight_files

__all__ = ["DEQUANTIZED", "add_lora", "check_loadable", "choose_dtype", "empty_model", "load_model", "model_config"]


def choose_dtype(config: Config, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    precision = config.train.precision
    return torch.bfloat16 if precision == "bf16" or (precision == "auto" and native) else torch.float32


def model_config(config: Config, pretrained: Pretrained) -> Any:
    """The Transformers config of the model that is trained."""
    result = _language_model(config, pretrained)
    if config.get_task().head == "score":
        result.num_labels = 1
    return result


def _language_model(config: Config, pretrained: Pretrained) -> Any:
    result = copy.deepcopy(pretrained.text if config.model.init == "random" else pretrained.config)
    for section in (result, result.get_text_config()):
        vars(section).pop("quantization_config", None)
    return result


def model_spec_of(config: Config, pretrained: Pretrained) -> ModelSpec:
    """Of the model that is trained."""
    with refusing(pretrained.name, pretrained.config):
        return trace_model(_language_model(config, pretrained))


def check_model(config: Config, pretrained: Pretrained, dtype: torch.dtype) -> None:
    """Refuse what cannot be loaded, or not be trained exactly. Only the config is read."""
    check_loadable(config, pretrained)
    if pretrained.adapter and not config.lora.r:
        pretrained.adapter.require_scorable()
    if config.model.freeze or pretrained.adapter or pretrained.token_ids:
        empty_model(config, model_config(config, pretrained), dtype, pretrained)
    check_parity(Pretrained(pretrained.name, _language_model(config, pretrained)))
    with refusing(pretrained.name, pretrained.config):
        check_precision(model_spec_of(config, pretrained), dtype)


def check_loadable(config: Config, pretrained: Pretrained) -> None:
    stored = stored_quantization(pretrained.config)
    if stored and config.model.init == "pretrained" and stored.get("quant_method") not in DEQUANTIZED:
        raise UserError(
            f"model.name={pretrained.name} is stored quantized ({stored.get('quant_method', 'in an unnamed form')}), "
            f"and of such models only those in {' or '.join(DEQUANTIZED)} can be trained.",
            "Name the unquantized model. For QLoRA, add model.load_in_4bit=true, which quantizes it as it loads.",
        )
    keeps_weights = config.model.init == "pretrained" and not config.began_in_format_1
    if pretrained.has_score_head and not config.get_task().has_score_head and keeps_weights:
        problem = f"{pretrained.label} is a reward model, and task={config.task} would leave out its score head."
        raise UserError(problem, "Set task=reward, or name a language model.")
    if config.get_task().head == "score":
        model = skeleton(model_config(config, pretrained), torch.float32, "score")
        if not hasattr(model, "score"):
            problem = f"task={config.task} trains a linear score head, and {type(model).__name__} has another kind."
            raise UserError(problem, "Set model.name to a model of another type.")


def load_model(config: Config, pretrained: Pretrained, dtype: torch.dtype, *, spread: bool = False) -> Any:
    """With `spread`, its layers are shared out over this process's GPUs."""
    check_loadable(config, pretrained)
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")
    torch.manual_seed(config.train.seed)
    make = _random_weights if config.model.init == "random" else partial(_read_weights, spread=spread)
    model = make(config, pretrained, dtype, device)
    for parameter in model.parameters():  # Transformers keeps some routers in float32, and ZeRO wants one type
        if parameter.is_floating_point() and parameter.dtype != dtype:
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and config.get_task().has_reference:  # its noise would count as reward
            module.p = 0.0
    freeze(model, config.model)
    torch.manual_seed(config.train.seed)  # the adapters are not to depend on what loading has drawn
    return add_lora(model, config, dtype, pretrained).train()


def empty_model(config: Config, transformers_config: Any, dtype: torch.dtype, start: Pretrained | None = None) -> Any:
    """The model's structure, adapters included, with no weights read."""
    with torch.device("meta"):
        kind = model_class(transformers_config, config.get_task().head)
        model = text_only(kind._from_config(copy.deepcopy(transformers_config), dtype=dtype))
        freeze(model, config.model)
        return add_lora(model, config, dtype, start).train()


def _read_weights(
    config: Config, pretrained: Pretrained, dtype: torch.dtype, device: torch.device, spread: bool
) -> Any:
    from transformers.utils import logging

    described, head = model_config(config, pretrained), config.get_task().head
    described.get_text_config().vocab_size = pretrained.stored_vocab_size or pretrained.vocab_size
    options: dict[str, Any] = {"config": described, "dtype": dtype, "device_map": "auto" if spread else {"": device}}
    # Hub kernels would run unchecked, and each change between training and evaluation would remove our `forward`s.
    options["use_kernels"] = False
    options["revision"] = pretrained.revision
    if config.model.load_in_4bit:
        empty = skeleton(described, dtype, head)
        options["quantization_config"] = quantization(dtype, skipped_modules(empty))
        if warning := unquantized_experts(empty):
            logger.warning(warning)
    if stored := stored_quantization(pretrained.config):
        options["state_dict"] = dequantized(weight_files(pretrained.source), stored, device)
    # The download had its progress bar. This one would come from every rank.
    before = logging.set_tqdm_hook(lambda make, args, kwargs: make(*args, **kwargs | {"disable": True}))
    try:
        model, report = model_class(described, head).from_pretrained(
            None if stored else pretrained.name, output_loading_info=True, ignore_mismatched_sizes=True, **options
        )
    finally:
        logging.set_tqdm_hook(before)
    keep_trainable_layout(text_only(model))
    unread = {*report["missing_keys"]} - {"score.weight"} | {name for name, *_ in report["mismatched_keys"]}
    if missing := sorted(unread & model.state_dict().keys()):
        raise UserError(
            f"{pretrained.name} has no weights for {missing[0]}{f' and {len(missing) - 1} more' if missing[1:] else ''}"
            f"{' in the shape that its config gives' * bool(report['mismatched_keys'])}, which would start at random.",
            "Check that its config.json belongs to its weights, and to this task.",
        )
    if not config.began_in_format_1:
        refuse_unused_weights(pretrained, report["unexpected_keys"], has_score_head=head == "score")
    if pretrained.stored_vocab_size:
        grow(model, pretrained.vocab_size)
    return model


@torch.no_grad()
def _random_weights(config: Config, pretrained: Pretrained, dtype: torch.dtype, device: torch.device) -> Any:
    """Transformers' own initialization, a layer at a time, so that each is partitioned before the next is made."""
    model = skeleton(model_config(config, pretrained), dtype, config.get_task().head)
    parts = Submodules.of(model)

    def allocate(whole: nn.Module) -> list[tuple[nn.Module, str, torch.Tensor]]:
        made = []
        for module in whole.modules():
            for name, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
                if tensor.is_meta:
                    new = torch.full_like(tensor, math.nan if tensor.is_floating_point() else 0, device=device)
                    setattr(module, name, nn.Parameter(new) if isinstance(tensor, nn.Parameter) else new)
                    made.append((module, name, getattr(module, name)))
        return made

    for whole in (*parts.layers, model):
        made = allocate(whole)
        model.initialize_weights() if whole is model else whole.apply(parts.decoder._initialize_weights)
        for module, name, tensor in made:
            if tensor.isnan().any():
                problem = f"model.init=random: Transformers does not initialize {name} of {type(module).__name__}."
                raise UserError(problem, "Save a random model of it with Transformers, and name that as model.name.")
            tensor._is_hf_initialized = True  # type: ignore[attr-defined]
            setattr(module, name, tensor)  # as loading does, which is when ZeRO-3 takes it
    model.tie_weights()
    return model
