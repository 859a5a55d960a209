"""The Transformers class that is trained, and a model of it that has no weights."""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn

from ulysft.errors import Unsupported


def model_class(config: Any, head: str = "lm_head") -> Any:
    """A multimodal checkpoint keeps its own class, so that the weights keep the names that servers know."""
    import transformers

    if head == "score":
        scorers, kind = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, config.__class__
        return scorers[kind] if kind in scorers else _scorer(model_class(config), kind)
    whole = [transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING] * (config.get_text_config() is not config)
    for mapping in (*whole, transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        if type(config) in mapping:
            return mapping[type(config)]
    raise Unsupported("Transformers has no causal language model of this type")


@cache
def _scorer(language_model: Any, config_class: Any) -> type:
    """The class that Transformers would have for a score head, if it had one."""
    from transformers.modeling_layers import GenericForSequenceClassification

    base = next(one for one in language_model.__mro__ if one.__name__.endswith("PreTrainedModel"))
    name = f"{config_class.__name__.removesuffix('Config')}ForSequenceClassification"
    # Of a class from another module Transformers would not rename the checkpoint's keys, nor group the experts.
    own = {"__module__": base.__module__, "config_class": config_class, "base_model_prefix": base.base_model_prefix}
    return type(name, (GenericForSequenceClassification, base), own)


def skeleton(config: Any, dtype: torch.dtype, head: str = "lm_head") -> Any:
    """On the meta device, without towers or adapters."""
    with torch.device("meta"):
        return text_only(model_class(config, head)._from_config(copy.deepcopy(config), dtype=dtype)).train()


def text_only(model: Any) -> Any:
    """A multimodal model's towers are never run. The export takes them from the original files."""
    if model.config.get_text_config() is not model.config:
        decoder = model.get_decoder()
        for name, child in list(model.base_model.named_children()):
            if model.base_model is not decoder and decoder not in nn.Module.modules(child):
                delattr(model.base_model, name)
    return model
