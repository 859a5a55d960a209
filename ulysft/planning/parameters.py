"""Counts a model's parameters without its weights."""

from typing import NamedTuple, Self

import torch
from torch import nn

from ulysft.config import Config
from ulysft.model.added_tokens import ROWS
from ulysft.model.forward.decoder import lowest_trained
from ulysft.model.hf.loading import empty_model, model_config, model_spec_of
from ulysft.model.hf.quantization import quantized_matrices
from ulysft.model.submodules import Submodules, is_experts
from ulysft.model.tracing.layer_spec import Routing
from ulysft.pretrained.model_config import Pretrained


class LayerCounts(NamedTuple):
    total: int
    trained: int
    quantized: int
    active: float  # those that one token meets: of routed experts, only the chosen ones
    active_trained: float

    def elements(self, dtype: torch.dtype) -> int:
        """As ZeRO counts them: 4-bit weights are packed into elements of `dtype`."""
        return self.total - self.quantized + self.quantized // (2 * dtype.itemsize)


class ParameterCounts(NamedTuple):
    total: int
    trained: int
    layers: tuple[LayerCounts, ...]
    largest_quantized: int  # matrix
    embedding: int  # the largest weight outside the layers
    embedding_trained: bool
    lowest: int  # the layers below it have no backward pass

    @classmethod
    def of(cls, config: Config, pretrained: Pretrained) -> Self:
        model_spec = model_spec_of(config, pretrained)
        model = empty_model(config, model_config(config, pretrained), torch.float32, pretrained)
        parts, everything = Submodules.of(model), list(model.parameters())
        quantized = set(quantized_matrices(model) if config.model.load_in_4bit else [])
        rows = {one for name, one in model.named_parameters() if name.endswith(ROWS)}
        ends = [one for one in set(everything) - set(parts.layers.parameters()) - rows if one.dim() > 1]
        if not parts.has_logits:
            ends = list(set(ends) - set(parts.top.score.parameters()))

        def counts(layer: nn.Module, routing: Routing | None) -> LayerCounts:
            weights = list(layer.parameters())
            routed = {one for module in filter(is_experts, layer.modules()) for one in module.parameters()}
            share = routing.active / routing.experts if routing else 1
            active = [(one.numel() * (share if one in routed else 1), one.requires_grad) for one in weights]
            return LayerCounts(
                total=sum(one.numel() for one in weights),
                trained=sum(one.numel() for one in weights if one.requires_grad),
                quantized=sum(one.numel() for one in weights if one in quantized),
                active=sum(size for size, _ in active),
                active_trained=sum(size for size, trained in active if trained),
            )

        return cls(
            total=sum(one.numel() for one in everything),
            trained=sum(one.numel() for one in everything if one.requires_grad),
            layers=tuple(
                counts(layer, kind.routing) for layer, kind in zip(parts.layers, model_spec.layers, strict=True)
            ),
            largest_quantized=max((one.numel() for one in quantized), default=0),
            embedding=max(one.numel() for one in ends),
            embedding_trained=any(one.requires_grad for one in ends),
            lowest=lowest_trained(parts, model_spec, range(len(model_spec.layers))),
        )

    @property
    def active(self) -> int:
        return self.total - round(sum(layer.total - layer.active for layer in self.layers))

    def layer_elements(self, dtype: torch.dtype) -> int:
        """Of the largest."""
        return max(layer.elements(dtype) for layer in self.layers)
