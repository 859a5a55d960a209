"""Runs the causal convolution and the rule over one rank's heads, one call of pieces at a time.

Tensors are [tokens, heads, dim], or [tokens, key heads, dim]. The gradient of `x` is `dx`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ulysft.mixers.recurrent.pieces import ScanCall
from ulysft.mixers.recurrent.shape import Rule, ScanShape

# The gradients that flow from pieces to their parents, with one entry for each piece of a call in each tensor. The
# first is that of the parent's last state. The others are those of its last rows of each convolved input.
_BoundaryGradients = list[Tensor]


class HeadWeights(NamedTuple):
    """A scan's weights, or their gradients, for some heads."""

    taps: Sequence[Tensor]  # For each convolved input, [kernel size, heads, dim].
    biases: Sequence[Tensor]  # For each convolved input, [heads, dim].
    others: Sequence[Tensor]  # Those of the `ScanKind`, each [heads, 1].


@dataclass(frozen=True)
class Recurrence:
    """The forward and backward pass of one layer's scan, for one group of heads and all tokens of a micro-batch.

    The forward pass saves only the last states of some calls. The backward pass recomputes everything else.
    """

    shape: ScanShape
    rule: Rule
    calls: Mapping[int, ScanCall]  # The calls by their index, in the order of the forward pass.
    saved_slots: Mapping[int, slice]  # For each call whose last states are saved, their place in `saved_states`.
    saved_states: Tensor  # float32 [slots, heads, key dim, value dim]
    inputs: Sequence[Tensor]  # As `ScanShape.inputs` describes them, before the convolution.
    weights: HeadWeights  # In float32.

    def forward(self) -> Tensor:
        """Return the output, and fill `saved_states`."""
        heads = self.saved_states.shape[1]
        out = self.inputs[0].new_zeros(len(self.inputs[0]), heads, self.shape.value_dim)
        last_reader = {link.parent_call: index for index, call in self.calls.items() for link in call.links}
        last_states: dict[int, Tensor] = {}
        for index, call in self.calls.items():
            out[call.tokens], last_states[index] = self._forward_call(call, last_states)
            if index in self.saved_slots:
                self.saved_states[self.saved_slots[index]] = last_states[index]
            # Free the states that no later call starts from.
            last_states = {
                earlier: states for earlier, states in last_states.items() if last_reader.get(earlier, 0) > index
            }
        return out

    def backward(self, dout: Tensor, dweights: HeadWeights) -> list[Tensor]:
        """Return the gradients of `inputs`, and add those of `weights` to `dweights`."""
        dinputs = [torch.zeros_like(tensor) for tensor in self.inputs]
        last_states = {index: self.saved_states[slots] for index, slots in self.saved_slots.items()}
        from_children: dict[int, _BoundaryGradients] = {}
        for index, call in reversed(list(self.calls.items())):
            last_states.pop(index, None)  # All calls that start from these states are done.
            self._recompute_parent_states(call, last_states)
            to_parents = self._backward_call(call, last_states, dout, from_children.pop(index, None), dinputs, dweights)
            for link in call.links:
                if link.parent_call not in from_children:
                    count = self.calls[link.parent_call].piece_count
                    from_children[link.parent_call] = [grad.new_zeros(count, *grad.shape[1:]) for grad in to_parents]
                # A parent at a fork has several children, whose gradients add up.
                for total, grad in zip(from_children[link.parent_call], to_parents, strict=True):
                    total.index_add_(0, link.parents, grad[link.children])
        return dinputs

    def _recompute_parent_states(self, call: ScanCall, last_states: dict[int, Tensor]) -> None:
        """Add the states that `call` starts from to `last_states`, by running the calls that lead up to them.

        This uses a loop and no recursion, since a tree can be deeper than Python's stack.
        """
        missing: set[int] = set()
        stack = [call]
        while stack:
            parent_calls = {link.parent_call for link in stack.pop().links}
            newly_missing = {index for index in parent_calls if index not in last_states and index not in missing}
            missing |= newly_missing
            stack += [self.calls[index] for index in newly_missing]
        for index in sorted(missing):
            last_states[index] = self._forward_call(self.calls[index], last_states)[1]

    def _forward_call(self, call: ScanCall, last_states: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        """Return the output at the call's tokens, and the last state of each of its pieces."""
        return self._run_rule(
            call, self._call_inputs(call), self.weights.others, self._initial_states(call, last_states)
        )

    def _call_inputs(self, call: ScanCall) -> list[Tensor]:
        """Return the inputs at the call's tokens, after the convolution and before its activation."""
        return [
            self._convolve(call, index) if layout.convolved else self.inputs[index][call.tokens]
            for index, layout in enumerate(self.shape.inputs)
        ]

    def _run_rule(
        self, call: ScanCall, inputs: Sequence[Tensor], weights: Sequence[Tensor], initial_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Compute all that follows the convolution. This is the part that autograd differentiates."""
        activated = [
            F.silu(tensor) if layout.convolved and self.shape.conv_has_silu else tensor
            for tensor, layout in zip(inputs, self.shape.inputs, strict=True)
        ]
        return self.shape.kind.run(self.rule, activated, weights, initial_states, call.sequences)

    def _backward_call(
        self,
        call: ScanCall,
        last_states: Mapping[int, Tensor],
        dout: Tensor,
        from_children: _BoundaryGradients | None,
        dinputs: Sequence[Tensor],
        dweights: HeadWeights,
    ) -> _BoundaryGradients:
        """Recompute one call, enter its gradients in `dinputs` and `dweights`, and return those for its parents."""
        inputs = [_as_leaf(tensor) for tensor in self._call_inputs(call)]
        weights = [_as_leaf(weight) for weight in self.weights.others]
        initial_states = _as_leaf(self._initial_states(call, last_states))
        with torch.enable_grad():
            out, states = self._run_rule(call, inputs, weights, initial_states)
        dstates = from_children[0] if from_children else torch.zeros_like(states)
        dinitial_states, *grads = torch.autograd.grad(
            (out, states), (initial_states, *weights, *inputs), (dout[call.tokens], dstates)
        )
        del inputs, out, dstates
        for dweight in dweights.others:
            dweight.add_(grads.pop(0))

        # Popping frees each gradient as soon as it has been used.
        to_parents = [dinitial_states]
        for index, (layout, dinput) in enumerate(zip(self.shape.inputs, dinputs, strict=True)):
            if not layout.convolved:
                dinput[call.tokens] = grads.pop(0)
                continue
            drows = self._convolve_backward(call, index, grads.pop(0), dweights)
            if from_children:
                drows[call.last_rows] += from_children[1 + index]
            # A token's own row is the last of its window.
            dinput[call.tokens] = drows[call.history_length :][call.window_starts].to(dinput.dtype)
            to_parents.append(drows[call.history_rows])
        return to_parents

    def _initial_states(self, call: ScanCall, last_states: Mapping[int, Tensor]) -> Tensor:
        """Return the state that each piece starts from: its parent's last state, or zeros."""
        states = self.saved_states.new_zeros(call.piece_count, *self.saved_states.shape[1:])
        for link in call.links:
            states[link.children] = last_states[link.parent_call][link.parents]
        return states

    def _shifted_rows(self, call: ScanCall, input_index: int) -> list[Tensor]:
        """Return the call's rows of one input, as one shifted view for each tap of the convolution.

        Entry i of the views together is the window that begins at row i. Some of these windows span two pieces, and
        indexing with `call.window_starts` skips those.
        """
        rows = self.inputs[input_index][call.row_tokens]
        if len(call.zero_rows):
            rows.index_fill_(0, call.zero_rows, 0)
        window_count = len(rows) - call.history_length
        return [rows[tap : tap + window_count] for tap in range(call.history_length + 1)]

    def _convolve(self, call: ScanCall, input_index: int) -> Tensor:
        """Return the causal depthwise convolution of one input at the call's tokens. It is summed in float32."""
        shifted = self._shifted_rows(call, input_index)
        taps = self.weights.taps[input_index]
        total = torch.addcmul(self.weights.biases[input_index], shifted[0], taps[0])
        for rows, tap in zip(shifted[1:], taps[1:], strict=True):
            total.addcmul_(rows, tap)
        return total[call.window_starts].to(shifted[0].dtype)

    def _convolve_backward(self, call: ScanCall, input_index: int, dconvolved: Tensor, dweights: HeadWeights) -> Tensor:
        """Return the gradient of the rows that `_convolve` reads, and add those of its taps and bias to `dweights`."""
        shifted = self._shifted_rows(call, input_index)
        taps = self.weights.taps[input_index]
        dtotal = taps.new_zeros(shifted[0].shape)
        dtotal[call.window_starts] = dconvolved.to(taps.dtype)
        drows = taps.new_zeros(len(dtotal) + len(taps) - 1, *dtotal.shape[1:])
        for tap, rows in enumerate(shifted):
            drows[tap : tap + len(dtotal)].addcmul_(dtotal, taps[tap])
            dweights.taps[input_index][tap].add_((dtotal * rows).sum(0))
        dweights.biases[input_index].add_(dtotal.sum(0))
        return drows


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
