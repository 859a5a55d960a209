"""Checks a node's memory, cores and kernel settings. `root` is the folder in which /proc, /sys and /dev are found."""

import os
import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import psutil

from ulysft.cluster.doctor.findings import Finding
from ulysft.runtime.host import available_memory
from ulysft.units import GIB, format_count, format_size

# The libraries and the GPU's runtime take about half of this in each rank, before any model is loaded.
_MIN_MEMORY_PER_RANK = 4 * GIB
_MIN_SHARED_MEMORY = GIB
_MIN_CORES_PER_GPU = 4


def check_host_memory(rank_count: int) -> Iterator[Finding]:
    """Check that the job may use enough of the node's memory for `rank_count` ranks to start."""
    node_memory = psutil.virtual_memory()
    usable = available_memory()
    text = f"{format_size(usable)} of the node's {format_size(node_memory.total)} is available to this job."
    measured = {"available": float(usable), "total": float(node_memory.total)}
    limited_by_cgroup = usable < node_memory.available / 2
    if limited_by_cgroup:
        text += " The job's memory is limited by a cgroup."
    if usable >= rank_count * _MIN_MEMORY_PER_RANK:
        yield Finding("host memory", "ok", text, metrics=measured)
        return
    text += f" That is less than {format_size(_MIN_MEMORY_PER_RANK)} for each rank."
    if limited_by_cgroup:
        hint = "Raise the job's memory limit, with `sbatch --mem` or `docker run --memory`."
    else:
        hint = "End other jobs on this node to free their memory."
    yield Finding(
        "host memory", "warn", text, f"{hint} `ulysft plan` estimates how much a run needs.", metrics=measured
    )


def check_shared_memory(gpu_count: int, root: Path = Path("/")) -> Iterator[Finding]:
    """Check that /dev/shm has room for NCCL's buffers. Containers often get a very small one."""
    folder = root / "dev/shm"
    if not folder.is_dir():
        return
    free = shutil.disk_usage(folder).free
    text = f"/dev/shm has {format_size(free)} free."
    if gpu_count > 1 and free < _MIN_SHARED_MEMORY:
        hint = (
            "Start the container with --shm-size=8g or --ipc=host. "
            "On Kubernetes, mount an emptyDir volume with `medium: Memory` at /dev/shm."
        )
        yield Finding(
            "shared memory",
            "warn",
            f"{text} That may be too little for the buffers through which NCCL connects the node's GPUs.",
            hint,
        )
    else:
        yield Finding("shared memory", "ok", text)


def check_lock_limit(has_rdma: bool) -> Iterator[Finding]:
    """Check `ulimit -l`. It limits RDMA and DeepSpeed's native pinning, but not the memory that a GPU's driver pins."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        yield Finding("locked memory", "ok", "`ulimit -l` is unlimited.")
        return
    text = f"`ulimit -l` is {format_size(limit)}"
    pins_natively = os.environ.get("DS_PIN_MEMORY_BACKEND", "").strip().lower() == "native"
    if has_rdma or pins_natively:
        hint = (
            "Make the limit unlimited: set memlock in /etc/security/limits.conf, or start docker with --ulimit "
            "memlock=-1. If a SLURM job inherits the limit from the login node, pass --propagate=NONE to sbatch."
        )
        affected = "DS_PIN_MEMORY_BACKEND=native" if pins_natively else "InfiniBand or RoCE"
        yield Finding("locked memory", "warn", f"{text}, so {affected} cannot lock more memory than that.", hint)
    else:
        yield Finding("locked memory", "ok", f"{text}. This limit matters only with InfiniBand or RoCE.")


def check_cores(core_count: int, rank_count: int, threads: int, on_gpu: bool) -> Iterator[Finding]:
    """Check that each rank has enough cores for an offloaded optimizer, and enough `threads` to use them."""
    text = (
        f"The job has {format_count(core_count, 'CPU core')} on this node, for {format_count(rank_count, 'rank')}. "
        f"Each rank uses {format_count(threads, 'thread')}."
    )
    cores_per_rank = core_count // rank_count
    needed_per_rank = _MIN_CORES_PER_GPU if on_gpu else 1
    if cores_per_rank < needed_per_rank:
        if on_gpu:
            hint = (
                f"Request at least {_MIN_CORES_PER_GPU} cores for each GPU. "
                "Under SLURM, pass --cpus-per-task to both sbatch and srun."
            )
        else:
            hint = f"Start at most {format_count(core_count, 'rank')} on this node."
        yield Finding("cores", "warn", f"{text} An offloaded optimizer will be slow on so few cores.", hint)
    elif threads == 1 and cores_per_rank >= _MIN_CORES_PER_GPU:
        hint = f"Set OMP_NUM_THREADS={cores_per_rank}. If the variable is not set, torchrun sets it to 1."
        yield Finding("cores", "warn", f"{text} An offloaded optimizer will leave most cores idle.", hint)
    else:
        yield Finding("cores", "ok", text)


def check_numa_balancing(root: Path = Path("/")) -> Iterator[Finding]:
    """Check that the kernel does not move pages between memory domains while a run works on them."""
    setting_file = root / "proc/sys/kernel/numa_balancing"
    domains = len(list(root.glob("sys/devices/system/node/node[0-9]*")))
    if not setting_file.is_file() or setting_file.read_text().strip() == "0":
        yield Finding("NUMA balancing", "ok", "Automatic NUMA balancing is off.")
    elif domains < 2:
        yield Finding(
            "NUMA balancing", "ok", "Automatic NUMA balancing is on, but has no effect with a single NUMA domain."
        )
    else:
        text = (
            f"Automatic NUMA balancing is on. Linux will keep moving offloaded tensors between the node's {domains} "
            "NUMA domains, which slows down training."
        )
        yield Finding("NUMA balancing", "warn", text, "As root, run `sysctl -w kernel.numa_balancing=0`.")
