"""Splits any Transformers layer in two halves at its token mixer, by running the layer's own `forward` on a tile.

For the first half, the call is ended when it reaches the mixer. For the second half, the layer runs from its start
again, and the mixer answers with the output that has been computed for the tile.

A layer with several mixers has a first half for each, in which the earlier mixers answer in the same way. A layer
without a mixer has only a second half.
"""

from collections import UserDict
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ulysft.mixers.base import MixerCall, mixer_call_handler, shared_values
from ulysft.mixers.registry import MIXER_CLASSES
from ulysft.model.experts.dense import routed_forwards
from ulysft.model.patching import Replacement
from ulysft.model.submodules import has_experts_interface


class CallArguments(NamedTuple):
    """The arguments of a layer's `forward`, other than the hidden states."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    shared: MutableMapping[Any, Any]  # What the layer reads of earlier layers' values. It stores its own here too.


def make_splittable(decoder: Any) -> list[Replacement]:
    """Configure the decoder so that its layers can be split, and return the forwards that must be installed for that.

    From then on, the decoder's layers can be run only through the functions of this module.
    """
    for module in decoder.modules():
        # With `auto`, Transformers would copy an expert's weights for each token of a small tile.
        if has_experts_interface(module) and module.config._experts_implementation == "auto":
            module.config._experts_implementation = "grouped_mm"
    for key in ("output_attentions", "output_hidden_states", "output_router_logits"):
        if getattr(decoder.config, key, False):
            setattr(decoder.config, key, False)

    replacements = routed_forwards(decoder)
    for mixer_class in MIXER_CLASSES:
        replacements += mixer_class.intercept(decoder)
    return replacements


def run_with_mixer(
    layer: nn.Module, x: Tensor, arguments: CallArguments, mixer: Callable[[MixerCall], Tensor]
) -> Tensor | tuple[Any, ...]:
    """Run the layer's original `forward` on x, [tokens, hidden], and let `mixer` give each [tokens, heads, dim]."""
    # A decoder whose layers share their keys and values passes them a mapping for that, which ours replaces.
    kwargs = {
        name: arguments.shared if isinstance(value, UserDict) else value for name, value in arguments.kwargs.items()
    }
    handler_token = mixer_call_handler.set(mixer)
    shared_token = shared_values.set(arguments.shared)
    try:
        return type(layer).forward(layer, x[None], *arguments.args, **kwargs)
    finally:
        mixer_call_handler.reset(handler_token)
        shared_values.reset(shared_token)


def run_first_half(
    layer: nn.Module, x: Tensor, arguments: CallArguments, earlier_outputs: Iterator[Tensor]
) -> MixerCall:
    """Run the layer up to the first mixer for which `earlier_outputs` has no output, and return that mixer's call."""

    def answer_or_stop(call: MixerCall) -> Tensor:
        output = next(earlier_outputs, None)
        if output is None:
            raise _ReachedMixer(call)
        return output

    try:
        run_with_mixer(layer, x, arguments, answer_or_stop)
    except _ReachedMixer as reached:
        return reached.args[0]
    raise AssertionError("The layer has called fewer mixers than when it was traced.")


def run_second_half(layer: nn.Module, x: Tensor, arguments: CallArguments, mixer_outputs: Iterator[Tensor]) -> Tensor:
    """Run the full layer, while its mixers answer with `mixer_outputs` in turn. Return the new hidden states."""
    return output_hidden_states(run_with_mixer(layer, x, arguments, lambda _: next(mixer_outputs)))


def output_hidden_states(layer_output: Tensor | tuple[Any, ...]) -> Tensor:
    """Return the hidden states, [tokens, hidden], from a layer's output. Some models' layers return tuples."""
    hidden_states = layer_output if isinstance(layer_output, Tensor) else layer_output[0]
    return hidden_states.squeeze(0)


class _ReachedMixer(Exception):
    """Ends the first half of a layer. Its argument is the `MixerCall`."""
