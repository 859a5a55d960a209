"""Before the weights load, compares our loss and gradients with those of Transformers on a tiny copy of the model."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ulysft.batch import IGNORE, ExampleInfo, MicroBatch, Segment, StepInfo
from ulysft.errors import UnsupportedModelError
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.registry import MIXER_CLASSES, cpu_kernels
from ulysft.model.forward.decoder import SequenceParallelModel
from ulysft.model.forward.prepare import remove_other_layers
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules
from ulysft.model.tracing.model_spec import ModelSpec, refusing_if_unsupported, trace_model, unsupported_on_error
from ulysft.model.tracing.tiny_config import TINY_VOCAB_SIZE, has_unlimited_positions, shrink_to_tiny_config
from ulysft.pretrained.model_config import Pretrained
from ulysft.shipped import shipped
from ulysft.tasks.base import Head, Task

TOLERANCE = 1e-4
_MAX_PARAMETERS = 2**28
_MAX_POSITION = 2**24
# A short example, a shared prefix with two branches, and an example that gets the model's last positions.
_SEGMENTS = (Segment(0, 5), Segment(5, 19), Segment(24, 7, 1), Segment(31, 3, 1), Segment(34, 20))
_TARGETS_PER_EXAMPLE = 3  # They are its last tokens.
_LABEL = 1  # The token that every target should predict.
_FIRST_ORDINARY_TOKEN = 3  # The tiny config's special tokens have lower ids.


def check_parity(pretrained: Pretrained) -> None:
    """Refuse a model whose loss or gradients we would not reproduce."""
    with refusing_if_unsupported(pretrained.name, pretrained.config):
        trace_model(pretrained.config)  # Whatever tracing refuses gets its more precise reason first.
        last_offset = 0
        if has_unlimited_positions(pretrained.text_config):
            last_offset = max(0, min(pretrained.max_positions, _MAX_POSITION) - _SEGMENTS[-1].length)

        with unsupported_on_error("the start-up check could not run a small copy of the model"):
            tiny_config = shrink_to_tiny_config(pretrained.config)
            layers = trace_model(tiny_config).representative_layers
            error = max_relative_error(tiny_config, _SEGMENTS, 0, last_offset, layers)
            # Rounding may tip a router between two experts, but hardly with both seeds.
            if error < TOLERANCE or max_relative_error(tiny_config, _SEGMENTS, 1, last_offset, layers) < TOLERANCE:
                return
        hint = (
            f"If {shipped('docs', 'reference', 'models.md')} lists this model type, install the version of "
            f"Transformers that {shipped('constraints.txt')} pins. If you have that version, the cause is an option "
            "in the model's config.json, such as a sliding window, which you can override with model.config."
        )
        reason = (
            "on a small copy of the model, ulysft's loss or gradients differ from those of Transformers by a "
            f"relative error of {error:.1e}"
        )
        raise UnsupportedModelError(reason, hint)


def max_relative_error(
    config: Any, segments: Sequence[Segment], seed: int, last_offset: int = 0, layers: Sequence[int] | None = None
) -> float:
    """Return the largest relative error of our loss and gradients, against Transformers on each example alone.

    The model gets random weights, and has only the given `layers`. The positions of the last segment's example begin
    at `last_offset`.
    """
    model_spec = trace_model(config)
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.default_generator.manual_seed(seed)
        model = skeleton(config, torch.float32)
        if layers is not None:
            remove_other_layers(Submodules.of(model), model_spec, layers)
        _randomize(model)
        batch = _random_batch(segments, last_offset)
        # Transformers must go first, because our schedule changes the model.
        expected = _loss_and_gradients(model, _transformers_loss(model, batch))
        results = _results_of_our_schedule(model, model_spec, batch, layers)

    # Some gradients are zero except for rounding, such as that of a bias on the keys. Their errors are measured against
    # a small part of the typical gradient.
    gradient_norms = torch.stack([gradient.norm() for gradient in expected[1:]])
    min_norm = 1e-2 * float(gradient_norms.median())
    errors = []
    for result in results:
        for actual, reference in zip(result, expected, strict=True):
            errors.append((actual - reference).norm() / reference.norm().clamp(min=min_norm))
    return float(torch.stack(errors).nan_to_num(math.inf).max())


def made_up_batch(input_ids: Tensor, segments: Sequence[Segment], targets: Tensor) -> MicroBatch:
    """Return rank 0's shard of a micro-batch in which every one of the `targets` has the same label."""
    tokens = len(input_ids)
    labels = torch.full_like(input_ids, IGNORE)
    labels[targets[targets < tokens]] = _LABEL
    return MicroBatch(
        input_ids=input_ids[None],
        position_ids=torch.arange(tokens)[None],
        shift_labels=labels[None],
        segments=tuple(segments),
        targets=targets,
        target_examples=torch.zeros_like(targets),
        target_weights=torch.ones_like(targets),
        examples=(ExampleInfo("", tokens),),
        example_targets=torch.tensor([[0, 0, len(targets)]]),
        example_ends=torch.tensor([tokens]),
        cache_indexes=torch.zeros(1, dtype=torch.int64),
        digests=torch.zeros(1, dtype=torch.int64),
        reference=torch.zeros(1, dtype=torch.float64),
        columns={},
        pairs=torch.tensor([[0, 0]]),
        step=StepInfo(1, 1, tokens, len(targets), 0, {}),
        teacher=None,
        step_chosen_tokens=len(targets),
        ends_step=True,
    )


