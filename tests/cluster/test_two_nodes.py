"""Two network namespaces on one cable, with the launch commands of docs/guides/multiple-nodes.md."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.support.runs import Runs
from tests.support.system import unavailable

pytestmark = pytest.mark.slow

BIN = Path(sys.executable).parent
FIRST = "10.0.0.1"


class Node:
    def __init__(self, stack, number, folder):
        self.stack, self.number, self.log = stack, number, folder / f"node-{number}.log"
        holder = ["unshare", "--net", "sh", "-c", "ip link set lo up && echo && cat"]
        self.holder = stack.enter_context(subprocess.Popen(holder, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not self.holder.stdout.readline():
            unavailable("cannot make a network namespace here")
        self.enter = ["nsenter", f"--target={self.holder.pid}", "--net"]

    def ip(self, line):
        subprocess.run([*self.enter, "ip", *line.split()], check=True)

    def launch(self, *command):
        env = os.environ | {"GLOO_SOCKET_IFNAME": "cable"}
        with self.log.open("w") as log:
            self.launcher = subprocess.Popen([*self.enter, *map(str, command)], env=env, stdout=log, stderr=log)
        self.stack.callback(_end, self.launcher)


def _end(launcher):
    if launcher.poll() is None:
        for process in [*psutil.Process(launcher.pid).children(recursive=True), launcher]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
    launcher.wait()


@pytest.fixture
def nodes(tmp_path):
    with contextlib.ExitStack() as stack:
        both = [Node(stack, number, tmp_path) for number in range(2)]
        both[0].ip(f"link add cable type veth peer name cable netns {both[1].holder.pid}")
        for node in both:
            node.ip(f"address add 10.0.0.{node.number + 1}/24 dev cable")
            node.ip("link set cable up")
        yield both


@pytest.mark.timeout(400)
def test_a_cut_link_ends_both_nodes_and_the_run_resumes_exactly(nodes, tmp_path):
    runs, out = Runs(tmp_path), tmp_path / "run"
    script = ["launchers/train.py", *runs.argv(out)[1:], "train.sequence_parallel=2", "train.timeout=15s"]
    (hostfile := tmp_path / "hostfile").write_text("node1 slots=1\nnode2 slots=1\n")
    for node in nodes:
        place = ["--node_rank", node.number, "--master_addr", FIRST, "--master_port", 29500]
        node.launch(BIN / "deepspeed", "--hostfile", hostfile, "--no_ssh", *place, *script)
    while not (out / "checkpoints/step-2").exists():
        assert nodes[0].launcher.poll() is None, nodes[0].log.read_text()
        time.sleep(0.005)
    nodes[1].ip("link set cable down")
    for node in nodes:
        status, said = node.launcher.wait(90), node.log.read_text()
        assert status == 1 and said.count("error:") == 1 and "Traceback" not in said, said
        assert re.search(f"error: Rank {1 - node.number} on .*train.timeout=15s", said), said

    nodes[1].ip("link set cable up")
    for node in nodes:
        place = ["--node-rank", node.number, "--master-addr", FIRST, "--master-port", 29501]
        node.launch(BIN / "torchrun", "--nnodes", 2, "--nproc-per-node", 1, *place, *script)
    assert [node.launcher.wait(200) for node in nodes] == [0, 0], [node.log.read_text() for node in nodes]
    assert "Resuming from" in nodes[0].log.read_text()
    runs.assert_same(out)
