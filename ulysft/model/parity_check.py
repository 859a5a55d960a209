"""Before the weights load, a shrunken copy of the model is run both ways: by Transformers, and by our schedule."""

import contextlib
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.errors import Unsupported
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.blocks import lineage
from ulysft.mixers.recurrent.delta_rule import undecorated
from ulysft.mixers.registry import cpu_kernels
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.layer_split import is_delta_net
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules
from ulysft.model.tracing.model_spec import failing_as, keep_layers, refusing, trace_model
from ulysft.model.tracing.tiny_config import VOCABULARY, shrunken
from ulysft.pretrained.model_config import Pretrained
from ulysft.pretrained.rope import global_rope
from ulysft.shipped import shipped
from ulysft.tasks.sft import Sft

TOLERANCE = 1e-4
_MOST_PARAMETERS = 2**28
_DELTA_FUNCTIONS = ("torch_chunk_gated_delta_rule", "causal_conv1d_fn")
# A short example, a trunk with two branches, and an example that has the model's last positions.
_SEGMENTS = (Segment(0, 5), Segment(5, 19), Segment(24, 7, 1), Segment(31, 3, 1), Segment(34, 20))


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
        target_weights=torch.ones_like(targets),
        examples=(ExampleInfo("", width),),
        example_targets=torch.tensor([[0, 0, len(targets)]]),
        digests=torch.zeros(1, dtype=torch.int64),
        reference=torch.zeros(1, dtype=torch.float64),
        columns={},
        pairs=torch.tensor([[0, 0]]),
        step=StepInfo(1, 1, width, len(targets), 0, {}),
        step_chosen_tokens=len(targets),
        ends_step=True,
    )


def check_parity(pretrained: Pretrained) -> None:
    """Refuse a model whose loss or gradients we would not reproduce."""
    with refusing(pretrained.name, pretrained.config):
        trace_model(pretrained.config)
        # A table of positions shrinks with the rest, and dynamic RoPE would scale.
        rotary = global_rope(pretrained.text).get("rope_type", "dynamic") != "dynamic"
        last = max(0, min(pretrained.max_positions, 2**24) - _SEGMENTS[-1].length) if rotary else 0
        with failing_as("a small copy of it cannot be run"):
            small = shrunken(pretrained.config)
            # Rounding may tip a router between two experts, but hardly with both seeds.
            errors = (difference(small, _SEGMENTS, seed, last, trace_model(small).sample) for seed in range(2))
            if (error := next(errors)) < TOLERANCE or next(errors) < TOLERANCE:
                return
        hint = (
            f"If {shipped('docs', 'models.md')} lists its type, use the Transformers in {shipped('constraints.txt')}. "
            "If you do, the cause is an option in this model's config.json, such as a window: see model.config."
        )
        raise Unsupported(f"a small copy differs from Transformers by {error:.1e}", hint)


def difference(
    config: Any, segments: Sequence[Segment], seed: int, last: int = 0, layers: Sequence[int] | None = None
) -> float:
    """The largest relative error, of the loss and of each gradient, against Transformers on each example alone.

    The model has random weights, and of its layers only `layers`. The last segment's positions begin at `last`.
    """
    model_spec, tokens = trace_model(config), segments[-1].stop
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = skeleton(config, torch.float32)
        if layers is not None:
            keep_layers(Submodules.of(model), model_spec, layers)
        _randomize(model)
        ids, positions = torch.randint(3, VOCABULARY, (tokens,)), torch.empty(tokens, dtype=torch.long)
        trunks = {segment.trunk for segment in segments}
        losses, targets = [], []
        for index, segment in enumerate(segments):
            rows = torch.tensor(lineage(segments, index))
            moved = last if segment is segments[-1] else 0
            positions[rows] = torch.arange(len(rows)) + moved
            if index not in trunks:
                own = {"position_ids": positions[None, rows]} if moved else {}
                with _in_plain_pytorch(model):
                    logits = model(input_ids=ids[None, rows], use_cache=False, **own).logits
                losses.append(-logits[0, -3:].log_softmax(-1)[:, 1].sum())
                targets.append(rows[-3:])

        def outcome(loss: Tensor) -> list[Tensor]:
            return [loss.detach(), *torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)]

        theirs = outcome(torch.stack(losses).sum())
        memory = MemoryConfig(tile=tokens // 3 + 1, head_tile=5, piece=tokens // 4)
        kernels, cpu = cpu_kernels(model_spec.mixers), torch.device("cpu")
        long = SequenceParallelModel(model, model_spec, Sft(), kernels, SequenceParallelGroup(), memory, cpu, layers)
        batch = made_up_batch(ids, segments, torch.cat(targets))
        batch["position_ids"] = positions[None]
        recomputing = outcome(long(batch=batch, scale=1.0)[0])
        long.memory = replace(memory, keep_activations=len(model_spec.layers))
        keeping = outcome(long(batch=batch, scale=1.0)[0])
    # Some gradients are zero but for rounding, such as that of a bias on keys.
    floor = 1e-2 * float(torch.stack([one.norm() for one in theirs[1:]]).median())
    pairs = zip([*recomputing, *keeping], 2 * theirs, strict=True)
    errors = torch.stack([(ours - plain).norm() / plain.norm().clamp(min=floor) for ours, plain in pairs])
    return float(errors.nan_to_num(math.inf).max())


@contextlib.contextmanager
def _in_plain_pytorch(model: Any) -> Iterator[None]:
    """Where a DeltaNet's GPU kernels are installed, Transformers 5.17 calls them on CPU tensors too."""
    with contextlib.ExitStack() as stack:
        for name in {type(module).__module__ for module in model.modules() if is_delta_net(module)}:
            code = vars(sys.modules[name])
            plain = {key: undecorated(code[key]) for key in _DELTA_FUNCTIONS if key in code}
            stack.callback(code.update, {key: code[key] for key in plain})
            code.update(plain)
        yield


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Every weight is to matter, and no score is to be so large that rounding does."""
    if sum(weight.numel() for weight in model.parameters()) > _MOST_PARAMETERS:
        raise Unsupported("it has large parts that its language model's config does not size")
    model.to_empty(device="cpu")
    for tensor in (*model.parameters(), *model.buffers()):  # some get their value only in `__init__`, as xIELU's do
        tensor.uniform_(0.25, 0.75) if tensor.is_floating_point() else tensor.zero_()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    model.initialize_weights()
    model.tie_weights()
    for name, weight in model.requires_grad_().named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.5 * max(weight.shape[-2:]) ** -0.5)
            continue
        if name.endswith("q_norm.weight"):  # Gemma 4 does not scale its scores
            weight.mul_(0.1)
        if name.endswith("A_log"):  # or a DeltaNet forgets each token at the next, and no leak would show
            weight.sub_(4)
        weight.add_(torch.randn_like(weight), alpha=0.1)
