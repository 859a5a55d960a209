"""Counts a model's parameters without its weights."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ulysft.config import Config
from ulysft.model.added_tokens import ADDED_ROWS_NAME
from ulysft.model.forward.decoder import find_lowest_trained_layer
from ulysft.model.hf.loading import empty_model, model_config, model_spec_of
from ulysft.model.hf.quantization import quantized_matrices
from ulysft.model.submodules import Submodules, is_experts
from ulysft.model.tracing.layer_spec import Routing
from ulysft.pretrained.model_config import Pretrained


class LayerCounts(NamedTuple):
    """The numbers of parameters in one decoder layer."""

    total: int
    trained: int
    quantized: int
    active: float  # Those that one token passes through. Of routed experts, only the chosen ones count.
    active_trained: float

    def elements(self, dtype: torch.dtype) -> int:
        """Return the layer's size as ZeRO counts it, with 4-bit weights packed into elements of `dtype`."""
        return self.total - self.quantized + self.quantized // (2 * dtype.itemsize)


class ParameterCounts(NamedTuple):
    """The numbers of parameters in a model, with its adapters."""

    total: int
    trained: int
    layers: tuple[LayerCounts, ...]
    largest_quantized: int  # The size of the largest 4-bit matrix.
    embedding: int  # The size of the largest matrix outside the layers.
    embedding_trained: bool  # Whether any matrix outside the layers is trained.
    lowest_trained_layer: int  # The index of the lowest layer that has a backward pass.

    @classmethod
    def of(cls, config: Config, pretrained: Pretrained) -> Self:
        """Count the model that these settings train, by building it on the meta device."""
        model_spec = model_spec_of(config, pretrained)
        model = empty_model(config, model_config(config, pretrained), torch.float32, pretrained)
        submodules = Submodules.of(model)
        quantized: set[Tensor] = set(quantized_matrices(model)) if config.model.load_in_4bit else set()
        embeddings = _embedding_matrices(model, submodules)
        layers = tuple(
            _count_layer(layer, layer_spec.routing, quantized)
            for layer, layer_spec in zip(submodules.layers, model_spec.layers, strict=True)
        )
        return cls(
            total=_count(model.parameters()),
            trained=_count(weight for weight in model.parameters() if weight.requires_grad),
            layers=layers,
            largest_quantized=max((matrix.numel() for matrix in quantized), default=0),
            embedding=max(matrix.numel() for matrix in embeddings),
            embedding_trained=any(matrix.requires_grad for matrix in embeddings),
            lowest_trained_layer=find_lowest_trained_layer(submodules, model_spec, range(len(model_spec.layers))),
        )

    @property
    def active(self) -> int:
        """The number of parameters without the routed experts that a token does not choose."""
        return self.total - round(sum(layer.total - layer.active for layer in self.layers))

    @property
    def quantized(self) -> int:
        return sum(layer.quantized for layer in self.layers)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of all the weights. Two 4-bit weights share a byte."""
        return (self.total - self.quantized) * dtype.itemsize + self.quantized // 2

    def layer_elements(self, dtype: torch.dtype) -> int:
        """Return the size of the largest layer, as ZeRO counts it."""
        return max(layer.elements(dtype) for layer in self.layers)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _embedding_matrices(model: nn.Module, submodules: Submodules) -> list[nn.Parameter]:
    """Return the matrices outside the layers, without a score head and the rows that are trained for added tokens."""
    excluded = set(submodules.layers.parameters())
    excluded.update(weight for name, weight in model.named_parameters() if name.endswith(ADDED_ROWS_NAME))
    if not submodules.has_logits:
        excluded.update(submodules.hf_model.score.parameters())
    return [weight for weight in model.parameters() if weight.dim() > 1 and weight not in excluded]


def _count_layer(layer: nn.Module, routing: Routing | None, quantized: set[Tensor]) -> LayerCounts:
    weights = list(layer.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    expert_weights: set[Tensor] = set()
    for experts in filter(is_experts, layer.modules()):
        expert_weights.update(experts.parameters())
    chosen_share = routing.active / routing.experts if routing else 1

    def active_size(weight: Tensor) -> float:
        return weight.numel() * chosen_share if weight in expert_weights else weight.numel()

    return LayerCounts(
        total=_count(weights),
        trained=_count(trained),
        quantized=_count(weight for weight in weights if weight in quantized),
        active=sum(map(active_size, weights)),
        active_trained=sum(map(active_size, trained)),
    )
