"""Tables of the keys in a DeepSpeed JSON that stand for one of our settings, or that we can honor only in part."""

from typing import Any

# Maps a key of the JSON to the setting under `train` that means the same.
TRAIN_SETTINGS = {
    "train_micro_batch_size_per_gpu": "micro_batch_size",
    "gradient_accumulation_steps": "grad_accum",
    "train_batch_size": "global_batch_size",
    "sequence_parallel_size": "sequence_parallel",
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "lr",
    "optimizer.params.betas": "adam_betas",
    "optimizer.params.eps": "adam_eps",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "lr",
    "scheduler.params.warmup_num_steps": "warmup_steps",
    "scheduler.params.total_num_steps": "max_steps",
    "scheduler.params.warmup_type": "warmup_curve",
    "scheduler.params.cos_min_ratio": "min_lr_ratio",
}

# Maps each DeepSpeed scheduler that we can honor to its `train.lr_schedule`.
LR_SCHEDULES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}

# We read keys inside these, so each must be a JSON object.
SECTIONS = (
    *("zero_optimization", "bf16", "fp16", "data_types"),
    *("optimizer", "scheduler", "optimizer.params", "scheduler.params"),
)

# We can honor these keys only at these values. Any other would change the arithmetic or how the model is partitioned.
ALLOWED_VALUES: dict[str, tuple[Any, ...]] = {
    "fp16.enabled": (False,),
    "amp.enabled": (False,),
    "torch_autocast.enabled": (False,),
    "compile.deepcompile": (False,),
    "tensor_parallel.autotp_size": (0, 1),
    "elasticity.enabled": (False,),
    "communication_data_type": ("fp32",),
    "seq_parallel_communication_data_type": ("fp32",),
    "data_types.grad_accum_dtype": ("fp32", "float32"),
    "zero_optimization.stage": (2, 3),
    "zero_optimization.zero_quantized_weights": (False,),
    "zero_optimization.zero_quantized_nontrainable_weights": (False,),
    "zero_optimization.zero_quantized_gradients": (False,),
    "zero_optimization.mics_shard_size": (-1,),
    "zero_optimization.zenflow": (None,),
    "zero_optimization.offload_optimizer.device": ("cpu", "none"),
    "zero_optimization.offload_optimizer.ratio": (1,),
    "zero_optimization.offload_param.device": ("cpu", "none"),
    "optimizer.params.adam_w_mode": (True,),
    "optimizer.params.torch_adam": (True, False),
    "bf16.enabled": (True, False),
    "optimizer.params.amsgrad": (False,),
    "optimizer.params.bias_correction": (True,),
    "scheduler.params.warmup_min_lr": (0,),
    "scheduler.params.warmup_min_ratio": (0,),
    "scheduler.params.last_batch_iteration": (-1,),
}
