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
            raise UserError(
                f"model.config.{key} is set, but RoPE cannot be changed through model.config.",
                "Use model.rope instead.",
            )
        if key not in known_keys:
            hint = "model.config accepts only keys that the language model's config has."
            raise UserError(f"Unknown setting model.config.{key}.{suggest(key, known_keys)}", hint)
        try:
            setattr(text_config, key, value)
            survives = _survives_reloading(text_config, key)
        except Exception as error:  # The hub library has a separate error type for a strictly typed field.
            raise _invalid_value_error(key, value, " ".join(str(error).split()).rstrip(".") + ".") from None
        if not survives:
            raise _invalid_value_error(
                key,
                value,
                "Transformers derives this key from other keys, and would change its value when it loads the saved "
                "model.",
            )


def _survives_reloading(text_config: PreTrainedConfig, key: str) -> bool:
    """Return whether a key keeps its value when the config is saved and loaded again.

    A config derives some keys from others as it loads. If such a key were changed, the exported model would differ
    from the trained model.
    """
    saved = text_config.to_dict()
    reloaded = type(text_config).from_dict(copy.deepcopy(saved)).to_dict()
    return key not in saved or reloaded.get(key) == saved[key]


def _invalid_value_error(key: str, value: Any, reason: str) -> UserError:
    return UserError(
        f"model.config.{key} is {value!r}: {reason}",
        f"Correct or remove model.config.{key}. If it depends on a different key, list that key first in model.config.",
    )
