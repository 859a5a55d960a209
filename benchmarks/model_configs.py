"""Builds the Transformers configs that `models.py` checks: those of the known models, and each type's default one."""

import copy
import inspect
import re
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from ulysft.mixers.attention.mixer import AttentionMixer
from ulysft.pretrained.model_config import turn_off_attention_dropout

# These are typical values for keys that some default configs leave to the checkpoint.
_LEFT_OPEN = {"head_dim": 128, "num_key_value_heads": 2, "num_experts_per_tok": 2}
_LEFT_OPEN |= {"n_routed_experts": 8, "n_shared_experts": 1}
# This matches the entries of `layer_types` for mixers other than dense attention, as they appear in source code.
_OTHER_LAYER_TYPE = re.compile(r'"(conv|mamba|(?:linear|indexed|\w*sparse|\w*compressed)_attention)"')


class KnownModel(NamedTuple):
    """An entry of `known_models.yaml`."""

    name: str
    model_type: str
    changes: dict[str, Any]  # The values of its language model's config that differ from the defaults.
    note: str
    obstacle: str = ""


def known_models() -> list[KnownModel]:
    """Read `known_models.yaml`, and write out its short forms of lists."""
    models = []
    for name, entry in yaml.safe_load(Path(__file__).with_name("known_models.yaml").read_text()).items():
        changes = dict(entry.get("config", {}))
        if pattern := entry.get("repeated_layers"):
            changes["layer_types"] = list(islice(cycle(pattern), changes["num_hidden_layers"]))
        for key, counts in entry.get("layer_counts", {}).items():
            changes[key] = [value for value, count in counts.items() for _ in range(count)]
        models.append(KnownModel(name, entry["type"], changes, entry.get("note", ""), entry.get("obstacle", "")))
    return models


def all_model_types() -> list[str]:
    """Return every type of causal language model and of image-text-to-text model that Transformers has."""
    from transformers.models.auto import modeling_auto

    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return sorted({*causal, *modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES})


def default_config(model_type: str, changes: dict[str, Any] | None = None) -> Any:
    """Return a type's default config with `changes` to its language model, and without attention dropout."""
    from transformers import CONFIG_MAPPING

    config_class = CONFIG_MAPPING[model_type]
    changes = copy.deepcopy(changes or {})
    is_wrapper = "text_config" in config_class.sub_configs
    config = config_class(text_config=changes) if changes and is_wrapper else config_class(**changes)
    text_config = config.get_text_config()
    turn_off_attention_dropout(text_config)
    text_config.update({key: value for key, value in _LEFT_OPEN.items() if vars(text_config).get(key, value) is None})
    return config


def layer_types_left_out(config: Any) -> list[str]:
    """Return the kinds of mixer that a model's code has, if its config has only layers of dense attention.

    The checkpoints of such a type probably do have those layers, so a check of this config says little about them.
    """
    text_config = config.get_text_config()
    if set(getattr(text_config, "layer_types", None) or []) - set(AttentionMixer.layer_types):
        return []
    model_folder = Path(inspect.getfile(type(text_config))).parent
    source = "".join(path.read_text() for path in model_folder.glob("modeling_*.py"))
    return sorted(set(_OTHER_LAYER_TYPE.findall(source)))
