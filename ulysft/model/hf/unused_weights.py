"""Refuses a model whose files hold weights that its config leaves out, since it would compute something else."""

import re
from collections.abc import Iterable

import torch

from ulysft.errors import UserError
from ulysft.model.skeleton import skeleton
from ulysft.pretrained.adapter import BY_TOKEN, RECORD
from ulysft.pretrained.model_config import Pretrained
from ulysft.remote import hub

_WEIGHT = re.compile(r"\.(weight|bias)$|\blayers\.\d+\.")
# These play no part in a forward pass: constants that older code saved, the scales of a quantized key-value cache,
# and the layers for speculative decoding.
_SPARE = re.compile(r"(inv_freq|(attn|attention)\.(masked_)?bias|causal_mask|\.[kv]_scale)$|mtp|nextn")


def refuse_unused_weights(pretrained: Pretrained, unexpected_keys: Iterable[str], *, has_score_head: bool) -> None:
    """`unexpected_keys` are from Transformers' report. It is no error if a setting has left a weight out:
    `model.config` may remove layers, and a score head takes the place of the output head.
    """
    config = pretrained.stored_config or pretrained.config
    unused = {key for key in unexpected_keys if _WEIGHT.search(key) and not _SPARE.search(key)}
    unused = {key for key in unused if not _is_prediction_layer(key, pretrained)}
    if has_score_head:
        unused = {key for key in unused if not BY_TOKEN.search(key)}
    if unused:
        model = skeleton(config, torch.float32)
        names = model.state_dict().keys()
        unused = {key for key in unused if key not in names and f"{model.base_model_prefix}.{key}" not in names}
    # The exports of release 0.1.0 still hold the tensors that their run's settings had left out.
    if unused and not hub.optional_file(pretrained.source, RECORD):
        more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
        raise UserError(
            f"{pretrained.name} holds weights that its config does not use: {min(unused)}{more}.",
            "Check that its config.json belongs to its weights. If they can go, load and save it with Transformers.",
        )


def _is_prediction_layer(key: str, pretrained: Pretrained) -> bool:
    """DeepSeek and GLM store the layers that predict further tokens after the model's last one."""
    text = (pretrained.stored_config or pretrained.config).get_text_config()
    layer = re.search(r"\blayers\.(\d+)\.", key)
    has_some = any(value for name, value in text.to_dict().items() if re.search("nextn|mtp", name))
    return has_some and layer is not None and int(layer[1]) >= text.num_hidden_layers
