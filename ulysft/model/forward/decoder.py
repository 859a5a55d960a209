"""Runs a Hugging Face model on this rank's shard of a micro-batch, from the token ids to the task's loss."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import MicroBatch, Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.base import MixerPlan, MixerShape, consecutive_ranges, ranges_on_rank
from ulysft.mixers.registry import Kernels, mixer_for
from ulysft.model.experts.balance import BalanceLoss
from ulysft.model.experts.load import ExpertLoad
from ulysft.model.experts.slices import SlicedExperts
from ulysft.model.forward.heads import HeadAtTargets
from ulysft.model.forward.layer_work import LayerWork, Tile, indexes_of, make_tiles
from ulysft.model.forward.offload import ActivationOffloader
from ulysft.model.forward.prepare import prepare_for_schedule
from ulysft.model.forward.recompute import plan_recompute_groups, recompute_on_backward, saved_bytes_by_layer
from ulysft.model.layer_arguments import embed, longrope_by_token
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.submodules import Submodules, active_copy, trainable_parameters
from ulysft.model.tiles import seed_dropout
from ulysft.model.token_values import TokenValues
from ulysft.model.tracing.layer_spec import LayerSpec
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.pretrained.rope import longrope_switch_length
from ulysft.tasks import Task


class Targets(NamedTuple):
    """Where a micro-batch's targets are, as seen from this rank."""

    # The tokens of the full micro-batch for which the last layer computes its output. None stands for all of them.
    query_ranges: Sequence[range] | None
    output_rows: Tensor  # Where this rank's targets are in the last layer's output.
    labels: Tensor  # Those of this rank's targets.
    count_on_earlier_ranks: int


