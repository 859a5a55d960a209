"""Runs the Gated DeltaNet scan over a full micro-batch, from ranks that each hold a shard of its tokens.

The all-to-all deals out key heads, each with its value heads. As in attention, one round is scanned while the next one
arrives, and the `del` statements free a round's tensors before the next round's are allocated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup, to_heads, to_tokens
from ulysft.mixers.base import Buffers, MixerShape, Rounds
from ulysft.mixers.head_groups import HeadGroup
from ulysft.mixers.recurrent.pieces import Piece, ScanCall, choose_saved_states, group_pieces, index_calls
from ulysft.mixers.recurrent.recurrence import DeltaRule, Recurrence

# The backward pass of the PyTorch rule is quadratic in the number of chunks, so a CPU takes short pieces.
_CPU_PIECE_TOKENS = 512
# With fewer elements in a call, a GPU would wait for its kernels to be launched.
_GPU_CALL_ELEMENTS = 2**24
_GPU_PIECE_MULTIPLE = 1024
_STATE_DTYPE = torch.float32


@dataclass(frozen=True)
class ScanShape(MixerShape):
    """The sizes of a Gated DeltaNet layer. `heads` counts its key heads."""

    key_dim: int
    value_heads: int
    value_dim: int

    @property
    def value_heads_per_key(self) -> int:
        """The number of value heads for each key head."""
        return self.value_heads // self.heads

    @property
    def output_dim(self) -> int:
        """The elements of the values, and so of the output, for one key head."""
        return self.value_heads_per_key * self.value_dim

    @property
    def input_dims(self) -> tuple[int, int, int, int]:
        """The elements of q, k, v and the two gates' inputs, for one key head."""
        return self.key_dim, self.key_dim, self.output_dim, 2 * self.value_heads_per_key

    @property
    def head_dim(self) -> int:
        return max(self.input_dims)

    @property
    def output_size(self) -> int:
        return self.value_heads * self.value_dim


def default_piece_tokens(shape: ScanShape, key_heads: int, gpu: bool) -> int:
    """Return the most tokens that one call of the delta rule should take, if the call has this many key heads."""
    if not gpu:
        return _CPU_PIECE_TOKENS
    elements_per_token = max(1, key_heads) * shape.value_heads_per_key * max(shape.key_dim, shape.value_dim)
    multiples = _GPU_CALL_ELEMENTS // elements_per_token // _GPU_PIECE_MULTIPLE
    return max(1, multiples) * _GPU_PIECE_MULTIPLE


def saved_state_bytes(shape: ScanShape, rounds: Rounds, rank: int, tokens: int, piece_tokens: int) -> int:
    """Return the size of the states that a rank's forward pass saves. It does not depend on the segments."""
    sizes = [_saved_states_size(shape, len(groups[rank].q), tokens, piece_tokens) for groups in rounds]
    return sum(size.numel() for size in sizes) * _STATE_DTYPE.itemsize


