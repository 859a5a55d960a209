"""Transformers' own Trainer, and the arguments and the callback that TRL's trainers share with it."""

from typing import Any

import torch
from accelerate import DistributedType, PartialState
from datasets import Dataset
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from benchmarks.arms.peers import loading
from benchmarks.rank import Turns
from benchmarks.workload import Trial

_BATCH_SIZES = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


def train(trial: Trial, turns: Turns) -> None:
    """Train with gradient checkpointing and a document on each rank.

    Attention is PyTorch's SDPA on every device, to which a model with an indexer gives its selection as a dense mask.
    """
    arguments = TrainingArguments(**trainer_arguments(trial))
    model = AutoModelForCausalLM.from_pretrained(trial.model, **loading(trial) | {"attn_implementation": "sdpa"})
    Trainer(model, arguments, train_dataset=Dataset.from_list(trial.records()), callbacks=[TakeTurns(turns)]).train()


class TakeTurns(TrainerCallback):
    def __init__(self, turns: Turns) -> None:
        self._turns = turns

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._turns.ready()

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        self._turns.done(logs["loss"], logs["grad_norm"])


def trainer_arguments(trial: Trial) -> dict[str, Any]:
    """Return the `TrainingArguments` that match ulysft's settings."""
    if trial.workload.device == "cpu":
        # Accelerate counts one process when there is no GPU, unless told `cpu=True`, which turns DeepSpeed off.
        PartialState._prepare_backend = lambda *args, **kwargs: ("gloo", DistributedType.MULTI_CPU)
    ds_config = trial.ds_config() | dict.fromkeys(_BATCH_SIZES, "auto")
    del ds_config["sequence_parallel_size"]  # Accelerate gives it to the engine itself
    train = trial.config().train
    return {
        "output_dir": str(trial.folder / "trl"),
        "deepspeed": ds_config,
        "bf16": trial.bf16,
        "max_steps": trial.steps,
        "per_device_train_batch_size": 1,
        "train_sampling_strategy": "sequential",
        "learning_rate": train.lr,
        "lr_scheduler_type": "constant",
        "max_grad_norm": train.max_grad_norm,
        "gradient_checkpointing": trial.arm != "trl-no-checkpointing",
        "dataloader_pin_memory": torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
