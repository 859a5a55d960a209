"""TRL's trainers, each at its fastest setting that still checkpoints, and SFTTrainer without checkpointing."""

from typing import Any

import torch
from accelerate import ParallelismConfig
from accelerate.utils import DeepSpeedSequenceParallelConfig
from datasets import Dataset
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedTokenizerFast
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, RewardConfig, RewardTrainer, SFTConfig, SFTTrainer
from trl.models import enable_selective_activation_checkpointing

from benchmarks.arms.peers import attention, loading
from benchmarks.arms.transformers_trainer import TakeTurns, trainer_arguments
from benchmarks.rank import Turns
from benchmarks.workload import PAD, Record, Trial
from ulysft.batch import IGNORE


def train_sft(trial: Trial, turns: Turns) -> None:
    """SFTTrainer with DeepSpeed's Ulysses and selective checkpointing, which never recomputes attention.

    A hybrid gets neither: Ulysses cuts its state, and selective checkpointing fails in its backward pass under ZeRO-3.
    """
    work = trial.workload
    handler = DeepSpeedSequenceParallelConfig(sp_seq_length_is_variable=True, sp_attn_implementation=attention(trial))
    ulysses = ParallelismConfig(sp_backend="deepspeed", sp_size=work.ranks, sp_handler=handler)
    arguments = SFTConfig(
        **trainer_arguments(trial),
        max_length=None,
        gradient_accumulation_steps=work.questions,
        gradient_checkpointing_kwargs={"selective": work.peer_splits and trial.arm == "trl", "use_reentrant": False},
        parallelism_config=ulysses if work.peer_splits else None,
        router_aux_loss_coef=0.0,  # TRL would add the routers' balance loss
        dataset_kwargs={"skip_prepare_dataset": True},
    )
    model = AutoModelForCausalLM.from_pretrained(trial.model, **loading(trial))
    SFTTrainer(model, arguments, **_trainer(trial.records(), turns)).train()


def train_reward(trial: Trial, turns: Turns) -> None:
    """RewardTrainer has no sequence parallelism, so each rank takes a pair."""
    arguments = RewardConfig(**trainer_arguments(trial), max_length=None)
    model = AutoModelForSequenceClassification.from_pretrained(trial.model, **loading(trial))
    # RewardTrainer has no setting for this, but is faster with it.
    enable_selective_activation_checkpointing(model)
    pairs = [{f"{key}_ids": pair["prompt"] + pair[key] for key in ("chosen", "rejected")} for pair in trial.records()]
    RewardTrainer(model, arguments, **_trainer(pairs, turns)).train()


def train_dpo(trial: Trial, turns: Turns) -> None:
    """As for a reward model. The reference is a second model, which runs in each step, as by default."""
    arguments = DPOConfig(**trainer_arguments(trial), max_length=None)
    model, reference = (AutoModelForCausalLM.from_pretrained(trial.model, **loading(trial)) for _ in range(2))
    enable_selective_activation_checkpointing(model)
    pairs = [{f"{key}_ids": ids for key, ids in pair.items()} for pair in trial.records()]
    _DpoOnIds(model, reference, arguments, **_trainer(pairs, turns)).train()


def train_grpo(trial: Trial, turns: Turns) -> None:
    """GRPOTrainer has no sequence parallelism, so the ranks divide a group's rollouts. Nothing is sampled."""
    work, records = trial.workload, trial.records()
    config = GRPOConfig(
        **trainer_arguments(trial),
        gradient_accumulation_steps=work.questions // work.ranks,
        num_generations=work.questions,
        max_completion_length=work.answer,
        epsilon_high=trial.config().grpo.clip[1],
        shuffle_dataset=False,
    )
    model = AutoModelForCausalLM.from_pretrained(trial.model, **loading(trial))
    enable_selective_activation_checkpointing(model)
    groups = [records[start : start + work.questions] for start in range(0, len(records), work.questions)]
    prompts = [{"prompt": str(index)} for index in range(len(groups))]
    trainer = _GrpoOnGivenRollouts(model, lambda completions, **_: [], config, **_trainer(prompts, turns))
    trainer.groups = groups
    trainer.train()


class _GrpoOnGivenRollouts(GRPOTrainer):
    """A prompt is the index of one of `groups`, whose rollouts take the place of sampling and scoring."""

    groups: list[list[Record]]

    def _generate_and_score_completions(self, inputs: list[Any]) -> dict[str, Any]:
        group, device = self.groups[int(inputs[0]["prompt"])], self.accelerator.device
        first = self.accelerator.process_index * len(inputs)
        local = slice(first, first + len(inputs))
        ids, log_probs, rewards = (
            torch.tensor([record[key] for record in group], device=device)
            for key in ("input_ids", "logprobs", "reward")
        )
        prompt_ids, completion_ids = ids[local].tensor_split([group[0]["labels"].count(IGNORE)], dim=1)
        return {
            "prompt_ids": prompt_ids,
            "prompt_mask": torch.ones_like(prompt_ids),
            "completion_ids": completion_ids,
            "completion_mask": torch.ones_like(completion_ids),
            "advantages": ((rewards - rewards.mean()) / (rewards.std() + 1e-4))[local],
            "old_per_token_logps": log_probs[local],
            "num_items_in_batch": torch.tensor(log_probs.numel(), device=device),
        }


class _DpoOnIds(DPOTrainer):
    def _prepare_dataset(self, dataset: Dataset, *args: Any) -> Dataset:
        return dataset


def _trainer(records: list[Record], turns: Turns) -> dict[str, Any]:
    # The records are ids already. The trainers ask a tokenizer only for its special tokens.
    words = Tokenizer(WordLevel({"<pad>": PAD, "<s>": 1, "</s>": 2}, unk_token="<pad>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", bos_token="<s>", eos_token="</s>")
    return {
        "train_dataset": Dataset.from_list(records),
        "processing_class": tokenizer,
        "callbacks": [TakeTurns(turns)],
    }
