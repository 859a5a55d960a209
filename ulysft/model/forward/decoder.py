"""Runs a Hugging Face model on this rank's slice of a micro-batch, to a loss."""

import contextlib
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import MicroBatch, Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.blocks import QuerySpan, target_spans, whole_spans
from ulysft.mixers.base import Mixer
from ulysft.mixers.registry import Kernels, mixer_for
from ulysft.model import layer_split
from ulysft.model.forward.expert_load import ExpertLoad
from ulysft.model.forward.heads import HeadAtTargets, TiledLogits, plain_loss_tile
from ulysft.model.forward.layer import Keep, LayerWork, Tile, run_layer
from ulysft.model.forward.offload import ActivationOffloader
from ulysft.model.forward.recompute import kept_bytes, plan_groups, recompute_before
from ulysft.model.fusion.check import Loss, passes
from ulysft.model.fusion.install import fuse
from ulysft.model.fusion.operations import loss_tile
from ulysft.model.layer_arguments import LayerArguments, embed, longrope_by_token
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.submodules import Submodules, in_use
from ulysft.model.tiles import seed_dropout, tile_forward, trainable
from ulysft.model.tracing.layer_spec import MixerShape
from ulysft.model.tracing.model_spec import ModelSpec
from ulysft.pretrained.rope import rope_switch
from ulysft.tasks import Task


class Targets(NamedTuple):
    """A micro-batch's targets, as this rank meets them."""

    spans: Sequence[QuerySpan] | None  # the last layer's queries, over all ranks; None for every token
    picked: Tensor  # this rank's, among the rows of the last layer's output
    labels: Tensor
    first: int  # how many lie on earlier ranks


