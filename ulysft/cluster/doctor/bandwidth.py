"""Checks that the collectives deliver the right values, and measures their bus bandwidth.

Bus bandwidth is defined as in nccl-tests. It can be compared between numbers of ranks, and with the speed of a link.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Literal, NamedTuple

import torch
import torch.distributed as dist

from ulysft.cluster.doctor.findings import Finding
from ulysft.units import format_size

Scope = Literal["in a node", "across nodes"]

_REPEATS = 5
# A message with fewer bytes than this measures the latency, and not the link.
_MIN_JUDGED_SIZE = 2**25
# Below these speeds, the GPUs in a node have no NVLink or xGMI, and the nodes are on plain TCP.
_SLOW_GB_PER_SECOND = {"in a node": 30.0, "across nodes": 3.0}
_HINTS = {
    "in a node": (
        "Make sure that NCCL_P2P_DISABLE and NCCL_SHM_DISABLE are not set. If `nvidia-smi topo -m` (on AMD, "
        "`rocm-smi --showtopo`) shows only PCIe links, this speed is normal, and train.sequence_parallel should be "
        "as low as memory allows."
    ),
    "across nodes": (
        "Set NCCL_IB_HCA or NCCL_SOCKET_IFNAME to the cluster's fast network. To see which network NCCL uses, run "
        "the doctor with NCCL_DEBUG=INFO: NET/Socket in the log means plain TCP. If there is no faster network, "
        "raise data.seq_len or use LoRA, so that less of each step is spent communicating."
    ),
}


class _Collective(NamedTuple):
    name: str
    run: Callable[[], object]
    is_correct: bool  # Whether it has delivered the right values to this rank.
    bus_factor: float  # The bytes that cross the bus for each byte of the message.


def check_collectives(scope: Scope, group: dist.ProcessGroup | None, device: torch.device, size: int) -> list[Finding]:
    """Check an all-reduce and an all-to-all of `size` bytes. All ranks of `group` call this, and get equal findings."""
    rank, group_size = dist.get_rank(group), dist.get_world_size(group)
    row_length = max(1, size // torch.float32.itemsize // group_size)
    # Row r goes to rank r. Its values name both the sender and the receiver.
    peer_ranks = torch.arange(group_size, dtype=torch.float32, device=device)[:, None]
    sent = (rank * group_size + peer_ranks).expand(group_size, row_length).contiguous()
    received = torch.empty_like(sent)
    all_to_all = partial(dist.all_to_all_single, received, sent, group=group)
    all_reduce = partial(dist.all_reduce, received, group=group)

    all_to_all()
    all_to_all_is_correct = bool((received == peer_ranks * group_size + rank).all())
    received.fill_(rank + 1)
    all_reduce()
    all_reduce_is_correct = bool((received == group_size * (group_size + 1) // 2).all())
    received.zero_()  # The timing sums these again and again, so any other value would overflow.

    remote_share = (group_size - 1) / group_size
    collectives = [
        _Collective("all-reduce", all_reduce, all_reduce_is_correct, 2 * remote_share),
        _Collective("all-to-all", all_to_all, all_to_all_is_correct, remote_share),
    ]
    return [_time_and_judge(collective, scope, group, device, sent.nbytes) for collective in collectives]


def _time_and_judge(
    collective: _Collective, scope: Scope, group: dist.ProcessGroup | None, device: torch.device, size: int
) -> Finding:
    """Time a collective of `size` bytes. Each repeat counts as long as on its slowest rank, and the median is taken."""
    timings = [_time_call(collective.run, device) for _ in range(_REPEATS)]
    worst = torch.tensor([float(not collective.is_correct), *timings], device=device)
    dist.all_reduce(worst, dist.ReduceOp.MAX, group=group)
    is_wrong_anywhere, slowest_timings = worst[0], worst[1:]
    if is_wrong_anywhere:
        hint = (
            "Do not train here until this is fixed. Run the doctor again with NCCL_P2P_DISABLE=1. "
            "If the check then passes, turn off PCIe ACS, or boot the node with iommu=pt."
        )
        return Finding(collective.name, "fail", f"The {collective.name} {scope} delivered wrong values.", hint)

    group_size = dist.get_world_size(group)
    seconds = slowest_timings.median().item()
    speed = size * collective.bus_factor / seconds / 1e9
    text = f"The bus bandwidth {scope} is {speed:.2f} GB/s, with {group_size} ranks sending {format_size(size)} each."
    measured = {"bus_gb_per_s": speed, "ranks": group_size, "bytes": size, "seconds": seconds}
    if device.type == "cuda" and speed < _SLOW_GB_PER_SECOND[scope] and size >= _MIN_JUDGED_SIZE:
        text += f" A fast link reaches at least {_SLOW_GB_PER_SECOND[scope]:g} GB/s."
        return Finding(collective.name, "warn", text, _HINTS[scope], metrics=measured)
    return Finding(collective.name, "ok", text, metrics=measured)


def _time_call(call: Callable[[], object], device: torch.device) -> float:
    started = _clock_when_idle(device)
    call()
    return _clock_when_idle(device) - started


def _clock_when_idle(device: torch.device) -> float:
    """Wait until the device has done its work, and return the time."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()
