"""Joins the ranks into a job, and lets them share values and errors, so that all stop together and one says why."""

import atexit
import contextlib
import os
import re
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist

from ulysft.distributed.heartbeat import TIMEOUT_MESSAGES, Heartbeat
from ulysft.errors import Failure, UserError
from ulysft.runtime.host import usable_cores
from ulysft.topology import MEETING_PORTS, Launch, is_port_free
from ulysft.units import format_count

T = TypeVar("T")

# Ranks wait on the control group while another tokenizes or exports, for as long as that takes. If that rank is frozen,
# it is the heartbeat that ends the wait.
_CONTROL_GROUP_TIMEOUT = timedelta(days=30)
# Gloo and NCCL may raise a plain RuntimeError when a rank has gone or is late. This matches their messages.
_LOST_RANK_MESSAGES = re.compile(
    f"by peer|Broken pipe|remote process exited|Read error|connectFullMesh|{TIMEOUT_MESSAGES}"
)
# A process may train several times with one store, so each heartbeat gets its own keys there.
_heartbeat_numbers = count()


@dataclass
class Ranks:
    """This process's place among the ranks of a job. Create it with `start`, and use it as a context manager.

    The methods that make a group, gather a value or run work are collectives: every rank must call them, in the same
    order. Values travel on the *control group*, a Gloo group of all ranks that never touches a GPU.
    """

    launch: Launch
    device: torch.device
    timeout: timedelta
    _control_group: Any = None
    _other_groups: list[Any] = field(default_factory=list)
    _heartbeat: Heartbeat | None = None

    @classmethod
    def start(cls, timeout_seconds: float, *, doctor: bool = False) -> Self:
        """Join the other ranks under deepspeed, torchrun or srun, or run alone. An existing process group is reused.

        The `doctor` makes its own report on ranks that do not meet or that hang, so its heartbeat starts only after
        they have met, and does not check their progress.
        """
        launch = Launch.from_environment()
        ranks = cls(launch, _claim_device(launch), timedelta(seconds=timeout_seconds))
        if launch.world_size > 1 and not dist.is_initialized():
            _set_master_address(launch)
            _set_master_port(launch)
        if not doctor:
            ranks._start_heartbeat("train.timeout", checks_progress=True)
        try:
            if not dist.is_initialized():
                ranks._init_process_group()
            if doctor:
                ranks._start_heartbeat("--timeout", checks_progress=False)
            ranks._control_group = dist.new_group(backend="gloo", timeout=_CONTROL_GROUP_TIMEOUT)
        except BaseException as error:
            ranks._abandon(error)
            raise
        # DeepSpeed reads these, and srun and plain python do not set them.
        os.environ.update(
            RANK=str(launch.rank),
            WORLD_SIZE=str(launch.world_size),
            LOCAL_RANK=str(ranks.device.index if ranks.device.type == "cuda" else launch.local_rank),
            LOCAL_SIZE=str(launch.ranks_per_node),
        )
        return ranks

    @property
    def is_rank0(self) -> bool:
        return self.launch.rank == 0

    def new_sp_group(self, size: int) -> Any:
        """Make a group of the `size` consecutive ranks that share this one's micro-batches. A size of 1 gives None."""
        if size == 1:
            return None
        # It is a new group even if it has all ranks, so that its all-to-alls do not queue behind ZeRO's gathers.
        group, _ = dist.new_subgroups(size, timeout=self.timeout)
        self._other_groups.append(group)
        return group

    def new_world_group(self) -> Any:
        """Make a new group of all ranks, with the run's time-out."""
        group = dist.new_group(timeout=self.timeout)
        self._other_groups.append(group)
        return group

    def gather(self, value: T) -> list[T]:
        """Return every rank's value, on every rank. The values must be picklable."""
        values: list[Any] = [None] * self.launch.world_size
        if self._heartbeat:
            self._heartbeat.count_gather()
        dist.all_gather_object(values, value, group=self._control_group)
        return values

    def run_on_all_ranks(self, work: Callable[[], T], *, limited: bool = False) -> T:
        """Run `work` on every rank, and return this rank's result.

        If it raises a `Failure` on any rank, all ranks raise that failure, and rank 0 shows it. The work may take any
        length of time. If it is `limited`, no rank may keep the others waiting for longer than the time-out.
        """
        result: Any = None
        local_failure = None
        without_time_limit = self._heartbeat.busy() if self._heartbeat and not limited else contextlib.nullcontext()
        try:
            with without_time_limit:
                result = work()
        except Failure as error:
            local_failure = error
        for failure in self.gather(local_failure):
            if failure is not None:
                raise self.shared_failure(failure)
        return result

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, and give its result, or its failure, to all ranks."""
        local_result: Any = self.run_on_all_ranks(lambda: work() if self.is_rank0 else None)
        return self.gather(local_result)[0]

    def local_main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each node, and then on the other ranks, which find the node's caches filled."""
        is_local_main = self.launch.local_rank == 0
        main_result: Any = self.run_on_all_ranks(lambda: work() if is_local_main else None)
        return self.run_on_all_ranks(lambda: main_result if is_local_main else work())

    def run_once_per_node(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each node. The other ranks get the result of rank 0."""
        is_local_main = self.launch.local_rank == 0
        local_result: Any = self.run_on_all_ranks(lambda: work() if is_local_main else None)
        results = self.gather(local_result)
        return results[self.launch.rank if is_local_main else 0]

    def shared_failure(self, failure: Failure) -> Failure:
        """Mark a failure that all ranks are about to raise, so that only rank 0 shows it, and return it."""
        failure.quiet = not self.is_rank0
        return failure

    def close(self) -> None:
        """Destroy the groups that this object has made, and stop the heartbeat. The default group stays until exit."""
        with contextlib.suppress(RuntimeError, ValueError):  # Another rank may have gone already.
            for group in [*self._other_groups, self._control_group]:
                dist.destroy_process_group(group)
        if self._heartbeat:
            self._heartbeat.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if error is None or isinstance(error, UserError) or self.launch.world_size == 1:
            self.close()
        else:  # After a crash the others may be inside a collective, and closing would wait for them.
            self._abandon(error)

    def _init_process_group(self) -> None:
        options: dict[str, Any] = {"backend": "gloo"}
        if self.device.type == "cuda":
            options = {"backend": "nccl", "device_id": self.device}
        if self.launch.world_size == 1:
            options["store"] = dist.HashStore()
        dist.init_process_group(
            rank=self.launch.rank, world_size=self.launch.world_size, timeout=self.timeout, **options
        )
        # DeepSpeed holds on to this group, also for a second run in this process, so it must last until the exit.
        atexit.register(_destroy_default_group)

    def _start_heartbeat(self, setting: str, *, checks_progress: bool) -> None:
        """Start the heartbeat. `setting` names the source of the time-out, for its messages."""
        self._heartbeat = Heartbeat(
            self.launch, self._store_connector(), self.timeout.total_seconds(), setting, checks_progress=checks_progress
        )

    def _store_connector(self) -> Callable[[], Any]:
        """Return a function that opens a new connection to the job's store, for the heartbeat.

        The process group's own connection would not do, since a collective that waits for a key keeps it busy.
        """
        if self.launch.world_size == 1:
            return dist.HashStore
        if dist.is_initialized():
            default_store: Any = dist.distributed_c10d._get_default_store()
            connect = default_store.clone
        else:
            connect = partial(
                dist.TCPStore,
                os.environ["MASTER_ADDR"],
                int(os.environ["MASTER_PORT"]),
                is_master=self.is_rank0 and not _torchrun_hosts_store(),
                timeout=self.timeout,
                wait_for_workers=False,
                multi_tenant=True,
            )
        prefix = f"ulysft/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_heartbeat_numbers)}"
        return lambda: dist.PrefixStore(prefix, connect())

    def _abandon(self, error: BaseException) -> None:
        """Leave the job without closing its groups. If `error` means that a rank is lost, raise one that names it."""
        if self._heartbeat is None:
            return
        failure = self._heartbeat.explain(error) if _means_lost_rank(error) else None
        self._heartbeat.stop()
        if failure:
            raise failure from None


def _means_lost_rank(error: BaseException) -> bool:
    if isinstance(error, dist.DistError):
        return True
    return isinstance(error, RuntimeError) and bool(_LOST_RANK_MESSAGES.search(str(error)))


def _destroy_default_group() -> None:
    has_crashed = hasattr(sys, "last_value")  # The other ranks may then be inside a collective, and this would hang.
    if dist.is_initialized() and not has_crashed:
        dist.destroy_process_group()


def _claim_device(launch: Launch) -> torch.device:
    """Take this rank's share of the node's cores, and its GPU if there are any. Return the device to compute on."""
    # Otherwise one task has started the ranks, as under `srun --pty bash`, and they share that task's cores and GPUs.
    is_slurm_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0)) == launch.world_size
    if "OMP_NUM_THREADS" not in os.environ:
        _limit_cpu_threads(launch, is_slurm_task)
    if not torch.cuda.is_available():
        return torch.device("cpu")

    gpu_count = torch.cuda.device_count()
    sees_only_its_gpu = gpu_count == 1 and is_slurm_task  # srun can bind each task to its own GPU.
    if launch.ranks_per_node > gpu_count and not sees_only_its_gpu:
        problem = f"This node has {launch.ranks_per_node} ranks but only {format_count(gpu_count, 'GPU')}."
        error = UserError(problem, "Start one rank for each GPU.")
        error.quiet = launch.local_rank > 0
        raise error
    device = torch.device("cuda", 0 if sees_only_its_gpu else launch.local_rank)
    torch.cuda.set_device(device)
    return device


def _limit_cpu_threads(launch: Launch, is_slurm_task: bool) -> None:
    """Limit torch to this rank's share of the cores. That matters with GPUs too, for the offloaded optimizer."""
    cores = len(usable_cores())
    has_cores_to_itself = is_slurm_task and cores <= int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
    if not has_cores_to_itself:
        cores //= launch.ranks_per_node
    torch.set_num_threads(max(1, min(torch.get_num_threads(), cores)))


def _torchrun_hosts_store() -> bool:
    """Whether torchrun's agent runs the store, and so holds its port, instead of rank 0."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _set_master_address(launch: Launch) -> None:
    """Set MASTER_ADDR to the node of rank 0, unless the launcher has set it."""
    if "MASTER_ADDR" in os.environ:
        return
    if launch.ranks_per_node == launch.world_size:
        os.environ["MASTER_ADDR"] = "127.0.0.1"
        return
    if "SLURM_STEP_NODELIST" not in os.environ:
        problem = "The job has several nodes, but the environment variable MASTER_ADDR is not set."
        raise UserError(problem, "On every node, set MASTER_ADDR to the address of rank 0's node.")
    command = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
    try:
        hostnames = subprocess.check_output(command, text=True).split()
    except (OSError, subprocess.CalledProcessError):
        problem = "`scontrol show hostnames` failed, so the address of the job's first node is not known."
        raise UserError(problem, "Set MASTER_ADDR to the address of that node.") from None
    os.environ["MASTER_ADDR"] = hostnames[0]


def _set_master_port(launch: Launch) -> None:
    """Set MASTER_PORT, unless the launcher has set it. On the rank that will listen on it, check that it is free."""
    # SLURM jobs that share a node get different ports. Without SLURM this gives 29500, which is torch's default.
    default_port = MEETING_PORTS[int(os.environ.get("SLURM_JOB_ID", 9500)) % len(MEETING_PORTS)]
    port = int(os.environ.setdefault("MASTER_PORT", str(default_port)))
    if launch.rank != 0 or _torchrun_hosts_store():
        return
    if not is_port_free(port):
        hint = f"Choose a different port: set MASTER_PORT={port + 1}, or pass --master_port {port + 1} to deepspeed."
        raise UserError(f"Port {port} is in use, perhaps by another run.", hint)
