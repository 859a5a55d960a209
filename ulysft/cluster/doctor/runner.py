"""Runs the doctor's checks: this decides their order, and which ranks run each."""

import os
import socket
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from ulysft.cluster.doctor import bandwidth, gpus, kernels, machine, network, software, storage
from ulysft.cluster.doctor.findings import Finding, failed_checks, run_check
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import Failure, describe_error
from ulysft.log import ANY_RANK, logger
from ulysft.runtime.host import usable_cores
from ulysft.topology import Launch
from ulysft.units import format_count
from ulysft.versions import installed_version, unmet_requirements

# The ranks of each node, by the node's name.
Nodes = Mapping[str, list[int]]

# If one of these checks fails, the trial run is not started.
_NEEDED_FOR_TRAINING = {"versions", "GPU", "pinned memory", "attention", "all-reduce", "all-to-all"}
# The default bytes that each rank sends when bandwidth is measured.
_GPU_MESSAGE_SIZE = 2**28
_CPU_MESSAGE_SIZE = 2**23


class _Place(NamedTuple):
    host: str
    local_rank: int


@dataclass
class Doctor:
    config: Config
    original_caches: Mapping[str, Path]  # Where the compile caches were before `prepare_environment` moved any.
    timeout: float
    message_size: int | None
    stuck: bool = False  # Set if the trial run has left ranks inside a collective.

    def examine(self) -> list[Finding]:
        """Run all checks. Every rank calls this, and rank 0 gets all the findings.

        If the ranks cannot talk to each other, local rank 0 of each node gets the findings of that node.
        """
        launch = Launch.from_environment()
        host = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        is_local_main = launch.local_rank == 0
        local_findings = _check_before_connecting(launch) if is_local_main else []

        def report_alone(error: Exception) -> list[Finding]:
            return _on_node(host, [*local_findings, _connection_failure(error)]) if is_local_main else []

        try:
            ranks = Ranks.start(self.timeout, doctor=True)
        except Exception as error:  # Gloo, NCCL and the rendezvous store each raise different classes.
            return report_alone(error)

        try:
            nodes = _group_by_node(ranks.gather(_Place(host, launch.local_rank)))
            node = next(name for name, node_ranks in nodes.items() if launch.rank in node_ranks)
            local_findings += self._check_node(ranks, nodes[node])
            job_findings = self._check_job(ranks, nodes, node)
            local_findings += self._check_links_in_nodes(ranks, nodes)
            findings = list(chain.from_iterable(ranks.gather(_on_node(node, local_findings))))
            findings += ranks.gather(job_findings)[0]
            findings.append(self._check_training(ranks, findings))
        except RuntimeError as error:  # A collective has failed, so there is no way to collect the findings.
            return report_alone(error)
        if not self.stuck:
            ranks.close()
        return findings if ranks.is_rank0 else []

    def _check_node(self, ranks: Ranks, node_ranks: list[int]) -> list[Finding]:
        """Check this rank's node. Each rank looks at its own GPU, and the node's lowest rank runs the other checks."""
        on_gpu = ranks.device.type == "cuda"
        is_local_main = ranks.launch.rank == node_ranks[0]
        findings = []
        gpu = None
        if on_gpu:
            try:
                gpu = gpus.GpuInfo.read(ranks.device)
            except RuntimeError as error:
                hint = (
                    "The GPU may be out of memory, or may need a reset. "
                    "Look at the output of `nvidia-smi` (on AMD, `rocm-smi`) and of `dmesg`."
                )
                findings.append(
                    Finding("GPU", "fail", f"The GPU {ranks.device} does not respond: {describe_error(error)}", hint)
                )
        resources_by_rank = ranks.gather((gpu, usable_cores()))
        if on_gpu or is_local_main:
            findings += run_check("pinned memory", lambda: gpus.check_pinned_memory(ranks.device))
        if not is_local_main:
            return findings

        node_gpus: list[gpus.GpuInfo] = []
        node_cores: set[int] = set()
        for rank in node_ranks:
            rank_gpu, rank_cores = resources_by_rank[rank]
            node_cores.update(rank_cores)
            if rank_gpu:
                node_gpus.append(rank_gpu)
        findings += run_check("GPU", lambda: gpus.check_gpus(node_gpus, torch.cuda.device_count() if node_gpus else 0))
        findings += _check_host(len(node_ranks), len(node_gpus), len(node_cores), on_gpu=on_gpu)
        findings += run_check("compile caches", lambda: software.check_caches(self.original_caches))
        if unmet_requirements():  # That has been reported already, and the remaining checks might crash.
            return findings
        findings += self._check_optimizer()
        findings += run_check("attention", lambda: kernels.check_kernels(self.config, ranks.device))
        return findings

    def _check_optimizer(self) -> list[Finding]:
        """Check the compiler and DeepSpeed's CPU Adam, if the run's JSON offloads the optimizer."""
        if not self.config.deepspeed.uses_cpu_adam:
            text = (
                f"Not checked, because ds_config={self.config.ds_config} needs neither DeepSpeed's CPU Adam optimizer "
                "nor a compiler."
            )
            return [Finding("cpu_adam", "ok", text)]
        findings = run_check("compiler", software.check_compiler)
        if failed_checks(findings):
            return findings
        return findings + run_check("cpu_adam", software.check_cpu_adam)

    def _check_job(self, ranks: Ranks, nodes: Nodes, node: str) -> list[Finding]:
        """Check what the nodes must have in common. All ranks call this, and rank 0's findings are complete."""
        findings = _check_placement(nodes, ranks.launch.world_size)
        versions_by_node = dict(ranks.gather((node, software.installed_versions())))
        findings += software.compare_versions(versions_by_node)
        findings += storage.check_output_dir(ranks, Path(self.config.output_dir), node)
        if len(nodes) > 1:
            findings += bandwidth.check_collectives("across nodes", None, ranks.device, self._message_size(ranks))
        if ranks.launch.world_size == 1:
            text = (
                "Not measured, because there is only 1 rank. "
                "To measure the bandwidth, start the doctor on several ranks with a launcher such as torchrun."
            )
            findings.append(Finding("bandwidth", "ok", text))
        return findings

    def _check_links_in_nodes(self, ranks: Ranks, nodes: Nodes) -> list[Finding]:
        """Measure the collectives inside each node. All ranks call this, and each node's lowest gets the findings."""
        # Every rank must take part in creating every group, even those that it is not in.
        groups = [(node_ranks, dist.new_group(node_ranks)) for node_ranks in nodes.values() if len(node_ranks) > 1]
        for node_ranks, group in groups:
            if ranks.launch.rank in node_ranks:
                findings = bandwidth.check_collectives("in a node", group, ranks.device, self._message_size(ranks))
                return findings if ranks.launch.rank == node_ranks[0] else []
        return []

    def _check_training(self, ranks: Ranks, findings: list[Finding]) -> Finding:
        """Train a tiny model on all ranks, unless what it needs has failed. `findings` must be the same on each."""
        failed = failed_checks(findings)
        lacks_core_packages = bool(unmet_requirements()) or not installed_version("deepspeed")
        if not any(ranks.gather(lacks_core_packages)):
            failed.discard("versions")  # The trial run needs few of the other packages.
        obstacles = sorted(failed & _NEEDED_FOR_TRAINING)
        if obstacles:
            text = f"The trial training run was skipped, because these checks failed: {', '.join(obstacles)}."
            return Finding("training", "warn", text, "Fix those failures, and run the doctor again.")
        cpu_adam = self.config.deepspeed.uses_cpu_adam and not failed & {"compiler", "cpu_adam"}
        from ulysft.cluster.doctor import training  # It imports all that a run does, which might have been broken.

        try:
            return training.check_training(self.config, ranks, cpu_adam=cpu_adam)
        except training.Stuck as stuck:
            self.stuck = True
            return Finding.of("training", stuck)

    def _message_size(self, ranks: Ranks) -> int:
        default = _GPU_MESSAGE_SIZE if ranks.device.type == "cuda" else _CPU_MESSAGE_SIZE
        return self.message_size or default


