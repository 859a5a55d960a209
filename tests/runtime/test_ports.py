"""The port at which ranks meet must still be free when rank 0 has finished its imports."""

import random
import socket

import pytest

from ulysft import topology
from ulysft.errors import UserError

FIRST_PORT_THAT_LINUX_GIVES_TO_ANY_SOCKET = 32_768


def test_the_port_is_not_one_that_the_system_gives_to_other_sockets():
    assert all(1024 <= topology.free_port() < FIRST_PORT_THAT_LINUX_GIVES_TO_ANY_SOCKET for _ in range(50))


def test_programs_with_the_same_seed_get_different_ports():
    state = random.getstate()
    ports = set()
    for _ in range(5):
        random.setstate(state)
        ports.add(topology.free_port())
    assert len(ports) > 1


def test_a_port_in_use_is_never_chosen(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setattr(topology, "MEETING_PORTS", [port])
        monkeypatch.setattr(topology, "_PORTS_TO_TRY", 1)
        with pytest.raises(UserError, match="No free TCP port"):
            topology.free_port()
