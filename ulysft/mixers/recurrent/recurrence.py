"""Gated DeltaNet's convolution and scan over one rank's heads, call by call. Tensors are [tokens, heads, dim]."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ulysft.mixers.recurrent.pieces import ScanCall, Sequences


class DeltaRule(ABC):
    """The gated delta rule, with queries and keys normalized and the queries scaled by dim ** -0.5."""

    title: str
    chunk = 64  # it works on each sequence in chunks of this many tokens

    @abstractmethod
    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, states: Tensor, sequences: Sequences
    ) -> tuple[Tensor, Tensor]:
        """The output, and each sequence's last state. Autograd differentiates both.

        `g`, the log of the decay, and `beta` are [tokens, value heads]. `states`, from which the sequences start, are
        [sequences, value heads, key dim, value dim]. They and `g` are float32.
        """


@dataclass(frozen=True)
class Recurrence:
    rule: DeltaRule
    calls: Mapping[int, ScanCall]
    borders: Mapping[int, slice]  # the calls whose last states are in `kept`
    kept: Tensor
    inputs: Sequence[Tensor]  # q, k and v before the convolution, and the gates' inputs
    weights: Sequence[Tensor]  # the taps of q, k and v, each [kernel, heads, dim]; A_log and dt_bias, each [heads, r]

    def forward(self) -> Tensor:
        """The output. Fills `kept`."""
        out = torch.zeros_like(self.inputs[2])
        last_use = {link.call: number for number, call in self.calls.items() for link in call.links}
        ends: dict[int, Tensor] = {}
        for number, call in self.calls.items():
            out[call.tokens], ends[number] = self._run(call, ends)
            if number in self.borders:
                self.kept[self.borders[number]] = ends[number]
            ends = {earlier: states for earlier, states in ends.items() if last_use.get(earlier, 0) > number}
        return out

    def backward(self, dout: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """The gradients of the inputs, and of the weights."""
        dinputs = [torch.zeros_like(one) for one in self.inputs]
        dweights = [torch.zeros_like(one) for one in self.weights]
        ends = {number: self.kept[place] for number, place in self.borders.items()}
        # For each call, what its pieces' children give back: the gradients of the last state and of the last rows.
        returned: dict[int, list[Tensor]] = {}
        for number, call in reversed(list(self.calls.items())):
            ends.pop(number, None)
            self._recompute_ends(call, ends)
            dstarts = self._back(call, ends, dout, returned.pop(number, []), dinputs, dweights)
            for link in call.links:
                if link.call not in returned:
                    count = len(self.calls[link.call].sequences.lengths)
                    returned[link.call] = [one.new_zeros(count, *one.shape[1:]) for one in dstarts]
                for total, part in zip(returned[link.call], dstarts, strict=True):
                    total.index_add_(0, link.parents, part[link.children])
        return dinputs, dweights

    def _recompute_ends(self, call: ScanCall, ends: dict[int, Tensor]) -> None:
        """Add those that `call` starts from. A loop, since a tree can be deeper than Python's stack."""
        missing, pending = set[int](), [call]
        while pending:
            found = {link.call for link in pending.pop().links if link.call not in ends} - missing
            missing |= found
            pending += [self.calls[number] for number in found]
        for number in sorted(missing):
            ends[number] = self._run(self.calls[number], ends)[1]

    def _run(self, call: ScanCall, ends: Mapping[int, Tensor]) -> tuple[Tensor, Tensor]:
        q, k, v = (F.silu(self._convolve(call, which)) for which in range(3))
        g, beta = _gates(self.inputs[3][call.tokens], *self.weights[3:])
        out, states = self.rule(q, k, self._by_value_head(v), g, beta, self._starts(call, ends), call.sequences)
        return out.reshape(v.shape), states

    def _back(
        self,
        call: ScanCall,
        ends: Mapping[int, Tensor],
        dout: Tensor,
        returned: Sequence[Tensor],
        dinputs: Sequence[Tensor],
        dweights: Sequence[Tensor],
    ) -> list[Tensor]:
        """Enter one call's gradients. Gives those of its pieces' first states, and of their histories in q, k and v."""
        convolved = [self._convolve(call, which) for which in range(3)]
        others = (self.inputs[3][call.tokens], *self.weights[3:], self._starts(call, ends))
        leaves = [one.detach().requires_grad_() for one in (*convolved, *others)]
        with torch.enable_grad():
            q, k, v = map(F.silu, leaves[:3])
            out, states = self.rule(q, k, self._by_value_head(v), *_gates(*leaves[3:6]), leaves[6], call.sequences)
        del q, k, v
        given = (self._by_value_head(dout[call.tokens]), returned[0] if returned else torch.zeros_like(states))
        *dconvolved, dgates, da_log, ddt_bias, dstates = torch.autograd.grad((out, states), leaves, given)
        del convolved, leaves, out, given
        dinputs[3][call.tokens] = dgates
        dweights[3].add_(da_log)
        dweights[4].add_(ddt_bias)

        dstarts = [dstates]
        for which, dinput in enumerate(dinputs[:3]):
            drows = self._convolve_backward(call, which, dconvolved.pop(0), dweights[which])
            if returned:
                drows[call.lasts] += returned[1 + which]
            dinput[call.tokens] = drows[call.firsts.shape[1] :][call.own].to(dinput.dtype)
            dstarts.append(drows[call.firsts])
        return dstarts

    def _starts(self, call: ScanCall, ends: Mapping[int, Tensor]) -> Tensor:
        states = self.kept.new_zeros(len(call.sequences.lengths), *self.kept.shape[1:])
        for link in call.links:
            states[link.children] = ends[link.call][link.parents]
        return states

    def _windows(self, call: ScanCall, which: int) -> list[Tensor]:
        """The rows, shifted for each tap. Windows that span two pieces are among them, and `call.own` skips those."""
        rows, history = self.inputs[which][call.rows], call.firsts.shape[1]
        if len(call.blank):
            rows.index_fill_(0, call.blank, 0)
        return [rows[tap : len(rows) - history + tap] for tap in range(history + 1)]

    def _convolve(self, call: ScanCall, which: int) -> Tensor:
        windows, taps = self._windows(call, which), self.weights[which]
        total = windows[0] * taps[0]
        for window, tap in zip(windows[1:], taps[1:], strict=True):
            total.addcmul_(window, tap)
        return total[call.own].to(windows[0].dtype)

    def _convolve_backward(self, call: ScanCall, which: int, dconvolved: Tensor, dtaps: Tensor) -> Tensor:
        """The rows' gradient. Adds to `dtaps`."""
        windows, taps = self._windows(call, which), self.weights[which]
        dtotal = taps.new_zeros(windows[0].shape)
        dtotal[call.own] = dconvolved.to(taps.dtype)
        drows = taps.new_zeros(len(dtotal) + len(taps) - 1, *dtotal.shape[1:])
        for tap, window in enumerate(windows):
            drows[tap : tap + len(dtotal)].addcmul_(dtotal, taps[tap])
            dtaps[tap].add_((dtotal * window).sum(0))
        return drows

    def _by_value_head(self, values: Tensor) -> Tensor:
        return values.reshape(len(values), -1, self.kept.shape[-1])


def _gates(ba: Tensor, a_log: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    b, a = ba.chunk(2, dim=-1)
    return (-a_log.exp() * F.softplus(a.float() + dt_bias)).flatten(1), b.sigmoid().flatten(1)
