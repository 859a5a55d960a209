"""Measures a step's activation memory at true size, by running the real layers over tensors that hold no data."""

import re
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ulysft.attention.calls import Call, Kernel
from ulysft.attention.exchange import Peers
from ulysft.attention.scan import ScanShape
from ulysft.attention.traced_scan import TracedRule, TracedScan
from ulysft.batch import Segment
from ulysft.config import Config
from ulysft.model.anatomy import keep_layers
from ulysft.model.decoder import LongModel
from ulysft.model.loading import anatomy_of, model_config
from ulysft.model.lora import add_lora
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.meta import OnMeta
from ulysft.model.mixers import Kernels, ScanOnRank
from ulysft.model.parity import made_up_batch
from ulysft.model.parts import Parts
from ulysft.model.skeleton import skeleton
from ulysft.pretrained import Pretrained
from ulysft.tasks import TASKS


class StepShape(NamedTuple):
    tokens: int  # of a micro-batch, taken to be one document
    supervised: float  # the share of them that have labels
    sp: int
    dtype: torch.dtype
    gpu: bool


class Activations(NamedTuple):
    """Bytes on the fullest rank."""

    kept: int  # for the backward pass: on the host if offloaded, else on the device
    working: int  # on the device at the peak, beside `kept`, with the kernel's workspace and a layer's gradients


def trace_step(config: Config, pretrained: Pretrained, memory: MemoryConfig, step: StepShape) -> Activations:
    tokens, supervised, sp, dtype, gpu = step
    anatomy, task = anatomy_of(config, pretrained), TASKS[config.task].configured(config)
    traced = anatomy.sample  # each further layer adds only what it keeps
    if config.lora.r:  # it may name layers that are not traced
        adapted = config.lora.target_modules if _names_kinds(config.lora.target_modules) else "all-linear"
        saved = [re.sub(r".*\b\d+\.", "", name) for name in config.lora.modules_to_save]
        config = config.with_(lora={"target_modules": adapted, "modules_to_save": saved})
    model = skeleton(model_config(config, pretrained), dtype, task.head)
    keep_layers(Parts.of(model), anatomy, traced)
    with torch.device("meta"):
        model = add_lora(model, config, dtype).train()
    width = -(-tokens // sp)
    answer = max(1, min(width * sp - 1, round(tokens * supervised)))
    # Rank 0 has the most heads. It is given the most targets as well, and a second block makes attention merge.
    segments = [Segment(0, width * sp)] if width * sp < 2 else [Segment(0, width * sp - 1), Segment(width * sp - 1, 1)]
    targets = torch.arange(answer) + max(0, width - 1 - answer)
    batch = made_up_batch(torch.zeros(width, dtype=torch.int64), segments, targets)

    kernels: Kernels = {
        one: (TracedRule if isinstance(one, ScanShape) else _KernelMemory)(gpu) for one in anatomy.mixers
    }
    long = _FewTiles(model, anatomy, task, kernels, Peers(sp), memory, torch.device("meta"), traced)
    for mixer in long.mixers.values():
        if isinstance(mixer, ScanOnRank):
            mixer.scan = TracedScan
    long.reserve(width)
    for parameter in model.parameters():
        if parameter.requires_grad:  # ZeRO takes each gradient away as it comes
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    with _Meter() as meter, torch.enable_grad():
        long(batch=batch, weight=1.0)[0].backward()
    # The last layer keeps attention only at the targets, but the arena has room for all.
    kept = [long.kept_bytes(index, width) for index in range(len(anatomy.layers))]
    return Activations(sum(kept), meter.peak - (0 if memory.offload else sum(kept[index] for index in traced)))


def _names_kinds(targets: str | list[str]) -> bool:
    return all(name.replace("-", "").isidentifier() for name in ([targets] if isinstance(targets, str) else targets))


class _FewTiles(LongModel):
    """Each tile needs what the one before it did, so two of them show the peak."""

    def cut(self, tile: int, tokens: int) -> list[slice]:
        """The last two, where the targets are."""
        return [slice(max(0, stop - tile), stop) for stop in (tokens - tile, tokens) if stop > 0]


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
