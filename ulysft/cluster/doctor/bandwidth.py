"""Bus bandwidth of the collectives, as nccl-tests defines it: comparable between rank counts, and with a link's."""

import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from ulysft.cluster.doctor.findings import Finding
from ulysft.units import format_size

_REPEATS = 5
# Below these GB/s, GPUs in a node are on no NVLink or xGMI, and nodes are on plain TCP.
_SLOW = {"in a node": 30.0, "across nodes": 3.0}
_HINTS = {
    "in a node": "Unset NCCL_P2P_DISABLE and NCCL_SHM_DISABLE, and see `nvidia-smi topo -m` or `rocm-smi --showtopo`. "
    "On PCIe alone this is normal: keep train.sequence_parallel as low as memory allows.",
    "across nodes": "Run again with NCCL_DEBUG=INFO: NET/Socket means TCP. Set NCCL_IB_HCA, or NCCL_SOCKET_IFNAME, to "
    "the fast network. On a slow one, raise data.seq_len or use LoRA, so that each exchange carries more work.",
}


def measure(scope: str, group: dist.ProcessGroup | None, device: torch.device, size: int) -> Iterator[Finding]:
    """All ranks of `group` call this. Each sends `size` bytes, whose arrival is checked, and gets the same findings."""
    rank, ranks = dist.get_rank(group), dist.get_world_size(group)
    piece = max(1, size // 4 // ranks)
    numbers = torch.arange(ranks, dtype=torch.float32, device=device)[:, None]
    sent = (rank * ranks + numbers).expand(ranks, piece).contiguous()  # row r is for rank r
    received = torch.empty_like(sent)

    dist.all_to_all_single(received, sent, group=group)
    exchanged = bool((received == numbers * ranks + rank).all())
    received.fill_(rank + 1)
    dist.all_reduce(received, group=group)
    summed = bool((received == ranks * (ranks + 1) // 2).all())
    received.zero_()  # summed again and again, anything else would overflow

    collectives = [
        ("all-reduce", summed, 2 * (ranks - 1) / ranks, lambda: dist.all_reduce(received, group=group)),
        ("all-to-all", exchanged, (ranks - 1) / ranks, lambda: dist.all_to_all_single(received, sent, group=group)),
    ]
    for name, right, share_on_the_bus, call in collectives:
        worst = torch.tensor([float(not right), *(_seconds(call, device) for _ in range(_REPEATS))], device=device)
        dist.all_reduce(worst, dist.ReduceOp.MAX, group=group)
        seconds = worst[1:].median().item()
        speed = sent.nbytes * share_on_the_bus / seconds / 1e9
        text = f"{speed:.2f} GB/s {scope}, on {ranks} ranks, at {format_size(sent.nbytes)} each."
        figures = {"bus_gb_per_s": speed, "ranks": ranks, "bytes": sent.nbytes, "seconds": seconds}
        if worst[0]:
            hint = "Do not train here. Try NCCL_P2P_DISABLE=1: if that cures it, turn PCIe ACS off, or set iommu=pt."
            yield Finding(name, "fail", f"Wrong values arrived {scope}.", hint)
        # A small message measures latency, not the link.
        elif device.type == "cuda" and speed < _SLOW[scope] and sent.nbytes >= 2**25:
            yield Finding(name, "warn", f"Only {text}", _HINTS[scope], figures=figures)
        else:
            yield Finding(name, "ok", text, figures=figures)


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    def settle() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = settle()
    call()
    return settle() - started
