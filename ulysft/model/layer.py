"""The schedule of one decoder layer.

Forward keeps the layer's input, the mixer's output, and the little else that the mixer asks for. Backward recomputes
the two token-wise halves, tile by tile, and never attention. It all happens inside one call of the layer, which is one
ZeRO-3 unit, so neither the number of tiles on a rank nor their routing can change which collectives it calls.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ulysft.attention.exchange import ExchangeBuffer, read, write
from ulysft.attention.mixer import Buffers, Mixer
from ulysft.model import cut
from ulysft.model.arena import Arena, SavedTensor
from ulysft.model.arguments import LayerArguments
from ulysft.model.kinds import Half, LayerKind
from ulysft.model.tiles import GradientSums, graph_only, replaced, seed_dropout, trainable

# For the backward pass: the input and the mixer's output; the input; or nothing, until its group is recomputed.
Keep = Literal["all", "input", "nothing"]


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

    kind: LayerKind
    mixer: Mixer
    tiles: Sequence[Tile]
    queries: int  # on this rank
    arguments: LayerArguments
    arena: Arena
    keep: Keep
    seed: int  # of dropout


def run_layer(layer: Any, x: Tensor, *, work: LayerWork) -> Tensor:
    """Takes the place of the layer's `forward`. [this rank's tokens, hidden] -> [this rank's queries, hidden]."""
    if torch.is_grad_enabled():
        learned = [work.arguments.leaves[n] for n in work.arguments.learned]
        return _Layer.apply(_Schedule(layer, work), x, *learned, *trainable(layer))
    return _Schedule(layer, work).forward(x, "nothing")


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, x: Tensor, *others: Tensor) -> Tensor:
        ctx.schedule, ctx.parameters = schedule, others[len(schedule.learned) :]
        return schedule.forward(x.detach(), schedule.work.keep)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, schedule = GradientSums(ctx.parameters, len(ctx.schedule.work.tiles)), ctx.schedule
        del ctx.schedule  # the graph lives as long as the loss does
        return None, schedule.backward(grad, sums), *schedule.argument_grads, *sums.totals()


