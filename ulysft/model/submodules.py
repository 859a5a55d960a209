"""Finds the parts of a Transformers model, with or without PEFT around it."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn

from ulysft.errors import UnsupportedModelError


class Submodules(NamedTuple):
    """The parts of a causal language model, or of a model with a score head."""

    hf_model: Any  # The Transformers model, without PEFT's wrapper.
    decoder: Any  # The language model without its head.
    layers_name: str  # The decoder's attribute that holds its layers.
    head: Any  # The module that owns the output weight.

    @classmethod
    def of(cls, model: Any) -> Self:
        """Find the parts of `model`, or raise `UnsupportedModelError` if it has no stack of layers."""
        hf_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        decoder = hf_model.get_decoder()
        if decoder is hf_model or hasattr(decoder, "lm_head"):  # Llama 4 gives a causal language model as its decoder.
            decoder = getattr(decoder, "model", decoder)

        # The layers are assumed to be the list that holds the most modules.
        module_counts = {
            name: len(list(child.modules()))
            for name, child in decoder.named_children()
            if isinstance(child, nn.ModuleList) and len(child) > 0
        }
        if not module_counts:
            raise UnsupportedModelError("it is not a decoder-only model with a single stack of layers")
        layers_name = max(module_counts, key=lambda name: module_counts[name])

        head = hf_model.score if hasattr(hf_model, "score") else hf_model.get_output_embeddings()
        return cls(hf_model, decoder, layers_name, active_copy(head))

    @property
    def layers(self) -> Any:
        return getattr(self.decoder, self.layers_name)

    @property
    def has_logits(self) -> bool:
        """Whether the head is an LM head, and not a score head."""
        return not hasattr(self.hf_model, "score")


def active_copy(module: Any) -> Any:
    """Return the copy that PEFT trains and runs if `module` is one of its `modules_to_save`, and else the module."""
    return module.modules_to_save["default"] if hasattr(module, "modules_to_save") else module


def is_experts(module: nn.Module) -> bool:
    """Whether the module holds routed experts as grouped kernels take them, in [experts, ...] weights."""
    return has_experts_interface(module) or is_dense_experts(module)


def has_experts_interface(module: nn.Module) -> bool:
    """Whether the module holds routed experts whose kernel Transformers lets the config choose."""
    return hasattr(type(module), "_apply_gate") and hasattr(module, "is_transposed")


def is_dense_experts(module: nn.Module) -> bool:
    """Whether the module holds experts that take no routing, because Transformers gives all tokens to each of them."""
    has_only_the_matrices = set(module._parameters) == {"gate_up_proj", "down_proj"}
    if not has_only_the_matrices and "packed_experts" not in vars(module):
        return False
    return list(inspect.signature(type(module).forward).parameters) == ["self", "hidden_states"]


def expert_matrix_names(experts: nn.Module) -> tuple[str, str]:
    """Return the names of an experts module's two [experts, ...] weights, in the order in which they are applied."""
    return "gate_up_proj" if getattr(experts, "has_gate", True) else "up_proj", "down_proj"


def has_transposed_matrices(experts: Any) -> bool:
    """Whether an experts module holds its weights as [experts, inputs, outputs]."""
    return is_dense_experts(experts) or experts.is_transposed


class ExpertsCall(NamedTuple):
    """The arguments of an experts module."""

    x: Tensor  # [tokens, width]
    chosen: Tensor  # [tokens, top k]: the experts of each token.
    scores: Tensor  # [tokens, top k]: the router's weights for those experts.

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Self:
        """Find the three in a call. Models differ in the names that they give them."""
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        x, scores = (tensor for tensor in tensors if tensor.is_floating_point())
        (chosen,) = (tensor for tensor in tensors if not tensor.is_floating_point())
        return cls(x, chosen, scores)


def trainable_parameters(module: nn.Module) -> list[nn.Parameter]:
    """Return the module's parameters that require a gradient."""
    return [parameter for parameter in module.parameters() if parameter.requires_grad]
