"""What every arm of a comparison is given: the same weights, tokens and settings."""

import json
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.mxfp4_model import write_mxfp4_model
from ulysft.batch import IGNORE
from ulysft.config import Config, load_config
from ulysft.pretrained.model_config import Pretrained

PAD = 0
FIRST_TOKEN = 3  # the ids below are special, and never drawn
WARM_UP_TOKENS = 64  # on each rank

Record = dict[str, Any]


@dataclass(frozen=True)
class Shape:
    """The sizes of a model with random weights."""

    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    layers: int
    vocabulary: int
    kind: str = "llama"
    more: dict[str, Any] = field(default_factory=dict)  # of its config


LLAMA_8B = Shape(hidden=4096, mlp=14_336, heads=32, kv_heads=8, layers=32, vocabulary=128_256)
# Llama-3.1-8B at 128K tokens, its width and length divided by 16: attention, MLP and head keep their shares of work.
REFERENCE_LENGTH = 8192
QUICK = Shape(hidden=256, mlp=896, heads=8, kv_heads=2, layers=8, vocabulary=2048)
FULL = Shape(hidden=256, mlp=896, heads=8, kv_heads=2, layers=32, vocabulary=8192)
# Qwen3.5-9B and Qwen3-30B-A3B, divided as the quick form is: a quarter of the heads, each a quarter of the size.
_DELTA = {
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
_ROUTED = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 48, "norm_topk_prob": True}
HYBRID = replace(QUICK, kind="qwen3_5_text", mlp=768, heads=4, kv_heads=1, more=_DELTA | {"head_dim": 64})
EXPERTS = replace(QUICK, kind="qwen3_moe", hidden=128, mlp=384, kv_heads=1, more=_ROUTED | {"head_dim": 32})
# gpt-oss-120b with all 128 experts in MXFP4, at a fifth of its width and half of its depth: 2.3 billion weights.
_GPT_OSS_POSITIONS = 131_072  # Its RoPE is scaled to this length.
_GPT_OSS = {"num_local_experts": 128, "num_experts_per_tok": 4, "head_dim": 64}
PACKED = Shape(hidden=576, mlp=576, heads=12, kv_heads=2, layers=18, vocabulary=8192, kind="gpt_oss", more=_GPT_OSS)
# Qwen4's default config, divided in the same way. Its budget of 2,048 keys is divided by 16, as the length is.
# Attention comes one layer early, because ulysft would skip most of a last layer.
_INDEXED = {
    "head_dim": 64,
    "indexer_n_heads": 4,
    "indexer_head_dim": 64,
    "indexer_budget": 128,
    "hc_lowrank": 20,
    "layer_types": ["linear_attention", "linear_attention", "indexed_attention", "linear_attention"] * 2,
}
SPARSE = replace(HYBRID, kind="qwen4_text", hidden=128, more=_DELTA | _INDEXED)
# Nemotron 3 Nano, divided in the same way, with its first nine layers: M is Mamba-2, E is experts and * is attention.
_NEMOTRON = {
    "hybrid_override_pattern": "MEMEM*EME",
    "head_dim": 32,
    "mamba_num_heads": 16,
    "mamba_head_dim": 16,
    "ssm_state_size": 32,
    "n_groups": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 116,
    "moe_shared_expert_intermediate_size": 232,
}
MAMBA = replace(QUICK, kind="nemotron_h", hidden=168, mlp=116, kv_heads=1, layers=9, more=_NEMOTRON)


