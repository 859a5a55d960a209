"""The schedule of one decoder layer: its first half tile by tile, the mixer on all tokens, and its second half.

The forward pass saves the layer's input, the mixer's output, and the mixer's few small statistics. The backward
pass recomputes the two token-wise halves, tile by tile, but not the mixer. A layer that keeps its activations records
each tile's autograd graph during the forward pass instead, and recomputes nothing.

A layer may also have several mixers, each with a first half of its own, or none at all. `second_half.py` runs what
follows them, including any routed experts.

It all happens inside one call of the layer, which is one ZeRO-3 unit. So neither the number of tiles on a rank nor
their routing can change which collectives the rank calls.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.mixers.all_to_all import ExchangeBuffer, read_buffers, write_buffers
from ulysft.mixers.base import Buffers
from ulysft.mixers.registry import mixer_class_for
from ulysft.model.forward.halves import LayerHalves
from ulysft.model.forward.layer_work import LayerWork, Tile
from ulysft.model.forward.offload import SavedTensor
from ulysft.model.forward.second_half import SecondHalf
from ulysft.model.forward.tile_graph import TileGraph
from ulysft.model.submodules import trainable_parameters


class MixerInputs(NamedTuple):
    """What a first half of a layer gives, for all of this rank's tokens."""

    buffers: list[Buffers]
    weights: Sequence[Tensor]
    scale: float
    plan_arguments: Mapping[str, Any]

    def copy(self) -> MixerInputs:
        """Return the same tensors in new lists, because a mixer empties the lists that it is given."""
        return self._replace(buffers=[list(buffers) for buffers in self.buffers])


class _MixerResult(NamedTuple):
    """What the forward pass of a mixer returns."""

    outs: Buffers
    state: list[Tensor]  # The other tensors that its backward pass needs.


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
        return None, dx, *schedule.work.arguments.pop_grads(), *schedule.halves.parameter_grads.totals()