def _example_rows(segments: Sequence[Segment]) -> list[Tensor]:
    """Return the indexes of each example's tokens. An example is a segment without branches, after its prefixes."""
    paths: list[Tensor] = []
    for segment in segments:
        rows = torch.arange(segment.start, segment.stop)
        paths.append(rows if segment.trunk is None else torch.cat([paths[segment.trunk], rows]))
    prefixes = {segment.trunk for segment in segments}
    return [path for index, path in enumerate(paths) if index not in prefixes]


def _random_batch(segments: Sequence[Segment], last_offset: int) -> MicroBatch:
    """Return a micro-batch of random tokens, in which the last example's positions begin at `last_offset`."""
    input_ids = torch.randint(_FIRST_ORDINARY_TOKEN, TINY_VOCAB_SIZE, (segments[-1].stop,))
    examples = _example_rows(segments)
    batch = made_up_batch(input_ids, segments, torch.cat([rows[-_TARGETS_PER_EXAMPLE:] for rows in examples]))
    for rows in examples:
        batch["position_ids"][0, rows] = torch.arange(len(rows))
    batch["position_ids"][0, examples[-1]] += last_offset
    return batch


def _transformers_loss(model: Any, batch: MicroBatch) -> Tensor:
    """Return the batch's summed loss, from the unchanged model on each example alone."""
    losses = []
    with contextlib.ExitStack() as stack:
        for mixer_class in MIXER_CLASSES:
            stack.enter_context(mixer_class.reference_on_cpu(model))
        for rows in _example_rows(batch["segments"]):
            position_ids = batch["position_ids"][:, rows]
            # The model numbers the positions itself where it can, so that this checks our numbering too.
            positions = {"position_ids": position_ids} if position_ids[0, 0] > 0 else {}
            logits = model(input_ids=batch["input_ids"][:, rows], use_cache=False, **positions).logits
            log_probs = logits[0, -_TARGETS_PER_EXAMPLE:].log_softmax(-1)
            losses.append(-log_probs[:, _LABEL].sum())
    return torch.stack(losses).sum()


def _results_of_our_schedule(
    model: Any, model_spec: ModelSpec, batch: MicroBatch, layers: Sequence[int] | None
) -> list[list[Tensor]]:
    """Return the loss and the gradients twice: from layers that recompute their tiles, and from ones that keep them."""
    tokens = batch["input_ids"].shape[1]
    # Everything runs in several parts.
    memory = MemoryConfig(
        tile=tokens // 3 + 1, head_tile=5, piece=tokens // 4, experts_per_slice=3, expert_rows=tokens // 2
    )
    kernels = cpu_kernels(model_spec.mixer_shapes)
    sp_model = SequenceParallelModel(
        model, model_spec, _CrossEntropy(), kernels, SequenceParallelGroup(), memory, torch.device("cpu"), layers
    )
    results = []
    for keep_activations in (0, len(model_spec.layers)):
        sp_model.memory = replace(memory, keep_activations=keep_activations)
        loss, _ = sp_model(batch=batch, scale=1.0)
        results.append(_loss_and_gradients(model, loss))
    return results


def _loss_and_gradients(model: Any, loss: Tensor) -> list[Tensor]:
    gradients = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    return [loss.detach(), *gradients]


class _CrossEntropy(Task):
    """The loss on which the two are compared, whatever the run's own task."""

    def loss(self, head: Head, batch: MicroBatch) -> Tensor:
        return head.cross_entropy()


@torch.no_grad()
def _randomize(model: Any) -> None:
    """Give a model on the meta device random weights on the CPU.

    Every weight should matter to the loss, and no attention score should be so large that rounding matters.
    """
    if sum(weight.numel() for weight in model.parameters()) > _MAX_PARAMETERS:
        raise UnsupportedModelError(
            "the start-up check cannot build a small copy of it, because it has large parts whose sizes are not in "
            "its language model's config"
        )
    model.to_empty(device="cpu")
    # Some tensors, such as those of xIELU, get their values only in `__init__`, and not from `initialize_weights`.
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.is_floating_point():
            tensor.uniform_(0.25, 0.75)
        else:
            tensor.zero_()
    for module in model.modules():
        vars(module).pop("_is_hf_initialized", None)
    # Falcon-H1's decoder sets a buffer in each of its layers, so it must not see those that have been emptied.
    submodules = Submodules.of(model)
    whole_layers = [layer for layer in submodules.layers if layer._modules]
    vars(submodules.decoder)[submodules.layers_name] = whole_layers
    model.initialize_weights()
    del vars(submodules.decoder)[submodules.layers_name]
    model.tie_weights()
    model.requires_grad_()

    for name, weight in model.named_parameters():
        if weight.dim() > 1:
            weight.normal_(std=0.5 * max(weight.shape[-2:]) ** -0.5)
            continue
        for mixer_class in MIXER_CLASSES:
            mixer_class.adjust_random_weight(name, weight)
        weight.add_(torch.randn_like(weight), alpha=0.1)
