"""Tiny random models, and records for them."""

import copy
import json
import random
from pathlib import Path

import torch
import transformers

from tests.support import tiny_dense, tiny_recurrent, tiny_sparse

VOCAB = 97

_CONFIGS = {
    "llama": ("LlamaConfig", {}),
    "mistral": ("MistralConfig", {"sliding_window": 6}),
    "qwen2": ("Qwen2Config", {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}),
    "qwen3": ("Qwen3Config", {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1}),
    "gemma3": (
        "Gemma3TextConfig",
        {
            "sliding_window": 6,
            "num_hidden_layers": 3,
            "layer_types": ["sliding_attention", "full_attention", "sliding_attention"],
            "query_pre_attn_scalar": 12,
            "final_logit_softcapping": 3.0,
        },
    ),
}
FAMILIES = tuple(_CONFIGS)  # those that Transformers 4.57 reads, and the first release took

_MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
# The grouped kernels want rows of a multiple of 16 bytes, in bf16 too.
_WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_ROUTED = _WIDTHS | {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_NO_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GEMMA4 = _WIDTHS | _MIXED | {"global_head_dim": 16, "num_global_key_value_heads": 1, "final_logit_softcapping": 3.0}
_DELTA = _WIDTHS | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
}
_DELTA_ROUTED = _ROUTED | _DELTA | {"num_experts": 4, "shared_expert_intermediate_size": 24}
_LONGROPE = {"rope_type": "longrope", "short_factor": [1, 1.1, 1.2], "long_factor": [2, 3, 4]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 256.0, "original_max_position_embeddings": 16}
_CONFIGS |= {
    "qwen3_moe": ("Qwen3MoeConfig", _ROUTED | {"num_experts": 4}),
    "mixtral": ("MixtralConfig", _WIDTHS | {"num_local_experts": 4}),
    "gpt_oss": ("GptOssConfig", _WIDTHS | _MIXED | {"intermediate_size": 32, "num_local_experts": 6}),
    "gemma4": ("Gemma4TextConfig", _GEMMA4 | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB}),
    "gemma4_e2b": (  # The last three layers reuse the keys and values of the first two.
        "Gemma4TextConfig",
        _GEMMA4
        | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": VOCAB, "use_double_wide_mlp": True}
        | {"num_hidden_layers": 5, "num_kv_shared_layers": 3}
        | {"layer_types": ["sliding_attention", "full_attention", *["sliding_attention"] * 2, "full_attention"]},
    ),
    "gemma4_moe": (
        "Gemma4TextConfig",
        _GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "enable_moe_block": True}
        | {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "phi3": ("Phi3Config", _WIDTHS | _NO_IDS | {"sliding_window": 11}),
    "phi4": (  # as Phi-4-mini: examples of over 30 tokens get other frequencies
        "Phi3Config",
        _WIDTHS
        | _NO_IDS
        | {"partial_rotary_factor": 0.75, "original_max_position_embeddings": 30, "rope_parameters": _LONGROPE},
    ),
    "olmo2": ("Olmo2Config", _WIDTHS | _NO_IDS),
    "olmo3": ("Olmo3Config", _WIDTHS | _NO_IDS | _MIXED),
    "smollm3": ("SmolLM3Config", _NO_IDS | {"no_rope_layer_interval": 2}),
    "ministral": ("MinistralConfig", _MIXED),
    "ministral3": ("Ministral3Config", {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.5}}),
    "granite": (
        "GraniteConfig",
        {"embedding_multiplier": 3.0, "logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2},
    ),
    "glm4": ("Glm4Config", _NO_IDS),
    "glm4_moe": ("Glm4MoeConfig", _ROUTED | {"n_routed_experts": 4, "first_k_dense_replace": 1}),
    "deepseek_v3": (
        "DeepseekV3Config",
        _ROUTED
        | {"num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 8, "num_hidden_layers": 3}
        | {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
        | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    ),
    "ernie4_5_moe": (
        "Ernie4_5_MoeConfig",
        _WIDTHS | {"moe_intermediate_size": 16, "moe_num_experts": 6, "moe_k": 2, "moe_layer_start_index": 0},
    ),
    "afmoe": ("AfmoeConfig", _ROUTED | _MIXED | {"num_experts": 6, "num_dense_layers": 0}),
    "laguna": ("LagunaConfig", _ROUTED | {"num_experts": 6, "shared_expert_intermediate_size": 24}),
    "qwen3_5": ("Qwen3_5TextConfig", _DELTA),
    "qwen3_5_moe": ("Qwen3_5MoeTextConfig", _DELTA_ROUTED),
    "qwen3_next": ("Qwen3NextConfig", _DELTA_ROUTED),
}
_CONFIGS |= tiny_dense.CONFIGS | tiny_recurrent.CONFIGS | tiny_sparse.CONFIGS
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 2, "out_hidden_size": 32}
_MULTIMODAL = {
    "gemma3_multimodal": ("Gemma3Config", "gemma3", _TOWER | {"image_size": 8, "patch_size": 4}),
    "gemma4_multimodal": ("Gemma4Config", "gemma4_moe", _TOWER | {"num_key_value_heads": 2, "head_dim": 4}),
    "kimi_k25": ("Kimi_K25Config", "deepseek_v3", _TOWER),
    "mistral3": ("Mistral3Config", "ministral3", _TOWER | {"model_type": "pixtral", "head_dim": 4, "image_size": 28}),
    "qwen3_5_multimodal": ("Qwen3_5Config", "qwen3_5", _QWEN_TOWER),
    "qwen3_5_moe_multimodal": ("Qwen3_5MoeConfig", "qwen3_5_moe", _QWEN_TOWER),
} | tiny_dense.MULTIMODAL
MODELS = (*_CONFIGS, *_MULTIMODAL)


def tiny_config(family="llama", **changes):
    if family in _MULTIMODAL:
        name, text, vision = _MULTIMODAL[family]
        own = {"mm_tokens_per_image": 4} if text == "gemma3" else {}
        text = tiny_config(text, **changes).to_dict()
        return getattr(transformers, name)(text_config=text, vision_config=dict(vision), **own)
    name, own = _CONFIGS[family]
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 36,
        "intermediate_size": 50,
        "num_hidden_layers": 2,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "head_dim": 8,
        "max_position_embeddings": 4096,
    }
    return getattr(transformers, name)(**copy.deepcopy(shape | own | changes))