class _LayerSchedule:
    """The forward and the backward pass of one layer on one micro-batch. Its mixers are known by their index."""

    def __init__(self, layer: nn.Module, work: LayerWork, parameters: Sequence[Tensor]) -> None:
        self.work = work
        self.halves = LayerHalves(layer, work, parameters)
        self._second_half = SecondHalf(self.halves, work)
        shapes = work.spec.mixer_shapes
        self._differentiable = [index for index, shape in enumerate(shapes) if mixer_class_for(shape).is_differentiable]
        # For each mixer: the buffers of its output without their data, and the number of its other tensors.
        self._saved_layouts: list[tuple[list[ExchangeBuffer], int]] = []
        # A layer that keeps its activations fills these in its forward pass, and empties them in its backward pass.
        self._kept_mixer_inputs: dict[int, MixerInputs] = {}
        self._first_half_graphs: dict[int, deque[TileGraph]] = defaultdict(deque)

    def forward(self, x: Tensor) -> Tensor:
        work = self.work
        # The layer below began to copy its saved tensors to the host before its MLP ran, so this wait is short.
        work.offloader.finish_stores()
        saved = []
        if work.saves != "nothing":
            saved.append(SavedTensor(work.offloader, x))

        results = self._run_mixers(x)
        for outs, state in results:
            if work.saves == "input and mixer output":
                saved += [SavedTensor(work.offloader, tensor) for tensor in (*(out.flat for out in outs), *state)]
            # A layer of a recomputed group saves nothing now, but its backward pass gets what its second run saves.
            self._saved_layouts.append(([replace(out, flat=x.new_empty(0)) for out in outs], len(state)))
        if saved:
            work.offloader.push(saved)

        return self._second_half.forward(x, partial(_outputs_at_queries, results))

    def backward(self, grad: Tensor) -> Tensor:
        """Return the input's gradient. It is computed in place of `grad`, which nothing else reads, to save memory."""
        work = self.work
        saved_input, *saved_by_mixers = work.offloader.pop()
        x = saved_input.take(needed_again=True)
        results = self._take_mixer_results(saved_by_mixers) if saved_by_mixers else self._run_mixers(x)

        douts = self._second_half_backward(x, results, grad)

        for index in reversed(self._differentiable):
            inputs = self._mixer_inputs(x, results[:index])
            self._kept_mixer_inputs.pop(index, None)
            # Memory peaks in the mixer. So an offloaded input is freed now, and fetched again during the last round.
            del x
            dinputs, dweights = work.mixer_plans[index].backward(
                douts.pop(),
                inputs.buffers,
                *results[index],
                inputs.weights,
                inputs.scale,
                saved_input.prefetch,
                **inputs.plan_arguments,
            )

            if not douts:
                work.offloader.prefetch_next_layer()
            x = saved_input.take(needed_again=bool(douts))
            grad = self._at_all_tokens(grad, x)
            self._first_half_backward(x, results[:index], dinputs, dweights, grad, douts)
            del dinputs
        if not self._differentiable:
            work.offloader.prefetch_next_layer()
        return self._at_all_tokens(grad, x)

    def _run_mixers(self, x: Tensor) -> list[_MixerResult]:
        """Run each mixer with its first half."""
        results: list[_MixerResult] = []
        for plan in self.work.mixer_plans:
            buffers, weights, scale, plan_arguments = self._mixer_inputs(x, results)
            results.append(_MixerResult(*plan.forward(buffers, weights, scale, **plan_arguments)))
        return results

    def _take_mixer_results(self, saved: Sequence[SavedTensor]) -> list[_MixerResult]:
        """Return what `_run_mixers` returned in the forward pass, from the tensors that were saved of it."""
        tensors = (tensor.take() for tensor in saved)
        results = []
        for layouts, state_count in self._saved_layouts:
            outs = [replace(layout, flat=next(tensors)) for layout in layouts]
            results.append(_MixerResult(outs, list(islice(tensors, state_count))))
        return results

    def _mixer_inputs(self, x: Tensor, earlier: Sequence[_MixerResult]) -> MixerInputs:
        """Run the first half of the mixer after the `earlier` ones, unless the forward pass has kept its results."""
        index = len(earlier)
        if index in self._kept_mixer_inputs:
            return self._kept_mixer_inputs[index].copy()
        keeps_activations = self.work.keeps_activations and index in self._differentiable
        input_buffers = self.work.mixer_plans[index].input_buffers(x)
        for tile in self.halves.first_half_tiles(index, "kept" if keeps_activations else None):
            if keeps_activations:
                call, graph = self.halves.record_first_half(tile, x, _outputs_at_tokens(earlier, tile), "kept")
                self._first_half_graphs[index].append(graph)
            else:
                call = self.halves.run_first_half(tile, x, _outputs_at_tokens(earlier, tile))
            # The first input is needed only for the queries, and the others for all tokens.
            for buffers, values in zip(input_buffers[1:], call.inputs[1:], strict=True):
                write_buffers(buffers, tile.tokens, values)
            if tile.has_queries:
                write_buffers(input_buffers[0], tile.output_rows, call.inputs[0][tile.queries_in_tile])

        # The weights, the scale and the plan's arguments are the same for every tile.
        inputs = MixerInputs(
            input_buffers, [weight.detach() for weight in call.weights], call.scale, call.plan_arguments
        )
        if keeps_activations:
            self._kept_mixer_inputs[index] = inputs.copy()
        return inputs

    def _second_half_backward(self, x: Tensor, results: Sequence[_MixerResult], grad: Tensor) -> list[Buffers]:
        """Return the gradients of the differentiable mixers' outputs, and turn `grad` into what bypasses them."""
        douts = [self.work.mixer_plans[index].output_buffers(x) for index in self._differentiable]
        for tile, tile_douts in self._second_half.backward(x, partial(_outputs_at_queries, results), grad):
            for buffers, tile_dout in zip(douts, tile_douts, strict=True):
                write_buffers(buffers, tile.output_rows, tile_dout)
        return douts

    def _first_half_backward(
        self,
        x: Tensor,
        earlier: Sequence[_MixerResult],
        dinputs: list[Buffers],
        dweights: list[Tensor],
        dx: Tensor,
        earlier_douts: Sequence[Buffers],
    ) -> None:
        """Add what has come through a mixer to `dx`, and to the gradients of the earlier mixers' outputs."""
        index = len(earlier)
        keeps_activations = self.work.keeps_activations
        for tile in self.halves.first_half_tiles(index, None if keeps_activations else "rebuilt"):
            if keeps_activations:
                graph = self._first_half_graphs[index].popleft()
            else:
                graph = self.halves.record_first_half(tile, x, _outputs_at_tokens(earlier, tile), "rebuilt")[1]
            # These are in the order of the outputs in `record_first_half`.
            output_grads = [read_buffers(buffers, tile.tokens).to(x.dtype) for buffers in dinputs[1:]]
            if tile.has_queries:
                output_grads.append(read_buffers(dinputs[0], tile.output_rows))
            if index == len(self.work.mixer_plans) - 1:
                for values in self.work.shared_writes.values():
                    output_grads += values.grads_at(tile.tokens)

            # The gradients of the mixer's own weights go back once, with the first tile.
            if tile.tokens == self.work.tiles[0].tokens:
                for weight, dweight in zip(graph.mixer_weights, dweights, strict=True):
                    if weight.requires_grad:
                        graph.outputs.append(weight)
                        output_grads.append(dweight.to(weight.dtype))
            tile_dx, *tile_douts = self.halves.backpropagate(graph, output_grads, tile.tokens)
            dx[tile.tokens].add_(tile_dx)
            for buffers, tile_dout in zip(earlier_douts, tile_douts, strict=True):
                write_buffers(buffers, tile.tokens, read_buffers(buffers, tile.tokens) + tile_dout)
            del tile_dx, tile_douts  # Free them before the next tile runs.

    def _at_all_tokens(self, grad: Tensor, x: Tensor) -> Tensor:
        """Return a gradient in the shape of `x`. If it has rows for only the queries, the other tokens get zeros."""
        if len(grad) == len(x):
            return grad
        dx = torch.zeros_like(x)
        for tile in self.work.tiles:
            if tile.has_queries:
                dx[tile.queries] = grad[tile.output_rows]
        return dx


def _outputs_at_tokens(results: Sequence[_MixerResult], tile: Tile) -> list[Tensor]:
    """Return each mixer's output at all tokens of a tile. None of the mixers may be the layer's last."""
    return [read_buffers(result.outs, tile.tokens) for result in results]


def _outputs_at_queries(results: Sequence[_MixerResult], tile: Tile) -> list[Tensor]:
    """Return the outputs of all of a layer's mixers at the queries of a tile. The last has no other rows."""
    earlier_outputs = [output[tile.queries_in_tile] for output in _outputs_at_tokens(results[:-1], tile)]
    return earlier_outputs + [read_buffers(result.outs, tile.output_rows) for result in results[-1:]]
