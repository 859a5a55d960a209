"""The interfaces that NCCL and Gloo will use. This needs no connection, so it can say why none comes about."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ulysft.cluster.doctor.findings import Finding

_BOTH = "NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME (`ulysft slurm --interface`)"


def interfaces() -> dict[str, str]:
    """Name -> address, of those that are up; the IPv4 address, where there is one."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        name: address.address.partition("%")[0]
        for family in (socket.AF_INET6, socket.AF_INET)
        for name, addresses in psutil.net_if_addrs().items()
        for address in reversed(addresses)
        if name in up and address.family == family
    }


def check_interfaces(present: Mapping[str, str], *, several_nodes: bool, on_gpu: bool) -> Iterator[Finding]:
    env = os.environ
    nccl, gloo = env.get("NCCL_SOCKET_IFNAME"), env.get("GLOO_SOCKET_IFNAME")
    listed = ", ".join(f"{name} ({address})" for name, address in present.items()) or "none"
    chosen = f"NCCL_SOCKET_IFNAME is {nccl or 'unset'}, GLOO_SOCKET_IFNAME is {gloo or 'unset'}"
    yield Finding("network", "ok", f"Interfaces: {listed}. {chosen}.")

    outward = [name for name, address in present.items() if not _is_loopback(address)]
    hint = f"Set {_BOTH} to the interface between the nodes: {' or '.join(outward or present)}."
    # Several "nodes" that meet on loopback are one machine, as in a trial of a multi-node script.
    apart = several_nodes and not _is_loopback(_resolve(env.get("MASTER_ADDR", "localhost")) or "0.0.0.0")
    used = {}
    if gloo:
        used["GLOO_SOCKET_IFNAME"] = gloo.split(",") if set(gloo.split(",")) <= present.keys() else []
    if nccl and on_gpu:
        used["NCCL_SOCKET_IFNAME"] = [name for name in present if _nccl_takes(nccl, name)]
    for variable, names in used.items():
        if not names:
            yield Finding("network", "fail", f"{variable}={env[variable]} names no interface that is up here.", hint)
        elif apart and not set(names) & set(outward):
            yield Finding("network", "fail", f"{variable}={env[variable]} is loopback: no node can reach it.", hint)
    if apart and not gloo and _is_loopback(_resolve(socket.gethostname()) or "127.0.0.1"):
        text = f"Gloo goes by the host name, {socket.gethostname()}, which means loopback here: no node can reach it."
        yield Finding("network", "fail", text, hint)
    if (master := env.get("MASTER_ADDR")) and not _resolve(master):
        hint = "Set MASTER_ADDR to the first node's IP address."
        yield Finding("network", "fail", f"MASTER_ADDR={master} does not resolve on this node.", hint)


def rdma_ports(root: Path = Path("/")) -> dict[str, bool]:
    """InfiniBand and RoCE ports, as `mlx5_0:1` -> whether it is active."""
    states = sorted(root.glob("sys/class/infiniband/*/ports/*/state"))
    return {f"{state.parents[2].name}:{state.parent.name}": "ACTIVE" in state.read_text() for state in states}


def check_rdma(root: Path = Path("/")) -> Iterator[Finding]:
    """For GPUs on several nodes, where NCCL falls back to TCP silently."""
    ports = rdma_ports(root)
    active = [name for name, is_active in ports.items() if is_active]
    if not ports:
        yield Finding("RDMA", "ok", "No InfiniBand or RoCE port: NCCL uses TCP, or a network plug-in.")
    elif not active:
        hint = "See `ibstat`, and tell the cluster's administrator. Until then NCCL uses TCP, which is far slower."
        yield Finding("RDMA", "warn", f"No port is active among {', '.join(ports)}.", hint)
    elif os.environ.get("NCCL_IB_DISABLE") == "1":
        yield Finding("RDMA", "warn", f"NCCL_IB_DISABLE=1 keeps NCCL off {', '.join(active)}.", "Unset it.")
    elif not any(root.glob("dev/infiniband/uverbs*")):
        hint = "Start the container with --device /dev/infiniband, or load the ib_uverbs module."
        yield Finding("RDMA", "warn", f"/dev/infiniband has no device for {', '.join(active)}: NCCL uses TCP.", hint)
    else:
        yield Finding("RDMA", "ok", f"Active ports: {', '.join(active)}.")


def _nccl_takes(setting: str, name: str) -> bool:
    """NCCL's list holds prefixes. A leading ^ excludes them, and a leading = makes them whole names."""
    names = setting.removeprefix("^")
    listed = [entry.partition(":")[0] for entry in names.removeprefix("=").split(",")]
    matches = name in listed if names.startswith("=") else name.startswith(tuple(filter(None, listed)))
    return matches != setting.startswith("^")


def _resolve(host: str) -> str | None:
    try:
        return str(socket.getaddrinfo(host, None)[0][4][0]).partition("%")[0]
    except (OSError, UnicodeError):
        return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
