"""Tiny configs of the models with recurrent mixers other than Gated DeltaNet, in the form that `tiny.py` takes."""

import transformers

_WIDTHS = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_HYBRID = _WIDTHS | _TOKEN_IDS | {"num_hidden_layers": 3}
_LINEAR_AND_FULL = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}

_CONFIGS = {
    # Three ranks do not divide its heads, and one of them has heads of both groups.
    "nemotron_h": (
        "NemotronHConfig",
        _HYBRID
        | {"num_hidden_layers": 5, "layers_block_type": ["mamba", "moe", "attention", "mamba", "mlp"]}
        | {"mamba_num_heads": 8, "mamba_head_dim": 6, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16}
        | {"time_step_min": 0.1, "time_step_max": 1.0}
        | {"n_routed_experts": 4, "moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 24},
    ),
    "granitemoehybrid": (  # All its heads share one B and one C.
        "GraniteMoeHybridConfig",
        _HYBRID
        | _LINEAR_AND_FULL
        | {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_chunk_size": 16, "residual_multiplier": 0.5}
        | {"intermediate_size": 16, "num_local_experts": 4, "shared_intermediate_size": 24},
    ),
    "kimi_linear": (
        "KimiLinearConfig",
        _HYBRID
        | _LINEAR_AND_FULL
        | {"linear_num_heads": 4, "linear_head_dim": 8, "num_key_value_heads": 4, "kv_lora_rank": 8}
        | {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 12}
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    ),
    "lfm2": (
        "Lfm2Config",
        _HYBRID | {"layer_types": ["conv", "full_attention", "conv"], "conv_bias": True, "block_multiple_of": 8},
    ),
}
CONFIGS = {family: entry for family, entry in _CONFIGS.items() if hasattr(transformers, entry[0])}
