"""Decides about the keys that no translator has read. Each is left out with a reason, or refused.

The tables cover both trainers. They list keys by their paths, without the numbers of list entries, and separated by
spaces. A `*` stands for any text.
"""

import re
from fnmatch import fnmatchcase

from ulysft.errors import suggest
from ulysft.recipes.translation import RecipeSection, Refusal, Translation

# The keys that do not change what is learned, under the reason why ulysft needs none of them.
_HARMLESS = {
    "ulysft recomputes and offloads activations as far as memory requires (see the memory section).": (
        "gradient_checkpointing* activation_checkpointing* activation_offloading layer_offloading "
        "selective_checkpointing"
    ),
    "ulysft always computes the MLP and the loss in tiles, and has its own fused kernels.": (
        "tiled_mlp* liger_* use_liger* dpo_use_liger_kernel cut_cross_entropy chunked_cross_entropy* lora_*_kernel "
        "unsloth_* flash_attn_* flash_optimum torch_compile* tf32 experts_implementation use_kernels use_scattermoe "
        "use_sonicmoe dpo_use_logits_to_keep use_logits_to_keep"
    ),
    "ulysft picks the fastest attention kernel that gives correct results (see model.attention).": (
        "attn_implementation flash_attention sdp_attention xformers_attention flex_attention eager_attention "
        "sage_attention flex_attn_compile_kwargs gemma4_hybrid_attn_impl ring_attn_func heads_k_stride "
        "model_init_kwargs.attn_implementation"
    ),
    "ulysft starts the ranks itself, and partitions the model with DeepSpeed (see ds_config).": (
        "fsdp* dp_shard_size dp_replicate_size ddp* device device_map world_size local_rank accelerator_config* "
        "deepcompile use_ray ray_* resources_per_worker ignore_bias_buffers num_machines machine_rank main_process_* "
        "mixed_precision parallelism_config.* use_cpu no_cuda"
    ),
    "`ulysft plan` estimates the memory, and the run chooses how to load the model.": (
        "max_memory gpu_memory_limit low_cpu_mem_usage auto_find_batch_size torch_empty_cache_steps gc_steps "
        "gc_collect_steps qlora_sharded_model_loading lora_on_cpu *use_cache"
    ),
    "The type of the weights follows train.precision.": (
        "dtype torch_dtype bfloat16 float16 fp8 fp8_* bf16_full_eval fp16_full_eval embeddings_skip_upcast "
        "peft_autocast_adapter_dtype model_init_kwargs.dtype model_init_kwargs.torch_dtype"
    ),
    "ulysft has no 8-bit weights, and keeps them unquantized. To save memory, set model.load_in_4bit=true.": (
        "load_in_8bit"
    ),
    "4-bit weights are always NF4 with double quantization.": "bnb_4bit_* use_bnb_nested_quant bnb_config_kwargs",
    "ulysft takes the classes of the model and the tokenizer from their files and from the task.": (
        "model_type type_of_model tokenizer_type tokenizer_use_fast is_*_derived_model lora_task_type "
        "lora_fan_in_fan_out resize_token_embeddings_to_32x mean_resizing_embeddings"
    ),
    "ulysft never runs code from a repository on the Hub.": "trust_remote_code *.trust_remote_code",
    "Padding is never trained on, so it needs no settings.": (
        "pad_token special_tokens.pad_token pad_to_sequence_len pad_to_multiple_of padding_free dpo_padding_free "
        "batch_flattening"
    ),
    "ulysft finds the end of a turn, and the thinking in it, from the chat template.": (
        "eot_tokens datasets.split_thinking datasets.template_thinking_key"
    ),
    "ulysft builds the batches itself, from its own token cache or from a stream.": (
        "dataloader_* dataset_num_proc dataset_processes dataset_prepared_path dataset_keep_in_memory "
        "num_dataset_shards_to_save remove_unused_columns group_by_length length_column_name label_names "
        "sample_packing_* multipack_real_batches *_multipack_buffer_size shuffle_before_merging_datasets data_seed "
        "datasets.preprocess_shards"
    ),
    "ulysft detects a file's format from its extension.": "datasets.ds_type",
    "ulysft evaluates with the same batch size, length and packing as it trains with.": (
        "eval_batch_size per_device_eval_batch_size eval_sample_packing eval_packing eval_sequence_len "
        "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics"
    ),
    "A run reports the task's own metrics. For more, use `ulysft eval` and `ulysft generate`.": (
        "do_train do_eval do_predict eval_delay prediction_loss_only include_for_metrics eval_table_size "
        "eval_max_new_tokens do_causal_lm_eval eval_causal_lm_metrics do_bench_eval bench_* lm_eval_* generate_samples "
        "generate_during_eval"
    ),
    "ulysft logs every step to metrics.jsonl and to the trackers in train.report_to.": (
        "logging_* log_level* log_on_each_node disable_tqdm debug include_num_input_tokens_seen include_tkps "
        "include_tokens_per_second skip_memory_metrics profiler_* loss_watchdog_* use_comet comet_* trackio_* "
        "use_otel_metrics otel_* use_swanlab swanlab_* gradio_*"
    ),
    "Trackers read their names and addresses from environment variables, such as WANDB_PROJECT.": (
        "wandb_* mlflow_* hf_mlflow_log_artifacts run_name project"
    ),
    "ulysft uploads nothing, and takes its Hub token from `hf auth login` or HF_TOKEN.": (
        "push_to_hub* hub_* hf_use_auth_token hf_token token push_dataset_to_hub"
    ),
    "ulysft saves complete checkpoints, and running the same command again resumes the run.": (
        "auto_resume_from_checkpoints save_only_model save_safetensors save_on_each_node save_first_step "
        "overwrite_output_dir enable_jit_checkpoint dynamic_checkpoint ignore_data_skip "
        "restore_callback_states_from_checkpoint"
    ),
    "To merge the adapter into the model, run `ulysft export` with --merge.": "merge_lora merge_method",
    "ulysft always computes the reference model's log-probabilities before training.": "precompute_ref_*",
    "ulysft always averages the loss over all the tokens of a step.": "average_tokens_across_devices",
    "ulysft uses the dropout in the model's config, which is 0 in most models.": "disable_dropout",
    "Set environment variables in the shell that starts ulysft.": "env",
    "It does not affect training.": "strict full_determinism",
    "It applies only together with a key that cannot be imported.": (
        "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps loraplus_lr_embedding"
    ),
}

