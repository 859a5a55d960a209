"""Counts a model's parameters without its weights."""

from typing import NamedTuple, Self

import torch

from ulysft.config import Config
from ulysft.model.decoder import Parts
from ulysft.model.loading import empty_model
from ulysft.model.parity import with_layers
from ulysft.pretrained import Pretrained


class ParameterCounts(NamedTuple):
    total: int
    trained: int
    layer: int
    layer_trained: int
    layer_quantized: int
    largest_matrix: int  # of a layer
    embedding: int
    embedding_trained: bool

    @classmethod
    def of(cls, config: Config, pretrained: Pretrained) -> Self:
        model = empty_model(config, with_layers(pretrained.text, pretrained.text.num_hidden_layers), torch.float32)
        parts = Parts.of(model)
        everything, layer = list(model.parameters()), list(parts.decoder.layers[-1].parameters())
        ends = [*parts.decoder.embed_tokens.parameters(), *(parts.head.parameters() if parts.has_logits else [])]
        frozen = [one for one in layer if one.dim() == 2 and not one.requires_grad]
        return cls(
            total=sum(one.numel() for one in everything),
            trained=sum(one.numel() for one in everything if one.requires_grad),
            layer=sum(one.numel() for one in layer),
            layer_trained=sum(one.numel() for one in layer if one.requires_grad),
            layer_quantized=sum(one.numel() for one in frozen) if config.model.load_in_4bit else 0,
            largest_matrix=max(one.numel() for one in layer),
            embedding=ends[0].numel(),
            embedding_trained=any(one.requires_grad for one in ends),
        )

    def layer_elements(self, dtype: torch.dtype) -> int:
        """As ZeRO counts them: 4-bit weights are packed into elements of `dtype`."""
        return self.layer - self.layer_quantized + self.layer_quantized // (2 * dtype.itemsize)
