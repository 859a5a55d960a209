"""Loads frozen routed experts straight from the checkpoint into `PackedExperts`, without expanding them.

Transformers loads the rest of the model, and never sees the experts' matrices. Each rank then reads only the experts
that reach into its own shards, so the ranks of a job read the experts about once between them.
"""

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from ulysft.config.schema import ModelSettings
from ulysft.log import logger
from ulysft.model.experts.packed import Field, MatrixPart, PackedExperts, Placement
from ulysft.model.hf.base_weights import BaseWeights
from ulysft.model.hf.state_dict_adapter import StateDictAdapter, WeightGroup, keys_of
from ulysft.model.hf.stored_quantization import stored_format
from ulysft.model.projections import fused_experts
from ulysft.model.submodules import expert_matrix_names, is_experts
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.model.weight_formats import BlockFp8, Nf4, Unquantized, WeightFormat


def can_pack_experts(model: Any, model_spec: ModelSpec, settings: ModelSettings, *, trains: bool) -> bool:
    """Whether a model, which has its adapters and may be on the meta device, keeps its routed experts packed.

    That needs all of them to be frozen, to come from files, and to run in slices.
    """
    routings = model_spec.routings
    if not routings or not all(routing.cut for routing in routings) or settings.init == "random":
        return False
    matrices = fused_experts(model)
    is_trained = trains and any(matrix.requires_grad for matrix in matrices.values())
    return not is_trained and not any(".modules_to_save." in name for name in matrices)


def format_of_experts(settings: ModelSettings, hf_config: Any) -> WeightFormat:
    """Return the format in which packed experts are held, as far as the settings and the model's config tell."""
    stored = stored_format(hf_config) or Unquantized()
    has_more_than_4_bits = isinstance(stored, Unquantized | BlockFp8)
    return Nf4() if settings.wants_4bit_experts and has_more_than_4_bits else stored


class _MatrixSource(NamedTuple):
    """Where one [experts, ...] parameter comes from."""

    parts: Sequence[MatrixPart]
    read_fields: Callable[[int], Sequence[Tensor]]  # Given an expert, it reads the fields of all parts in turn.


