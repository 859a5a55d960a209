"""Checks the GPUs, NVIDIA or AMD. PyTorch's ROCm builds answer to the same `torch.cuda` calls."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from ulysft.cluster.doctor.findings import Finding
from ulysft.errors import describe_error
from ulysft.runtime import no_gpu
from ulysft.units import GIB, format_size

_COPY_SIZE = 2**28
_COPY_REPEATS = 8
# This is about half of what a 16-lane PCIe 3 link carries.
_SLOW_COPY_GB_PER_SECOND = 6.0
# Our own context and the collectives' buffers may take this many bytes of a GPU, or this share if that is more.
_EXPECTED_USE = 4 * GIB
_EXPECTED_USE_SHARE = 0.1


@dataclass(frozen=True)
class GpuInfo:
    """What a rank has found out about its GPU."""

    index: int
    identity: str  # It is equal for two ranks only if they use the same physical GPU.
    name: str
    runtime: str  # The versions of CUDA and NCCL, or of ROCm and RCCL.
    total_memory: int
    free_memory: int
    has_bf16: bool
    unreachable: tuple[int, ...] = ()  # The node's other GPUs whose memory this one cannot address.
    matmul_problem: str | None = None

    @classmethod
    def read(cls, device: torch.device) -> Self:
        index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(index)
        nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
        if torch.version.hip:
            architecture = properties.gcnArchName.split(":")[0]
            runtime = f"ROCm {torch.version.hip}, RCCL {nccl}"
        else:
            architecture = f"sm_{properties.major}{properties.minor}"
            runtime = f"CUDA {torch.version.cuda}, NCCL {nccl}"
        free_memory, total_memory = torch.cuda.mem_get_info(index)
        others = [other for other in range(torch.cuda.device_count()) if other != index]
        return cls(
            index=index,
            identity=f"{properties.uuid} {getattr(properties, 'pci_bus_id', index)}",  # Some AMD GPUs have no UUID.
            name=f"{properties.name} ({architecture})",
            runtime=runtime,
            total_memory=total_memory,
            free_memory=free_memory,
            has_bf16=torch.cuda.is_bf16_supported(including_emulation=False),
            unreachable=tuple(other for other in others if not torch.cuda.can_device_access_peer(index, other)),
            matmul_problem=_try_matmul(device),
        )


def check_gpus(gpus: Sequence[GpuInfo], visible: int) -> Iterator[Finding]:
    """Check the GPUs of one node's ranks. `visible` is the number of GPUs that the node's lowest rank can see."""
    unreachable_pairs = []
    for gpu in gpus:
        yield from _check_gpu(gpu)
        unreachable_pairs += [f"{gpu.index}-{other}" for other in gpu.unreachable if gpu.index < other]
    if unreachable_pairs:
        pairs = ", ".join(unreachable_pairs)
        text = f"These pairs of GPUs have no peer-to-peer access, so their traffic passes through host memory: {pairs}."
        hint = (
            "Keep train.sequence_parallel as low as memory allows. "
            "`nvidia-smi topo -m` (on AMD, `rocm-smi --showtopo`) shows how the GPUs are connected."
        )
        yield Finding("GPU", "warn", text, hint)
    if len({gpu.identity for gpu in gpus}) < len(gpus):
        hint = "Start one rank for each GPU. Under SLURM, set --ntasks-per-node to the same number as --gpus-per-node."
        yield Finding("GPU", "fail", "Several ranks use the same GPU.", hint)
    if visible > len(gpus):
        hint = (
            f"To check every GPU and the links between them, run `torchrun --nproc-per-node {visible} -m ulysft "
            "doctor`."
        )
        yield Finding("GPU", "warn", f"The doctor checked only {len(gpus)} of this node's {visible} GPUs.", hint)


def _check_gpu(gpu: GpuInfo) -> Iterator[Finding]:
    label = f"GPU {gpu.index}, {gpu.name},"
    yield Finding("GPU", "ok", f"{label} has {format_size(gpu.total_memory)} of memory ({gpu.runtime}).")
    if gpu.matmul_problem:
        hint = (
            "Install a PyTorch build that supports this GPU's architecture, and a driver that is new enough for that "
            "build."
        )
        yield Finding("GPU", "fail", f"{label} cannot multiply matrices: {gpu.matmul_problem}", hint)
    if not gpu.has_bf16:
        hint = (
            "Use an NVIDIA Ampere or AMD MI200 GPU, or a newer one. "
            "In fp32, a run needs twice the memory and far more time."
        )
        yield Finding("GPU", "warn", f"{label} does not support bf16.", hint)
    used_memory = gpu.total_memory - gpu.free_memory
    if used_memory > max(_EXPECTED_USE, _EXPECTED_USE_SHARE * gpu.total_memory):
        hint = (
            "End the process that holds the GPU's memory, which is often a rank of a crashed run. "
            "`nvidia-smi` (on AMD, `rocm-smi`) lists the processes."
        )
        yield Finding("GPU", "warn", f"{label} has only {format_size(gpu.free_memory)} of free memory.", hint)


def explain_no_gpu(cuda: str | None, hip: str | None, root: Path = Path("/")) -> Iterator[Finding]:
    """Say why PyTorch sees no GPU, given the CUDA or HIP version that it was built for."""
    explanation = no_gpu.explain_no_gpu(cuda, hip, root)
    yield Finding("GPU", "fail" if explanation.is_broken else "warn", explanation.cause, explanation.hint)


def check_pinned_memory(device: torch.device) -> Iterator[Finding]:
    """Time copies between the GPU and pinned host memory, through which offloading moves every layer.

    All ranks copy at the same time here, as they do in a run.
    """
    if device.type != "cuda":
        yield Finding("pinned memory", "ok", "Pinned memory is not needed without a GPU.")
        return
    try:
        on_host = torch.empty(_COPY_SIZE, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        hint = (
            'Request more host memory for the job. Setting "pin_memory": false in the DeepSpeed config also works, '
            "but makes the steps slower."
        )
        text = f"Cannot pin {format_size(_COPY_SIZE)} of host memory: {describe_error(error)}"
        yield Finding("pinned memory", "fail", text, hint)
        return
    on_gpu = torch.zeros(_COPY_SIZE, dtype=torch.uint8, device=device)
    speeds = {"to_host": _copy_speed(on_gpu, on_host, device), "to_gpu": _copy_speed(on_host, on_gpu, device)}
    text = (
        f"GPU {device.index} reads host memory at {speeds['to_gpu']:.1f} GB/s, and writes to it at "
        f"{speeds['to_host']:.1f} GB/s."
    )
    if min(speeds.values()) < _SLOW_COPY_GB_PER_SECOND:
        hint = (
            "Check the width of the GPU's PCIe link, which `lspci -vv` shows as LnkSta. "
            "If the run fits in GPU memory, turn off offloading with --ds_config zero3_no_offload."
        )
        yield Finding("pinned memory", "warn", f"{text} Offloading will be slow.", hint, metrics=speeds)
    else:
        yield Finding("pinned memory", "ok", text, metrics=speeds)


def _copy_speed(source: torch.Tensor, target: torch.Tensor, device: torch.device) -> float:
    """Return the GB/s of copies from `source` to `target`, after one copy to warm up."""
    target.copy_(source)
    torch.cuda.synchronize(device)
    started = time.perf_counter()
    for _ in range(_COPY_REPEATS):
        target.copy_(source, non_blocking=True)
    torch.cuda.synchronize(device)
    seconds = time.perf_counter() - started
    return source.nbytes * _COPY_REPEATS / seconds / 1e9


def _try_matmul(device: torch.device) -> str | None:
    """Multiply two matrices on the GPU, and return what went wrong, if anything.

    A PyTorch that has no code for the GPU still finds it, and fails only at the first kernel.
    """
    matrix = torch.arange(64.0).reshape(8, 8)  # Small whole numbers are exact in TF32 too.
    try:
        on_gpu = matrix.to(device)
        is_correct = torch.equal((on_gpu @ on_gpu + 1).cpu(), matrix @ matrix + 1)
    except RuntimeError as error:
        return describe_error(error)
    return None if is_correct else "the result is wrong."