_CUSTOM_TASK = "To compute a different loss, write a custom task."
WRITE_GRPO_SETTINGS = "Write settings for task=grpo. The guide to online GRPO lists the ones that replace TRL's."
_FILTER_THE_DATA = "Pass --ignore, and filter the records beforehand or in a function for data.transform."
# The keys that change what is learned, unless they are off. Any key that no table lists is refused as unknown.
_UNSUPPORTED = {
    Refusal("It belongs to KTO, which ulysft does not have.", "Use TRL for this recipe."): (
        "desirable_weight undesirable_weight"
    ),
    Refusal("It belongs to GRPO, whose recipes are not imported.", WRITE_GRPO_SETTINGS): (
        "reward_funcs reward_model_name_or_path num_generations"
    ),
    Refusal("It belongs to distillation, whose recipes are not imported.", "Write settings for task=distill."): "kd_*",
    Refusal("ulysft would train on the duplicate records too.", _FILTER_THE_DATA): "dataset_exact_deduplication",
    Refusal("ulysft would read the entire dataset.", "Save the part that you want to a file, and use that file."): (
        "dataset_shard_* datasets.shards datasets.shards_idx datasets.skip"
    ),
    Refusal("ulysft takes the turns of a conversation as they are.", "Change the records with data.transform."): (
        "default_system_message datasets.drop_system_message datasets.message_field_training_detail "
        "datasets.message_property_mappings.*"
    ),
    Refusal(
        "ulysft passes variables to the chat template only from the records.",
        "Give each record a chat_template_kwargs field, for example with data.transform.",
    ): "chat_template_kwargs",
    Refusal("ulysft limits only the length of an entire example.", "Pass --ignore if no prompt or answer is longer."): (
        "max_prompt_len max_prompt_length max_completion_length"
    ),
    Refusal(
        "ulysft keeps the tokenizer's special tokens.",
        "Pass --ignore if the tokenizer already has this value. Otherwise save a changed one, and set model.tokenizer.",
    ): "eos_token special_tokens.* added_tokens_overrides",
    Refusal(
        "ulysft would train all the weights.",
        "Pass --ignore, and set model.freeze to a regular expression for the parameters that are not to be trained.",
    ): "unfrozen_parameters lisa_*",
    Refusal(
        "ulysft would adapt the modules in lora.target_modules, in all layers.",
        "Pass --ignore, and select the layers with a regular expression there, or add `experts` to its list.",
    ): "peft_layers_to_transform peft_layers_pattern lora_target_parameters",
    Refusal("ulysft has only plain LoRA and rank-stabilized LoRA."): (
        "use_dora peft_use_dora peft peft_init_lora_weights peft_layer_replication peft_trainable_token_indices "
        "peft_ensure_weight_tying relora* jagged_restart_*"
    ),
    Refusal("ulysft uses AdamW without further arguments, and one learning rate for all weights."): (
        "optim_args optim_target_modules loraplus_lr_ratio embedding_lr embedding_lr_scale lr_groups"
    ),
    Refusal("ulysft's schedules have only a warm-up and a final learning rate."): (
        "lr_scheduler_kwargs.* lr_quadratic_warmup cosine_constant_lr_ratio lr_div_factor"
    ),
    Refusal("ulysft's loss has no such term.", _CUSTOM_TASK): (
        "label_smoothing_factor label_smoothing dpo_label_smoothing center_rewards_coefficient "
        "ld_alpha f_divergence_type use_weighting dpo_use_weighting dpo_norm_loss use_eaft use_dynamic_finetuning "
        "liger_use_token_scaling"
    ),
    Refusal("ulysft has no such task.", _CUSTOM_TASK): "process_reward_model num_labels trainer_cls diffusion*",
    Refusal("ulysft's reference model never changes during a run."): "sync_ref_model trl.sync_ref_model",
    Refusal("ulysft would give each GPU a batch of this size.", "Remove it, and divide the batch size by the GPUs."): (
        "accelerator_config.split_batches"
    ),
    Refusal("ulysft adds no noise to the embeddings."): "neftune_noise_alpha noisy_embedding_alpha",
    Refusal("ulysft has no quantization-aware training, and no GPTQ."): "qat quantization gptq",
    Refusal("ulysft computes the model's own attention, within each example and at its true positions."): (
        "s2_attention scaling_softmax* use_pose pose_* pretrain_multipack_attn"
    ),
    Refusal("ulysft trains only on text."): "processor_type processor_config is_multimodal image_*",
    Refusal("ulysft prepares the records and the model itself.", "For values of the config, set model.config."): (
        "dataset_kwargs skip_prepare_dataset model_init_kwargs* overrides_of_model_kwargs fix_untrained_tokens"
    ),
}
_VERDICTS: dict[str, str | Refusal] = {
    **{key: reason for reason, keys in _HARMLESS.items() for key in keys.split()},
    **{key: refusal for refusal, keys in _UNSUPPORTED.items() for key in keys.split()},
}
# These keys have no effect at the given value. For all others, that value is false, zero or empty.
_NEUTRAL_VALUES = {
    **dict.fromkeys(("pretrain_multipack_attn", "peft_init_lora_weights", "average_tokens_across_devices"), True),
    "f_divergence_type": "reverse_kl",
}
# These mappings hold both harmless keys and others.
_DECIDED_KEY_BY_KEY = ("model_init_kwargs", "accelerator_config")
_NO_EFFECT = "The value is empty, off or the default, so it has no effect."


