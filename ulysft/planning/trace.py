"""Measures a step's activation memory at true size, by running the real layers over tensors that hold no data."""

import contextlib
import re
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.batch import MicroBatch, Segment
from ulysft.config import Config
from ulysft.config.lora import EXPERTS
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.blocks import QuerySpan
from ulysft.mixers.attention.calls import Call, Kernel
from ulysft.mixers.recurrent.scan import ScanShape
from ulysft.mixers.recurrent.traced_scan import TracedRule, TracedScan
from ulysft.mixers.registry import Kernels, ScanOnRank
from ulysft.model.forward.decoder import SequenceParallelModel, Targets
from ulysft.model.forward.recompute import Groups, kept_bytes
from ulysft.model.hf.freezing import freeze
from ulysft.model.hf.loading import model_config, model_spec_of
from ulysft.model.lora.adapters import add_lora
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity_check import made_up_batch
from ulysft.model.skeleton import skeleton
from ulysft.model.submodules import Submodules
from ulysft.model.tracing.meta_device import OnMeta
from ulysft.model.tracing.model_spec import keep_layers
from ulysft.pretrained.model_config import Pretrained


class StepShape(NamedTuple):
    tokens: int  # of a micro-batch, taken to be one document
    supervised: float  # the share of them that have labels
    sp: int
    dtype: torch.dtype
    gpu: bool


def working_bytes(config: Config, pretrained: Pretrained, memory: MemoryConfig, step: StepShape) -> int:
    """On the fullest rank's device at its peak, beside what the layers keep: with the kernel's workspace and a layer's
    gradients. Of `memory.recompute` it only matters whether any layer is.
    """
    traced = model_spec_of(config, pretrained).sample  # each further layer adds only what it keeps
    long = on_meta(config, pretrained, replace(memory, recompute=0), step, traced, _FewTiles)
    if memory.recompute:
        long.groups = Groups([traced[:2]], traced[2:])
    batch = long.batch()
    long.reserve(long.width)
    with _Meter() as meter, torch.enable_grad():
        long(batch=batch, scale=1.0)[0].backward()
    # The last layer keeps attention only at the targets, but the arena has room for all.
    kept = long.groups.peak(kept_bytes(long.model_spec, long.mixers, long.width, step.dtype))
    return meter.peak - (0 if memory.offload else kept)


