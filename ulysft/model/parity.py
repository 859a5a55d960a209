"""Before the weights load, a shrunken copy of the model is run both ways: by Transformers, and by our schedule."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ulysft.attention.exchange import Peers
from ulysft.attention.kernels import CpuKernel
from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.errors import UserError
from ulysft.model.decoder import LongModel
from ulysft.model.memory_config import MemoryConfig
from ulysft.pretrained import Pretrained
from ulysft.shipped import shipped
from ulysft.tasks.sft import Sft


def with_layers(text: Any, count: int) -> Any:
    """A copy of a text config with so many layers, among them each kind that it has."""
    text = copy.deepcopy(text)
    text.num_hidden_layers = count
    if kinds := list(dict.fromkeys(getattr(text, "layer_types", None) or [])):
        text.layer_types = (kinds * count)[:count]
    return text


def made_up_batch(ids: Tensor, segments: Sequence[Segment], targets: Tensor, low: int = 0) -> MicroBatch:
    """The slice `ids`, from `low`, of a micro-batch in which each of the `targets` predicts token 1."""
    width = len(ids)
    labels = torch.full_like(ids, IGNORE)
    labels[targets[(targets >= low) & (targets < low + width)] - low] = 1
    return MicroBatch(
        input_ids=ids[None],
        position_ids=torch.arange(low, low + width)[None],
        shift_labels=labels[None],
        segments=tuple(segments),
        targets=targets,
        target_examples=torch.zeros_like(targets),
        examples=(ExampleInfo("", width),),
        pairs=torch.tensor([[0, len(targets) - 1]]),
        step=StepInfo(1, 1, width, len(targets), 0, {}),
        ends_step=True,
    )


def check_parity(pretrained: Pretrained) -> None:
    """Refuse a model whose loss or gradients we would not reproduce, as after a change in Transformers."""
    from transformers import AutoModelForCausalLM

    text = with_layers(pretrained.text, 2)
    text.update({"vocab_size": 16, "hidden_size": 2 * pretrained.head_dim, "intermediate_size": 24})
    text.update({"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": pretrained.head_dim})
    text.update({"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "use_cache": False})
    if getattr(text, "sliding_window", None):
        text.sliding_window = 5
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(0)
        model = AutoModelForCausalLM.from_config(text, dtype=torch.float32, attn_implementation="eager")
        for parameter in model.parameters():
            parameter.data.add_(torch.randn_like(parameter) * 0.05)
        ids, targets = torch.randint(16, (12,)), torch.arange(8, 12)

        def outcome(loss: Tensor) -> Tensor:
            grads = torch.autograd.grad(loss, list(model.parameters()))
            return torch.cat([loss.detach()[None], *(grad.flatten() for grad in grads)])

        theirs = outcome(-model(ids[None]).logits[0, targets].log_softmax(-1)[:, 1].sum())
        long = LongModel(model, Sft(), CpuKernel(), Peers(), MemoryConfig(tile=7, head_tile=3), torch.device("cpu"))
        ours = outcome(long(batch=made_up_batch(ids, [Segment(0, 12)], targets), weight=1.0)[0])
    error = float((ours - theirs).norm() / theirs.norm())
    if not error < 1e-4:
        raise UserError(
            f"{pretrained.name} is not computed as Transformers computes it: a small copy differs by {error:.1e}.",
            f"Use the Transformers in {shipped('constraints.txt')}, or see {shipped('docs', 'models.md')} to adapt it.",
        )
