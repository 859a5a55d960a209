"""Runs the part of a layer that follows its mixers, for all tiles, forward and backward.

Most layers run it tile by tile. A layer with routed experts is cut once more, at their call: the tiles only route their
tokens, and the experts then run slice by slice for all tokens together. What happens next depends on the layer.

- Most layers just add the experts' output to their own. Their tiles run to the end with zeros in its place, and the
  real output is added afterwards. The gradient of that output is simply the layer's.
- Any other layer, such as one that normalizes the output, runs its tiles a second time once the output is known.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from ulysft.model.experts.balance import recording_probabilities
from ulysft.model.experts.slices import SortedRows, empty_call, store_call
from ulysft.model.forward.halves import LayerHalves
from ulysft.model.forward.layer_work import LayerWork, Tile
from ulysft.model.forward.tile_graph import TileGraph
from ulysft.model.patching import temporary_forwards
from ulysft.model.submodules import ExpertsCall

# Given a tile, it returns the outputs of the layer's mixers at the tile's queries.
MixerOutputs = Callable[[Tile], Sequence[Tensor]]


class _TileRun(NamedTuple):
    """What a tile has handed to its experts and its balance loss. Each list has one entry, or none."""

    calls: list[ExpertsCall]
    probabilities: list[Tensor]

    def side_outputs(self) -> list[Tensor]:
        """Return the tensors, other than the layer's output, through which a gradient may come back."""
        return [*(tensor for call in self.calls for tensor in (call.x, call.scores)), *self.probabilities]


class _RecordedTile(NamedTuple):
    graph: TileGraph  # Its outputs are the layer's output, and then those of the side outputs that need a gradient.
    needs_grads: list[bool]  # One for each side output.


class _Routed(NamedTuple):
    """The experts' call for all queries of this rank."""

    call: ExpertsCall
    rows: SortedRows