def tiny_model(folder, family="llama", *, reward=False, **changes):
    """Save a model without a tokenizer. Every weight is random, norms and biases too, so that each one matters."""
    torch.manual_seed(0)
    config = tiny_config(family, **changes)
    if reward:
        config.num_labels = 1
    auto = transformers.AutoModelForImageTextToText if family in _MULTIMODAL else transformers.AutoModelForCausalLM
    model = (transformers.AutoModelForSequenceClassification if reward else auto).from_config(config)
    stored = [buffer for name, buffer in model.named_buffers() if name.endswith(("correction_bias", "layer_scalar"))]
    with torch.no_grad():
        for tensor in (*model.parameters(), *stored):
            tensor.add_(torch.randn_like(tensor) * 0.1)
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):  # or a DeltaNet forgets each token at the next, and no leak would show
                parameter.sub_(4)
        for name, buffer in model.named_buffers():
            if name.endswith("tid2eid"):  # DeepSeek-V4's first layers look their experts up in this table of zeros.
                buffer.copy_(torch.rand(len(buffer), config.num_local_experts).topk(buffer.shape[1]).indices)
    model.save_pretrained(folder)
    return str(folder)


def example(length, supervised, seed, prefix=()):
    """A record of `length` tokens. `supervised` is how many of the last ones have labels, or a list of places."""
    rng = random.Random(seed)
    ids = [*prefix, *(rng.randrange(3, VOCAB) for _ in range(length - len(prefix)))]
    places = range(length - supervised, length) if isinstance(supervised, int) else supervised
    return {"input_ids": ids, "labels": [token if at in places else -100 for at, token in enumerate(ids)]}


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)


def tiny_tokenizer(folder):
    """Save a tokenizer whose words are w3 to w96, with those ids. As in many models, its padding is its EOS."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {"<unk>": 0, "<s>": 1, "</s>": 2} | {f"w{n}": n for n in range(3, VOCAB)}
    core = Tokenizer(models.WordLevel(words, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=core, **special).save_pretrained(folder)


def words(count, seed):
    rng = random.Random(seed)
    return "".join(f" w{rng.randrange(3, VOCAB)}" for _ in range(count))


def varied_examples():
    """Three that share a document; answers of 1 to 7 tokens; turns far apart; a label on the second token."""
    document = example(23, 0, 100)["input_ids"]
    shared = [example(23 + length, answer, length, document) for length, answer in ((4, 1), (9, 3), (14, 7))]
    return [*shared, example(53, [1, 2, 30, 51, 52], 1), example(8, 1, 2), example(17, 5, 3), example(2, 1, 4)]


def small_buckets(folder, name):
    """A shipped DeepSpeed config, changed so that a tiny model is partitioned and flushed as a real one is."""
    values = json.loads((Path(__file__).parents[2] / "ds_configs" / f"{name}.json").read_text())
    values["zero_optimization"]["reduce_bucket_size"] = 1000
    if values["zero_optimization"]["stage"] == 3:
        values["zero_optimization"].update(stage3_param_persistence_threshold=0, sub_group_size=4000)
    path = Path(folder, f"{name}.json")
    path.write_text(json.dumps(values))
    return path
