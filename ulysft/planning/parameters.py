"""Counts a model's parameters without its weights."""

from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from ulysft.config import Config
from ulysft.model.added_tokens import ADDED_ROWS_NAME
from ulysft.model.forward.decoder import find_lowest_trained_layer
from ulysft.model.forward.float8 import float8_linears
from ulysft.model.hf.expert_loading import can_pack_experts, format_of_experts
from ulysft.model.hf.loading import empty_model, model_config, model_spec_of
from ulysft.model.hf.quantization import quantized_matrices
from ulysft.model.projections import float32_router_names, fused_experts, is_routed_expert
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules, is_experts
from ulysft.model.tracing.layer_spec import Routing
from ulysft.model.weight_formats import WeightFormat
from ulysft.pretrained.model_config import Pretrained


class LayerCounts(NamedTuple):
    """The numbers of parameters in one decoder layer."""

    total: int
    trained: int
    quantized: int
    active: float  # Those that one token passes through. Of routed experts, only the chosen ones count.
    active_trained: float
    packed: int  # The weights of frozen experts, which are held outside ZeRO.
    in_fp8: int  # The weights of the linear modules that run in FP8.

    def elements(self, dtype: torch.dtype) -> int:
        """Return the layer's size as ZeRO counts it, with 4-bit weights packed into elements of `dtype`."""
        return self.total - self.packed - self.quantized + self.quantized // (2 * dtype.itemsize)


class ParameterCounts(NamedTuple):
    """The numbers of parameters in a model, with its adapters."""

    total: int
    trained: int
    layers: tuple[LayerCounts, ...]
    largest_quantized: int  # The size of the largest 4-bit matrix.
    embedding: int  # The size of the largest matrix outside the layers.
    embedding_trained: bool  # Whether any matrix outside the layers is trained.
    lowest_trained_layer: int  # The index of the lowest layer that has a backward pass.
    expert_format: WeightFormat | None  # That of the routed experts, if they are packed.
    float32_routers: int  # The routers' weights that a bf16 run holds in float32, in full on every rank.
    adapted_modules: tuple[str, ...]  # The last names of the linear modules that have LoRA adapters.
    adapts_experts: bool

    @classmethod
    def of(cls, config: Config, pretrained: Pretrained, *, trains: bool = True) -> Self:
        """Count the model that these settings train or evaluate, by building it on the meta device."""
        model_spec = model_spec_of(config, pretrained)
        model = empty_model(config, model_config(config, pretrained), torch.float32, pretrained)
        submodules = Submodules.of(model)
        quantized: set[Tensor] = set(quantized_matrices(model)) if config.model.load_in_4bit else set()
        packs_experts = can_pack_experts(model, model_spec, config.model, trains=trains)
        packed: set[Tensor] = set(fused_experts(model).values()) if packs_experts else set()
        in_fp8: set[Tensor] = set()
        if config.train.precision == "fp8":
            in_fp8 = {module.weight for module in float8_linears(model)} - quantized
        adapted = {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
        linear_names = [name for name, module in adapted.items() if not hasattr(module, "parameter_name")]
        embeddings = _embedding_matrices(model, submodules)
        layers = tuple(
            _count_layer(layer, layer_spec.routing, quantized, packed, in_fp8)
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
            expert_format=format_of_experts(config.model, pretrained.config) if packs_experts else None,
            float32_routers=_count_float32_routers(config, pretrained) if model_spec.routings else 0,
            adapted_modules=tuple(dict.fromkeys(name.rpartition(".")[2] for name in linear_names)),
            adapts_experts=len(linear_names) < len(adapted) or any(map(is_routed_expert, linear_names)),
        )

    @property
    def active(self) -> int:
        """The number of parameters without the routed experts that a token does not choose."""
        return self.total - round(sum(layer.total - layer.active for layer in self.layers))

    @property
    def quantized(self) -> int:
        return sum(layer.quantized for layer in self.layers)

    @property
    def packed(self) -> int:
        return sum(layer.packed for layer in self.layers)

    def packed_bytes(self, dtype: torch.dtype, count: int | None = None) -> int:
        """Return the size of all the packed experts with their scales, or of `count` of their weights."""
        if self.expert_format is None:
            return 0
        return round((self.packed if count is None else count) * self.expert_format.bytes_per_weight(dtype))

    def weight_bytes(self, dtype: torch.dtype) -> int:
        """Return the size of the weights that ZeRO holds, which are all but the packed experts."""
        return (self.total - self.packed - self.quantized) * dtype.itemsize + self.quantized // 2

    def layer_elements(self, dtype: torch.dtype) -> int:
        """Return the size of the largest layer, as ZeRO counts it."""
        return max(layer.elements(dtype) for layer in self.layers)


def _count(weights: Iterable[Tensor]) -> int:
    return sum(weight.numel() for weight in weights)


def _count_float32_routers(config: Config, pretrained: Pretrained) -> int:
    model = skeleton(model_config(config, pretrained), torch.float32, config.get_task().head)
    return _count(map(model.get_parameter, float32_router_names(model)))


def _embedding_matrices(model: nn.Module, submodules: Submodules) -> list[nn.Parameter]:
    """Return the matrices outside the layers, without a score head and the rows that are trained for added tokens."""
    excluded = set(submodules.layers.parameters())
    excluded.update(weight for name, weight in model.named_parameters() if name.endswith(ADDED_ROWS_NAME))
    if not submodules.has_logits:
        excluded.update(submodules.hf_model.score.parameters())
    return [weight for weight in model.parameters() if weight.dim() > 1 and weight not in excluded]


def _count_layer(
    layer: nn.Module, routing: Routing | None, quantized: set[Tensor], packed: set[Tensor], in_fp8: set[Tensor]
) -> LayerCounts:
    weights = list(layer.parameters())
    trained = [weight for weight in weights if weight.requires_grad]
    expert_weights: set[Tensor] = set()
    for module in layer.modules():
        if is_experts(module) or hasattr(module, "parameter_name"):  # The second is PEFT's adapter around experts.
            expert_weights.update(module.parameters())
    chosen_share = routing.active / routing.experts if routing else 1

    def active_size(weight: Tensor) -> float:
        return weight.numel() * chosen_share if weight in expert_weights else weight.numel()

    return LayerCounts(
        total=_count(weights),
        trained=_count(trained),
        quantized=_count(weight for weight in weights if weight in quantized),
        active=sum(map(active_size, weights)),
        active_trained=sum(map(active_size, trained)),
        packed=_count(weight for weight in weights if weight in packed),
        in_fp8=_count(weight for weight in weights if weight in in_fp8),
    )