def _check_before_connecting(launch: Launch) -> list[Finding]:
    """Run the checks that need no other rank, and that can explain why the ranks then fail to connect."""
    several_nodes = launch.world_size > launch.ranks_per_node
    on_gpu = torch.cuda.is_available()
    findings = run_check("versions", software.check_versions)
    findings += run_check(
        "network", lambda: network.check_interfaces(network.interfaces(), several_nodes=several_nodes, on_gpu=on_gpu)
    )
    if several_nodes and on_gpu:
        findings += run_check("RDMA", network.check_rdma)
    if not on_gpu:
        findings += run_check("GPU", lambda: gpus.explain_no_gpu(torch.version.cuda, torch.version.hip))
    # With a wrong interface, connecting may hang until the timeout. So the user is told immediately.
    for finding in findings:
        if finding.check == "network" and finding.level == "fail" and launch.world_size > 1:
            logger.warning(f"{socket.gethostname()}: {finding.text} {finding.hint}", extra=ANY_RANK)
    return findings


def _check_host(rank_count: int, gpu_count: int, core_count: int, *, on_gpu: bool) -> list[Finding]:
    """Check the memory, the cores and the kernel's settings of a node with these ranks, GPUs and cores."""
    return [
        *run_check("host memory", lambda: machine.check_host_memory(rank_count)),
        *run_check("shared memory", lambda: machine.check_shared_memory(gpu_count)),
        *run_check("locked memory", lambda: machine.check_lock_limit(any(network.rdma_ports().values()))),
        *run_check("cores", lambda: machine.check_cores(core_count, rank_count, torch.get_num_threads(), on_gpu)),
        *run_check("NUMA balancing", machine.check_numa_balancing),
    ]


