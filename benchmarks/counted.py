"""The parts that run nothing: they count, at Llama-3.1-8B's true size, on tensors that hold no data."""

import tempfile
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.checks import measure
from benchmarks.parts import Bench, Result
from benchmarks.workload import LLAMA_8B, Shape, model_config
from ulysft import load_config
from ulysft.batch import Segment
from ulysft.mixers.all_to_all import SequenceParallelGroup
from ulysft.mixers.attention.calls import KernelCall
from ulysft.mixers.attention.torch_kernels import CpuKernel
from ulysft.mixers.attention.ulysses import AttentionShape
from ulysft.mixers.registry import mixer_for
from ulysft.model.memory_config import MemoryConfig
from ulysft.model.tracing.meta_device import MetaDeviceMode
from ulysft.planning.duration import step_duration
from ulysft.planning.footprint import Hardware
from ulysft.planning.gpu_specs import GPU_SPECS
from ulysft.planning.memory import MemoryModel
from ulysft.planning.plan import longest_row
from ulysft.planning.trace import StepShape, build_meta_model
from ulysft.planning.work import Work
from ulysft.pretrained.model_config import Pretrained
from ulysft.units import GIB

QWEN3_8B = replace(LLAMA_8B, kind="qwen3", mlp=12_288, layers=36, vocabulary=151_936)
LENGTH = 131_072
SHORT_ANSWER = 1 / 256
_PRODUCTS = ("mm", "addmm", "addmm_", "bmm")
_NOTHING_MOVED = ("empty", "empty_like", "new_empty", "_unsafe_view")


def host(bench: Bench) -> Result:
    """The plan's host memory, on a host of just the target's size, and at its least."""
    cases = {"LoRA, 1M tokens on one GPU": (1, 128, {"lora.r": 16}), "full tuning, 8M on eight": (8, 1024, {})}
    measures = []
    for name, (gpus, target, settings) in cases.items():
        hardware = Hardware(gpus, gpus, 80 * GIB, target * GIB)
        for asked in ("auto", True):
            model = _planned(bench, LLAMA_8B, hardware, gpus * 2**20, settings | {"memory.recompute_layers": asked})
            footprint = model.footprint()
            size = torch.inf if footprint.device_excess else sum(footprint.host.values()) / GIB
            title = f"simulated host GiB, {name}, {str(asked).lower()}"
            measures.append(measure(title, size, "at most", target, recomputed=footprint.memory.recompute))
    return {"measures": measures}


def published(bench: Bench) -> Result:
    """The plan for others' runs on H100s. Theirs recompute attention, and so does the timed one here."""
    rates, measures = GPU_SPECS["h100"].rates(bf16=True), []
    model = _planned(bench, QWEN3_8B, Hardware(8, 8, 80 * GIB, None), 2**20, {"memory.keep_attention": False})
    footprint, work = model.footprint(), Work(1, 2**20, 2**39, 2**20, 2**20, 2**20)
    seconds, size = step_duration(model, footprint.memory, work, rates).step, sum(footprint.device.values()) / GIB
    for what, value in (("estimated seconds a step", seconds), ("simulated GiB on a GPU", size)):
        measures.append(measure(f"{what}, Qwen3-8B, 1M tokens on eight", value, "at most", None))
    for gpus in (1, 8):
        model = _planned(bench, LLAMA_8B, Hardware(gpus, gpus, 80 * GIB, 1900 * 10**9), 2**20, {})
        name = f"simulated longest row, millions, Llama-8B on {gpus} with 1.9 TB"
        measures.append(measure(name, longest_row(model)[0] / 1e6, "at least", None))
    return {"measures": measures}


def balance(bench: Bench) -> Result:
    """The pairs in each rank's kernel calls, for one document."""
    measures, segments, meta = [], [Segment(0, LENGTH)], torch.device("meta")
    for heads, kv_heads, sp in ((9, 3, 2), (28, 4, 8), (8, 2, 32)):
        shape, pairs = AttentionShape(heads, kv_heads, 128, 128, None), []
        for rank in range(sp):
            mixer = mixer_for(shape, CpuKernel(), SequenceParallelGroup(sp, rank), MemoryConfig(1, 1), meta)
            plan: Any = mixer.plan_micro_batch(segments, LENGTH // sp)
            groups = [groups_by_rank[rank] for groups_by_rank in plan.rounds]
            pairs.append(sum(len(group.q) * sum(map(_pairs, plan.calls_of(group))) for group in groups))
        name = f"busiest rank's attention over the mean, {heads} heads on {sp}"
        measures.append(measure(name, max(pairs) / (heads * LENGTH * (LENGTH + 1) / 2 / sp), "at most", 1.03))
    return {"measures": measures}


def traffic(bench: Bench) -> Result:
    """That of a layer is the difference between models of three layers and of two."""

    def moved(settings: dict[str, Any], layers: int, fuse: bool) -> int:
        hardware, settings = Hardware(8, 8, 80 * GIB, None), settings | {"memory.fuse": fuse}
        model = _planned(bench, replace(LLAMA_8B, layers=layers), hardware, LENGTH, settings)
        step = StepShape(LENGTH, SHORT_ANSWER, 8, torch.bfloat16, True)
        long = build_meta_model(model.config, model.pretrained, model.memory_config(), step, range(layers))
        with _Traffic() as counter:
            long(batch=long.batch(merges=False), scale=1.0)[0].backward()
        return counter.bytes

    measures = []
    for name, settings in {"full tuning": {}, "LoRA": {"lora.r": 16}}.items():
        fused, plain = ((moved(settings, 3, fuse) - moved(settings, 2, fuse)) / 1e9 for fuse in (True, False))
        measures.append(measure(f"GB outside products and attention, a layer, {name}, unfused", plain, "at most", None))
        measures.append(measure("the same, fused", fused, "at most", round(plain / 2, 1)))
    return {"measures": measures}


class _Traffic(MetaDeviceMode):
    """Each operation reads its inputs and writes its outputs, once. A compiled function is one operation."""

    bytes = 0

    def on_operation(self, function: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        name = function.__name__.partition(".")[0]
        if name in ("addmm", "addmm_"):  # what it adds to is read and written
            self.bytes += 2 * outputs[0].nbytes
        if getattr(function, "is_view", False) or name in (*_PRODUCTS, *_NOTHING_MOVED):
            return
        only_shaped = name in ("copy_", "zero_", "fill_", "zeros_like", "full_like", "new_zeros", "index_copy_")
        self.bytes += sum(map(_distinct_bytes, [*inputs[only_shaped:], *outputs]))


def _distinct_bytes(tensor: Tensor) -> int:
    """An expanded tensor is read once."""
    sizes = (size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return tensor.is_meta * tensor.itemsize * torch.Size(sizes).numel()


def _pairs(call: KernelCall) -> int:
    return call.max_seqlen_q * (call.max_seqlen_k + 1) // 2 if call.causal else call.max_seqlen_q * call.max_seqlen_k


def _planned(bench: Bench, shape: Shape, hardware: Hardware, seq_len: int, settings: dict[str, Any]) -> MemoryModel:
    model_config(shape, seq_len).save_pretrained(folder := tempfile.mkdtemp(dir=bench.scratch))
    config = load_config(None, settings | {"model.name": folder, "memory.keep_activations": False}, "zero3_ulysses")
    return MemoryModel.of(config, Pretrained.read(config.model), hardware, seq_len, SHORT_ANSWER)


PARTS = {"host": host, "published": published, "balance": balance, "traffic": traffic}
