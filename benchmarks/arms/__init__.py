"""The trainers that are measured. Each has a function `(trial, turns)` that runs on every rank of its group."""

# name -> (module, function). A rank imports only its own, so that no arm runs under another's patches.
ARMS = {
    "ulysft": ("benchmarks.arms.ours", "train"),
    "ulysft-one-level": ("benchmarks.arms.ours", "train"),  # share_context=true, where `ulysft` has the tree
    "ulysft-expanded": ("benchmarks.arms.ours", "train_with_expanded_experts"),
    "trl": ("benchmarks.arms.trl_trainers", "train_sft"),
    "trl-no-checkpointing": ("benchmarks.arms.trl_trainers", "train_sft"),
    "trl-reward": ("benchmarks.arms.trl_trainers", "train_reward"),
    "trl-dpo": ("benchmarks.arms.trl_trainers", "train_dpo"),
    "trl-grpo": ("benchmarks.arms.trl_trainers", "train_grpo"),
    "transformers": ("benchmarks.arms.transformers_trainer", "train"),
    "deepspeed": ("benchmarks.arms.ulysses", "train"),
    "rates": ("benchmarks.arms.rates", "train"),
}
