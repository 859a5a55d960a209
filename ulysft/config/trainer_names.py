"""Advice for a user who writes a setting's name from Transformers' Trainer, TRL, PEFT or Axolotl.

A name that is also one of ours needs no entry.
"""

# Each key is one of our settings, which may be followed by a colon and a remark on how it differs. Its value lists the
# other trainers' names for that setting, separated by spaces.
_EQUIVALENTS = {
    "ds_config": "deepspeed",
    "lora": "peft_config lora_config",
    "train": "training_args training_arguments",
    "model.name": "model_name_or_path base_model_name_or_path base_model model_id",
    "model.revision": "model_revision",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.add_tokens: Under LoRA their rows are trained too.": "tokens added_tokens trainable_token_indices",
    "model.freeze: It is a regular expression for what is not trained.": "unfrozen_parameters",
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path processing_class",
    "model.chat_template": "chat_template_path",
    "model.attention: auto takes the fastest that works; flash_attention_2 is flash2, and sdpa torch.": (
        "attn_implementation"
    ),
    "model.rope": "rope_scaling rope_parameters",
    "model.load_in_4bit: It is true or false. There is no other quantization.": "load_in_8bit quantization_config",
    "lora.r": "lora_r lora_rank rank",
    "lora.r: A rank above 0, such as 16, turns LoRA on.": "use_peft peft_type",
    "lora.alpha": "lora_alpha",
    "lora.use_rslora": "peft_use_rslora",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules",
    "lora.target_modules: It takes the modules to adapt, as names or as a regular expression.": (
        "exclude_modules layers_to_transform layers_pattern"
    ),
    "lora.modules_to_save": "lora_modules_to_save",
    "task: It is sft, pretrain, reward or dpo, and PEFT's task type follows from it.": (
        "task_type lora_task_type rl reward_model"
    ),
    "dpo.loss: It is sigmoid or ipo, for task=dpo. Another task has its own loss alone.": "loss_type",
    "dpo.sft_weight: It is the weight of the sft loss; that of dpo.loss is 1.": "loss_weights rpo_alpha",
    "dpo.beta": "rl_beta",
    "dpo.reference": "ref_model ref_model_name_or_path",
    "data.train": "dataset_name train_dataset train_file dataset datasets",
    "data.train: A hub id takes them as in org/name:subset:split.": "dataset_config dataset_train_split",
    "data.eval": "eval_dataset validation_file test_datasets",
    "data.eval: A hub id takes its split as in org/name::test.": "dataset_test_split",
    "data.eval: It is scored whenever it is given.": "do_eval",
    "data.eval_fraction": "val_set_size",
    "data.columns.text": "dataset_text_field",
    "data.seq_len": "max_length max_seq_length max_seq_len max_len model_max_length block_size sequence_len cutoff_len",
    "data.marker": "response_template",
    "data.prompt_marker": "instruction_template",
    "data.packing: It is true or false, for evaluation too.": (
        "packing_strategy padding_free eval_packing sample_packing"
    ),
    "data.shuffle: It is true or false.": "shuffle_dataset train_sampling_strategy",
    "data.overlong: It is error, drop or trim_context. An answer is never cut.": "truncation_mode",
    "data.streaming": "dataset_streaming",
    "train.epochs": "num_train_epochs num_epochs",
    "train.micro_batch_size: It counts rows, and a packed row holds several examples.": (
        "per_device_train_batch_size per_device_eval_batch_size train_micro_batch_size_per_gpu"
    ),
    "train.global_batch_size": "train_batch_size",
    "train.grad_accum": "gradient_accumulation_steps",
    "train.sequence_parallel": "parallelism_config sequence_parallel_size context_parallel_size",
    "train.precision: It is auto, bf16 or fp32.": "bf16 bf16_full_eval dtype torch_dtype",
    "train.precision: It is auto, bf16 or fp32. There is no fp16.": "fp16 fp16_full_eval",
    "train.lr": "learning_rate",
    "train.lr_schedule: It is cosine, linear or constant, each after the warm-up.": "lr_scheduler_type lr_scheduler",
    "train.min_lr_ratio: It is min_lr_rate. The schedules take no other argument.": "lr_scheduler_kwargs",
    "train.adam_betas: It takes both, as [0.9, 0.999].": "adam_beta1 adam_beta2",
    "train.adam_eps": "adam_epsilon",
    "train.max_grad_norm": "gradient_clipping",
    "train.seed": "data_seed",
    "train.eval_every: It takes whole steps, or epoch.": (
        "eval_steps evaluation_steps eval_strategy evaluation_strategy evals_per_epoch"
    ),
    "train.save_every: It takes whole steps, epoch, a duration such as 30m, or null.": (
        "save_steps save_strategy saves_per_epoch"
    ),
    "train.keep_checkpoints": "save_total_limit",
    "train.keep_best: It takes a metric, such as loss, and that model is in best/.": (
        "load_best_model_at_end metric_for_best_model greater_is_better"
    ),
    "train.patience": "early_stopping_patience",
    "train.report_to: WANDB_PROJECT, WANDB_NAME and MLFLOW_EXPERIMENT_NAME give the names.": (
        "run_name project use_wandb wandb_project wandb_name use_mlflow mlflow_experiment_name use_tensorboard"
    ),
    "train.resume: It is auto, which resumes by itself; never; or a checkpoint's path.": "resume_from_checkpoint",
    "train.timeout: It takes a duration, such as 1800s.": "ddp_timeout",
    "memory.offload_activations": "activation_offloading",
}
# Each key says why there is no such setting here, and its value lists the names to which that applies.
_WITHOUT_EQUIVALENT = {
    "It is not needed: layers are recomputed as far as memory requires (see memory.keep_activations).": (
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs"
    ),
    "It is not needed: only answers are learned, and `ulysft inspect` shows them.": (
        "completion_only_loss assistant_only_loss label_names"
    ),
    "It is not needed: the loss is a mean over the whole step.": "average_tokens_across_devices",
    "It is not needed: the MLP and the loss are computed in tiles.": "use_liger_kernel use_liger liger_kernel_config",
    "It is not needed: each step goes to metrics.jsonl and TensorBoard in output_dir.": (
        "logging_strategy logging_steps logging_first_step logging_dir log_on_each_node logging_nan_inf_filter "
        "include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics"
    ),
    "It is not needed: a run saves when it is told to stop.": "enable_jit_checkpoint",
    "It is not needed: a run resumes exactly, at its place in the data.": (
        "ignore_data_skip restore_callback_states_from_checkpoint"
    ),
    "It is not needed: final/ holds the model alone, and `ulysft export` makes one of any checkpoint.": (
        "save_only_model save_safetensors save_on_each_node"
    ),
    "It is not needed: rows are made from a store of tokens, and none is dropped.": (
        "dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns "
        "group_by_length length_column_name dataset_kwargs dataset_num_proc pad_to_multiple_of pad_token"
    ),
    "It is not needed: the launcher starts the ranks, and the DeepSpeed JSON partitions the model.": (
        "accelerator_config ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph "
        "ddp_backend fsdp fsdp_config local_rank ignore_bias_buffers device_map"
    ),
    "It is not needed: 4-bit weights are NF4 with nested scales, and compute in train.precision.": (
        "bnb_4bit_quant_type bnb_4bit_quant_storage bnb_4bit_compute_dtype bnb_4bit_use_double_quant "
        "use_bnb_nested_quant"
    ),
    "It is not needed: the command says what to do, as `ulysft train` or `ulysft eval`.": (
        "do_train do_predict eval_on_start inference_mode"
    ),
    "It is not needed.": (
        "use_cache torch_empty_cache_steps prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "eval_accumulation_steps include_for_metrics batch_eval_metrics auto_mapping peft_version fan_in_fan_out"
    ),
    "It has no equivalent: the optimizer is AdamW.": "optim optim_args optim_target_modules",
    "It has no equivalent: `ulysft plan` says what fits.": "auto_find_batch_size",
    "It has no equivalent: a finished run is never overwritten, so give another output_dir.": "overwrite_output_dir",
    "It has no equivalent: an empty CUDA_VISIBLE_DEVICES keeps a run on the CPU.": "use_cpu no_cuda",
    "It has no equivalent: the end of an answer comes from the chat template or the tokenizer.": "eos_token",
    "It has no equivalent: a model's own code is never run.": "trust_remote_code",
    "It has no equivalent: upload final/ with `hf upload`.": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "It has no equivalent: the loss is the task's own, with no other term.": (
        "label_smoothing_factor router_aux_loss_coef center_rewards_coefficient label_smoothing ld_alpha "
        "f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau"
    ),
    "It is not needed: the reference model's log-probabilities come from one pass before training.": (
        "precompute_ref_log_probs precompute_ref_batch_size"
    ),
    "It has no equivalent: the reference model is fixed.": "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
    "It has no equivalent: the adapters are plain LoRA, of one rank.": (
        "bias lora_bias use_dora use_qalora use_bdlora init_lora_weights rank_pattern alpha_pattern "
        "target_parameters lora_target_parameters layer_replication ensure_weight_tying "
        "megatron_config megatron_core loftq_config eva_config corda_config astra_config lora_ga_config velora_config "
        "monteclora_config arrow_config kasa_config runtime_config alora_invocation_tokens qalora_group_size"
    ),
    "It has no equivalent.": (
        "tf32 torch_compile torch_compile_backend torch_compile_mode neftune_noise_alpha full_determinism debug "
        "log_level log_level_replica disable_tqdm trackio_space_id trackio_bucket_id trackio_static_space_id "
        "eval_delay model_init_kwargs disable_dropout max_prompt_length max_completion_length"
    ),
}


def _advice_by_name() -> dict[str, str]:
    advice: dict[str, str] = {}
    for entry, names in _EQUIVALENTS.items():
        setting, _, remark = entry.partition(": ")
        advice |= dict.fromkeys(names.split(), f"Did you mean {setting}? {remark}".rstrip())
    for reason, names in _WITHOUT_EQUIVALENT.items():
        advice |= dict.fromkeys(names.split(), f"{reason} Remove it.")
    return advice


# Maps each name from another trainer to the advice that follows "Unknown setting".
TRAINER_NAMES = _advice_by_name()
