"""The schedule of one decoder layer.

Forward keeps the layer's input, the attention's output and its log-sum-exp. Backward recomputes the two token-wise
halves, tile by tile, and never attention. It all happens inside one call of the layer, which is one ZeRO-3 unit, so
the number of tiles on a rank cannot change which collectives it calls.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.attention.exchange import ExchangeBuffer, read, write
from ulysft.attention.ulysses import Attention
from ulysft.families import Llama
from ulysft.model.arena import Arena, SavedTensor
from ulysft.model.tiles import GradientSums, graph_only, trainable


class Tile(NamedTuple):
    """Some of this rank's tokens. Those that `pick` takes are queries, and are the rows `queries` of the output."""

    tokens: slice
    queries: slice
    pick: slice | Tensor = slice(None)

    @property
    def has_queries(self) -> bool:
        return self.queries.stop > self.queries.start


@dataclass(frozen=True)
class LayerWork:
    """All that a layer needs to know of the micro-batch."""

    family: Llama
    attention: Attention
    tiles: Sequence[Tile]
    cos: Tensor  # [this rank's tokens, 1, dim]
    sin: Tensor
    arena: Arena
    keep_attention: bool
    seed: int | None  # of dropout; None without it


def run_layer(layer: Any, x: Tensor, *, work: LayerWork) -> Tensor:
    """Takes the place of the layer's `forward`. [this rank's tokens, hidden] -> [this rank's queries, hidden]."""
    if torch.is_grad_enabled():
        return _Layer.apply(_Schedule(layer, work), x, *trainable(layer))
    return _Schedule(layer, work).forward(x, keep=False)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, schedule: _Schedule, x: Tensor, *parameters: Tensor) -> Tensor:
        ctx.schedule, ctx.parameters = schedule, parameters
        return schedule.forward(x.detach(), keep=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        sums, schedule = GradientSums(ctx.parameters), ctx.schedule
        del ctx.schedule  # the graph lives as long as the loss does
        return None, schedule.backward(grad, sums), *sums.totals()


class _Schedule:
    def __init__(self, layer: Any, work: LayerWork) -> None:
        self.layer, self.work, self.attention = layer, work, work.attention
        config = layer.self_attn.config
        self.heads, self.kv_heads = config.num_attention_heads, config.num_key_value_heads
        self.scale: float = layer.self_attn.scaling
        self.layouts: list[ExchangeBuffer] = []  # of the kept outputs

    def forward(self, x: Tensor, keep: bool) -> Tensor:
        arena = self.work.arena
        arena.settle()  # the layer below has had its MLP's time to send what it kept
        kept = [SavedTensor(arena, x)] if keep else []
        outs, lses = self.attention.forward(*self._project(x), self.scale)
        if keep and self.work.keep_attention:
            kept += [SavedTensor(arena, tensor) for tensor in (*(out.flat for out in outs), *lses)]
            self.layouts = [replace(out, flat=x.new_empty(0)) for out in outs]
        if keep:
            arena.push(kept)
        y = x.new_empty(self.attention.queries[self.attention.peers.rank], x.shape[1])
        for tile in self.work.tiles:
            if tile.has_queries:
                y[tile.queries] = self._after(tile, x[tile.tokens][tile.pick], read(outs, tile.queries, self.heads))
        return y

    def backward(self, grad: Tensor, sums: GradientSums) -> Tensor:
        """`grad` is ours alone, and is turned into the input's gradient in place: that saves a tensor of its size."""
        kept_x, *kept = self.work.arena.pop()
        x = kept_x.take(again=True)
        if kept:
            outs = [replace(layout, flat=one.take()) for layout, one in zip(self.layouts, kept, strict=False)]
            lses = [one.take() for one in kept[len(outs) :]]
        else:
            outs, lses = self.attention.forward(*self._project(x), self.scale)
        douts = self._after_backward(x, outs, grad, sums)
        qkv = self._project(x)
        del x  # attention is the peak; an offloaded input is fetched again during its last turn
        grads = self.attention.backward(douts, *qkv, outs, lses, self.scale, kept_x.fetch)
        self.work.arena.fetch_next()
        return self._before_backward(kept_x.take(), *grads, grad, sums)

    def _project(self, x: Tensor) -> tuple[list[ExchangeBuffer], list[ExchangeBuffer], list[ExchangeBuffer]]:
        qs, ks, vs = self.attention.query_buffers(x), self.attention.key_buffers(x), self.attention.key_buffers(x)
        for tile in self.work.tiles:
            k, v, *q = self._before(tile, x[tile.tokens])
            write(ks, tile.tokens, k)
            write(vs, tile.tokens, v)
            if q:
                write(qs, tile.queries, q[0])
        return qs, ks, vs

    def _after_backward(
        self, x: Tensor, outs: list[ExchangeBuffer], grad: Tensor, sums: GradientSums
    ) -> list[ExchangeBuffer]:
        douts = self.attention.query_buffers(x)
        with self._graph_only():
            for tile in self.work.tiles:
                if tile.has_queries:
                    inputs = [x[tile.tokens][tile.pick].detach(), read(outs, tile.queries, self.heads)]
                    with torch.enable_grad():
                        y = self._after(tile, *(one.requires_grad_() for one in inputs))
                    grad[tile.queries], dout = sums.backward([y], [grad[tile.queries]], inputs)
                    write(douts, tile.queries, dout)
        return douts

    def _before_backward(
        self,
        x: Tensor,
        dqs: list[ExchangeBuffer],
        dks: list[ExchangeBuffer],
        dvs: list[ExchangeBuffer],
        grad: Tensor,
        sums: GradientSums,
    ) -> Tensor:
        dx = grad if len(grad) == len(x) else torch.zeros_like(x)
        with self._graph_only():
            for tile in self.work.tiles:
                grads = [read(buffers, tile.tokens, self.kv_heads).to(x.dtype) for buffers in (dks, dvs)]
                if tile.has_queries:
                    grads.append(read(dqs, tile.queries, self.heads))
                    if dx is not grad:
                        dx[tile.tokens][tile.pick] = grad[tile.queries]
                with torch.enable_grad():
                    part = x[tile.tokens].detach().requires_grad_()
                    outputs = self._before(tile, part)
                dx[tile.tokens].add_(sums.backward(outputs, grads, [part])[0])
        return dx

    def _before(self, tile: Tile, x: Tensor) -> list[Tensor]:
        """k, v and, if the tile has queries, q."""
        family, cos, sin = self.work.family, self.work.cos[tile.tokens], self.work.sin[tile.tokens]
        self._seed(0, tile, x.device)
        normed = self.layer.input_layernorm(x)
        k, v = family.key_value(self.layer, normed)
        outputs = [_rotate(k, cos, sin), v]
        if tile.has_queries:
            outputs.append(_rotate(family.query(self.layer, normed[tile.pick]), cos[tile.pick], sin[tile.pick]))
        return outputs

    def _after(self, tile: Tile, x: Tensor, attended: Tensor) -> Tensor:
        self._seed(1, tile, x.device)
        return self.work.family.after(self.layer, x, attended.flatten(1))

    def _graph_only(self) -> Any:
        return graph_only([self.layer.get_submodule(name) for name in self.work.family.unread])

    def _seed(self, half: int, tile: Tile, device: torch.device) -> None:
        """Dropout depends on the place alone. So recomputing replays it, and a checkpoint needs no random state."""
        if self.work.seed is not None:
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(hash((self.work.seed, half, tile.tokens.start)) % 2**63)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat((-second, first), dim=-1) * sin
