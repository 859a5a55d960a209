"""A config with every feature of the model's, in which all is small.

A feature may show only on rows longer than some number in the config, and a model of tomorrow will call that number
what it likes. So every integer shrinks unless it is known to be something else than a length.
"""

import copy
import re
from typing import Any

from ulysft.pretrained.rope import global_rope

VOCABULARY = 32
_HEADS, _EXPERTS = 4, 8

# Head sizes stay, as rotary tables are cut to them. So do numbers of layers, and numbers that point to layers.
_KEPT = re.compile(
    r"head_dim|headdim|rotary_dim|kv_channels|d_head|^(?!.*(size|heads|window)).*layer|first_k|_idx|_ids$|section|_factor$"
    r"|theta|conv_kernel|^(id2label|label2id|quantization_config)$|(vision|audio).*config"
)
_KV_HEADS = re.compile(r"key_value_heads|kv_heads|query_groups|linear_num_key_heads")
_HIDDEN = re.compile(r"^(hidden_size|n_embd|d_model)$|embed.*(dim|size)$")
_POSITIONS = re.compile(r"^(max_position_embeddings|n_positions|n_ctx|max_seq_len|max_target_positions)$")
_RANDOM = re.compile(r"drop|jitter|noise")


def shrunken(config: Any, length: int = 8, longest: int = 64) -> Any:
    """No length in it is above `length`, a multiple of 8, but for a hard limit on examples, which is `longest`."""
    text = config.get_text_config()
    values = text.to_dict()
    heads, hidden = (values.get(text.attribute_map.get(key, key)) for key in ("num_attention_heads", "hidden_size"))
    new_hidden = _HEADS * (values.get("head_dim") or hidden // heads) if heads and hidden else length
    unlimited = global_rope(text).get("rope_type", "dynamic") != "dynamic"

    def shrink(key: str, value: Any) -> Any:
        if _KEPT.search(key):
            return value
        if isinstance(value, dict):
            return {inner: shrink(str(inner), one) for inner, one in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(shrink(key, one) for one in value)
        if isinstance(value, float) and _RANDOM.search(key):
            return 0.0
        if type(value) is not int or value <= 0:
            return value
        if "vocab" in key:
            return VOCABULARY
        if "token_id" in key:
            return min(value, 2)
        if _KV_HEADS.search(key):
            return _HEADS if value == heads else min(value, _HEADS // 2)
        if re.search(r"heads|n_head$", key):
            return _HEADS
        if _HIDDEN.search(key) and value == hidden:
            return new_hidden
        if _POSITIONS.search(key) and not unlimited:
            return longest
        if re.search(r"topk_group|group_topk", key):
            return 1
        if re.search(r"per_tok|top_?k|moe_k|groups?$", key):
            return min(value, 2)
        return min(value, _EXPERTS if key.endswith("experts") else length)

    def walk(values: dict[str, Any]) -> dict[str, Any]:
        by_layer = {index: walk(own) for index, own in (values.get("per_layer_config") or {}).items()}
        return {key: shrink(key, value) for key, value in values.items()} | (
            {"per_layer_config": by_layer} if by_layer else {}
        )

    small = type(text).from_dict(walk(values))
    if text is config:
        return small
    whole = copy.deepcopy(config)
    setattr(whole, next(key for key, value in vars(config).items() if value is text), small)
    return whole
