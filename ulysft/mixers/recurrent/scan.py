"""Runs a recurrent layer's scan over a full micro-batch, from ranks that each hold a shard of its tokens.

The all-to-all deals out the heads. As with attention's key/value heads, a key head goes to every rank that has some of
its heads, and stays there for as many rounds as those take. One round is scanned while the next one arrives, and the
`del` statements free a round's tensors before the next round's are allocated.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from ulysft.batch import Segment
from ulysft.mixers.all_to_all import ExchangeBuffer, SequenceParallelGroup, to_heads, to_tokens
from ulysft.mixers.base import Buffers, Rounds, accum_dtype
from ulysft.mixers.head_groups import HeadGroup
from ulysft.mixers.recurrent.pieces import Piece, ScanCall, choose_saved_states, group_pieces, index_calls
from ulysft.mixers.recurrent.recurrence import HeadWeights, Recurrence
from ulysft.mixers.recurrent.shape import Rule, ScanInput, ScanShape

# A CPU takes short pieces, whose intermediate tensors stay in its caches.
_CPU_PIECE_TOKENS = 512
# With fewer elements in a call, a GPU would wait for its kernels to be launched.
_GPU_CALL_ELEMENTS = 2**24
_GPU_PIECE_MULTIPLE = 1024
_STATE_DTYPE = torch.float32


def default_piece_tokens(shape: ScanShape, heads: int, gpu: bool) -> int:
    """Return the most tokens that one call of the rule should take, if the call has this many heads."""
    if not gpu:
        return _CPU_PIECE_TOKENS
    elements_per_token = max(1, heads) * shape.head_dim
    multiples = _GPU_CALL_ELEMENTS // elements_per_token // _GPU_PIECE_MULTIPLE
    return max(1, multiples) * _GPU_PIECE_MULTIPLE


def saved_state_bytes(shape: ScanShape, rounds: Rounds, rank: int, tokens: int, piece_tokens: int) -> int:
    """Return the size of the states that a rank's forward pass saves. It does not depend on the segments."""
    sizes = [_saved_states_size(shape, len(groups[rank].q), tokens, piece_tokens) for groups in rounds]
    return sum(size.numel() for size in sizes) * _STATE_DTYPE.itemsize


