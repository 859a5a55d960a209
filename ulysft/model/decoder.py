"""Runs a Hugging Face model on this rank's slice of a micro-batch, to a loss."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.attention.blocks import QuerySpan, target_spans, whole_spans
from ulysft.attention.exchange import Peers
from ulysft.attention.mixer import Mixer
from ulysft.batch import MicroBatch, Segment
from ulysft.model import cut
from ulysft.model.anatomy import Anatomy
from ulysft.model.arena import ALIGNMENT, Arena
from ulysft.model.arguments import LayerArguments, embed, longrope_by_token
from ulysft.model.experts import ExpertLoad
from ulysft.model.heads import FROM_BATCH, HeadAtTargets, TiledLogits
from ulysft.model.kinds import MixerShape
from ulysft.model.layer import LayerWork, Tile, run_layer
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.mixers import Kernels, mixer_for
from ulysft.model.parts import Parts, in_use
from ulysft.model.tiles import seed_dropout, tile_forward, trainable
from ulysft.pretrained import rope_switch
from ulysft.tasks import Task


class LongModel(nn.Module):
    """Changes the instances that it is given: their layers, last norm and output head then serve this class alone."""

    def __init__(
        self,
        model: Any,
        anatomy: Anatomy,
        task: Task,
        kernels: Kernels,
        peers: Peers,
        memory: MemoryConfig,
        device: torch.device,
        only: Sequence[int] | None = None,
    ) -> None:
        """With `only`, the other layers are passed over."""
        super().__init__()
        self.model, self.anatomy, self.task = model, anatomy, task
        self.parts = parts = Parts.of(model)
        self.peers, self.memory, self.device = peers, memory, device
        self.text = parts.decoder.config
        # Read once: ZeRO-3 gathers a weight that is so much as named during a step, and holds it to the step's end.
        self.dtype: torch.dtype = parts.head.weight.dtype
        self.mixers = {shape: mixer_for(shape, kernels[shape], peers, memory, device) for shape in anatomy.mixers}
        self.arena = Arena(device, memory.offload)
        self.indexes = list(range(len(anatomy.layers)) if only is None else only)
        tail = [parts.decoder.get_submodule(name) for name in anatomy.tail]
        # Layers below the lowest trainable one keep nothing, and run no backward pass.
        above = {id(weight) for module in (parts.layers, *tail) for weight in trainable(module)}
        embeds = any(id(weight) not in above for weight in trainable(parts.decoder))
        self.lowest = next((n for n in self.indexes if embeds or trainable(parts.layers[n])), len(anatomy.layers))
        routed = [(parts.layers[n], routing.experts) for n in self.indexes if (routing := anatomy.layers[n].routing)]
        # The last layer routes only the tokens that have labels, which are too few to tell.
        self.load = ExpertLoad(routed[:-1] if anatomy.layers[-1].routing and routed[1:] else routed, device)

        cut.install(parts.decoder)
        for layer in parts.layers:
            layer.forward = partial(run_layer, layer)
        for module in tail:
            tile_forward(in_use(module), partial(self.cut, memory.tile))
        if parts.has_logits:
            parts.head.forward = TiledLogits(parts.head, partial(self.cut, memory.head_tile), *anatomy.logits)

    def kept_bytes(self, index: int, tokens: int) -> int:
        """The most that a layer keeps for `tokens` on this rank."""
        mixer = self.mixers[self.anatomy.layers[index].mixer]
        mixed = mixer.kept_bytes(tokens, self.dtype) if self.memory.keep_attention else 0
        return tokens * self.anatomy.hidden * self.dtype.itemsize + ALIGNMENT + mixed

    def reserve(self, tokens: int) -> None:
        """Make room in the arena for `tokens` on this rank."""
        self.arena.begin(sum(self.kept_bytes(index, tokens) for index in self.indexes if index >= self.lowest))

    def forward(self, *, batch: MicroBatch, weight: float, seed: int = 0) -> tuple[Tensor, ...]:
        """This rank's share of the summed loss, times `weight`. The task's figures follow, where they are read."""
        training, segments = torch.is_grad_enabled(), batch["segments"]
        width, targets = batch["input_ids"].shape[1], batch["targets"]
        low = self.peers.rank * width
        own_targets = targets[(targets >= low) & (targets < low + width)] - low
        # Nothing reads the last layer's output but at the targets.
        prunes = self.mixers[self.anatomy.layers[self.indexes[-1]].mixer].prunes
        last_spans = target_spans(segments, targets.tolist()) if prunes else None
        last_rows = torch.arange(width) if last_spans is None else _rows(last_spans, low, low + width)

        # All that comes from the host goes to the device here, and nothing comes back before the loss.
        picked = torch.searchsorted(last_rows, own_targets).to(self.device)
        labels = batch["shift_labels"][0, own_targets].to(self.device)
        indexes = {key: value.to(self.device) for key, value in batch.items() if key in FROM_BATCH}  # type: ignore[attr-defined]
        self.reserve(width if training else 0)
        x, arguments = self._embed(batch, seed)
        works = self._plan(segments, width, arguments, last_spans, last_rows, seed)

        for index, work in zip(self.indexes, works, strict=True):
            if training and index == self.lowest and not x.requires_grad:
                x = _Start.apply(x, x.new_empty(0).requires_grad_())
            with torch.set_grad_enabled(training and index >= self.lowest):
                x = self.parts.layers[index](x, work=work)
        self.arena.settle()
        x = x if len(picked) == len(x) else x[picked]
        for name in self.anatomy.tail:
            x = self.parts.decoder.get_submodule(name)(x)
        head = HeadAtTargets(
            self.parts.head, x, labels, int((targets < low).sum()), len(targets), self.peers, **indexes
        )
        loss, *figures = self.task.loss(head, batch, weight)
        return (loss,) if training and not self.task.logged else (loss, *(head.gather(one.detach()) for one in figures))

    def _embed(self, batch: MicroBatch, seed: int) -> tuple[Tensor, list[LayerArguments]]:
        ids, positions = batch["input_ids"].to(self.device), batch["position_ids"].to(self.device)
        with contextlib.ExitStack() as stack:
            if (switch := rope_switch(self.text)) is not None:
                width = ids.shape[1]
                long = _in_long_examples(batch["segments"], width * self.peers.size, switch)
                own = long.split(width)[self.peers.rank].to(self.device)
                stack.enter_context(longrope_by_token(self.parts.decoder.rotary_emb, switch, own))
            seed_dropout(self.device, seed)
            return embed(self.parts, ids, positions, self.anatomy.tuples)

    def _plan(
        self,
        segments: Sequence[Segment],
        width: int,
        arguments: list[LayerArguments],
        last_spans: Sequence[QuerySpan] | None,
        last_rows: Tensor,
        seed: int,
    ) -> list[LayerWork]:
        peers, every = self.peers, self._tiles(width)

        @cache
        def planned(shape: MixerShape, pruned: bool) -> tuple[Mixer, list[Tile], int]:
            if not pruned or last_spans is None:
                mixer = self.mixers[shape].plan(segments, whole_spans(segments), [width] * peers.size, width)
                return mixer, every, width
            queries = [len(_rows(last_spans, n * width, (n + 1) * width)) for n in range(peers.size)]
            mixer = self.mixers[shape].plan(segments, last_spans, queries, width)
            return mixer, self._tiles(width, last_rows), len(last_rows)

        def work(index: int) -> LayerWork:
            kind = self.anatomy.layers[index]
            own, keep = replace(arguments[index], axes=kind.axes), self.memory.keep_attention
            return LayerWork(
                kind, *planned(kind.mixer, index == self.indexes[-1]), own, self.arena, keep, hash((seed, index))
            )

        return [work(index) for index in self.indexes]

    def cut(self, tile: int, tokens: int) -> list[slice]:
        return [slice(start, min(start + tile, tokens)) for start in range(0, tokens, tile)]

    def _tiles(self, width: int, rows: Tensor | None = None) -> list[Tile]:
        """This rank's tokens in tiles, with `rows` of them, or all, as queries."""
        tiles = []
        for tokens in self.cut(self.memory.tile, width):
            if rows is None:
                tiles.append(Tile(tokens, tokens, tokens))
                continue
            queries = slice(*torch.searchsorted(rows, torch.tensor([tokens.start, tokens.stop])).tolist())
            if queries.stop - queries.start == tokens.stop - tokens.start:
                tiles.append(Tile(tokens, queries, tokens))
            else:
                own = rows[queries].to(self.device)
                tiles.append(Tile(tokens, queries, own, own - tokens.start))
        return tiles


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


def _rows(spans: Sequence[QuerySpan], low: int, high: int) -> Tensor:
    """The spans' tokens in [low, high), counted from `low`."""
    inside = [(max(span.tokens.start, low), min(span.tokens.stop, high)) for span in spans]
    return torch.cat([torch.arange(0), *(torch.arange(start, stop) for start, stop in inside if start < stop)]) - low
