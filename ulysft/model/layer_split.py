"""Splits any Transformers layer in two halves at its token mixer, by running the layer's own `forward` on a tile.

For the first half, the call is ended when it reaches the mixer. For the second half, the layer runs from its start
again, and the mixer answers with the output that has been computed for the tile.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ulysft.mixers.base import MixerCall, mixer_call_handler
from ulysft.mixers.registry import MIXER_CLASSES
from ulysft.model.patching import Replacement
from ulysft.model.submodules import is_experts


class CallArguments(NamedTuple):
    """The arguments of a layer's `forward`, other than the hidden states."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]


def make_splittable(decoder: Any) -> list[Replacement]:
    """Configure the decoder so that its layers can be split, and return the forwards that must be installed for that.

    From then on, the decoder's layers can be run only through the functions of this module.
    """
    for module in decoder.modules():
        # With `auto`, Transformers would copy an expert's weights for each token of a small tile.
        if is_experts(module) and module.config._experts_implementation == "auto":
            module.config._experts_implementation = "grouped_mm"
    for key in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(decoder.config, key, False):
            setattr(decoder.config, key, False)

    replacements: list[Replacement] = []
    for mixer_class in MIXER_CLASSES:
        replacements += mixer_class.intercept(decoder)
    return replacements


def run_with_mixer(
    layer: nn.Module, x: Tensor, arguments: CallArguments, mixer: Callable[[MixerCall], Tensor]
) -> Tensor | tuple[Any, ...]:
    """Run the layer's original `forward` on x, [tokens, hidden], and let `mixer` give its [tokens, heads, dim]."""
    reset_token = mixer_call_handler.set(mixer)
    try:
        return type(layer).forward(layer, x[None], *arguments.args, **arguments.kwargs)
    finally:
        mixer_call_handler.reset(reset_token)


def run_first_half(layer: nn.Module, x: Tensor, arguments: CallArguments) -> MixerCall:
    """Run the layer up to its mixer, and return what it hands to the mixer."""

    def stop(call: MixerCall) -> Tensor:
        raise _ReachedMixer(call)

    try:
        run_with_mixer(layer, x, arguments, stop)
    except _ReachedMixer as reached:
        return reached.args[0]
    raise AssertionError("The layer has called no mixer.")


def output_hidden_states(layer_output: Tensor | tuple[Any, ...]) -> Tensor:
    """Return the hidden states, [tokens, hidden], from a layer's output. Some models' layers return tuples."""
    hidden_states = layer_output if isinstance(layer_output, Tensor) else layer_output[0]
    return hidden_states.squeeze(0)


class _ReachedMixer(Exception):
    """Ends the first half of a layer. Its argument is the `MixerCall`."""
