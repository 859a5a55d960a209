"""Chooses the Transformers class that is trained, and builds a skeleton of it: a model on the meta device."""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn

from ulysft.errors import UnsupportedModelError
from ulysft.model.patching import replace_forwards


def model_class(config: Any, head: str = "lm_head") -> Any:
    """Return the Transformers class for a config, with an `lm_head` or a `score` head.

    A multimodal checkpoint keeps its multimodal class, so that the weights keep the names that inference servers know.
    """
    import transformers

    config_class: Any = type(config)
    if head == "score":
        classifiers = transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
        if config_class in classifiers:
            return classifiers[config_class]
        return _make_classifier_class(model_class(config), config_class)
    if is_multimodal(config) and config_class in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[config_class]
    if config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[config_class]
    raise UnsupportedModelError("Transformers has no causal language model of this type")


@cache
def _make_classifier_class(language_model_class: Any, config_class: Any) -> type:
    """Define the `...ForSequenceClassification` class for a model type that Transformers has none for."""
    from transformers import MODEL_MAPPING
    from transformers.modeling_layers import GenericForSequenceClassification

    base = next(cls for cls in language_model_class.__mro__ if cls.__name__.endswith("PreTrainedModel"))
    name = f"{config_class.__name__.removesuffix('Config')}ForSequenceClassification"
    attributes = {
        # For a class from a different module, Transformers would not rename the checkpoint's keys or stack the experts.
        "__module__": base.__module__,
        "config_class": config_class,
        "base_model_prefix": base.base_model_prefix or "model",
    }
    if MODEL_MAPPING.get(config_class, None) is language_model_class:
        return type(name, (_ClassifierOfLanguageModel, GenericForSequenceClassification, base), attributes)
    return type(name, (GenericForSequenceClassification, base), attributes)


class _ClassifierOfLanguageModel:
    """Adapts a classifier to a type for which `AutoModel` gives a model with an LM head, as for multimodal Llama 4."""

    def post_init(self: Any) -> None:
        causal_lm = self.base_model.get_decoder()
        causal_lm.lm_head = None
        replace_forwards([(self.base_model, causal_lm.model.__call__)])
        super().post_init()  # type: ignore[misc]


def skeleton(config: Any, dtype: torch.dtype, head: str = "lm_head") -> Any:
    """Build the model on the meta device, in training mode, without adapters or vision and audio towers."""
    with torch.device("meta"):
        model = model_class(config, head)._from_config(copy_without_named_kernels(config), dtype=dtype)
        return text_only(model).train()


def copy_without_named_kernels(config: Any) -> Any:
    """Copy a Transformers config, without any attention implementation that is not Transformers' own.

    A config.json may name a kernel repository on the hub, whose code Transformers would download and import. A model
    that soft-caps its attention scores gets eager attention, because SDPA ignores or refuses the cap.
    """
    config = copy.deepcopy(config)
    sections = [config]
    while sections:
        section = sections.pop()
        if getattr(section, "attn_logit_softcapping", None):
            section._attn_implementation_internal = "eager"
        elif section._attn_implementation not in ("eager", "sdpa"):
            section._attn_implementation_internal = None
        sections += filter(None, (getattr(section, name, None) for name in section.sub_configs))
    return config


def text_only(model: Any) -> Any:
    """Remove a multimodal model's vision and audio towers in place, and return the model.

    Training never runs them, and the export takes them from the original files.
    """
    if not is_multimodal(model.config):
        return model
    decoder = model.get_decoder()
    if model.base_model is decoder:
        return model
    for name, child in list(model.base_model.named_children()):
        if decoder not in nn.Module.modules(child):
            delattr(model.base_model, name)
    return model


def is_multimodal(config: Any) -> bool:
    """Whether a Transformers config wraps a separate config for its language model."""
    return config.get_text_config() is not config
