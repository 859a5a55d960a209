"""Runs the token-wise halves of a layer on one tile at a time, with or without an autograd graph."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ulysft.mixers.base import MixerCall
from ulysft.model import layer_split
from ulysft.model.forward.layer_work import LayerWork, Tile
from ulysft.model.forward.tile_graph import TileGraph, tiled_projections, weights_saved_by_reference
from ulysft.model.gradients import GradientSums
from ulysft.model.patching import temporary_forwards
from ulysft.model.tiles import seed_dropout
from ulysft.model.token_values import Tokens
from ulysft.model.tracing.layer_spec import OutputSpec, Skips

# Why a tile's autograd graph is being recorded: in the forward pass to be kept, or in the backward pass to be used
# immediately. None stands for a pass that records no graph.
GraphUse = Literal["kept", "rebuilt"] | None


class LayerHalves:
    """The halves of one layer on one micro-batch.

    In its methods, `x` is the layer's input for all of this rank's tokens. `mixer_outputs` has the output of each mixer
    that a half passes, at only the tokens that the half computes. A first half ends at the mixer after those.
    """

    def __init__(self, layer: nn.Module, work: LayerWork, parameters: Sequence[Tensor]) -> None:
        self.layer = layer
        self._work = work
        self.parameter_grads = GradientSums(parameters, len(work.tiles))
        self._running_tile = torch.empty(0)  # It has no data, but the length, dtype and device of the running tile.

    def first_half_tiles(self, mixer_index: int, graph_use: GraphUse) -> Iterator[Tile]:
        """Yield every tile. While the caller works on one, the layer is set up to run up to this mixer."""
        half = self._work.spec.first_halves[mixer_index]
        all_tiles = self._work.tiles
        if not self._is_last_mixer(mixer_index):
            all_tiles = [tile.with_all_queries() for tile in all_tiles]
        for has_queries, tiles in groupby(all_tiles, lambda tile: tile.has_queries):
            with self._set_up_for(half.skips if has_queries else half.skips_without_queries, graph_use):
                yield from tiles

    def second_half_tiles(self, graph_use: GraphUse, routing_skips: Skips | None = None) -> Iterator[Tile]:
        """Yield the tiles with queries. While the caller works on one, the layer is set up to run its second half.

        With `routing_skips`, it is set up to run only as far as its experts.
        """
        skips = self._work.spec.second_half_skips
        if routing_skips is not None:
            # Leaving out a module with dropout would change the masks of the modules after it.
            unused = {name: output for name, output in routing_skips.unused.items() if not self._has_dropout(name)}
            skips = Skips(unused | dict(skips.unused), unread=())
        with self._set_up_for(skips, graph_use):
            yield from (tile for tile in self._work.tiles if tile.has_queries)

    def run_first_half(self, tile: Tile, x: Tensor, mixer_outputs: Sequence[Tensor]) -> MixerCall:
        """Return the call of the next mixer. If that is the last one, store the values that the layer shares."""
        arguments, _ = self._arguments_at(tile.tokens)
        call = self._run(layer_split.run_first_half, tile, x[tile.tokens], arguments, mixer_outputs)
        self._store_shared_values(tile, arguments, mixer_index=len(mixer_outputs))
        return call

    def record_first_half(
        self, tile: Tile, x: Tensor, mixer_outputs: Sequence[Tensor], graph_use: GraphUse
    ) -> tuple[MixerCall, TileGraph]:
        """Do as `run_first_half` does, with autograd on.

        The graph's outputs are the mixer's inputs that have a gradient, with the queries last. They are followed by the
        shared values, if the mixer is the layer's last.
        """
        arguments, trainable_arguments = self._arguments_at(tile.tokens)
        tile_x, *mixer_outputs = map(_as_leaf, (x[tile.tokens], *mixer_outputs))
        with torch.enable_grad():
            call = self._run(layer_split.run_first_half, tile, tile_x, arguments, mixer_outputs)
            outputs = [tensor for tensor in call.inputs[1:] if tensor.is_floating_point()]
            if tile.has_queries:
                outputs.append(call.inputs[0][tile.queries_in_tile])
            if self._is_last_mixer(len(mixer_outputs)):
                for key, value in self._work.shared_writes.items():
                    outputs += value.trainable_leaves_of(arguments.shared[key])
            edges: list[Any] = [get_gradient_edge(output) for output in outputs]
        if graph_use == "kept":  # A rebuilt graph skips the projections whose values no gradient needs.
            self._store_shared_values(tile, arguments, mixer_index=len(mixer_outputs))
        inputs = [tensor for tensor in (tile_x, *mixer_outputs) if tensor.requires_grad]
        return call, TileGraph(edges, inputs, trainable_arguments, call.weights)

    def run_second_half(self, tile: Tile, x: Tensor, mixer_outputs: Sequence[Tensor]) -> Tensor:
        """Return the layer's output at the tile's queries."""
        arguments, _ = self._arguments_at(tile.queries)
        return self._run(layer_split.run_second_half, tile, x[tile.queries], arguments, mixer_outputs)

    def record_second_half(self, tile: Tile, x: Tensor, mixer_outputs: Sequence[Tensor]) -> tuple[Tensor, TileGraph]:
        """Do as `run_second_half` does, with autograd on."""
        arguments, trainable_arguments = self._arguments_at(tile.queries)
        tile_x, *mixer_outputs = map(_as_leaf, (x[tile.queries], *mixer_outputs))
        with torch.enable_grad():
            y = self._run(layer_split.run_second_half, tile, tile_x, arguments, mixer_outputs)
            edge = get_gradient_edge(y)
        inputs = [tensor for tensor in (tile_x, *mixer_outputs) if tensor.requires_grad]
        return y, TileGraph([edge], inputs, trainable_arguments)

    def backpropagate(self, graph: TileGraph, output_grads: list[Tensor], tokens: Tokens) -> list[Tensor]:
        """Return the gradients of the graph's inputs: that of x, and then those of the differentiable mixers' outputs.

        The gradients of the parameters, the arguments and the earlier layers' shared values are added to their sums.
        """
        grads = self.parameter_grads.backward(graph.outputs, output_grads, [*graph.inputs, *graph.arguments])
        input_grads, argument_grads = grads[: len(graph.inputs)], iter(grads[len(graph.inputs) :])
        for values in (self._work.arguments, *self._work.shared_reads.values()):
            for index in values.trainable_indexes:
                if (grad := next(argument_grads)) is not None:
                    values.add_grad(index, tokens, grad)
        return [
            torch.zeros_like(tensor) if grad is None else grad
            for tensor, grad in zip(graph.inputs, input_grads, strict=True)
        ]

    def _has_dropout(self, name: str) -> bool:
        modules = self.layer.get_submodule(name).modules()
        return any(isinstance(module, nn.Dropout) and module.p > 0 for module in modules)

    def _is_last_mixer(self, mixer_index: int) -> bool:
        return mixer_index == len(self._work.mixer_plans) - 1

    def _arguments_at(self, tokens: Tokens) -> tuple[layer_split.CallArguments, list[Tensor]]:
        """Return the layer's arguments at these tokens, and the tensors among them that need a gradient."""
        (args, kwargs), trainable = self._work.arguments.at(tokens)
        shared = {}
        for key, values in self._work.shared_reads.items():
            shared[key], trainable_shared = values.at(tokens)
            trainable += trainable_shared
        return layer_split.CallArguments(args, kwargs, shared), trainable

    def _store_shared_values(self, tile: Tile, arguments: layer_split.CallArguments, mixer_index: int) -> None:
        if self._is_last_mixer(mixer_index):
            for key, values in self._work.shared_writes.items():
                values.store(tile.tokens, arguments.shared[key])

    def _run(
        self,
        half: Callable[..., Any],
        tile: Tile,
        tile_x: Tensor,
        arguments: layer_split.CallArguments,
        mixer_outputs: Sequence[Tensor],
    ) -> Any:
        """Call one of the two functions of `layer_split`, with dropout seeded for this tile."""

        def seed(mixers_passed: int) -> None:
            seed_dropout(tile_x.device, self._work.dropout_seed, mixers_passed, tile.tokens.start)

        def answers() -> Iterator[Tensor]:
            for mixers_passed, output in enumerate(mixer_outputs, 1):
                # Seeding again makes the later masks independent of how much was skipped before the mixer.
                seed(mixers_passed)
                yield output

        self._running_tile = tile_x.new_empty(len(tile_x), 0)
        seed(0)
        return half(self.layer, tile_x, arguments, answers())

    @contextlib.contextmanager
    def _set_up_for(self, skips: Skips, graph_use: GraphUse) -> Iterator[None]:
        """Inside this context, the submodules that a half does not need cost nothing, and its graph suits its use."""
        layer = self.layer
        stubs = [(layer.get_submodule(name), self._zeros_stub(output)) for name, output in skips.unused.items()]
        with contextlib.ExitStack() as stack:
            stack.enter_context(temporary_forwards(stubs))
            if graph_use == "rebuilt":
                unread = [layer.get_submodule(name) for name in skips.unread]
                stack.enter_context(tiled_projections(layer, self.parameter_grads, unread))
            elif graph_use == "kept":
                stack.enter_context(tiled_projections(layer, self.parameter_grads, unread=[]))
                stack.enter_context(weights_saved_by_reference())
            yield

    def _zeros_stub(self, output: OutputSpec) -> Callable[..., Tensor]:
        """Return a `forward` that gives zeros in place of this output, for whichever tile is running."""
        return lambda *_, **__: output.zeros(self._running_tile)


def _as_leaf(tensor: Tensor) -> Tensor:
    """Return the tensor as an input of a new graph. An integer output of a mixer needs no gradient."""
    return tensor.detach().requires_grad_(tensor.is_floating_point())
