"""Keys of config.json that Transformers 5 no longer writes, and that version 4 and many servers read.

None is added that would make the installed version read another model.
"""

import copy
import math
import warnings
from typing import Any

from ulysft.log import logger

Json = dict[str, Any]

_NOT_EXPRESSED = "Transformers 4 cannot express this model's RoPE scaling. Serve it with Transformers 5."
_ROPE_OF_VERSION_4 = ("default", "linear", "dynamic", "yarn", "longrope", "llama3")
# The types that version 4 knows with a RoPE for each kind of layer -> its keys for the full and the windowed theta.
_THETAS = {
    "gemma3_text": ("rope_theta", "rope_local_base_freq"),
    "gemma3n_text": ("rope_theta", "rope_local_base_freq"),
    "modernbert-decoder": ("global_rope_theta", "local_rope_theta"),
    "olmo3": ("rope_theta", "rope_theta"),
}


def text_section(config: Any, values: Json) -> Json:
    """The language model's part of `values`, which are those of `config`."""
    text = config.get_text_config()
    return next((values.get(key, values) for key in config.sub_configs if getattr(config, key, None) is text), values)


def add_base_keys(config: Any, values: Json, base: Json) -> None:
    """Those of the base's own config.json that Transformers has read under another name."""
    section, expected = text_section(config, values), _read(config, values)
    for key, value in text_section(config, base).items():
        if key not in section and not key.startswith(("_", "rope_")):
            section[key] = value
            if _read(config, values) != expected:
                del section[key]


def add_former_keys(config: Any, values: Json) -> None:
    section, text = text_section(config, values), config.get_text_config()
    values["torch_dtype"] = section["torch_dtype"] = values["dtype"]
    # Version 4 would give Qwen3-MoE its default number of experts.
    section |= {old: section[new] for old, new in text.attribute_map.items() if "expert" in old and new in section}
    for keys in (forms := _former_rope(section)):
        text_section(config, trial := copy.deepcopy(values)).update(keys)
        found = _read(config, trial)
        if found and _has(text_section(config, found)["rope_parameters"], text.rope_parameters):
            section |= keys
            return
    if forms:
        logger.warning(_NOT_EXPRESSED)


def _former_rope(text: Json) -> list[Json]:
    """Version 4 does not know `rope_parameters`, and would silently use a theta of 10,000 and no scaling.

    The first form that version 5 reads as the same RoPE is taken.
    """
    rope: Json = text.get("rope_parameters") or {}
    thetas = _THETAS.get(text.get("model_type", ""))
    if "rope_theta" not in rope and not thetas:
        return []
    scaling, windowed = dict(rope.get("full_attention", rope)), rope.get("sliding_attention")
    theta, kind = scaling.pop("rope_theta"), scaling["rope_type"]
    keys = {thetas[0] if thetas else "rope_theta": theta}
    if "partial_rotary_factor" in scaling:
        keys["partial_rotary_factor"] = scaling["partial_rotary_factor"]
    if text["model_type"].startswith("gpt_neox"):
        keys = {"rotary_emb_base": theta, "rotary_pct": scaling.get("partial_rotary_factor", 1.0)}
    if kind in ("yarn", "longrope") and scaling.get("factor") is None:
        scaling["factor"] = text["max_position_embeddings"] / scaling["original_max_position_embeddings"]
    if kind == "longrope":  # version 4 wants the trained length beside the others, and then disregards `factor`
        trained = keys["original_max_position_embeddings"] = scaling["original_max_position_embeddings"]
        if scaling.get("attention_factor") is None:
            scaling["attention_factor"] = math.sqrt(1 + math.log(max(1, scaling["factor"])) / math.log(trained))
    expressed = kind in _ROPE_OF_VERSION_4
    if thetas and windowed:
        expressed &= keys.setdefault(thetas[1], windowed["rope_theta"]) == windowed["rope_theta"]
        expressed &= windowed["rope_type"] == "default"
    if not expressed:
        logger.warning(_NOT_EXPRESSED)
    if kind == "default" and scaling.keys() <= {"rope_type", "type", "partial_rotary_factor"}:
        return [keys | {"rope_scaling": None}]
    forms = [scaling]
    if kind == "longrope" and text["model_type"] == "phi3":  # which in version 4 takes no other keys
        forms.insert(0, {"type": kind} | {key: scaling[key] for key in ("short_factor", "long_factor")})
    return [keys | {"rope_scaling": form} for form in forms]


def _has(found: Any, wanted: Any) -> bool:
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(_has(found.get(key), value) for key, value in wanted.items())
    return wanted is None or found == wanted


def _read(config: Any, values: Json) -> Json | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return type(config).from_dict(copy.deepcopy(values)).to_dict()
    except Exception:  # each config's validation raises classes of its own
        return None
