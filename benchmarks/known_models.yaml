# The models that people know by name, in the order of docs/reference/models.md. `make models` checks each one.
#
# `config` has the values of the language model's config that differ from Transformers' defaults for the type. They are
# reconstructions, and not downloaded files. They give the kinds of layer and the features of the released checkpoint,
# and the sizes that decide how it runs. A `note` says what else a user of the released files must know.
# An `obstacle` is a reason why the released model cannot be trained although it passes the check.
# Long lists have two short forms: `repeated_layers` is a pattern that fills `layer_types`, and `layer_counts` gives a
# list as runs of equal entries.

Qwen4: {type: qwen4}
Qwen4-MoE: {type: qwen4_moe}
Qwen3.8-Flash-Next:
  type: qwen4_exp
  config: {hidden_size: 2560, num_hidden_layers: 48, num_attention_heads: 24, max_position_embeddings: 262144,
    partial_rotary_factor: 0.25, linear_num_value_heads: 48, output_gate_type: sigmoid, moe_intermediate_size: 640,
    shared_expert_intermediate_size: 640, indexer_n_heads: 4, indexer_kv_heads: 1, indexer_head_dim: 128,
    indexer_budget: 2048, indexer_compress_ratio: 4, ple_layer_ids: [2], ple_embed_dim: 2560, split_ngram_parts: 128,
    eos_token_id: 248044}
  obstacle: it passes the check, but its n-gram table of 51B parameters is gathered as a whole, and fits on no GPU
Qwen3.5: {type: qwen3_5}
Qwen3.5-MoE: {type: qwen3_5_moe}
Qwen3-Next: {type: qwen3_next}
Qwen3:
  type: qwen3
  config: {num_hidden_layers: 36, num_key_value_heads: 8, intermediate_size: 12288}
Qwen3-MoE:
  type: qwen3_moe
  config: {num_hidden_layers: 48, head_dim: 128, norm_topk_prob: true}
Qwen3-VL:
  type: qwen3_vl
  config:
    num_key_value_heads: 8
    rope_parameters: &interleaved_mrope
      {rope_type: default, rope_theta: 5000000.0, mrope_section: [24, 20, 20], mrope_interleaved: true}
Qwen3-VL-MoE:
  type: qwen3_vl_moe
  config: {num_attention_heads: 32, num_key_value_heads: 4, head_dim: 128, num_experts: 128, num_experts_per_tok: 8,
    moe_intermediate_size: 768, rope_parameters: *interleaved_mrope}
Qwen2.5:
  type: qwen2
  config: {hidden_size: 3584, num_attention_heads: 28, num_key_value_heads: 4}
Qwen2.5-VL:
  type: qwen2_5_vl
  config:
    rope_parameters: {rope_type: default, rope_theta: 1000000.0, mrope_section: [16, 24, 24]}

Llama 4 Scout:
  type: llama4
  config:
    max_position_embeddings: 10485760
    rope_parameters: {rope_type: llama3, rope_theta: 500000.0, factor: 16.0, low_freq_factor: 1.0,
      high_freq_factor: 1.0, original_max_position_embeddings: 8192}
Llama 4 Maverick:
  type: llama4
  config: {max_position_embeddings: 1048576, num_local_experts: 128, interleave_moe_layer_step: 2, use_qk_norm: false}
Llama 3.1, 3.2 and 3.3:
  type: llama
  config:
    num_key_value_heads: 8
    max_position_embeddings: 131072
    rope_parameters: {rope_type: llama3, rope_theta: 500000.0, factor: 8.0, low_freq_factor: 1.0,
      high_freq_factor: 4.0, original_max_position_embeddings: 8192}
Llama 3.2 Vision: {type: mllama}

Gemma 4 31B:
  type: gemma4
  config: {hidden_size: 5376, num_hidden_layers: 60, num_attention_heads: 32, num_key_value_heads: 16,
    num_global_key_value_heads: 4, attention_k_eq_v: true, hidden_size_per_layer_input: 0, sliding_window: 1024,
    final_logit_softcapping: 30.0, use_bidirectional_attention: vision}
Gemma 4 26B-A4B:
  type: gemma4
  config: {hidden_size: 2816, num_attention_heads: 16, num_key_value_heads: 8, num_global_key_value_heads: 2,
    attention_k_eq_v: true, hidden_size_per_layer_input: 0, sliding_window: 1024, final_logit_softcapping: 30.0,
    use_bidirectional_attention: vision, enable_moe_block: true, num_experts: 128, top_k_experts: 8,
    moe_intermediate_size: 704}
Gemma 4 E4B:
  type: gemma4
  config: {hidden_size: 2560, num_hidden_layers: 42, num_key_value_heads: 2, num_kv_shared_layers: 18,
    final_logit_softcapping: 30.0}
Gemma 4 E2B:
  type: gemma4
  config: {hidden_size: 1536, num_hidden_layers: 35, num_key_value_heads: 1, num_kv_shared_layers: 20,
    use_double_wide_mlp: true, final_logit_softcapping: 30.0}
  repeated_layers: [sliding_attention, sliding_attention, sliding_attention, sliding_attention, full_attention]
Gemma 3:
  type: gemma3
  config:
    sliding_window: 1024
    rope_parameters:
      sliding_attention: {rope_type: default, rope_theta: 10000.0}
      full_attention: {rope_type: linear, rope_theta: 1000000.0, factor: 8.0}