@dataclass(frozen=True)
class ScanPlan:
    """The `MixerPlan` of a recurrent layer.

    Its inputs are those of `ScanShape.inputs`. Its weights are the convolution's, [channels, kernel size], that one's
    bias, and then those of the `ScanKind`, each [heads].
    """

    shape: ScanShape
    rule: Rule
    sp_group: SequenceParallelGroup
    rounds: Rounds
    tokens_per_rank: int
    piece_tokens: int
    device: torch.device
    pieces_by_call: Sequence[Sequence[Piece]]
    state_slots: dict[int, slice]  # For the calls whose final states are saved, where those are in the saved tensor.

    @classmethod
    def for_segments(
        cls,
        rule: Rule,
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
        return [self._empty_buffers(like, layout) for layout in self.shape.inputs]

    def output_buffers(self, like: Tensor) -> Buffers:
        return self._empty_buffers(like, ScanInput(self.shape.value_dim))

    @torch.no_grad()
    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """Return, for each round, the output at this rank's tokens and the saved states of its heads."""
        outs: Buffers = []
        saved_states: list[Tensor] = []
        kept_keys: dict[int, Tensor] = {}
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round(inputs)
        for groups in self.rounds:
            group = groups[self.sp_group.rank]
            received = self._with_kept_keys([wait() for wait in incoming], group, kept_keys)
            incoming = self._start_next_round(inputs)

            tokens = sum(self._tokens_by_rank)
            states_size = _saved_states_size(self.shape, len(group.q), tokens, self.piece_tokens)
            states = received[0].new_zeros(states_size, dtype=_STATE_DTYPE)
            saved_states.append(states)
            if group.q:
                out = self._recurrence(group, states, received, weights).forward()
            else:  # This rank has no heads in this round, but it must still take part in the all-to-all.
                out = received[0].new_empty(tokens, 0, self.shape.value_dim)
            del received

            outs += [wait() for wait in outgoing]
            outgoing = [to_tokens(self.sp_group, out, [group.q for group in groups], self._tokens_by_rank)]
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
        kept_keys: dict[int, Tensor] = {}
        key_grad_sums: dict[int, Tensor] = {}
        outgoing: list[Callable[[], ExchangeBuffer]] = []
        incoming = self._start_next_round([douts, *inputs])
        for groups in self.rounds:
            group = groups[self.sp_group.rank]
            states = saved.pop(0)
            dout, *received = (wait() for wait in incoming)
            received = self._with_kept_keys(received, group, kept_keys)
            incoming = self._start_next_round([douts, *inputs])
            if not incoming:
                before_last_round()

            grads = received  # A rank without heads in this round sends back its empty inputs.
            if group.q:
                head_dweights = self._views_of_heads(dweights, group)
                grads = self._recurrence(group, states, received, weights).backward(dout, head_dweights)
            del dout, states, received
            if group.q:
                self._sum_key_grads(grads, group, key_grad_sums)

            dinputs += [wait() for wait in outgoing]
            outgoing = [
                to_tokens(self.sp_group, grad, _finished_heads(groups, layout), self._tokens_by_rank)
                for grad, layout in zip(grads, self.shape.inputs, strict=True)
            ]
            del grads
        dinputs += [wait() for wait in outgoing]
        return [dinputs[index :: len(inputs)] for index in range(len(inputs))], dweights

    @property
    def _tokens_by_rank(self) -> list[int]:
        return [self.tokens_per_rank] * self.sp_group.size

    @cached_property
    def _calls(self) -> dict[int, ScanCall]:
        pieces = {index: self.pieces_by_call[index] for index in self.calls_to_run()}
        return index_calls(pieces, self.shape.conv_size - 1, self.rule.chunk, self.device)

    @property
    def _key_input_indexes(self) -> list[int]:
        return [index for index, layout in enumerate(self.shape.inputs) if layout.per_key_head]

    def _with_kept_keys(self, received: list[Tensor], group: HeadGroup, kept: dict[int, Tensor]) -> list[Tensor]:
        """Complete a round's inputs with the key heads in `kept`, and leave there those that the next round needs."""
        inputs = [kept.pop(index, tensor) for index, tensor in enumerate(received)]
        if group.q and not group.closes_kv:
            kept.update({index: inputs[index] for index in self._key_input_indexes})
        return inputs

    def _sum_key_grads(self, grads: list[Tensor], group: HeadGroup, sums: dict[int, Tensor]) -> None:
        """Hold back the key heads' entries of `grads` in `sums`, until the last round that uses those heads."""
        for index in self._key_input_indexes:
            grad = grads[index]
            total = sums.pop(index).add_(grad) if index in sums else grad
            if group.closes_kv:
                grads[index] = total.to(grad.dtype)
            else:
                sums[index] = total.to(accum_dtype(grad.dtype))
                grads[index] = grad.new_empty(len(grad), 0, grad.shape[2])

    def _recurrence(
        self, group: HeadGroup, states: Tensor, inputs: list[Tensor], weights: Sequence[Tensor]
    ) -> Recurrence:
        """Set up the convolution and the rule for the heads that this rank has in one round."""
        views = self._views_of_heads(weights, group)
        head_weights = HeadWeights(*([view.float().contiguous() for view in field] for field in views))
        return Recurrence(self.shape, self.rule, self._calls, self.state_slots, states, inputs, head_weights)

    def _views_of_heads(self, weights: Sequence[Tensor], group: HeadGroup) -> HeadWeights:
        """Return views of the weights, or of their gradients, for a group of heads."""

        def for_each_convolved_input(by_channel: Tensor) -> list[Tensor]:
            views = []
            for part, layout in zip(by_channel.split(self.shape.conv_channels, -1), self.shape.inputs, strict=False):
                heads = group.kv if layout.per_key_head else group.q
                views.append(part.unflatten(-1, (-1, layout.dim))[..., heads.start : heads.stop, :])
            return views

        conv_weight, conv_bias, *others = weights
        return HeadWeights(
            taps=for_each_convolved_input(conv_weight.T),
            biases=for_each_convolved_input(conv_bias),
            others=[weight[group.q.start : group.q.stop, None] for weight in others],
        )

    def _empty_buffers(self, like: Tensor, layout: ScanInput) -> Buffers:
        like = like.new_empty(0, dtype=layout.dtype)
        return [
            ExchangeBuffer.empty(like, arriving_heads(groups, layout), self.tokens_per_rank, layout.dim)
            for groups in self.rounds
        ]

    def _start_next_round(self, tensors: list[Buffers]) -> list[Callable[[], Tensor]]:
        """Start the all-to-all of each tensor's next buffer, and return the functions that wait for the results.

        The buffers are removed from their lists. After the last round there is nothing to start.
        """
        return [to_heads(self.sp_group, buffers.pop(0), self._tokens_by_rank) for buffers in tensors if buffers]


def arriving_heads(groups: Sequence[HeadGroup], layout: ScanInput) -> list[range]:
    """Return the heads of an input that each rank receives in a round."""
    if layout.per_key_head:
        return [group.kv if group.opens_kv else range(0) for group in groups]
    return [group.q for group in groups]


def _finished_heads(groups: Sequence[HeadGroup], layout: ScanInput) -> list[range]:
    """Return the heads of an input whose gradient each rank sends back after a round."""
    if layout.per_key_head:
        return [group.kv if group.closes_kv else range(0) for group in groups]
    return [group.q for group in groups]


def _saved_state_count(tokens: int, piece_tokens: int) -> int:
    """The forward pass has room for one state for each piece's worth of tokens."""
    return math.ceil(tokens / piece_tokens)


def _saved_states_size(shape: ScanShape, heads: int, tokens: int, piece_tokens: int) -> torch.Size:
    count = _saved_state_count(tokens, piece_tokens)
    return torch.Size((count, heads, shape.key_dim, shape.value_dim))
