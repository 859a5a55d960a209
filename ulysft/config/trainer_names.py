"""Advice for a user who writes a setting's name from Transformers' Trainer, TRL, PEFT or Axolotl.

A name that is also one of ours needs no entry, unless it means something different there.
"""

from collections.abc import Collection
from typing import NamedTuple


class Advice(NamedTuple):
    """What to tell a user who has written a key that is not one of our settings."""

    text: str  # This follows "Unknown setting KEY."
    setting: str | None = None  # The setting to use in its place, if there is one.
    keeps_value: bool = False  # Whether a value means the same in both, provided that our setting accepts it.


# Each key is one of our settings, which may be followed by a colon and a remark on how it differs. Its value lists the
# other trainers' names for that setting, separated by spaces.
_EQUIVALENTS = {
    "ds_config": "deepspeed",
    "lora": "peft_config lora_config",
    "train": "training_args training_arguments",
    "model.name": "model_name_or_path base_model_name_or_path base_model model_id",
    "model.revision": "model_revision revision_of_model",
    "model.adapter": "lora_model_dir adapter_name_or_path",
    "model.adapter: That setting loads an existing adapter. To train a new adapter, set lora.r instead.": "adapter",
    "model.add_tokens: Under LoRA, the embeddings of these tokens are trained too.": (
        "tokens added_tokens trainable_token_indices"
    ),
    "model.freeze: That setting is a regular expression for the parameters that are NOT trained.": (
        "unfrozen_parameters"
    ),
    "model.tokenizer": "tokenizer_name tokenizer_name_or_path processing_class tokenizer_config",
    "model.chat_template": "chat_template_path chat_template_jinja",
    "model.attention: Its default picks the fastest kernel. flash_attention_2 is called flash2, and sdpa is torch.": (
        "attn_implementation flash_attention sdp_attention"
    ),
    "model.rope": "rope_scaling rope_parameters",
    "model.config": "overrides_of_model_config",
    "model.load_in_4bit: That setting is true or false, and 4-bit NF4 is the only quantization.": (
        "load_in_8bit quantization_config"
    ),
    "model.quantize_experts": "quantize_moe_experts",
    "train.router_aux_loss": "router_aux_loss_coef",
    "lora.r": "lora_r lora_rank rank",
    "lora.r: A rank above 0, such as 16, turns LoRA on.": "use_peft peft_type",
    "lora.alpha": "lora_alpha",
    "lora.use_rslora": "peft_use_rslora",
    "lora.dropout": "lora_dropout",
    "lora.target_modules": "lora_target_modules",
    "lora.target_modules: That setting selects the modules to adapt, by their names or with a regular expression.": (
        "exclude_modules layers_to_transform layers_pattern"
    ),
    "lora.target_modules: Its default, all-linear, adapts all linear modules of the layers.": "lora_target_linear",
    "lora.modules_to_save": "lora_modules_to_save",
    "task: The tasks are sft, pretrain, dpo, reward, grpo and distill. PEFT's task type follows from the task.": (
        "task_type lora_task_type rl reward_model"
    ),
    "dpo.loss: That setting is sigmoid or ipo, and applies to task=dpo. See also grpo.loss.": "loss_type",
    "dpo.sft_weight: That setting is the weight of the supervised loss. The preference loss always has weight 1.": (
        "loss_weights rpo_alpha"
    ),
    "dpo.beta": "rl_beta",
    "dpo.reference": "ref_model ref_model_name_or_path",
    "grpo.reward: That setting names one function, as file.py:function.": "reward_funcs",
    "grpo.clip: That setting is a list of both bounds.": "epsilon_low epsilon_high",
    "grpo.loss: For a ratio at the level of sequences, set it to gspo.": "importance_sampling_level",
    "sampling.max_new_tokens": "max_completion_length",
    "sampling.server": "use_vllm vllm_server_base_url vllm_server_host",
    "distill.teacher": "teacher_model teacher_model_name_or_path",
    "data.train": "dataset_name train_dataset train_file dataset datasets",
    "data.train: Write the subset and the split after the Hub id, as in org/name:subset:split.": (
        "dataset_config dataset_train_split"
    ),
    "data.eval": "eval_dataset validation_file test_datasets",
    "data.eval: Write the split after the Hub id, as in org/name::test.": "dataset_test_split",
    "data.eval: A run evaluates whenever it has evaluation data.": "do_eval",
    "data.eval_fraction": "val_set_size",
    "data.columns.text": "dataset_text_field",
    "data.seq_len": "max_length max_seq_length max_seq_len max_len model_max_length block_size sequence_len cutoff_len",
    "data.marker": "response_template",
    "data.prompt_marker": "instruction_template",
    "data.packing: That setting is true or false, and applies to evaluation too.": (
        "packing_strategy padding_free eval_packing sample_packing eval_sample_packing"
    ),
    "data.shuffle: That setting is true or false.": "shuffle_dataset train_sampling_strategy",
    "data.overlong: That setting is error, drop or trim_context. An answer is never cut.": (
        "truncation_mode excess_length_strategy"
    ),
    "data.streaming": "dataset_streaming",
    "data.cache_dir": "dataset_prepared_path",
    "train.epochs": "num_train_epochs num_epochs",
    "train.micro_batch_size: That setting counts rows, and a packed row holds several examples.": (
        "per_device_train_batch_size per_device_eval_batch_size train_micro_batch_size_per_gpu"
    ),
    "train.global_batch_size": "train_batch_size",
    "train.grad_accum": "gradient_accumulation_steps",
    "train.sequence_parallel": "parallelism_config sequence_parallel_size context_parallel_size",
    "train.precision: That setting is auto, bf16, fp32 or fp8.": "bf16 bf16_full_eval dtype torch_dtype",
    "train.precision: That setting is auto, bf16, fp32 or fp8. fp16 is not supported.": "fp16 fp16_full_eval",
    "train.lr": "learning_rate",
    "train.lr_schedule: That setting is cosine, linear or constant. Each begins with the warm-up.": (
        "lr_scheduler_type lr_scheduler"
    ),
    "train.min_lr_ratio: That setting is Transformers' min_lr_rate. The schedules have no other arguments.": (
        "lr_scheduler_kwargs"
    ),
    "train.adam_betas: That setting takes both betas, as in [0.9,0.999].": "adam_beta1 adam_beta2",
    "train.adam_eps": "adam_epsilon",
    "train.max_grad_norm": "gradient_clipping",
    "train.seed": "data_seed",
    "train.eval_every: That setting takes a whole number of steps, or the word epoch.": (
        "eval_steps evaluation_steps eval_strategy evaluation_strategy evals_per_epoch"
    ),
    "train.save_every: That setting takes a whole number of steps, the word epoch, a duration such as 30m, or null.": (
        "save_steps save_strategy saves_per_epoch"
    ),
    "train.keep_checkpoints": "save_total_limit",
    "train.keep_best: That setting takes a metric, such as loss. The best model is exported to best/.": (
        "load_best_model_at_end metric_for_best_model greater_is_better"
    ),
    "train.patience": "early_stopping_patience",
    "train.report_to: It lists the trackers. For names, set WANDB_PROJECT, WANDB_NAME or MLFLOW_EXPERIMENT_NAME.": (
        "run_name project use_wandb wandb_project wandb_name use_mlflow mlflow_experiment_name use_tensorboard"
    ),
    "train.resume: By default, running the same command again resumes the run.": (
        "resume_from_checkpoint auto_resume_from_checkpoints"
    ),
    "train.timeout: That setting takes a duration with its unit, such as 1800s.": "ddp_timeout",
    "memory.offload_activations": "activation_offloading",
}
# A remark means that a value does not carry over to our setting, except for these names.
_KEEP_THEIR_VALUES = {
    *("adapter", "tokens", "added_tokens", "loss_type", "rpo_alpha", "rl", "sample_packing", "shuffle_dataset"),
    *("excess_length_strategy", "per_device_train_batch_size", "train_micro_batch_size_per_gpu", "bf16"),
    *("lr_scheduler_type", "lr_scheduler", "eval_steps", "evaluation_steps", "eval_strategy", "evaluation_strategy"),
    *("save_steps", "save_strategy", "metric_for_best_model"),
}
# Common values that are written differently here. Each `name=value` maps to the overrides that mean the same.
TRANSLATED_VALUES = {
    "adapter=lora": "lora.r=16",
    "adapter=qlora": "lora.r=16 model.load_in_4bit=true",
    "use_peft=true": "lora.r=16",
    "lora_target_linear=true": "lora.target_modules=all-linear",
    "rl=ipo": "task=dpo dpo.loss=ipo",
    "reward_model=true": "task=reward",
    "attn_implementation=flash_attention_2": "model.attention=flash2",
    "attn_implementation=flash_attention_3": "model.attention=flash3",
    "attn_implementation=sdpa": "model.attention=torch",
    "flash_attention=true": "model.attention=flash",
    **dict.fromkeys(("bf16=true", "fp16=true", "dtype=bfloat16", "torch_dtype=bfloat16"), "train.precision=bf16"),
    **dict.fromkeys(("bf16=false", "dtype=float32", "torch_dtype=float32"), "train.precision=fp32"),
    "lr_scheduler_type=constant_with_warmup": "train.lr_schedule=constant",
    "max_steps=-1": "train.max_steps=null",
    "eval_strategy=no": "train.eval_every=null",
    "save_strategy=no": "train.save_every=null",
    "load_best_model_at_end=true": "train.keep_best=loss",
    "use_wandb=true": "train.report_to=wandb",
    "use_mlflow=true": "train.report_to=mlflow",
    "use_tensorboard=true": "train.report_to=tensorboard",
    **dict.fromkeys(("resume_from_checkpoint=true", "auto_resume_from_checkpoints=true"), "train.resume=auto"),
}
# Each key says why ulysft needs no such setting, and its value lists the names to which that applies.
_NOT_NEEDED = {
    "ulysft recomputes activations as far as memory requires (see memory.keep_activations)": (
        "gradient_checkpointing gradient_checkpointing_kwargs activation_checkpointing activation_checkpointing_kwargs"
    ),
    "ulysft always trains only on the answers, which `ulysft inspect` shows": (
        "completion_only_loss assistant_only_loss label_names train_on_inputs"
    ),
    "the loss is always a mean over the entire step, on all ranks": "average_tokens_across_devices",
    "ulysft always computes the MLP and the loss in tiles, which saves memory": (
        "use_liger_kernel use_liger liger_kernel_config"
    ),
    "every step is logged to metrics.jsonl and TensorBoard in output_dir": (
        "logging_strategy logging_steps logging_first_step logging_dir log_on_each_node logging_nan_inf_filter "
        "include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics"
    ),
    "a run always saves a checkpoint when a signal tells it to stop": "enable_jit_checkpoint",
    "a run always resumes at its exact place in the data": "ignore_data_skip restore_callback_states_from_checkpoint",
    "final/ holds only the model, and `ulysft export` converts any checkpoint to a model": (
        "save_only_model save_safetensors save_on_each_node"
    ),
    "ulysft builds the batches itself from the token cache, and drops no rows": (
        "dataloader_drop_last dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers "
        "dataloader_prefetch_factor dataloader_multiprocessing_context dataloader_in_order remove_unused_columns "
        "group_by_length length_column_name dataset_kwargs dataset_num_proc pad_to_multiple_of pad_token "
        "pad_to_sequence_len"
    ),
    "the launcher starts the ranks, and the DeepSpeed JSON decides how the model is partitioned": (
        "accelerator_config ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph "
        "ddp_backend fsdp fsdp_config local_rank ignore_bias_buffers device_map"
    ),
    "4-bit weights are always NF4 with double quantization, and compute in train.precision": (
        "bnb_4bit_quant_type bnb_4bit_quant_storage bnb_4bit_compute_dtype bnb_4bit_use_double_quant "
        "use_bnb_nested_quant"
    ),
    "the command, such as `ulysft train` or `ulysft eval`, says what to do": "do_train do_predict inference_mode",
    "ulysft always computes the reference model's log-probabilities before training": (
        "precompute_ref_log_probs precompute_ref_batch_size"
    ),
    "ulysft handles this automatically": (
        "use_cache torch_empty_cache_steps prediction_loss_only eval_do_concat_batches eval_use_gather_object "
        "eval_accumulation_steps include_for_metrics batch_eval_metrics auto_mapping peft_version fan_in_fan_out"
    ),
}
# Each key says what ulysft does instead, and its value lists the names to which that applies.
_WITHOUT_EQUIVALENT = {
    "The optimizer is always AdamW.": "optim optim_args optim_target_modules optimizer",
    "`ulysft plan` estimates what fits in memory.": "auto_find_batch_size",
    "A finished run is never overwritten, so set a different output_dir.": "overwrite_output_dir",
    "To train on the CPU, set CUDA_VISIBLE_DEVICES to an empty string.": "use_cpu no_cuda",
    "The token that ends an answer comes from the chat template or the tokenizer.": "eos_token",
    "Code from a model's repository is never run.": "trust_remote_code",
    "To publish the model, upload the run's final/ folder with `hf upload`.": (
        "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy hub_always_push hub_revision"
    ),
    "The task's loss has no such term.": (
        "label_smoothing_factor center_rewards_coefficient label_smoothing ld_alpha "
        "f_divergence_type f_alpha_divergence_coef use_weighting discopop_tau"
    ),
    "The reference model never changes during a run.": "sync_ref_model ref_model_mixup_alpha ref_model_sync_steps",
    "Only plain LoRA is supported, with the same rank in all modules.": (
        "bias lora_bias use_dora use_qalora use_bdlora init_lora_weights rank_pattern alpha_pattern "
        "target_parameters lora_target_parameters layer_replication ensure_weight_tying "
        "megatron_config megatron_core loftq_config eva_config corda_config astra_config lora_ga_config velora_config "
        "monteclora_config arrow_config kasa_config runtime_config alora_invocation_tokens qalora_group_size"
    ),
    "": (
        "tf32 torch_compile torch_compile_backend torch_compile_mode neftune_noise_alpha full_determinism debug "
        "log_level log_level_replica disable_tqdm trackio_space_id trackio_bucket_id trackio_static_space_id "
        "eval_delay model_init_kwargs disable_dropout max_prompt_length max_completion_length"
    ),
}

