"""The schedule of one decoder layer: its first half tile by tile, the mixer on all tokens, and its second half.

The forward pass saves the layer's input, the mixer's output, and the mixer's few small statistics. The backward
pass recomputes the two token-wise halves, tile by tile, but not the mixer. A layer that keeps its activations records
each tile's autograd graph during the forward pass instead, and recomputes nothing.

It all happens inside one call of the layer, which is one ZeRO-3 unit. So neither the number of tiles on a rank nor
their routing can change which collectives the rank calls.
"""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

from ulysft.mixers.all_to_all import ExchangeBuffer, read_buffers, write_buffers
from ulysft.mixers.base import Buffers, MixerCall
from ulysft.model import layer_split
from ulysft.model.forward.layer_work import LayerWork, Tile
from ulysft.model.forward.offload import SavedTensor
from ulysft.model.forward.tile_graph import TileGraph, tiled_projections, weights_saved_by_reference
from ulysft.model.gradients import GradientSums
from ulysft.model.patching import temporary_forwards
from ulysft.model.submodules import trainable_parameters
from ulysft.model.tiles import seed_dropout
from ulysft.model.tracing.layer_spec import Half, OutputSpec

# Why a tile's autograd graph is being recorded: in the forward pass to be kept, or in the backward pass to be used
# immediately. None stands for a pass that records no graph.
GraphUse = Literal["kept", "rebuilt"] | None
# The two halves of a layer draw their dropout masks from different seeds.
_FIRST_HALF, _SECOND_HALF = 0, 1


class MixerInputs(NamedTuple):
    """What the first half of a layer gives, for all of this rank's tokens."""

    buffers: list[Buffers]
    weights: Sequence[Tensor]
    scale: float

    def copy(self) -> MixerInputs:
        """Return the same tensors in new lists, because a mixer empties the lists that it is given."""
        return self._replace(buffers=[list(buffers) for buffers in self.buffers])


def run_layer(layer: nn.Module, x: Tensor, *, work: LayerWork) -> Tensor:
    """Takes the place of the layer's `forward`, and maps [this rank's tokens, hidden] to [its queries, hidden]."""
    if not torch.is_grad_enabled():
        work = replace(work, saves="nothing", keeps_activations=False)
        return _LayerSchedule(layer, work, parameters=[]).forward(x)
    parameters = trainable_parameters(layer)
    trainable_arguments = [work.arguments.leaves[index] for index in work.arguments.trainable_indexes]
    return _LayerFunction.apply(_LayerSchedule(layer, work, parameters), x, *trainable_arguments, *parameters)


class _LayerFunction(torch.autograd.Function):
    """Makes a complete layer one node of the autograd graph. The tensors after `x` are passed only to get gradients."""

    @staticmethod
    def forward(ctx: Any, schedule: _LayerSchedule, x: Tensor, *arguments_and_parameters: Tensor) -> Tensor:
        ctx.schedule = schedule
        return schedule.forward(x.detach())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        schedule = ctx.schedule
        del ctx.schedule  # The graph lives as long as the loss does, and must not hold the schedule's tensors.
        dx = schedule.backward(grad)
        return None, dx, *schedule.argument_grads, *schedule.parameter_grads.totals()