class SequenceParallelModel(nn.Module):
    """Changes the instances that it is given: their layers, last norm and output head then serve this class alone."""

    def __init__(
        self,
        model: Any,
        model_spec: ModelSpec,
        task: Task,
        kernels: Kernels,
        peers: SequenceParallelGroup,
        memory: MemoryConfig,
        device: torch.device,
        only: Sequence[int] | None = None,
    ) -> None:
        """With `only`, the other layers are passed over."""
        super().__init__()
        self.model, self.model_spec, self.task = model, model_spec, task
        self.parts = parts = Submodules.of(model)
        self.peers, self.memory, self.device = peers, memory, device
        self.text = parts.decoder.config
        # Read once: ZeRO-3 gathers a weight that is so much as named during a step, and holds it to the step's end.
        self.dtype: torch.dtype = parts.head.weight.dtype
        self.mixers = {shape: mixer_for(shape, kernels[shape], peers, memory, device) for shape in model_spec.mixers}
        self.arena = ActivationOffloader(device, memory.offload)
        self.indexes = list(range(len(model_spec.layers)) if only is None else only)
        tail = [parts.decoder.get_submodule(name) for name in model_spec.tail]
        self.lowest = lowest_trained(parts, model_spec, self.indexes)
        trained = [index for index in self.indexes if index >= self.lowest]
        self.groups = plan_groups(model_spec, trained, memory.recompute, memory.keep_attention)
        routed = [(parts.layers[n], routing.experts) for n in self.indexes if (routing := model_spec.layers[n].routing)]
        # The last layer routes only the tokens that have labels, which are too few to tell.
        self.load = ExpertLoad(routed[:-1] if model_spec.layers[-1].routing and routed[1:] else routed, device)

        layer_split.install(parts.decoder)
        if memory.fuse:
            for index in self.indexes:
                fuse(parts.layers[index].modules(), model_spec.layers[index].mixer, device, self.dtype)
            fuse(map(in_use, tail), None, device, self.dtype)
        for layer in parts.layers:
            layer.forward = partial(run_layer, layer)
        for module in tail:
            tile_forward(in_use(module), partial(self.cut, memory.tile))
        if parts.has_logits:
            form, tiles = Loss(model_spec.vocabulary, *model_spec.logits), partial(self.cut, memory.head_tile)
            loss = loss_tile if memory.fuse and passes(form, device, self.dtype) else plain_loss_tile
            parts.head.forward = TiledLogits(parts.head, tiles, *model_spec.logits, loss)

    def reserve(self, tokens: int) -> None:
        """Make room in the arena for `tokens` on this rank."""
        self.arena.begin(self.groups.peak(kept_bytes(self.model_spec, self.mixers, tokens, self.dtype)))

    def forward(self, *, batch: MicroBatch, scale: float, seed: int = 0) -> tuple[Tensor, dict[str, Tensor]]:
        """Return this rank's share of the summed loss, times `scale`, and the head's outputs for every target.

        In training, the outputs are gathered only for a task that logs metrics at each step.
        """
        training, width = torch.is_grad_enabled(), batch["input_ids"].shape[1]
        # All that comes from the host goes to the device here, and nothing comes back before the loss.
        targets = self.targets(batch)
        head = HeadAtTargets(self.parts.head, batch, targets.labels, targets.first, self.peers)
        self.reserve(width if training else 0)
        x, arguments = self._embed(batch, seed)
        works = self._plan(batch["segments"], width, arguments, targets.spans, seed)

        layers, groups = self.parts.layers, {group[-1]: group for group in self.groups.recomputed}
        for index in self.indexes:
            if training and index == self.lowest and not x.requires_grad:
                x = _Start.apply(x, x.new_empty(0).requires_grad_())
            with torch.set_grad_enabled(training and index >= self.lowest):
                x = layers[index](x, work=replace(works[index], keep=self.groups.keep(index, works[index].keep)))
            if training and (below := groups.get(index, [])[:-1]):
                recompute_before(x, [(layers[n], works[n]) for n in below])
        self.arena.settle()
        x = x if len(targets.picked) == len(x) else x[targets.picked]
        for name in self.model_spec.tail:
            x = self.parts.decoder.get_submodule(name)(x)
        head.hidden_states = x
        loss = self.task.loss(head, batch, scale)
        if training and not self.task.step_metrics:
            return loss, {}
        return loss, {name: head.gather(values.detach()) for name, values in head.outputs.items()}

    @property
    def prunes(self) -> bool:
        """Nothing reads the last layer's output but at the targets, and its mixer can leave out the rest."""
        return self.mixers[self.model_spec.layers[self.indexes[-1]].mixer].prunes

    def targets(self, batch: MicroBatch) -> Targets:
        width, targets = batch["input_ids"].shape[1], batch["targets"]
        low = self.peers.rank * width
        own = targets[(targets >= low) & (targets < low + width)] - low
        spans = target_spans(batch["segments"], targets.tolist()) if self.prunes else None
        picked = own if spans is None else torch.searchsorted(_indexes(_rows(spans, low, low + width)), own)
        labels = batch["shift_labels"][0, own].to(self.device)
        return Targets(spans, picked.to(self.device), labels, int((targets < low).sum()))

    def _embed(self, batch: MicroBatch, seed: int) -> tuple[Tensor, list[LayerArguments]]:
        ids, positions = batch["input_ids"].to(self.device), batch["position_ids"].to(self.device)
        with contextlib.ExitStack() as stack:
            if (switch := rope_switch(self.text)) is not None:
                width = ids.shape[1]
                long = _in_long_examples(batch["segments"], width * self.peers.size, switch)
                own = long.split(width)[self.peers.rank].to(self.device)
                stack.enter_context(longrope_by_token(self.parts.decoder.rotary_emb, switch, own))
            seed_dropout(self.device, seed)
            return embed(self.parts, ids, positions, self.model_spec.tuples)

    def _plan(
        self,
        segments: Sequence[Segment],
        width: int,
        arguments: list[LayerArguments],
        last_spans: Sequence[QuerySpan] | None,
        seed: int,
    ) -> dict[int, LayerWork]:
        peers, every = self.peers, self._tiles(width, [range(width)])
        keeping_activations = self.groups.layers_keeping_activations(self.memory.keep_activations)

        @cache
        def planned(shape: MixerShape, pruned: bool) -> tuple[Mixer, list[Tile], int]:
            if not pruned or last_spans is None:
                mixer = self.mixers[shape].plan(segments, whole_spans(segments), [width] * peers.size, width)
                return mixer, every, width
            rows = [_rows(last_spans, n * width, (n + 1) * width) for n in range(peers.size)]
            queries = [sum(map(len, own)) for own in rows]
            mixer = self.mixers[shape].plan(segments, last_spans, queries, width)
            return mixer, self._tiles(width, rows[peers.rank]), queries[peers.rank]

        def work(index: int) -> LayerWork:
            kind, keep = self.model_spec.layers[index], self.memory.keep_attention
            mixing, own = planned(kind.mixer, index == self.indexes[-1]), replace(arguments[index], axes=kind.axes)
            kept: Keep = "input and mixer output" if keep else "input"
            return LayerWork(kind, *mixing, own, self.arena, kept, hash((seed, index)), index in keeping_activations)

        return {index: work(index) for index in self.indexes}

    def cut(self, tile: int, tokens: int) -> list[slice]:
        return [slice(start, min(start + tile, tokens)) for start in range(0, tokens, tile)]

    def _tiles(self, width: int, runs: Sequence[range]) -> list[Tile]:
        """This rank's tokens in tiles, with the ascending `runs` of them as queries."""
        tiles, before = [], [0, *accumulate(map(len, runs))]
        for tokens in self.cut(self.memory.tile, width):
            first = bisect_right(runs, tokens.start, key=lambda run: run.stop)
            met = runs[first : bisect_left(runs, tokens.stop, key=lambda run: run.start)]
            inside = [range(max(run.start, tokens.start), min(run.stop, tokens.stop)) for run in met]
            start = before[first] + (inside[0].start - met[0].start if met else 0)
            queries = slice(start, start + sum(map(len, inside)))
            if sum(map(len, inside)) == tokens.stop - tokens.start:
                tiles.append(Tile(tokens, queries, tokens))
            else:
                own = _indexes(inside).to(self.device)
                tiles.append(Tile(tokens, queries, own, own - tokens.start))
        return tiles