def account_for_unread_keys(translation: Translation) -> None:
    """Leave out or refuse each key that has not been read, in every section of the recipe."""
    recipe = translation.sections[0]
    for name in _DECIDED_KEY_BY_KEY:
        if isinstance(recipe.values.get(name), dict):
            recipe.subsection(name)
    for section in translation.sections:
        translated_names = set(section.read_names)
        for name in section.values:
            if name not in translated_names:
                _account_for_key(section, name, translated_names)


def _account_for_key(section: RecipeSection, name: str, translated_names: set[str]) -> None:
    value = section.values[name]
    table_key = re.sub(r"^(datasets|test_datasets|pretraining_dataset)\.\d+\.", "datasets.", section.key(name))
    verdict = _look_up(table_key)
    if table_key in _NEUTRAL_VALUES:
        is_neutral = value == _NEUTRAL_VALUES[table_key]
    else:
        is_neutral = value is False or value in ("", [], {}) or (isinstance(verdict, Refusal) and value == 0)

    if value is None or is_neutral:
        section.translation.left_out[section.key(name)] = _NO_EFFECT
    elif name == "attn_implementation" and value == "s2":
        section.refuse(name, "ulysft has no shifted sparse attention.", "Change it to sdpa.")
    elif isinstance(verdict, Refusal):
        section.refuse(name, *verdict)
    elif verdict:
        section.leave_out(name, verdict)
    else:
        reason = "ulysft does not know this key here, so it cannot tell whether the key changes what is learned."
        section.refuse(
            name,
            reason,
            suggest(name, sorted(translated_names)).strip()
            or "Pass --ignore if you know that the key changes nothing.",
        )


def _look_up(key: str) -> str | Refusal | None:
    """Return the reason to leave a key out, or its refusal. A key's own entry overrides a pattern that matches it."""
    if key in _VERDICTS:
        return _VERDICTS[key]
    return next((verdict for pattern, verdict in _VERDICTS.items() if fnmatchcase(key, pattern)), None)