@dataclass(frozen=True)
class Workload:
    """Short warm-up steps, then a step for each of `lengths`. All the ranks form one sequence-parallel group."""

    model: Shape | str  # or a Hugging Face id or folder
    lengths: tuple[int, ...]  # of an example, its answer included
    ranks: int
    device: str
    ds_config: str
    answer: int = 128  # supervised tokens, at an example's end
    questions: int = 1  # examples that share a document
    forks: int = 0  # levels of two-way forks after the document, whose ends the questions are
    task: str = "sft"
    peer_splits: bool = True  # without, a step has a document for each of the peer's ranks
    in_mxfp4: bool = False  # The experts are stored in MXFP4, and the model is tuned with LoRA in bf16.

    @property
    def warm_ups(self) -> int:
        """DeepSpeed's loader gathers an example from each rank at once, and gloo needs them to be of one length."""
        return self.ranks

    @property
    def has_pairs(self) -> bool:
        return self.task in ("dpo", "reward")

    @property
    def documents(self) -> int:
        """In a step. TRL cannot split a pair, so it needs one for each rank."""
        return self.ranks if self.has_pairs else self.at_once

    @property
    def at_once(self) -> int:
        """Documents in a micro-batch of ulysft, so that each of its ranks holds as many tokens as the peer's."""
        return 1 if self.peer_splits else self.ranks

    @property
    def row(self) -> int:
        """Room for a document and all its answers. A branch begins one token before its answer."""
        if self.forks:
            return self.questions * max(self.lengths)
        branches = 2 if self.has_pairs else self.questions
        return max(self.lengths) + (branches - 1) * (self.answer + 1)

    def turn(self, length: int) -> int:
        """The tokens from one fork to the next, whose last quarter is supervised. The document has two thirds."""
        return length // (3 * self.forks)

    def tree_tokens(self, length: int) -> int:
        return length + (2 * self.questions - 2 - self.forks) * self.turn(length)