def lowest_trained(parts: Submodules, model_spec: ModelSpec, indexes: Sequence[int]) -> int:
    """The layers below this one keep nothing, and run no backward pass."""
    tail = [parts.decoder.get_submodule(name) for name in model_spec.tail]
    above = {id(weight) for module in (parts.layers, *tail) for weight in trainable(module)}
    embeds = any(id(weight) not in above for weight in trainable(parts.decoder))
    return next((n for n in indexes if embeds or trainable(parts.layers[n])), len(model_spec.layers))


class _Start(torch.autograd.Function):
    """Begins the graph. ZeRO-3 reduces a layer's gradients when its input's arrives, so the input must want one.

    `requires_grad_()` would do, but the graph would then hold that tensor on the device for the whole step.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor) -> Tensor:
        return x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        return None, None


def _in_long_examples(segments: Sequence[Segment], tokens: int, switch: int) -> Tensor:
    """Which tokens belong to an example of more than `switch`. The data gives a tree only examples of one side."""
    roots, depths = list[int](), list[int]()
    for index, (_, length, trunk) in enumerate(segments):
        roots.append(index if trunk is None else roots[trunk])
        depths.append(length if trunk is None else depths[trunk] + length)
    beyond = {root for root, depth in zip(roots, depths, strict=True) if depth > switch}
    long = torch.zeros(tokens, dtype=torch.bool)
    for root, segment in zip(roots, segments, strict=True):
        long[segment.start : segment.stop] = root in beyond
    return long


def _rows(spans: Sequence[QuerySpan], low: int, high: int) -> list[range]:
    """The spans' tokens in [low, high), counted from `low`."""
    inside = (range(max(span.tokens.start, low) - low, min(span.tokens.stop, high) - low) for span in spans)
    return [run for run in inside if run]


def _indexes(runs: Sequence[range]) -> Tensor:
    return torch.cat([torch.arange(0), *(torch.arange(run.start, run.stop) for run in runs)])
