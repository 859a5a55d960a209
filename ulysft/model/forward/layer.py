"""The schedule of one decoder layer.

The forward pass keeps the layer's input, the mixer's output, and the little else that the mixer asks for. The backward
pass recomputes the two token-wise halves, tile by tile, and never attention. A layer that keeps its activations records
each tile's autograd graph during the forward pass instead, and recomputes nothing.

It all happens inside one call of the layer, which is one ZeRO-3 unit, so neither the number of tiles on a rank nor
their routing can change which collectives it calls.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ulysft.mixers.all_to_all import ExchangeBuffer, read, write
from ulysft.mixers.base import Buffers, Mixer
from ulysft.model import layer_split
from ulysft.model.forward.offload import ActivationOffloader, SavedTensor
from ulysft.model.forward.tile_graph import TileGraph, tiled_projections, weights_saved_by_reference
from ulysft.model.gradients import GradientSums
from ulysft.model.layer_arguments import LayerArguments
from ulysft.model.tiles import replaced, seed_dropout, trainable
from ulysft.model.tracing.layer_spec import Half, LayerSpec

# What a layer saves for the backward pass. A layer that saves nothing is recomputed with its group.
Keep = Literal["input and mixer output", "input", "nothing"]
# A tile's autograd graph is either kept from the forward pass, or rebuilt in the backward pass.
GraphUse = Literal["kept", "rebuilt"]


class Tile(NamedTuple):
    """Some of this rank's tokens. Those in `rows` are queries, and are the rows `queries` of the output."""

    tokens: slice
    queries: slice
    rows: slice | Tensor  # counted from the rank's first token
    pick: slice | Tensor = slice(None)  # the same, counted from the tile's

    @property
    def has_queries(self) -> bool:
        return self.queries.stop > self.queries.start


@dataclass(frozen=True)
class LayerWork:
    """All that a layer needs to know of the micro-batch."""

    kind: LayerSpec
    mixer: Mixer
    tiles: Sequence[Tile]
    queries: int  # on this rank
    arguments: LayerArguments
    arena: ActivationOffloader
    keep: Keep
    seed: int  # of dropout
    keeps_activations: bool = False


class MixerInputs(NamedTuple):
    """What the first half of a layer gives, for all of this rank's tokens."""

    buffers: list[Buffers]
    weights: Sequence[Tensor]
    scale: float

    def copy(self) -> MixerInputs:
        """Return the same tensors in new lists, because a mixer empties the lists that it is given."""
        return self._replace(buffers=[list(buffers) for buffers in self.buffers])


