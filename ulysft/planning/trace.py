"""Measures a step's activation memory at true size, by running the real layers over tensors that hold no data."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ulysft.attention.calls import Call, Kernel
from ulysft.attention.exchange import Peers
from ulysft.batch import Segment
from ulysft.config import Config
from ulysft.model.decoder import LongModel
from ulysft.model.loading import empty_model
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.parity import made_up_batch, with_layers
from ulysft.pretrained import Pretrained, global_rope
from ulysft.tasks import TASKS

# A first, a middle and a last layer. Each further one adds only what it keeps.
_LAYERS = 3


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
    layers = pretrained.text.num_hidden_layers
    traced = min(layers, _LAYERS)
    if config.lora.r and not _names_kinds(config.lora.target_modules):
        config = config.with_(lora={"target_modules": "all-linear"})  # it may name layers that are not traced
    text = with_layers(pretrained.text, traced)
    global_rope(text)["rope_type"] = "default"  # the tables are as large; some scalings read the positions' values
    model = empty_model(config, text, dtype)
    width = -(-tokens // sp)
    answer = max(1, min(width * sp - 1, round(tokens * supervised)))
    # Rank 0 has the most heads. It is given the most targets as well, and a second block makes attention merge.
    segments = [Segment(0, width * sp)] if width * sp < 2 else [Segment(0, width * sp - 1), Segment(width * sp - 1, 1)]
    targets = torch.arange(answer) + max(0, width - 1 - answer)
    batch = made_up_batch(torch.zeros(width, dtype=torch.int64), segments, targets)

    long = _FewTiles(model, TASKS[config.task], _KernelMemory(gpu), Peers(sp), memory, torch.device("meta"))
    long.reserve(width)
    for parameter in model.parameters():
        if parameter.requires_grad:  # ZeRO takes each gradient away as it comes
            parameter.register_post_accumulate_grad_hook(lambda done: setattr(done, "grad", None))
    with _Meter() as meter, torch.enable_grad():
        long(batch=batch, weight=1.0)[0].backward()
    each = long.kept_per_layer(width)
    # The last layer keeps attention only at the targets, but the arena has room for all.
    return Activations(kept=each * layers, working=meter.peak - (0 if memory.offload else each * traced))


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


class _Meter(TorchDispatchMode):
    """Counts the bytes of the storages that operations make, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        given = {id(one.untyped_storage()) for one in tree_leaves((args, kwargs)) if isinstance(one, Tensor)}
        for tensor in tree_leaves(result):
            if isinstance(tensor, Tensor) and tensor.is_meta and id(storage := tensor.untyped_storage()) not in given:
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)