@dataclass(frozen=True)
class ScanPlan:
    """The `MixerPlan` of Gated DeltaNet.

    Its inputs are q, k and v before the convolution, and the gates' inputs: for each key head its raw `b`s and then its
    `a`s. Its weights are those of Transformers' layer: `conv1d.weight`, `A_log` and `dt_bias`.
    """

    shape: ScanShape
    rule: DeltaRule
    sp_group: SequenceParallelGroup
    rounds: Rounds
    tokens_per_rank: int
    piece_tokens: int
    device: torch.device
    pieces_by_call: Sequence[Sequence[Piece]]
    state_slots: dict[int, slice]  # For the calls whose final states are saved, where those are in the saved tensor.
    # The calls' index tensors depend on the size of the convolution, which is known only from the weights.
    _calls_by_conv_size: dict[int, dict[int, ScanCall]] = field(default_factory=dict)

    @classmethod
    def for_segments(
        cls,
        rule: DeltaRule,
        segments: Sequence[Segment],
        sp_group: SequenceParallelGroup,
        rounds: Rounds,
        tokens_per_rank: int,
        shape: ScanShape,
        piece_tokens: int,
        device: torch.device,
    ) -> Self:
        """Cut the segments into pieces, group those into calls, and choose the states to save."""
        pieces_by_call = group_pieces(segments, piece_tokens, rule.chunk, shape.key_dim)
        max_saved_states = _saved_state_count(tokens_per_rank * sp_group.size, piece_tokens)
        state_slots = choose_saved_states(pieces_by_call, max_saved_states, piece_tokens)
        return cls(shape, rule, sp_group, rounds, tokens_per_rank, piece_tokens, device, pieces_by_call, state_slots)

    def calls_to_run(self) -> Sequence[int]:
        """Return the indexes of the calls that are run, in ascending order. Only a memory trace leaves any out."""
        return range(len(self.pieces_by_call))

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        return [self._empty_buffers(like, dim) for dim in self.shape.input_dims]

    def output_buffers(self, like: Tensor) -> Buffers:
        return self._empty_buffers(like, self.shape.output_dim)

    @torch.no_grad()
    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """Return, for each round, the output at this rank's tokens and the saved states of its heads."""
        outs: Buffers = []
        saved_states: list[Tensor] = []
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round(inputs)
        for groups in self.rounds:
            heads = groups[self.sp_group.rank].q
            received = [wait() for wait in incoming]
            incoming = self._start_next_round(inputs)

            states_size = _saved_states_size(self.shape, len(heads), sum(self._tokens_by_rank), self.piece_tokens)
            states = received[0].new_zeros(states_size, dtype=_STATE_DTYPE)
            saved_states.append(states)
            # A rank without heads in this round sends back its empty values, which have the shape of the output.
            out = self._recurrence(heads, states, received, weights).forward() if heads else received[2]
            del received

            outs += [wait() for wait in outgoing]
            outgoing = [self._send_back(out, groups)]
            del out
        outs += [wait() for wait in outgoing]
        return outs, saved_states

    @torch.no_grad()
    def backward(
        self,
        douts: Buffers,
        inputs: list[Buffers],
        outs: Buffers,
        saved: list[Tensor],
        weights: Sequence[Tensor],
        scale: float,
        before_last_round: Callable[[], None],
    ) -> tuple[list[Buffers], list[Tensor]]:
        outs.clear()  # Each call is recomputed from the saved states, so the output is not needed.
        dweights = [weight.new_zeros(weight.shape, dtype=torch.float32) for weight in weights]
        dinputs: Buffers = []  # It gets the gradient of each input, for one round after another.
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round([douts, *inputs])
        for groups in self.rounds:
            heads = groups[self.sp_group.rank].q
            states = saved.pop(0)
            dout, *received = (wait() for wait in incoming)
            incoming = self._start_next_round([douts, *inputs])
            if not incoming:
                before_last_round()

            grads = received  # A rank without heads in this round sends back its empty inputs.
            if heads:
                grads, head_dweights = self._recurrence(heads, states, received, weights).backward(dout)
                for view, dweight in zip(self._views_of_heads(dweights, heads), head_dweights, strict=True):
                    view.copy_(dweight)
            del dout, states, received

            dinputs += [wait() for wait in outgoing]
            outgoing = [self._send_back(grad, groups) for grad in grads]
            del grads
        dinputs += [wait() for wait in outgoing]
        return [dinputs[index :: len(inputs)] for index in range(len(inputs))], dweights

    @property
    def _tokens_by_rank(self) -> list[int]:
        return [self.tokens_per_rank] * self.sp_group.size

    def _recurrence(self, heads: range, states: Tensor, inputs: list[Tensor], weights: Sequence[Tensor]) -> Recurrence:
        """Set up the convolution and the scan for the key heads that this rank has in one round."""
        conv_size = weights[0].shape[-1]
        if conv_size not in self._calls_by_conv_size:
            pieces = {index: self.pieces_by_call[index] for index in self.calls_to_run()}
            self._calls_by_conv_size[conv_size] = index_calls(pieces, conv_size - 1, self.rule.chunk, self.device)
        head_weights = [view.float().contiguous() for view in self._views_of_heads(weights, heads)]
        calls = self._calls_by_conv_size[conv_size]
        return Recurrence(self.rule, calls, self.state_slots, states, inputs, head_weights)

    def _views_of_heads(self, weights: Sequence[Tensor], heads: range) -> list[Tensor]:
        """Return views of the weights, or of their gradients, for some key heads and in the layout of `Recurrence`."""
        convolution, *gate_weights = weights
        qkv_channels = [self.shape.heads * dim for dim in self.shape.input_dims[:3]]
        qkv_taps = convolution[:, 0].T.split(qkv_channels, dim=1)
        by_head = [weight.unflatten(-1, (self.shape.heads, -1)) for weight in (*qkv_taps, *gate_weights)]
        return [weight[..., heads.start : heads.stop, :] for weight in by_head]

    def _empty_buffers(self, like: Tensor, dim: int) -> Buffers:
        return [ExchangeBuffer.empty(like, _heads_by_rank(groups), self.tokens_per_rank, dim) for groups in self.rounds]

    def _start_next_round(self, tensors: list[Buffers]) -> list[Callable[[], Tensor]]:
        """Start the all-to-all of each tensor's next buffer, and return the functions that wait for the results.

        The buffers are removed from their lists. After the last round there is nothing to start.
        """
        return [to_heads(self.sp_group, buffers.pop(0), self._tokens_by_rank) for buffers in tensors if buffers]

    def _send_back(self, values: Tensor, groups: Sequence[HeadGroup]) -> Callable[[], ExchangeBuffer]:
        """Start returning a round's output or gradient to the ranks that hold the tokens."""
        return to_tokens(self.sp_group, values, _heads_by_rank(groups), self._tokens_by_rank)


def _heads_by_rank(groups: Sequence[HeadGroup]) -> list[range]:
    return [group.q for group in groups]


def _saved_state_count(tokens: int, piece_tokens: int) -> int:
    """The forward pass has room for one state for each piece's worth of tokens."""
    return math.ceil(tokens / piece_tokens)


def _saved_states_size(shape: ScanShape, key_heads: int, tokens: int, piece_tokens: int) -> torch.Size:
    count = _saved_state_count(tokens, piece_tokens)
    return torch.Size((count, key_heads * shape.value_heads_per_key, shape.key_dim, shape.value_dim))