# A YAML file that has one of these keys at its top level was written for that trainer. Axolotl is tried first.
_TELLTALE_KEYS = {
    "Axolotl": ("base_model", "pretraining_dataset", "sequence_len", "sample_packing"),
    "TRL": ("model_name_or_path", "dataset_name", "per_device_train_batch_size", "num_train_epochs"),
}


def trainer_of_recipe(keys: Collection[str]) -> str | None:
    """Return "Axolotl" or "TRL" if a file with these top-level keys was written for that trainer."""
    for trainer, telltale_keys in _TELLTALE_KEYS.items():
        if any(key in keys for key in telltale_keys):
            return trainer
    return None


def _advice_by_name() -> dict[str, Advice]:
    advice: dict[str, Advice] = {}
    for entry, names in _EQUIVALENTS.items():
        setting, _, remark = entry.partition(": ")
        text = f"Did you mean {setting}? {remark}".rstrip()
        for name in names.split():
            advice[name] = Advice(text, setting, keeps_value=not remark or name in _KEEP_THEIR_VALUES)
    for reason, names in _NOT_NEEDED.items():
        advice |= dict.fromkeys(names.split(), Advice(f"Remove it. It is not needed, because {reason}."))
    for remark, names in _WITHOUT_EQUIVALENT.items():
        advice |= dict.fromkeys(names.split(), Advice(f"Remove it. It has no equivalent in ulysft. {remark}".rstrip()))
    return advice


# Maps each name from another trainer to the advice for it.
TRAINER_NAMES = _advice_by_name()
