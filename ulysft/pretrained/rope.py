"""Reads the rotary embeddings (RoPE) of a Transformers config, and extends them as `model.rope` asks."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ulysft.errors import UserError, suggest
from ulysft.shipped import shipped

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_YARN_KEYS = ("beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate")
# These rope parameters belong to a scaling, and are replaced with it. The others, such as the share of a head that is
# rotated, stay.
_SCALING_KEYS = (
    *("type", "factor", "original_max_position_embeddings", "max_position_embeddings", "attention_factor"),
    *_YARN_KEYS,
    *("short_factor", "long_factor", "low_freq_factor", "high_freq_factor"),
)
_MAX_FACTOR = 1e6
# Qwen3's config adds room for 8,192 tokens of output to the length that its model card gives for YaRN.
_QWEN3_CONFIG_LENGTH = 40_960
_QWEN3_YARN_LENGTH = 32_768


def global_rope(text_config: PreTrainedConfig) -> dict[str, Any]:
    """Return the rope parameters of the full-attention layers, or an empty dict if those have no RoPE.

    Other layers may have separate parameters. The dict belongs to the config, so changing it changes the config.
    """
    parameters = getattr(text_config, "rope_parameters", None) or {}
    rope = parameters.get("full_attention", parameters) or {}
    return rope if "rope_type" in rope else {}


def longrope_switch_length(text_config: PreTrainedConfig) -> int | None:
    """Return the length at which longrope switches its frequencies, or None for any other kind of RoPE.

    An example with more tokens than this has the other frequencies at all of its positions.
    """
    rope = global_rope(text_config)
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


def unscaled_length(text_config: PreTrainedConfig, rope_type: str) -> int:
    """Return the model's length before any scaling, which the `factor` of a new scaling of `rope_type` multiplies."""
    rope = global_rope(text_config)
    length = text_config.max_position_embeddings
    if rope["rope_type"] == "linear":
        return int(length / rope["factor"])
    if rope_type == "yarn" and text_config.model_type in ("qwen3", "qwen3_moe") and length == _QWEN3_CONFIG_LENGTH:
        length = _QWEN3_YARN_LENGTH
    return rope.get("original_max_position_embeddings", length)


def validate_rope_setting(setting: dict[str, Any]) -> dict[str, Any]:
    """Check `model.rope` as far as is possible without the model, and return a copy with `type` as `rope_type`."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters

    requested = dict(setting)
    legacy_type = requested.pop("type", None)
    rope_type = requested.setdefault("rope_type", legacy_type)
    known_types = ["default", *ROPE_INIT_FUNCTIONS]
    if rope_type not in known_types:
        hint = f"Use one of {', '.join(known_types)}."
        raise UserError(
            f"model.rope.rope_type is {rope_type!r}, which is not a known type of "
            f"RoPE.{suggest(str(rope_type), known_types)}",
            hint,
        )

    known_keys = [*RopeParameters.__annotations__, "mscale", "mscale_all_dim", "truncate", "max_position_embeddings"]
    for key in requested:
        if key not in known_keys:
            hint = "model.rope accepts the keys of Transformers' rope_parameters, such as rope_type and factor."
            raise UserError(f"Unknown setting model.rope.{key}.{suggest(key, known_keys)}", hint)

    factor = requested.get("factor", 1)
    if not isinstance(factor, int | float) or not 1 <= factor <= _MAX_FACTOR:
        raise UserError(
            f"model.rope.factor is {factor!r}.",
            f"Set it to the new context length divided by the original one: a number from 1 to {_MAX_FACTOR:,.0f}.",
        )
    return requested


def extend_rope(text_config: PreTrainedConfig, requested: dict[str, Any]) -> None:
    """Replace the config's scaling with the requested one, and its length with the one that the new scaling reaches.

    `requested` is what `validate_rope_setting` returns. If it has `max_position_embeddings`, that is the new length.
    """
    rope = global_rope(text_config)
    if not rope or rope["rope_type"] == "proportional":  # The tables of proportional RoPE have a different layout.
        problem = f"model.rope is set, but a {text_config.model_type} model has no RoPE that it can extend."
        raise UserError(problem, "Remove model.rope from the settings.")
    scaling = dict(requested)
    rope_type = scaling["rope_type"]
    explicit_length = scaling.pop("max_position_embeddings", None)
    base_length = scaling.get("original_max_position_embeddings") or unscaled_length(text_config, rope_type)

    # Under dynamic RoPE, `max_position_embeddings` is where the frequencies begin to change, so it must stay.
    sets_length = rope_type != "dynamic"
    scales_length = sets_length and "factor" in scaling and not explicit_length
    if scales_length:
        _refuse_shortening(base_length, scaling["factor"], text_config.max_position_embeddings)
    if "factor" in scaling:
        scaling["factor"] = float(scaling["factor"])

    new_rope = _defaults_for_scaling(rope, rope_type, base_length) | scaling
    rope.clear()
    rope.update(new_rope)
    try:
        if scales_length:
            text_config.max_position_embeddings = int(base_length * scaling["factor"])
        elif sets_length and explicit_length:
            text_config.max_position_embeddings = explicit_length
        text_config.validate_rope()
    except Exception as error:  # It is a KeyError, a TypeError, or the hub's error for a strictly typed field.
        hint = f"For examples, see {shipped('docs', 'guides', 'changing-the-model.md')}."
        raise UserError(f"model.rope is not valid for the rope_type {rope_type}: {error}.", hint) from None


def _refuse_shortening(base_length: int, factor: float, current_length: int) -> None:
    """Refuse a factor that reaches fewer positions than the model has already."""
    if base_length * factor < current_length:
        raise UserError(
            f"model.rope.factor={factor} would shorten the model from {current_length:,} positions to "
            f"{int(base_length * factor):,}. The factor multiplies the {base_length:,} positions that the model had "
            "before any RoPE scaling.",
            f"Set model.rope.factor to more than {current_length / base_length:g}.",
        )


def _defaults_for_scaling(old_rope: dict[str, Any], rope_type: str, base_length: int) -> dict[str, Any]:
    """Return the rope parameters that a new scaling has unless the user gives others."""
    defaults = {key: value for key, value in old_rope.items() if key not in _SCALING_KEYS}
    if rope_type == "yarn" and old_rope["rope_type"] == "yarn":  # The model was trained with these values.
        defaults |= {key: old_rope[key] for key in _YARN_KEYS if key in old_rope}
    if rope_type in ("yarn", "llama3", "longrope"):
        defaults["original_max_position_embeddings"] = base_length
    if rope_type == "llama3":
        defaults |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return defaults
