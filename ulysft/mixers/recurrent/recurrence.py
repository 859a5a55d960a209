"""Runs Gated DeltaNet's causal convolution and delta rule over one rank's heads, one call of pieces at a time.

Tensors are [tokens, heads, dim], where a head is a key head with all its value heads. The gradient of `x` is `dx`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ulysft.mixers.recurrent.pieces import ScanCall, Sequences

# These are indexes into `Recurrence.inputs`. The first three also select the convolution's taps in `weights`.
_Q, _K, _V, _GATE_INPUTS = range(4)
_CONVOLVED_INPUTS = (_Q, _K, _V)
# These are the indexes of the other two entries of `Recurrence.weights`.
_A_LOG, _DT_BIAS = 3, 4


class DeltaRule(ABC):
    """A kernel for the gated delta rule. It L2-normalizes queries and keys, and scales the queries by dim ** -0.5."""

    title: str  # Its name in messages.
    chunk = 64  # It works on each sequence in chunks of this many tokens.

    @abstractmethod
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """Return the output, and each sequence's last state. Autograd must be able to differentiate both.

        `g`, the log of the decay, and `beta` are [tokens, value heads]. `states`, from which the sequences start, are
        [sequences, value heads, key dim, value dim]. `states` and `g` are float32.
        """


class _BoundaryGradients(NamedTuple):
    """The gradients that flow from pieces to their parents. Each tensor has one entry for each piece of a call.

    A piece starts from its parent's last state, and its convolution reads the parent's last rows of q, k and v.
    """

    state: Tensor
    q_rows: Tensor
    k_rows: Tensor
    v_rows: Tensor

    def rows(self, input_index: int) -> Tensor:
        return (self.q_rows, self.k_rows, self.v_rows)[input_index]


@dataclass(frozen=True)
class Recurrence:
    """The forward and backward pass of one layer's scan, for one group of heads and all tokens of a micro-batch.

    The forward pass saves only the last states of some calls. The backward pass recomputes everything else.
    """

    rule: DeltaRule
    calls: Mapping[int, ScanCall]  # The calls by their index, in the order of the forward pass.
    saved_slots: Mapping[int, slice]  # For each call whose last states are saved, their place in `saved_states`.
    saved_states: Tensor  # float32 [slots, value heads, key dim, value dim]
    inputs: Sequence[Tensor]  # These are q, k and v before the convolution, and the inputs of the gates.
    # These are the taps of q, k and v, each [kernel size, heads, dim], and then A_log and dt_bias, each
    # [heads, value heads per key head].
    weights: Sequence[Tensor]

    def forward(self) -> Tensor:
        """Return the output, and fill `saved_states`."""
        out = torch.zeros_like(self.inputs[_V])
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

    def backward(self, dout: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Return the gradients of `inputs`, and those of `weights`."""
        dinputs = [torch.zeros_like(tensor) for tensor in self.inputs]
        dweights = [torch.zeros_like(weight) for weight in self.weights]
        last_states = {index: self.saved_states[slots] for index, slots in self.saved_slots.items()}
        from_children: dict[int, _BoundaryGradients] = {}
        for index, call in reversed(list(self.calls.items())):
            last_states.pop(index, None)  # All calls that start from these states are done.
            self._recompute_parent_states(call, last_states)
            to_parents = self._backward_call(call, last_states, dout, from_children.pop(index, None), dinputs, dweights)
            for link in call.links:
                if link.parent_call not in from_children:
                    count = self.calls[link.parent_call].piece_count
                    zeros = (grad.new_zeros(count, *grad.shape[1:]) for grad in to_parents)
                    from_children[link.parent_call] = _BoundaryGradients(*zeros)
                # A parent at a fork has several children, whose gradients add up.
                for total, grad in zip(from_children[link.parent_call], to_parents, strict=True):
                    total.index_add_(0, link.parents, grad[link.children])
        return dinputs, dweights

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
        q, k, v = (F.silu(self._convolve(call, input_index)) for input_index in _CONVOLVED_INPUTS)
        g, beta = _gates(self.inputs[_GATE_INPUTS][call.tokens], self.weights[_A_LOG], self.weights[_DT_BIAS])
        out, states = self.rule(
            q, k, self._by_value_head(v), g, beta, self._initial_states(call, last_states), call.sequences
        )
        return out.reshape(v.shape), states

    def _backward_call(
        self,
        call: ScanCall,
        last_states: Mapping[int, Tensor],
        dout: Tensor,
        from_children: _BoundaryGradients | None,
        dinputs: Sequence[Tensor],
        dweights: Sequence[Tensor],
    ) -> _BoundaryGradients:
        """Recompute one call, enter its gradients in `dinputs` and `dweights`, and return those for its parents.

        Autograd differentiates the activations, the gates and the rule. The convolution has its own backward pass.
        """
        convolved = [_as_leaf(self._convolve(call, input_index)) for input_index in _CONVOLVED_INPUTS]
        gate_inputs = _as_leaf(self.inputs[_GATE_INPUTS][call.tokens])
        a_log, dt_bias = _as_leaf(self.weights[_A_LOG]), _as_leaf(self.weights[_DT_BIAS])
        initial_states = _as_leaf(self._initial_states(call, last_states))
        with torch.enable_grad():
            q, k, v = map(F.silu, convolved)
            out, states = self.rule(
                q, k, self._by_value_head(v), *_gates(gate_inputs, a_log, dt_bias), initial_states, call.sequences
            )
        del q, k, v  # The graph holds what it needs of them, and frees that as soon as it can.
        call_dout = self._by_value_head(dout[call.tokens])
        dstates = from_children.state if from_children else torch.zeros_like(states)
        *dconvolved, dgate_inputs, da_log, ddt_bias, dinitial_states = torch.autograd.grad(
            (out, states), (*convolved, gate_inputs, a_log, dt_bias, initial_states), (call_dout, dstates)
        )
        del convolved, out, call_dout, dstates
        dinputs[_GATE_INPUTS][call.tokens] = dgate_inputs
        dweights[_A_LOG].add_(da_log)
        dweights[_DT_BIAS].add_(ddt_bias)

        dhistories = []
        for input_index in _CONVOLVED_INPUTS:
            # Popping frees each gradient as soon as it has been used.
            drows = self._convolve_backward(call, input_index, dconvolved.pop(0), dweights[input_index])
            if from_children:
                drows[call.last_rows] += from_children.rows(input_index)
            # A token's own row is the last of its window.
            dinput = dinputs[input_index]
            dinput[call.tokens] = drows[call.history_length :][call.window_starts].to(dinput.dtype)
            dhistories.append(drows[call.history_rows])
        return _BoundaryGradients(dinitial_states, *dhistories)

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
        """Return the causal depthwise convolution of q, k or v at the call's tokens. It is summed in float32."""
        shifted = self._shifted_rows(call, input_index)
        taps = self.weights[input_index]
        total = shifted[0] * taps[0]
        for rows, tap in zip(shifted[1:], taps[1:], strict=True):
            total.addcmul_(rows, tap)
        return total[call.window_starts].to(shifted[0].dtype)

    def _convolve_backward(self, call: ScanCall, input_index: int, dconvolved: Tensor, dtaps: Tensor) -> Tensor:
        """Return the gradient of the rows that `_convolve` reads, and add that of its taps to `dtaps`."""
        shifted = self._shifted_rows(call, input_index)
        taps = self.weights[input_index]
        dtotal = taps.new_zeros(shifted[0].shape)
        dtotal[call.window_starts] = dconvolved.to(taps.dtype)
        drows = taps.new_zeros(len(dtotal) + len(taps) - 1, *dtotal.shape[1:])
        for tap, rows in enumerate(shifted):
            drows[tap : tap + len(dtotal)].addcmul_(dtotal, taps[tap])
            dtaps[tap].add_((dtotal * rows).sum(0))
        return drows

    def _by_value_head(self, values: Tensor) -> Tensor:
        """Reshape values from [tokens, key heads, their value heads * value dim] to [tokens, value heads, dim]."""
        value_dim = self.saved_states.shape[-1]
        return values.reshape(len(values), -1, value_dim)


def _gates(gate_inputs: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rule's `g` and `beta`, as Transformers' layer computes them from its projections `b` and `a`."""
    b, a = gate_inputs.chunk(2, dim=-1)
    g = (-a_log.exp() * F.softplus(a.float() + dt_bias)).flatten(1)
    beta = b.sigmoid().flatten(1)
    return g, beta


def _as_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
