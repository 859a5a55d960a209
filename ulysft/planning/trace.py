"""Measures a step's activation memory at true size, by running the real schedule on the meta device."""

import contextlib
import math
import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import MicroBatch, Segment, Teacher
from ulysft.config import Config
from ulysft.config.lora import EXPERTS
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.registry import meta_kernels
from ulysft.model.experts.packed import Placement
from ulysft.model.forward.decoder import SequenceParallelModel, Targets
from ulysft.model.forward.prepare import remove_other_layers
from ulysft.model.forward.recompute import RecomputeGroups, saved_bytes_by_layer
from ulysft.model.hf.expert_loading import pack_without_values, remove_stand_ins
from ulysft.model.hf.freezing import freeze
from ulysft.model.hf.loading import model_config, model_spec_of
from ulysft.model.lora.adapters import add_lora
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity_check import made_up_batch
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules, trainable_parameters
from ulysft.model.tracing.meta_device import MetaDeviceMode
from ulysft.model.weight_formats import WeightFormat
from ulysft.pretrained.model_config import Pretrained


class StepShape(NamedTuple):
    """The micro-batch that is traced, which is assumed to be one document, and what it runs on."""

    tokens: int
    supervised: float  # The share of the tokens that have labels.
    sp: int
    dtype: torch.dtype
    gpu: bool
    expert_format: WeightFormat | None = None  # This and the placement are given if the routed experts are packed.
    expert_placement: Placement | None = None
    has_balance_loss: bool = False

    @property
    def tokens_per_rank(self) -> int:
        return math.ceil(self.tokens / self.sp)


class MetaModel(SequenceParallelModel):
    """The model on the meta device, as run by a rank with the most heads and targets, which needs the most memory.

    No tensor on the host grows with the number of tokens.
    """

    step: StepShape

    @property
    def answer(self) -> range:
        """The targets. They end just before rank 0's last token, or run on into later ranks if they are too many."""
        tokens_per_rank = self.step.tokens_per_rank
        max_count = tokens_per_rank * self.step.sp - 1
        count = max(1, min(max_count, round(self.step.tokens * self.step.supervised)))
        start = max(0, tokens_per_rank - 1 - count)
        return range(start, start + count)

    def batch(self, merges: bool = True) -> MicroBatch:
        """Return a micro-batch of one document.

        With `merges`, its last token is a second document, so that attention needs its buffers for merging blocks.
        """
        tokens = self.step.tokens_per_rank * self.step.sp
        segments = [Segment(0, tokens)]
        if merges and tokens > 1:
            segments = [Segment(0, tokens - 1), Segment(tokens - 1, 1)]
        # The batch is made for a single token. Then meta tensors replace all those that grow with the tokens.
        single_token = torch.zeros(1, dtype=torch.int64)
        batch = made_up_batch(single_token, segments, single_token)

        target_count = len(self.answer)
        per_token = single_token.new_empty((1, self.step.tokens_per_rank), device="meta")
        per_target = single_token.new_empty(target_count, device="meta")
        batch["input_ids"] = batch["position_ids"] = batch["shift_labels"] = per_token
        batch["targets"] = batch["target_examples"] = batch["target_weights"] = per_target
        batch["example_targets"] = torch.tensor([[0, 0, target_count]])
        for column in self.task.batch_columns:
            length = target_count if column.per == "token" else 1
            batch["columns"][column.name] = torch.ones(length, dtype=torch.float64)
        if self.task.has_teacher:  # The real teacher's head and hidden states are counted apart, so these are narrow.
            hidden_states = torch.empty(target_count, 1, dtype=self.dtype, device="meta")
            batch["teacher"] = Teacher(
                hidden_states, hidden_states.new_empty(self.model_spec.vocab_size, 1), None, 1, None
            )
        return batch

    def locate_targets(self, batch: MicroBatch, *, all_queries: bool = False) -> Targets:
        """Place the targets at `answer`, because the batch's meta tensors cannot say where they are."""
        local_targets = batch["targets"][: self.step.tokens_per_rank - self.answer.start]
        # The load-balancing loss itself takes little memory, but it has the last layer compute every token.
        skips_queries = self.last_layer.can_skip_queries and not self.step.has_balance_loss
        query_ranges = [self.answer] if skips_queries else None
        return Targets(query_ranges, output_rows=local_targets, labels=local_targets, count_on_earlier_ranks=0)


