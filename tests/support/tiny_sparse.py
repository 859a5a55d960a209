"""Tiny configs of the models with indexed attention, in the form that `tiny.py` takes.

A query selects about 8 keys, and the test examples have up to 53 tokens. The indexers have so many heads that no two
groups of keys tie at a score of zero, where Transformers' choice would be arbitrary.
"""

_WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_ROUTED = {"moe_intermediate_size": 16, "num_experts_per_tok": 2}
_NO_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_QWEN4 = _WIDTHS | {
    "num_hidden_layers": 3,
    "layer_types": ["indexed_attention", "linear_attention", "indexed_attention"],
    "head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "hc_count": 2,
    "hc_lowrank": 8,
    "indexer_n_heads": 32,
    "indexer_head_dim": 12,
    "indexer_budget": 8,
    "indexer_compress_ratio": 4,
}
# The second layer also has n-gram embeddings, which pass through a dilated convolution. So it has three mixers.
_NGRAMS = {"ple_layer_ids": [2], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
_LATENT = (
    _WIDTHS
    | _ROUTED
    | _NO_IDS
    | {
        "num_hidden_layers": 3,
        "num_key_value_heads": 4,
        "q_lora_rank": 16,
        "kv_lora_rank": 8,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "index_n_heads": 32,
        "index_head_dim": 16,
        "index_topk": 7,
    }
)

CONFIGS = {
    "qwen4": ("Qwen4TextConfig", _QWEN4),
    "qwen4_moe": (
        "Qwen4MoeTextConfig",
        _QWEN4 | _ROUTED | _NO_IDS | _NGRAMS | {"num_experts": 4, "shared_expert_intermediate_size": 24},
    ),
    "deepseek_v32": ("DeepseekV32Config", _LATENT),
    # As in GLM-5.2, some layers reuse the selection of an earlier one.
    "glm5": (
        "GlmMoeDsaConfig",
        _LATENT | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "minimax_m3": (
        "MiniMaxM3VLTextConfig",
        _WIDTHS
        | _NO_IDS
        | {
            "num_hidden_layers": 3,
            "layer_types": ["full_attention", "indexed_attention", "indexed_attention"],
            "mlp_layer_types": ["dense", "sparse", "sparse"],
            "num_local_experts": 4,
            "num_experts_per_tok": 2,
            "dense_intermediate_size": 48,
            "shared_intermediate_size": 16,
            "rotary_dim": 4,
            "index_n_heads": 2,
            "index_head_dim": 8,
            "index_block_size": 3,
            "index_topk_blocks": 3,
        },
    ),
    "deepseek_v4": (
        "DeepseekV4Config",
        _WIDTHS
        | _ROUTED
        | _NO_IDS
        | {
            "num_hidden_layers": 4,
            "layer_types": [
                "sliding_attention",
                "compressed_sparse_attention",
                "heavily_compressed_attention",
                "compressed_sparse_attention",
            ],
            "mlp_layer_types": ["hash_moe", "moe", "moe", "moe"],
            "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 6},
            "sliding_window": 5,
            "num_key_value_heads": 1,
            "head_dim": 16,
            "partial_rotary_factor": 0.5,
            "q_lora_rank": 16,
            "o_groups": 2,
            "o_lora_rank": 8,
            "n_routed_experts": 4,
            "hc_mult": 2,
            "hc_sinkhorn_iters": 3,
            "index_n_heads": 32,
            "index_head_dim": 16,
            "index_topk": 3,
        },
    ),
}