class _Schedule:
    def __init__(self, layer: Any, work: LayerWork) -> None:
        self.layer, self.work, self.mixer, self.learned = layer, work, work.mixer, work.arguments.learned
        self.layouts: list[ExchangeBuffer] = []  # of the mixer's outputs
        self.argument_grads: list[Tensor] = []
        self._tokens = torch.empty(0)  # those that a half is running on

    def forward(self, x: Tensor, keep: Keep) -> Tensor:
        arena = self.work.arena
        arena.settle()  # the layer below has had its MLP's time to send what it kept
        kept = [SavedTensor(arena, x)] if keep != "nothing" else []
        outs, extras = self.mixer.forward(*self._project(x))
        if keep == "all":
            kept += [SavedTensor(arena, tensor) for tensor in (*(out.flat for out in outs), *extras)]
        self.layouts = [replace(out, flat=x.new_empty(0)) for out in outs]
        if kept:
            arena.push(kept)
        y = x.new_empty(self.work.queries, x.shape[1])
        for tile in self._tiles(second=True):
            y[tile.queries] = self._after(
                tile, x[tile.rows], self.work.arguments.at(tile.rows), read(outs, tile.queries)
            )
        return y

    def backward(self, grad: Tensor, sums: GradientSums) -> Tensor:
        """`grad` is ours alone, and is turned into the input's gradient in place: that saves a tensor of its size."""
        kept_x, *kept = self.work.arena.pop()
        x = kept_x.take(again=True)
        if kept:
            outs = [replace(layout, flat=one.take()) for layout, one in zip(self.layouts, kept, strict=False)]
            extras = [one.take() for one in kept[len(outs) :]]
        else:
            outs, extras = self.mixer.forward(*self._project(x))
        self.argument_grads = [torch.zeros_like(self.work.arguments.leaves[n]) for n in self.learned]
        douts = self._after_backward(x, outs, grad, sums)
        inputs, weights, scale = self._project(x)
        del x  # the mixer is the peak; an offloaded input is fetched again during its last turn
        grads = self.mixer.backward(douts, inputs, outs, extras, weights, scale, kept_x.fetch)
        self.work.arena.fetch_next()
        return self._before_backward(kept_x.take(), *grads, grad, sums)

    def _project(self, x: Tensor) -> tuple[list[Buffers], Sequence[Tensor], float]:
        queries, *others = inputs = self.mixer.input_buffers(x)
        for tile in self._tiles(second=False):
            mixing = self._before(tile, x[tile.tokens], self.work.arguments.at(tile.tokens))
            for buffers, values in zip(others, mixing.inputs[1:], strict=True):
                write(buffers, tile.tokens, values)
            if tile.has_queries:
                write(queries, tile.queries, mixing.inputs[0][tile.pick])
        return inputs, [weight.detach() for weight in mixing.weights], mixing.scale

    def _after_backward(self, x: Tensor, outs: Buffers, grad: Tensor, sums: GradientSums) -> Buffers:
        douts = self.mixer.output_buffers(x)
        for tile in self._tiles(second=True, graph=True):
            part, leaves = self._leaves(x, tile.rows)
            mixed = read(outs, tile.queries).detach().requires_grad_()
            with torch.enable_grad():
                y = self._after(tile, part, leaves, mixed)
            grad[tile.queries], dout = self._back([y], [grad[tile.queries]], [part, mixed], leaves, tile.rows, sums)
            write(douts, tile.queries, dout)
        return douts

    def _before_backward(
        self, x: Tensor, dinputs: list[Buffers], dweights: list[Tensor], grad: Tensor, sums: GradientSums
    ) -> Tensor:
        dx = grad if len(grad) == len(x) else torch.zeros_like(x)
        for tile in self._tiles(second=False, graph=True):
            part, leaves = self._leaves(x, tile.tokens)
            with torch.enable_grad():
                mixing = self._before(tile, part, leaves)
                outputs = [*mixing.inputs[1:], *([mixing.inputs[0][tile.pick]] if tile.has_queries else [])]
            grads = [read(buffers, tile.tokens).to(x.dtype) for buffers in dinputs[1:]]
            if tile.has_queries:
                grads.append(read(dinputs[0], tile.queries))
                if dx is not grad:
                    dx[tile.rows] = grad[tile.queries]
            for weight, dweight in zip(mixing.weights, dweights, strict=False):  # they go back with the first tile
                if weight.requires_grad:
                    outputs, grads = [*outputs, weight], [*grads, dweight.to(weight.dtype)]
            dweights = []
            dx[tile.tokens].add_(self._back(outputs, grads, [part], leaves, tile.tokens, sums)[0])
        return dx

    def _leaves(self, x: Tensor, rows: slice | Tensor) -> tuple[Tensor, list[Any]]:
        """The beginnings of a tile's graph."""
        leaves = self.work.arguments.at(rows)
        for n in self.learned:
            leaves[n] = leaves[n].detach().requires_grad_()
        return x[rows].detach().requires_grad_(), leaves

    def _back(
        self,
        outputs: list[Tensor],
        grads: list[Tensor],
        inputs: list[Tensor],
        leaves: list[Any],
        rows: slice | Tensor,
        sums: GradientSums,
    ) -> Sequence[Tensor]:
        found = sums.backward(outputs, grads, [*inputs, *(leaves[n] for n in self.learned)])
        for n, total, part in zip(self.learned, self.argument_grads, found[len(inputs) :], strict=True):
            if part is not None:
                total[self.work.arguments.index(n, rows)] += part
        return found[: len(inputs)]

    def _before(self, tile: Tile, x: Tensor, leaves: list[Any]) -> cut.Mixing:
        self._begin(tile, x)
        return cut.first_half(self.layer, x, self.work.arguments.call(leaves))

    def _after(self, tile: Tile, x: Tensor, leaves: list[Any], mixed: Tensor) -> Tensor:
        def mixer(_: cut.Mixing) -> Tensor:
            seed_dropout(x.device, self.work.seed, 1, tile.tokens.start)
            return mixed

        self._begin(tile, x)
        return cut.hidden_states(cut.run(self.layer, x, self.work.arguments.call(leaves), mixer))

    def _begin(self, tile: Tile, x: Tensor) -> None:
        self._tokens = x.new_empty(len(x), 0)
        seed_dropout(x.device, self.work.seed, 0, tile.tokens.start)

    def _tiles(self, *, second: bool, graph: bool = False) -> Iterator[Tile]:
        """The tiles of a half. While one is out, the submodules that it does not need cost nothing."""
        for has_queries, tiles in groupby(self.work.tiles, lambda tile: tile.has_queries):
            if has_queries or not second:
                with self._skipping("output" if second else "inputs" if has_queries else "keys", graph):
                    yield from tiles

    @contextlib.contextmanager
    def _skipping(self, half: Half, graph: bool) -> Iterator[None]:
        idle, unread = self.work.kind.skips[half]
        find = self.layer.get_submodule
        stubs = [(find(name), lambda *_, one=one, **__: one.zeros(self._tokens)) for name, one in idle.items()]
        with replaced(stubs), graph_only([find(name) for name in unread] if graph else []):
            yield
