"""The Gated DeltaNet scan over a whole micro-batch, from ranks that each hold a slice of it.

The exchange is by key heads, each with its value heads. As in attention, one group is scanned while the next arrives.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup, to_heads, to_tokens
from ulysft.mixers.base import Buffers
from ulysft.mixers.head_groups import HeadGroup
from ulysft.mixers.recurrent.pieces import Piece, ScanCall, borders, group_pieces, index_calls
from ulysft.mixers.recurrent.recurrence import DeltaRule, Recurrence

Turns = Sequence[Sequence[HeadGroup]]

# With fewer values in a call, a GPU would wait for its kernels to be launched.
_GPU_CALL_VALUES = 2**24


class ScanShape(NamedTuple):
    heads: int  # of keys
    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def ratio(self) -> int:
        return self.value_heads // self.heads

    @property
    def dim(self) -> int:
        return max(self.input_dims)

    @property
    def input_dims(self) -> tuple[int, int, int, int]:
        """Of q, k, v and the gates' inputs, for one key head."""
        return self.key_dim, self.key_dim, self.ratio * self.value_dim, 2 * self.ratio


def piece_tokens(shape: ScanShape, heads_in_a_turn: int, gpu: bool) -> int:
    """The most tokens that one call should have, for this many key heads."""
    if not gpu:  # the PyTorch rule's backward pass is quadratic in the number of chunks
        return 512
    each = max(1, heads_in_a_turn) * shape.ratio * max(shape.key_dim, shape.value_dim)
    return max(1024, _GPU_CALL_VALUES // each // 1024 * 1024)


@dataclass(frozen=True)
class Scan:
    """A `Mixer` whose inputs are q, k and v before the convolution, and each key head's raw `b`s and then its `a`s.

    Its weights are those of Transformers' layer: `conv1d.weight`, `A_log` and `dt_bias`.
    """

    rule: DeltaRule
    groups: Sequence[Sequence[Piece]]  # the pieces of each call
    borders: dict[int, slice]
    peers: SequenceParallelGroup
    turns: Turns
    width: int  # the tokens on each rank
    shape: ScanShape
    piece: int
    device: torch.device
    _calls: dict[int, dict[int, ScanCall]] = field(default_factory=dict)  # by the convolution's size

    @classmethod
    def plan(
        cls,
        rule: DeltaRule,
        segments: Sequence[Segment],
        peers: SequenceParallelGroup,
        turns: Turns,
        width: int,
        shape: ScanShape,
        piece: int,
        device: torch.device,
    ) -> Self:
        groups = group_pieces(segments, piece, rule.chunk, shape.key_dim)
        kept = borders(groups, _kept_shape(shape, 1, width * peers.size, piece)[0], piece)
        return cls(rule, groups, kept, peers, turns, width, shape, piece, device)

    @staticmethod
    def kept_bytes(shape: ScanShape, turns: Turns, rank: int, tokens: int, piece: int, dtype: torch.dtype) -> int:
        """Of what `forward` keeps, in one tensor for each turn, whatever the segments. States are always float32."""
        return sum(_kept_shape(shape, len(turn[rank].q), tokens, piece).numel() for turn in turns) * 4

    def selected(self) -> Sequence[int]:
        """The calls that are run, in ascending order."""
        return range(len(self.groups))

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        return [self._buffers(like, dim) for dim in self.shape.input_dims]

    def output_buffers(self, like: Tensor) -> Buffers:
        return self._buffers(like, self.shape.input_dims[2])

    @torch.no_grad()
    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        outs: Buffers = []
        kept: list[Tensor] = []
        leaving: list[Callable[[], ExchangeBuffer]] = []
        coming = self._send(inputs)
        for turn in self.turns:
            own, here = turn[self.peers.rank].q, [arrive() for arrive in coming]
            coming = self._send(inputs)
            size = _kept_shape(self.shape, len(own), self.width * self.peers.size, self.piece)
            kept.append(here[0].new_zeros(size, dtype=torch.float32))
            out = self._recurrence(own, kept[-1], here, weights).forward() if own else here[2]
            del here
            outs += [arrive() for arrive in leaving]
            leaving = [self._send_back(out, turn)]
            del out
        return [*outs, leaving[0]()], kept

    @torch.no_grad()
    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        kept: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_turn: Callable[[], None],
    ) -> tuple[list[Buffers], list[Tensor]]:
        outs.clear()
        dweights = [weight.new_zeros(weight.shape, dtype=torch.float32) for weight in weights]
        arrived: Buffers = []
        leaving: list[Callable[[], ExchangeBuffer]] = []
        coming = self._send([douts, *inputs])
        for turn in self.turns:
            own, states = turn[self.peers.rank].q, kept.pop(0)
            dout, *here = (arrive() for arrive in coming)
            coming = self._send([douts, *inputs])
            if not coming:
                before_last_turn()
            if own:
                here, parts = self._recurrence(own, states, here, weights).backward(dout)
                for total, part in zip(self._of_heads(dweights, own), parts, strict=True):
                    total.copy_(part)
            del dout, states
            arrived += [arrive() for arrive in leaving]
            leaving = [self._send_back(dinput, turn) for dinput in here]
            del here
        arrived += [arrive() for arrive in leaving]
        return [arrived[which :: len(inputs)] for which in range(len(inputs))], dweights

    def _recurrence(self, heads: range, kept: Tensor, inputs: list[Tensor], weights: Sequence[Tensor]) -> Recurrence:
        if (taps := weights[0].shape[-1]) not in self._calls:
            groups = {number: self.groups[number] for number in self.selected()}
            self._calls[taps] = index_calls(groups, taps - 1, self.rule.chunk, self.device)
        own = [one.float().contiguous() for one in self._of_heads(weights, heads)]
        return Recurrence(self.rule, self._calls[taps], self.borders, kept, inputs, own)

    def _of_heads(self, weights: Sequence[Tensor], heads: range) -> list[Tensor]:
        """Views, in the layout that `Recurrence` takes."""
        convolution, *gates = weights
        count, own = self.shape.heads, slice(heads.start, heads.stop)
        taps = convolution[:, 0].T.split([count * dim for dim in self.shape.input_dims[:3]], dim=1)
        return [one.unflatten(-1, (count, -1))[..., own, :] for one in (*taps, *gates)]

    def _buffers(self, like: Tensor, dim: int) -> Buffers:
        return [ExchangeBuffer.empty(like, [group.q for group in turn], self.width, dim) for turn in self.turns]

    def _send(self, inputs: list[Buffers]) -> list[Callable[[], Tensor]]:
        """Start the next turn's exchanges; there are none after the last."""
        return [to_heads(self.peers, buffers.pop(0), [self.width] * self.peers.size) for buffers in inputs if buffers]

    def _send_back(self, values: Tensor, turn: Sequence[HeadGroup]) -> Callable[[], ExchangeBuffer]:
        return to_tokens(self.peers, values, [group.q for group in turn], [self.width] * self.peers.size)


def _kept_shape(shape: ScanShape, heads: int, tokens: int, piece: int) -> torch.Size:
    return torch.Size((-(-tokens // piece), heads * shape.ratio, shape.key_dim, shape.value_dim))
