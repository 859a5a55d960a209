"""Where things are in a Transformers model, with or without PEFT around it."""

from typing import Any, NamedTuple, Self

from torch import nn

from ulysft.errors import Unsupported


class Submodules(NamedTuple):
    top: Any
    decoder: Any  # the language model without its head
    layers_name: str  # in the decoder
    head: Any  # the module that owns the output weight

    @classmethod
    def of(cls, model: Any) -> Self:
        top = model.get_base_model() if hasattr(model, "peft_config") else model
        decoder = top.get_decoder()
        decoder = getattr(top, "model", top) if decoder is top else decoder
        lists = {name: child for name, child in decoder.named_children() if isinstance(child, nn.ModuleList) and child}
        if not lists:
            raise Unsupported("it is not a decoder with one stack of layers")
        name = max(lists, key=lambda name: len(list(lists[name].modules())))
        return cls(top, decoder, name, in_use(top.score if hasattr(top, "score") else top.get_output_embeddings()))

    @property
    def layers(self) -> Any:
        return getattr(self.decoder, self.layers_name)

    @property
    def has_logits(self) -> bool:
        return not hasattr(self.top, "score")


def in_use(module: Any) -> Any:
    """PEFT trains a copy of each of its `modules_to_save`."""
    return module.modules_to_save["default"] if hasattr(module, "modules_to_save") else module


def is_experts(module: nn.Module) -> bool:
    """Routed experts in the form that Transformers' grouped kernels take: each weight is [experts, ...]."""
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed")