def activation_bytes(config: Config, pretrained: Pretrained, memory: MemoryConfig, step: StepShape) -> list[int]:
    """Return, for each layer, how many more bytes it holds after its forward pass if it keeps its activations.

    One tile is traced, since every tile holds as much.
    """
    model_spec = model_spec_of(config, pretrained)
    width = -(-step.tokens // step.sp)
    tiles = -(-width // memory.tile)
    one_tile = step._replace(tokens=-(-width // tiles) * step.sp)
    long = on_meta(config, pretrained, memory, one_tile, model_spec.sample)
    without = _bytes_held_by_layers(long)
    long.memory = replace(memory, keep_activations=len(model_spec.layers))
    more = {index: tiles * (held - without[index]) for index, held in _bytes_held_by_layers(long).items()}
    # A layer that was not traced holds as much as the first of its kind.
    return [more.get(index, more[model_spec.layers.index(kind)]) for index, kind in enumerate(model_spec.layers)]


def _bytes_held_by_layers(long: "OnMetaModel") -> dict[int, int]:
    """Run a forward pass, and return by how many bytes each layer raises the memory that is in use."""
    meter, held, batch = _Meter(), dict[int, int](), long.batch()

    def before(index: int, *_: Any) -> None:
        held[index] = -meter.now

    def after(index: int, *_: Any) -> None:
        held[index] += meter.now

    with contextlib.ExitStack() as stack:
        for index in long.indexes:
            stack.enter_context(long.parts.layers[index].register_forward_pre_hook(partial(before, index)))
            stack.enter_context(long.parts.layers[index].register_forward_hook(partial(after, index)))
        with meter, torch.enable_grad():
            long(batch=batch, scale=1.0)
    return held


class OnMetaModel(SequenceParallelModel):
    """Rank 0, which has the most heads, with the most targets as well. No tensor on the host grows with the tokens."""

    step: StepShape

    @property
    def width(self) -> int:
        return -(-self.step.tokens // self.step.sp)

    @property
    def answer(self) -> range:
        count = max(1, min(self.width * self.step.sp - 1, round(self.step.tokens * self.step.supervised)))
        return range(start := max(0, self.width - 1 - count), start + count)

    def batch(self, merges: bool = True) -> MicroBatch:
        """One document. With `merges`, its last token is another, so that attention has blocks to merge."""
        tokens, one = self.width * self.step.sp, torch.zeros(1, dtype=torch.int64)
        segments = [Segment(0, tokens - 1), Segment(tokens - 1, 1)] if merges and tokens > 1 else [Segment(0, tokens)]
        ids, targets = (one.new_empty(shape, device="meta") for shape in ((1, self.width), len(self.answer)))
        batch = made_up_batch(one, segments, one)
        batch["input_ids"] = batch["position_ids"] = batch["shift_labels"] = ids
        batch["targets"] = batch["target_examples"] = batch["target_weights"] = targets
        batch["example_targets"] = torch.tensor([[0, 0, len(targets)]])
        for column in self.task.columns:
            batch["columns"][column.name] = torch.ones(
                len(targets) if column.per == "token" else 1, dtype=torch.float64
            )
        return batch

    def targets(self, batch: MicroBatch) -> Targets:
        own = batch["targets"][: self.width - self.answer.start]
        return Targets([QuerySpan(0, self.answer, 0)] if self.prunes else None, own, own, 0)


def on_meta(
    config: Config,
    pretrained: Pretrained,
    memory: MemoryConfig,
    step: StepShape,
    layers: Sequence[int],
    kind: type[OnMetaModel] = OnMetaModel,
) -> OnMetaModel:
    """The run's model with only these layers, and kernels that only allocate."""
    model_spec, task = model_spec_of(config, pretrained), config.get_task()
    if config.lora.r:  # it may name layers that are not traced
        adapted = config.lora.target_modules
        if pretrained.adapter or not _names_kinds(adapted):
            adapted = ["all-linear", *[EXPERTS] * (EXPERTS in config.lora.target_names())]
        saved = [re.sub(r".*\b\d+\.", "", name) for name in config.lora.modules_to_save]
        config = config.with_(lora={"target_modules": adapted, "modules_to_save": saved})
    model = skeleton(model_config(config, pretrained), step.dtype, task.head)
    freeze(model, config.model)
    if config.model.freeze:  # a traced layer stands for others too
        Submodules.of(model).layers.requires_grad_()
    keep_layers(Submodules.of(model), model_spec, layers)
    with torch.device("meta"):
        model = add_lora(model, config, step.dtype, replace(pretrained, adapter=None)).train()
    kernels: Kernels = {
        one: (TracedRule if isinstance(one, ScanShape) else _KernelMemory)(step.gpu) for one in model_spec.mixers
    }
    long = kind(model, model_spec, task, kernels, SequenceParallelGroup(step.sp), memory, torch.device("meta"), layers)
    long.step = step
    for mixer in long.mixers.values():
        if isinstance(mixer, ScanOnRank):
            mixer.scan = TracedScan
    for parameter in model.parameters():
        if parameter.requires_grad:  # ZeRO takes each gradient away as it comes
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    return long


def _names_kinds(targets: str | list[str]) -> bool:
    return all(name.replace("-", "").isidentifier() for name in ([targets] if isinstance(targets, str) else targets))


class _FewTiles(OnMetaModel):
    """From the third on, each tile needs what the one before it did, so three of them show the peak."""

    def cut(self, tile: int, tokens: int) -> list[slice]:
        """The last three, where the targets are."""
        return [slice(max(0, stop - tile), stop) for stop in (tokens - 2 * tile, tokens - tile, tokens) if stop > 0]


class _KernelMemory(Kernel):
    """Allocates what a kernel does. For a GPU that is flash attention's workspace too, which is the largest."""

    title = "traced"

    def __init__(self, gpu: bool) -> None:
        self.batches = gpu

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: Call, scale: float) -> tuple[Tensor, Tensor]:
        return q.new_empty(q.shape), q.new_empty(q.shape[:2], dtype=torch.float32)

    def backward(
        self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, call: Call, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        workspace = []
        if self.batches:  # dq in float32, two rows of statistics, and dk and dv for each query head
            workspace += [q.new_empty(shape, dtype=torch.float32) for shape in (q.shape, lse.shape, lse.shape)]
            workspace += [k.new_empty(2, len(k), *q.shape[1:])] if q.shape[1] != k.shape[1] else []
        return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


class _Meter(OnMeta):
    """Counts the bytes of the storages that operations make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def saw(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        given = {id(one.untyped_storage()) for one in inputs}
        for tensor in outputs:
            if tensor.is_meta and id(storage := tensor.untyped_storage()) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