@dataclass(frozen=True)
class Trial:
    """One arm's run of a workload, whose files lie in `folder`."""

    arm: str
    workload: Workload
    folder: Path
    memory: dict[str, Any] = field(default_factory=dict)  # ulysft's `memory` settings
    tree: Path | None = None  # holds another version of ulysft, to run in place of this one

    @property
    def model(self) -> str:
        work = self.workload
        return work.model if isinstance(work.model, str) and work.task != "reward" else str(self.folder / "model")

    @property
    def steps(self) -> int:
        return self.workload.warm_ups + len(self.workload.lengths)

    @property
    def bf16(self) -> bool:
        return self.workload.device != "cpu" or self.workload.in_mxfp4

    def records(self) -> list[Record]:
        return [json.loads(line) for line in (self.folder / "train.jsonl").read_text().splitlines()]

    def config(self) -> Config:
        """ulysft's settings. The peers take their rate, clipping and ZeRO settings from these."""
        work, one_level = self.workload, self.arm == "ulysft-one-level"
        is_tree = (work.forks and not one_level) or work.task == "grpo"
        settings = {
            "output_dir": str(self.folder / ("output-other" if self.tree else f"output-{self.arm}")),
            "task": work.task,
            "model": {"name": self.model},
            "data": {
                "train": str(self.folder / "train.jsonl"),
                "cache_dir": str(self.folder / "cache"),
                "seq_len": work.row,
                "shuffle": False,
                "packing": False,
                "share_context": "tree" if is_tree else work.questions > 1,
            },
            "train": {
                "max_steps": self.steps,
                # One level saves most with a trunk, and so a row, for each side of the first fork.
                "micro_batch_size": 2 if one_level else work.at_once,
                "grad_accum": work.documents // work.at_once,
                "sequence_parallel": work.ranks,
                "precision": "bf16" if self.bf16 else "fp32",
                "lr": 2e-5,
                "lr_schedule": "constant",
                "warmup_ratio": 0,
                "save_every": None,
            },
            # The small shapes stand for long rows, which leave no room for activations. The peers recompute theirs too.
            "memory": {"keep_activations": False} | self.memory,
        }
        if work.in_mxfp4:
            settings["lora"] = {"r": 16}
        return load_config(overrides=settings, ds_config=work.ds_config)

    def ds_config(self) -> dict[str, Any]:
        """The JSON that ulysft's engine gets, with the same AdamW for DeepSpeed to build.

        A peer's ZeRO units are single matrices, so it prefetches as Transformers' Trainer would have it. With a whole
        layer ahead, TRL's selective checkpointing fails.
        """
        config, ranks = self.config(), self.workload.ranks
        plan = config.plan(rows=self.steps * self.workload.documents, world_size=ranks, gpus_per_node=ranks)
        hidden, source = Pretrained.read(config.model).text_config.hidden_size, config.deepspeed
        values = source.resolve(plan, clip=config.train.max_grad_norm, hidden_size=hidden, layer_size=0, bf16=self.bf16)
        # These are for our own layers and checks. The peers keep DeepSpeed's defaults.
        del values["zero_optimization"]["memory_efficient_linear"], values["bf16"]["check_grad_overflow"]
        usual = {"stage3_prefetch_bucket_size": 9 * hidden**2 // 10, "stage3_max_live_parameters": 10**9}
        given = source.values["zero_optimization"]
        values["zero_optimization"] |= {key: size for key, size in usual.items() if given.get(key) == "auto"}
        train = config.train
        adam = {"lr": train.lr, "betas": [*train.adam_betas], "eps": train.adam_eps, "weight_decay": train.weight_decay}
        return values | {"optimizer": {"type": "AdamW", "params": adam}}


def write_files(work: Workload, folder: Path) -> None:
    trial = Trial("ulysft", work, folder)
    if work.in_mxfp4 and isinstance(work.model, Shape):
        write_mxfp4_model(model_config(work.model, _GPT_OSS_POSITIONS), Path(trial.model))
    elif trial.model != work.model:
        write_model(work, trial.model)
    rng, vocabulary = np.random.default_rng(0), Pretrained.read(trial.config().model).vocab_size

    def draw(count: int) -> list[int]:
        return rng.integers(FIRST_TOKEN, vocabulary, count).tolist()

    # The warm-up pays for lazy imports, the optimizer's state and ZeRO's first trace, none of which needs a long row.
    warm_ups = [min(WARM_UP_TOKENS * work.ranks, *work.lengths)] * work.warm_ups
    spare = [work.lengths[-1]] * (-trial.steps % work.ranks)  # never trained on; they fill the loader's last gather
    with (folder / "train.jsonl").open("w") as file:
        for length in (*warm_ups, *work.lengths, *spare):
            answer = min(work.answer, length // (4 if work.forks else 2))
            for _ in range(work.documents):
                document = draw(length - answer)
                if work.forks:
                    records = _rollouts(document[: length - work.forks * work.turn(length)], work, length, draw)
                elif work.has_pairs:
                    records = [{"prompt": document, "chosen": draw(answer), "rejected": draw(answer)}]
                else:
                    answers = [draw(answer) for _ in range(work.questions)]
                    records = [{"input_ids": document + a, "labels": [IGNORE] * len(document) + a} for a in answers]
                if work.task == "grpo":  # The sampler was close to the model, which finds all tokens about as likely.
                    for record in records:
                        log_probs = rng.normal(-np.log(vocabulary), 0.2, answer)
                        record.update(reward=rng.random(), logprobs=log_probs.tolist())
                file.writelines(json.dumps(record) + "\n" for record in records)


def _rollouts(prompt: list[int], work: Workload, length: int, draw: Callable[[int], list[int]]) -> list[Record]:
    records, turn = [{"input_ids": prompt, "labels": [IGNORE] * len(prompt)}], work.turn(length)
    unsupervised = turn - turn // 4
    for _ in range(work.forks):
        records = [
            {
                "input_ids": one["input_ids"] + ids,
                "labels": one["labels"] + [IGNORE] * unsupervised + ids[unsupervised:],
            }
            for one in records
            for ids in (draw(turn), draw(turn))
        ]
    return records


def cores() -> int:
    return len(os.sched_getaffinity(0))


def model_config(shape: Shape, positions: int) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(
        shape.kind,
        hidden_size=shape.hidden,
        intermediate_size=shape.mlp,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        num_hidden_layers=shape.layers,
        vocab_size=shape.vocabulary,
        max_position_embeddings=positions,
        pad_token_id=PAD,
        num_labels=1,
        **shape.more,
    )


def write_model(work: Workload, folder: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
    from transformers.utils import logging

    logging.disable_progress_bar()
    torch.manual_seed(0)
    if isinstance(work.model, str):
        # Each arm would draw a score head of its own.
        model = AutoModelForSequenceClassification.from_pretrained(work.model, num_labels=1, pad_token_id=PAD)
    else:
        config = model_config(work.model, max(work.lengths))
        kind = AutoModelForSequenceClassification if work.task == "reward" else AutoModelForCausalLM
        model = kind.from_config(config, dtype=torch.float32 if work.device == "cpu" else torch.bfloat16)
    model.save_pretrained(folder)