class _MetaModelWithFewTiles(MetaModel):
    """Runs only three tiles. They show the peak, since from the third on each needs what the one before it did."""

    def split_into_tiles(self, tile_size: int, tokens: int) -> list[slice]:
        """Return the last three tiles, which is where the targets are."""
        stops = (tokens - 2 * tile_size, tokens - tile_size, tokens)
        return [slice(max(0, stop - tile_size), stop) for stop in stops if stop > 0]


class MemoryMeter(MetaDeviceMode):
    """Counts the bytes of the meta storages that operations allocate, for as long as each of them lives."""

    def __init__(self) -> None:
        super().__init__()
        self.current = 0
        self.peak = 0

    def on_operation(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        input_storages = {id(tensor.untyped_storage()) for tensor in inputs}
        for tensor in outputs:
            if not tensor.is_meta:
                continue
            storage = tensor.untyped_storage()
            if id(storage) not in input_storages:  # A view, or the result of an in-place operation, takes no memory.
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.current += size
        self.peak = max(self.peak, self.current)


def working_bytes(config: Config, pretrained: Pretrained, memory: MemoryConfig, step: StepShape) -> int:
    """Return the peak bytes on the fullest rank's device, other than what the layers save for the backward pass.

    It includes the kernel's workspace and one layer's gradients. Of `memory.recompute`, it only matters whether any
    layer is recomputed.
    """
    layers = model_spec_of(config, pretrained).representative_layers  # Each further layer adds only what it saves.
    model = build_meta_model(config, pretrained, replace(memory, recompute=0), step, layers, _MetaModelWithFewTiles)
    if memory.recompute:
        model.recompute_groups = RecomputeGroups(recomputed=[layers[:2]], not_recomputed=layers[2:])
    batch = model.batch()
    model.reset_offloader(step.tokens_per_rank)  # The offloader's host block is allocated before the meter starts.
    with MemoryMeter() as meter, torch.enable_grad():
        loss = model(batch=batch, scale=1.0)[0]
        loss.backward()
    all_layers = range(len(model.model_spec.layers))
    peak = meter.peak + _shared_bytes(model, all_layers) - _shared_bytes(model, layers)
    if memory.offload:
        return peak
    # The last layer saves its mixer's output only at the targets. The plan counts all of it, so all is subtracted here.
    saved_sizes = saved_bytes_by_layer(model.model_spec, model.mixers, step.tokens_per_rank, step.dtype)
    return peak - model.recompute_groups.peak(saved_sizes)


def _shared_bytes(model: MetaModel, layers: Sequence[int]) -> int:
    """Return the size of the values that these layers share with each other. They stay on the device for the step."""
    by_layer = model.model_spec.allocate_shared_values(layers, model.step.tokens_per_rank, model.dtype, model.device)
    return sum(value.nbytes for values in by_layer.values() for value in values.values())


def activation_bytes(config: Config, pretrained: Pretrained, memory: MemoryConfig, step: StepShape) -> list[int]:
    """Return, for each layer, how many more bytes it holds after its forward pass if it keeps its activations.

    Only one tile is traced, since every tile holds as much.
    """
    model_spec = model_spec_of(config, pretrained)
    tile_count = math.ceil(step.tokens_per_rank / memory.tile)
    mean_tile_tokens = math.ceil(step.tokens_per_rank / tile_count)
    model = build_meta_model(
        config, pretrained, memory, step._replace(tokens=mean_tile_tokens * step.sp), model_spec.representative_layers
    )

    without_activations = _bytes_held_by_layers(model)
    model.memory = replace(memory, keep_activations=len(model_spec.layers))
    with_activations = _bytes_held_by_layers(model)

    extra_bytes = []
    for index, spec in enumerate(model_spec.layers):
        # A layer that was not traced holds as much as the first of its kind.
        traced = index if index in model.layer_indexes else model_spec.layers.index(spec)
        extra_bytes.append(tile_count * (with_activations[traced] - without_activations[traced]))
    return extra_bytes


def build_meta_model(
    config: Config,
    pretrained: Pretrained,
    memory: MemoryConfig,
    step: StepShape,
    layers: Sequence[int],
    model_class: type[MetaModel] = MetaModel,
) -> MetaModel:
    """Build the run's model on the meta device, with only these layers, and with kernels that only allocate."""
    model_spec = model_spec_of(config, pretrained)
    task = config.get_task()
    meta = torch.device("meta")
    if config.lora.r:
        config = _with_lora_in_every_layer(config, pretrained)

    model = skeleton(model_config(config, pretrained), step.dtype, task.head)
    freeze(model, config.model)
    if config.model.freeze:
        _train_what_any_layer_trains(Submodules.of(model).layers)
    remove_other_layers(Submodules.of(model), model_spec, layers)
    with meta:
        model = add_lora(model, config, step.dtype, replace(pretrained, adapter=None)).train()
    if step.expert_format and step.expert_placement:
        pack_without_values(model, step.expert_format, step.expert_placement, step.dtype)
        remove_stand_ins(model)

    kernels = meta_kernels(model_spec.mixer_shapes, step.gpu)
    meta_model = model_class(model, model_spec, task, kernels, SequenceParallelGroup(step.sp), memory, meta, layers)
    meta_model.step = step
    for parameter in trainable_parameters(model):
        parameter.register_post_accumulate_grad_hook(_free_gradient)
    return meta_model


def _train_what_any_layer_trains(layers: nn.ModuleList) -> None:
    """Unfreeze a weight if another layer trains the one of the same name, since a traced layer stands for others."""
    weights = [named_weight for layer in layers for named_weight in layer.named_parameters()]
    trained_names = {name for name, weight in weights if weight.requires_grad}
    for name, weight in weights:
        weight.requires_grad_(name in trained_names)


def _with_lora_in_every_layer(config: Config, pretrained: Pretrained) -> Config:
    """Replace the LoRA settings that may name particular layers, since those layers may not be among the traced."""
    target_modules = config.lora.target_modules
    names = [target_modules] if isinstance(target_modules, str) else target_modules
    has_only_plain_names = all(name.replace("-", "").isidentifier() for name in names)
    if pretrained.adapter or not has_only_plain_names:
        target_modules = ["all-linear"]
        if EXPERTS in config.lora.target_names():
            target_modules.append(EXPERTS)
    # This drops all up to a layer's number, so that model.layers.7.input_layernorm becomes input_layernorm.
    modules_to_save = [re.sub(r".*\b\d+\.", "", name) for name in config.lora.modules_to_save]
    return config.with_(lora={"target_modules": target_modules, "modules_to_save": modules_to_save})


def _free_gradient(parameter: Tensor) -> None:
    """Do as ZeRO does, which takes each gradient away as it comes."""
    parameter.grad = None


def _bytes_held_by_layers(model: MetaModel) -> dict[int, int]:
    """Run a forward pass, and return by how many bytes each layer raises the memory that is in use."""
    meter = MemoryMeter()
    batch = model.batch()
    held_bytes: dict[int, int] = {}

    def before_layer(index: int, *_: Any) -> None:
        held_bytes[index] = -meter.current

    def after_layer(index: int, *_: Any) -> None:
        held_bytes[index] += meter.current

    with contextlib.ExitStack() as hooks:
        for index in model.layer_indexes:
            layer = model.submodules.layers[index]
            hooks.enter_context(layer.register_forward_pre_hook(partial(before_layer, index)))
            hooks.enter_context(layer.register_forward_hook(partial(after_layer, index)))
        with meter, torch.enable_grad():
            model(batch=batch, scale=1.0)
    return held_bytes
