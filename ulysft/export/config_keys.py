"""Adds the keys to config.json that Transformers 5 no longer writes, but that version 4 and many servers read.

No key is added that would make the installed version read a different model. In this module, `config` is a Transformers
config, and `config_json` is the content of its config.json, which is changed in place.
"""

import copy
import math
import warnings
from typing import Any, NamedTuple

from ulysft.log import logger

Json = dict[str, Any]

_INEXPRESSIBLE_ROPE = "Transformers 4 does not support this model's RoPE scaling. Load the export with Transformers 5."
# Version 5 writes the values of these keys in forms that version 4 cannot read, such as its own names of layer types.
_RESPELLED_KEYS = ("layer_types", "time_step_limit")
_ROPE_TYPES_OF_VERSION_4 = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")


class _ThetaKeys(NamedTuple):
    """Version 4's config keys for the RoPE theta of each kind of layer."""

    full_attention: str
    sliding_attention: str


# These are the model types that have a RoPE for each kind of layer, and that version 4 knows.
_THETA_KEYS = {
    "gemma3_text": _ThetaKeys("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": _ThetaKeys("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": _ThetaKeys("global_rope_theta", "local_rope_theta"),
    "olmo3": _ThetaKeys("rope_theta", "rope_theta"),
}


def text_section(config: Any, config_json: Json) -> Json:
    """Return the language model's part of `config_json`, which is all of it unless the model is multimodal."""
    text_config = config.get_text_config()
    for key in config.sub_configs:
        if getattr(config, key, None) is text_config:
            return config_json.get(key, config_json)
    return config_json


def add_base_keys(config: Any, config_json: Json, base_json: Json) -> None:
    """Restore the keys of the base's own config.json that Transformers has read under a different name or form."""
    section = text_section(config, config_json)
    expected = _read_back(config, config_json)
    for key, value in text_section(config, base_json).items():
        if (key in section and key not in _RESPELLED_KEYS) or key.startswith(("_", "rope_")):
            continue
        written = {key: section[key]} if key in section else {}
        section[key] = value
        if _read_back(config, config_json) != expected:  # The run has overridden this key, for example.
            del section[key]
            section |= written


def add_version_4_keys(config: Any, config_json: Json) -> None:
    """Repeat the dtype, the numbers of experts and the RoPE under the keys that version 4 reads."""
    section = text_section(config, config_json)
    config_json["torch_dtype"] = section["torch_dtype"] = config_json["dtype"]
    # Without these, version 4 would give Qwen3-MoE its default number of experts.
    aliases = config.get_text_config().attribute_map
    section |= {alias: section[key] for alias, key in aliases.items() if "expert" in alias and key in section}

    candidates = _version_4_rope_candidates(section)
    for rope_keys in candidates:
        if _keeps_rope(config, config_json, rope_keys):
            section |= rope_keys
            return
    if candidates:
        logger.warning(_INEXPRESSIBLE_ROPE)


def _keeps_rope(config: Any, config_json: Json, rope_keys: Json) -> bool:
    """Whether the installed version still reads the same RoPE once `rope_keys` are added."""
    trial_json = copy.deepcopy(config_json)
    text_section(config, trial_json).update(rope_keys)
    read_back = _read_back(config, trial_json)
    if not read_back:
        return False
    return _includes(text_section(config, read_back)["rope_parameters"], config.get_text_config().rope_parameters)


def _version_4_rope_candidates(section: Json) -> list[Json]:
    """Return the sets of keys that could describe this RoPE to version 4, the preferred one first.

    Version 4 does not know `rope_parameters`, and would silently use a theta of 10,000 and no scaling. This warns if it
    cannot express the RoPE at all.
    """
    rope: Json = section.get("rope_parameters") or {}
    theta_keys = _THETA_KEYS.get(section.get("model_type", ""))
    if "rope_theta" not in rope and not theta_keys:
        return []
    scaling = dict(rope.get("full_attention", rope))
    theta = scaling.pop("rope_theta")
    rope_type = scaling["rope_type"]

    if section["model_type"].startswith("gpt_neox"):
        keys = {"rotary_emb_base": theta, "rotary_pct": scaling.get("partial_rotary_factor", 1.0)}
    else:
        keys = {theta_keys.full_attention if theta_keys else "rope_theta": theta}
        if "partial_rotary_factor" in scaling:
            keys["partial_rotary_factor"] = scaling["partial_rotary_factor"]
    _fill_in_implied_factors(scaling, section)
    if rope_type == "longrope":  # Version 4 wants the trained length at the top level, and then disregards `factor`.
        keys["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]

    is_expressible = rope_type in _ROPE_TYPES_OF_VERSION_4
    if theta_keys and (sliding_rope := rope.get("sliding_attention")):
        # Version 4 never scales sliding layers, and some types have only one key for both thetas.
        sliding_theta = keys.setdefault(theta_keys.sliding_attention, sliding_rope["rope_theta"])
        if sliding_theta != sliding_rope["rope_theta"] or sliding_rope["rope_type"] != "default":
            is_expressible = False
    if not is_expressible:
        logger.warning(_INEXPRESSIBLE_ROPE)
    return [keys | {"rope_scaling": form} for form in _rope_scaling_forms(scaling, section["model_type"])]


def _fill_in_implied_factors(scaling: Json, section: Json) -> None:
    """Write the factors that version 5 derives by itself into `scaling`."""
    rope_type = scaling["rope_type"]
    if rope_type in ("yarn", "longrope") and scaling.get("factor") is None:
        scaling["factor"] = section["max_position_embeddings"] / scaling["original_max_position_embeddings"]
    if rope_type == "longrope" and scaling.get("attention_factor") is None:
        trained_length = scaling["original_max_position_embeddings"]
        scaling["attention_factor"] = math.sqrt(1 + math.log(max(1, scaling["factor"])) / math.log(trained_length))


def _rope_scaling_forms(scaling: Json, model_type: str) -> list[Json | None]:
    """Return the values to try for version 4's `rope_scaling`, the preferred one first."""
    rope_type = scaling["rope_type"]
    if rope_type == "default" and scaling.keys() <= {"rope_type", "type", "partial_rotary_factor"}:
        return [None]
    if rope_type == "longrope" and model_type == "phi3":  # In version 4, this type takes no other keys.
        minimal = {"type": rope_type, "short_factor": scaling["short_factor"], "long_factor": scaling["long_factor"]}
        return [minimal, scaling]
    return [scaling]


def _includes(actual: Any, expected: Any) -> bool:
    """Whether `actual` has every value of the nested dict `expected`, other than those that are None."""
    if isinstance(expected, dict):
        return isinstance(actual, dict) and all(_includes(actual.get(key), value) for key, value in expected.items())
    return expected is None or actual == expected


def _read_back(config: Any, config_json: Json) -> Json | None:
    """Return what the installed Transformers makes of `config_json`, or None if it refuses it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # The file has infinite numbers in an encoded form, as in the limits of Mamba-2's time steps.
            values = config._decode_special_floats(copy.deepcopy(config_json))
            return type(config).from_dict(values).to_dict()
    except Exception:  # Each config's validation raises its own exception classes.
        return None
