"""What makes a run the same run."""

import json
from dataclasses import asdict
from typing import Any

from ulysft.checkpoint.format_1 import FULL_DIGESTS
from ulysft.pretrained.model_config import layer_configs
from ulysft.training.setup import RunSpec

# Named one by one: a newer Transformers adds keys, and an older checkpoint must still match.
_SHAPE = (
    *("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "tie_word_embeddings", "sliding_window", "rms_norm_eps"),
    "rope_parameters",
)


def run_identity(spec: RunSpec) -> dict[str, Any]:
    """What decides the result. A run can resume from a checkpoint only if this is unchanged."""
    config, text = spec.config, layer_configs(spec.pretrained.text)[0]
    optimizer = ("adam_betas", "adam_eps", "weight_decay", "max_grad_norm")
    dpo = config.dpo.model_dump() | {"reference": spec.reference_weights}
    return {
        "data": spec.corpus.fingerprint,
        "model": {"weights": spec.weights, "load_in_4bit": config.model.load_in_4bit}
        | {"config": json.dumps(config.model.config, sort_keys=True)}
        | {"adapter": spec.adapter_weights, "freeze": config.model.freeze}
        | {"added_tokens": spec.pretrained.token_ids}
        | {key: getattr(text, key, None) for key in _SHAPE},
        "lora": config.lora.model_dump(mode="json") if config.lora.r else {"r": 0},
        "schedule": asdict(spec.schedule) | {"rows_per_step": spec.plan.rows_per_step},
        "optimizer": config.train.model_dump(mode="json", include=set(optimizer)),
        **({config.task: dpo} if spec.task.has_reference else {}),
        **({FULL_DIGESTS: spec.full_digests} if config.began_in_format_1 else {}),
    }
