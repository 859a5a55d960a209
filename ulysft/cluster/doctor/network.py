"""Checks the interfaces that NCCL and Gloo will use. This needs no connection, so it can explain why one fails."""

import ipaddress
import os
import socket
from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from ulysft.cluster.doctor.findings import Finding


def interfaces() -> dict[str, str]:
    """Return the address of each interface that is up, by its name. An IPv4 address is preferred."""
    names_up = {name for name, stats in psutil.net_if_stats().items() if stats.isup}
    addresses_by_name = psutil.net_if_addrs()
    chosen = {}
    for family in (socket.AF_INET6, socket.AF_INET):  # The later family overwrites the earlier.
        for name, addresses in addresses_by_name.items():
            in_family = [entry.address for entry in addresses if entry.family == family]
            if name in names_up and in_family:
                chosen[name] = _without_zone(in_family[0])
    return chosen


def check_interfaces(addresses: Mapping[str, str], *, several_nodes: bool, on_gpu: bool) -> Iterator[Finding]:
    """Check that the interfaces which NCCL and Gloo will use are among `addresses`, and reach the other nodes."""
    listed = ", ".join(f"{name} ({address})" for name, address in addresses.items()) or "none"
    nccl = os.environ.get("NCCL_SOCKET_IFNAME")
    gloo = os.environ.get("GLOO_SOCKET_IFNAME")
    variables = f"NCCL_SOCKET_IFNAME is {nccl or 'not set'}, and GLOO_SOCKET_IFNAME is {gloo or 'not set'}"
    yield Finding("network", "ok", f"Active interfaces: {listed}. {variables}.")

    external = [name for name, address in addresses.items() if not _is_loopback(address)]
    hint = (
        "Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME (or `ulysft slurm --interface`) to the interface that "
        f"connects the nodes. On this node that is {' or '.join(external or addresses)}."
    )
    # Several "nodes" that meet on loopback are one machine, as in a trial of a multi-node script.
    several_hosts = several_nodes and not _master_is_on_loopback()
    selected = {}
    if gloo:
        selected[f"GLOO_SOCKET_IFNAME={gloo}"] = _interfaces_for_gloo(gloo, addresses)
    if nccl and on_gpu:
        selected[f"NCCL_SOCKET_IFNAME={nccl}"] = [name for name in addresses if _nccl_selects(nccl, name)]
    for setting, names in selected.items():
        if not names:
            yield Finding("network", "fail", f"{setting} matches no active interface of this node.", hint)
        elif several_hosts and set(names).isdisjoint(external):
            yield Finding(
                "network",
                "fail",
                f"{setting} selects only the loopback interface, which other nodes cannot reach.",
                hint,
            )
    if several_hosts and not gloo and _host_name_means_loopback():
        text = (
            "Gloo will listen on the loopback interface, which other nodes cannot reach. Gloo takes its address from "
            f"the host name, and {socket.gethostname()} resolves to no other address on this node."
        )
        yield Finding("network", "fail", text, hint)

    master = os.environ.get("MASTER_ADDR")
    if master and not _resolve(master):
        hint = "Set MASTER_ADDR to the first node's IP address."
        yield Finding("network", "fail", f"MASTER_ADDR={master} does not resolve on this node.", hint)


def rdma_ports(root: Path = Path("/")) -> dict[str, bool]:
    """Return whether each InfiniBand or RoCE port is active, by a name such as `mlx5_0:1`."""
    ports = {}
    for state_file in sorted(root.glob("sys/class/infiniband/*/ports/*/state")):
        adapter, _, port, _ = state_file.parts[-4:]
        ports[f"{adapter}:{port}"] = "ACTIVE" in state_file.read_text()
    return ports


def check_rdma(root: Path = Path("/")) -> Iterator[Finding]:
    """Check that NCCL can use the node's RDMA ports. Between nodes it would otherwise fall back to TCP silently."""
    ports = rdma_ports(root)
    active = [name for name, is_active in ports.items() if is_active]
    if not ports:
        yield Finding("RDMA", "ok", "The node has no InfiniBand or RoCE port, so NCCL uses TCP or a network plugin.")
    elif not active:
        hint = "Ask the cluster's administrator to bring the ports up. `ibstat` shows their state."
        text = f"No InfiniBand or RoCE port is active ({', '.join(ports)}), so NCCL uses TCP, which is far slower."
        yield Finding("RDMA", "warn", text, hint)
    elif os.environ.get("NCCL_IB_DISABLE") == "1":
        yield Finding(
            "RDMA", "warn", f"NCCL_IB_DISABLE=1 stops NCCL from using {', '.join(active)}.", "Unset NCCL_IB_DISABLE."
        )
    elif not any(root.glob("dev/infiniband/uverbs*")):
        hint = "Start the container with --device /dev/infiniband, or load the ib_uverbs kernel module."
        yield Finding("RDMA", "warn", f"/dev/infiniband has no device for {', '.join(active)}, so NCCL uses TCP.", hint)
    else:
        yield Finding("RDMA", "ok", f"Active InfiniBand or RoCE ports: {', '.join(active)}.")


def _interfaces_for_gloo(setting: str, addresses: Mapping[str, str]) -> list[str]:
    """Return the interfaces that GLOO_SOCKET_IFNAME selects. Gloo takes exact names, and fails if any is missing."""
    names = setting.split(",")
    return names if all(name in addresses for name in names) else []


def _nccl_selects(setting: str, name: str) -> bool:
    """Whether NCCL_SOCKET_IFNAME selects an interface.

    The setting is a list of prefixes. A leading ^ excludes them, and a leading = makes them exact names.
    """
    excludes = setting.startswith("^")
    setting = setting.removeprefix("^")
    takes_whole_names = setting.startswith("=")
    entries = [entry.partition(":")[0] for entry in setting.removeprefix("=").split(",")]
    prefixes = tuple(entry for entry in entries if entry)
    is_listed = name in entries if takes_whole_names else name.startswith(prefixes)
    return not is_listed if excludes else is_listed


def _master_is_on_loopback() -> bool:
    address = _resolve(os.environ.get("MASTER_ADDR", "localhost"))
    return address is not None and _is_loopback(address)


def _host_name_means_loopback() -> bool:
    """Whether Gloo would listen on loopback, as it also does if the host's name does not resolve."""
    address = _resolve(socket.gethostname())
    return address is None or _is_loopback(address)


def _resolve(host: str) -> str | None:
    """Return the first address of a host name, or None if it has none."""
    try:
        *_, socket_address = socket.getaddrinfo(host, None)[0]
    except (OSError, UnicodeError):
        return None
    return _without_zone(str(socket_address[0]))


def _without_zone(address: str) -> str:
    """Remove the `%eth0` that may end an IPv6 address."""
    return address.partition("%")[0]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
