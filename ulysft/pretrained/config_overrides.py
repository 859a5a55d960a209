"""Applies the `model.config` setting to a Transformers config."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

from ulysft.errors import UserError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def apply_config_overrides(text_config: PreTrainedConfig, overrides: dict[str, Any]) -> None:
    """Set each value in the language model's config, in order. A key that the config does not have is refused."""
    known_keys = [key for key in text_config.to_dict() if not key.startswith("_")]
    for key, value in overrides.items():
        if key.startswith("rope_"):
            raise UserError(f"model.config.{key} is not set here.", "Use model.rope.")
        if key not in known_keys:
            hint = "It takes the keys of the language model's config.json."
            raise UserError(f"Unknown setting model.config.{key}.{suggest(key, known_keys)}", hint)
        try:
            setattr(text_config, key, value)
            survives = _survives_reloading(text_config, key)
        except Exception as error:  # The hub library has an error type of its own for a strictly typed field.
            raise _invalid_value_error(key, value, " ".join(str(error).split())) from None
        if not survives:
            raise _invalid_value_error(key, value, "Transformers would load it back as another value.")


def _survives_reloading(text_config: PreTrainedConfig, key: str) -> bool:
    """Return whether a key keeps its value when the config is saved and loaded again.

    A config derives some keys from others as it loads. Changing such a key would train one model and export another.
    """
    saved = text_config.to_dict()
    reloaded = type(text_config).from_dict(copy.deepcopy(saved)).to_dict()
    return key not in saved or reloaded.get(key) == saved[key]


def _invalid_value_error(key: str, value: Any, reason: str) -> UserError:
    return UserError(f"model.config.{key} is {value!r}: {reason}", "Leave it out, or first set what it depends on.")
