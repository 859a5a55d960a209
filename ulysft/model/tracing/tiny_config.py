"""Shrinks a Transformers config to that of a tiny model which has all of the original's features.

A feature may show only on rows that are longer than some number in the config, and a future model may call that number
anything. So every integer shrinks, unless it is known to be something other than a length.
"""

import copy
import re
from dataclasses import dataclass
from typing import Any

from ulysft.pretrained.rope import global_rope

TINY_VOCAB_SIZE = 32
_TINY_HEADS = 4
_TINY_EXPERTS = 8
_MAX_SPECIAL_TOKEN_ID = 2
_TINY_SOFTCAP = 0.25  # A real cap on the attention scores, such as 50, would not change those of random weights.

# The patterns below are searched for in the config's keys.
_UNCHANGED = re.compile(
    r"""
    # Head sizes stay, because the rotary tables are cut to them.
    head_dim | headdim | rotary_dim | kv_channels | d_head
    # So do numbers of layers, and numbers that point to layers.
    | ^(?!.*(size|heads|window)).*layer | first_k | _idx | _ids$
    # The rest are no lengths, or do not belong to the language model.
    | section | _factor$ | theta | conv_kernel
    | ^(id2label|label2id|quantization_config)$ | (vision|audio).*config
    """,
    re.VERBOSE,
)
_KV_HEADS = re.compile(r"key_value_heads|kv_heads|query_groups|linear_num_key_heads")
_HEADS = re.compile(r"heads|n_head$")
_INDEXER_HEADS = re.compile(r"^index\w*_n_heads$")
_HIDDEN_SIZE = re.compile(r"^(hidden_size|n_embd|d_model)$|embed.*(dim|size)$")
_MAX_POSITIONS = re.compile(r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions)$")
_CHOSEN_EXPERT_GROUPS = re.compile(r"topk_group|group_topk")
_CHOSEN_EXPERTS_OR_GROUPS = re.compile(r"per_tok|top_?k|moe_k|groups?$|kpool$")
_RANDOMNESS = re.compile(r"drop|jitter|noise")


def has_unlimited_positions(text_config: Any) -> bool:
    """Whether the model computes the same at any position, whatever its config gives as the maximum.

    That holds for RoPE, unless it is dynamic and so scales beyond the maximum. A table of positions ends there.
    """
    return global_rope(text_config).get("rope_type", "dynamic") != "dynamic"


def shrink_to_tiny_config(config: Any, length: int = 8, longest: int = 64) -> Any:
    """Return the tiny config. No length in it is above `length`, which must be a multiple of 8.

    The exception is a hard limit on the length of an example, which becomes `longest`.
    """
    text_config = config.get_text_config()
    values = text_config.to_dict()
    heads = values.get(text_config.attribute_map.get("num_attention_heads", "num_attention_heads"))
    hidden_size = values.get(text_config.attribute_map.get("hidden_size", "hidden_size"))
    tiny_hidden_size = length
    if heads and hidden_size:
        head_dim = values.get("head_dim") or hidden_size // heads
        tiny_hidden_size = _TINY_HEADS * head_dim
    elif "expand" in values and "head_dim" in values:  # Without attention, the heads of Mamba-2 set the hidden size.
        tiny_hidden_size = _TINY_HEADS * values["head_dim"] // values["expand"]
    max_positions = None if has_unlimited_positions(text_config) else longest

    shrinker = _Shrinker(heads, values.get("num_key_value_heads"), hidden_size, tiny_hidden_size, length, max_positions)
    tiny_text_config = type(text_config).from_dict(shrinker.shrink_config(values))
    if text_config is config:
        return tiny_text_config
    text_attribute = next(key for key, value in vars(config).items() if value is text_config)
    tiny_config = copy.deepcopy(config)
    setattr(tiny_config, text_attribute, tiny_text_config)
    return tiny_config


@dataclass(frozen=True)
class _Shrinker:
    """Shrinks a config's values one by one, going by their keys."""

    original_heads: int | None
    original_kv_heads: int | None
    original_hidden_size: int | None
    hidden_size: int
    max_length: int
    max_positions: int | None  # None if the model's positions have no hard limit.

    def shrink_config(self, values: dict[str, Any]) -> dict[str, Any]:
        tiny_values = {key: self._shrink_value(key, value) for key, value in values.items()}
        if per_layer := values.get("per_layer_config"):
            tiny_values["per_layer_config"] = {index: self.shrink_config(layer) for index, layer in per_layer.items()}
        return tiny_values

    def _shrink_value(self, key: str, value: Any) -> Any:
        if key == "mamba_d_head":  # The config insists that the heads fill the layer's width.
            return "auto"
        if key == "qk_scale_factor":  # With large attention scores, random weights would magnify the rounding errors.
            return min(value, 1.0)
        if _UNCHANGED.search(key):
            return value
        if isinstance(value, dict):
            return {inner_key: self._shrink_value(str(inner_key), item) for inner_key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._shrink_value(key, item) for item in value)
        if key == "attn_logit_softcapping" and value:
            return _TINY_SOFTCAP
        if isinstance(value, float) and _RANDOMNESS.search(key):
            return 0.0
        if type(value) is int and value > 0:
            return self._shrink_integer(key, value)
        return value

    def _shrink_integer(self, key: str, value: int) -> int:
        if "vocab" in key:
            return TINY_VOCAB_SIZE
        if "token_id" in key:
            return min(value, _MAX_SPECIAL_TOKEN_ID)
        # An indexer may have a head for each key/value head.
        follows_kv_heads = _INDEXER_HEADS.search(key) and value == self.original_kv_heads
        if _KV_HEADS.search(key) or follows_kv_heads:  # Grouped-query attention stays grouped.
            return _TINY_HEADS if value == self.original_heads else min(value, _TINY_HEADS // 2)
        if _HEADS.search(key):
            return _TINY_HEADS
        if _HIDDEN_SIZE.search(key) and value == self.original_hidden_size:
            return self.hidden_size
        if _MAX_POSITIONS.search(key) and self.max_positions is not None:
            return self.max_positions
        if _CHOSEN_EXPERT_GROUPS.search(key):
            return 1
        if _CHOSEN_EXPERTS_OR_GROUPS.search(key):
            return min(value, 2)
        if key.endswith("experts"):
            return min(value, _TINY_EXPERTS)
        return min(value, self.max_length)