class SequenceParallelModel(nn.Module):
    """Wraps a Transformers or PEFT model, and runs it with our schedule on one rank of a sequence-parallel group.

    It changes the model in place, as `prepare.py` describes. The model's own `forward` cannot be used afterwards.
    """

    def __init__(
        self,
        model: Any,
        model_spec: ModelSpec,
        task: Task,
        kernels: Kernels,
        sp_group: SequenceParallelGroup,
        memory: MemoryConfig,
        device: torch.device,
        layer_indexes: Sequence[int] | None = None,
    ) -> None:
        """With `layer_indexes`, only those layers are run. The parity check and the memory trace need no more."""
        super().__init__()
        self.model = model
        self.model_spec = model_spec
        self.task = task
        self.sp_group = sp_group
        self.memory = memory
        self.device = device
        self.submodules = Submodules.of(model)
        # It is read only here. ZeRO-3 gathers any weight that is accessed during a step, and holds it to the end.
        self.dtype: torch.dtype = self.submodules.head.weight.dtype
        self.mixers = {
            shape: mixer_for(shape, kernels[shape], sp_group, memory, device) for shape in model_spec.mixer_shapes
        }
        self.offloader = ActivationOffloader(device, memory.offload)

        self.layer_indexes = list(range(len(model_spec.layers)) if layer_indexes is None else layer_indexes)
        self.lowest_trained_layer = find_lowest_trained_layer(self.submodules, model_spec, self.layer_indexes)
        trained_layers = [index for index in self.layer_indexes if index >= self.lowest_trained_layer]
        self.recompute_groups = plan_recompute_groups(
            model_spec, trained_layers, memory.recompute, memory.keep_attention
        )
        self.expert_load = self._watch_expert_load()
        self.sliced_experts = {
            index: SlicedExperts(
                active_copy(self.submodules.layers[index].get_submodule(routing.cut.name)),
                memory.experts_per_slice,
                memory.expert_rows,
            )
            for index in self.layer_indexes
            if (routing := model_spec.layers[index].routing) and routing.cut
        }

        prepare_for_schedule(
            self.submodules,
            model_spec,
            layer_indexes=self.layer_indexes,
            mixers=self.mixers,
            sliced_experts=list(self.sliced_experts.values()),
            memory=memory,
            split_into_tiles=self.split_into_tiles,
            device=device,
            dtype=self.dtype,
            temperature=task.temperature,
        )

    def forward(
        self,
        *,
        batch: MicroBatch,
        scale: float,
        seed: int = 0,
        read_head: Callable[[HeadAtTargets], Tensor] | None = None,
        balance_loss: BalanceLoss | None = None,
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's share of the summed loss, times `scale`, and the head's outputs for every target.

        In training, the outputs are gathered only for a task that logs metrics at each step. `seed` is for dropout.
        With `read_head`, its result takes the place of the task's loss, and there are no outputs. With `balance_loss`,
        call its `finish` before the backward pass, which then adds its gradient.
        """
        training = torch.is_grad_enabled()
        # All that comes from the host goes to the device before the layers run, and nothing comes back before the loss.
        targets = self.locate_targets(batch, all_queries=bool(balance_loss and self.last_layer.router))
        head = HeadAtTargets(
            self.submodules.head, batch, scale, targets.labels, targets.count_on_earlier_ranks, self.sp_group
        )
        if self.task.has_score_head or any(column.per == "token" for column in self.task.batch_columns):
            head.prepare_token_order()
        self.reset_offloader(batch["input_ids"].shape[1] if training else 0)
        x, arguments = self._embed(batch, seed)
        work_by_layer = self._plan_layers(batch, arguments, targets.query_ranges, seed, balance_loss)

        for index in self.layer_indexes:
            if training and index == self.lowest_trained_layer and not x.requires_grad:
                x = _StartGraph.apply(x, x.new_empty(0).requires_grad_())
            work = work_by_layer[index]
            work = replace(work, saves=self.recompute_groups.save_policy(index, default=work.saves))
            with torch.set_grad_enabled(training and index >= self.lowest_trained_layer):
                x = self.submodules.layers[index](x, work=work)
            if training:
                self._arrange_recomputation(index, x, work_by_layer)
        self.offloader.finish_stores()

        if len(targets.output_rows) != len(x):
            x = x[targets.output_rows]
        for name in self.model_spec.final_modules:
            module = self.submodules.decoder.get_submodule(name)
            if training and not x.requires_grad and trainable_parameters(module):
                x = _StartGraph.apply(x, x.new_empty(0).requires_grad_())
            x = module(x[None]).squeeze(0)
        head.hidden_states = x
        if read_head is not None:
            return read_head(head), {}
        loss = head.compute_loss(self.task, batch)
        if training and not self.task.step_metrics:
            return loss, {}
        return loss, {name: head.gather(values.detach()) for name, values in head.outputs.items()}

    def reset_offloader(self, tokens: int) -> None:
        """Empty the offloader, and give it room for all that the layers save for `tokens` on this rank."""
        sizes = saved_bytes_by_layer(self.model_spec, self.mixers, tokens, self.dtype)
        self.offloader.start_micro_batch(self.recompute_groups.peak(sizes))

    @property
    def last_layer(self) -> LayerSpec:
        """The last layer that is run, whose output is read only at the targets."""
        return self.model_spec.layers[self.layer_indexes[-1]]

    def make_balance_loss(self, batch: MicroBatch, scale: float) -> BalanceLoss:
        """Return the routers' load-balancing loss of a micro-batch, to pass to `forward`."""
        routers = self.model_spec.routers
        return BalanceLoss(batch, scale, routers[0], len(routers), self.sp_group, self.device)

    def locate_targets(self, batch: MicroBatch, *, all_queries: bool = False) -> Targets:
        """Find this rank's targets, and the tokens that the last layer must compute for those of all ranks.

        With `all_queries` it computes every token, as the load-balancing loss needs of its router.
        """
        tokens_per_rank = batch["input_ids"].shape[1]
        first_token = self.sp_group.rank * tokens_per_rank
        targets = batch["targets"]
        is_local = (targets >= first_token) & (targets < first_token + tokens_per_rank)
        local_targets = targets[is_local] - first_token

        query_ranges = None
        output_rows = local_targets
        if self.last_layer.can_skip_queries and not all_queries:
            if shapes := self.last_layer.mixer_shapes:
                query_ranges = self.mixers[shapes[-1]].queries_for_targets(batch["segments"], targets.tolist())
            else:
                query_ranges = consecutive_ranges(targets.tolist())
            local_queries = indexes_of(ranges_on_rank(query_ranges, self.sp_group.rank, tokens_per_rank))
            output_rows = torch.searchsorted(local_queries, local_targets)
        labels = batch["shift_labels"][0, local_targets].to(self.device)
        return Targets(query_ranges, output_rows.to(self.device), labels, int((targets < first_token).sum()))

    def split_into_tiles(self, tile_size: int, tokens: int) -> list[slice]:
        """Return the slice of each tile, out of `tokens`. The memory trace overrides this to run only a few."""
        return [slice(start, min(start + tile_size, tokens)) for start in range(0, tokens, tile_size)]

    def _watch_expert_load(self) -> ExpertLoad:
        expert_counts = {}
        for index in self.layer_indexes:
            if routing := self.model_spec.layers[index].routing:
                expert_counts[self.submodules.layers[index]] = routing.experts
        # The last layer routes only the targets, which are too few to tell. It counts only if no other has experts.
        if self.model_spec.layers[-1].routing and len(expert_counts) > 1:
            expert_counts.popitem()
        return ExpertLoad(expert_counts, self.device)

    def _embed(self, batch: MicroBatch, seed: int) -> tuple[Tensor, list[TokenValues]]:
        """Return the first layer's input, and each layer's other arguments."""
        input_ids = batch["input_ids"].to(self.device)
        position_ids = batch["position_ids"].to(self.device)
        with self._longrope_for(batch):
            seed_dropout(self.device, seed)
            return embed(self.submodules, input_ids, position_ids, self.model_spec.tuple_length)

    def _longrope_for(self, batch: MicroBatch) -> contextlib.AbstractContextManager[None]:
        """Return a context in which each example gets the frequencies for its own length, if the model has longrope."""
        switch_length = longrope_switch_length(self.submodules.decoder.config)
        if switch_length is None:
            return contextlib.nullcontext()
        tokens_per_rank = batch["input_ids"].shape[1]
        is_long = _in_long_examples(batch["segments"], tokens_per_rank * self.sp_group.size, switch_length)
        local_is_long = is_long.split(tokens_per_rank)[self.sp_group.rank].to(self.device)
        return longrope_by_token(self.submodules.decoder.rotary_emb, switch_length, local_is_long)

    def _plan_layers(
        self,
        batch: MicroBatch,
        arguments: list[TokenValues],
        last_queries: Sequence[range] | None,
        seed: int,
        balance_loss: BalanceLoss | None,
    ) -> dict[int, LayerWork]:
        """Return the work of each layer by its index. What a layer `saves` is set as if it were not recomputed."""
        keeping_activations = self.recompute_groups.layers_keeping_activations(self.memory.keep_activations)
        tokens_per_rank = batch["input_ids"].shape[1]
        shared_values = self.model_spec.allocate_shared_values(
            self.layer_indexes, tokens_per_rank, self.dtype, self.device
        )
        sharing_layers = self.model_spec.sharing_layers(self.layer_indexes)

        # Layers with the same mixers and the same queries share their plans and their tiles.
        @cache
        def mixer_plan(shape: MixerShape, skips_queries: bool) -> MixerPlan:
            query_ranges = last_queries if skips_queries else None
            return self.mixers[shape].plan_micro_batch(batch["segments"], tokens_per_rank, query_ranges)

        @cache
        def tiles_and_query_count(skips_queries: bool) -> tuple[list[Tile], int]:
            local_queries = [range(tokens_per_rank)]
            if skips_queries and last_queries is not None:
                local_queries = ranges_on_rank(last_queries, self.sp_group.rank, tokens_per_rank)
            tiles = make_tiles(self.split_into_tiles(self.memory.tile, tokens_per_rank), local_queries, self.device)
            return tiles, sum(map(len, local_queries))

        work_by_layer = {}
        for index in self.layer_indexes:
            spec = self.model_spec.layers[index]
            skips_queries = index == self.layer_indexes[-1] and last_queries is not None
            plans = [mixer_plan(shape, False) for shape in spec.mixer_shapes[:-1]]
            plans += [mixer_plan(shape, skips_queries) for shape in spec.mixer_shapes[-1:]]
            tiles, query_count = tiles_and_query_count(skips_queries)
            work_by_layer[index] = LayerWork(
                spec=spec,
                mixer_plans=plans,
                tiles=tiles,
                query_count=query_count,
                arguments=replace(arguments[index], token_axes=spec.token_axes),
                shared_reads={key: shared_values[writer][key] for key, writer in sharing_layers[index].items()},
                shared_writes=shared_values[index],
                offloader=self.offloader,
                saves="input and mixer output" if self.memory.keep_attention else "input",
                dropout_seed=hash((seed, index)),
                keeps_activations=index in keeping_activations,
                experts=self.sliced_experts.get(index),
                balance_loss=balance_loss if spec.router else None,
            )
        return work_by_layer

    def _arrange_recomputation(self, index: int, output: Tensor, work_by_layer: dict[int, LayerWork]) -> None:
        """If this layer ends a recomputed group, have the group's other layers run again before its backward pass."""
        for group in self.recompute_groups.recomputed:
            if group[-1] == index and len(group) > 1:
                lower_layers = [(self.submodules.layers[lower], work_by_layer[lower]) for lower in group[:-1]]
                recompute_on_backward(output, lower_layers)


def find_lowest_trained_layer(submodules: Submodules, model_spec: ModelSpec, layer_indexes: Sequence[int]) -> int:
    """Return the index of the lowest layer that needs a backward pass, or the number of layers if none does.

    The layers below it save nothing.
    """
    final_modules = [submodules.decoder.get_submodule(name) for name in model_spec.final_modules]
    above_embeddings: set[int] = set()
    for module in (submodules.layers, *final_modules):
        above_embeddings.update(id(weight) for weight in trainable_parameters(module))
    trains_embeddings = any(id(weight) not in above_embeddings for weight in trainable_parameters(submodules.decoder))

    for index in layer_indexes:
        if trains_embeddings or trainable_parameters(submodules.layers[index]):
            return index
    return len(model_spec.layers)


class _StartGraph(torch.autograd.Function):
    """Makes the lowest trained layer's input need a gradient. ZeRO-3 reduces a layer's gradients when that arrives.

    `requires_grad_()` would do that too, but the graph would then hold the input on the device for the full step. Here
    it holds only the empty `anchor`.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


def _in_long_examples(segments: Sequence[Segment], tokens: int, switch_length: int) -> Tensor:
    """Return, for each token, whether it belongs to an example of more than `switch_length` tokens.

    The data puts only examples from one side of that length into a tree, so a tree counts as long if any path does.
    """
    roots: list[int] = []
    path_lengths: list[int] = []
    for index, segment in enumerate(segments):
        if segment.trunk is None:
            roots.append(index)
            path_lengths.append(segment.length)
        else:
            roots.append(roots[segment.trunk])
            path_lengths.append(path_lengths[segment.trunk] + segment.length)
    long_roots = {root for root, length in zip(roots, path_lengths, strict=True) if length > switch_length}

    is_long = torch.zeros(tokens, dtype=torch.bool)
    for root, segment in zip(roots, segments, strict=True):
        is_long[segment.start : segment.stop] = root in long_roots
    return is_long
