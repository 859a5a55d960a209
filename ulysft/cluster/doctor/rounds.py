"""The order of the checks, and which ranks make each."""

import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.distributed as dist

from ulysft.cluster.doctor import bandwidth, gpus, kernels, machine, network, software, storage
from ulysft.cluster.doctor.findings import Finding, guarded
from ulysft.config import Config
from ulysft.distributed.ranks import Ranks
from ulysft.errors import Failure, brief
from ulysft.log import ANY_RANK, logger
from ulysft.runtime.host import usable_cores
from ulysft.topology import Launch
from ulysft.versions import installed, unsupported


@dataclass
class Doctor:
    config: Config
    caches: Mapping[str, Path]  # where the compile caches were before `prepare_environment`
    timeout: float
    message_size: int | None
    stuck: bool = False  # the trial run has left ranks inside a collective

    def examine(self) -> list[Finding]:
        """Every rank calls this. The first gets all findings; if they cannot meet, each node's first has its own."""
        launch = Launch.from_environment()
        name = os.environ.get("SLURMD_NODENAME") or socket.gethostname()
        leads = launch.local_rank == 0
        own = self._before_meeting(launch) if leads else []
        try:
            ranks = Ranks.start(self.timeout, doctor=True)
        except Exception as error:  # Gloo, NCCL and the store each raise classes of their own
            own.append(_cannot_meet(error))
            return [replace(finding, node=name) for finding in own] if leads else []

        try:
            nodes = _group_by_node(ranks.gather((name, launch.local_rank)))
            node, members = next((node, members) for node, members in nodes.items() if launch.rank in members)
            own += self._node(ranks, members)
            whole = self._job(ranks, nodes, node)
            own += self._links_in_node(ranks, nodes)
            gathered = [one for some in ranks.gather([replace(one, node=node) for one in own]) for one in some]
            whole.append(self._training(ranks, [*gathered, *ranks.gather(whole)[0]]))
        except RuntimeError as error:  # a collective failed, so there is no way to collect the findings
            own.append(_cannot_meet(error))
            return [replace(finding, node=name) for finding in own] if leads else []
        if not self.stuck:
            ranks.close()
        return gathered + whole if ranks.is_rank0 else []

    def _training(self, ranks: Ranks, found: list[Finding]) -> Finding:
        """Last, and on all ranks. `found` is the same on each."""
        failed = {finding.check for finding in found if finding.level == "fail"}
        if not any(ranks.gather(bool(unsupported()) or not installed("deepspeed"))):
            failed.discard("versions")  # it needs few of the other packages
        if needed := sorted(failed & {"versions", "GPU", "pinned memory", "attention", "all-reduce", "all-to-all"}):
            text = f"Not tried, since it needs what failed above: {', '.join(needed)}."
            return Finding("training", "warn", text, "Fix that, and run the doctor again.")
        cpu_adam = self.config.deepspeed.uses_cpu_adam and not failed & {"compiler", "cpu_adam"}
        from ulysft.cluster.doctor import training  # it imports all that a run does

        try:
            return training.check_training(self.config, ranks, cpu_adam=cpu_adam)
        except training.Stuck as stuck:
            self.stuck = True
            return Finding.of("training", stuck)

    def _before_meeting(self, launch: Launch) -> list[Finding]:
        several, on_gpu = launch.world_size > launch.ranks_per_node, torch.cuda.is_available()
        found = guarded("versions", software.check_versions)
        found += guarded(
            "network", lambda: network.check_interfaces(network.interfaces(), several_nodes=several, on_gpu=on_gpu)
        )
        if several and on_gpu:
            found += guarded("RDMA", network.check_rdma)
        if not on_gpu:
            found += guarded("GPU", lambda: gpus.explain_no_gpu(torch.version.cuda, torch.version.hip))
        # With a wrong interface, the meeting may wait until the time-out.
        for finding in found:
            if finding.check == "network" and finding.level == "fail" and launch.world_size > 1:
                logger.warning(f"{socket.gethostname()}: {finding.text} {finding.hint}", extra=ANY_RANK)
        return found

    def _node(self, ranks: Ranks, members: list[int]) -> list[Finding]:
        on_gpu, found = ranks.device.type == "cuda", []
        cards: list[gpus.Card] = []
        if on_gpu:
            try:
                cards.append(gpus.Card.read(ranks.device))
            except RuntimeError as error:
                hint = "See nvidia-smi or rocm-smi, and `dmesg`: the GPU may be full, or need a reset."
                found.append(Finding("GPU", "fail", f"{ranks.device} does not answer: {brief(error)}", hint))
        everyone = ranks.gather((cards, usable_cores()))
        leads = ranks.launch.rank == members[0]
        if on_gpu or leads:
            found += guarded("pinned memory", lambda: gpus.check_pinned_memory(ranks.device))
        if not leads:
            return found

        here = len(members)
        cards = [card for rank in members for card in everyone[rank][0]]
        cores = len({core for rank in members for core in everyone[rank][1]})
        found += guarded("GPU", lambda: gpus.check_cards(cards, torch.cuda.device_count() if cards else 0))
        found += guarded("host memory", lambda: machine.check_host_memory(here))
        found += guarded("shared memory", lambda: machine.check_shared_memory(len(cards)))
        found += guarded("locked memory", lambda: machine.check_lock_limit(any(network.rdma_ports().values())))
        found += guarded("cores", lambda: machine.check_cores(cores, here, torch.get_num_threads(), on_gpu))
        found += guarded("NUMA balancing", machine.check_numa_balancing)
        found += guarded("compile caches", lambda: software.check_caches(self.caches))
        if unsupported():  # which is reported already, and what follows might crash
            return found
        found += self._optimizer()
        return found + guarded("attention", lambda: kernels.check_kernels(self.config, ranks.device))

    def _optimizer(self) -> list[Finding]:
        if not self.config.deepspeed.uses_cpu_adam:
            return [Finding("cpu_adam", "ok", f"Not checked: {self.config.ds_config} needs neither it nor a compiler.")]
        found = guarded("compiler", software.check_compiler)
        if any(finding.level == "fail" for finding in found):
            return found
        return found + guarded("cpu_adam", software.check_cpu_adam)

    def _job(self, ranks: Ranks, nodes: Mapping[str, list[int]], node: str) -> list[Finding]:
        counts = sorted({len(members) for members in nodes.values()})
        text = f"{ranks.launch.world_size} on {len(nodes)} node{'s' * (len(nodes) > 1)}."
        found = [Finding("ranks", "ok", text, figures={"ranks": ranks.launch.world_size, "nodes": len(nodes)})]
        if len(counts) > 1 or any(members[-1] - members[0] >= len(members) for members in nodes.values()):
            text = "The nodes do not hold equal blocks of consecutive ranks, so sequence-parallel groups span nodes."
            hint = "Start as many ranks on each node; with srun, give --ntasks-per-node and --distribution=block:block."
            found.append(Finding("ranks", "warn", text, hint))
        found += software.compare_versions(dict(ranks.gather((node, software.versions()))))
        found += storage.check_output_dir(ranks, Path(self.config.output_dir), node)
        if len(nodes) > 1:
            found += bandwidth.measure("across nodes", None, ranks.device, self._size(ranks))
        if ranks.launch.world_size == 1:
            found.append(Finding("bandwidth", "ok", "Not measured on one rank. Start several, with any launcher."))
        return found

    def _links_in_node(self, ranks: Ranks, nodes: Mapping[str, list[int]]) -> list[Finding]:
        found = []
        # Every rank takes part in making every group; then each node measures its own.
        groups = [(members, dist.new_group(members)) for members in nodes.values() if len(members) > 1]
        for members, group in groups:
            if ranks.launch.rank in members:
                measured = list(bandwidth.measure("in a node", group, ranks.device, self._size(ranks)))
                found += measured if ranks.launch.rank == members[0] else []
        return found

    def _size(self, ranks: Ranks) -> int:
        return self.message_size or (2**28 if ranks.device.type == "cuda" else 2**23)


def _group_by_node(places: list[tuple[str, int]]) -> dict[str, list[int]]:
    """Each rank's (host, local rank) -> each node's ranks. Containers may share a host name: local ranks repeat."""
    nodes: dict[str, list[int]] = {}
    for rank, (host, local_rank) in enumerate(places):
        namesakes = places[:rank].count((host, local_rank))
        nodes.setdefault(f"{host}#{namesakes + 1}" if namesakes else host, []).append(rank)
    return nodes


def _cannot_meet(error: Exception) -> Finding:
    if isinstance(error, Failure):
        return Finding.of("ranks", error)
    hint = (
        "Check that every node started, with the same MASTER_ADDR and MASTER_PORT, and that no firewall stands between "
        "them; NCCL_DEBUG=INFO says more. The remaining checks were not made."
    )
    return Finding("ranks", "fail", f"The ranks cannot talk to each other: {brief(error)}", hint)
