"""Tiny configs of the models with the less common forms of dense attention, in the form that `tiny.py` takes."""

# The cap is about as large as the scores of random weights, so that it matters.
_CAPPED = {"sliding_window": 6, "query_pre_attn_scalar": 12, "attn_logit_softcapping": 0.3}
_CAPPED |= {"final_logit_softcapping": 3.0}

CONFIGS = {
    "gemma2": ("Gemma2Config", _CAPPED),
    "vaultgemma": ("VaultGemmaConfig", _CAPPED),
    # Layers 0 and 2 attend within chunks and have experts. Layer 1 has no RoPE, and scales its queries by position.
    "llama4": (
        "Llama4TextConfig",
        {"hidden_size": 32, "intermediate_size": 16, "intermediate_size_mlp": 48, "num_hidden_layers": 3}
        | {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "moe_layers": [0, 2]}
        | {"attention_chunk_size": 7, "no_rope_layers": [1, 0, 1], "floor_scale": 5, "attn_scale": 0.5},
    ),
}

_LLAMA4_TOWER = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_LLAMA4_TOWER |= {"image_size": 8, "patch_size": 4}
_LLAMA4_TOWER |= {"vision_output_dim": 8, "projector_input_dim": 8, "projector_output_dim": 8}
MULTIMODAL = {"llama4_multimodal": ("Llama4Config", "llama4", _LLAMA4_TOWER)}