class SecondHalf:
    """The second half of one layer on one micro-batch. In its methods, `x` is the layer's input."""

    def __init__(self, halves: LayerHalves, work: LayerWork) -> None:
        self._halves = halves
        self._work = work
        self._experts = work.experts
        routing = work.spec.routing
        self._cut = routing.cut if routing and work.experts else None
        self._needs_experts_output = self._cut is not None and not self._cut.output_is_added
        self._keeps_graphs = work.keeps_activations and not self._needs_experts_output
        # A layer that keeps its activations fills these in its forward pass, and empties them in its backward pass.
        self._kept_tiles: deque[_RecordedTile] = deque()
        self._kept_routed: _Routed | None = None
        self._kept_products: deque[Tensor] | None = deque() if self._keeps_graphs else None

    def forward(self, x: Tensor, mixer_outputs: MixerOutputs) -> Tensor:
        """Return the layer's output at its queries."""
        work, experts = self._work, self._experts
        experts_output, call = None, None
        if experts and self._needs_experts_output:
            experts_output = experts.forward(*self._route(x, mixer_outputs)).to(x.dtype)
        elif experts:
            call = self._empty_call(x)

        y = x.new_empty(work.query_count, *x.shape[1:])
        for tile in self._halves.second_half_tiles("kept" if self._keeps_graphs else None):
            with self._running(_rows_of(experts_output, tile)) as run:
                if self._keeps_graphs:
                    y[tile.output_rows], graph = self._halves.record_second_half(tile, x, mixer_outputs(tile))
                    self._kept_tiles.append(_with_side_outputs(graph, run))
                else:
                    y[tile.output_rows] = self._halves.run_second_half(tile, x, mixer_outputs(tile))
            if call is not None:
                store_call(call, tile.output_rows, run.calls[0])
            if work.balance_loss:
                work.balance_loss.count(tile.queries, run.probabilities[0])
            del run

        if experts and call is not None:
            routed = _Routed(call, experts.sort(call))
            y.view_as(call.x).add_(experts.forward(*routed, self._kept_products))
            self._kept_routed = routed if self._keeps_graphs else None
        return y

    def backward(self, x: Tensor, mixer_outputs: MixerOutputs, grad: Tensor) -> Iterator[tuple[Tile, list[Tensor]]]:
        """Turn `grad` in place into what bypasses the mixers, and yield each tile with their outputs' gradients."""
        experts_output, call_grads = self._experts_backward(x, mixer_outputs, grad)
        for tile in self._halves.second_half_tiles(None if self._keeps_graphs else "rebuilt"):
            if self._keeps_graphs:
                graph, needs_grads = self._kept_tiles.popleft()
            else:
                with self._running(_rows_of(experts_output, tile)) as run:
                    graph = self._halves.record_second_half(tile, x, mixer_outputs(tile))[1]
                graph, needs_grads = _with_side_outputs(graph, run)
                del run
            side_grads = [call_grad[tile.output_rows] for call_grad in call_grads]
            if balance_loss := self._work.balance_loss:
                side_grads.append(balance_loss.gradient(tile.queries, x.dtype))
            output_grads = [grad[tile.output_rows]]
            output_grads += [side_grad for side_grad, needed in zip(side_grads, needs_grads, strict=True) if needed]
            grad[tile.output_rows], *tile_douts = self._halves.backpropagate(graph, output_grads, tile.queries)
            yield tile, tile_douts

    def _experts_backward(
        self, x: Tensor, mixer_outputs: MixerOutputs, grad: Tensor
    ) -> tuple[Tensor | None, Sequence[Tensor]]:
        """Return the experts' output if the tiles need it, and the gradients of the experts' inputs and scores."""
        if not self._experts:
            return None, ()
        routed, self._kept_routed = self._kept_routed or self._route(x, mixer_outputs), None
        output = None
        if self._needs_experts_output:
            output = self._experts.forward(*routed).to(x.dtype)
            output_grad = self._gradient_of_experts_output(x, mixer_outputs, output, grad)
        else:
            output_grad = grad.view_as(routed.call.x)
        sums = self._halves.parameter_grads
        dx, dscores = self._experts.backward(*routed, output_grad, sums, self._kept_products)
        del routed
        return output, (dx.to(x.dtype), dscores)

    def _gradient_of_experts_output(
        self, x: Tensor, mixer_outputs: MixerOutputs, output: Tensor, grad: Tensor
    ) -> Tensor:
        """Follow the layer's gradient back to the experts' output, and no further."""
        output_grad = torch.empty_like(output)
        for tile in self._halves.second_half_tiles(None):
            tile_output = output[tile.output_rows].detach().requires_grad_()
            with self._running(tile_output), torch.enable_grad():
                y = self._halves.run_second_half(tile, x, mixer_outputs(tile))
            (output_grad[tile.output_rows],) = torch.autograd.grad(y, tile_output, grad[tile.output_rows])
        return output_grad

    def _route(self, x: Tensor, mixer_outputs: MixerOutputs) -> _Routed:
        """Run each tile only as far as the experts, and return their call for all tiles."""
        assert self._experts and self._cut
        call = self._empty_call(x)

        def stop(*args: Any, **kwargs: Any) -> Tensor:
            raise _ReachedExperts(ExpertsCall.of(args, kwargs))

        with temporary_forwards([(self._experts.module, stop)]):
            for tile in self._halves.second_half_tiles(None, self._cut.skips):
                try:
                    self._halves.run_second_half(tile, x, mixer_outputs(tile))
                except _ReachedExperts as reached:
                    store_call(call, tile.output_rows, reached.args[0])
        return _Routed(call, self._experts.sort(call))

    def _empty_call(self, x: Tensor) -> ExpertsCall:
        routing = self._work.spec.routing
        assert routing and self._cut
        return empty_call(x, self._work.query_count, self._cut.width, routing.active)

    @contextlib.contextmanager
    def _running(self, experts_output: Tensor | None) -> Iterator[_TileRun]:
        """Inside this context a tile's side outputs are recorded, and its experts give `experts_output`, or zeros."""
        calls: list[ExpertsCall] = []

        def answer(*args: Any, **kwargs: Any) -> Tensor:
            calls.append(ExpertsCall.of(args, kwargs))
            x = calls[-1].x
            # The layer may change the answer in place, so it is a new tensor in both cases.
            return torch.zeros_like(x) if experts_output is None else experts_output.to(x.dtype, copy=True)

        with contextlib.ExitStack() as stack:
            if self._experts:
                stack.enter_context(temporary_forwards([(self._experts.module, answer)]))
            probabilities: list[Tensor] = []
            if self._work.balance_loss and (router := self._work.spec.router):
                probabilities = stack.enter_context(recording_probabilities(self._halves.layer, router))
            yield _TileRun(calls, probabilities)


def _rows_of(values: Tensor | None, tile: Tile) -> Tensor | None:
    return None if values is None else values[tile.output_rows]


def _with_side_outputs(graph: TileGraph, run: _TileRun) -> _RecordedTile:
    side_outputs = run.side_outputs()
    with torch.enable_grad():
        graph.outputs.extend(get_gradient_edge(output) for output in side_outputs if output.requires_grad)
    return _RecordedTile(graph, [output.requires_grad for output in side_outputs])


class _ReachedExperts(Exception):
    """Ends a tile at the call of its experts. Its argument is the `ExpertsCall`."""
