"""The node's memory, cores and kernel settings. `root` is where /proc, /sys and /dev are found."""

import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from ulysft.cluster.doctor.findings import Finding
from ulysft.runtime.host import available_memory
from ulysft.units import GIB, format_size

# The libraries and the GPU's runtime take about half of this in each rank, before any model is loaded.
_LEAST_MEMORY_PER_RANK = 4 * GIB
_LEAST_CORES_PER_GPU = 4


def check_host_memory(ranks_here: int) -> Iterator[Finding]:
    node, usable = psutil.virtual_memory(), available_memory()
    text = f"{format_size(usable)} of {format_size(node.total)} is free for this job."
    figures = {"available": float(usable), "total": float(node.total)}
    limited = usable < node.available / 2
    if limited:
        text += " A cgroup withholds the rest."
    if usable < ranks_here * _LEAST_MEMORY_PER_RANK:
        hint = "Raise the job's limit (sbatch --mem, docker --memory)." if limited else "End other jobs on this node."
        text += f" That is under {format_size(_LEAST_MEMORY_PER_RANK)} for each rank."
        yield Finding("host memory", "warn", text, f"{hint} `ulysft plan` says what a run needs.", figures=figures)
    else:
        yield Finding("host memory", "ok", text, figures=figures)


def check_shared_memory(gpus_here: int, root: Path = Path("/")) -> Iterator[Finding]:
    if not (root / "dev/shm").is_dir():
        return
    free = shutil.disk_usage(root / "dev/shm").free
    text = f"/dev/shm has {format_size(free)} free."
    if gpus_here > 1 and free < GIB:
        hint = "Start the container with --shm-size=8g or --ipc=host; on Kubernetes, mount a memory emptyDir there."
        yield Finding("shared memory", "warn", f"{text} NCCL's buffers between a node's GPUs can fill it.", hint)
    else:
        yield Finding("shared memory", "ok", text)


def check_lock_limit(has_rdma: bool) -> Iterator[Finding]:
    """The GPU's driver pins memory outside this limit. RDMA and DeepSpeed's native pinning are held to it."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if limit == resource.RLIM_INFINITY:
        yield Finding("locked memory", "ok", "`ulimit -l` is unlimited.")
        return
    text = f"`ulimit -l` is {format_size(limit)}"
    native = os.environ.get("DS_PIN_MEMORY_BACKEND", "").strip().lower() == "native"
    if has_rdma or native:
        hint = (
            "Make it unlimited: memlock in /etc/security/limits.conf, docker --ulimit memlock=-1, "
            "or sbatch --propagate=NONE if it comes from the login node."
        )
        user = "DS_PIN_MEMORY_BACKEND=native" if native else "InfiniBand or RoCE"
        yield Finding("locked memory", "warn", f"{text}, and {user} cannot lock more than that.", hint)
    else:
        yield Finding("locked memory", "ok", f"{text}, which only InfiniBand and RoCE would mind.")


def check_cores(cores: int, ranks_here: int, threads: int, on_gpu: bool) -> Iterator[Finding]:
    text = f"Cores: {cores}. Ranks: {ranks_here}. Threads of each: {threads}."
    share = cores // ranks_here
    if share < (_LEAST_CORES_PER_GPU if on_gpu else 1):
        hint = (
            f"Give each GPU {_LEAST_CORES_PER_GPU} or more: --cpus-per-task, for both sbatch and srun."
            if on_gpu
            else f"Start at most {cores} on this node."
        )
        yield Finding("cores", "warn", f"{text} The offloaded optimizer runs on the cores, and will be slow.", hint)
    elif threads == 1 and share >= _LEAST_CORES_PER_GPU:
        hint = f"Set OMP_NUM_THREADS={share}; torchrun makes it 1 where it is unset."
        yield Finding("cores", "warn", f"{text} The offloaded optimizer will leave most cores idle.", hint)
    else:
        yield Finding("cores", "ok", text)


def check_numa_balancing(root: Path = Path("/")) -> Iterator[Finding]:
    switch = root / "proc/sys/kernel/numa_balancing"
    domains = len(list(root.glob("sys/devices/system/node/node[0-9]*")))
    if not switch.is_file() or switch.read_text().strip() == "0":
        yield Finding("NUMA balancing", "ok", "Off.")
    elif domains < 2:
        yield Finding("NUMA balancing", "ok", "On, and idle: the node has one memory domain.")
    else:
        text = f"On, with {domains} memory domains: the kernel keeps moving offloaded tensors, which stalls steps."
        yield Finding("NUMA balancing", "warn", text, "As root: sysctl -w kernel.numa_balancing=0")
