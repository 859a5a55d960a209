"""Runs the decoder's own `forward` without its layers, to embed the tokens and to learn each layer's arguments.

Those arguments are the rotary tables and the like. Taking them from the model means that no code here names its type.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ulysft.errors import UnsupportedModelError
from ulysft.model.patching import temporary_forwards
from ulysft.model.submodules import Submodules
from ulysft.model.token_values import TokenValues


@dataclass
class RecordedCalls:
    """What the decoder has passed to its layers so far."""

    hidden_states: Tensor | None = None  # The first layer's input, [1, tokens, hidden].
    arguments: list[TokenValues] = field(default_factory=list)  # For each layer, its other (args, kwargs).


def embed(
    submodules: Submodules, input_ids: Tensor, position_ids: Tensor, tuple_length: int
) -> tuple[Tensor, list[TokenValues]]:
    """Return the first layer's input, [tokens, hidden], and each layer's other arguments. No layer is run.

    `tuple_length` is that of the tuple which the decoder expects from a layer, or 0 if it expects a tensor.
    """

    def stop(hidden_states: Tensor) -> Tensor:
        raise _ReachedLastLayer

    with contextlib.suppress(_ReachedLastLayer), recording_layer_calls(submodules, tuple_length, stop) as calls:
        submodules.decoder.forward(input_ids=input_ids, position_ids=position_ids, use_cache=False)
    hidden_states = calls.hidden_states
    calls.hidden_states = None  # The record may outlive this call in a traceback, and must not hold the tensor.
    if hidden_states is None:
        raise UnsupportedModelError("it does not run each of its layers exactly once and in order")
    return hidden_states.squeeze(0), calls.arguments


@contextlib.contextmanager
def recording_layer_calls(
    submodules: Submodules, tuple_length: int, after_last_layer: Callable[[Tensor], Tensor]
) -> Iterator[RecordedCalls]:
    """Inside this context, the decoder's layers only record their arguments and pass their input on.

    The decoder gets stand-ins for its layers, because calling the real modules would make ZeRO-3 gather them.
    """
    layers = list(submodules.layers)
    calls = RecordedCalls()

    def record(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        hidden_states, *other_args = args or [kwargs.pop("hidden_states")]
        index = len(calls.arguments)
        if index == len(layers) or layer is not layers[index]:
            raise UnsupportedModelError("it does not run each of its layers exactly once and in order")
        if index > 0 and not _is_same_view(hidden_states, calls.hidden_states):
            raise UnsupportedModelError("it changes the hidden states between its layers")
        calls.hidden_states = hidden_states
        calls.arguments.append(TokenValues.of((other_args, kwargs)))
        if index == len(layers) - 1:
            hidden_states = after_last_layer(hidden_states)
        return (hidden_states, *[None] * (tuple_length - 1)) if tuple_length else hidden_states

    # An entry in the instance's dict hides the registered submodule of that name.
    vars(submodules.decoder)[submodules.layers_name] = [_LayerStandIn(layer, record) for layer in layers]
    try:
        yield calls
    finally:
        del vars(submodules.decoder)[submodules.layers_name]


def longrope_by_token(
    rotary: nn.Module, switch_length: int, in_long_example: Tensor
) -> contextlib.AbstractContextManager[None]:
    """Inside this context, each token gets longrope's short or long frequencies as `in_long_example` says.

    Transformers picks one set for the entire call, by the largest position in it. A packed row needs both.
    """
    plain_forward = rotary.forward

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        short_tables = plain_forward(x, position_ids.clamp(max=switch_length - 1), *args, **kwargs)
        # One extra position beyond `switch_length` forces the long frequencies. It is cut off again below.
        long_tables = plain_forward(x, nn.functional.pad(position_ids, (0, 1), value=switch_length), *args, **kwargs)
        return tuple(
            torch.where(in_long_example[:, None], long_table[:, :-1], short_table)
            for long_table, short_table in zip(long_tables, short_tables, strict=True)
        )

    return temporary_forwards([(rotary, forward)])


def _is_same_view(left: Tensor, right: Any) -> bool:
    """Whether two tensors show the same memory in the same way. Gemma 4 takes a slice of all tokens between layers."""
    same_layout = (left.shape, left.stride()) == (right.shape, right.stride())
    return same_layout and left.untyped_storage() is right.untyped_storage()


class _ReachedLastLayer(Exception):
    """Ends the decoder's `forward` once all layers' arguments are known."""


class _LayerStandIn:
    """Has the attributes of a layer, but hands each call to `record`."""

    def __init__(self, layer: nn.Module, record: Callable[..., Any]) -> None:
        self._layer = layer
        self._record = record

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._record(self._layer, *args, **kwargs)
