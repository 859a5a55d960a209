"""Joins the ranks, and lets them agree: on a value, and on an error, so that all stop together and one says why."""

import atexit
import contextlib
import os
import re
import socket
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

from ulysft.distributed.heartbeat import TIMED_OUT, Heartbeat
from ulysft.errors import Failure, UserError
from ulysft.runtime.host import usable_cores
from ulysft.topology import Launch

T = TypeVar("T")

# Ranks wait on the control group while another tokenizes or exports, for as long as that takes. It is the heartbeat
# that ends the wait for one that is frozen.
_PATIENCE = timedelta(days=30)
# How Gloo and NCCL say that a peer has gone or is late.
_LOST_PEER = re.compile(f"by peer|Broken pipe|remote process exited|Read error|connectFullMesh|{TIMED_OUT}")
_JOINED = count()  # a process may train several times, with one store


@dataclass
class Ranks:
    launch: Launch
    device: torch.device
    timeout: timedelta
    _control: Any = None
    _groups: list[Any] = field(default_factory=list)
    _heartbeat: Heartbeat | None = None

    @classmethod
    def start(cls, timeout_seconds: float, *, doctor: bool = False) -> Self:
        """Join the others under deepspeed, torchrun or srun, or stand alone. A process group that exists is used.

        The `doctor` reports by itself on ranks that do not meet, or that hang.
        """
        launch, timeout = Launch.from_environment(), timedelta(seconds=timeout_seconds)
        ranks = cls(launch, device := _claim_device(launch), timeout)
        if launch.world_size > 1 and not dist.is_initialized():
            _find_first_rank(launch)
        if not doctor:
            ranks._listen("train.timeout", paced=True)
        try:
            if not dist.is_initialized():
                options: dict[str, Any] = {"backend": "gloo"}
                if device.type == "cuda":
                    options = {"backend": "nccl", "device_id": device}
                if launch.world_size == 1:
                    options["store"] = dist.HashStore()
                dist.init_process_group(rank=launch.rank, world_size=launch.world_size, timeout=timeout, **options)
                atexit.register(_leave)  # not sooner: DeepSpeed holds on to it, for a second run in this process too
            if doctor:
                ranks._listen("--timeout", paced=False)
            ranks._control = dist.new_group(backend="gloo", timeout=_PATIENCE)
        except BaseException as error:
            ranks._abandon(error)
            raise
        # DeepSpeed reads these, and srun and plain python do not set them.
        os.environ.update(
            RANK=str(launch.rank),
            WORLD_SIZE=str(launch.world_size),
            LOCAL_RANK=str(device.index if device.type == "cuda" else launch.local_rank),
            LOCAL_SIZE=str(launch.ranks_per_node),
        )
        return ranks

    def _listen(self, setting: str, *, paced: bool) -> None:
        """Through a connection of its own: a collective that waits for a key keeps the group's connection busy."""
        env, seconds = os.environ, self.timeout.total_seconds()
        if self.launch.world_size == 1:
            self._heartbeat = Heartbeat(self.launch, dist.HashStore, seconds, setting, paced=paced)
            return
        if dist.is_initialized():
            store: Any = dist.distributed_c10d._get_default_store()
            connect = store.clone
        else:
            serves = self.is_rank0 and not _agent_serves()
            address = (env["MASTER_ADDR"], int(env["MASTER_PORT"]), None, serves, self.timeout)
            connect = partial(dist.TCPStore, *address, wait_for_workers=False, multi_tenant=True)
        prefix = f"ulysft/{env.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_JOINED)}"
        self._heartbeat = Heartbeat(
            self.launch, lambda: dist.PrefixStore(prefix, connect()), seconds, setting, paced=paced
        )

    @property
    def is_rank0(self) -> bool:
        return self.launch.rank == 0

    def subgroup(self, size: int) -> Any:
        """The `size` consecutive ranks that share this one's micro-batches; None for one. All ranks call this."""
        if size == 1:
            return None
        # A group of its own even when it is the whole world: exchanges then do not queue behind ZeRO's gathers.
        self._groups.append(dist.new_subgroups(size, timeout=self.timeout)[0])
        return self._groups[-1]

    def copy_of_world(self) -> Any:
        """A new group of all ranks, with the run's time-out. All ranks call this."""
        self._groups.append(dist.new_group(timeout=self.timeout))
        return self._groups[-1]

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [None] * self.launch.world_size
        if self._heartbeat:
            self._heartbeat.state.gathers += 1
        dist.all_gather_object(values, value, group=self._control)
        return values

    def run_on_all_ranks(self, work: Callable[[], T], *, limited: bool = False) -> T:
        """Run `work` on every rank, for as long as it takes, or if it is `limited`, within the time-out of the others.

        If it fails on any, it fails on all, and the first rank carries the message.
        """
        result: Any = None
        own = None
        try:
            with self._heartbeat.busy() if self._heartbeat and not limited else contextlib.nullcontext():
                result = work()
        except Failure as failure:
            own = failure
        for found in filter(None, self.gather(own)):
            raise self.agreed(found)
        return result

    def agreed(self, failure: Failure) -> Failure:
        """Mark a failure that all ranks are raising."""
        failure.quiet = not self.is_rank0
        return failure

    def run_on_rank0(self, work: Callable[[], T]) -> T:
        """Run `work` on the first rank, and give its result, or its failure, to all."""
        return self.gather(self.run_on_all_ranks(work if self.is_rank0 else lambda: None))[0]  # type: ignore[return-value]

    def local_main_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each node, and then on the others, which find its caches filled."""
        leads = self.launch.local_rank == 0
        early = self.run_on_all_ranks(lambda: [work()] if leads else [])
        return self.run_on_all_ranks(lambda: early[0] if leads else work())

    def run_once_per_node(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each node. The other ranks get the result of rank 0."""
        leads = self.launch.local_rank == 0
        results: list[Any] = self.gather(self.run_on_all_ranks(lambda: work() if leads else None))
        return results[self.launch.rank if leads else 0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # After a crash the others may be inside a collective, and closing would wait for them.
        if error is None or isinstance(error, UserError) or self.launch.world_size == 1:
            self.close()
        else:
            self._abandon(error)

    def _abandon(self, error: BaseException) -> None:
        """Raises a failure that names a rank, in place of an error that only says that one is missing."""
        if self._heartbeat is None:
            return
        lost = isinstance(error, dist.DistError) or (isinstance(error, RuntimeError) and _LOST_PEER.search(str(error)))
        failure = self._heartbeat.explain(error) if lost else None
        self._heartbeat.stop()
        if failure:
            raise failure from None

    def close(self) -> None:
        with contextlib.suppress(RuntimeError, ValueError):  # a peer has gone already
            for group in [*self._groups, self._control]:
                dist.destroy_process_group(group)
        if self._heartbeat:
            self._heartbeat.stop()


def _leave() -> None:
    if dist.is_initialized() and not hasattr(sys, "last_value"):  # after a crash, peers may be inside a collective
        dist.destroy_process_group()


def _claim_device(launch: Launch) -> torch.device:
    # Ranks that one task has started, as under `srun --pty bash`, share that task's cores and GPUs.
    own_task = int(os.environ.get("SLURM_STEP_NUM_TASKS", 0)) == launch.world_size
    if "OMP_NUM_THREADS" not in os.environ:  # beside GPUs too: the offloaded optimizer runs on these threads
        cores = len(usable_cores())
        pinned = own_task and cores <= int(os.environ.get("SLURM_CPUS_PER_TASK", 0))
        torch.set_num_threads(max(1, min(torch.get_num_threads(), cores if pinned else cores // launch.ranks_per_node)))
    if not torch.cuda.is_available():
        return torch.device("cpu")
    cards = torch.cuda.device_count()
    bound = cards == 1 and own_task  # srun can show each task its own card alone
    if launch.ranks_per_node > cards and not bound:
        error = UserError(
            f"This node has {launch.ranks_per_node} ranks but {cards} GPUs.", "Start one rank for each GPU."
        )
        error.quiet = launch.local_rank > 0
        raise error
    torch.cuda.set_device(device := torch.device("cuda", 0 if bound else launch.local_rank))
    return device


def _agent_serves() -> bool:
    """torchrun holds the store, and its port, itself."""
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _find_first_rank(launch: Launch) -> None:
    env = os.environ
    if "MASTER_ADDR" not in env:
        alone = launch.ranks_per_node == launch.world_size
        if not alone and "SLURM_STEP_NODELIST" not in env:
            raise UserError("MASTER_ADDR is not set.", "Set it to the first node's address, on every node.")
        command = ["scontrol", "show", "hostnames", env.get("SLURM_STEP_NODELIST", "")]
        try:
            env["MASTER_ADDR"] = "127.0.0.1" if alone else subprocess.check_output(command, text=True).split()[0]
        except (OSError, subprocess.CalledProcessError):
            raise UserError("scontrol cannot name the first node.", "Set MASTER_ADDR to its address.") from None
    port = int(env.setdefault("MASTER_PORT", str(20000 + int(env.get("SLURM_JOB_ID", 9500)) % 10000)))
    if launch.rank == 0 and not _agent_serves():
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("", port))
            except OSError:
                hint = f"Choose another: `deepspeed --master_port {port + 1} ...`, or set MASTER_PORT."
                raise UserError(f"Port {port} is in use, perhaps by another run.", hint) from None
