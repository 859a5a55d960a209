"""This rank's GPU, NVIDIA or AMD: PyTorch's ROCm builds answer to the same `torch.cuda` calls."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ulysft.cluster.doctor.findings import Finding
from ulysft.errors import brief
from ulysft.runtime import no_gpu
from ulysft.units import GIB, format_size

# About half of what a 16-lane PCIe 3 link carries, in GB/s.
_SLOW_COPY = 6.0


@dataclass(frozen=True)
class Card:
    index: int
    identity: str
    name: str
    runtime: str
    total: int
    free: int
    bf16: bool
    unreachable: tuple[int, ...] = ()  # the node's other GPUs whose memory this one cannot address
    problem: str | None = None

    @classmethod
    def read(cls, device: torch.device) -> "Card":
        index = torch.cuda.current_device() if device.index is None else device.index
        properties = torch.cuda.get_device_properties(index)
        library = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "missing"
        if torch.version.hip:
            architecture, runtime = properties.gcnArchName.split(":")[0], f"ROCm {torch.version.hip}, RCCL {library}"
        else:
            architecture = f"sm_{properties.major}{properties.minor}"
            runtime = f"CUDA {torch.version.cuda}, NCCL {library}"
        free, total = torch.cuda.mem_get_info(index)
        others = [other for other in range(torch.cuda.device_count()) if other != index]
        return cls(
            index=index,
            identity=f"{properties.uuid} {getattr(properties, 'pci_bus_id', index)}",  # some AMD cards have no UUID
            name=f"{properties.name} ({architecture})",
            runtime=runtime,
            total=total,
            free=free,
            bf16=torch.cuda.is_bf16_supported(including_emulation=False),
            unreachable=tuple(other for other in others if not torch.cuda.can_device_access_peer(index, other)),
            problem=_multiply_on(device),
        )


def check_cards(cards: Sequence[Card], visible: int) -> Iterator[Finding]:
    """`cards` are those of one node's ranks, of which the first sees `visible`."""
    for card in cards:
        who = f"GPU {card.index}, {card.name},"
        yield Finding("GPU", "ok", f"{who} {format_size(card.total)}; {card.runtime}.")
        if card.problem:
            hint = "Install a PyTorch that is built for this architecture, and a driver that is new enough for it."
            yield Finding("GPU", "fail", f"{who} cannot multiply matrices: {card.problem}", hint)
        if not card.bf16:
            hint = "Use an Ampere or MI200 card or later. In fp32, a run needs twice the memory and far more time."
            yield Finding("GPU", "warn", f"{who} has no bf16.", hint)
        # Our own context and the collectives' buffers are in the figure too.
        if card.total - card.free > max(4 * GIB, card.total / 10):
            hint = "End the process that holds it (nvidia-smi or rocm-smi names it): often a rank of a crashed run."
            yield Finding("GPU", "warn", f"{who} has only {format_size(card.free)} free.", hint)
    if cut_off := [f"{card.index}-{other}" for card in cards for other in card.unreachable if card.index < other]:
        text = f"These pairs have no peer-to-peer access, and exchange through host memory: {', '.join(cut_off)}."
        hint = "See `nvidia-smi topo -m` or `rocm-smi --showtopo`, and keep train.sequence_parallel low."
        yield Finding("GPU", "warn", text, hint)
    if len({card.identity for card in cards}) < len(cards):
        hint = "Start one rank for each GPU: under SLURM, --ntasks-per-node equal to --gpus-per-node."
        yield Finding("GPU", "fail", "Several ranks use the same GPU.", hint)
    if visible > len(cards):
        hint = f"To check them all, and their links: torchrun --nproc-per-node {visible} -m ulysft doctor"
        yield Finding("GPU", "warn", f"Only {len(cards)} of this node's {visible} GPUs were checked.", hint)


def explain_no_gpu(cuda: str | None, hip: str | None, root: Path = Path("/")) -> Iterator[Finding]:
    found = no_gpu.explain_no_gpu(cuda, hip, root)
    yield Finding("GPU", "fail" if found.broken else "warn", found.cause, found.hint)


def check_pinned_memory(device: torch.device) -> Iterator[Finding]:
    """Offloading moves every layer through pinned memory. All ranks copy at once here, as they do in a run."""
    if device.type != "cuda":
        yield Finding("pinned memory", "ok", "None is needed without a GPU.")
        return
    size, repeats = 2**28, 8
    try:
        host = torch.empty(size, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        hint = 'Give the job more memory, or set "pin_memory": false in the DeepSpeed JSON, at slower steps.'
        yield Finding("pinned memory", "fail", f"Cannot pin {format_size(size)}: {brief(error)}", hint)
        return
    card, speeds = torch.zeros(size, dtype=torch.uint8, device=device), {}
    for name, source, target in (("to_host", card, host), ("to_gpu", host, card)):
        target.copy_(source)
        torch.cuda.synchronize(device)
        started = time.perf_counter()
        for _ in range(repeats):
            target.copy_(source, non_blocking=True)
        torch.cuda.synchronize(device)
        speeds[name] = size * repeats / (time.perf_counter() - started) / 1e9
    text = f"GPU {device.index}: {speeds['to_gpu']:.1f} GB/s from the host, {speeds['to_host']:.1f} GB/s to it."
    if min(speeds.values()) < _SLOW_COPY:
        hint = "Check the PCIe link's width (`lspci -vv`, LnkSta). If memory allows, use --ds_config zero3_no_offload."
        yield Finding("pinned memory", "warn", f"{text} Offloading will be slow.", hint, figures=speeds)
    else:
        yield Finding("pinned memory", "ok", text, figures=speeds)


def _multiply_on(device: torch.device) -> str | None:
    """A PyTorch without code for the card finds it, and fails only at the first kernel."""
    matrix = torch.arange(64.0).reshape(8, 8)  # small whole numbers: exact in TF32 too
    try:
        there = matrix.to(device)
        right = torch.equal((there @ there + 1).cpu(), matrix @ matrix + 1)
    except RuntimeError as error:
        return brief(error)
    return None if right else "the result is wrong."
