"""The leanest peer: DeepSpeed's own Ulysses with its tiled MLP and loss, and reentrant checkpointing."""

import math
import os
from types import MethodType

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP, UlyssesSPAttentionHF
from torch import Tensor, nn
from transformers import AutoModelForCausalLM
from transformers.integrations import HfDeepSpeedConfig

from benchmarks.arms.peers import attention, loading
from benchmarks.rank import Turns
from benchmarks.workload import Trial
from ulysft.batch import IGNORE

LOGIT_TILE = 256


def train(trial: Trial, turns: Turns) -> None:
    ranks, rank = trial.workload.ranks, int(os.environ["RANK"])
    if trial.workload.device == "cuda":
        torch.cuda.set_device(rank)
    deepspeed.init_distributed("gloo" if trial.workload.device == "cpu" else None)
    mpu = UlyssesSPAttentionHF.register_with_transformers(trial.model, attention(trial), ranks, micro_batch_size=1)
    partitioned_loading = HfDeepSpeedConfig(trial.ds_config())  # Transformers keeps only a weak reference to it
    model = _AnswerLoss(AutoModelForCausalLM.from_pretrained(trial.model, **loading(trial)))
    engine, *_ = deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=partitioned_loading.config, mpu=mpu
    )
    engine.train()
    records = trial.records()
    turns.ready()
    for record in records:
        labels = torch.tensor([*record["labels"][1:], IGNORE])
        whole = (torch.tensor(record["input_ids"]), torch.arange(len(labels)), labels)
        own = (tensor.chunk(ranks)[rank][None].to(engine.device) for tensor in whole)
        loss = engine(*own, supervised=int((labels != IGNORE).sum()))
        engine.backward(loss)  # ZeRO-3 sums the ranks' gradients inside a sequence-parallel group
        engine.step()
        dist.all_reduce(loss := loss.detach())
        turns.done(loss.item(), engine.get_global_grad_norm())


class _AnswerLoss(nn.Module):
    """This rank's share of the mean loss, with logits only where there is a label."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.lm = model
        model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": True})
        for layer in model.model.layers:
            layer.mlp.forward = MethodType(_tiled_mlp, layer.mlp)

    def forward(self, input_ids: Tensor, position_ids: Tensor, labels: Tensor, supervised: int) -> Tensor:
        hidden = self.lm.model(input_ids=input_ids, position_ids=position_ids, use_cache=False).last_hidden_state
        # ZeRO-3 gathers the head for each tile, so every rank needs as many tiles, with or without labels.
        keep = (labels[0] == IGNORE).argsort(stable=True)[:supervised]
        tiles = math.ceil(len(keep) / LOGIT_TILE)

        def loss(head: nn.Module, states: Tensor, targets: Tensor) -> Tensor:
            return nn.functional.cross_entropy(head(states).float(), targets, reduction="sum") / supervised

        head = self.lm.lm_head
        return TiledFusedLogitsLoss.apply(
            loss, head, hidden[:, keep], labels[:, keep], None, tiles, [head.weight], "sum"
        )


def _tiled_mlp(mlp: nn.Module, hidden: Tensor) -> Tensor:
    """The recipe in TiledMLP's documentation: tiles of as many tokens as the model is wide."""
    _, tokens, width = hidden.shape
    return TiledMLP.apply(type(mlp).forward, mlp, hidden, math.ceil(tokens / width), list(mlp.parameters()))