class ExpertLoader:
    """Finds the stored tensors of a model's experts, and packs them. `skeleton` is that model on the meta device."""

    def __init__(
        self, skeleton: Any, weights: BaseWeights, weight_format: WeightFormat, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._weights = weights
        self._format = weight_format
        self._device = device
        self._dtype = dtype
        self._adapter = StateDictAdapter(skeleton, weights.entries)
        self._shapes = {name: list(matrix.shape) for name, matrix in fused_experts(skeleton).items()}
        self._groups = {group.name: group for group in self._adapter.groups if group.name in self._shapes}
        self._classes = {type(module) for module in skeleton.modules() if is_experts(module)}

    @property
    def stored_keys(self) -> set[str]:
        """The keys, among the entries of the base's weights, that hold the experts' matrices."""
        return keys_of(self._groups.values())

    @property
    def missing_names(self) -> set[str]:
        """The model's names for the experts' matrices that the files lack, or hold in another shape."""
        stored_shapes = {name: group.shapes.get(name) for name, group in self._groups.items()}
        return {name for name, shape in self._shapes.items() if stored_shapes.get(name) != shape}

    @contextlib.contextmanager
    def leaving_matrices_out(self) -> Iterator[None]:
        """Inside this context, experts modules are built with empty matrices, which take no memory.

        Transformers is told not to expect them. It would otherwise warn that it has initialized them at random.
        """
        from transformers import PreTrainedModel

        name_patterns = {f"{re.escape(name)}$" for name in self._shapes}

        def make_empty(module: nn.Module, name: str, parameter: Any) -> Any:
            if type(module) in self._classes and parameter is not None and parameter.dim() == 3:
                return nn.Parameter(parameter.new_empty(0, 0, 0))
            return None

        def allow_missing_matrices(parent: nn.Module, name: str, child: nn.Module) -> None:
            if isinstance(parent, PreTrainedModel):
                parent._keys_to_ignore_on_load_missing = name_patterns.union(
                    parent._keys_to_ignore_on_load_missing or ()
                )

        with (
            register_module_parameter_registration_hook(make_empty),
            register_module_module_registration_hook(allow_missing_matrices),
        ):
            yield

    def load_into(self, model: Any, placement: Placement) -> None:
        """Give each experts module of the loaded model its `packed_experts`, and stand-ins for its matrices."""
        held_titles: set[str] = set()
        for module_name, module in model.named_modules():
            if not is_experts(module):
                continue
            device = module.down_proj.device  # A model that is spread over several GPUs has it on that of its layer.
            sources = {name: self._source(f"{module_name}.{name}") for name in expert_matrix_names(module)}
            expert_count = self._shapes[f"{module_name}.down_proj"][0]
            parts = {name: source.parts for name, source in sources.items()}
            held_titles.update(part.format.title for source in sources.values() for part in source.parts)
            packed = PackedExperts(parts, expert_count, placement, device, self._dtype)
            for experts in packed.slices:
                packed.fill(experts, partial(_read_all_fields, list(sources.values())))
                self._weights.release_pages()
            module.packed_experts = packed
            for name in sources:
                # PEFT takes an adapter's shape, dtype and device from the parameter. This one is a single element.
                stand_in = torch.zeros((), dtype=self._dtype, device=device).expand(
                    self._shapes[f"{module_name}.{name}"]
                )
                module._parameters[name] = nn.Parameter(stand_in, requires_grad=False)
        if held_titles != {self._format.title}:
            logger.warning(
                f"Some routed experts cannot be held in {self._format.title}, because the model's files do not store "
                "them as its config says. They are held unquantized, and take more memory than was planned."
            )

    def _source(self, name: str) -> _MatrixSource:
        """Keep a matrix as it is stored if that is the wanted format. Else expand it, and quantize it for NF4."""
        group = self._groups[name]
        if not isinstance(self._format, Nf4) and (source := self._source_as_stored(group)):
            return source
        _, rows, columns = self._shapes[name]
        read_matrix = self._matrix_reader(group)
        nf4 = self._format
        if not isinstance(nf4, Nf4) or rows * columns % nf4.block_size:
            part = MatrixPart(Unquantized(), (rows, columns), [Field((rows, columns), self._dtype)])
            return _MatrixSource([part], lambda expert: [read_matrix(expert)])
        fields = [Field((rows, columns // 2), torch.uint8), Field((rows * columns // nf4.block_size,), self._dtype)]
        return _MatrixSource(
            [MatrixPart(nf4, (rows, columns), fields)],
            lambda expert: nf4.quantize(read_matrix(expert).to(self._device, self._dtype)),
        )

    def _source_as_stored(self, group: WeightGroup) -> _MatrixSource | None:
        """Return a source of the checkpoint's own quantized tensors, or None if they cannot serve as they are."""
        weights = self._weights
        if not all(key in weights.quantized for key in group.all_keys):
            return None
        if group.converter is None:  # One stored tensor holds all experts.
            weight_format, field_keys, (expert_count, rows, columns) = weights.quantized[group.all_keys[0]]
            tensors = [weights.stored(key) for key in field_keys]
            if any(tensor.shape[:1] != (expert_count,) for tensor in tensors):
                return None
            part = MatrixPart(weight_format, (rows, columns), [_field_like(tensor[0]) for tensor in tensors])
            return _MatrixSource([part], lambda expert: [weights.stored(key)[expert] for key in field_keys])
        if not group.joins_rows_of_experts:
            return None

        # For each part, this holds its weight of each expert.
        by_part = [
            [weights.quantized[key] for key in group.keys_by_pattern[pattern]]
            for pattern in group.converter.source_patterns
        ]
        if any(weight.format != first.format for first, *others in by_part for weight in others):
            return None
        parts = []
        for (weight_format, field_keys, (rows, columns)), *_ in by_part:
            fields = [_field_like(weights.stored(key)) for key in field_keys]
            parts.append(MatrixPart(weight_format, (rows, columns), fields))
        return _MatrixSource(
            parts, lambda expert: [weights.stored(key) for part in by_part for key in part[expert].field_keys]
        )

    def _matrix_reader(self, group: WeightGroup) -> Callable[[int], Tensor]:
        """Return a function that reads one expert's matrix as the model has it."""

        def read(keys: WeightGroup) -> Tensor:
            return self._adapter.load(keys, self._weights.tensor)[group.name]

        if group.joins_rows_of_experts:
            return lambda expert: read(group.select_expert(expert))[0]
        if group.converter is None and group.all_keys[0] not in self._weights.quantized:
            return lambda expert: read(group)[expert]  # The file is mapped, so only this expert is read.
        read_once = cache(partial(read, group))
        return lambda expert: read_once()[expert]


def _read_all_fields(sources: Sequence[_MatrixSource], expert: int) -> list[Tensor]:
    return [field for source in sources for field in source.read_fields(expert)]


def _field_like(tensor: Tensor) -> Field:
    return Field(tuple(tensor.shape), tensor.dtype)


def pack_without_values(
    model: nn.Module, weight_format: WeightFormat, placement: Placement, dtype: torch.dtype
) -> None:
    """Give the experts of a model on the meta device `packed_experts` of the right size, for the memory trace."""
    for module in filter(is_experts, model.modules()):
        matrices = {}
        for name in expert_matrix_names(module):
            expert_count, rows, columns = getattr(module, name).shape
            field = Field((rows, columns), dtype)
            if weight_format != Unquantized():
                field = Field((math.ceil(rows * columns * weight_format.bytes_per_weight(dtype)),), torch.uint8)
            matrices[name] = [MatrixPart(weight_format, (rows, columns), [field])]
        module.packed_experts = PackedExperts(matrices, expert_count, placement, torch.device("meta"), dtype)  # type: ignore[assignment]


def remove_stand_ins(model: nn.Module) -> None:
    """Turn the matrices of packed experts into meta tensors once PEFT has seen them, so that ZeRO finds none."""
    for module in model.modules():
        if "packed_experts" in vars(module):
            for name in expert_matrix_names(module):
                vars(module)[name] = module._parameters.pop(name).detach().to("meta")  # type: ignore[union-attr]
