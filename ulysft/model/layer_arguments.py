"""The model's own `forward` embeds the tokens, and says what each layer is called with: rotary tables and the like."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten, tree_unflatten

from ulysft.errors import Unsupported
from ulysft.model.layer_split import Arguments
from ulysft.model.submodules import Submodules
from ulysft.model.tiles import replaced


@dataclass(frozen=True)
class LayerArguments:
    """For all of this rank's tokens."""

    leaves: list[Any]
    structure: TreeSpec
    axes: Sequence[int | None] = ()  # for each leaf, the dimension that counts tokens

    @property
    def learned(self) -> list[int]:
        """The leaves that want a gradient, such as Gemma 4's embeddings for each layer."""
        return [n for n, leaf in enumerate(self.leaves) if isinstance(leaf, Tensor) and leaf.requires_grad]

    def index(self, leaf: int, rows: slice | Tensor) -> tuple[Any, ...]:
        axis = self.axes[leaf]
        return (...,) if axis is None else (*[slice(None)] * axis, rows)

    def at(self, rows: slice | Tensor) -> list[Any]:
        return [leaf if self.axes[n] is None else leaf[self.index(n, rows)] for n, leaf in enumerate(self.leaves)]

    def call(self, leaves: list[Any]) -> Arguments:
        return tree_unflatten(leaves, self.structure)


def embed(parts: Submodules, ids: Tensor, positions: Tensor, tuples: bool) -> tuple[Tensor, list[LayerArguments]]:
    """The first layer's input, [tokens, hidden], and each layer's other arguments. No layer is run."""

    def stop(x: Tensor) -> Tensor:
        raise _Finished

    with contextlib.suppress(_Finished), standing_in(parts, tuples, stop) as (inputs, arguments):
        parts.decoder.forward(input_ids=ids, position_ids=positions, use_cache=False)
    return inputs.pop().squeeze(0), arguments


@contextlib.contextmanager
def standing_in(
    parts: Submodules, tuples: bool, at_end: Callable[[Tensor], Tensor]
) -> Iterator[tuple[list[Tensor], list[LayerArguments]]]:
    """Inside, the decoder's layers only note their arguments. Calling the real ones would make ZeRO gather them."""
    layers, inputs, arguments = list(parts.layers), list[Tensor](), list[LayerArguments]()

    def call(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x, *rest = args or [kwargs.pop("hidden_states")]
        if len(arguments) == len(layers) or layer is not layers[len(arguments)]:
            raise Unsupported("it does not run its layers once each, in order")
        if inputs and x is not inputs[0]:
            raise Unsupported("it changes the hidden states between its layers")
        inputs[:] = [x]
        arguments.append(LayerArguments(*tree_flatten((rest, kwargs))))
        x = at_end(x) if len(arguments) == len(layers) else x
        return (x, None, None) if tuples else x

    vars(parts.decoder)[parts.layers_name] = [_StandIn(layer, call) for layer in layers]
    try:
        yield inputs, arguments
    finally:
        del vars(parts.decoder)[parts.layers_name]


def longrope_by_token(rotary: nn.Module, switch: int, long: Tensor) -> contextlib.AbstractContextManager[None]:
    """Longrope picks its frequencies by the largest position that it gets. Inside, `long` picks for each token."""
    plain = rotary.forward

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        near = plain(x, position_ids.clamp(max=switch - 1), *args, **kwargs)
        far = plain(x, nn.functional.pad(position_ids, (0, 1), value=switch), *args, **kwargs)
        return tuple(torch.where(long[:, None], one[:, :-1], other) for one, other in zip(far, near, strict=True))

    return replaced([(rotary, forward)])


class _Finished(Exception):
    pass


class _StandIn:
    def __init__(self, layer: nn.Module, call: Callable[..., Any]) -> None:
        self._layer, self._call = layer, call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(self._layer, *args, **kwargs)
