"""A config's rotary embeddings: what they reach, and `model.rope`, which extends them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ulysft.errors import UserError, suggest
from ulysft.shipped import shipped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_YARN = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# All else in rope parameters, such as the share of a head that turns, outlives a change of scaling.
_SCALING = (
    *("type", "factor", "original_max_position_embeddings", "max_position_embeddings", "attention_factor"),
    *_YARN,
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
)


def global_rope(text: PreTrainedConfig) -> dict[str, Any]:
    """The rope parameters of the layers that see the whole example, if they have any. Others may have their own."""
    rope = getattr(text, "rope_parameters", None) or {}
    rope = rope.get("full_attention", rope) or {}
    return rope if "rope_type" in rope else {}


def rope_switch(text: PreTrainedConfig) -> int | None:
    """Under longrope, an example of more tokens than this has other frequencies, at all of its positions."""
    rope = global_rope(text)
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def trained_length(text: PreTrainedConfig, kind: str) -> int:
    """The length that a `factor` multiplies: that of the frequencies before any scaling."""
    rope = global_rope(text)
    if rope["rope_type"] == "linear":
        return int(text.max_position_embeddings / rope["factor"])
    length = text.max_position_embeddings
    if kind == "yarn" and text.model_type in ("qwen3", "qwen3_moe") and length == 40_960:
        length = 32_768  # by its model card; the config adds room for 8,192 tokens of output
    return rope.get("original_max_position_embeddings", length)


def checked_rope(asked: dict[str, Any]) -> dict[str, Any]:
    """A copy of `model.rope`, judged as far as it can be without the model."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    asked, kinds = dict(asked), ["default", *ROPE_INIT_FUNCTIONS]
    kind = asked["rope_type"] = asked.get("rope_type", asked.pop("type", None))
    if kind not in kinds:
        hint = f"Use one of {', '.join(kinds)}."
        raise UserError(f"model.rope.rope_type is {kind!r}.{suggest(str(kind), kinds)}", hint)
    keys = [*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate", "max_position_embeddings"]
    for key in asked.keys() - keys:
        hint = "It takes Transformers' rope parameters."
        raise UserError(f"Unknown setting model.rope.{key}.{suggest(key, keys)}", hint)
    factor = asked.get("factor", 1)
    if not isinstance(factor, int | float) or not 1 <= factor <= 1e6:
        raise UserError(f"model.rope.factor is {factor!r}.", "Give a number from 1 up: the new length over the old.")
    return asked


def extend_rope(text: PreTrainedConfig, asked: dict[str, Any]) -> None:
    """Replace the model's scaling with the one asked for, and its length with the one that this reaches."""
    rope, kind, factor = global_rope(text), asked["rope_type"], asked.get("factor", 1)
    if rope.get("rope_type", "proportional") == "proportional":  # its tables have a layout of their own
        raise UserError(f"model.rope is set, but a {text.model_type} model has no RoPE to extend.", "Leave it out.")
    length = asked.pop("max_position_embeddings", None)
    trained = asked.get("original_max_position_embeddings") or trained_length(text, kind)
    defaults: dict[str, Any] = {key: value for key, value in rope.items() if key not in _SCALING}
    if kind == rope["rope_type"] == "yarn":  # the model was trained with these
        defaults |= {key: rope[key] for key in _YARN if key in rope}
    if kind in ("yarn", "llama3", "longrope"):
        defaults["original_max_position_embeddings"] = trained
    if kind == "llama3":
        defaults |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    if "factor" in asked and kind != "dynamic" and not length and trained * factor < text.max_position_embeddings:
        raise UserError(
            f"model.rope.factor={factor} would cut the model from {text.max_position_embeddings:,} positions to "
            f"{int(trained * factor):,}: it multiplies the {trained:,} of the unscaled frequencies.",
            "Give a larger one.",
        )
    rope.clear()
    rope.update(defaults | asked | ({"factor": float(factor)} if "factor" in asked else {}))
    try:
        if kind != "dynamic":  # for `dynamic`, max_position_embeddings is where the frequencies begin to change
            reached = int(trained * factor) if "factor" in asked else text.max_position_embeddings
            text.max_position_embeddings = length or reached
        text.validate_rope()
    except Exception as error:  # KeyError, TypeError, or the hub's error for a strictly typed field
        hint = f"See {shipped('docs', 'models.md')}."
        raise UserError(f"model.rope is not valid for {kind}: {error}.", hint) from None