def _check_placement(nodes: Nodes, world_size: int) -> list[Finding]:
    """Check that the nodes hold equal blocks of consecutive ranks, as sequence parallelism assumes."""
    text = f"The job has {format_count(world_size, 'rank')} on {format_count(len(nodes), 'node')}."
    findings = [Finding("ranks", "ok", text, metrics={"ranks": world_size, "nodes": len(nodes)})]
    are_equal = len({len(node_ranks) for node_ranks in nodes.values()}) == 1
    are_consecutive = all(node_ranks[-1] - node_ranks[0] < len(node_ranks) for node_ranks in nodes.values())
    if not (are_equal and are_consecutive):
        text = (
            "The nodes have different numbers of ranks, or the ranks of a node are not numbered consecutively. "
            "Sequence-parallel groups will therefore span nodes, which is slow."
        )
        hint = (
            "Start the same number of ranks on each node. "
            "With srun, pass --ntasks-per-node and --distribution=block:block."
        )
        findings.append(Finding("ranks", "warn", text, hint))
    return findings


def _group_by_node(places: list[_Place]) -> Nodes:
    """Group the ranks by node, given the place of each.

    Containers may share a host name. A local rank then repeats, and the later nodes are called `host#2` and so on.
    """
    nodes: dict[str, list[int]] = {}
    for rank, place in enumerate(places):
        namesakes = places[:rank].count(place)
        name = f"{place.host}#{namesakes + 1}" if namesakes else place.host
        nodes.setdefault(name, []).append(rank)
    return nodes


def _on_node(node: str, findings: Iterable[Finding]) -> list[Finding]:
    return [replace(finding, node=node) for finding in findings]


def _connection_failure(error: Exception) -> Finding:
    if isinstance(error, Failure):
        return Finding.of("ranks", error)
    hint = (
        "Check that every node has started with the same MASTER_ADDR and MASTER_PORT, and that no firewall blocks "
        "the traffic between the nodes. For more detail, set NCCL_DEBUG=INFO. The remaining checks were skipped."
    )
    return Finding("ranks", "fail", f"The ranks cannot communicate with each other: {describe_error(error)}", hint)
