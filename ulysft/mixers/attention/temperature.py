"""Attention temperature tuning, as in Llama 4's layers without RoPE: a query is scaled up by its position.

Transformers does not read that position from `position_ids`. It counts from the first token that the layer is given,
which for us is the first of a tile. So its own scaling is turned off, and the mixer scales the queries instead.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ulysft.batch import Segment, position_offsets
from ulysft.mixers.attention.blocks import QuerySpan

_TUNING_KEY = "attn_temperature_tuning"  # It is a key of the config, and an attribute of the attention module.


class TemperatureTuning(NamedTuple):
    """The query at position p is multiplied by 1 + `strength` * log(1 + floor((p + 1) / `step`))."""

    step: float
    strength: float

    def query_scales(
        self, segments: Sequence[Segment], spans: Sequence[QuerySpan], rows: int, device: torch.device
    ) -> Tensor:
        """Return the factor for each of `rows` queries, as [rows, 1, 1]. Rows that are in no span are padding."""
        token_positions = torch.zeros(segments[-1].stop if segments else 0)
        for segment, offset in zip(segments, position_offsets(segments), strict=True):
            token_positions[segment.start : segment.stop] = torch.arange(segment.start, segment.stop) + offset
        positions = torch.zeros(rows)
        for span in spans:
            positions[span.rows.start : span.rows.stop] = token_positions[span.tokens.start : span.tokens.stop]
        scales = ((positions + 1) / self.step).floor().log1p() * self.strength + 1
        return scales.view(rows, 1, 1).to(device)


def turn_off_own_tuning(module: nn.Module) -> None:
    """Stop a Transformers module from scaling its queries, if it does. Its config still says that it should."""
    if vars(module).get(_TUNING_KEY):
        setattr(module, _TUNING_KEY, False)


def read_tuning(module: Any, config: Any) -> TemperatureTuning | None:
    """Return the tuning that an attention module has by its config, or None if it has none."""
    if not getattr(config, _TUNING_KEY, False) or module.use_rope:
        return None
    return TemperatureTuning(module.floor_scale, module.attn_scale)


def scale_rows(tensor: Tensor, scales: Tensor | None) -> Tensor:
    """Return the queries or their gradients times `scales`, which are in float32, rounded once to their own dtype."""
    return tensor if scales is None else torch.mul(tensor, scales, out=torch.empty_like(tensor))
