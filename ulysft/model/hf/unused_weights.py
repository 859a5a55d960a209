"""Refuses a model whose files hold weights that its config leaves out, since it would compute something else."""

import re
from collections.abc import Iterable
from typing import Any

import torch

from ulysft.errors import UserError
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.adapter import EXPORT_RECORD_FILE, VOCAB_SIZED_KEY
from ulysft.pretrained.model_config import Pretrained
from ulysft.remote import hub

_WEIGHT_KEY = re.compile(r"\.(weight|bias)$|\blayers\.\d+\.")
# These play no part in a forward pass: constants that older code saved, the scales of a quantized key-value cache,
# and the layers for speculative decoding.
_HARMLESS_KEY = re.compile(r"(inv_freq|(attn|attention)\.(masked_)?bias|causal_mask|\.[kv]_scale)$|mtp|nextn")


def refuse_unused_weights(pretrained: Pretrained, unexpected_keys: Iterable[str], *, has_score_head: bool) -> None:
    """Raise a `UserError` if any of the keys that `from_pretrained` did not expect is a weight that the model needs.

    It is no error if a setting has left a weight out: `model.config` may remove layers, and a score head takes the
    place of the output head.
    """
    stored_config = pretrained.stored_config or pretrained.config
    unused = {key for key in unexpected_keys if _WEIGHT_KEY.search(key) and not _HARMLESS_KEY.search(key)}
    unused = {key for key in unused if not _is_multi_token_prediction_layer(key, stored_config)}
    if has_score_head:
        unused = {key for key in unused if not VOCAB_SIZED_KEY.search(key)}
    if unused:
        unused = _keys_missing_from_model(unused, stored_config)
    if unused and not _is_ulysft_export(pretrained):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UserError(
            f"{pretrained.name} holds weights that its config does not use: {min(unused)}{more}.",
            "Check that the model's config.json matches its weight files. "
            "If the extra weights are not needed, remove them by loading and saving the model with Transformers.",
        )


def _is_multi_token_prediction_layer(key: str, config: Any) -> bool:
    """Whether a key belongs to a layer that predicts further tokens. DeepSeek and GLM store those after the last."""
    text_config = config.get_text_config()
    has_such_layers = any(value for name, value in text_config.to_dict().items() if re.search("nextn|mtp", name))
    layer_index = re.search(r"\blayers\.(\d+)\.", key)
    return has_such_layers and layer_index is not None and int(layer_index[1]) >= text_config.num_hidden_layers


def _keys_missing_from_model(keys: set[str], config: Any) -> set[str]:
    """Return the keys that the model of this config has no tensor for, with or without its base model's prefix."""
    model = skeleton(config, torch.float32)
    model_keys = model.state_dict().keys()
    return {key for key in keys if key not in model_keys and f"{model.base_model_prefix}.{key}" not in model_keys}


def _is_ulysft_export(pretrained: Pretrained) -> bool:
    """Exports are exempt, since those of release 0.1.0 still hold the tensors that their run's settings left out."""
    return bool(hub.optional_file(pretrained.source, EXPORT_RECORD_FILE))
