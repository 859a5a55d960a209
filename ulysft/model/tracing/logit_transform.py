"""Learns what a model does to the output of its LM head, by giving its own `forward` known outputs."""

from typing import NamedTuple

import torch
from torch import Tensor

from ulysft.errors import UnsupportedModelError
from ulysft.model.patching import Replacement, temporary_forwards
from ulysft.model.submodules import Submodules

# An output so small that no cap changes it, which shows the scale, and one so large that it shows the cap.
_TINY_OUTPUT = 2.0**-20
_HUGE_OUTPUT = 2.0**60
_ORDINARY_OUTPUTS = (3.0, -40.0)
# If the huge output stays above this, the model has no cap.
_MAX_SOFTCAP = 2.0**30


class LogitTransform(NamedTuple):
    """The model's logits are `softcap * tanh(scale * output / softcap)`, or `scale * output` if it has no cap."""

    scale: float = 1.0
    softcap: float | None = None

    def at_temperature(self, temperature: float) -> "LogitTransform":
        """Return the transform that gives these logits divided by `temperature`."""
        return LogitTransform(self.scale / temperature, self.softcap and self.softcap / temperature)


def trace_logit_transform(submodules: Submodules) -> LogitTransform:
    """Fit the scale and the cap, or raise `UnsupportedModelError` if they do not explain the model's logits."""
    head_outputs = torch.zeros(submodules.head.out_features, dtype=torch.float64)
    head_outputs[:4] = torch.tensor([_TINY_OUTPUT, _HUGE_OUTPUT, *_ORDINARY_OUTPUTS])
    logits = _logits_from(submodules, head_outputs)

    scale = float(f"{logits[0] / _TINY_OUTPUT:.9g}")  # Nine digits drop the last traces of the cap and of rounding.
    softcap = float(logits[1]) if logits[1] < _MAX_SOFTCAP else None
    fitted = scale * head_outputs
    if softcap:
        fitted = softcap * (fitted / softcap).tanh()
    if logits.shape != fitted.shape or not torch.allclose(logits, fitted):
        raise UnsupportedModelError("it transforms its logits in a way other than scaling and soft-capping")
    return LogitTransform(scale, softcap)


def _logits_from(submodules: Submodules, head_outputs: Tensor) -> Tensor:
    """Run the model on one token, with a decoder that gives ones and a head that multiplies them by `head_outputs`.

    A scale that the model applies to the hidden states before the head therefore shows in the logits too.
    """
    decoder_output = _DecoderOutputOfOnes(submodules.head.in_features)
    backbones = {submodules.decoder, submodules.hf_model.base_model} - {submodules.hf_model}
    stubs: list[Replacement] = [(backbone, lambda *_, **__: decoder_output) for backbone in backbones]
    stubs.append((submodules.head, lambda x: x[..., :1] * head_outputs))
    with temporary_forwards(stubs):
        output = submodules.hf_model.forward(input_ids=torch.ones(1, 1, dtype=torch.long))
    return output.logits.flatten().double()


class _DecoderOutputOfOnes:
    """Stands in for a decoder's `ModelOutput`. Its hidden state is all ones, and its other fields are None."""

    def __init__(self, hidden_size: int) -> None:
        self.last_hidden_state = torch.ones(1, 1, hidden_size, dtype=torch.float64)

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None