def run_layer(layer: Any, x: Tensor, *, work: LayerWork) -> Tensor:
    """Takes the place of the layer's `forward`. [this rank's tokens, hidden] -> [this rank's queries, hidden]."""
    if torch.is_grad_enabled():
        learned, parameters = [work.arguments.leaves[n] for n in work.arguments.learned], trainable(layer)
        return _Layer.apply(_Schedule(layer, work, parameters), x, *learned, *parameters)
    return _Schedule(layer, replace(work, keep="nothing", keeps_activations=False), []).forward(x)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, x: Tensor, *others: Tensor) -> Tensor:
        ctx.schedule = schedule
        return schedule.forward(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        schedule = ctx.schedule
        del ctx.schedule  # the graph lives as long as the loss does
        return None, schedule.backward(grad), *schedule.argument_grads, *schedule.sums.totals()


class _Schedule:
    def __init__(self, layer: Any, work: LayerWork, parameters: Sequence[Tensor]) -> None:
        self.layer, self.work, self.mixer, self.learned = layer, work, work.mixer, work.arguments.learned
        self.sums = GradientSums(parameters, len(work.tiles))
        self.layouts: list[ExchangeBuffer] = []  # of the mixer's outputs
        self.argument_grads: list[Tensor] = []
        self._tokens = torch.empty(0)  # those that a half is running on
        # A layer that keeps its activations fills these in its forward pass, and empties them in its backward pass.
        self._kept_inputs: MixerInputs | None = None
        self._first_graphs, self._second_graphs = deque[TileGraph](), deque[TileGraph]()

    def forward(self, x: Tensor) -> Tensor:
        arena, keep, keeps_activations = self.work.arena, self.work.keep, self.work.keeps_activations
        arena.settle()  # the layer below has had its MLP's time to send what it kept
        checkpoints = [SavedTensor(arena, x)] if keep != "nothing" else []
        outs, extras = self.mixer.forward(*self._mixer_inputs(x))
        if keep == "input and mixer output":
            checkpoints += [SavedTensor(arena, tensor) for tensor in (*(out.flat for out in outs), *extras)]
        self.layouts = [replace(out, flat=x.new_empty(0)) for out in outs]
        if checkpoints:
            arena.push(checkpoints)
        y = x.new_empty(self.work.queries, x.shape[1])
        for tile in self._tiles(second=True, graph="kept" if keeps_activations else None):
            if keeps_activations:
                y[tile.queries], graph = self._record_second_half(tile, x, outs)
                self._second_graphs.append(graph)
            else:
                leaves = self.work.arguments.at(tile.rows)
                y[tile.queries] = self._second_half(tile, x[tile.rows], leaves, read(outs, tile.queries))
        return y

    def backward(self, grad: Tensor) -> Tensor:
        """`grad` is ours alone, and is turned into the input's gradient in place: that saves a tensor of its size."""
        kept_x, *checkpoints = self.work.arena.pop()
        x = kept_x.take(again=True)
        if checkpoints:
            outs = [replace(layout, flat=one.take()) for layout, one in zip(self.layouts, checkpoints, strict=False)]
            extras = [one.take() for one in checkpoints[len(outs) :]]
        else:
            outs, extras = self.mixer.forward(*self._mixer_inputs(x))
        self.argument_grads = [torch.zeros_like(self.work.arguments.leaves[n]) for n in self.learned]
        douts = self._second_half_backward(x, outs, grad)
        inputs, weights, scale = self._mixer_inputs(x)
        self._kept_inputs = None
        del x  # the mixer is the peak; an offloaded input is fetched again during its last turn
        grads = self.mixer.backward(douts, inputs, outs, extras, weights, scale, kept_x.fetch)
        self.work.arena.fetch_next()
        return self._first_half_backward(kept_x.take(), *grads, grad)

    def _mixer_inputs(self, x: Tensor) -> MixerInputs:
        """Run the first half on every tile, unless the forward pass has kept its results."""
        if self._kept_inputs is not None:
            return self._kept_inputs.copy()
        keeps_activations = self.work.keeps_activations
        queries, *others = buffers = self.mixer.input_buffers(x)
        for tile in self._tiles(second=False, graph="kept" if keeps_activations else None):
            if keeps_activations:
                mixing, graph = self._record_first_half(tile, x)
                self._first_graphs.append(graph)
            else:
                mixing = self._first_half(tile, x[tile.tokens], self.work.arguments.at(tile.tokens))
            for targets, values in zip(others, mixing.inputs[1:], strict=True):
                write(targets, tile.tokens, values)
            if tile.has_queries:
                write(queries, tile.queries, mixing.inputs[0][tile.pick])
        inputs = MixerInputs(buffers, [weight.detach() for weight in mixing.weights], mixing.scale)
        if keeps_activations:
            self._kept_inputs = inputs.copy()
        return inputs

    def _second_half_backward(self, x: Tensor, outs: Buffers, grad: Tensor) -> Buffers:
        douts, keeps_activations = self.mixer.output_buffers(x), self.work.keeps_activations
        for tile in self._tiles(second=True, graph=None if keeps_activations else "rebuilt"):
            graph = self._second_graphs.popleft() if keeps_activations else self._record_second_half(tile, x, outs)[1]
            grad[tile.queries], dout = self._backpropagate(graph, [grad[tile.queries]], tile.rows)
            write(douts, tile.queries, dout)
        return douts

    def _first_half_backward(self, x: Tensor, dinputs: list[Buffers], dweights: list[Tensor], grad: Tensor) -> Tensor:
        dx, keeps_activations = grad if len(grad) == len(x) else torch.zeros_like(x), self.work.keeps_activations
        for tile in self._tiles(second=False, graph=None if keeps_activations else "rebuilt"):
            graph = self._first_graphs.popleft() if keeps_activations else self._record_first_half(tile, x)[1]
            grads = [read(buffers, tile.tokens).to(x.dtype) for buffers in dinputs[1:]]
            if tile.has_queries:
                grads.append(read(dinputs[0], tile.queries))
                if dx is not grad:
                    dx[tile.rows] = grad[tile.queries]
            # The gradients of the mixer's own weights go back with the first tile.
            for weight, dweight in zip(graph.mixer_weights, dweights, strict=False):
                if weight.requires_grad:
                    graph.outputs.append(weight)
                    grads.append(dweight.to(weight.dtype))
            dweights = []
            dx[tile.tokens].add_(self._backpropagate(graph, grads, tile.tokens)[0])
        return dx

    def _record_first_half(self, tile: Tile, x: Tensor) -> tuple[layer_split.Mixing, TileGraph]:
        part, leaves = self._leaves(x, tile.tokens)
        with torch.enable_grad():
            mixing = self._first_half(tile, part, leaves)
            outputs = [*mixing.inputs[1:], *([mixing.inputs[0][tile.pick]] if tile.has_queries else [])]
            edges: list[Any] = [get_gradient_edge(output) for output in outputs]
        return mixing, TileGraph(edges, [part], [leaves[n] for n in self.learned], mixing.weights)

    def _record_second_half(self, tile: Tile, x: Tensor, outs: Buffers) -> tuple[Tensor, TileGraph]:
        part, leaves = self._leaves(x, tile.rows)
        mixed = read(outs, tile.queries).detach().requires_grad_()
        with torch.enable_grad():
            y = self._second_half(tile, part, leaves, mixed)
            return y, TileGraph([get_gradient_edge(y)], [part, mixed], [leaves[n] for n in self.learned])

    def _leaves(self, x: Tensor, rows: slice | Tensor) -> tuple[Tensor, list[Any]]:
        """The beginnings of a tile's graph."""
        leaves = self.work.arguments.at(rows)
        for n in self.learned:
            leaves[n] = leaves[n].detach().requires_grad_()
        return x[rows].detach().requires_grad_(), leaves

    def _backpropagate(self, graph: TileGraph, grads: list[Tensor], rows: slice | Tensor) -> Sequence[Tensor]:
        """Return the gradients of the graph's inputs, and add those of its parameters and arguments to their sums."""
        results = self.sums.backward(graph.outputs, grads, [*graph.inputs, *graph.arguments])
        for n, total, part in zip(self.learned, self.argument_grads, results[len(graph.inputs) :], strict=True):
            if part is not None:
                total[self.work.arguments.index(n, rows)] += part
        return results[: len(graph.inputs)]

    def _first_half(self, tile: Tile, x: Tensor, leaves: list[Any]) -> layer_split.Mixing:
        self._begin(tile, x)
        return layer_split.first_half(self.layer, x, self.work.arguments.call(leaves))

    def _second_half(self, tile: Tile, x: Tensor, leaves: list[Any], mixed: Tensor) -> Tensor:
        def mixer(_: layer_split.Mixing) -> Tensor:
            seed_dropout(x.device, self.work.seed, 1, tile.tokens.start)
            return mixed

        self._begin(tile, x)
        return layer_split.hidden_states(layer_split.run(self.layer, x, self.work.arguments.call(leaves), mixer))

    def _begin(self, tile: Tile, x: Tensor) -> None:
        self._tokens = x.new_empty(len(x), 0)
        seed_dropout(x.device, self.work.seed, 0, tile.tokens.start)

    def _tiles(self, *, second: bool, graph: GraphUse | None) -> Iterator[Tile]:
        """The tiles of a half. While one is out, the submodules that it does not need cost nothing."""
        for has_queries, tiles in groupby(self.work.tiles, lambda tile: tile.has_queries):
            if has_queries or not second:
                with self._skipping("output" if second else "inputs" if has_queries else "keys", graph):
                    yield from tiles

    @contextlib.contextmanager
    def _skipping(self, half: Half, graph: GraphUse | None) -> Iterator[None]:
        idle, unread = self.work.kind.skips[half]
        find = self.layer.get_submodule
        stubs = [(find(name), lambda *_, one=one, **__: one.zeros(self._tokens)) for name, one in idle.items()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(replaced(stubs))
            if graph == "rebuilt":
                stack.enter_context(tiled_projections(self.layer, self.sums, [find(name) for name in unread]))
            elif graph == "kept":
                stack.enter_context(tiled_projections(self.layer, self.sums, unread=[]))
                stack.enter_context(weights_saved_by_reference())
            yield
