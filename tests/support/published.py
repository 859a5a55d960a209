"""The settings of published models, as their config.json spells them, so that plans and checks need no download.

Special tokens are left out but for padding, which has no gradient. Image towers have Transformers' default sizes.
"""

import json
from pathlib import Path

from tests.support.quantized import INT4_CONFIG


def _shape(kind, hidden, mlp, layers, heads, kv_heads, vocabulary, positions, eps, **more):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": heads}
    sizes |= {"num_key_value_heads": kv_heads, "vocab_size": vocabulary, "max_position_embeddings": positions}
    usual = {"model_type": kind, "rms_norm_eps": eps, "attention_dropout": 0.0, "tie_word_embeddings": False}
    return sizes | ({"intermediate_size": mlp} if mlp else {}) | usual | more


def _multimodal(kind, text):
    return {"model_type": kind, "text_config": text, "tie_word_embeddings": text["tie_word_embeddings"]}


def _every(nth, layers, others="sliding_attention"):
    return {"layer_types": ([others] * (nth - 1) + ["full_attention"]) * (layers // nth)}


def _yarn(factor, original, **more):
    ramp = {"beta_fast": 32.0, "beta_slow": 1.0}
    return {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original, **ramp, **more}


def _routed(experts, active, width, key="num_experts"):
    return {key: experts, "num_experts_per_tok": active, "moe_intermediate_size": width}


_TIED = {"tie_word_embeddings": True}
_LLAMA_3 = {
    "rope_theta": 5e5,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192}
    | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
}
_DELTA = {"head_dim": 256, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
_DELTA |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "full_attention_interval": 4}
_QWEN_3_5 = _DELTA | {
    "attn_output_gate": True,
    "mtp_num_hidden_layers": 1,
    "mamba_ssm_dtype": "float32",
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    | {"mrope_interleaved": True, "mrope_section": [11, 11, 10]},
}
_QWEN_ROUTER = {"router_aux_loss_coef": 0.001, "output_router_logits": False}
_GEMMA_4 = _TIED | {
    "head_dim": 256,
    "global_head_dim": 512,
    "final_logit_softcapping": 30.0,
    "vocab_size_per_layer_input": 262_144,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
_LARGE_GEMMA_4 = _GEMMA_4 | {"sliding_window": 1024, "attention_k_eq_v": True, "hidden_size_per_layer_input": 0}
_LARGE_GEMMA_4 |= {"use_bidirectional_attention": "vision", "pad_token_id": 0}
_PHI = {"embd_pdrop": 0.0, "resid_pdrop": 0.0}
# The first 31 are a geometric series, published to ten digits.
_PHI_LONG = [1.118320672**n for n in range(31)]
_PHI_LONG += [32.03, 32.1, 32.13, 32.23, 32.6, 32.61, 32.64, 32.66, 32.7, 32.71, 32.93, 32.97, 33.28, 33.49, 33.5]
_PHI_LONG += [44.16, 47.77]
_MSCALE = {"mscale": 1.0, "mscale_all_dim": 1.0}
_SHARED_EXPERT = {"n_shared_experts": 1, "norm_topk_prob": True, "num_nextn_predict_layers": 1}

CONFIGS = {
    "meta-llama/Llama-3.1-8B-Instruct": _shape("llama", 4096, 14_336, 32, 32, 8, 128_256, 131_072, 1e-5) | _LLAMA_3,
    "meta-llama/Llama-3.1-70B-Instruct": _shape("llama", 8192, 28_672, 80, 64, 8, 128_256, 131_072, 1e-5) | _LLAMA_3,
    "HuggingFaceTB/SmolLM2-135M": _shape("llama", 576, 1536, 30, 9, 3, 49_152, 8192, 1e-5) | _TIED,
    "google/gemma-3-12b-it": _multimodal(
        "gemma3",
        _shape("gemma3_text", 3840, 15_360, 48, 16, 8, 262_208, 131_072, 1e-6, head_dim=256, sliding_window=1024)
        | _TIED,
    ),
    "Qwen/Qwen3.5-9B": _multimodal(
        "qwen3_5",
        _shape("qwen3_5_text", 4096, 12_288, 32, 16, 4, 248_320, 262_144, 1e-6)
        | _QWEN_3_5
        | _every(4, 32, "linear_attention"),
    ),
    "Qwen/Qwen3.5-35B-A3B": _multimodal(
        "qwen3_5_moe",
        _shape("qwen3_5_moe_text", 2048, None, 40, 16, 2, 248_320, 262_144, 1e-6, shared_expert_intermediate_size=512)
        | _QWEN_3_5
        | _every(4, 40, "linear_attention")
        | _routed(256, 8, 512)
        | _QWEN_ROUTER,
    ),
    "Qwen/Qwen3-Next-80B-A3B-Thinking": _shape("qwen3_next", 2048, 5120, 48, 16, 2, 151_936, 262_144, 1e-6)
    | _DELTA
    | _routed(512, 10, 512)
    | _QWEN_ROUTER
    | {"shared_expert_intermediate_size": 512, "norm_topk_prob": True}
    | {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "Qwen/Qwen3-30B-A3B-Instruct-2507": _shape("qwen3_moe", 2048, 6144, 48, 32, 4, 151_936, 262_144, 1e-6)
    | _routed(128, 8, 768)
    | _QWEN_ROUTER
    | {"head_dim": 128, "norm_topk_prob": True, "rope_theta": 1e7, "sliding_window": None, "max_window_layers": 48},
    "openai/gpt-oss-20b": _shape("gpt_oss", 2880, 2880, 24, 64, 8, 201_088, 131_072, 1e-5, pad_token_id=199_999)
    | _every(2, 24)
    | {"head_dim": 64, "attention_bias": True, "sliding_window": 128, "swiglu_limit": 7.0}
    | {"num_local_experts": 32, "num_experts_per_tok": 4, "router_aux_loss_coef": 0.9, "output_router_logits": False}
    | {"rope_theta": 150_000, "rope_scaling": _yarn(32.0, 4096, truncate=False)}
    | {"quantization_config": {"quant_method": "mxfp4"}},
    "google/gemma-4-31B-it": _multimodal(
        "gemma4",
        _shape("gemma4_text", 5376, 21_504, 60, 32, 16, 262_144, 262_144, 1e-6, num_global_key_value_heads=4)
        | _LARGE_GEMMA_4
        | _every(6, 60),
    ),
    "google/gemma-4-26B-A4B-it": _multimodal(
        "gemma4",
        _shape("gemma4_text", 2816, 2112, 30, 16, 8, 262_144, 262_144, 1e-6, num_global_key_value_heads=2)
        | _LARGE_GEMMA_4
        | _every(6, 30)
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
    ),
    "google/gemma-4-E4B-it": _multimodal(
        "gemma4",
        _shape("gemma4_text", 2560, 10_240, 42, 8, 2, 262_144, 131_072, 1e-6, sliding_window=512)
        | _GEMMA_4
        | _every(6, 42)
        | {"num_kv_shared_layers": 18, "hidden_size_per_layer_input": 256},
    ),
    "microsoft/phi-4": _shape("phi3", 5120, 17_920, 40, 40, 10, 100_352, 16_384, 1e-5, pad_token_id=100_349)
    | _PHI
    | {"rope_theta": 250_000.0, "original_max_position_embeddings": 16_384},
    "microsoft/Phi-4-mini-instruct": _shape("phi3", 3072, 8192, 32, 24, 8, 200_064, 131_072, 1e-5, pad_token_id=199_999)
    | _PHI
    | _TIED
    | {"sliding_window": 262_144, "partial_rotary_factor": 0.75, "original_max_position_embeddings": 4096}
    | {"rope_theta": 1e4, "rope_scaling": {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": _PHI_LONG}},
    "allenai/Olmo-3.1-32B-Instruct": _shape("olmo3", 5120, 27_648, 64, 40, 8, 100_278, 65_536, 1e-6)
    | _every(4, 64)
    | {"sliding_window": 4096, "pad_token_id": 100_277}
    | {"rope_theta": 5e5, "rope_scaling": _yarn(8.0, 8192, attention_factor=1.2079441541679836)},
    "HuggingFaceTB/SmolLM3-3B": _shape("smollm3", 2048, 11_008, 36, 16, 4, 128_256, 65_536, 1e-6, rope_theta=5e6)
    | _TIED
    | _every(1, 36)
    | {"no_rope_layers": [1, 1, 1, 0] * 9, "pad_token_id": 128_004, "pretraining_tp": 2},
    "mistralai/Ministral-3-3B": _multimodal(
        "mistral3",
        _shape("ministral3", 3072, 9216, 26, 32, 8, 131_072, 262_144, 1e-5, head_dim=128)
        | _TIED
        | {"rope_parameters": _yarn(16.0, 16_384, rope_theta=1e6, llama_4_scaling_beta=0.1, **_MSCALE)},
    ),
    "mistralai/Mixtral-8x7B-v0.1": _shape("mixtral", 4096, 14_336, 32, 32, 8, 32_000, 32_768, 1e-5, rope_theta=1e6)
    | {"num_local_experts": 8, "num_experts_per_tok": 2, "router_aux_loss_coef": 0.02, "output_router_logits": False},
    "ibm-granite/granite-3.3-2b-instruct": _shape("granite", 2048, 8192, 40, 32, 8, 49_159, 131_072, 1e-5)
    | _TIED
    | {"attention_multiplier": 0.015625, "embedding_multiplier": 12.0, "residual_multiplier": 0.22}
    | {"logits_scaling": 8.0, "rope_theta": 1e7, "pad_token_id": 0},
    "zai-org/GLM-4.5-Air": _shape("glm4_moe", 4096, 10_944, 46, 96, 8, 151_552, 131_072, 1e-5, pad_token_id=151_329)
    | _routed(128, 8, 1408, "n_routed_experts")
    | _SHARED_EXPERT
    | {"first_k_dense_replace": 1, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}
    | {"head_dim": 128, "attention_bias": True, "use_qk_norm": False, "rope_theta": 1e6, "partial_rotary_factor": 0.5},
    "deepseek-ai/DeepSeek-V3.1": _shape("deepseek_v3", 7168, 18_432, 61, 128, 128, 129_280, 163_840, 1e-6)
    | _routed(256, 8, 2048, "n_routed_experts")
    | _SHARED_EXPERT
    | {"first_k_dense_replace": 3, "n_group": 8, "topk_group": 4, "routed_scaling_factor": 2.5}
    | {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    | {"rope_theta": 1e4, "rope_scaling": _yarn(40, 4096, **_MSCALE)}
    | {"quantization_config": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}},
}
CONFIGS["openai/gpt-oss-120b"] = CONFIGS["openai/gpt-oss-20b"] | _every(2, 36)
CONFIGS["openai/gpt-oss-120b"] |= {"num_hidden_layers": 36, "num_local_experts": 128}
CONFIGS["moonshotai/Kimi-K2.5"] = _multimodal(
    "kimi_k25",
    CONFIGS["deepseek-ai/DeepSeek-V3.1"]
    | _shape("kimi_k2", 7168, 18_432, 61, 64, 64, 163_840, 262_144, 1e-5)
    | {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
    | {"routed_scaling_factor": 2.827, "rope_theta": 5e4, "rope_scaling": _yarn(64, 4096, **_MSCALE)}
    | {"quantization_config": INT4_CONFIG},
)


def save_config(name, folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    (Path(folder) / "config.json").write_text(json.dumps(CONFIGS[name]))
    return str(folder)
