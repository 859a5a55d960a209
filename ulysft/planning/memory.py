"""What a run needs of device and host memory, by part, and what to change when it does not fit."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from ulysft.config import Config
from ulysft.config.ds_json import DeepSpeedJson
from ulysft.data.corpus import Corpus
from ulysft.model.decoder import Parts
from ulysft.model.loading import empty_model
from ulysft.model.memory_config import Tuning
from ulysft.model.parity import with_layers
from ulysft.planning.trace import trace_step
from ulysft.pretrained import Pretrained
from ulysft.runtime.allocator import rounds_pinned_memory
from ulysft.steps import StepPlan
from ulysft.topology import widest_sequence_parallel
from ulysft.units import GIB, format_size

# Allowances, not measurements: the CUDA context with NCCL's and cuBLAS's buffers, and a rank's Python and libraries.
CONTEXT, PROCESS = 2 * GIB, 3 * GIB
# The share of a card's nominal memory that a run can count on, after the driver's part and fragmentation.
USABLE = 0.95

Change = tuple[str, dict[str, Any]]  # as it is typed, and as `Config.with_` takes it


@dataclass(frozen=True)
class Hardware:
    world_size: int
    ranks_per_node: int
    device_memory: int | None  # of one GPU; None for ranks that run on CPUs
    host_memory: int | None  # of one node; None if it is not known
    threads: int = 1
    started: bool = False  # the processes run already, and `host_memory` is what is left beside them

    @property
    def gpu(self) -> bool:
        return self.device_memory is not None


class Sizes(NamedTuple):
    """Parameter counts."""

    total: int
    trained: int
    layer: int
    layer_trained: int
    layer_quantized: int
    largest_matrix: int  # of a layer
    embedding: int
    embedding_trained: bool

    @classmethod
    def of(cls, config: Config, pretrained: Pretrained) -> Sizes:
        model = empty_model(config, with_layers(pretrained.text, pretrained.text.num_hidden_layers), torch.float32)
        parts = Parts.of(model)
        everything, layer = list(model.parameters()), list(parts.decoder.layers[-1].parameters())
        ends = [*parts.decoder.embed_tokens.parameters(), *([] if config.task == "reward" else parts.head.parameters())]
        frozen = [one for one in layer if one.dim() == 2 and not one.requires_grad]
        return cls(
            total=sum(one.numel() for one in everything),
            trained=sum(one.numel() for one in everything if one.requires_grad),
            layer=sum(one.numel() for one in layer),
            layer_trained=sum(one.numel() for one in layer if one.requires_grad),
            layer_quantized=sum(one.numel() for one in frozen) if config.model.load_in_4bit else 0,
            largest_matrix=max(one.numel() for one in layer),
            embedding=ends[0].numel(),
            embedding_trained=any(one.requires_grad for one in ends),
        )

    def layer_elements(self, dtype: torch.dtype) -> int:
        """As ZeRO counts them: 4-bit weights are packed into elements of `dtype`."""
        return self.layer - self.layer_quantized + self.layer_quantized // (2 * dtype.itemsize)


@dataclass(frozen=True)
class Footprint:
    hardware: Hardware
    tuning: Tuning
    device: dict[str, int]  # of one GPU; empty without GPUs
    host: dict[str, int]  # of one node

    @property
    def device_excess(self) -> int:
        return max(0, sum(self.device.values()) - int((self.hardware.device_memory or 0) * USABLE))

    @property
    def host_excess(self) -> int:
        memory = self.hardware.host_memory
        return 0 if memory is None else max(0, sum(self.host.values()) - memory)

    @property
    def fits(self) -> bool:
        return not self.device_excess and not self.host_excess

    def describe(self) -> str:
        hardware, parts = self.hardware, []
        if hardware.device_memory:
            parts.append(f"{format_size(sum(self.device.values()))} of {format_size(hardware.device_memory)} on a GPU")
        available = f" of {format_size(hardware.host_memory)}" if hardware.host_memory is not None else ""
        return ", ".join([*parts, f"{format_size(sum(self.host.values()))}{available} on the host"])


@dataclass(frozen=True)
class Job:
    """All that memory depends on."""

    config: Config
    pretrained: Pretrained
    hardware: Hardware
    seq_len: int
    sp: int
    dtype: torch.dtype
    supervised: float  # the share of a row's tokens that have labels

    def footprint(self, sizes: Sizes | None = None) -> Footprint:
        """`offload_activations=auto` offloads only where the device needs it."""
        config, hardware = self.config, self.hardware
        sizes = sizes or Sizes.of(config, self.pretrained)
        tuning = self.tuning()
        result = self._with(tuning, sizes)
        if result.device_excess and config.memory.offload_activations == "auto":
            result = self._with(replace(tuning, offload=hardware.gpu), sizes)
        return result

    def tuning(self) -> Tuning:
        hardware, tokens = self.hardware, self.seq_len * self.config.train.micro_batch_size
        return Tuning.choose(
            self.config.memory, self.pretrained, tokens=tokens, sp=self.sp, gpu=hardware.gpu, threads=hardware.threads
        )

    def remedy(self) -> tuple[list[str], Job] | None:
        """Settings that make it fit on this hardware, the exact ones before LoRA and 4 bits."""
        taken: list[Change] = []
        best = self.footprint()
        for change in self._changes():
            found = self._changed([*taken, change]).footprint()
            if (found.device_excess, found.host_excess) < (best.device_excess, best.host_excess):
                taken, best = [*taken, change], found
            if best.fits:
                for earlier in taken[:-1]:  # the last change may have made it needless
                    if self._changed(fewer := [one for one in taken if one is not earlier]).footprint().fits:
                        taken = fewer
                return [word for word, _ in taken], self._changed(taken)
        return None

    def _changed(self, changes: list[Change]) -> Job:
        job = self
        for _, sections in changes:
            sp = sections.get("train", {}).get("sequence_parallel", job.sp)
            job = replace(job, config=job.config.with_(**sections), sp=sp)
        return job

    def _changes(self) -> Iterator[Change]:
        config, world = self.config, self.hardware.world_size
        if config.train.micro_batch_size > 1:
            yield "train.micro_batch_size=1", {"train": {"micro_batch_size": 1}}
        widest = widest_sequence_parallel(world, self.pretrained.heads)
        for sp in sorted({n for n in (self.hardware.ranks_per_node, widest) if self.sp < n <= widest}):
            yield f"train.sequence_parallel={sp}", {"train": {"sequence_parallel": sp}}
        yield "memory.offload_activations=auto", {"memory": {"offload_activations": "auto"}}
        for name in ("zero3_ulysses", "zero3_no_offload"):
            yield f"ds_config={name}", {"ds_config": name}
        yield f"memory.head_groups={self.pretrained.heads}", {"memory": {"head_groups": self.pretrained.heads}}
        yield "memory.keep_attention=false", {"memory": {"keep_attention": False}}
        if config.model.init == "pretrained":
            if not config.lora.r:
                yield "lora.r=16", {"lora": {"r": 16}}
            yield "model.load_in_4bit=true", {"model": {"load_in_4bit": True}}

    def _with(self, tuning: Tuning, sizes: Sizes) -> Footprint:
        config, hardware = self.config, self.hardware
        zero, size, world = DeepSpeedJson.read(config.ds_config), self.dtype.itemsize, hardware.world_size
        tokens = self.seq_len * config.train.micro_batch_size
        step = trace_step(
            config,
            self.pretrained,
            tuning,
            tokens=tokens,
            supervised=self.supervised,
            sp=self.sp,
            dtype=self.dtype,
            gpu=hardware.gpu,
        )

        quantized = sizes.layer_quantized * self.pretrained.text.num_hidden_layers
        weights = (sizes.total - quantized) * size + quantized // 2
        # ZeRO-3 holds the layer that runs and the next unit, and runs further ahead if the JSON lets it.
        layer, live = sizes.layer_elements(self.dtype), zero.get("zero_optimization.stage3_max_live_parameters") or 0
        gathered = max((layer + max(layer, sizes.embedding)) * size, min(int(live) * size, weights))
        bucket = zero.get("zero_optimization.reduce_bucket_size") or self.pretrained.text.hidden_size**2
        # A gradient is reduced in float32, from a flattened copy.
        in_layer = sizes.layer_trained * 4 + int(bucket) * size + (gathered if zero.stage == 3 else 0)
        in_layer += sizes.largest_matrix * size if quantized else 0
        at_ends = sizes.embedding * ((size if zero.stage == 3 else 0) + (size + 8 if sizes.embedding_trained else 0))

        device: dict[str, int] = {}
        host: dict[str, int] = {}
        (host if zero.offloads_parameters else device)["weights"] = weights // (world if zero.stage == 3 else 1)
        if quantized:
            device["4-bit scales"] = quantized // 60  # a byte for each 64 weights, and their own scales
        optimizer = host if zero.offloads_optimizer else device
        optimizer["gradients"] = sizes.trained * (8 if zero.offloads_optimizer else 4) // world
        optimizer["master weights"] = sizes.trained * 4 // world
        optimizer["Adam's moments"] = sizes.trained * 8 // world
        if hardware.gpu and host and rounds_pinned_memory():
            host["pinned buffers' slack"] = sum(host.values()) // 3  # an allowance
        (host if tuning.offload else device)["kept activations"] = step.kept
        device["working activations"] = step.working
        device["ZeRO's buffers"] = max(in_layer, at_ends - (0 if hardware.gpu else step.working))
        if hardware.gpu:
            device["CUDA context"] = CONTEXT
        else:
            host, device = host | device, {}
        if not hardware.started:
            host["processes"] = PROCESS
        return Footprint(hardware, tuning, device, {part: n * hardware.ranks_per_node for part, n in host.items()})


def supervised_share(config: Config, corpus: Corpus | None, plan: StepPlan | None) -> float:
    """As in the first step, where there is a store to look in. Otherwise everything, or a short answer."""
    if corpus and plan and not config.data.streaming and not corpus.eval_only:
        first = next(corpus.steps("train", plan, None)).info(config.task)
        return first.supervised_tokens / first.tokens
    return 1.0 if config.task == "pretrain" or (config.task == "sft" and config.data.marker is None) else 1 / 256


def choose_dtype(config: Config, device: torch.device) -> torch.dtype:
    native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return {"auto": torch.bfloat16 if native else torch.float32, "bf16": torch.bfloat16}.get(
        config.train.precision, torch.float32
    )


def explain_out_of_memory(config: Config, heads: int, plan: StepPlan, tuning: Tuning, device: torch.device) -> str:
    """The settings that are left to try, the cheapest first."""
    zero, gpu = DeepSpeedJson.read(config.ds_config), device.type == "cuda"
    widest = widest_sequence_parallel(plan.world_size, heads)
    options = {
        "train.micro_batch_size=1": plan.micro_batch_size > 1,
        f"train.sequence_parallel={widest}": widest > plan.sequence_parallel,
        "memory.offload_activations=true": gpu and not tuning.offload,
        "ds_config=zero3_ulysses": gpu and not zero.offloads_parameters,
        f"memory.head_groups={tuning.head_groups * 2}": True,
        f"memory.tile={max(1, tuning.tile // 4)}": True,
        "memory.keep_attention=false": tuning.keep_attention and not (gpu and tuning.offload),
    }
    return (
        f"Out of {'GPU' if gpu else 'host'} memory. Try, in this order: "
        f"{', '.join(word for word, applies in options.items() if applies)}, or a shorter data.seq_len. "
        "`ulysft plan` shows what takes the room."
    )