class _LayerSchedule:
    """The forward and the backward pass of one layer on one micro-batch."""

    def __init__(self, layer: nn.Module, work: LayerWork, parameters: Sequence[Tensor]) -> None:
        self.layer = layer
        self.work = work
        self.parameter_grads = GradientSums(parameters, len(work.tiles))
        self.argument_grads: list[Tensor] = []  # One for each of the trainable arguments.
        self._trainable_arguments = work.arguments.trainable_indexes
        self._output_layouts: list[ExchangeBuffer] = []  # The buffers of the mixer's output, without their data.
        self._running_tile = torch.empty(0)  # It has no data, but the length, dtype and device of the running tile.
        # A layer that keeps its activations fills these in its forward pass, and empties them in its backward pass.
        self._kept_mixer_inputs: MixerInputs | None = None
        self._first_half_graphs: deque[TileGraph] = deque()
        self._second_half_graphs: deque[TileGraph] = deque()

    def forward(self, x: Tensor) -> Tensor:
        work = self.work
        # The layer below began to copy its saved tensors to the host before its MLP ran, so this wait is short.
        work.offloader.finish_stores()
        saved = []
        if work.saves != "nothing":
            saved.append(SavedTensor(work.offloader, x))

        outs, mixer_state = work.mixer_plan.forward(*self._mixer_inputs(x))
        if work.saves == "input and mixer output":
            saved += [SavedTensor(work.offloader, out.flat) for out in outs]
            saved += [SavedTensor(work.offloader, tensor) for tensor in mixer_state]
        self._output_layouts = [replace(out, flat=x.new_empty(0)) for out in outs]
        if saved:
            work.offloader.push(saved)

        y = x.new_empty(work.query_count, x.shape[1])
        for tile in self._second_half_tiles("kept" if work.keeps_activations else None):
            if work.keeps_activations:
                y[tile.output_rows], graph = self._record_second_half(tile, x, outs)
                self._second_half_graphs.append(graph)
            else:
                leaves = work.arguments.leaves_at(tile.queries)
                y[tile.output_rows] = self._run_second_half(
                    tile, x[tile.queries], leaves, read_buffers(outs, tile.output_rows)
                )
        return y

    def backward(self, grad: Tensor) -> Tensor:
        """Return the input's gradient. It is computed in place of `grad`, which nothing else reads, to save memory."""
        work = self.work
        saved_input, *saved_by_mixer = work.offloader.pop()
        x = saved_input.take(needed_again=True)
        if saved_by_mixer:
            outs, mixer_state = self._take_mixer_results(saved_by_mixer)
        else:
            outs, mixer_state = work.mixer_plan.forward(*self._mixer_inputs(x))
        self.argument_grads = [torch.zeros_like(work.arguments.leaves[index]) for index in self._trainable_arguments]

        douts = self._second_half_backward(x, outs, grad)

        inputs, weights, scale = self._mixer_inputs(x)
        self._kept_mixer_inputs = None
        # Memory peaks in the mixer. So an offloaded input is freed now, and fetched again during the last round.
        del x
        dinputs, dweights = work.mixer_plan.backward(
            douts, inputs, outs, mixer_state, weights, scale, saved_input.prefetch
        )

        work.offloader.prefetch_next_layer()
        return self._first_half_backward(saved_input.take(), dinputs, dweights, grad)

    def _take_mixer_results(self, saved: Sequence[SavedTensor]) -> tuple[Buffers, list[Tensor]]:
        """Return what the mixer's forward pass returned, from the tensors that `forward` has saved of it."""
        rounds = len(self._output_layouts)
        outs = [
            replace(layout, flat=tensor.take())
            for layout, tensor in zip(self._output_layouts, saved[:rounds], strict=True)
        ]
        return outs, [tensor.take() for tensor in saved[rounds:]]

    def _mixer_inputs(self, x: Tensor) -> MixerInputs:
        """Run the first half on every tile, unless the forward pass has kept its results."""
        if self._kept_mixer_inputs is not None:
            return self._kept_mixer_inputs.copy()
        keeps_activations = self.work.keeps_activations
        input_buffers = self.work.mixer_plan.input_buffers(x)
        for tile in self._first_half_tiles("kept" if keeps_activations else None):
            if keeps_activations:
                call, graph = self._record_first_half(tile, x)
                self._first_half_graphs.append(graph)
            else:
                call = self._run_first_half(tile, x[tile.tokens], self.work.arguments.leaves_at(tile.tokens))
            # The first input is needed only for the queries, and the others for all tokens.
            for buffers, values in zip(input_buffers[1:], call.inputs[1:], strict=True):
                write_buffers(buffers, tile.tokens, values)
            if tile.has_queries:
                write_buffers(input_buffers[0], tile.output_rows, call.inputs[0][tile.queries_in_tile])

        # The weights and the scale are the same for every tile.
        inputs = MixerInputs(input_buffers, [weight.detach() for weight in call.weights], call.scale)
        if keeps_activations:
            self._kept_mixer_inputs = inputs.copy()
        return inputs

    def _second_half_backward(self, x: Tensor, outs: Buffers, grad: Tensor) -> Buffers:
        """Return the gradient of the mixer's output, and turn `grad` into what reaches the input past the mixer."""
        keeps_activations = self.work.keeps_activations
        douts = self.work.mixer_plan.output_buffers(x)
        for tile in self._second_half_tiles(None if keeps_activations else "rebuilt"):
            graph = (
                self._second_half_graphs.popleft() if keeps_activations else self._record_second_half(tile, x, outs)[1]
            )
            grad[tile.output_rows], dout = self._backpropagate(graph, [grad[tile.output_rows]], tile.queries)
            write_buffers(douts, tile.output_rows, dout)
        return douts

    def _first_half_backward(self, x: Tensor, dinputs: list[Buffers], dweights: list[Tensor], grad: Tensor) -> Tensor:
        """Return the input's gradient: `grad`, which has come past the mixer, plus what has come through it."""
        keeps_activations = self.work.keeps_activations
        all_tokens_are_queries = len(grad) == len(x)
        dx = grad if all_tokens_are_queries else torch.zeros_like(x)
        for tile in self._first_half_tiles(None if keeps_activations else "rebuilt"):
            graph = self._first_half_graphs.popleft() if keeps_activations else self._record_first_half(tile, x)[1]
            # These are in the order of the outputs in `_record_first_half`.
            output_grads = [read_buffers(buffers, tile.tokens).to(x.dtype) for buffers in dinputs[1:]]
            if tile.has_queries:
                output_grads.append(read_buffers(dinputs[0], tile.output_rows))
                if not all_tokens_are_queries:
                    dx[tile.queries] = grad[tile.output_rows]

            # The gradients of the mixer's own weights go back once, with the first tile.
            if tile is self.work.tiles[0]:
                for weight, dweight in zip(graph.mixer_weights, dweights, strict=True):
                    if weight.requires_grad:
                        graph.outputs.append(weight)
                        output_grads.append(dweight.to(weight.dtype))
            dx[tile.tokens].add_(self._backpropagate(graph, output_grads, tile.tokens)[0])
        return dx

    def _record_first_half(self, tile: Tile, x: Tensor) -> tuple[MixerCall, TileGraph]:
        """Run the first half on a tile with autograd on. The graph's outputs are the mixer's inputs, queries last."""
        tile_x, leaves = self._detached_inputs(x, tile.tokens)
        with torch.enable_grad():
            call = self._run_first_half(tile, tile_x, leaves)
            outputs = list(call.inputs[1:])
            if tile.has_queries:
                outputs.append(call.inputs[0][tile.queries_in_tile])
            edges: list[Any] = [get_gradient_edge(output) for output in outputs]
        return call, TileGraph(edges, [tile_x], [leaves[index] for index in self._trainable_arguments], call.weights)

    def _record_second_half(self, tile: Tile, x: Tensor, outs: Buffers) -> tuple[Tensor, TileGraph]:
        """Run the second half on a tile with autograd on. The graph's inputs are the layer's and the mixer's output."""
        tile_x, leaves = self._detached_inputs(x, tile.queries)
        mixer_output = read_buffers(outs, tile.output_rows).detach().requires_grad_()
        with torch.enable_grad():
            y = self._run_second_half(tile, tile_x, leaves, mixer_output)
            edge = get_gradient_edge(y)
        return y, TileGraph([edge], [tile_x, mixer_output], [leaves[index] for index in self._trainable_arguments])

    def _detached_inputs(self, x: Tensor, tokens: slice | Tensor) -> tuple[Tensor, list[Any]]:
        """Return the layer's input and arguments at these tokens, as the leaves of a new graph."""
        leaves = self.work.arguments.leaves_at(tokens)
        for index in self._trainable_arguments:
            leaves[index] = leaves[index].detach().requires_grad_()
        return x[tokens].detach().requires_grad_(), leaves

    def _backpropagate(self, graph: TileGraph, output_grads: list[Tensor], tokens: slice | Tensor) -> Sequence[Tensor]:
        """Return the gradients of the graph's inputs, and add those of its parameters and arguments to their sums."""
        grads = self.parameter_grads.backward(graph.outputs, output_grads, [*graph.inputs, *graph.arguments])
        tile_argument_grads = grads[len(graph.inputs) :]
        for index, total, grad in zip(self._trainable_arguments, self.argument_grads, tile_argument_grads, strict=True):
            if grad is not None:
                total[self.work.arguments.subscript(index, tokens)] += grad
        return grads[: len(graph.inputs)]

    def _run_first_half(self, tile: Tile, x: Tensor, leaves: list[Any]) -> MixerCall:
        self._start_tile(tile, x)
        return layer_split.run_first_half(self.layer, x, self.work.arguments.unflatten(leaves))

    def _run_second_half(self, tile: Tile, x: Tensor, leaves: list[Any], mixer_output: Tensor) -> Tensor:
        def answer_for_mixer(_: MixerCall) -> Tensor:
            # Seeding here makes the second half's masks independent of how much of the first half was skipped.
            seed_dropout(x.device, self.work.dropout_seed, _SECOND_HALF, tile.tokens.start)
            return mixer_output

        self._start_tile(tile, x)
        output = layer_split.run_with_mixer(self.layer, x, self.work.arguments.unflatten(leaves), answer_for_mixer)
        return layer_split.output_hidden_states(output)

    def _start_tile(self, tile: Tile, x: Tensor) -> None:
        self._running_tile = x.new_empty(len(x), 0)
        seed_dropout(x.device, self.work.dropout_seed, _FIRST_HALF, tile.tokens.start)

    def _first_half_tiles(self, graph_use: GraphUse) -> Iterator[Tile]:
        """Yield every tile. While the caller works on one, the layer is set up to run its first half."""
        for has_queries, tiles in groupby(self.work.tiles, lambda tile: tile.has_queries):
            with self._set_up_for("first" if has_queries else "first without queries", graph_use):
                yield from tiles

    def _second_half_tiles(self, graph_use: GraphUse) -> Iterator[Tile]:
        """Yield the tiles with queries. While the caller works on one, the layer is set up to run its second half."""
        with self._set_up_for("second", graph_use):
            yield from (tile for tile in self.work.tiles if tile.has_queries)

    @contextlib.contextmanager
    def _set_up_for(self, half: Half, graph_use: GraphUse) -> Iterator[None]:
        """Inside this context, the submodules that `half` does not need cost nothing, and its graph suits its use."""
        layer = self.layer
        skips = self.work.spec.skips[half]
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
