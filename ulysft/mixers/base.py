"""A token mixer is the one place in a layer where tokens meet: softmax attention, or a recurrent scan."""

from collections.abc import Callable, Sequence
from typing import Protocol

from torch import Tensor

from ulysft.mixers.all_to_all import ExchangeBuffer

Buffers = list[ExchangeBuffer]  # one [this rank's tokens, all heads, dim], as a buffer for each turn of the exchange


class Mixer(Protocol):
    """One kind of layer's mixer on one micro-batch.

    `weights` are the layer's parameters that belong to heads, such as sinks or a convolution, whole. A rank gives their
    gradients for its own heads and zeros for the rest, and ZeRO sums the ranks'. Each pass empties the lists of buffers
    that it is given, so that their memory is freed as it goes.
    """

    def input_buffers(self, like: Tensor) -> list[Buffers]:
        """To be filled: the first input at this rank's queries, and the others at all its tokens."""

    def output_buffers(self, like: Tensor) -> Buffers:
        """To be filled, at this rank's queries."""

    def forward(self, inputs: list[Buffers], weights: Sequence[Tensor], scale: float) -> tuple[Buffers, list[Tensor]]:
        """The output, and what else the backward pass needs."""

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
        """The gradients of the inputs, and of the weights."""