Gemma 3n: {type: gemma3n_text}  # The multimodal type needs timm, which ulysft does not install.
Gemma 2: {type: gemma2}
VaultGemma: {type: vaultgemma}

DeepSeek-V4:
  type: deepseek_v4
  note: Start from a checkpoint in FP8 or bf16, because experts in FP4 cannot be read.
DeepSeek-V3.2:
  type: deepseek_v32
  config: &deepseek_yarn
    max_position_embeddings: 163840
    rope_parameters: {rope_type: yarn, rope_theta: 10000.0, factor: 40.0, original_max_position_embeddings: 4096,
      beta_fast: 32.0, beta_slow: 1.0, mscale: 1.0, mscale_all_dim: 1.0}
DeepSeek-V3 and R1: {type: deepseek_v3, config: *deepseek_yarn}

GLM-5.3-Flash: {type: glm5_next}
GLM-5.2:
  type: glm_moe_dsa
  config: {max_position_embeddings: 1048576, index_topk_freq: 4, index_skip_topk_offset: 3}
GLM-5: {type: glm_moe_dsa}
GLM-4.7-Flash: {type: glm4_moe_lite}
GLM-4.5 and 4.6:
  type: glm4_moe
  config: {hidden_size: 5120, head_dim: 128, attention_bias: true, use_qk_norm: true, first_k_dense_replace: 3}
GLM-4: {type: glm4}

Kimi K2.5:
  type: kimi_k25
  config:
    <<: *deepseek_yarn
    model_type: deepseek_v3
    num_attention_heads: 64
    num_key_value_heads: 64
    n_routed_experts: 384
    n_group: 1
    topk_group: 1
    first_k_dense_replace: 1
  note: Its INT4 weights need the `int4` extra.
Kimi Linear: {type: kimi_linear}

MiniMax-M3:
  type: minimax_m3_vl
  config: {max_position_embeddings: 1048576}
  # The first three layers have full attention and no experts.
  layer_counts:
    layer_types: {full_attention: 3, indexed_attention: 57}
    mlp_layer_types: {dense: 3, sparse: 57}
MiniMax-M2:
  type: minimax_m2
  config: {partial_rotary_factor: 0.5}
MiniMax-M1: {type: minimax}

Nemotron 3 Super:
  type: nemotron_h
  config: {num_key_value_heads: 2, max_position_embeddings: 262144, n_routed_experts: 512, num_experts_per_tok: 22,
    moe_intermediate_size: 2688, moe_shared_expert_intermediate_size: 5376, moe_latent_size: 1024,
    hybrid_override_pattern: "MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME"}
Nemotron 3 Nano:
  type: nemotron_h
  config: {hidden_size: 2688, num_key_value_heads: 2, max_position_embeddings: 262144, mamba_num_heads: 64,
    n_routed_experts: 128, num_experts_per_tok: 6, moe_intermediate_size: 1856,
    moe_shared_expert_intermediate_size: 3712, routed_scaling_factor: 2.5,
    hybrid_override_pattern: "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"}
Nemotron-H:
  type: nemotron_h
  config: {hybrid_override_pattern: "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"}

gpt-oss: {type: gpt_oss}

Mistral Large 4: {type: mistral_large4}
Mistral Small 4: {type: mistral3, config: {model_type: mistral4}}
Mistral Small 3: {type: mistral3}
Ministral 3: {type: ministral3}
Mistral 7B: {type: mistral}
Mixtral: {type: mixtral}

Granite 4.0 H Small:
  type: granitemoehybrid
  config: {num_hidden_layers: 40, num_key_value_heads: 8, position_embedding_type: nope, mamba_d_state: 128,
    num_local_experts: 72, num_experts_per_tok: 10, intermediate_size: 768, shared_intermediate_size: 1536,
    embedding_multiplier: 12.0, logits_scaling: 16.0, residual_multiplier: 0.22, attention_multiplier: 0.0078125}
  repeated_layers: &granite_layers [linear_attention, linear_attention, linear_attention, linear_attention,
    linear_attention, full_attention, linear_attention, linear_attention, linear_attention, linear_attention]
Granite 4.0 H Micro:
  type: granitemoehybrid
  config: {hidden_size: 2048, num_hidden_layers: 40, num_key_value_heads: 8, position_embedding_type: nope,
    mamba_n_heads: 64, mamba_d_state: 128, num_local_experts: 0, num_experts_per_tok: 0, shared_intermediate_size: 8192}
  repeated_layers: *granite_layers
Granite 3:
  type: granite
  config: {num_key_value_heads: 8, embedding_multiplier: 12.0, logits_scaling: 16.0, residual_multiplier: 0.22,
    attention_multiplier: 0.0078125}
  note: Some checkpoints have attention dropout, which must be turned off.

LFM3: {type: lfm3}
LFM2:
  type: lfm2
  config: {hidden_size: 2048, num_hidden_layers: 16, full_attn_idxs: [2, 5, 8, 10, 12, 14]}
LFM2-MoE:
  type: lfm2_moe
  config: {num_hidden_layers: 24}
  repeated_layers: [conv, conv, full_attention, conv]

Phi-4:
  type: phi3
  config: {hidden_size: 5120, num_attention_heads: 40, num_key_value_heads: 10}
Phi-4-multimodal: {type: phi4_multimodal}
OLMo Hybrid: {type: olmo_hybrid}
OLMo 3: {type: olmo3}
OLMo 2: {type: olmo2}
SmolLM3: {type: smollm3}
Falcon-H1: {type: falcon_h1}
Jamba: {type: jamba}
